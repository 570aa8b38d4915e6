"""Says who is holding a job up. The rule is the one that the job goes by: plugin/job/blame.h."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jax_plugins.weft import _native
from jax_plugins.weft.inspect.display import duration, finding, rate
from weft_coordinator.job import name_processes

_MOST_NAMED = 4
_WELL = "Every process answers, and none is waiting."
_ENDED = "The job has ended."
_SAME_PROGRAMS = "Every process must run the same programs in the same order."
_SLOW = "has not reached this collective", "--stacks shows where it is."
_MEANINGS = {
    "gone": ("has exited", "See its log."),
    "lost": ("is out of the job", "A new process with its id joins at the next block."),
    "silent": (
        "does not answer: it is frozen or cut off",
        "On {host}, check `ps -o stat -p {pid}`, and that port {port} can be reached from here.",
    ),
    "failed": ("has failed", "See its log."),
    "finished": ("has finished its program", _SAME_PROGRAMS),
    "unknown": ("has left no record", "See its log."),
    "running": _SLOW,
    "waiting": _SLOW,  # On another of its devices.
}
_IN_A_RECORD = {"silent": "was frozen", "lost": "was put out of the job"}
_BLAMED_AS = {
    **_native.ProcessState.__members__,
    "lost": _native.ProcessState.gone,
    "unknown": _native.ProcessState.silent,
}


def owners(report: Mapping[str, Any]) -> dict[int, int]:
    """Each device's process."""
    return {device: each["index"] for each in report["processes"] for device in each["devices"]}


def diagnose(report: dict[str, Any], ranks: Iterable[Mapping[str, Any]]) -> None:
    """Adds `causes` and `findings`, and a `cause` to each wait. `ranks` are from all statuses."""
    processes, owner = report["processes"], owners(report)
    chains = _native.assign_blame(
        [(r["device"], r["current"], r["waiting_for"]) for r in ranks if r["current"]],
        [_BLAMED_AS[each["state"]] for each in processes for _ in each["devices"]],
    )
    cause_of = {device: owner[culprit] for device, culprit in chains.culprits.items()}
    for wait in report["waits"]:
        wait["cause"] = cause_of.get(wait["device"])
    report["causes"] = list(dict.fromkeys(owner[end] for end in chains.ends))
    found = _findings(report, chains.under_way)
    if record := report["record"]:
        found = [each for each in found if each["message"] not in (_WELL, _ENDED)]
        if record["failure"]:
            found.insert(0, finding("error", f"The job failed: {record['failure']}"))
    report["findings"] = found or [finding("note", "The record shows no failure.")]


def _findings(report: Mapping[str, Any], under_way: set[int]) -> list[dict[str, str]]:
    processes, waits, causes = report["processes"], report["waits"], set(report["causes"])
    if all(each["state"] in ("gone", "lost") for each in processes):
        return [finding("note", _ENDED)]
    failures = dict.fromkeys(each["problem"] for each in processes if each["state"] == "failed")
    what = (
        "Its launches fail until its next block" if report["recoverable"] else "The job has failed"
    )
    found = [
        finding("error", f"{what}: {text}") for text in list(failures)[:1] if not report["record"]
    ]
    found += [*_about_stragglers(report), *_about_slow_links(report)]
    if names := name_processes((each["index"] for each in report["joining"]), _MOST_NAMED):
        found.append(finding("note", f"A replacement is starting for {names}."))
    for state in ("lost", "gone", "silent"):
        unexplained = [p for p in processes if p["state"] == state and p["index"] not in causes]
        if unexplained:
            found.append(_about(report, unexplained, "warning", ""))
    blameless = [wait for wait in waits if wait["cause"] is None]
    if names := _name_waiters(wait for wait in blameless if wait["device"] in under_way):
        message = (
            f"The waits of {names} lead to devices that are in the same collective, and have only "
            "just arrived or are still moving its data."
        )
        found.append(finding("note", message))
    if names := _name_waiters(wait for wait in blameless if wait["device"] not in under_way):
        advice = f"Check the network between them. {_SAME_PROGRAMS}"
        found.append(finding("warning", f"The waits of {names} lead round in a circle.", advice))
    if causes:
        count = len({wait["process"] for wait in waits})
        longest = duration(max(wait["seconds"] for wait in waits))
        verb = "process has" if count == 1 else "processes have"
        found.append(finding("warning", f"{count} {verb} waited for up to {longest}."))
    for state in dict.fromkeys(processes[cause]["state"] for cause in report["causes"]):
        ends = [p for p in processes if p["state"] == state and p["index"] in causes]
        level = "warning" if _MEANINGS[state] is _SLOW else "error"
        found.append(_about(report, ends, level, "At the end of the chain, "))
    return found or [finding("note", _WELL)]


