"""How a process leaves its job.

JAX's own shutdown is a barrier that hangs, and then aborts, if any process has failed. weft skips
it. A process tells the job that it has finished or failed, and lets Python exit as usual; the
native library then holds it, if need be, until the others are done too.
"""

import atexit
import contextlib
import functools
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import jax

from jax_plugins.weft import _native
from jax_plugins.weft.compat import distributed, table
from jax_plugins.weft.errors import WeftError, log

if TYPE_CHECKING:
    from jax_plugins.weft.job.backend import Backend

# How long launches get to notice a failure. One that is only computing never will.
_DRAIN_AFTER_FAILURE = 1.0
# How long a process 0 that could not start stays, so that the others can hear why.
_STAY_AFTER_REFUSAL = 2.0
# Ctrl-C usually goes to every process. Each gets this long to see its own before it hears of ours.
_CTRL_C_SPREAD = 0.6
_POLL = 0.1
# Only a signal gets the main thread out of a sleep or a blocking call.
_INTERRUPT = signal.SIGRTMAX - 3
# How long the main thread gets to take it. One that is in a long native call won't.
_INTERRUPT_WAIT = 1.0

backends: list["Backend"] = []
on_exception: list[Callable[[BaseException], object]] = []
# For a recoverable job. These hear what ended the program, and are given JAX's shutdown to call.
on_failure: list[Callable[[str], object]] = []
around_shutdown: Callable[[Callable[[], None]], None] = operator.call
_pid = 0
_exiting = False
_sweeping = threading.Lock()
_interrupted = threading.Event()  # The program has been stopped by an exception.


def adopt(backend: "Backend") -> None:
    """Call before the backend joins, so that a process that can't join still exits promptly."""
    backends.append(backend)
    install()


def sweep() -> None:
    """Frees what can be freed of the backends that JAX has let go of.

    The latest keeps its place in its job, since the process leaves by way of that.
    """
    if _exiting or os.getpid() != _pid or not _sweeping.acquire(blocking=False):
        return
    try:
        for backend in [each for each in backends if each.released]:
            if not backend.client.drain(_POLL):
                continue
            backend.client.stop()
            if backend.has_peers:
                if backend is backends[-1] or not backends[-1].started:
                    continue
                backend.node.leave(False)
                if backend.node.wait_for_ending(0.0) == _native.Ending.RUNNING:
                    continue
                backend.node.disconnect()
            backends.remove(backend)
            backend.close()
            del backend.client  # It holds the backend.
    finally:
        _sweeping.release()


def watch(node: _native.Node) -> None:
    """Ends this process when another has ended the job with an error."""

    def interrupt(*_: object) -> None:
        _interrupted.set()
        if not _exiting:
            raise WeftError(f"the job has failed: {backends[-1].status()['failure']}")

    def follow(urgent: bool) -> None:
        if not urgent and (_interrupted.is_set() or _exiting):
            return
        if not urgent and signal.getsignal(_INTERRUPT) is interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            if _interrupted.wait(_INTERRUPT_WAIT):
                return
        if not _exiting:
            log.error("exiting, since the job has failed and JAX would soon abort this process")
            node.linger()
            _exit_now(None)

    with contextlib.suppress(ValueError):  # Only the main thread can set a handler.
        signal.signal(_INTERRUPT, interrupt)
    node.on_closing(follow)


@functools.cache
def install() -> None:
    global _pid
    _pid = os.getpid()
    # Handlers run last in, first out, so this one runs before JAX's.
    atexit.register(_begin_exit, _AfterLastHandler())
    distributed.intercept_shutdown(_shutdown)
    sys.excepthook = functools.partial(_on_exception, sys.excepthook)


def _on_exception(show: Callable[..., object], *details: Any) -> None:
    """Tells the job at once, since threads and other exit handlers can hold up `_begin_exit`."""
    show(*details)
    if os.getpid() == _pid and (error := _uncaught()):
        for hear in on_exception:
            hear(error)
        _announce(error)


