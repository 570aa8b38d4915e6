"""One run of the job's processes, from a start or restart: what is known of it, and its rules."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax_plugins.weft.launch.job import Outcome

_SAME_MOMENT_SECONDS = 1


class Verdict(NamedTuple):
    """How an attempt goes on after a process has failed."""

    replace: bool
    notice: str


@dataclasses.dataclass
class Attempt:
    """Every launcher has a copy, from which a new leader can take over."""

    number: int
    name: str
    port: int
    """JAX's port, where weft's coordinator listens instead if the program is recoverable."""
    recoverable: bool | None = None
    """None until a process reaches jax.distributed.initialize."""
    formed: bool = False
    replacements: int = 0

    @property
    def carries_on(self) -> bool:
        """Whether the processes that are left can do without the others."""
        return self.formed and self.recoverable is not False

    def learn(self, recoverable: bool | None = None, formed: bool = False) -> None:
        """One process that is not recoverable settles it for the job."""
        if recoverable is not None and self.recoverable is not False:
            self.recoverable = recoverable
        self.formed |= formed

    def judge(self, failure: Outcome, limit: int) -> Verdict | None:
        """Spends a replacement if it can. None means that the failure ends the attempt."""
        if self.recoverable is not False and self.replacements < limit:
            self.replacements += 1
            return Verdict(True, failure.then(f"replacement {self.replacements} of {limit}"))
        if self.carries_on:
            why = "no replacement is left" if limit else "--max-replacements is 0"
            return Verdict(False, failure.then(f"{why}, so the job carries on without it"))
        return None

    def encode(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class Ledger:
    """How each of these process ids has fared in an attempt."""

    def __init__(self, processes: Iterable[int]) -> None:
        self.running = set(processes)
        self.outlived: set[int] = set()
        self._succeeded: set[int] = set()
        self._failures: dict[int, tuple[float, Outcome]] = {}

    def end(self, process: int, outcome: Outcome, *, final: bool = False) -> None:
        """A `final` process came too late, so the end of the one before it stands."""
        self.running.discard(process)
        if not outcome.code:
            self._succeeded.add(process)
        elif not (final and process in self._failures):
            self._failures[process] = time.monotonic(), outcome

    def outcome(self) -> Outcome:
        """For when none is running: success, or the first failure that was not made good."""
        forgiven = self._succeeded | self.outlived if self._succeeded else set()
        left = [entry for process, entry in self._failures.items() if process not in forgiven]
        left.sort(key=lambda entry: entry[0])
        first = [failure for when, failure in left if when < left[0][0] + _SAME_MOMENT_SECONDS]
        return min(first, key=lambda failure: failure.rank, default=Outcome())

    def encode(self) -> dict[str, Any]:
        return {
            "running": list(self.running),
            "outlived": list(self.outlived),
            "succeeded": list(self._succeeded),
            "failures": [(p, failure.encode()) for p, (_, failure) in self._failures.items()],
        }

    def merge(self, encoded: dict[str, Any]) -> None:
        """Takes in one host's ledger."""
        for process, failure in encoded["failures"]:
            self.end(process, Outcome(**failure))
        for process in encoded["succeeded"]:
            self.end(process, Outcome())
        self.running.update(encoded["running"])
        self.outlived.update(encoded["outlived"])
