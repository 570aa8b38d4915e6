"""Says who is holding a job up. The rule is the one that the job goes by: plugin/job/blame.h."""

from collections.abc import Iterable, Mapping
from typing import Any

from jax_plugins.weft import _native
from jax_plugins.weft.inspect.display import duration, finding
from weft_coordinator.job import name_processes

_MOST_NAMED = 4
_SAME_PROGRAMS = "Every process must run the same programs in the same order."
_SLOW = "has not reached this collective", "`py-spy dump --pid {pid}` on {host} shows where it is."
_MEANINGS = {
    "gone": ("has exited", "See its log."),
    "lost": ("is out of the job", "A new process with its id joins at the next block."),
    "silent": (
        "does not answer: it is frozen or cut off",
        "On {host}, check `ps -o stat -p {pid}`, and that port {port} can be reached from here.",
    ),
    "failed": ("has failed", "See its log."),
    "finished": ("has finished its program", _SAME_PROGRAMS),
    "running": _SLOW,
    "waiting": _SLOW,  # On another of its devices.
}
_BLAMED_AS = {**_native.ProcessState.__members__, "lost": _native.ProcessState.gone}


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
    report["findings"] = _findings(report, chains.under_way)


def _findings(report: Mapping[str, Any], under_way: set[int]) -> list[dict[str, str]]:
    processes, waits, causes = report["processes"], report["waits"], set(report["causes"])
    if all(each["state"] in ("gone", "lost") for each in processes):
        return [finding("note", "The job has ended.")]
    failures = dict.fromkeys(each["problem"] for each in processes if each["state"] == "failed")
    what = (
        "Its launches fail until its next block" if report["recoverable"] else "The job has failed"
    )
    found = [finding("error", f"{what}: {text}") for text in list(failures)[:1]]
    if names := name_processes((each["index"] for each in report["joining"]), _MOST_NAMED):
        found.append(finding("note", f"A replacement is starting for {names}."))
    for state in ("lost", "gone", "silent"):
        unexplained = [p for p in processes if p["state"] == state and p["index"] not in causes]
        if unexplained:
            found.append(_about(unexplained, "warning", ""))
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
        found.append(_about(ends, level, "At the end of the chain, "))
    return found or [finding("note", "Every process answers, and none is waiting.")]


def _name_waiters(waits: Iterable[Mapping[str, Any]]) -> str:
    return name_processes(sorted({wait["process"] for wait in waits}), _MOST_NAMED)


def _about(processes: list[dict[str, Any]], level: str, opening: str) -> dict[str, str]:
    """A finding on processes that are in the same state."""
    first, *others = processes
    meaning, advice = _MEANINGS[first["state"]]
    message = f"{opening}process {first['index']} ({first['host']}) {meaning}.{_likewise(others)}"
    return finding(level, message, advice.format(**first))


def _likewise(others: Iterable[Mapping[str, Any]]) -> str:
    names = name_processes((each["index"] for each in others), _MOST_NAMED)
    return f" The same goes for {names}." if names else ""