def _about_stragglers(report: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    for cost, alike in itertools.groupby(report["stragglers"], lambda each: each["cost"]):
        first, *others = group = list(alike)
        processes = [report["processes"][each["process"]] for each in group]
        last, ending = min(sum(each["arrives_last"] for each in group), 1), "" if others else "s"
        message = (
            f"Over {duration(first['seconds'])}, "
            f"{name_processes((each['index'] for each in processes), _MOST_NAMED)} "
            f"arrive{ending} last at {last:.0%} of collectives, and cost{ending} the others "
            f"{cost:.0%} of their time. The delay arises outside collectives."
        )
        if others and len({each["address"] for each in processes}) == 1:
            message += f" All are on {processes[0]['host']}."
        if not others and first["device"] is not None:
            message += f" Of its devices, {first['device']} is the slow one."
        advice = (
            "Look at pid {pid} on {host}: its input, its share of the work, and what else runs "
            "there. --stacks shows what it is doing."
        )
        yield finding("warning", message, advice.format(**processes[0]))


def _about_slow_links(report: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    processes, links = report["processes"], report["slow_links"]
    advice = (
        "Check the adapters, cables and switch ports on the way, and that the receiver has a core "
        "to run on. `python -m jax_plugins.weft.bench --matrix` times each pair of hosts."
    )
    for each in links[:_MOST_NAMED]:
        source, target = processes[each["source"]], processes[each["target"]]
        message = (
            f"The link from process {source['index']} ({source['host']}) to process "
            f"{target['index']} ({target['host']}) is slow: it moves "
            f"{rate(each['bytes_per_second'])}, far less than the others, and takes "
            f"{each['cost']:.0%} of its receiver's time."
        )
        yield finding("warning", message, advice if each is links[:_MOST_NAMED][-1] else "")
    ends = [{processes[each[end]]["address"] for end in ("source", "target")} for each in links]
    if len(common := set.intersection(*ends) if ends else set()) == 1:
        host = next(each["host"] for each in processes if each["address"] in common)
        yield finding("warning", f"All {len(links)} slow links lead to or from {host}.")
    elif len(links) > _MOST_NAMED:
        yield finding("warning", f"{len(links)} links are slow. --json has them all.")


def _name_waiters(waits: Iterable[Mapping[str, Any]]) -> str:
    return name_processes(sorted({wait["process"] for wait in waits}), _MOST_NAMED)


def _about(
    report: Mapping[str, Any], processes: list[dict[str, Any]], level: str, opening: str
) -> dict[str, str]:
    """A finding on processes that are in the same state."""
    first, *others = processes
    meaning, advice = _MEANINGS[first["state"]]
    if report["record"] and first["state"] in _IN_A_RECORD:
        meaning, advice = _IN_A_RECORD[first["state"]], "See its log, and its host's."
    message = f"{opening}process {first['index']} ({first['host']}) {meaning}.{_likewise(others)}"
    return finding(level, message, advice.format(**first))


def _likewise(others: Iterable[Mapping[str, Any]]) -> str:
    names = name_processes((each["index"] for each in others), _MOST_NAMED)
    return f" The same goes for {names}." if names else ""
