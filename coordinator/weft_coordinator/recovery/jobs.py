"""A coordinator's recoverable jobs: finding each, starting one, and keeping time for all."""

import contextlib
import hashlib
import hmac
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.client import CoordinatorError
from weft_coordinator.job import MAX_JOBS, MAX_PROCESSES, WRONG_SECRET, Refusal
from weft_coordinator.recovery.job import OnEnd, RecoverableJob
from weft_coordinator.recovery.ledger import Ledger
from weft_coordinator.recovery.state import StateFile

_SWEEP_SECONDS = 0.25


def _owner(credential: str) -> str:
    """So that a state file holds nothing that opens the coordinator."""
    return hashlib.sha256(credential.encode(errors="replace")).hexdigest()


def _check(application: pb.Application) -> None:
    size, index = application.num_processes, application.process.index
    if not 1 <= size <= MAX_PROCESSES:
        problem = f"a job has from 1 to {MAX_PROCESSES} processes, not {size}"
    elif not 0 <= index < size:
        problem = f"a job of {size} processes has no process {index}"
    elif not (application.nonce and application.silence_seconds > 0):
        problem = "an application needs a nonce, and a positive number of seconds"
    else:
        return
    raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, problem)


class RecoverableJobs:
    """Thread-safe. Given `only_name`, it serves only the job of that name."""

    def __init__(
        self, only_name: str | None, state: Path | None, on_error: Callable[[str], None]
    ) -> None:
        self._only_name, self._on_error = only_name, on_error
        self._file = None if state is None else StateFile(state)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, name="weft-sweep", daemon=True)
        try:
            self._jobs = {
                job: RecoverableJob(Ledger(job, self._file, entries, on_error))
                for job, entries in (self._file.read() if self._file else {}).items()
            }
        except (DecodeError, ValueError, TypeError) as error:
            raise CoordinatorError(
                f"{state} is damaged ({error}). Remove it, and start its jobs again."
            ) from None
        if self._jobs:
            self._sweeper.start()

    def matching(self, credential: str, start_of_id: str) -> list[RecoverableJob]:
        owner = _owner(credential)
        with self._lock:
            jobs = [job for name, job in self._jobs.items() if name.startswith(start_of_id)]
        return [job for job in jobs if hmac.compare_digest(job.record.owner, owner)]

    def find(self, credential: str, job_id: str) -> RecoverableJob:
        job = self._jobs.get(job_id)
        if job is None or not hmac.compare_digest(job.record.owner, _owner(credential)):
            raise Refusal(
                grpc.StatusCode.PERMISSION_DENIED,
                "the coordinator was started again, and has forgotten this job. Give "
                "weft-coordinator the same --state FILE each time, and jobs will outlive it.",
            )
        return job

    def attend(self, credential: str, beats: Iterator[pb.Beat], on_end: OnEnd) -> Iterator[pb.News]:
        if (first := next(beats, None)) is None:
            return
        caller: pb.Caller | None = first.caller if first.HasField("caller") else None
        if caller is None:
            _check(first.application)
        while caller is None:
            caller = self._find_or_start(_owner(credential), first.application).accept(
                first.application
            )
        job = self.find(credential, caller.job)
        yield from job.attend(caller, itertools.chain([first], beats), on_end)

    def _find_or_start(self, owner: str, application: pb.Application) -> RecoverableJob:
        if self._only_name not in (None, application.name):
            raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "this coordinator serves another job")
        with self._lock:
            if self._closed.is_set():
                raise Refusal(grpc.StatusCode.UNAVAILABLE, "it is stopping")
            named = [job for job in self._jobs.values() if job.record.name == application.name]
            for job in sorted(named, key=lambda job: -job.started):
                is_own, record = hmac.compare_digest(job.record.owner, owner), job.record
                if is_own and (not record.ending or (application.replacement and record.formed)):
                    return job
                if is_own:
                    break
                if not record.ending and not record.gathered:
                    raise Refusal(*WRONG_SECRET)  # Else each part would wait for the other.
            return self._start(owner, application)

    def _start(self, owner: str, application: pb.Application) -> RecoverableJob:
        if len(self._jobs) >= MAX_JOBS:
            spent = [job for job in self._jobs.values() if job.is_abandoned()]
            if not spent:
                reason = f"{MAX_JOBS} recoverable jobs are already running here. Try again later."
                raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
            oldest = min(spent, key=lambda job: (not job.record.ending, job.started))
            self._jobs.pop(oldest.ledger.job).ledger.erase()
        ledger = Ledger(secrets.token_hex(16), self._file, {}, self._on_error)
        with ledger.held():
            record = ledger.record
            record.owner, record.name = owner, application.name
            record.num_processes, record.started = application.num_processes, time.time()
            ledger.save_record()
        job = self._jobs[ledger.job] = RecoverableJob(ledger)
        if self._sweeper.ident is None:
            self._sweeper.start()
        return job

    def _sweep(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            with self._lock:
                jobs = list(self._jobs.values())
            for job in jobs:
                with contextlib.suppress(Refusal):
                    job.sweep()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for job in self._jobs.values():
                job.ledger.close()
        if self._file:
            self._file.close()
