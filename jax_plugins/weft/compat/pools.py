"""The size of an XLA:CPU client's thread pools, and how their threads are scheduled."""

import contextlib
import os
from collections.abc import Iterator

# XLA goes by the first of these that is set, or else by the cores.
_VARIABLES = ("PJRT_NPROC", "NPROC")


def usual_size() -> int:
    asked = (os.environ.get(name, "").strip() for name in _VARIABLES)
    return next((int(each) for each in asked if each.isdigit()), len(os.sched_getaffinity(0)))


@contextlib.contextmanager
def size(threads: int) -> Iterator[None]:
    """For the clients that are made meanwhile."""
    name = _VARIABLES[0]
    before = os.environ.get(name)
    os.environ[name] = str(threads)
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """For pools that have more threads than cores. A thread that is woken would take the core of
    the one that has just given it work, and then spin. Batch threads wait for their turn."""
    with contextlib.ExitStack() as stack:
        # A sandbox may refuse, which costs only speed.
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
