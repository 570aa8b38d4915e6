"""One host's launcher: joins the job, passes signals on, and leaves when it ends."""

import asyncio
import contextlib
import os
import signal

from jax_plugins.weft.launch import coordinator, joining
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.follower import Follower
from jax_plugins.weft.launch.job import JobSpec, LaunchError, Outcome, signal_name
from jax_plugins.weft.launch.leader import Leader
from jax_plugins.weft.launch.link import Link
from jax_plugins.weft.launch.relay import ENDING_SIGNALS, PASSING_SIGNALS
from jax_plugins.weft.launch.rendezvous import Rendezvous


async def run(job: JobSpec, rendezvous: Rendezvous | None, console: Console) -> Outcome:
    with contextlib.ExitStack() as cleanup:
        return await _Host(job, rendezvous, console, cleanup).run()


class _Host:
    def __init__(
        self,
        job: JobSpec,
        rendezvous: Rendezvous | None,
        console: Console,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._job = job
        self._rendezvous = rendezvous
        self._console = console
        self._cleanup = cleanup
        self._follower = Follower(job, rendezvous, console)
        self._workers = self._follower.workers
        cleanup.callback(self._workers.relay.close)
        self._leading: asyncio.Task[None] | None = None
        self._interrupted: asyncio.Future[Outcome] = asyncio.Future()
        self._impatient: asyncio.Future[None] = asyncio.Future()
        self._leaves_alone = False
        """Whether the job goes on after this host."""

    async def run(self) -> Outcome:
        self._handle_signals()
        work = asyncio.create_task(self._take_part())
        await asyncio.wait([work, self._interrupted], return_when=asyncio.FIRST_COMPLETED)
        outcome = work.result() if work.done() else self._interrupted.result()
        self._follower.is_ending = True
        work.cancel()
        await asyncio.wait([work])
        await self._leave(outcome)
        return outcome

    async def _take_part(self) -> Outcome:
        try:
            return await self._follower.follow(await self._join())
        except LaunchError as error:
            self._leaves_alone = self._is_dispensable()
            return Outcome(1, str(error))

    async def _join(self) -> Link:
        if self._rendezvous and self._job.host_index:
            return await joining.join(self._job, self._rendezvous)
        ours, theirs = await Link.pair()
        self._cleanup.callback(ours.close)
        leader = Leader(self._job, self._rendezvous, self._console, theirs)
        self._cleanup.callback(leader.close)
        await leader.gather()
        self._leading = asyncio.create_task(leader.lead())
        return ours

    async def _leave(self, outcome: Outcome) -> None:
        link, alone = self._follower.link, self._leaves_alone
        if link:
            self._cleanup.callback(link.close)
        if link and not alone:
            link.send("end", outcome=outcome.encode())
        if outcome.signal:
            self._workers.send_signal_once(outcome.signal)
        await self._workers.stop(outcome)
        if link and alone:
            # Only now, so that a process that finishes in its grace counts as a success.
            link.send("gone", outcome=Outcome(outcome.code, outcome.reason).encode())
        if self._leading:
            first = asyncio.FIRST_COMPLETED
            await asyncio.wait([self._leading, self._impatient], return_when=first)
            if self._leading.done():
                self._leading.result()

    def _is_dispensable(self) -> bool:
        hosts_coordinator = self._job.host_index == 0 and not coordinator.is_external()
        return self._job.hosts > 1 and not hosts_coordinator and self._follower.carries_on

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in ENDING_SIGNALS:
            # `nohup` ignores SIGHUP, and the processes inherit that.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self._interrupt, number)
        for number in PASSING_SIGNALS:
            loop.add_signal_handler(number, self._workers.pass_on, number)
        loop.add_signal_handler(signal.SIGTSTP, self._suspend)

    def _interrupt(self, number: int) -> None:
        if not self._follower.is_ending:
            self._leaves_alone = number == signal.SIGTERM and self._is_dispensable()
            self._follower.is_ending = True
        self._workers.send_signal_once(number)
        if not self._interrupted.done():
            where = f" on host {self._job.host_index}" if self._job.hosts > 1 else ""
            reason = f"ended by {signal_name(number)}{where}"
            self._interrupted.set_result(Outcome(128 + number, reason, signal=number))
        elif number == signal.SIGINT:
            self._workers.send_signal(signal.SIGKILL)
            if not self._impatient.done():
                self._impatient.set_result(None)

    def _suspend(self) -> None:
        """Ctrl-Z. The processes are in sessions of their own, where SIGTSTP has no effect."""
        self._workers.send_signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._workers.send_signal(signal.SIGCONT)
