"""Asks every process for its status, and merges the answers.

A thread of the native library answers, so a process that holds the GIL still does.
"""

import collections
import functools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jax_plugins.weft import _native
from jax_plugins.weft.inspect.cluster import diagnosis, rates, stacks, stragglers
from jax_plugins.weft.job import transports
from jax_plugins.weft.job.discovery import JobInfo
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator import open_files

Report = dict[str, Any]
_MOST_AT_ONCE = 1024
# Its host answered for it, or something else has its port.
_GONE = (_native.LinkErrorKind.REFUSED, _native.LinkErrorKind.CLOSED)


def follow_job(
    job: JobInfo, timeout: float, with_stacks: bool, interval: float | None
) -> Iterator[Report]:
    """A report after each `interval` until the job has ended, or with none, one report."""
    earlier: tuple[float, Report] | None = None
    while True:
        now, report = time.monotonic(), inspect_job(job, timeout, with_stacks)
        if earlier:
            report["rates"] = rates.between(earlier[1], report, now - earlier[0])
        earlier = now, report
        yield report
        if interval is None or all(each["state"] == "gone" for each in report["processes"]):
            return
        time.sleep(interval)


def inspect_job(job: JobInfo, timeout: float, with_stacks: bool = False) -> Report:
    """Takes about `timeout` seconds at most for each 1,024 processes that don't answer."""
    with ThreadPoolExecutor(max(1, min(_MOST_AT_ONCE, open_files.raise_limit() // 2))) as pool:
        ask = functools.partial(_ask, job=job, timeout=timeout, with_stacks=with_stacks)
        statuses = list(pool.map(ask, job.topology.processes))
    return merge(job, statuses)


def _ask(process: pb.Process, job: JobInfo, timeout: float, with_stacks: bool) -> dict[str, Any]:
    if process.index in job.topology.absent:
        return {"lost": True, "failure": None}
    tls = transports.uses_tls(job.topology)
    try:
        return _native.query_status(
            process.address, process.port, job.keys, float(timeout), tls, with_stacks
        )
    except _native.LinkError as error:
        return {"unanswered": str(error), "kind": error.kind}


def _state(status: dict[str, Any]) -> str:
    if "lost" in status:
        return "lost"
    if "unrecorded" in status:
        return "unknown"
    if "unanswered" in status:
        return "gone" if status["kind"] in _GONE else "silent"
    if status["failure"]:
        return "failed"
    if status["finished"]:
        return "finished"
    return "waiting" if any(rank["waiting_for"] for rank in status["ranks"]) else "running"


def merge(
    job: JobInfo, statuses: list[dict[str, Any]], record: dict[str, Any] | None = None
) -> Report:
    """docs/pjrt-inspect.md describes the result. `record` is for statuses from a flight record."""
    processes, first = [], 0
    for process, status in zip(job.topology.processes, statuses, strict=True):
        processes.append(
            {
                "index": process.index,
                "host": process.host,
                "address": process.address,
                "port": process.port,
                "pid": process.pid,
                "incarnation": process.incarnation or 1,
                "devices": list(range(first, first + len(process.devices))),
                "device_kinds": sorted({device.kind for device in process.devices}),
                "state": _state(status),
                "problem": status.get("unanswered") or status["failure"],
                "epoch": status.get("epoch"),
                "collective_count": _collective_count(status),
            }
        )
        first += len(process.devices)
    ranks = [
        (process["index"], rank)
        for process, status in zip(processes, statuses, strict=True)
        for rank in status.get("ranks", [])
    ]
    report = {
        "job": job.topology.job,
        "coordinator": job.coordinator,
        "requirements": dict(sorted(job.topology.requirements.items())),
        "recoverable": bool(job.topology.epoch),
        "processes": processes,
        "losses": [
            {
                **_who(each.process),
                "time": each.time,
                "cause": each.cause,
                "finished": each.finished,
            }
            for each in job.topology.losses
        ],
        "joining": [_who(each) for each in job.topology.joining],
        "links": _links([rank for _, rank in ranks]),
        "collectives": [each for index, rank in ranks for each in _collectives(index, rank)],
        "waits": [_wait(index, rank) for index, rank in ranks if rank["waiting_for"]],
        "stacks": stacks.group(
            (index, status["stacks"])
            for index, status in enumerate(statuses)
            if status.get("stacks")
        ),
        "rates": [],
        "record": record,
    }
    stragglers.assess(report, ranks)
    diagnosis.diagnose(report, [rank for _, rank in ranks])
    return report


def _collective_count(status: dict[str, Any]) -> int | None:
    """That of its busiest device."""
    if "ranks" not in status:
        return None
    return max(
        (rank["collective_count"] for rank in status["ranks"] if not rank["lane"]), default=0
    )


def _who(process: pb.Process) -> dict[str, Any]:
    return {name: getattr(process, name) for name in ("index", "incarnation", "host", "pid")}


def _links(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A device's programs and its copies have separate connections to a peer. They count as one."""
    totals: dict[tuple[int, int, str], collections.Counter[str]] = {}
    for rank in ranks:
        for link in rank["links"]:
            key = rank["device"], link["peer"], link["transport"]
            total = totals.setdefault(key, collections.Counter())
            for count in ("bytes_sent", "bytes_received", "waited_us", "moving_us", "blocked_us"):
                total[count] += link[count]
    return [
        {"device": device, "peer": peer, "transport": transport, **total}
        for (device, peer, transport), total in sorted(totals.items())
    ]


def _collectives(process: int, rank: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"process": process, "device": rank["device"], **each} for each in rank["collectives"]]


def _wait(process: int, rank: dict[str, Any]) -> dict[str, Any]:
    return {
        "process": process,
        "device": rank["device"],
        "collective": rank["collectives"][-1]["label"],
        "source": rank["collectives"][-1]["source"],
        "seconds": rank["waited_ms"] / 1000,
        "waiting_for": sorted(set(rank["waiting_for"])),
    }
