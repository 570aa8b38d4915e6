"""A job of stock JAX with its MPI collectives, under the Open MPI of this Python environment."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import types
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jobs

_TRANSPORTS = {"tcp": "tcp,self", "shm": "sm,self"}
_SECONDS_TO_START, _SECONDS_TO_END = 60, 10
# Open MPI listens on every address, whichever it is told to use. This leaves it only loopback.
ISOLATED = [
    *("unshare", "--net", "--map-root-user", "sh", "-c"),
    'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$0" "$@"',
]
# mpirun passes no descriptor on, so each process calls back.
_SOURCE = """
import os, socket, sys
import jax, jobs
rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
os.environ["WEFT_TEST_RANK"] = str(rank)
channel = socket.socket(socket.AF_UNIX)
channel.connect(f"{os.environ['CHANNELS']}/{rank}")
address = os.environ["WEFT_TEST_ADDRESS"]
jax.distributed.initialize(address, size, rank, cluster_detection_method="deactivate")
sys.argv[1:] = [str(channel.detach())]
jobs.serve()
"""


def why_unavailable() -> str | None:
    """jaxlib calls MPI through MPItrampoline, which loads a wrapper that the user builds."""
    # jaxlib itself refuses a bad value, when it is imported.
    if "MPITRAMPOLINE_LIB" not in os.environ:
        return f"set MPITRAMPOLINE_LIB to a libmpiwrapper.so built for the Open MPI in {sys.prefix}"
    trial = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)
    if trial.returncode:
        return f"it needs iproute2, and the right to make a namespace ({trial.stderr.strip()})"
    return None


class MpiJob(jobs.Job):
    """`size` processes of one device each. Its one child is mpirun."""

    def __init__(self, size: int, transport: str, env: dict[str, Any]) -> None:
        mpirun = [*ISOLATED, Path(sys.executable).with_name("mpirun"), "--allow-run-as-root"]
        # The caller binds the processes, in the same way as those of the other sides.
        mpirun += ["-n", str(size), "--bind-to", "none"]
        chosen = {"pml": "ob1", "btl": _TRANSPORTS[transport], "btl_tcp_if_include": "lo"}
        env = env | {f"OMPI_MCA_{name}": value for name, value in chosen.items()}
        env["JAX_CPU_COLLECTIVES_IMPLEMENTATION"] = "mpi"
        env["MPITRAMPOLINE_LIB"] = Path(os.environ["MPITRAMPOLINE_LIB"]).absolute()
        self.size = self.device_count = size
        self.broken, self._connections = False, []
        with contextlib.ExitStack() as stack:
            folder = env["CHANNELS"] = stack.enter_context(tempfile.TemporaryDirectory())
            listeners = [
                stack.enter_context(socket.create_server(f"{folder}/{rank}", family=socket.AF_UNIX))
                for rank in range(size)
            ]
            host, address = types.SimpleNamespace(prefix=mpirun), f"127.0.0.1:{jobs.free_port()}"
            jobs.Processes.__init__(self, _SOURCE, [1], env, [host], address)
            with contextlib.ExitStack() as if_failed:
                if_failed.push(self)
                for listener in listeners:
                    listener.settimeout(_SECONDS_TO_START)
                    self._connections.append(Connection(listener.accept()[0].detach()))
                if_failed.pop_all()

    def __exit__(self, *error: Any) -> None:
        # If it were only killed, mpirun would leave its processes running.
        [mpirun] = self.processes
        mpirun.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            mpirun.wait(_SECONDS_TO_END)
        super().__exit__(*error)
