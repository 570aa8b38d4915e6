"""What a large collective needs beyond its operand and its result."""

import ctypes
import gc
from collections.abc import Iterator
from pathlib import Path

import programs
from harness import Figure, Timing, compare, ratio, start

MIB = 1 << 20
_COUNT = 3


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def _scratch_of_first_call(kind: str, size: int) -> int:
    """It includes the links, which the call opens, and whatever is kept for the next call."""
    programs.load(programs.once, kind, size)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # The call could reuse freed pages unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    with_operand = _status("VmRSS")
    programs.advance(1)
    peak = _status("VmHWM")
    programs.verify()
    return peak - with_operand - programs.latest().addressable_data(0).nbytes


def memory() -> Iterator[Figure]:
    """Scratch memory at 160 MiB, and time for each byte, on three processes"""
    small, large = (n * MIB // (4 * _COUNT) * 4 * _COUNT for n in (16, 160))
    for kind in ("all-reduce", "reduce-scatter"):
        # Fresh processes, in which no collective has run.
        with start(["tcp", "shm"], [1] * _COUNT) as sides:
            for side, job in sides.items():
                scratch = [each / MIB for each in job.run(_scratch_of_first_call, kind, large)]
                name = f"{kind}, {side}, scratch memory of the first call"
                detail = f"the least of the processes {min(scratch):.3g} MiB"
                yield Figure(name, max(scratch), 32, ceiling=True, unit=" MiB", detail=detail)
            short, long = (
                compare(sides, programs.in_loop, kind, size, rounds=5) for size in (small, large)
            )
        for side in sides:
            tenfold = Timing.of(10 * each for each in short[side].rounds)
            seconds = {"160 MiB": long[side], "ten of 16 MiB": tenfold}
            name = f"{kind}, {side}, 160 over 16 MiB, a byte"
            yield ratio(name, seconds, *seconds, target=1.25, ceiling=True)
