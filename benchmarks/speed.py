"""weft against stock JAX, on this host."""

from collections.abc import Iterator

import programs
from harness import SIZES, Figure, compare, duration, ratio, start

_OTHERS = ("all-gather", "reduce-scatter", "all-to-all", "permute")
# The speed-up over Gloo to reach, at each of SIZES.
_TARGETS = {
    "all-reduce": {"tcp": (8, 10, 3, 1.5), "shm": (50, 25, 5, 2.5)},
    **dict.fromkeys(_OTHERS, {"tcp": (3, 2, 1.2, 1.1), "shm": (15, 5, 2, 1.3)}),  # noqa: RUF024
}


def collectives() -> Iterator[Figure]:
    """Speed-up over Gloo, for each step of a loop in one program, on two processes"""
    with start(["Gloo", "tcp", "shm"]) as sides:
        for kind, targets in _TARGETS.items():
            for place, (label, size) in enumerate(SIZES.items()):
                seconds = compare(sides, programs.in_loop, kind, size)
                for side, own in targets.items():
                    name = f"{kind}, {label}, {side}"
                    yield ratio(name, seconds, "Gloo", side, target=own[place], size=size)


def steps() -> Iterator[Figure]:
    """Whole launches on two processes, and the staged path on xla_cpu_pjrt.so over TCP"""
    with start(["Gloo", "tcp", "shm", "staged"]) as sides:
        seconds = compare(sides, programs.awaited_psum)
        yield ratio("awaited psum, speed-up, tcp", seconds, "Gloo", "tcp", target=2.5)
        yield ratio("awaited psum, speed-up, shm", seconds, "Gloo", "shm", target=2.5)
        seconds = compare(sides, programs.training_step)
        yield ratio("training step, speed-up, tcp", seconds, "Gloo", "tcp", target=1.3)
        yield ratio("training step, speed-up, shm", seconds, "Gloo", "shm")
        yield ratio(
            "training step, staged time", seconds, "staged", "tcp", target=1.5, ceiling=True
        )
        del sides["Gloo"], sides["shm"]
        for label, size in SIZES.items():
            seconds = compare(sides, programs.in_loop, "all-reduce", size)
            yield Figure(
                f"staged all-reduce in a loop, {label}",
                seconds["staged"] * 1e6,
                unit=" µs",
                detail=f"in-program {duration(seconds['tcp'])}",
            )


def overhead() -> Iterator[Figure]:
    """Time against stock CPU's, on one process"""
    cases = [
        ("dispatch of a tiny program", programs.tiny_program, 1, 2),
        ("1536 x 1536 matmul", programs.matmul, 1, 1.1),
        ("32 MiB put and get", programs.put_and_get, 1, 1.2),
        ("compile for 4 devices", programs.sharded_compile, 4, 1.5),
    ]
    for name, case, devices, target in cases:
        with start(["stock", "weft"], [devices]) as sides:
            yield ratio(name, compare(sides, case), "weft", "stock", target=target, ceiling=True)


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
