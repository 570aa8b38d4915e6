"""Copies one stream of a process to its log file and the launcher's stream, a line at a time."""

import fcntl
import os
import select
import threading

from jax_plugins.weft.launch.logs import LogFile
from jax_plugins.weft.launch.sink import Sink
from jax_plugins.weft.launch.tail import Tail

MAX_LINE = 1 << 20
"""Bytes of an unfinished line that are held back. A longer line comes out in labelled pieces."""


class Pump(threading.Thread):
    """Labels and copies what is written to `inlet`, which the caller closes."""

    def __init__(self, label: str, sink: Sink, log: LogFile | None, *, is_shown: bool) -> None:
        super().__init__(daemon=True)
        self._outlet, self.inlet = os.pipe()
        os.set_blocking(self._outlet, False)
        self._label = label.encode()
        self._sink = sink
        self._log = log
        self.is_shown = is_shown
        self._hidden = Tail()
        self._partial = b""
        self._lock = threading.Lock()
        self._is_open = True
        self._finishing = False
        self.start()

    def finish(self) -> None:
        """Ends after what is in the pipe, even if a daemon that the program started holds it."""
        self._finishing = True

    def hidden_tail(self) -> bytes:
        """The last lines that were not shown, with their labels."""
        return self._hidden.labelled(self._label)

    def show(self, is_shown: bool) -> None:
        """Applies to what the process writes from now on."""
        with self._lock:
            self._copy()
            self.is_shown = is_shown

    def ask(self) -> None:
        """The process waits for input, so an unfinished line is its prompt.

        A hidden process's is shown too if stdin is a terminal, where a person has to answer.
        """
        with self._lock:
            self._copy()
            if self._partial and (self.is_shown or os.isatty(0)):
                self._sink.ask(self._label + self._partial, self)

    def stop_asking(self, *, answered: bool) -> None:
        with self._lock:
            if self._sink.stop_asking(self, answered=answered):
                if self._log:
                    self._log.write(self._partial + b"\n")
                self._partial = b""

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._outlet, select.POLLIN)
        last = False
        while self._is_open and not last:
            last = self._finishing
            if poller.poll(0 if last else 100):
                with self._lock:
                    self._copy()
        with self._lock:
            if self._partial:
                self._pass_on([self._partial + b"\n"])
            self._partial, self._is_open = b"", False
            self._sink.end_line(self)
            os.close(self._outlet)

    def _copy(self) -> None:
        """Empties the pipe."""
        if not self._is_open:
            return
        try:
            data = os.read(self._outlet, fcntl.fcntl(self._outlet, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return
        if not data:
            self._is_open = False
            return
        # A carriage return ends a line too, which keeps progress bars moving.
        lines = (self._partial + data).splitlines(keepends=True)
        self._partial = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
        if len(self._partial) > MAX_LINE:
            lines.append(self._partial + b"\n")
            self._partial = b""
        if lines:
            self._pass_on(lines)

    def _pass_on(self, lines: list[bytes]) -> None:
        if self._log:
            self._log.write(b"".join(lines))
        if self.is_shown:
            self._sink.write(b"".join(self._label + line for line in lines), self)
        else:
            for line in lines:
                self._hidden.add(line)
