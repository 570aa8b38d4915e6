"""The last lines of a hidden stream, in which a progress bar counts as one."""

import collections

_LINES = 30
_CURSOR_UP = b"\x1b[A"
"""How tqdm leaves each update of a nested bar."""


class Tail:
    def __init__(self) -> None:
        self._lines: collections.deque[bytes] = collections.deque(maxlen=_LINES)
        self._is_open = False
        """Whether a terminal would write the next text over the last line."""
        self._is_nested = False

    def add(self, line: bytes) -> None:
        """Takes a line that ends in a newline, a carriage return or both."""
        text, is_ended = line.rstrip(b"\r\n"), line.endswith(b"\n")
        visible = text.replace(_CURSOR_UP, b"")
        if not self._is_open:
            self._lines.append(visible)
        elif visible.strip():
            self._lines[-1] = visible
        if text:
            self._is_nested = text.endswith(_CURSOR_UP)
        self._is_open = self._is_nested or not is_ended

    def labelled(self, label: bytes) -> bytes:
        return b"".join(label + line + b"\n" for line in self._lines.copy())
