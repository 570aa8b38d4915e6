"""Finds out, through JAX's key-value store, which of the job's traces belong to one run.

No process waits for another, since any of them may trace alone. Each keeps a count in the store,
which is odd while it traces. The counts at a trace's two ends tell which others it overlaps,
whatever the hosts' clocks say. It picks its run when it is saved, among those of its folder.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jax._src import distributed

from jax_plugins.weft.errors import log

_T = TypeVar("_T")
# How far apart in time two traces of a run can be, if nothing overlaps the later one.
_LATE_SECONDS = 10.0
_STORE_SECONDS = 10.0
_COUNTS = "weft/profiles/counts"

# For a client and a folder's key, the number of this process's latest run.
_latest_run: dict[tuple[Any, str], int] = {}


@dataclasses.dataclass(frozen=True)
class _Member:
    """What the others know of a trace that has been saved."""

    run: str
    process: int
    count: int
    started: float
    stopped: float
    has_collective: bool


_Run = list[_Member]


def _ask_store(ask: Callable[[], _T]) -> _T | None:
    """None if the store is gone or silent, which must not cost the program its profile."""
    answers: list[_T] = []

    def work() -> None:
        with contextlib.suppress(RuntimeError):
            answers.append(ask())

    thread = threading.Thread(target=work, name="weft-profile", daemon=True)
    thread.start()
    thread.join(_STORE_SECONDS)
    return answers[0] if answers else None


def _has_collective(seconds: float) -> bool:
    """Whether this process has lately had one with another."""
    from jax_plugins.weft.job import lifecycle

    # Not `weft.status()`, which would open the backend.
    backends = [each for each in lifecycle.backends if each.started and not each.released]
    return any(
        each["age_us"] < seconds * 1e6 and set(each["transport"].split("+")) - {"local", "none"}
        for backend in backends
        for rank in backend.status()["ranks"]
        for each in rank["collectives"]
    )


class Trace:
    """One of this process's. Make it as the trace starts."""

    def __init__(self) -> None:
        state = distributed.global_state
        self._client: Any = state.client
        self._process, self._count = state.process_id, 0
        self._started = self._stopped = time.time()
        self._has_collective = False
        self._at_stop: dict[int, int] = {}
        self._at_start = _ask_store(self._count_start) or {}

    def stop(self) -> None:
        self._stopped = time.time()
        self._has_collective = _has_collective(self._stopped - self._started)
        if self._at_start and self._client is distributed.global_state.client:
            self._at_stop = _ask_store(self._count_stop) or {}

    def join_run(self, folder: Path) -> str:
        """Returns the run's name, which is a time in jaxlib's format."""
        began = time.strftime("%Y_%m_%d_%H_%M_%S", time.localtime(self._started))
        runs = f"weft/profiles/{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()}"
        can_ask = self._at_stop and self._client is distributed.global_state.client
        if can_ask and (name := _ask_store(lambda: self._join(runs, began))):
            return name
        log.warning(
            "process %d will save its profile as a run of its own, since the job's coordinator did "
            "not answer.",
            self._process,
        )
        return began

    def _counts(self) -> dict[int, int]:
        entries = self._client.key_value_dir_get(_COUNTS)
        return {int(key.rpartition("/")[2]): int(count) for key, count in entries}

    def _publish(self, count: int) -> None:
        self._client.key_value_set(f"{_COUNTS}/{self._process}", str(count), allow_overwrite=True)

    def _count_start(self) -> dict[int, int]:
        counts = self._counts()
        # The process that this one replaces may have died in a trace.
        self._count = (counts.get(self._process, 0) + 1) | 1
        self._publish(self._count)
        return counts | {self._process: self._count}

    def _count_stop(self) -> dict[int, int]:
        self._publish(self._count + 1)
        return self._counts()

    def _overlapped(self, process: int) -> range:
        """The counts of that process's traces that overlap this one."""
        return range(self._at_start.get(process, 0) | 1, self._at_stop.get(process, 0) + 1, 2)

    def _choose(self, runs: dict[int, _Run]) -> int | None:
        def overlaps(run: _Run) -> bool:
            return any(each.count in self._overlapped(each.process) for each in run)

        def is_alike(run: _Run) -> bool:
            return any(each.has_collective == self._has_collective for each in run)

        def has_moved_on(run: _Run) -> bool:
            """Whether one of its processes has a later trace that overlaps this one."""
            return any(max(self._overlapped(each.process), default=0) > each.count for each in run)

        def is_near(run: _Run) -> bool:
            gaps = (max(self._started - e.stopped, e.started - self._stopped) for e in run)
            return min(gaps) < _LATE_SECONDS

        # A trace that waits in a collective also overlaps what the others trace on their way to it.
        preferred = itertools.chain(
            (n for n, run in runs.items() if overlaps(run) and is_alike(run)),
            (n for n, run in runs.items() if overlaps(run) and not has_moved_on(run)),
            (n for n, run in reversed(runs.items()) if is_near(run) and not has_moved_on(run)),
        )
        return next(preferred, None)

    def _read(self, run: str) -> _Run:
        return [_Member(**json.loads(text)) for _, text in self._client.key_value_dir_get(run)]

    def _enter(self, key: str, name: str) -> None:
        times = self._started, self._stopped
        own = _Member(name, self._process, self._count, *times, self._has_collective)
        self._client.key_value_set(key, json.dumps(dataclasses.asdict(own)))

    def _join(self, runs: str, began: str) -> str:
        end = _latest_run.get((self._client, runs), 0)
        last = ""
        later: dict[int, _Run] = {}  # Than any that has a trace by this process's id.
        while True:
            while run := self._read(f"{runs}/{end}"):
                later[end] = run
                if any(each.process == self._process for each in run):
                    later.clear()
                end, last = end + 1, run[0].run
            if (number := self._choose(later)) is not None:
                name = later[number][0].run
                self._enter(f"{runs}/{number}/{self._process}", name)
                break
            # The names sort as the runs do, even within a second, or with clocks that differ.
            number, name = end, began if began > last else f"{last[: len(began)]}_{end:03}"
            try:
                self._enter(f"{runs}/{number}/first", name)
                break
            except RuntimeError:
                if not self._read(f"{runs}/{number}"):  # Or else another process has just begun it.
                    raise
        _latest_run[self._client, runs] = number
        return name
