"""Times one case. Every decision is taken from figures that all the processes have."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

from jax_plugins.weft.bench.cases import Case
from jax_plugins.weft.bench.loop import Loop
from jax_plugins.weft.bench.options import Effort
from jax_plugins.weft.bench.peers import Peers

_ROUND_SECONDS = 0.04
_MOST_ITERATIONS = 100_000


class Refused(RuntimeError):
    """Some process could not compile the program, and all have heard so. The job is unharmed."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    case: Case
    iterations: int
    rounds: list[float]
    """The seconds that an iteration took in each."""
    transport: str
    faults: list[str]

    def describe(self) -> dict[str, Any]:
        seconds = statistics.median(self.rounds)
        bandwidth = self.case.size / seconds / 1e9
        return {
            "seconds": seconds,
            "algbw": bandwidth,
            "busbw": bandwidth * self.case.bus_factor,
            "iterations": self.iterations,
            "rounds": self.rounds,
            "transport": self.transport,
            "correct": not self.faults,
        }


def _prepare(case: Case, peers: Peers) -> Loop:
    problem = ""
    try:
        loop = Loop(case, peers)
    except (RuntimeError, MemoryError) as error:
        problem = str(error) or type(error).__name__
    if problems := list(filter(None, peers.share(problem))):
        raise Refused(problems[0])
    return loop


def _time_rounds(time_of: Callable[[int], float], effort: Effort) -> tuple[int, list[float]]:
    """Any round that is too short starts them afresh, so a stall can't settle on a low count."""
    iterations = effort.iterations or 1
    rounds: list[float] = []
    while len(rounds) < effort.rounds:
        took = time_of(iterations)
        rounds.append(took / iterations)
        if not effort.iterations and took < _ROUND_SECONDS / 2 and iterations < _MOST_ITERATIONS:
            iterations = min(round(iterations * _ROUND_SECONDS / took), _MOST_ITERATIONS)
            rounds.clear()
    return iterations, rounds


def measure(
    case: Case, peers: Peers, effort: Effort, transports: Callable[[Peers], list[str]]
) -> Measurement:
    """`transports` gives those of this process's latest launch."""
    loop = _prepare(case, peers)

    def time_of(iterations: int) -> float:
        peers.share(None)
        start = time.perf_counter()
        loop.run(iterations)
        return max(peers.share(time.perf_counter() - start))

    # The first run opens the links, and the second replaces the arrays that the check has read.
    loop.run(1)
    faults = loop.faults()
    loop.run(1)
    used = transports(peers)
    iterations, rounds = _time_rounds(time_of, effort)
    everyone = peers.share([used, (faults or loop.faults())[:1]])
    transport = "+".join(sorted({name for names, _ in everyone for name in names}))
    faults = [fault for _, own in everyone for fault in own]
    return Measurement(case, iterations, rounds, transport, faults)
