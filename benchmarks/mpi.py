"""Builds and runs bare/bare.cc, against the Open MPI of this Python environment."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from harness import HERE, SIZES, Figure, ratio

_BUILD = HERE.parent / "build" / "bare"
_MPI_TRANSPORTS = {
    "tcp": ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"],
    "shm": ["--mca", "btl", "sm,self"],
}


def _run(*command: object) -> str:
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return subprocess.check_output(
        list(map(str, command)), env={**os.environ, "PATH": path}, text=True
    )


def bare() -> Iterator[Figure]:
    """The all-reduce with no JAX, on two processes"""
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_PREFIX_PATH={sys.prefix}"]
    _run("cmake", "-S", HERE / "bare", "-B", _BUILD, *options)
    _run("cmake", "--build", _BUILD, "--parallel", os.cpu_count())
    for transport, flags in _MPI_TRANSPORTS.items():
        mpirun = ["mpirun", "--allow-run-as-root", "-n", 2, "--mca", "pml", "ob1", *flags]
        lines = _run(*mpirun, _BUILD / "bare", transport, *SIZES.values()).splitlines()
        limit = "a raw socket" if transport == "tcp" else "memcpy"
        for (label, size), line in zip(SIZES.items(), lines, strict=True):
            seconds = json.loads(line)
            seconds[transport], seconds[limit] = seconds["weft"], seconds["limit"]
            name = f"{label}, {transport}"
            yield ratio(f"{name}, speed-up", seconds, "Open MPI", transport, target=1, size=size)
            if transport == "tcp" or size > 8:
                yield ratio(f"{name}, time over {limit}", seconds, transport, limit, size=size)
