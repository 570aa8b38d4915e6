"""Writes a process's flight record to disk, from the file in memory that the process keeps.

docs/monitoring.md describes the files. plugin/job/flight.h is the process's side.
"""

import asyncio
import importlib
import json
import os
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from jax_plugins.weft import memfd

FILE_NAME = "weft-flight"
VARIABLE = "WEFT_RUN_FLIGHT"
FOLDER = "flight"
FORMAT = 1
# For a host that is lost, or a launcher that is killed.
_SAVE_SECONDS = 5.0
_LAST_SAVE_SECONDS = 3.0


class FlightRecord:
    """A thread of its own writes it, so that a slow disk holds nothing else up."""

    def __init__(self, log_dir: Path, process: int, say: Callable[[str], None]) -> None:
        self.descriptor = memfd.create(FILE_NAME)
        self.is_saved = self._has_warned = False
        self._folder, self._process, self._say = log_dir / FOLDER, process, say
        self._pid, self._outcome = 0, ""
        self._last: dict[str, Any] | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_saving, name="weft-flight", daemon=True)

    def start(self, pid: int) -> None:
        self._pid = pid
        self._thread.start()

    def note_exit(self, status: int, was_signalled: bool) -> None:
        """`status` is negative for a signal. `was_signalled` is by the launcher."""
        if last := self._read(has_ended=True):
            self._last = last | {"exit": {"status": status, "was_signalled": was_signalled}}

    def close(self, outcome: str) -> None:
        """`outcome` is why the launcher ended the process's attempt, if it did."""
        self._outcome = outcome
        self._closing.set()
        if not self._pid:
            os.close(self.descriptor)

    def amend(self, outcome: str) -> None:
        """Adds the outcome to one that was closed while the job went on."""
        if (last := self._last) and not self.is_writing:
            record = last | {"outcome": outcome}
            self._thread = threading.Thread(target=self._try_to_save, args=(record,), daemon=True)
            self._thread.start()

    @property
    def is_writing(self) -> bool:
        return self._thread.is_alive()

    def _keep_saving(self) -> None:
        # Now, and not when a failure has to be reported.
        importlib.import_module("jax_plugins.weft._native")
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_SAVE_SECONDS)
            if record := self._last or self._read(has_ended=False):
                self._try_to_save(record | {"outcome": self._outcome})
        os.close(self.descriptor)

    def _try_to_save(self, record: dict[str, Any]) -> None:
        try:
            self._save(record)
        except OSError as error:
            if not self._has_warned:
                self._say(f"cannot write the flight record of process {self._process}: {error}")
            self._has_warned = True

    def _read(self, has_ended: bool) -> dict[str, Any] | None:
        if not os.fstat(self.descriptor).st_size:
            return None
        from jax_plugins.weft import _native

        if not (kept := _native.read_flight_record(self.descriptor, has_ended)):
            return None
        note = json.loads(kept["note"])
        kept["status"]["stacks"] = note.get("stacks", kept["status"]["stacks"])
        return {
            "format": FORMAT,
            "process": self._process,
            "pid": self._pid,
            "time": time.time(),
            "silent_seconds": max(time.monotonic() - kept["written_us"] / 1e6, 0),
            "exit": None,
            "status": kept["status"],
            "job": note["job"],
        }

    def _save(self, record: dict[str, Any]) -> None:
        """The job's description is large and seldom changes, so its processes share the files."""
        job = record.pop("job")
        topology = job["topology"]
        folder = self._folder / topology["job"].replace("/", "_")
        folder.mkdir(parents=True, exist_ok=True)
        losses = max((int(each["number"]) for each in topology.get("losses", ())), default=0)
        described = folder / f"job.{topology.get('epoch', 0)}.{losses}.json"
        if not described.exists():
            self._write(described, {"format": FORMAT, **job})
        self._write(folder / f"process.{self._process}.{self._pid}.json", record)
        self.is_saved = True

    def _write(self, path: Path, content: dict[str, Any]) -> None:
        draft = path.with_name(f".{self._process}.{self._pid}.draft")
        draft.write_text(json.dumps(content))
        draft.replace(path)


async def written(records: Collection[FlightRecord]) -> None:
    """Waits for closed ones, but not for long if the disk is slow."""
    deadline = time.monotonic() + _LAST_SAVE_SECONDS
    while any(each.is_writing for each in records) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
