"""Measures weft beside its peers, and prints each figure with its target.

With no SECTIONS it runs them all. Run nothing else meanwhile.
A missed target makes it exit with 1.
"""

import dataclasses
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import click
import compile_cost
import harness
import memory
import mpi
import overlap
import plots
import pytest
import real
import recovery
import scale
import speed
import streams
from rich.console import Console
from rich.table import Table

SECTIONS = {
    each.__name__: each
    for each in (
        *(speed.collectives, mpi.fastest, mpi.bare, mpi.wire, mpi.accounts),
        *(real.real, speed.gloo, speed.training, speed.staged_training, speed.launches),
        *(speed.steps, speed.vendor, speed.overhead, speed.crowded),
        compile_cost.compiles,
        *(recovery.blocks, recovery.losses),
        *(scale.shaped, overlap.overlap, memory.memory, scale.simulated),
        *(streams.streams, streams.striping),
    )
}


def _median_of(runs: Sequence[harness.Figure]) -> harness.Figure:
    """The middle run's figure, with the range of them all."""
    if len(runs) == 1:
        return runs[0]
    values = [each.value for each in runs]
    middle = runs[values.index(statistics.median_low(values))]
    return dataclasses.replace(middle, spread=(min(values), max(values)))


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def _table(title: str | None, figures: list[harness.Figure]) -> Table:
    columns = "", "measured", "spread", "target", "", ""
    table = Table(*columns, title=title, title_justify="left", box=None)
    for each in figures:
        bound = "≤" if each.ceiling else "≥"
        table.add_row(
            each.name,
            _number(each.value) + each.unit,
            " to ".join(map(_number, each.spread or ())),
            "" if each.target is None else f"{bound} {each.target:g}{each.unit}",
            "" if each.met else "[red]missed",
            each.detail,
        )
    return table


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS), case_sensitive=False))
@click.option("--out", default="build/benchmarks", type=Path, help="For the plots and the JSON.")
@click.option(
    "--runs",
    default=1,
    type=click.IntRange(min=1),
    help="How many times to run each section, with new processes. A figure is then the median of "
    "the runs, and its spread their range. With one, the spread is the middle half of the rounds.",
)
def main(sections: tuple[str, ...], out: Path, runs: int) -> None:
    console, results = Console(width=150), {}
    out.mkdir(parents=True, exist_ok=True)
    for name in sections or SECTIONS:
        try:
            with console.status(name):
                repeated = [list(SECTIONS[name]()) for _ in range(runs)]
        except pytest.skip.Exception as reason:  # From the tests' network namespaces.
            console.print(f"Skipped {name}: {reason}\n", markup=False)
            continue
        results[name] = list(map(_median_of, zip(*repeated, strict=True)))
        console.print(_table(SECTIONS[name].__doc__, results[name]), "")
        plain = {name: list(map(dataclasses.asdict, figures)) for name, figures in results.items()}
        (out / "figures.json").write_text(json.dumps(plain, indent=1))
    plots.draw(results, out / "all-reduce.png")
    missed = [
        f"{name}: {e.name}" for name, figures in results.items() for e in figures if not e.met
    ]
    console.print(
        f"The figures and plots are in {out}. Targets missed: {len(missed)}", markup=False
    )
    for each in missed:
        console.print(f"  {each}", markup=False)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
