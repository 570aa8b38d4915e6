"""A process's share of its launcher's stdin. `shim` loads this by path, so it imports no weft.

Process 0 has that stdin as its own, and the others have an empty one. But a process that stops in
a debugger takes a *turn*: it locks a file that the host's processes share, and until it unlocks
it, only its `sys.stdin` reads the launcher's. `prompts` describes what it tells the launcher.
"""

import fcntl
import functools
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_STEP_SECONDS = 2
"""How long a step may take and keep the turn. A longer one may be waiting for another process."""
_POLL_SECONDS = 0.05
_REPLY_SECONDS = 5
_DEV_TTY = os.makedev(5, 0)


def _readable(fd: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def _lock(fd: int, mode: int, seconds: float | None) -> bool:
    deadline = time.monotonic() + (seconds or 0)
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(fd, mode if seconds is None else mode | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS / 10)


def _is_in_background(launcher: int, terminal: int) -> bool:
    """Whether a shell has given the launcher's terminal, which is that device, to another job.

    The kernel doesn't stop this process from reading it, since it is in another session.
    """
    with suppress(OSError), open(f"/proc/{launcher}/stat", "rb") as file:
        group, _, controlling, foreground = map(int, file.read().rpartition(b")")[2].split()[2:6])
        return terminal in (controlling, _DEV_TTY) and foreground > 0 and foreground != group
    return False


class _Interrupted(BaseException):
    """Carries Ctrl-C out of a debugger, which would take KeyboardInterrupt and prompt again."""


class SharedStdin:
    def __init__(self, source: int, lock: int, channel: int, *, is_owner: bool) -> None:
        self._inherited = {fd: os.fstat(fd) for fd in (source, lock, channel)}
        for fd in self._inherited:
            os.set_inheritable(fd, False)
        self._source = 0 if is_owner else source
        self._lock_path = f"/proc/self/fd/{lock}"
        self._channel, self._telling = channel, threading.RLock()
        self._is_owner = is_owner
        self._pid, self._launcher = os.getpid(), os.getppid()
        self._terminal = os.fstat(source).st_rdev if os.isatty(source) else None
        self._turn: ExitStack | None = None
        self._debugging = threading.RLock()
        self._depth = 0
        self._debugged_thread = 0
        self._step_timer: threading.Timer | None = None
        # Below the buffers, so that every way of reading a line passes here, and `sys.stdin` is
        # still the object that Python made.
        raw = sys.stdin.buffer.raw  # type: ignore[union-attr]
        self._read_own: Callable[[memoryview], int | None] = raw.readinto
        raw.readinto = self._read
        if is_owner and self._terminal:
            raw.readall = self._read_all

    def serve_pdb(self) -> None:
        """For once `pdb` is imported. Most other debuggers derive from its class."""
        self._wrap("pdb", "Pdb", "interaction", lambda debugger: True)

    def serve_jax(self) -> None:
        """For once `cmd` is imported. jax.debug.breakpoint is one of its loops."""
        self._wrap("cmd", "Cmd", "cmdloop", lambda loop: type(loop).__module__.startswith("jax."))

    def _is_attached(self) -> bool:
        """False in a forked child, and once a program has closed all its files."""
        with suppress(OSError):
            intact = (os.path.samestat(os.fstat(fd), was) for fd, was in self._inherited.items())
            return os.getpid() == self._pid and all(intact)
        return False

    def _wrap(self, module: str, kind: str, name: str, applies: Callable[[Any], bool]) -> None:
        owner = getattr(sys.modules[module], kind, None)
        if (interact := getattr(owner, name, None)) is None:
            return  # A module of the program's own.

        @functools.wraps(interact)
        def in_turn(debugger: Any, *args: Any, **kwargs: Any) -> Any:
            reads_stdin = debugger.use_rawinput or debugger.stdin is sys.stdin
            if not (reads_stdin and applies(debugger) and self._is_attached()):
                return interact(debugger, *args, **kwargs)
            if hasattr(debugger, "nosigint"):
                debugger.nosigint = True  # Or Ctrl-C after `continue` would enter it again.
            with self._stopped_in(debugger):
                try:
                    return interact(debugger, *args, **kwargs)
                except _Interrupted:
                    raise KeyboardInterrupt from None

        setattr(owner, name, in_turn)

    @contextmanager
    def _stopped_in(self, debugger: Any) -> Iterator[None]:
        with self._debugging:
            if self._step_timer:
                self._step_timer.cancel()
            self._turn = self._turn or self._take_turn()
            self._depth += 1
            self._debugged_thread = threading.get_ident()
            try:
                yield
            finally:
                self._depth -= 1
                # pdb's `continue` makes it -1.
                if getattr(debugger, "stoplineno", -1) == -1 or not self._allow_step():
                    self._end_turn()

    def _take_turn(self) -> ExitStack:
        with ExitStack() as turn:
            if not turn.enter_context(self._locked(fcntl.LOCK_EX, 2 * _POLL_SECONDS)):
                self._tell(b"queued")
                # With no deadline, as it waits for a person. A holder that dies lets go.
                turn.enter_context(self._locked(fcntl.LOCK_EX, None))
            self._tell(b"stopped")
            turn.callback(self._tell, b"resumed")
            return turn.pop_all()

    def _allow_step(self) -> bool:
        self._step_timer = threading.Timer(_STEP_SECONDS, self._end_turn)
        self._step_timer.daemon = True
        try:
            self._step_timer.start()
        except RuntimeError:  # Python is exiting.
            return False
        return True

    def _end_turn(self) -> None:
        if self._debugging.acquire(blocking=False):
            try:
                if self._turn and not self._depth:
                    turn, self._turn = self._turn, None
                    turn.close()
            finally:
                self._debugging.release()

    @contextmanager
    def _locked(self, mode: int, seconds: float | None) -> Iterator[bool]:
        """Gives whether it got the lock in that time."""
        # A lock belongs to an opening of the file, and all processes have inherited the same one.
        with open(self._lock_path, "rb", buffering=0) as file:
            try:
                yield _lock(file.fileno(), mode, seconds)
            finally:
                if os.getpid() == self._pid:
                    fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have it open too.

    def _must_leave_terminal(self) -> bool:
        """Whether reading now would take what is typed from the shell."""
        # Process 0 may have put something else in its stdin's place.
        if not self._terminal or not os.isatty(self._source):
            return False
        return _is_in_background(self._launcher, self._terminal)

    def _read_all(self) -> bytes | None:
        data, buffer = bytearray(), memoryview(bytearray(4096))
        while count := self._read(buffer):
            data += buffer[:count]
        return None if count is None and not data else bytes(data)

    def _read(self, buffer: memoryview) -> int | None:
        is_shared = self._depth or (self._is_owner and os.get_blocking(0))
        if is_shared and self._is_attached():
            try:
                return self._read_shared(buffer)
            except KeyboardInterrupt:
                if self._depth and self._debugged_thread == threading.get_ident():
                    raise _Interrupted from None
                raise
        while self._is_owner and self._must_leave_terminal():
            if not os.get_blocking(0):
                return None
            time.sleep(_POLL_SECONDS)
        return self._read_own(buffer)

    def _read_shared(self, buffer: memoryview) -> int:
        count, is_asking = None, False
        try:
            while count is None:
                _readable(self._source, _POLL_SECONDS)
                if self._must_leave_terminal():
                    is_asking = False
                    self._await_foreground()
                may_read, count = self._try_reading(buffer)
                if count is None and may_read != is_asking:
                    is_asking = may_read
                    self._tell(b"asking" if is_asking else b"unanswered")
        finally:
            if is_asking:
                self._tell(b"answered" if count else b"unanswered")
        if self._depth and not count and not os.isatty(self._source):
            self._tell(b"starved")
        return count

    def _await_foreground(self) -> None:
        self._tell(b"background")
        # With no deadline, as it waits for a person.
        while self._must_leave_terminal():
            time.sleep(_POLL_SECONDS)

    def _try_reading(self, buffer: memoryview) -> tuple[bool, int | None]:
        """Whether the input is this process's for now, and how many bytes it got if any came."""
        if self._turn:
            # One at a time, since the next line of a pipe may be for another process.
            is_ready = _readable(self._source, 0)
            return True, os.readv(self._source, [buffer[:1]]) if is_ready else None
        if not self._is_owner:
            return False, 0
        with self._locked(fcntl.LOCK_SH, _POLL_SECONDS) as is_free:
            is_ready = is_free and _readable(self._source, 0)
            return is_free, self._read_own(buffer) if is_ready else None

    def _tell(self, word: bytes) -> None:
        if not self._is_attached():
            return
        with self._telling, suppress(OSError):
            while _readable(self._channel, 0) and os.read(self._channel, 64):
                pass  # A reply that came too late.
            os.write(self._channel, word)
            if _readable(self._channel, _REPLY_SECONDS):
                os.read(self._channel, 64)
