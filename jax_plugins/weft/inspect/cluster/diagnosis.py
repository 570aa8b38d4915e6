"""Follows each wait to the end of its chain: a device that is waited for, and waits for nobody."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from jax_plugins.weft.inspect.display import duration, finding
from weft_coordinator.job import name_processes

# The likeliest cause first.
STATES = ("gone", "silent", "failed", "finished", "running", "waiting")
_MOST_NAMED = 4
_SAME_PROGRAMS = "Every process must run the same programs in the same order."
_SLOW = "has not reached this collective", "`py-spy dump --pid {pid}` on {host} shows where it is."
_MEANINGS = {
    "gone": ("has exited", "See its log."),
    "silent": (
        "does not answer: it is frozen or cut off",
        "On {host}, check `ps -o stat -p {pid}`, and that port {port} can be reached from here.",
    ),
    "failed": ("has failed", "See its log."),
    "finished": ("has finished its program", _SAME_PROGRAMS),
    "running": _SLOW,
    "waiting": _SLOW,  # On another of its devices.
}


def owners(report: Mapping[str, Any]) -> dict[int, int]:
    """Each device's process."""
    return {device: each["index"] for each in report["processes"] for device in each["devices"]}


def diagnose(report: dict[str, Any]) -> None:
    """Adds `causes` and `findings`, and a `cause` to each wait."""
    processes, waits, owner = report["processes"], report["waits"], owners(report)
    waiters = collections.defaultdict(list)
    for wait in waits:
        for peer in wait["waiting_for"]:
            waiters[peer].append(wait["device"])
    ends = sorted(set(waiters) - {wait["device"] for wait in waits})
    cause_of: dict[int, int] = {}
    causes: dict[int, None] = {}
    for state in STATES:
        these = [end for end in ends if processes[owner[end]]["state"] == state]
        causes.update(dict.fromkeys(owner[end] for end in these))
        queue = collections.deque((end, owner[end]) for end in these)
        while queue:
            device, cause = queue.popleft()
            for waiter in waiters.get(device, ()):
                if waiter not in cause_of:
                    cause_of[waiter] = cause
                    queue.append((waiter, cause))
    for wait in waits:
        wait["cause"] = cause_of.get(wait["device"])
    report["causes"] = list(causes)
    report["findings"] = _findings(report)


def _findings(report: Mapping[str, Any]) -> list[dict[str, str]]:
    processes, waits, causes = report["processes"], report["waits"], set(report["causes"])
    if all(each["state"] == "gone" for each in processes):
        return [finding("note", "The job has ended.")]
    failures = dict.fromkeys(each["problem"] for each in processes if each["state"] == "failed")
    found = [finding("error", f"The job has failed: {text}") for text in list(failures)[:1]]
    for state in ("gone", "silent"):
        unexplained = [p for p in processes if p["state"] == state and p["index"] not in causes]
        if unexplained:
            found.append(_about(unexplained, "warning", ""))
    if endless := [wait for wait in waits if wait["cause"] is None]:
        names = name_processes(sorted({wait["process"] for wait in endless}), _MOST_NAMED)
        advice = f"Check the network between them. {_SAME_PROGRAMS}"
        found.append(finding("warning", f"The waits of {names} lead round in a circle.", advice))
    if causes:
        count = len({wait["process"] for wait in waits})
        longest = duration(max(wait["seconds"] for wait in waits))
        verb = "process has" if count == 1 else "processes have"
        found.append(finding("warning", f"{count} {verb} waited for up to {longest}."))
    for state in STATES:
        if ends := [p for p in processes if p["state"] == state and p["index"] in causes]:
            level = "warning" if _MEANINGS[state] is _SLOW else "error"
            found.append(_about(ends, level, "At the end of the chain, "))
    return found or [finding("note", "Every process answers, and none is waiting.")]


def _about(processes: list[dict[str, Any]], level: str, opening: str) -> dict[str, str]:
    """A finding on processes that are in the same state."""
    first, *others = processes
    meaning, advice = _MEANINGS[first["state"]]
    message = f"{opening}process {first['index']} ({first['host']}) {meaning}.{_likewise(others)}"
    return finding(level, message, advice.format(**first))


def _likewise(others: Iterable[Mapping[str, Any]]) -> str:
    names = name_processes((each["index"] for each in others), _MOST_NAMED)
    return f" The same goes for {names}." if names else ""
