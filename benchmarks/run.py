"""Measures weft beside its peers, and prints each figure with its target.

With no SECTIONS it runs them all. Run nothing else meanwhile.
"""

import dataclasses
import json
from pathlib import Path

import click
import compile_cost
import harness
import memory
import mpi
import plots
import pytest
import real
import recovery
import scale
import speed
from rich.console import Console
from rich.table import Table

SECTIONS = {
    each.__name__: each
    for each in (
        *(speed.collectives, mpi.bare, mpi.wire, mpi.accounts),
        *(real.real, speed.gloo, speed.training, speed.staged_training, speed.launches),
        *(speed.steps, speed.vendor, speed.overhead, speed.crowded),
        compile_cost.compiles,
        *(recovery.blocks, recovery.losses),
        *(scale.shaped, scale.overlap, memory.memory, scale.simulated),
    )
}


def _table(title: str | None, figures: list[harness.Figure]) -> Table:
    table = Table("", "measured", "target", "", "", title=title, title_justify="left", box=None)
    for each in figures:
        bound = "≤" if each.ceiling else "≥"
        table.add_row(
            each.name,
            f"{each.value:.3g}{each.unit}" if each.value < 999 else f"{each.value:.0f}{each.unit}",
            "" if each.target is None else f"{bound} {each.target:g}{each.unit}",
            "" if each.met else "[red]missed",
            each.detail,
        )
    return table


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--out", default="build/benchmarks", type=Path, help="For the plots and the JSON.")
def main(sections: tuple[str, ...], out: Path) -> None:
    console, results = Console(width=120), {}
    for name in sections or SECTIONS:
        try:
            with console.status(name):
                results[name] = list(SECTIONS[name]())
        except pytest.skip.Exception as reason:  # From the tests' network namespaces.
            console.print(f"Skipped {name}: {reason}\n")
            continue
        console.print(_table(SECTIONS[name].__doc__, results[name]), "")
    out.mkdir(parents=True, exist_ok=True)
    plain = {name: list(map(dataclasses.asdict, figures)) for name, figures in results.items()}
    (out / "figures.json").write_text(json.dumps(plain, indent=1))
    plots.draw(results, out / "all-reduce.png")
    missed = sum(not each.met for figures in results.values() for each in figures)
    console.print(f"Targets missed: {missed}. The figures and plots are in {out}.")


if __name__ == "__main__":
    main()
