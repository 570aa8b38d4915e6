"""Copies the processes' output to the launcher's, a labelled line at a time.

All writing happens on threads, so a stalled reader slows the processes, as it would under plain
`python`, but never keeps the launcher from noticing a failure or a signal.
"""

import fcntl
import os
import queue
import select
import threading
from contextlib import suppress

MAX_LINE = 1 << 20
"""Bytes of an unfinished line that are held back. A longer line comes out in labelled pieces."""


class Sink:
    """One of the launcher's own streams. Once it can't be written to, output is discarded."""

    def __init__(self, fd: int, lock: threading.Lock) -> None:
        self._fd = fd
        self._lock = lock

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._lock, suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self._fd, rest) :]
                except BlockingIOError:
                    select.select([], [self._fd], [])


class Pump(threading.Thread):
    """Labels and copies what is written to `inlet`, which the caller closes."""

    def __init__(self, label: str, sink: Sink) -> None:
        super().__init__(daemon=True)
        self._outlet, self.inlet = os.pipe()
        self._label = label.encode()
        self._sink = sink
        self._finishing = False
        self.start()

    def finish(self) -> None:
        """Ends after what is in the pipe, even if a daemon that the program started holds it."""
        self._finishing = True

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._outlet, select.POLLIN)
        partial, last = b"", False
        while not last:
            last = self._finishing
            if not poller.poll(0 if last else 100):
                continue
            data = os.read(self._outlet, fcntl.fcntl(self._outlet, fcntl.F_GETPIPE_SZ))
            if not data:
                break
            # A carriage return ends a line too, which keeps progress bars moving.
            lines = (partial + data).splitlines(keepends=True)
            partial = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            if len(partial) > MAX_LINE:
                lines.append(partial + b"\n")
                partial = b""
            self._sink.write(b"".join(self._label + line for line in lines))
        if partial:
            self._sink.write(self._label + partial + b"\n")
        os.close(self._outlet)


class Console:
    """The launcher's stdout and stderr."""

    def __init__(self) -> None:
        # Otherwise the next file to be opened would take the place of a closed stream.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(spare, True)
        os.close(spare)
        lock = threading.Lock()
        self._stdout = Sink(1, lock)
        self._stderr = Sink(2, lock if os.path.sameopenfile(1, 2) else threading.Lock())
        self._pumps: list[Pump] = []
        self._notices: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self._print_notices, daemon=True).start()

    def attach(self, process_id: int) -> tuple[Pump, Pump]:
        """A process's stdout and stderr."""
        pair = Pump(f"[{process_id}] ", self._stdout), Pump(f"[{process_id}] ", self._stderr)
        self._pumps = [pump for pump in self._pumps if pump.is_alive()] + list(pair)
        return pair

    def say(self, text: str) -> None:
        self._notices.put(text)

    def flush(self) -> None:
        """Waits until everything so far is written. For when the processes are gone."""
        for pump in self._pumps:
            pump.finish()
            pump.join()
        self._notices.join()

    def _print_notices(self) -> None:
        while True:
            text = self._notices.get()
            self._stderr.write(f"weft-run: {text}\n".encode(errors="backslashreplace"))
            self._notices.task_done()
