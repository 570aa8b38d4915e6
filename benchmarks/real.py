"""Whole programs on weft, on stock JAX with Gloo and with MPI, and on one device."""

import sys
from collections.abc import Iterator, Mapping

import jobs
import mpi_job
import numpy as np
import real_programs
from harness import Figure, bind_cores, compare, ratio, start

_ALONE = "one device"
_ROUNDS = 9
# Each has its steps in a round, its case, and that one's arguments. NetKet has to come last.
_PROGRAMS = {
    "diffrax PDE": (2, real_programs.phase_field, 256, 2.0),
    "decoding": (4, real_programs.decoding, 12, 768, 50304),
    "transformer, FSDP": (2, real_programs.transformer, 256, 2, True),
    "transformer, tensor": (2, real_programs.transformer, 256, 2, False),
    "NetKet VMC": (1, real_programs.ground_state, 6, 2048),
}


def _assert_same_results(name: str, sides: Mapping[str, jobs.Job]) -> None:
    [expected] = sides[_ALONE].run(real_programs.latest)
    for side, job in sides.items():
        for found in job.run(real_programs.latest):
            for ours, theirs in zip(found, expected, strict=True):
                tolerance = 0 if theirs.dtype.kind == "i" else 1e-4
                where = f"{name} gives another result on {side} than on {_ALONE}"
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=where)


def real() -> Iterator[Figure]:
    """Speed-up of whole programs on two processes"""
    names = ["Gloo", "Gloo batch", "tcp", "shm"]
    if reason := mpi_job.why_unavailable():
        print(f"Skipped JAX's MPI collectives: {reason}\n", file=sys.stderr)
    else:
        names += ["MPI tcp", "MPI shm"]
    with start(names) as sides, start(["stock"], [1]) as alone:
        # weft-run and mpirun bind their processes. Plain Gloo is much slower if it is bound.
        for side in names[1:]:
            bind_cores(sides[side])
        sides[_ALONE] = alone["stock"]
        for name, (steps, *case) in _PROGRAMS.items():
            seconds = compare(sides, *case, rounds=_ROUNDS, steps=steps)
            _assert_same_results(name, sides)
            for own in ("tcp", "shm"):
                for peer in ("Gloo", "Gloo batch", f"MPI {own}", _ALONE):
                    if peer in sides:
                        target = 1 if peer == "Gloo" else None
                        yield ratio(f"{name}, {own} over {peer}", seconds, peer, own, target=target)
