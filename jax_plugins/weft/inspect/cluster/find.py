"""Finds the job that the user means.

A job on this host is found by its processes' notes, which need no secret and no answer from
process 0. Any other is described by its coordinator.
"""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from jax_plugins.weft import settings
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.job import discovery
from jax_plugins.weft.job.discovery import JobInfo
from weft_coordinator.address import HostPort, parse_typed, split
from weft_coordinator.client import DEFAULT_PORT, Client, CoordinatorError
from weft_coordinator.secret import peer_keys

_ON_A_HOST = (
    "On any host of the job, `pjrt_inspect cluster` needs no address and no secret, and it prints "
    "the coordinator's address."
)


def as_folder(text: str) -> Path | None:
    """The path, if the text is one and not an address. A folder's name comes before a host's."""
    if not text.strip():
        return None
    for path in map(os.path.expanduser, (text, text.strip())):
        if os.path.isdir(path):
            return Path(path)
    try:
        parse_typed(text.strip())
    except ValueError:
        return Path(path) if "/" in path and "://" not in path else None
    return Path(path) if path.endswith("/") and ":" not in path else None


def find_job(address: str, job_id: str, timeout: float) -> JobInfo:
    """`address` and `job_id` may be empty. Raises WeftError unless exactly one job fits."""
    local = discovery.local_jobs()
    fitting = [job for job in local if job.topology.job.startswith(job_id)]
    if address:
        host, port = _parse(address)
        names = _aliases(host)
        fitting = [
            job
            for job in fitting
            if any(name in names and port in (None, own) for name, own in _places(job))
        ]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise WeftError(f"{len(fitting)} jobs are running here. Choose one:{_listing(fitting)}")
    try:
        return _describe(address, job_id, timeout)
    except WeftError as error:
        others = f"\nRunning on this host:{_listing(local)}" if local else ""
        raise WeftError(error.problem + others) from None


def _parse(address: str) -> tuple[str, int | None]:
    try:
        return parse_typed(address)
    except ValueError as error:
        raise WeftError(error) from None


def _aliases(host: str) -> set[str]:
    """The host's name, and the addresses that it resolves to."""
    try:
        return {host, *(str(entry[4][0]) for entry in socket.getaddrinfo(host, None))}
    except (OSError, UnicodeError):
        return {host}


def _places(job: JobInfo) -> Iterator[tuple[str, int | None]]:
    """Each host and port by which someone might know the job."""
    for coordinator in filter(None, (job.coordinator, job.jax_coordinator)):
        host, number = split(coordinator)
        yield host.lower(), number
        if coordinator == job.jax_coordinator or job.topology.processes[0].address in host:
            yield job.topology.processes[0].host.lower(), number
            yield job.topology.processes[0].address, number
    for process in job.topology.processes:
        yield process.host.lower(), process.port
        yield process.address, process.port


def _listing(jobs: list[JobInfo]) -> str:
    return "".join(
        f"\n  pjrt_inspect cluster --job {job.topology.job}  # {len(job.topology.processes)} "
        f"processes; process 0 is pid {job.topology.processes[0].pid} on "
        f"{job.topology.processes[0].host}"
        for job in jobs
    )


def _describe(address: str, job_id: str, timeout: float) -> JobInfo:
    given = settings.given()
    address = address or given.get("WEFT_COORDINATOR", "")
    if not address:
        which = f"weft job {job_id}" if job_id else "weft job"
        raise WeftError(
            f"no {which} is running on this host. A job shows once all of its processes (two or "
            "more) have joined, and only to its own user, in its own container. For a job "
            "elsewhere, give its coordinator's address."
        )
    if not (token := given.get("WEFT_TOKEN")):
        raise WeftError(
            f"no job on this host is at {address}, nor is that a folder, and asking its "
            "coordinator needs the job's secret. Set WEFT_TOKEN to the value that the job was "
            f"started with. {_ON_A_HOST}"
        )
    tls = settings.read({"WEFT_TLS": given.get("WEFT_TLS", "")}).tls
    host, port = _parse(address)
    coordinator = str(HostPort(host, port or DEFAULT_PORT))
    try:
        with Client(coordinator, token, tls=tls) as client:
            topology = client.describe(job_id, timeout)
    except CoordinatorError as error:
        guess = "" if port else f" Port {DEFAULT_PORT} is only weft-coordinator's default."
        raise WeftError(f"{str(error).rstrip('.')}.{guess} {_ON_A_HOST}") from None
    return JobInfo(coordinator, topology, peer_keys(token, topology.job))
