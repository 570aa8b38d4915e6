"""The files of `--log-dir`: one for each process, and one for each launcher.

They are only ever added to, and each has one launcher that writes it, so hosts can share a folder.
"""

import collections
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from jax_plugins.weft.launch.job import JobSpec, LaunchError
from jax_plugins.weft.launch.network import describe


class LogFile:
    def __init__(self, path: Path, on_error: Callable[[Path, OSError], None]) -> None:
        self.path = path
        self._on_error = on_error
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._lock = threading.Lock()
        self._notes: collections.deque[bytes] = collections.deque()

    def note(self, text: str) -> None:
        """Puts a line of the launcher's ahead of the next `write`. It never waits for the disk."""
        line = f"weft-run {time.strftime('%Y-%m-%d %H:%M:%S %z')}: {text}\n"
        self._notes.append(line.encode(errors="backslashreplace"))

    def write(self, data: bytes = b"") -> None:
        """Drops what can't be written, and tries again next time."""
        with self._lock:
            notes = [self._notes.popleft() for _ in range(len(self._notes))]
            rest = memoryview(b"".join([*notes, data]))
            try:
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
            except OSError as error:
                self._on_error(self.path, error)


class LogFolder:
    """This host's files. It raises LaunchError unless they can all be opened."""

    def __init__(self, folder: Path, job: JobSpec, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._first_error = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.launcher = LogFile(folder / f"launcher-{job.host_index}.log", self._on_error)
            self.processes = {
                process: LogFile(folder / f"process-{process}.log", self._on_error)
                for process in job.processes_of(job.host_index)
            }
        except OSError as error:
            why = "it is not a folder" if isinstance(error, FileExistsError) else describe(error)
            raise LaunchError(
                f"cannot write to {error.filename} on {socket.gethostname()}: {why}. Name a folder"
                " that you can write to."
            ) from None

    def _on_error(self, path: Path, error: OSError) -> None:
        if self._first_error.acquire(blocking=False):
            self._warn(
                f"cannot write to {path} on {socket.gethostname()}: {describe(error)}. The job"
                " goes on, but --log-dir will lack its output until that is put right."
            )
