"""Lets the native library read Python's stacks, for `pjrt_inspect cluster --stacks`."""

import faulthandler
import functools
import signal
import threading

from jax_plugins.weft import _native, memfd

# It is never sent. Registering it is how faulthandler gives out its handler.
_SIGNAL = signal.SIGRTMAX - 4


@functools.cache
def offer() -> None:
    descriptor = memfd.create("weft-stacks")
    faulthandler.register(_SIGNAL, descriptor, all_threads=True)
    _native.offer_stacks(descriptor, _SIGNAL, threading.main_thread().ident or 0)
