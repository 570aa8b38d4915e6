"""Prints a job's report. A long table keeps the rows that matter most."""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jax_plugins.weft.inspect import display
from jax_plugins.weft.inspect.cluster import diagnosis
from jax_plugins.weft.inspect.cluster.report import Report
from jax_plugins.weft.inspect.display import duration, rate, size
from weft_coordinator.job import name_processes

_MOST_ROWS = 12
_COLLECTIVES_EACH = 3
_TOO_MANY_THREADS = "left out: without the GIL, only the newest 100 threads can be read"
_STYLES = {"running": "green", "finished": "green", "waiting": "yellow"}


def render(report: Report, console: Console, everything: bool = False) -> None:
    devices = sum(len(each["devices"]) for each in report["processes"])
    console.print(
        Text(f"Job {report['job']}", "bold"),
        f"\n{len(report['processes'])} processes, {devices} devices, "
        f"coordinator {report['coordinator']}\n",
        soft_wrap=True,
    )
    if report["record"]:
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(report["record"]["time"]))
        console.print(f"From its flight record, as of {when}\n")
    most = None if everything else _MOST_ROWS
    shown = _notable(report, most)
    for table in (
        _processes(report, shown),
        _losses(report, most),
        _links(report, most),
        _collectives(report, shown, most),
        _rates(report, shown),
        _time(report, shown),
        _waits(report, most),
    ):
        if table.row_count:
            console.print(table, "")
    _print_stacks(report, console, most)
    display.print_findings(console, report["findings"])


def _notable(report: Report, most: int | None) -> list[dict[str, Any]]:
    """The causes of waits and of slowness, and then the processes whose state is the rarest."""
    slow = [each["process"] for each in report["stragglers"]]
    slow += [each[end] for each in report["slow_links"] for end in ("source", "target")]
    causes = {index: place for place, index in enumerate(dict.fromkeys(report["causes"] + slow))}
    counts = collections.Counter(each["state"] for each in report["processes"])
    ranked = sorted(
        report["processes"], key=lambda p: (causes.get(p["index"], len(causes)), counts[p["state"]])
    )
    return sorted(ranked[:most], key=lambda each: each["index"])


def _with_rest(table: Table, hidden: int) -> Table:
    if hidden:
        table.caption, table.caption_justify = f" and {hidden} more (--all shows them)", "left"
    return table


def _processes(report: Report, shown: list[dict[str, Any]]) -> Table:
    def row(process: dict[str, Any]) -> list[Any]:
        first, last = process["devices"][0], process["devices"][-1]
        return [
            process["index"],
            *[process["incarnation"]] * report["recoverable"],
            process["host"],
            process["address"],
            process["pid"],
            f"{first}{f'-{last}' * (last > first)} ({', '.join(process['device_kinds'])})",
            Text(process["state"], _STYLES.get(process["state"], "bold red")),
            *([process["exit"] or ""] if report["record"] else []),
        ]

    counts = collections.Counter(each["state"] for each in report["processes"])
    title = "Processes: " + ", ".join(f"{count} {state}" for state, count in counts.most_common())
    headers = [
        "process",
        *["incarnation"] * report["recoverable"],
        "host",
        "address",
        "pid",
        "devices",
        "state",
        *["end"] * bool(report["record"]),
    ]
    table = display.table(title, headers, map(row, shown))
    return _with_rest(table, len(report["processes"]) - len(shown))


def _losses(report: Report, most: int | None) -> Table:
    now = report["record"]["time"] if report["record"] else time.time()
    shown = report["losses"][-(most or 0) :]
    rows = (
        [
            each["index"],
            each["incarnation"],
            each["host"],
            duration(max(now - each["time"], 0)),
            each["cause"],
        ]
        for each in shown
    )
    table = display.table("Losses", ["process", "incarnation", "host", "age", "cause"], rows)
    return _with_rest(table, len(report["losses"]) - len(shown))


def _links(report: Report, most: int | None) -> Table:
    # Both ends report a link, if both answer.
    links: dict[frozenset[int], dict[str, Any]] = {}
    for link in report["links"]:
        links.setdefault(frozenset((link["device"], link["peer"])), link)
    if most is None or len(links) <= most:
        rows: Iterable[list[Any]] = (
            [
                e["device"],
                e["peer"],
                e["transport"],
                size(e["bytes_sent"]),
                size(e["bytes_received"]),
            ]
            for e in links.values()
        )
        return display.table("Links", ["device", "peer", "transport", "sent", "received"], rows)
    moved = collections.defaultdict(list)
    for link in links.values():
        moved[link["transport"]].append(link["bytes_sent"] + link["bytes_received"])
    rows = ([name, len(each), size(sum(each))] for name, each in sorted(moved.items()))
    return display.table("Links (--all shows each)", ["transport", "links", "moved"], rows)


