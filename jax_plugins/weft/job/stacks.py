"""Python's stacks, for `pjrt_inspect cluster --stacks`. plugin/python/stacks.cc asks for them."""

import faulthandler
import functools
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from jax_plugins.weft import _native, memfd

# It is never sent. Registering it is how faulthandler gives out its handler.
_SIGNAL = signal.SIGRTMAX - 4
_MOST_FRAMES = 200


@functools.cache
def offer() -> None:
    descriptor = memfd.create("weft-stacks")
    faulthandler.register(_SIGNAL, descriptor, all_threads=True)
    _native.offer_stacks(descriptor, _SIGNAL, threading.main_thread().ident or 0, _of_all_threads)


def _of_all_threads() -> str:
    """faulthandler stops after 100 threads, and the main one is its last."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return "".join(describe(thread, traceback.walk_stack(top)) for thread, top in frames.items())


def describe(thread: int, frames: Iterable[tuple[FrameType, int]]) -> str:
    """In faulthandler's format. `frames` are from the innermost, with their lines."""
    lines = [
        f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
        for frame, line in itertools.islice(frames, _MOST_FRAMES + 1)
    ]
    if len(lines) > _MOST_FRAMES:
        lines[-1] = "  ...\n"
    return f"Thread {thread:#x}:\n{''.join(lines)}".encode("ascii", "backslashreplace").decode()
