"""This host's processes: starting them, noticing how they end, replacing them, and ending them."""

import asyncio
import math
import os
import shlex
import signal
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

from jax_plugins.weft import memfd, settings
from jax_plugins.weft.launch import flight, placement
from jax_plugins.weft.launch.attempt import Attempt
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.job import JobSpec, LaunchError, Outcome, signal_name
from jax_plugins.weft.launch.link import Message
from jax_plugins.weft.launch.network import describe
from jax_plugins.weft.launch.relay import Relay
from jax_plugins.weft.launch.worker import Worker
from weft_coordinator.address import HostPort

TERM_SECONDS = 2
KILL_SECONDS = 10
_STATUS_SECONDS = 1
"""How long a process that was put out of the job gets to show that it was exiting anyway."""
_WAKE_SECONDS = 60
"""How long one that was not gets to wake, learn that it is out, and exit."""


class Workers:
    """`on_report` gets the processes' reports, and one `ended` or `failed` for each process."""

    def __init__(
        self, job: JobSpec, console: Console, on_report: Callable[[Message], None]
    ) -> None:
        self._job = job
        self._console = console
        self._on_report = on_report
        self._places: dict[int, placement.Place] = {}
        self._current: dict[int, Worker] = {}
        self._ended: list[Worker] = []
        """Those of `_current` whose end has been reported, in that order."""
        self._dismissed: list[Worker] = []
        self._records: dict[int, flight.FlightRecord] = {}
        """Each process's latest, in this attempt."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._signalled: set[int] = set()
        self._sigterm_at = math.inf
        """When a launcher's SIGTERM was passed on."""
        self._changed = asyncio.Event()
        self.relay = Relay(job, self._changed.set)
        # Where one process tells the others how many chips the host has. See drivers/census.py.
        self._census = memfd.create("weft-census")
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.poll)

    def start(self, attempt: Attempt, coordinator: HostPort, *, late: bool) -> None:
        """Starts every process: as replacements, if this host comes `late` to the attempt."""
        job = self._job
        self._signalled = set()
        self.relay.watch()
        os.ftruncate(self._census, 0)
        self._places = placement.places(job, attempt, coordinator, self._census)
        try:
            for process in self._places:
                self._start(process, int(late)).may_have_namesake = late
        except OSError as error:
            raise LaunchError(
                f"cannot start {job.local_count} processes on {socket.gethostname()}:"
                f" {describe(error)}. Lower -n, or raise the limits that `ulimit -a` shows."
            ) from None

    def poll(self) -> None:
        """Passes on what has happened, with all reports ahead of any exit that they explain."""
        for report in [report for worker in self._all() for report in worker.poll()]:
            self._on_report(report)
        for worker in list(self._current.values()):
            if worker.outcome and worker not in self._ended:
                self._ended.append(worker)
                self._report_end(worker, worker.outcome)
        self._changed.set()

    async def first_failure(self) -> Outcome:
        """The likeliest cause among the failures so far, or success if there are none."""
        await self._until(lambda: not any(worker.dying for worker in self._current.values()), 1)
        failures = (w.outcome for w in self._ended if w.outcome and w.outcome.code)
        return min(failures, key=lambda failure: failure.rank, default=Outcome())

    def put_out(self, process: int, pid: int, host: str) -> None:
        """The coordinator has put this process out. If it is ours and runs on, it has failed."""
        worker = self._current.get(process)
        if worker and not worker.outcome and not worker.is_suspect and worker.is_named(pid, host):
            worker.is_suspect = True
            self._spawn(self._fail_unless_exiting(worker))

    def dismiss(self, process: int, *, replace: bool) -> None:
        """Sees a failed process off, and starts another with its id if asked to."""
        worker = self._current.pop(process, None)
        if worker is None:
            if replace:
                self._spawn(self._replace(process, 1))
            return
        self._ended.remove(worker)
        self._dismissed.append(worker)
        worker.release()
        self._spawn(self._see_off(worker, replace))

    def send_signal(self, number: int) -> None:
        self._signalled.add(number)
        for worker in self._all():
            worker.send_signal(number)

    def pass_on(self, number: int) -> None:
        """For a signal that a launcher got, which the processes may have got as well."""
        self._signalled.add(number)
        self.relay.pass_on(number, self._all())

    def send_signal_once(self, number: int) -> None:
        """For a signal that can come twice: from a scheduler, and by way of another host."""
        if number == signal.SIGTERM:
            self._sigterm_at = min(self._sigterm_at, time.monotonic())
        if number not in self._signalled:
            self.pass_on(number)

    async def stop(self, cause: Outcome | None) -> None:
        """Gives the processes time to exit with their own messages, then insists."""
        for task in self._tasks:
            task.cancel()
        for worker in self._all():
            worker.release()
            if worker.is_out:
                worker.send_signal(signal.SIGKILL)
        await self._until(lambda: not (self.relay.is_holding and self._running()), KILL_SECONDS)
        await self._until(lambda: not self._running(), self._job.grace)
        for number, seconds in (signal.SIGTERM, TERM_SECONDS), (signal.SIGKILL, KILL_SECONDS):
            await self._await_checkpoints()
            if (names := self._lingering()) and number not in self._signalled:
                self._console.say(f"sending {signal_name(number)} to {names}: {self._overdue()}")
                self.send_signal(number)
            await self._until(lambda: not self._running(), seconds)
        await self._close(self._all(), cause)
        for worker in [*self._dismissed, *self._culprits(cause)]:
            worker.reveal()
        if cause and cause.code:
            await self._point_to_records(cause)
        self._records = {}
        self._current, self._ended, self._dismissed = {}, [], []

    async def _await_checkpoints(self) -> None:
        """Waits out the longer grace of a SIGTERM, also one that came after a failure."""
        job = self._job
        seconds = self._sigterm_at + job.sigterm_grace - time.monotonic()
        if job.has_default_grace and 0 < seconds < math.inf and (names := self._lingering()):
            self._console.say(
                f"giving {names} until {job.sigterm_grace:g} s after SIGTERM to exit; --grace sets"
                " that time"
            )
            await self._until(lambda: not self._running(), seconds)

    async def _point_to_records(self, cause: Outcome) -> None:
        closed = [
            record for process, record in self._records.items() if process not in self._current
        ]
        for record in closed:
            record.amend(cause.reason)
        await flight.written(closed)
        if any(record.is_saved for record in self._records.values()):
            folder = shlex.quote(str(self._job.log_dir))
            self._console.say(f"to see what each process was doing: pjrt_inspect cluster {folder}")

    def _lingering(self) -> str:
        return ", ".join(worker.name for worker in self._running() if not worker.is_out)

    def _overdue(self) -> str:
        if self._sigterm_at == math.inf:
            return f"the {self._job.grace:g} s of --grace are over"
        return (
            f"the {self._job.sigterm_grace:g} s of --grace are over. Raise it if a checkpoint"
            " takes longer."
        )

    def _culprits(self, cause: Outcome | None) -> list[Worker]:
        """The process that ended the attempt or, after a signal, the first that failed to save."""
        if cause and cause.signal:
            expected = {0, *(128 + number for number in self._signalled)}
            return [w for w in self._ended if w.outcome and w.outcome.code not in expected][:1]
        return [w for w in self._ended if cause and cause.code and w.outcome == cause]

    def _start(self, process: int, replacement: int) -> Worker:
        place = self._places[process]
        worker = Worker(self._job, process, place, replacement, self._console, self.poll)
        self._current[process] = worker
        if worker.record:
            self._records[process] = worker.record
        return worker

    def _report_end(self, worker: Worker, outcome: Outcome) -> None:
        report: Message = {"kind": "ended", "process": worker.process, "final": worker.is_final}
        if worker.is_final:
            worker.release()
            outcome = Outcome(1, f"{worker.name} found that the job was already over", rank=4)
        elif outcome.code:
            report["kind"] = "failed"
        self._on_report(report | {"outcome": outcome.encode()})

    async def _fail_unless_exiting(self, worker: Worker) -> None:
        if not worker.stopped:
            await self._until(lambda: worker.outcome is not None, _STATUS_SECONDS)
        await self._until(lambda: not worker.dying, KILL_SECONDS)
        worker.give_up()
        self.poll()

    async def _see_off(self, worker: Worker, replace: bool) -> None:
        seconds = self._job.grace
        if worker.is_out and settings.is_set("WEFT_DRIVER"):
            seconds = 0  # It holds the chips that its replacement needs.
        elif worker.is_out:
            seconds = _WAKE_SECONDS
            if replace:
                self._spawn(self._replace(worker.process, worker.replacement + 1))
                replace = False
        await self._until(lambda: not worker.running, seconds)
        if worker.running:
            self._console.say(f"sending SIGKILL to the failed {worker.name}, pid {worker.pid}")
            worker.send_signal(signal.SIGKILL)
            await self._until(lambda: not worker.running, KILL_SECONDS)
        await self._close([worker])
        worker.reveal()
        self._dismissed.remove(worker)
        if replace:
            await self._replace(worker.process, worker.replacement + 1)

    async def _replace(self, process: int, replacement: int) -> None:
        try:
            self._start(process, replacement)
        except OSError as error:
            failure = Outcome(
                1,
                f"cannot start process {process} again on {socket.gethostname()}:"
                f" {describe(error)}. Raise the limits that `ulimit -a` shows.",
            )
            await asyncio.sleep(1)  # Or a brief shortage would use up every replacement.
            self._on_report({"kind": "failed", "process": process, "outcome": failure.encode()})

    async def _close(self, workers: list[Worker], cause: Outcome | None = None) -> None:
        if names := ", ".join(worker.name for worker in workers if worker.running):
            self._console.say(
                f"{names} outlived SIGKILL, probably stuck in a device driver or a"
                " network file system. See the kernel log."
            )
        # The pipes close when helpers such as multiprocessing's resource tracker have tidied up.
        for _ in range(100):
            if any(pump.is_alive() for worker in workers for pump in worker.pumps):
                await asyncio.sleep(0.01)
        for worker in workers:
            worker.close(cause)
        await flight.written([worker.record for worker in workers if worker.record])

    def _all(self) -> list[Worker]:
        return [*self._current.values(), *self._dismissed]

    def _running(self) -> list[Worker]:
        return [worker for worker in self._all() if worker.running]

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        self.poll()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
