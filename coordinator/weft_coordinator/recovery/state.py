"""The file that lets a coordinator be killed and started again.

It is an SQLite database of one table. A row has a job's id, a kind, a key, and one of
coordinator.proto's messages. Each `Shelf` names one of the kinds. Raise FORMAT with any change
that an older weft would misread, and migrate from the older one here.
"""

import collections
import contextlib
import os
import sqlite3
import threading
from collections.abc import Mapping
from pathlib import Path

from weft_coordinator.client import CoordinatorError

FORMAT = 1
_APPLICATION = int.from_bytes(b"weft")
_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (
    job TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL,
    PRIMARY KEY (job, kind, key)
);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_UPSERT = """
INSERT INTO entries VALUES (?, ?, ?, ?)
ON CONFLICT (job, kind, key) DO UPDATE SET value = excluded.value
"""

Entries = dict[tuple[str, str], bytes]
"""By kind and key."""


class StateFile:
    """Thread-safe. Only one coordinator can have it open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        try:
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            self._database = sqlite3.connect(path.absolute(), timeout=2, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from None
        try:
            self._prepare()
        except (sqlite3.Error, ValueError) as error:
            self._database.close()
            raise self._unusable(error) from None

    def _prepare(self) -> None:
        run = self._database.execute
        run("PRAGMA locking_mode = EXCLUSIVE")
        [application], [version], [tables] = (
            run(query).fetchone()
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if (application or tables) and application != _APPLICATION:
            raise ValueError("it is another program's database")
        if tables and version != FORMAT:
            raise ValueError(f"it has format {version}, and this jax-weft reads {FORMAT}")
        if not tables:  # The user may have made it, empty.
            with contextlib.suppress(OSError):
                self.path.chmod(0o600)
        run("PRAGMA journal_mode = WAL")
        run("PRAGMA synchronous = FULL")
        self._database.executescript("BEGIN EXCLUSIVE; COMMIT;" if tables else _SCHEMA)

    def _unusable(self, error: Exception) -> CoordinatorError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            return CoordinatorError(
                f"another coordinator has {self.path} open. Stop it, or give this one its own file."
            )
        return CoordinatorError(
            f"cannot use {self.path} as a state file: {getattr(error, 'strerror', error)}. Name a "
            "new file in a folder that exists, or use the jax-weft that wrote this one."
        )

    def read(self) -> dict[str, Entries]:
        jobs = collections.defaultdict[str, Entries](dict)
        try:
            with self._lock:
                for job, kind, key, value in self._database.execute("SELECT * FROM entries"):
                    jobs[job][kind, key] = value
        except sqlite3.Error as error:
            raise self._unusable(error) from None
        return jobs

    def write(self, job: str, changes: Mapping[tuple[str, str], bytes | None]) -> None:
        """All or none. It is on the disk when this returns."""
        with self._lock:
            run = self._database.execute
            with self._database:
                for (kind, key), value in changes.items():
                    if value is None:
                        run(
                            "DELETE FROM entries WHERE (job, kind, key) = (?,?,?)", (job, kind, key)
                        )
                    else:
                        run(_UPSERT, (job, kind, key, value))

    def close(self) -> None:
        with self._lock:
            self._database.close()
