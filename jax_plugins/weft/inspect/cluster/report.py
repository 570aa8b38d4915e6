"""Asks every process for its status, and merges the answers.

A thread of the native library answers, so a process that holds the GIL still does.
"""

import collections
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jax_plugins.weft import _native
from jax_plugins.weft.inspect.cluster import diagnosis
from jax_plugins.weft.job import transports
from jax_plugins.weft.job.discovery import JobInfo
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator import open_files

Report = dict[str, Any]
_MOST_AT_ONCE = 1024
# Its host answered for it, or something else has its port.
_GONE = (_native.LinkErrorKind.REFUSED, _native.LinkErrorKind.CLOSED)


def inspect_job(job: JobInfo, timeout: float) -> Report:
    """Takes about `timeout` seconds at most for each 1,024 processes that don't answer."""
    with ThreadPoolExecutor(max(1, min(_MOST_AT_ONCE, open_files.raise_limit() // 2))) as pool:
        statuses = list(pool.map(lambda each: _ask(each, job, timeout), job.topology.processes))
    return merge(job, statuses)


def _ask(process: pb.Process, job: JobInfo, timeout: float) -> dict[str, Any]:
    if process.index in job.topology.absent:
        return {"lost": True, "failure": None}
    tls = transports.uses_tls(job.topology)
    try:
        return _native.query_status(process.address, process.port, job.keys, float(timeout), tls)
    except _native.LinkError as error:
        return {"unanswered": str(error), "kind": error.kind}


def _state(status: dict[str, Any]) -> str:
    if "lost" in status:
        return "lost"
    if "unanswered" in status:
        return "gone" if status["kind"] in _GONE else "silent"
    if status["failure"]:
        return "failed"
    if status["finished"]:
        return "finished"
    return "waiting" if any(rank["waiting_for"] for rank in status["ranks"]) else "running"


def merge(job: JobInfo, statuses: list[dict[str, Any]]) -> Report:
    """docs/pjrt-inspect.md describes the result."""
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
    }
    diagnosis.diagnose(report, [rank for _, rank in ranks])
    return report


def _who(process: pb.Process) -> dict[str, Any]:
    return {name: getattr(process, name) for name in ("index", "incarnation", "host", "pid")}


def _links(ranks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A device's programs and its copies have separate connections to a peer. They count as one."""
    totals: dict[tuple[int, int, str], collections.Counter[str]] = {}
    for rank in ranks:
        for link in rank["links"]:
            key = rank["device"], link["peer"], link["transport"]
            total = totals.setdefault(key, collections.Counter())
            for count in ("bytes_sent", "bytes_received"):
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
        "seconds": rank["waited_ms"] / 1000,
        "waiting_for": sorted(set(rank["waiting_for"])),
    }
