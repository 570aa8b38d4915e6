"""One process of the job, with the process group that it leads."""

import asyncio
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jax_plugins.weft.launch import flight
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.job import JobSpec, Outcome
from jax_plugins.weft.launch.link import Message
from jax_plugins.weft.launch.placement import Place

_SHIM = str(Path(__file__).with_name("shim.py"))
_PF_EXITING = 0x4
_REQUESTS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
"""Signals that a program may answer with a checkpoint, for which it needs its helpers alive."""
_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL
_MAX_REPORT = 60_000
"""Bytes, few enough for a link to carry."""
_NAMESAKE_SECONDS = 3


class Worker:
    def __init__(
        self,
        job: JobSpec,
        process: int,
        place: Place,
        replacement: int,
        console: Console,
        on_report: Callable[[], None],
    ) -> None:
        self.process, self.replacement = process, replacement
        self.name = f"process {process}"
        if job.hosts > 1:
            self.name += f" (host {job.host_index}, {socket.gethostname()})"
        self.outcome: Outcome | None = None
        """Set once: when it reports a failure, exits or is given up."""
        self.is_final = False
        """It found the job already over."""
        self.is_suspect = self.is_out = False
        """The coordinator has put it out; and it didn't exit, so it was given up."""
        self.may_have_namesake = False
        """A container that starts again has the same host name, and hands out the same pids."""
        self._formed_at = math.inf
        self._group_ended = self._was_signalled = self._is_closed = False
        lifeline, self._lifeline = os.pipe()
        self._reports, report = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._reports.setblocking(False)
        report.setblocking(False)
        self._console = console
        stdout, stderr, prompts = console.attach(process)
        self.pumps = stdout, stderr
        console.note(
            process,
            f"process {process} starts on {socket.gethostname()}: attempt"
            f" {place.env['WEFT_RUN_ATTEMPT']}, replacement {replacement}",
        )
        own = lifeline, report.detach(), prompts.inlet
        inherited = [*own, *console.stdin_fds]
        shim = [_SHIM, *map(str, inherited), ",".join(map(str, place.cores))]
        env = place.env | {"WEFT_RUN_REPLACEMENT": str(replacement)}
        self.record = None
        if job.log_dir:
            self.record = flight.FlightRecord(job.log_dir, process, console.say)
            inherited.append(self.record.descriptor)
            env[flight.VARIABLE] = str(self.record.descriptor)
        try:
            # In a session of its own, so that a terminal's Ctrl-C arrives once, through us.
            self._process = subprocess.Popen(
                [sys.executable, *shim, *job.program],
                env=env,
                stdin=None if process == 0 else subprocess.DEVNULL,
                stdout=stdout.inlet,
                stderr=stderr.inlet,
                pass_fds=inherited,
                start_new_session=True,
            )
        except OSError:
            self._reports.close()
            os.close(self._lifeline)
            if self.record:
                self.record.close("")
            raise
        finally:
            for fd in (*own, stdout.inlet, stderr.inlet):
                os.close(fd)
        self.pid = self._process.pid
        if self.record:
            self.record.start(self.pid)
        asyncio.get_running_loop().add_reader(self._reports, on_report)
        self.started_at = time.monotonic()

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    @property
    def dying(self) -> bool:
        """Whether the kernel is tearing it down: its sockets close before it can be reaped."""
        return self.running and bool(self._stat()[1] & _PF_EXITING)

    @property
    def stopped(self) -> bool:
        return self._stat()[0] in (b"T", b"t")

    def is_named(self, pid: int, host: str) -> bool:
        """Whether a report of a lost process means this one, and not one that went before it."""
        settled = time.monotonic() > self._formed_at + _NAMESAKE_SECONDS
        certain = not self.may_have_namesake or settled or self.stopped
        return (pid, host) == (self.pid, socket.gethostname()) and certain

    def poll(self) -> list[Message]:
        """Updates `running` and `outcome`, and returns its new reports about the job."""
        was_running = self.running
        status = self._process.poll()
        reports = self._read_reports()
        if status is not None and not self.outcome:
            self.outcome = (
                Outcome.of_exit(self.name, status, reported=False) if status else Outcome()
            )
        if was_running and not self.running:
            asyncio.get_running_loop().call_later(1, self._end_group)
            if self.record:
                self.record.note_exit(self._process.returncode, self._was_signalled)
        return reports

    def give_up(self) -> None:
        if not self.outcome:
            self.is_out = True
            self.outcome = Outcome(1, f"{self.name} is frozen or cut off from the job")

    def release(self) -> None:
        """Lets the process go on exiting after it reports a failure, now or later."""
        with suppress(OSError):
            self._reports.shutdown(socket.SHUT_WR)

    def note_signal(self, number: int) -> None:
        """It has had this one, so it may not end of its own accord."""
        self._was_signalled |= number in _ENDINGS

    def send_signal(self, number: int) -> None:
        """Signals the process and, as a terminal would, the helpers that it started."""
        self.note_signal(number)
        if number in _REQUESTS:
            if self.running:
                os.kill(self.pid, number)
        elif not self._group_ended:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def close(self, cause: Outcome | None) -> None:
        """`cause` is what ended the attempt, if anything has. Only the first call counts: the
        job may end, and close every process, while the first caller waits for the record."""
        if self._is_closed:
            return
        self._is_closed = True
        if self.record:
            self.record.close(cause.reason if cause and cause.code else "")
        self._end_group()
        asyncio.get_running_loop().remove_reader(self._reports)
        self._reports.close()
        os.close(self._lifeline)
        for pump in self.pumps:
            pump.finish()
        if self.outcome:
            self._console.note(self.process, self.outcome.reason or f"{self.name} succeeded")

    def reveal(self) -> None:
        """For after its failure: shows its last words if they were hidden."""
        self._console.reveal(self.process, self.pumps[1])

    def _stat(self) -> tuple[bytes, int]:
        """The kernel's state letter and flags."""
        try:
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            return fields[0], int(fields[6])
        except (OSError, IndexError):
            return b"", 0

    def _read_reports(self) -> list[Message]:
        reports: list[Message] = []
        with suppress(OSError):
            while packet := self._reports.recv(_MAX_REPORT):
                with suppress(ValueError):
                    reports += self._take(json.loads(packet))
            asyncio.get_running_loop().remove_reader(self._reports)
        return reports

    def _take(self, report: object) -> list[Message]:
        """Notes what concerns only this process, and returns the rest if it is well formed."""
        match report:
            case {"kind": "failing", "status": int(status)} if not self.outcome:
                self.outcome = Outcome.of_exit(self.name, status, reported=True)
            case {"kind": "final"}:
                self.is_final = True
            case {"kind": "formed"}:
                self._formed_at = min(self._formed_at, time.monotonic())
                return [{"kind": "formed"}]
            case {"kind": "joining", "recoverable": recoverable}:
                return [
                    {"kind": "joining", "process": self.process, "recoverable": bool(recoverable)}
                ]
            case {"kind": "lost", "index": int(index), "pid": int(pid), "host": str(host)}:
                return [{"kind": "lost", "index": index, "pid": pid, "host": host}]
            case {"kind": "outlived", "processes": list(ids)}:
                return [{"kind": "outlived", "processes": [i for i in ids if isinstance(i, int)]}]
        return []

    def _end_group(self) -> None:
        """Ends what the process left behind. After this its id may belong to someone else."""
        self.send_signal(signal.SIGKILL)
        self._group_ended = True
