"""Lets `pjrt_inspect cluster` find the jobs on this host.

Each process keeps a note in an unnamed file. The kernel shows it, under /proc, only to the same
user, and it goes when the process does.
"""

import base64
import contextlib
import dataclasses
import json
import os
from pathlib import Path

from jax_plugins.weft import memfd
from weft_coordinator import coordinator_pb2 as pb

_NAME = "weft-job"


@dataclasses.dataclass(frozen=True)
class JobInfo:
    coordinator: str
    topology: pb.Topology
    keys: bytes = dataclasses.field(repr=False)
    jax_coordinator: str = ""  # What jax.distributed.initialize was given.


def _jax_coordinator() -> str:
    from jax_plugins.weft.compat import distributed  # Reading notes needs no JAX.

    return distributed.coordinator_address() or ""


def announce(job: JobInfo) -> int:
    """Returns the note's file descriptor."""
    jax_coordinator = job.jax_coordinator or _jax_coordinator()
    topology = job.topology.SerializeToString()
    parts = [job.coordinator.encode(), topology, job.keys, jax_coordinator.encode()]
    descriptor = memfd.create(_NAME)
    os.fchmod(descriptor, 0o600)
    with open(descriptor, "w", closefd=False) as note:
        json.dump([base64.b64encode(part).decode() for part in parts], note)
    return descriptor


def _read(note: Path) -> JobInfo:
    coordinator, topology, keys, jax = map(base64.b64decode, json.loads(note.read_text()))
    return JobInfo(coordinator.decode(), pb.Topology.FromString(topology), keys, jax.decode())


def _age(job: JobInfo) -> tuple[int, int]:
    """In a recoverable job, some processes know more than others."""
    return job.topology.epoch, max((loss.number for loss in job.topology.losses), default=0)


def local_jobs() -> list[JobInfo]:
    """The jobs that have a process in this network namespace, one of each."""
    jobs: dict[str, JobInfo] = {}
    here = os.readlink("/proc/self/ns/net")
    for process in Path("/proc").glob("[0-9]*"):
        # It may be another user's, or gone by now, or its note may be half written.
        with contextlib.suppress(OSError, ValueError):
            if os.readlink(process / "ns/net") != here:
                continue
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(descriptor) == f"/memfd:{_NAME} (deleted)":
                        job = _read(descriptor)
                        known = jobs.get(job.topology.job, job)
                        jobs[job.topology.job] = max(job, known, key=_age)
    return list(jobs.values())
