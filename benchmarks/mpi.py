"""Builds and runs the programs of bare/, under the Open MPI of this Python environment."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from harness import HERE, SIZES, Figure, ratio

_BUILD = HERE.parent / "build" / "bare"
_WIRE_SIZES = dict(
    sorted({**SIZES, "4 KiB": 4 << 10, "256 KiB": 256 << 10}.items(), key=lambda each: each[1])
)
_MPI_TRANSPORTS = {
    "tcp": ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"],
    "shm": ["--mca", "btl", "sm,self"],
}


def _run(*command: object) -> str:
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return subprocess.check_output(
        list(map(str, command)), env={**os.environ, "PATH": path}, text=True
    )


def _measure(program: str, transport: str, *arguments: object) -> list[dict[str, float]]:
    """Each side's seconds, at each size."""
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-DCMAKE_PREFIX_PATH={sys.prefix}"]
    _run("cmake", "-S", HERE / "bare", "-B", _BUILD, *options)
    _run("cmake", "--build", _BUILD, "--parallel", os.cpu_count(), "--target", program)
    mpirun = ["mpirun", "--allow-run-as-root", "-n", 2, "--mca", "pml", "ob1"]
    output = _run(*mpirun, *_MPI_TRANSPORTS[transport], _BUILD / program, *arguments)
    return list(map(json.loads, output.splitlines()))


def wire() -> Iterator[Figure]:
    """What the checksum and TLS cost the all-reduce over TCP, with no JAX, on two processes"""
    results = _measure("wire", "tcp", *_WIRE_SIZES.values())
    for over, under, target in ("checksum", "no checksum", 1.1), ("TLS", "OpenSSL", 1.3):
        for label, seconds in zip(_WIRE_SIZES, results, strict=True):
            name = f"{label}, time with {over} over {under}"
            yield ratio(name, seconds, over, under, target=target, ceiling=True)


def accounts() -> Iterator[Figure]:
    """What accounting for waits costs the all-reduce, with no JAX, on two processes"""
    for transport in _MPI_TRANSPORTS:
        results = _measure("accounts", transport, transport, *SIZES.values())
        for label, seconds in zip(SIZES, results, strict=True):
            name = f"{label}, {transport}, time with accounts over without"
            yield ratio(name, seconds, "with", "without", target=1.03, ceiling=True)


def bare() -> Iterator[Figure]:
    """The all-reduce with no JAX, on two processes"""
    for transport in _MPI_TRANSPORTS:
        results = _measure("bare", transport, transport, *SIZES.values())
        limit = "a raw socket" if transport == "tcp" else "memcpy"
        for (label, size), seconds in zip(SIZES.items(), results, strict=True):
            seconds[transport], seconds[limit] = seconds["weft"], seconds["limit"]
            name = f"{label}, {transport}"
            yield ratio(f"{name}, speed-up", seconds, "Open MPI", transport, target=1, size=size)
            if transport == "tcp" or size > 8:
                yield ratio(f"{name}, time over {limit}", seconds, transport, limit, size=size)
