"""A process of the Gloo job, on stock JAX. It answers each request with (answer, problem)."""

import functools
import math
import os
import sys
import threading
from multiprocessing.connection import Connection

import jax
from jax.extend.backend import register_backend_factory

from jax_plugins.weft.bench import timing
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.compat import stock_cpu


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _join(coordinator: str, count: int, index: int, address: str, timeout: float) -> Peers:
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=math.ceil(timeout) + 60,  # The parent is to give up first.
    )
    # Left to itself, Gloo takes the address of the host's name, which may be any or none.
    factory = functools.partial(stock_cpu.open_with_gloo, address)
    register_backend_factory("cpu", factory, priority=0, fail_quietly=False)
    peers = Peers(jax.devices())
    peers.share(None)
    return peers


def _serve(parent: Connection) -> None:
    place, effort, timeout = parent.recv()
    coordinator, count, index, address = place
    peers = _join(coordinator, count, index, address, timeout)
    parent.send((True, ""))
    while True:
        measured = timing.measure(parent.recv(), peers, effort, lambda _: ["gloo"])
        if measured.faults:
            raise RuntimeError(f"its result is wrong: {measured.faults[0]}")
        parent.send((measured.describe(), ""))


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    parent = Connection(int(sys.argv[1]))
    try:
        _serve(parent)
    except Exception as error:
        parent.send((None, " ".join(str(error).split())[:500] or type(error).__name__))
    finally:
        os._exit(1)  # JAX's shutdown would wait for the others.


if __name__ == "__main__":
    main()
