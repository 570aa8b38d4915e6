"""The child's side of the pipe to the supervisor: one JSON array per line, written at once."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ProbeError(Exception):
    """The plugin did something wrong. The message is a sentence for the report."""


class Journal:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._lock = threading.Lock()

    def write(self, *entry: Any) -> None:
        line = json.dumps(entry).encode() + b"\n"
        with self._lock:
            while line:
                line = line[os.write(self._descriptor, line) :]

    def record(self, **facts: Any) -> None:
        """Sets top-level keys of the report."""
        self.write("facts", facts)

    @contextmanager
    def inside(self, call: str) -> Iterator[None]:
        """Marks code of the plugin's, which has a deadline and may never return."""
        self.write("enter", threading.get_ident(), call)
        try:
            yield
        finally:
            self.write("leave", threading.get_ident())

    @contextmanager
    def probe(self, name: str) -> Iterator[None]:
        """Runs one probe. A ProbeError fails it, and execution continues after the block."""
        self.write("begin", name)
        try:
            yield
        except ProbeError as error:
            self.write("end", str(error))
        else:
            self.write("end", None)
