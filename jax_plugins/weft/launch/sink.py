"""One of the launcher's own streams, shared by whole lines and at most one open prompt."""

import dataclasses
import os
import select
import termios
import threading
from contextlib import suppress

_ERASE_LINE = b"\r\x1b[K"


@dataclasses.dataclass
class _Prompt:
    """The start of a line, shown before its end has come."""

    text: bytes
    writer: object
    is_waiting: bool = True


class Sink:
    """Once it can't be written to, output is discarded."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._is_terminal = os.isatty(fd)
        self._lock = threading.Lock()
        self._prompt: _Prompt | None = None

    def write(self, lines: bytes, writer: object = None) -> None:
        """On a terminal, another writer's prompt moves below them for as long as it waits."""
        with self._lock:
            prompt = self._prompt
            lines = self._make_room(lines, writer)
            if prompt and prompt.writer is not writer and self._can_move(prompt):
                self._prompt = prompt
                lines += prompt.text
            self._put(lines)

    def ask(self, text: bytes, writer: object) -> None:
        """Shows the start of a line. `write` is still given the whole of it."""
        with self._lock:
            self._put(self._make_room(text, writer))
            self._prompt = _Prompt(text, writer)

    def stop_asking(self, writer: object, *, answered: bool) -> bool:
        """Returns whether the terminal has ended the prompt's line, by echoing the answer."""
        with self._lock:
            if not self._prompt or self._prompt.writer is not writer:
                return False
            self._prompt.is_waiting = False
            if answered and self._echoes():
                self._prompt = None
            return self._prompt is None

    def end_line(self, writer: object) -> None:
        with self._lock:
            if self._prompt and self._prompt.writer is writer:
                self._prompt = None
                self._put(b"\n")

    def _make_room(self, text: bytes, writer: object) -> bytes:
        """What to write so that `text` stands at the start of a line."""
        prompt, self._prompt = self._prompt, None
        if prompt is None:
            return text
        if prompt.writer is writer and text.startswith(prompt.text):
            return text.removeprefix(prompt.text)
        return (_ERASE_LINE if self._can_move(prompt) else b"\n") + text

    def _can_move(self, prompt: _Prompt) -> bool:
        return self._is_terminal and prompt.is_waiting

    def _echoes(self) -> bool:
        with suppress(termios.error):
            return self._is_terminal and bool(termios.tcgetattr(0)[3] & termios.ECHO)
        return False

    def _put(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self._fd, rest) :]
                except BlockingIOError:
                    select.select([], [self._fd], [])