def _collectives(report: Report, shown: list[dict[str, Any]], most: int | None) -> Table:
    by_process = collections.defaultdict(list)
    for each in report["collectives"]:
        by_process[each["process"]].append(each)
    count = None if most is None else max(1, min(_COLLECTIVES_EACH, (most - 1) // len(shown)))

    def rows() -> Iterator[list[Any]]:
        for process in shown:
            newest = sorted(by_process[process["index"]], key=lambda each: each["age_us"])
            for each in reversed(newest[:count]):
                state = each["state"]
                yield [
                    each["process"],
                    each["device"],
                    _at(each["label"], each["source"]),
                    duration(each["age_us"] / 1e6),
                    Text(f"took {duration(each['duration_us'] / 1e6)}")
                    if state == "done"
                    else Text(state, "yellow" if state == "running" else "bold red"),
                ]

    headers = ["process", "device", "collective", "age", "state"]
    return display.table("Latest collectives", headers, rows())


def _at(label: str, source: str) -> str:
    return f"{label} at {source}" if source else label


def _of(rows: list[dict[str, Any]], shown: list[dict[str, Any]]) -> list[dict[str, Any]]:
    indices = {each["index"] for each in shown}
    return [each for each in rows if each["process"] in indices]


def _rates(report: Report, shown: list[dict[str, Any]]) -> Table:
    rows = (
        [
            each["process"],
            f"{each['collectives_per_second']:.1f}/s",
            rate(each["bytes_sent_per_second"]),
            rate(each["bytes_received_per_second"]),
        ]
        for each in _of(report["rates"], shown)
    )
    return display.table("Rates", ["process", "collectives", "sent", "received"], rows)


def _time(report: Report, shown: list[dict[str, Any]]) -> Table:
    rows = (
        [
            each["process"],
            each["collectives"],
            *(f"{each[share]:.0%}" for share in ("arrives_last", "waiting", "moving")),
            "" if each["waits_most_for"] is None else f"process {each['waits_most_for']}",
        ]
        for each in _of(report["time"], shown)
    )
    seconds = max((each["seconds"] for each in report["time"]), default=0)
    headers = ["process", "collectives", "last at", "waiting", "moving", "waits most for"]
    return display.table(
        f"Time, over {duration(seconds)} up to the latest collective", headers, rows
    )


def _print_stacks(report: Report, console: Console, most: int | None) -> None:
    causes = {*report["causes"], *(each["process"] for each in report["stragglers"])}
    ranked = sorted(report["stacks"], key=lambda each: causes.isdisjoint(each["processes"]))
    shown = [each for each in report["stacks"] if each in ranked[:most]]
    for each in shown:
        names = name_processes(each["processes"], most or len(each["processes"]))
        thread = "Main thread" if each["main_thread"] else "A thread"
        held = ", where the GIL is held" if each["gil_held"] else ""
        age = f", {duration(each['age_seconds'])} before its end" if each["age_seconds"] else ""
        console.print(Text(f"{thread} of {names}{held}{age}", "bold"), soft_wrap=True)
        if each["truncated"]:
            console.print(f"  ({'outer frames left out' if each['frames'] else _TOO_MANY_THREADS})")
        for frame, run in itertools.groupby(each["frames"]):
            text = '  File "{file}", line {line}, in {function}'.format(**frame)
            count = len(list(run))
            console.print(text + f" ({count} times)" * (count > 1), soft_wrap=True)
        console.print()
    if hidden := len(ranked) - len(shown):
        console.print(f" and {hidden} more stacks (--all shows them)\n")


def _waits(report: Report, most: int | None) -> Table:
    owner = diagnosis.owners(report)
    # A process has one row for each collective that its devices wait in.
    groups = collections.defaultdict(list)
    for wait in report["waits"]:
        groups[wait["process"], _at(wait["collective"], wait["source"])].append(wait)
    causes, ranked = set(report["causes"]), []
    for (process, collective), waits in groups.items():
        peers = {owner[peer] for wait in waits for peer in wait["waiting_for"]}
        peers = peers - {process} or peers
        names = name_processes(sorted(peers, key=lambda each: (each not in causes, each)), 2)
        row = [process, names, duration(max(wait["seconds"] for wait in waits)), collective]
        ranked.append((causes.isdisjoint(peers), row))
    # Those that wait directly for a cause come first.
    rows = [row for _, row in sorted(ranked)[:most]]
    table = display.table("Waits", ["process", "waits for", "time", "in"], rows)
    return _with_rest(table, len(ranked) - len(rows))
