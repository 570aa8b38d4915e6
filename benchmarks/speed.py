"""weft against stock JAX, on this host."""

from collections.abc import Iterator

import programs
from harness import SIZES, Figure, bind_cores, compare, quartiles, ratio, start

_OTHERS = ("all-gather", "reduce-scatter", "all-to-all", "permute")
# The speed-up over Gloo to reach, at each of SIZES.
_TARGETS = {
    "all-reduce": {"tcp": (8, 10, 3, 1.5), "shm": (50, 25, 5, 2.5)},
    **dict.fromkeys(_OTHERS, {"tcp": (3, 2, 1.2, 1.1), "shm": (15, 5, 2, 1.3)}),  # noqa: RUF024
}
_STAGED_TARGETS = {"8 B": 6, "64 KiB": 3, "16 MiB": 1.2}


def collectives() -> Iterator[Figure]:
    """Speed-up over Gloo, for each step of a loop in one program, on two processes"""
    with start(["Gloo", "tcp", "shm"]) as sides:
        for kind, targets in _TARGETS.items():
            for place, (label, size) in enumerate(SIZES.items()):
                seconds = compare(sides, programs.in_loop, kind, size)
                for side, own in targets.items():
                    name = f"{kind}, {label}, {side}"
                    yield ratio(name, seconds, "Gloo", side, target=own[place], size=size)


def gloo() -> Iterator[Figure]:
    """What too few cores cost Gloo's all-reduce in a loop, and weft's speed-up without that"""
    with start(["Gloo", "Gloo batch", "tcp", "shm"]) as sides:
        for label, size in SIZES.items():
            seconds = compare(sides, programs.in_loop, "all-reduce", size)
            yield ratio(f"{label}, Gloo batch over Gloo", seconds, "Gloo", "Gloo batch")
            for side in ("tcp", "shm"):
                yield ratio(f"{label}, {side} over Gloo batch", seconds, "Gloo batch", side)


def training() -> Iterator[Figure]:
    """A data-parallel step on two processes, and where its speed-up over Gloo comes from"""
    kept = "Gloo, pages kept"
    with start(["Gloo", kept, "tcp", "shm"]) as sides:
        seconds = compare(sides, programs.training_step)
        yield ratio("speed-up, tcp", seconds, "Gloo", "tcp", target=1.3)
        yield ratio("speed-up, shm", seconds, "Gloo", "shm")
        yield ratio("tcp, if stock has no page faults", seconds, kept, "tcp")
        pair = {side: sides[side] for side in (kept, "tcp")}
        by_hand = compare(pair, programs.training_step, True)
        yield ratio("tcp, if it has no transposes either", by_hand, kept, "tcp")
        summed = compare(pair, programs.in_loop, "all-reduce", SIZES["16 MiB"])
        yield ratio("tcp, its all-reduce alone", summed, kept, "tcp")


def staged_training() -> Iterator[Figure]:
    """The data-parallel step's time on xla_cpu_pjrt.so, over the built-in driver's, over TCP"""
    kept = ["staged, pages kept", "Eigen, pages kept"]
    with start(["tcp", "staged", "Eigen", *kept]) as sides:
        seconds = compare(sides, programs.training_step)
    # The plugin multiplies matrices with Eigen, and the built-in driver usually with YNNPACK.
    yield ratio("both on Eigen", seconds, "staged", "Eigen", target=1.1, ceiling=True)
    yield ratio("the same, with no page faults", seconds, *kept)
    yield ratio("each on its own library", seconds, "staged", "tcp")


def launches() -> Iterator[Figure]:
    """Time of an awaited launch on two processes, by its arrays and how many it all-reduces"""
    with start(["Gloo batch", "tcp", "shm", "staged"]) as sides:
        for job in sides.values():
            bind_cores(job)
        for count, summed in (1, 0), (1, 1), (200, 0), (200, 1), (200, 200):
            for side, each in compare(sides, programs.sharded_arrays, count, summed).items():
                spread = quartiles([1e6 * seconds for seconds in each.rounds])
                name = f"{summed} of {count} summed, {side}"
                yield Figure(name, 1e6 * each, unit=" µs", spread=spread)


def steps() -> Iterator[Figure]:
    """Whole launches on two processes, and the staged path on xla_cpu_pjrt.so over TCP"""
    with start(["Gloo", "tcp", "shm", "staged"]) as sides:
        seconds = compare(sides, programs.awaited_psum)
        yield ratio("awaited psum, speed-up, tcp", seconds, "Gloo", "tcp", target=2.5)
        yield ratio("awaited psum, speed-up, shm", seconds, "Gloo", "shm", target=2.5)
        del sides["Gloo"], sides["shm"]
        for label, size in SIZES.items():
            seconds = compare(sides, programs.in_loop, "all-reduce", size)
            name, target = f"all-reduce in a loop, {label}, staged time", _STAGED_TARGETS.get(label)
            yield ratio(name, seconds, "staged", "tcp", target=target, ceiling=True)
        for label, size in SIZES.items():
            seconds = compare(sides, programs.with_arithmetic, size)
            yield ratio(f"the same and a division, {label}, staged time", seconds, "staged", "tcp")


def vendor() -> Iterator[Figure]:
    """Time of an awaited launch on xla_cpu_pjrt.so, against that plugin's alone in stock JAX"""
    with start(["plugin alone", "staged"], [1]) as sides:
        for name, *case in [
            ("1 array", 1, False),
            ("200 arrays", 200, False),
            ("1 NumPy array", 1, True),
        ]:
            seconds = compare(sides, programs.many_arrays, *case)
            yield ratio(name, seconds, "staged", "plugin alone", target=1.3, ceiling=True)


def overhead() -> Iterator[Figure]:
    """Time against stock CPU's, on one process"""
    with start(["stock", "weft"], [1]) as sides:
        for name, target, *case in [
            ("dispatch of a tiny program", 2, programs.tiny_program),
            ("200 NumPy arguments, 1 result", 2.5, programs.sum_of_numpy, 200),
            ("200 NumPy arguments, 200 results", 2.5, programs.many_arrays, 200, True),
            ("queued steps while the GIL is held", 1.1, programs.while_the_gil_is_held),
            ("queued steps beside a busy thread", 1.1, programs.beside_a_busy_thread),
            ("1536 x 1536 matmul", 1.1, programs.matmul),
            ("32 MiB put and get", 1.2, programs.put_and_get),
        ]:
            yield ratio(name, compare(sides, *case), "weft", "stock", target=target, ceiling=True)


def crowded() -> Iterator[Figure]:
    """Speed-up over Gloo of a small psum, with 8 processes"""
    with start(["Gloo", "tcp", "shm"], [1] * 8) as sides:
        for name, *case in [
            ("awaited", programs.awaited_psum),
            ("in a loop", programs.in_loop, "all-reduce", 8),
        ]:
            seconds = compare(sides, *case)  # type: ignore[arg-type]
            for side in ("tcp", "shm"):
                yield ratio(f"{name}, {side}", seconds, "Gloo", side, target=3)
