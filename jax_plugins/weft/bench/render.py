"""The report, for a terminal."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jax_plugins.weft.bench import sizes
from jax_plugins.weft.inspect import display

# Tables take only the room that they need, but no figure may be folded to fit.
_WIDTH = 400
_MOST_HOSTS = 32


def _figure(value: float) -> str:
    """With three digits or more, and no exponent."""
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}"


def _time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, " s")
    return f"{_figure(seconds * scale)} {unit}"


def _bandwidth(value: float) -> str:
    return f"{value:.3f}"


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def _heading(report: dict[str, Any]) -> str:
    processes = _count(report["processes"], "process", "processes")
    hosts = _count(len(report["hosts"]), "host", "hosts")
    notes = ", with TLS" if report["tls"] else "" if report["checksum"] else ", with no checksum"
    return (
        f"weft {report['weft']} and jax {report['jax']}, on the {report['driver']} driver{notes}\n"
        f"{report['devices']} devices ({report['device_kind']}) in {processes} on {hosts}"
    )


def _print_table(
    console: Console, title: str, headers: list[str], rows: Iterable[Any], words: set[str]
) -> None:
    """The columns that aren't among `words` have numbers."""
    table: Table = display.table("", headers, rows)
    table.min_width = None
    for column in table.columns:
        column.justify = "left" if column.header in words else "right"
    console.print(Text(f"\n{title}", "bold"))
    console.print(table)


def _print_sweep(console: Console, results: list[dict[str, Any]]) -> None:
    for collective, group in itertools.groupby(results, lambda row: row["collective"]):
        rows = list(group)
        headers = ["size", "time", "algbw GB/s", "busbw GB/s", "transport", "check"]
        cells: list[list[Any]] = [
            [
                sizes.show(row["bytes"]),
                _time(row["seconds"]),
                _bandwidth(row["algbw"]),
                _bandwidth(row["busbw"]),
                row["transport"],
                "ok" if row["correct"] else Text("WRONG", "bold red"),
            ]
            for row in rows
        ]
        if any(row["gloo"] for row in rows):
            headers += ["Gloo time", "Gloo busbw", "speed-up"]
            for row, own in zip(rows, cells, strict=True):
                if gloo := row["gloo"]:
                    speedup = f"{_figure(row['speedup'])}x"
                    own += [_time(gloo["seconds"]), _bandwidth(gloo["busbw"]), speedup]
        _print_table(console, collective, headers, cells, {"transport", "check"})


def _print_matrix(console: Console, matrix: dict[str, Any], hosts: list[dict[str, Any]]) -> None:
    if len(hosts) > _MOST_HOSTS:
        console.print(f"\nThe matrix of {len(hosts)} hosts is too wide to show. --json has it.")
        return
    links = {(each["from"], each["to"]): each for each in matrix["links"]}

    def cell(sender: int, receiver: int) -> Text:
        if not (link := links.get((sender, receiver))):
            return Text("-")
        figure = _bandwidth(link["bandwidth"])
        return Text(f"*{figure}", "bold red") if link["slow"] else Text(figure)

    everyone = range(len(hosts))
    headers = ["from", "name", "address", *(f"to {each}" for each in everyone), "transport"]
    rows = [
        [
            index,
            host["name"],
            host["address"],
            *(cell(index, each) for each in everyone),
            ", ".join(sorted({links[pair]["transport"] for pair in links if pair[0] == index})),
        ]
        for index, host in enumerate(hosts)
    ]
    title = f"GB/s from host to host, in messages of {sizes.show(matrix['bytes'])} (* is slow)"
    _print_table(console, title, headers, rows, {"name", "address", "transport"})


def render(report: dict[str, Any]) -> None:
    console = display.console(width=_WIDTH)
    console.print(_heading(report))
    _print_sweep(console, report["results"])
    if report["matrix"]:
        _print_matrix(console, report["matrix"], report["hosts"])
    console.print()
    findings = report["findings"]
    if report["ok"]:
        findings = [display.finding("note", "All of weft's results equal NumPy's."), *findings]
    display.print_findings(console, findings)
