"""One job's lock, and the rule that a change is recorded before anyone can hear of it."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import Refusal
from weft_coordinator.recovery.state import Entries, StateFile

Key = TypeVar("Key")
Value = TypeVar("Value", bound=Message)


class Ledger:
    """All that reads or changes the job does so inside `held`. Changes are written before the lock
    is let go, whether that is at the end or to wait."""

    def __init__(
        self, job: str, file: StateFile | None, stored: Entries, on_error: Callable[[str], None]
    ) -> None:
        self.job, self.stored = job, stored
        # No process has seen this number from an earlier coordinator.
        self.news_number = time.time_ns()
        self._file, self._on_error = file, on_error
        self._lock = threading.Lock()
        # Apart, so that a change to the store doesn't wake the thread of each process's heartbeat.
        self._news = threading.Condition(self._lock)
        self._progress = threading.Condition(self._lock)
        self._changes: dict[tuple[str, str], Message | None] = {}
        self._is_closed = False
        self.shelves: list[Shelf[Any, Any]] = []
        self._records = Shelf(self, "job", str, pb.JobRecord)
        self.record = self._records.setdefault("", pb.JobRecord())

    def change(self, kind: str, key: str, value: Message | None) -> None:
        self._changes[kind, key] = value

    def save_record(self) -> None:
        self._records.save("")

    def announce(self) -> None:
        """Has every process sent News now."""
        self.news_number += 1
        self._news.notify_all()
        self._progress.notify_all()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._flush()
            try:
                yield
            finally:
                self._flush()

    def wait(self, is_over: Callable[[], object], seconds: float, for_news: bool = False) -> bool:
        self._flush()
        ended = (self._news if for_news else self._progress).wait_for(
            lambda: self._is_closed or is_over(), min(seconds, threading.TIMEOUT_MAX)
        )
        self._flush()
        return bool(ended)

    def close(self) -> None:
        """Nothing more is recorded or told. The processes wait for the next coordinator."""
        with self._lock:
            self._is_closed = True
            self.announce()

    def erase(self) -> None:
        """Takes the job out of the file, and closes."""
        with self.held():
            for shelf in self.shelves:
                shelf.drop(*shelf)
        self.close()

    def _flush(self) -> None:
        if self._changes and not self._is_closed:
            changes, self._changes = self._changes, {}
            if self._file:
                self._write(self._file, changes)
            self._progress.notify_all()
        if self._is_closed:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, "it is stopping")

    def _write(self, file: StateFile, changes: dict[tuple[str, str], Message | None]) -> None:
        rows = {
            key: None if each is None else each.SerializeToString() for key, each in changes.items()
        }
        try:
            file.write(self.job, rows)
        except sqlite3.Error as error:
            self._is_closed = True
            self.announce()
            self._on_error(
                f"cannot write to {file.path}: {error}. Nothing that was not recorded has been "
                "told. Make room or repair the disk, and start again with the same file."
            )


class Shelf(dict[Key, Value], Generic[Key, Value]):
    """Messages of one kind. Call `save` after adding, changing or removing one."""

    def __init__(
        self, ledger: Ledger, kind: str, key: Callable[[str], Key], message: type[Value]
    ) -> None:
        own = [name for each, name in ledger.stored if each == kind]
        super().__init__(
            (key(name), message.FromString(ledger.stored.pop((kind, name)))) for name in own
        )
        self._ledger, self._kind = ledger, kind
        ledger.shelves.append(self)

    def save(self, key: Key) -> None:
        self._ledger.change(self._kind, str(key), self.get(key))

    def put(self, key: Key, value: Value) -> None:
        self[key] = value
        self.save(key)

    def drop(self, *keys: Key) -> None:
        for key in keys:
            if self.pop(key, None) is not None:
                self.save(key)