def _uncaught() -> BaseException | None:
    """The exception that ended the program. Test runners and shells set `last_value` too."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def _exit_now(error: BaseException | None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if isinstance(error, KeyboardInterrupt):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    os._exit(1)


def _announce(error: BaseException) -> list["Backend"]:
    """Fails the jobs that the error ends, and returns their backends."""
    interrupted = isinstance(error, KeyboardInterrupt)
    is_news = not _interrupted.is_set()
    _interrupted.set()
    what = "was interrupted." if interrupted else f"raised {type(error).__name__}: {error}"
    what = what.encode(errors="replace").decode()
    for hear in on_failure:
        hear(what)
    started = [each for each in backends if each.started]
    running = [each for each in started if each.has_peers or each.is_recoverable or interrupted]
    for backend in (each for each in running if not each.is_recoverable):
        if interrupted and is_news:
            with contextlib.suppress(KeyboardInterrupt):
                backend.node.wait_for_ending(_CTRL_C_SPREAD)
        backend.node.fail(backend.process_index, what)
        backend.node.close()
    return running


def _linger(backend: "Backend") -> None:
    if not backend.is_recoverable:
        backend.node.linger()


def _fail(error: BaseException) -> None:
    for backend in _announce(error):
        distributed.forget_pending_effects()
        if not backend.client.drain(_DRAIN_AFTER_FAILURE):
            _linger(backend)
            _exit_now(error)


def _drain() -> None:
    with _sweeping:
        clients = [backend.client for backend in backends if backend.started]
    for client in clients:
        while not client.drain(_POLL):
            pass


def _settle_effects() -> None:
    try:
        jax.effects_barrier()
    except Exception as error:
        log.warning("the last program with side effects failed: %s", error)
        distributed.forget_pending_effects()


def _finish_work(error: BaseException | None = None) -> None:
    try:
        if error:
            _fail(error)
        _drain()
        _settle_effects()
    except KeyboardInterrupt as interrupt:
        _fail(interrupt)
        for backend in backends:
            if backend.started:
                _linger(backend)
        _exit_now(interrupt)


def _begin_exit(last: object) -> None:
    global _exiting
    del last  # A traceback that kept this frame would keep it past the last handler.
    if os.getpid() != _pid:
        return
    _finish_work(_uncaught())
    _exiting = True
    table.keep_open()
    _native.end_of_program()


def _shutdown(original: Callable[[], None]) -> None:
    if os.getpid() != _pid:
        distributed.skip_shutdown_barrier()  # A forked child has no part in the job.
        return
    _drain()
    shared = [backend for backend in backends if backend.has_peers and not backend.shut_down]
    if not shared:
        around_shutdown(original)
    elif not _exiting and _leave_together(shared[-1]):
        original()
        for backend in shared:
            backend.shut_down = True
    else:
        distributed.skip_shutdown_barrier()


class _AfterLastHandler:
    """Python keeps the arguments of its exit handlers until it has called them all. Until then any
    of them may still run a collective."""

    def __del__(self) -> None:
        if os.getpid() != _pid or not _exiting:
            return
        _finish_work()
        for backend in list(backends):
            _finish(backend)
        _native.withdraw_stacks()
        _native.stop_janitor()


def _leave_together(backend: "Backend") -> bool:
    """Whether every process has called jax.distributed.shutdown(), so that its barrier is safe."""
    if not backend.started:
        return False
    backend.node.leave(True)
    deadline = time.monotonic() + backend.settings.timeout
    while (ending := backend.node.wait_for_ending(_POLL)) == _native.Ending.RUNNING:
        if time.monotonic() > deadline:
            log.warning("jax.distributed.shutdown() gave up waiting for the other processes")
            break
    return ending == _native.Ending.ALL_LEFT_EXPLICITLY


def _finish(backend: "Backend") -> None:
    if backend.started:
        backend.client.stop()
        if backend.has_peers and not backend.shut_down:
            backend.node.leave(False)
            backend.node.depart_at_exit()
            if isinstance(_uncaught(), KeyboardInterrupt):
                backend.node.linger()  # Python will end with a signal, which skips the above.
    elif backend.has_peers and backend.process_index == 0:
        time.sleep(_STAY_AFTER_REFUSAL)
    backend.close()
