"""Makes a job's report from the flight records that `weft-run --log-dir` has kept.

Processes are shown as they were when the job failed, so that the same rules find the same cause.
"""

import json
import time
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from jax_plugins.weft import _native
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.inspect.cluster.report import Report, merge
from jax_plugins.weft.inspect.display import finding
from jax_plugins.weft.job.discovery import JobInfo
from jax_plugins.weft.launch.flight import FOLDER, FORMAT
from jax_plugins.weft.launch.job import signal_name
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import name_processes

# A process records four times a second.
_FROZEN_SECONDS = 1.5
_DIED = _native.LinkErrorKind.CLOSED
_JOB_FILES = "job.*.json"
# What reading a file can raise, if it is not what weft wrote.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, json_format.ParseError)


def inspect_folder(folder: Path, job_id: str, with_stacks: bool) -> Report:
    """Of the latest job there whose id starts with `job_id`. Raises WeftError."""
    try:
        *earlier, chosen = _jobs(folder, job_id)
        job, records, problems = _job(chosen), [], []
        for process in job.topology.processes:
            try:
                records.append(_load(chosen / f"process.{process.index}.{process.pid}.json"))
            except FileNotFoundError:
                records.append({})
            except _DAMAGE as error:
                records.append({})
                problems.append(f"The record of process {process.index} can't be read: {error}")
        report = _report(job, records, with_stacks)
    except _DAMAGE as error:
        raise WeftError(f"cannot read the flight record in {folder}: {error!r}") from None
    report["record"]["folder"] = str(chosen)
    notes = [finding("warning", problem) for problem in problems[:1]]
    if earlier:
        listing = ", ".join(each.name[:12] for each in reversed(earlier[-8:]))
        notes.append(
            finding("note", f"This is the latest job here. --job picks another: {listing}")
        )
    report["findings"][:0] = notes
    return report


def _jobs(folder: Path, job_id: str) -> list[Path]:
    """Oldest first. `folder` may be the log folder, or any on the way down to a job's own."""
    if not folder.is_dir():
        raise WeftError(f"{folder} is not a folder. Give the one that was `weft-run --log-dir`.")
    places = [folder, *folder.glob("*"), *folder.glob(f"{FOLDER}/*")]
    jobs = [each for each in places if any(each.glob(_JOB_FILES))]
    if not jobs:
        raise WeftError(
            f"{folder} has no flight record. `weft-run --log-dir` keeps one once a job of two or "
            "more processes has opened its devices. For a job that failed sooner, see the logs."
        )
    if not (fitting := [each for each in jobs if each.name.lower().startswith(job_id)]):
        names = ", ".join(sorted(each.name for each in jobs))
        raise WeftError(f"{folder} has no job {job_id}. It has {names}.")
    return sorted(fitting, key=_last_written)


def _last_written(folder: Path) -> float:
    """Copying a folder changes its files' own times."""
    for path in sorted(folder.glob("process.*.json")):
        try:
            return float(_load(path)["time"])
        except (*_DAMAGE, WeftError):
            continue
    return 0.0


def _load(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if content["format"] > FORMAT:
        raise WeftError(f"{path} is in format {content['format']}, of a newer weft. Upgrade weft.")
    return content


def _job(folder: Path) -> JobInfo:
    latest = max(
        folder.glob(_JOB_FILES), key=lambda path: list(map(int, path.name.split(".")[1:3]))
    )
    described = _load(latest)
    topology = json_format.ParseDict(described["topology"], pb.Topology(), True)
    return JobInfo(described["coordinator"], topology, b"")


def _report(job: JobInfo, records: list[dict[str, Any]], with_stacks: bool) -> Report:
    kept = [each for each in records if each]
    end = max((each["time"] for each in kept), default=time.time())
    failures = [each["status"]["failure"] for each in kept]
    outcomes = [each["outcome"] for each in kept]
    awaited = {
        peer for each in kept for rank in each["status"]["ranks"] for peer in rank["waiting_for"]
    }
    statuses = [
        _status(record, end, awaited, index in job.topology.absent, with_stacks)
        for index, record in enumerate(records)
    ]
    # The launcher knows how a process died, where its peers saw only that it had gone.
    has_died = any("lost" in each or each.get("kind") == _DIED for each in statuses)
    failure = next(filter(None, outcomes + failures if has_died else failures + outcomes), None)
    report = merge(job, statuses, {"time": end, "failure": failure})
    for process, record in zip(report["processes"], records, strict=True):
        process["exit"] = _exit(record)
    if missing := name_processes((i for i, each in enumerate(records) if not each), 4):
        advice = "If its host has a log folder of its own, copy that into this one."
        report["findings"].insert(
            0, finding("warning", f"There is no record of {missing}.", advice)
        )
    return report


def _status(
    record: dict[str, Any], end: float, awaited: set[int], is_out: bool, with_stacks: bool
) -> dict[str, Any]:
    """As the process would have answered as the job failed. `awaited` are devices."""
    if not record:
        return {"lost" if is_out else "unrecorded": True, "failure": None}
    status, ending = record["status"], record["exit"]
    knew = status["failure"] is not None and not status["finished"]
    if not knew or any(r["waiting_for"] or r["device"] in awaited for r in status["ranks"]):
        status["failure"] = None
    if not with_stacks:
        status["stacks"] = None
    if ending and not ending["status"] and (is_out or not knew):
        status |= {"finished": True, "failure": None}
    elif is_out:
        status["lost"] = True
    elif knew:
        pass  # However it ended, that came afterwards.
    elif ending and not ending["was_signalled"]:
        status |= {"unanswered": _exit(record), "kind": _DIED}
    elif record["silent_seconds"] > _FROZEN_SECONDS:
        status |= {"unanswered": "was frozen", "kind": _native.LinkErrorKind.SILENT}
    for rank in status["ranks"]:
        if "unanswered" in status or "lost" in status:
            rank |= {"current": None, "waiting_for": []}
        rank["current"] = rank["current"] and tuple(rank["current"])
        for each in rank["collectives"]:
            each["age_us"] += round((end - record["time"]) * 1e6)
    return status


def _exit(record: dict[str, Any]) -> str | None:
    if not record or not record["exit"]:
        return None
    status = record["exit"]["status"]
    return f"killed by {signal_name(-status)}" if status < 0 else f"exit code {status}"
