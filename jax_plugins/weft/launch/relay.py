"""Passes a launcher's signals on, except to processes that have had them already.

SLURM and systemd signal every process of a job, while `kill`, a terminal and Kubernetes signal only
the launcher. To tell which it was, under those two it keeps a *canary*: an idle child, started
like the job's processes, that it never signals. When in doubt, the signal is passed on.
"""

import asyncio
import dataclasses
import math
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jax_plugins.weft.launch import schedulers
from jax_plugins.weft.launch.job import JobSpec
from jax_plugins.weft.launch.worker import Worker

ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
PASSING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2
_CANARY = str(Path(__file__).with_name("canary.py"))
_START_SECONDS = 5
_WAIT_SECONDS = 0.25
_SLURM_WAIT_SECONDS = 2
"""SLURM may reach this node later than another node's launcher does."""
_RECENT_SECONDS = 2
"""A signal that the canary had longer ago than this was a different one."""


@dataclasses.dataclass(eq=False)
class _Held:
    number: int
    workers: list[Worker]
    since: float


class Relay:
    """`on_passed` is called whenever a signal stops being held."""

    def __init__(self, job: JobSpec, on_passed: Callable[[], None]) -> None:
        self._program = job.program
        self._on_passed = on_passed
        # The same for a signal from another host, so that all processes get it together.
        is_slurm = job.hosts > 1 and schedulers.in_slurm()
        self._seconds = _SLURM_WAIT_SECONDS if is_slurm else _WAIT_SECONDS
        self._canary: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._seen: dict[int, float] = {}
        """When the canary last had each signal, until the launcher has it too."""
        self._held: list[_Held] = []

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def watch(self) -> None:
        """Starts the canary, if one is needed. For before the processes start."""
        if self._canary or not schedulers.may_signal_all():
            return
        watched = ",".join(str(int(number)) for number in (*ENDING_SIGNALS, *PASSING_SIGNALS))
        # With the program's name, so that `pkill -f` treats it like the processes.
        command = [sys.executable, "-S", "-P", _CANARY, watched, *self._program]
        try:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                quiet = subprocess.DEVNULL
                process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=quiet,
                    stderr=quiet,
                    start_new_session=True,
                )
            self._canary = process, ours
            ours.settimeout(_START_SECONDS)
            ours.recv(64)
        except OSError:
            self.close()
            return
        ours.setblocking(False)
        asyncio.get_running_loop().add_reader(ours, self._listen)

    def pass_on(self, number: int, workers: list[Worker]) -> None:
        self._held.append(held := _Held(number, workers, time.monotonic()))
        seconds = self._seconds if self._canary else 0
        asyncio.get_running_loop().call_later(seconds, self._expire, held)
        self._listen()

    def close(self) -> None:
        if self._canary:
            (process, channel), self._canary = self._canary, None
            asyncio.get_running_loop().remove_reader(channel)
            channel.close()
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)

    def _listen(self) -> None:
        with suppress(BlockingIOError):
            while self._canary and (packet := self._canary[1].recv(64)):
                number, when = packet.split()
                self._seen[int(number)] = float(when)
                self._match()
            self.close()
        self._match()

    def _match(self) -> None:
        for held in list(self._held):
            if (when := self._seen.pop(held.number, -math.inf)) > held.since - _RECENT_SECONDS:
                self._release(held, started_after=when)

    def _expire(self, held: _Held) -> None:
        self._listen()
        if held in self._held:
            self._release(held, started_after=-math.inf)

    def _release(self, held: _Held, started_after: float) -> None:
        self._held.remove(held)
        for worker in held.workers:
            worker.note_signal(held.number)
            if worker.started_at > started_after:
                worker.send_signal(held.number)
        self._on_passed()
