"""What a `live_devices` block costs, and what a loss does."""

import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from harness import HERE, ROUNDS, Figure, duration
from jax.experimental.multihost_utils import live_devices
from jax.sharding import PartitionSpec as P
from jobs import clean_environment
from programs import line, spread
from recoverable_jobs import Coordinator, RecoverableJob, until

_STEPS = 20
_PROCESSES = 3
_PERIOD = 60
# In the last, both survivors have run the smaller program before.
_VICTIMS = 0, 1, 2, 2
# The example's model, at a size that takes about 100 ms a step with three processes on two cores.
_TRAINING = """
import os, sys, time
sys.path.insert(0, {examples!r})
import jax
import train_through_losses as example
jax.config.update("jax_enable_recoverability", True)
jax.distributed.initialize()
trainer = example.make_trainer({width}, 2)
state = example.initial_state(trainer)
example.compile_ahead(trainer, state)
say = lambda step, devices, _: print("commit", os.getpid(), step, len(devices), time.monotonic())
example.train(trainer, state, 10**9, say)
"""


def _time_steps(work_seconds: float, in_block: bool) -> float:
    """The median seconds of a step, less its work. That is a sleep, which leaves caches cold."""
    x, total = spread(np.ones(jax.device_count(), "f"), line(), P("x")), jax.jit(jax.numpy.sum)
    devices, times = jax.devices(), []
    for _ in range(_STEPS):
        time.sleep(work_seconds)
        total(x).block_until_ready()  # The processes are then in step.
        began = time.perf_counter()
        if in_block:
            with live_devices(devices):
                total(x).block_until_ready()
        else:
            total(x).block_until_ready()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def blocks() -> Iterator[Figure]:
    """What a live_devices block adds to a step with one small all-reduce, against no block"""
    for count, with_state, work in [
        (2, False, 0),
        (2, False, 0.02),
        (2, True, 0.02),
        (3, True, 0.02),
    ]:
        with (
            Coordinator(with_state=with_state) as coordinator,
            RecoverableJob(coordinator, [1] * count, {"PYTHONPATH": str(HERE)}) as job,
        ):
            rounds = [
                [max(job.run(_time_steps, work, in_block)) for in_block in (False, True)]
                for _ in range(ROUNDS)
            ]
        bare, in_block = map(statistics.median, zip(*rounds, strict=True))
        name = f"{count} processes{', --state' * with_state}, {work * 1000:g} ms apart"
        detail = f"no block {duration(bare)}, block {duration(in_block)}"
        yield Figure(name, (in_block - bare) * 1000, 1, True, " ms", detail)


class _Training:
    """The example under weft-run. Each of `commits` is a pid, step, device count and time."""

    def __init__(self, folder: str, width: int) -> None:
        script = Path(folder) / "training.py"
        script.write_text(_TRAINING.format(examples=str(HERE.parent / "examples"), width=width))
        options = ["-n", str(_PROCESSES), "--max-replacements", "100", "--grace", "0"]
        self.launcher = subprocess.Popen(
            [Path(sys.executable).with_name("weft-run"), *options, script],
            env=clean_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.commits: list[tuple[int, int, int, float]] = []
        self.pids: dict[int, int] = {}
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for text in self.launcher.stdout:
            if found := re.match(r"\[(\d+)\] commit (\d+) (\d+) (\d+) (\S+)", text):
                index, pid, step, devices = map(int, found.groups()[:4])
                self.pids[index] = pid
                self.commits.append((pid, step, devices, float(found[5])))

    def steps_in(self, seconds: float) -> int:
        first = self.commits[-1][1]
        time.sleep(seconds)
        return self.commits[-1][1] - first

    def kill(self, index: int) -> tuple[float, int]:
        """The seconds until every survivor has committed without it, and the steps in a period."""
        killed, first = time.monotonic(), len(self.commits)
        os.kill(self.pids[index], signal.SIGKILL)
        steps = self.steps_in(_PERIOD)
        smaller = [each for each in self.commits[first:] if each[2] < _PROCESSES]
        assert self.commits[-1][2] == _PROCESSES, "the replacement has not joined"
        return max(each[3] for each in smaller if each[1] == smaller[0][1]) - killed, steps


def losses(width: int = 352) -> Iterator[Figure]:
    """The example's transformer on 3 processes, each killed in turn, against itself unharmed"""
    with tempfile.TemporaryDirectory() as folder:
        training = _Training(folder, width)
        try:
            until(lambda: len(training.commits) > 30, "the job's first steps", 300)
            before = training.steps_in(_PERIOD / 2)
            pauses, steps = zip(*(training.kill(index) for index in _VICTIMS), strict=True)
            unharmed = before + training.steps_in(_PERIOD / 2)
        finally:
            training.launcher.terminate()
            training.launcher.wait()
    *firsts, again = pauses
    detail = f"{', '.join(map(duration, firsts))}; a step takes {duration(_PERIOD / unharmed)}"
    yield Figure("from a kill to the next commit, worst", max(firsts), 0.25, True, " s", detail)
    yield Figure("  if the smaller program has run before", again, 0.25, True, " s")
    share, detail = 100 * statistics.mean(steps) / unharmed, f"{steps} against {unharmed}"
    yield Figure(f"steps with a kill every {_PERIOD} s", share, 90, unit="%", detail=detail)
