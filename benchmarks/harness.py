"""Starts the jobs that are compared, times them in turn, and keeps the figures."""

import contextlib
import dataclasses
import os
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
from mpi_job import MpiJob  # noqa: E402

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
    if side in ("Gloo", "Gloo batch", "stock", "MPI tcp", "MPI shm"):
        return {"JAX_PLATFORMS": "cpu"}
    if side.endswith(", pages kept"):
        # glibc otherwise returns a block of 32 MiB or more to the kernel as soon as it is freed.
        kept = {"MMAP_MAX_": 0, "TRIM_THRESHOLD_": 1 << 30, "TOP_PAD_": 64 << 20}
        usual = _environment(side.partition(",")[0])
        return usual | {f"MALLOC_{name}": value for name, value in kept.items()}
    if side == "plugin alone":
        path = f"vendor:{plugins.xla_cpu_plugin()}"
        return {"JAX_PLATFORMS": "vendor", "PJRT_NAMES_AND_LIBRARY_PATHS": path}
    if side == "staged":
        return {"WEFT_TRANSPORT": "tcp", "WEFT_DRIVER": plugins.xla_cpu_plugin()}
    if side == "Eigen":
        # The built-in driver then multiplies matrices with the library that the plugin uses.
        return {"WEFT_TRANSPORT": "tcp", "XLA_FLAGS": "--xla_cpu_experimental_ynn_fusion_type="}
    return {"WEFT_TRANSPORT": side if side in ("tcp", "shm") else "auto"}


def _threads() -> list[int]:
    return list(map(int, os.listdir("/proc/self/task")))


def _take_share_of_cores(count: int) -> None:
    from jax_plugins.weft.launch.placement import _core_shares

    cores = _core_shares(count)[int(os.environ["WEFT_TEST_RANK"])]
    for thread in _threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


def bind_cores(job: jobs.Job) -> None:
    """As weft-run does. It must be the job's first call, since XLA counts the cores once."""
    job.run(_take_share_of_cores, job.size)


def _schedule_as_batch() -> None:
    """As `chrt --batch 0` does. Gloo's I/O thread otherwise takes the core of the thread that woke
    it, and spins until the scheduler's next tick if that one holds the connection's lock."""
    for thread in _threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def start(
    sides: Sequence[str], devices: Sequence[int] = (1, 1), **options: Any
) -> Iterator[dict[str, jobs.Job]]:
    """A job for each side, which `_environment` names. MPI's have one device in each process, and
    take no options."""
    with contextlib.ExitStack() as stack:
        started = {}
        for side in sides:
            env = {"PYTHONPATH": str(HERE), "JAX_NUM_CPU_DEVICES": devices[0], **_environment(side)}
            env["OPENBLAS_NUM_THREADS"] = 1  # Every process checks its results at once.
            if side.startswith("MPI"):
                job = MpiJob(len(devices), side.split()[1], env)
            else:
                job = jobs.Job(devices, env=env, **options)
            started[side] = stack.enter_context(job)
        if "Gloo batch" in started:
            started["Gloo batch"].run(_schedule_as_batch)
        yield started


def _steps_in_a_round(job: jobs.Job) -> int:
    steps = 1
    while (took := max(job.run(programs.time, steps))) < _SECONDS / 4:
        steps *= 4
    return max(round(steps * _SECONDS / took), min(3, round(1 / took)), 1)


def compare(
    sides: Mapping[str, jobs.Job],
    case: Callable[..., Any],
    *args: Any,
    rounds: int = ROUNDS,
    steps: int | None = None,
) -> dict[str, Timing]:
    """Each side's median seconds for a step of `case`. A round takes its slowest process's time,
    and the last round's result is checked. With `steps`, every side runs just as many in each."""
    counts = {}
    for side, job in sides.items():
        job.run(programs.prepare, case, *args)
        counts[side] = steps or _steps_in_a_round(job)
    times: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side, job in sides.items():
            times[side].append(max(job.run(programs.time, counts[side])) / counts[side])
    for job in sides.values():
        job.run(programs.verify)
    return {side: Timing.of(each) for side, each in times.items()}
