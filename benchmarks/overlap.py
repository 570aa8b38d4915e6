"""How much of a training step's communication hides behind its computation."""

from collections.abc import Iterator

import jobs
import netns
import overlap_programs
import programs
from harness import Figure, Timing, bind_cores, duration, ratio, start
from overlap_programs import Model

_ROUNDS = 5
_TARGET = 1.25
# The share of a link's rate that is left after the packets' headers.
_PAYLOAD = 0.956
# Each has the times of its communication to try, as shares of its computation's.
_CASES = {
    "data-parallel": (Model(sharded=False), (0.8, 1)),
    "FSDP": (Model(sharded=True), (0.8, 1)),
    "data-parallel, scanned": (Model(sharded=False, scanned=True), (0.8,)),
    "FSDP, scanned": (Model(sharded=True, scanned=True), (0.8,)),
}


def _in_turn(job: jobs.Job, parts: list[str], rounds: int) -> dict[str, Timing]:
    times: dict[str, list[float]] = {part: [] for part in parts}
    for part in parts * rounds:
        job.run(programs.load, overlap_programs.part, part)
        times[part].append(max(job.run(programs.time, 1)))
        job.run(programs.verify)
    return {part: Timing.of(each) for part, each in times.items()}


def _measure(job: jobs.Job, network: netns.Network, name: str, case: str) -> Iterator[Figure]:
    model, shares = _CASES[case]
    network.shape(None)
    sent = max(job.run(overlap_programs.prepare_step, model))
    job.run(overlap_programs.prepare_communication, sent)
    alone = _in_turn(job, ["computation"], 3)["computation"]
    for share in shares:
        rate = 8 * sent / _PAYLOAD / (share * alone)
        network.shape(f"{rate:.0f}bit")
        # TCP takes a moment to find the new rate.
        _in_turn(job, ["communication"], 1)
        seconds = _in_turn(job, ["computation", "communication", "step"], _ROUNDS)
        longer = max("computation", "communication", key=seconds.__getitem__)
        label = f"{case}, {name}, {share:g}"
        figure = ratio(label, seconds, "step", longer, target=_TARGET, ceiling=True)
        times = (f"{part} {duration(each)}" for part, each in seconds.items())
        figure.detail = f"{rate / 1e6:.0f} Mbit/s: {', '.join(times)}"
        yield figure


def overlap() -> Iterator[Figure]:
    """A step over the longer of its two parts, with communication at a share of the computation"""
    for name, side in [("built-in", "tcp"), ("staged", "staged")]:
        with netns.network(2) as network, start([side], hosts=network.hosts) as sides:
            bind_cores(sides[side])
            for case in _CASES:
                yield from _measure(sides[side], network, name, case)
