"""Starts the jobs that are compared, times them in turn, and keeps the figures."""

import contextlib
import dataclasses
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests" / "support"))

import jobs  # noqa: E402
import plugins  # noqa: E402
import programs  # noqa: E402

ROUNDS = 11
SIZES = {"8 B": 8, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
# One side of one round lasts about this long.
_SECONDS = 0.04


class Timing(float):
    """The median of some rounds' seconds, which keeps them."""

    rounds: tuple[float, ...]

    @classmethod
    def of(cls, rounds: Iterable[float]) -> "Timing":
        kept = tuple(rounds)
        timing = cls(statistics.median(kept))
        timing.rounds = kept
        return timing


def quartiles(values: Sequence[float]) -> tuple[float, float] | None:
    """The range of the middle half. One value has none."""
    if len(values) < 2:
        return None
    low, _, high = statistics.quantiles(values, method="inclusive")
    return low, high


@dataclasses.dataclass
class Figure:
    """`value` must be at least `target`, or at most that if `ceiling`."""

    name: str
    value: float
    target: float | None = None
    ceiling: bool = False
    unit: str = "x"
    detail: str = ""
    # For plots: the message size, and each side's seconds.
    size: int = 0
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # The quartiles of the value, taken round by round.
    spread: tuple[float, float] | None = None

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.value <= self.target if self.ceiling else self.value >= self.target


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"


def ratio(name: str, seconds: Mapping[str, float], over: str, under: str, **options: Any) -> Figure:
    """The time of side `over` divided by that of side `under`. Timings give it a spread."""
    top, bottom = seconds[over], seconds[under]
    if isinstance(top, Timing) and isinstance(bottom, Timing):
        pairs = zip(top.rounds, bottom.rounds, strict=True)
        options.setdefault("spread", quartiles([a / b for a, b in pairs]))
    shown = {side: float(seconds[side]) for side in (under, over)}
    detail = ", ".join(f"{side} {duration(each)}" for side, each in shown.items())
    return Figure(name, top / bottom, detail=detail, seconds=shown, **options)


def _environment(side: str) -> dict[str, Any]:
    if side in ("Gloo", "stock"):
        return {"JAX_PLATFORMS": "cpu"}
    if side == "plugin alone":
        path = f"vendor:{plugins.xla_cpu_plugin()}"
        return {"JAX_PLATFORMS": "vendor", "PJRT_NAMES_AND_LIBRARY_PATHS": path}
    if side == "staged":
        return {"WEFT_TRANSPORT": "tcp", "WEFT_DRIVER": plugins.xla_cpu_plugin()}
    if side == "Eigen":
        # The built-in driver then multiplies matrices with the library that the plugin uses.
        return {"WEFT_TRANSPORT": "tcp", "XLA_FLAGS": "--xla_cpu_experimental_ynn_fusion_type="}
    return {"WEFT_TRANSPORT": side if side in ("tcp", "shm") else "auto"}


@contextlib.contextmanager
def start(
    sides: Sequence[str], devices: Sequence[int] = (1, 1), **options: Any
) -> Iterator[dict[str, jobs.Job]]:
    """A job for each side: Gloo, stock, weft, tcp, shm, staged, Eigen or "plugin alone"."""
    with contextlib.ExitStack() as stack:
        started = {}
        for side in sides:
            env = {"PYTHONPATH": str(HERE), "JAX_NUM_CPU_DEVICES": devices[0], **_environment(side)}
            started[side] = stack.enter_context(jobs.Job(devices, env=env, **options))
        yield started


def compare(
    sides: Mapping[str, jobs.Job], case: Callable[..., Any], *args: Any, rounds: int = ROUNDS
) -> dict[str, Timing]:
    """Each side's median seconds for a step of `case`. A round takes its slowest process's time."""
    steps = {}
    for side, job in sides.items():
        job.run(programs.prepare, case, *args)
        steps[side] = 1
        while (took := max(job.run(programs.time, steps[side]))) < _SECONDS / 4:
            steps[side] *= 4
        steps[side] = max(round(steps[side] * _SECONDS / took), min(3, round(1 / took)), 1)
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, job in sides.items():
            times[side].append(max(job.run(programs.time, steps[side])) / steps[side])
    return {side: Timing.of(each) for side, each in times.items()}
