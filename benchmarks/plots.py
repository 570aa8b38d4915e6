"""Draws the all-reduce's latency and bandwidth."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import SIZES, Figure
from matplotlib.figure import Figure as Canvas

Curves = Mapping[str, Mapping[int, float]]
_COLOURS = {"tcp": "tab:blue", "shm": "tab:green"}


def _curves(figures: Sequence[Figure]) -> Curves:
    curves: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for figure in figures:
        for side, seconds in figure.seconds.items():
            transport = "tcp" if "tcp" in figure.name else "shm"
            name = {transport: f"weft, {side}", "Open MPI": f"Open MPI, {transport}"}.get(
                side, side
            )
            curves[name][figure.size] = seconds
    return curves


def draw(results: Mapping[str, Sequence[Figure]], path: Path) -> None:
    in_jax = [each for each in results.get("collectives", []) if "all-reduce" in each.name]
    panels = {"in a JAX loop": _curves(in_jax), "with no JAX": _curves(results.get("bare", []))}
    canvas = Canvas(figsize=(10, 7), layout="constrained")
    for column, (title, curves) in zip(canvas.subplots(2, 2).T, panels.items(), strict=True):
        for name, curve in curves.items():
            colour = _COLOURS.get(
                name[-3:], {"Gloo": "tab:red", "memcpy": "black"}.get(name, "grey")
            )
            style = "o-" if name.startswith("weft") else "s--" if name[0].isupper() else ":"
            sizes = list(curve)
            column[0].loglog(sizes, [curve[n] * 1e6 for n in sizes], style, c=colour, label=name)
            large = [size for size in sizes if size > 8]
            column[1].loglog(
                large, [n / curve[n] / 1e9 for n in large], style, c=colour, label=name
            )
        for axes, unit in zip(column, ("latency (µs)", "bandwidth (GB/s)"), strict=True):
            ticks = {label: n for label, n in SIZES.items() if n > 8 or axes is column[0]}
            axes.set(title=f"f32 all-reduce on two processes, {title}", ylabel=unit)
            axes.set_xticks(list(ticks.values()), list(ticks))
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
        if curves:
            column[0].legend()
    canvas.savefig(path, dpi=90)
