"""Builds and runs the programs of bare/, under the MPIs of this Python environment."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import HERE, SIZES, Figure, Timing, ratio
from mpi_job import ISOLATED

_BUILD = HERE.parent / "build" / "bare"
_PREFIX = Path(sys.prefix)
_KINDS = {
    **{kind: kind for kind in ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")},
    "permute": "collective-permute",
}
_MANY_SIZES = {
    **{f"{size} B": size for size in (8, 64, 512)},
    **{f"{size} KiB": size << 10 for size in (4, 16, 64, 256)},
    **{f"{size} MiB": size << 20 for size in (1, 4, 16, 64)},
}
_WIRE_SIZES = {
    label: size for label, size in _MANY_SIZES.items() if label in (*SIZES, "4 KiB", "256 KiB")
}


@dataclasses.dataclass(frozen=True)
class _Mpi:
    """Each binds a process to a core. Intel's does so unasked."""

    prefix: Path
    program: str
    options: str


def _open_mpi(transport: str) -> _Mpi:
    ways = "sm,self" if transport == "shm" else "tcp,self --mca btl_tcp_if_include lo"
    return _Mpi(_PREFIX, "bare", f"--allow-run-as-root --mca pml ob1 --mca btl {ways}")


_THROUGH_MEMORY = {
    "Open MPI": _open_mpi("shm"),
    "MPICH": _Mpi(_PREFIX / "mpich", "bare-mpich", "-launcher fork -bind-to core"),
    "Intel MPI": _Mpi(_PREFIX / "impi-rt", "bare-mpich", "-launcher fork -genv I_MPI_FABRICS shm"),
}


def _run(prefix: Path, *command: object) -> str:
    path = os.pathsep.join([str(prefix / "bin"), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "LD_LIBRARY_PATH": str(prefix / "lib")}
    return subprocess.check_output(list(map(str, command)), env=env, text=True)


@functools.cache
def _build(program: str) -> Path:
    places = f"-DOPEN_MPI={_PREFIX}", f"-DMPICH={_THROUGH_MEMORY['MPICH'].prefix}"
    _run(_PREFIX, "cmake", "-S", HERE / "bare", "-B", _BUILD, "-DCMAKE_BUILD_TYPE=Release", *places)
    _run(_PREFIX, "cmake", "--build", _BUILD, "--parallel", os.cpu_count(), "--target", program)
    return _BUILD / program


def _measure(mpi: _Mpi, program: str, *arguments: object) -> list[dict[str, float]]:
    """Each side's seconds, at each size."""
    if (trial := subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"MPI runs in a namespace, which can't be made: {trial.stderr.strip()}")
    mpiexec = mpi.prefix / "bin" / "mpiexec", *mpi.options.split(), "-n", 2
    output = _run(mpi.prefix, *ISOLATED, *mpiexec, _build(program), *arguments)
    return [
        {side: Timing.of(rounds) for side, rounds in json.loads(line).items()}
        for line in output.splitlines()
        if line.startswith("{")
    ]


def wire() -> Iterator[Figure]:
    """What the checksum and TLS cost the all-reduce over TCP, with no JAX, on two processes"""
    results = _measure(_open_mpi("tcp"), "wire", *_WIRE_SIZES.values())
    for over, under, target in ("checksum", "no checksum", 1.1), ("TLS", "OpenSSL", 1.3):
        for label, seconds in zip(_WIRE_SIZES, results, strict=True):
            name = f"{label}, time with {over} over {under}"
            yield ratio(name, seconds, over, under, target=target, ceiling=True)


def accounts() -> Iterator[Figure]:
    """What accounting for waits costs the all-reduce, with no JAX, on two processes"""
    for transport in ("tcp", "shm"):
        results = _measure(_open_mpi(transport), "accounts", transport, *SIZES.values())
        for label, seconds in zip(SIZES, results, strict=True):
            name = f"{label}, {transport}, time with accounts over without"
            yield ratio(name, seconds, "with", "without", target=1.03, ceiling=True)


def bare() -> Iterator[Figure]:
    """The all-reduce with no JAX, on two processes, against Open MPI's and the medium's limit"""
    for transport, limit in ("tcp", "a raw socket"), ("shm", "memcpy"):
        results = _measure(_open_mpi(transport), "bare", transport, "all-reduce", *SIZES.values())
        for (label, size), found in zip(SIZES.items(), results, strict=True):
            seconds = {transport: found["weft"], limit: found["limit"], "Open MPI": found["MPI"]}
            name = f"{label}, {transport}"
            yield ratio(f"{name}, speed-up", seconds, "Open MPI", transport, target=1, size=size)
            if transport == "tcp" or size > 8:
                yield ratio(f"{name}, time over {limit}", seconds, transport, limit, size=size)


def fastest() -> Iterator[Figure]:
    """Speed-up over the fastest of three MPIs, with no JAX, on two processes that share memory"""
    for name, mpi in _THROUGH_MEMORY.items():
        if not mpi.prefix.is_dir():
            pytest.skip(f"{name} is not in {mpi.prefix}. `make bench` installs it where it can.")
    for kind, xla_name in _KINDS.items():
        results = {
            name: _measure(mpi, mpi.program, "shm", xla_name, *_MANY_SIZES.values())
            for name, mpi in _THROUGH_MEMORY.items()
        }
        for place, (label, size) in enumerate(_MANY_SIZES.items()):
            target = 1.2 if (kind, label) == ("all-reduce", "1 MiB") else 1
            # A process can load only one MPI, so each is timed in turn with a weft of its own.
            turns = {name: {**e[place], name: e[place]["MPI"]} for name, e in results.items()}
            figures = (
                ratio(f"{kind}, {label}", seconds, name, "weft", target=target, size=size)
                for name, seconds in turns.items()
            )
            yield min(figures, key=lambda each: each.value)
