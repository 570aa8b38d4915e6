"""Starts two JAX processes with a toy device each, and shows what each of them can see.

python demo.py           the toy alone: each process sees only its own device
python demo.py --weft    the same plugin under weft: both see two, and sum over them
"""

import argparse
import os
import socket
import subprocess
import sys

PROCESSES = 2


def work(coordinator: str, process: int) -> None:
    import jax
    import numpy as np

    jax.distributed.initialize(
        coordinator, PROCESSES, process, coordinator_bind_address=coordinator
    )
    devices = jax.devices()
    line = f"process {process}: jax.device_count() is {len(devices)} ({devices[0].device_kind})"
    if jax.process_count() == PROCESSES:
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "devices"), jax.P("devices"))
        mine = np.full(jax.local_device_count(), process + 1, np.float32)
        shared = jax.make_array_from_process_local_data(sharding, mine)
        line += f", and the sum over all of them is {float(jax.jit(jax.numpy.sum)(shared))}"
    else:
        line += ", so no program can reach the other process"
    sys.stdout.write(line + "\n")


def launch(weft: bool) -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        coordinator = f"127.0.0.1:{server.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "weft", "WEFT_DRIVER": "toy"} if weft else {"JAX_PLATFORMS": "toy"}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, "--worker", coordinator, str(process)],
            env=os.environ | settings,
        )
        for process in range(PROCESSES)
    ]
    statuses = [worker.wait() for worker in workers]
    return int(any(statuses))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--weft", action="store_true", help="run with WEFT_DRIVER=toy")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments.worker[0], int(arguments.worker[1]))
    else:
        sys.exit(launch(arguments.weft))
