"""Decides, on host 0, when the job starts, restarts and ends.

`monitor` describes the messages of an attempt. After one that failed, if restarts are left:

    leader:  restart {reason, cause}
    hosts:   stopped

`end {outcome}` ends the job. A host sends it too, when it gets a signal or can't go on. A host
that leaves a job that can carry on without it sends `gone {outcome}` instead.
"""

import asyncio
import contextlib
import dataclasses
import secrets
import socket

from jax_plugins.weft.launch import network
from jax_plugins.weft.launch.attempt import Attempt
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.coordinator import HostedCoordinator
from jax_plugins.weft.launch.job import JobSpec, LaunchError, Outcome, name_hosts, not_replaced
from jax_plugins.weft.launch.link import Link
from jax_plugins.weft.launch.members import Ended, Member, Members
from jax_plugins.weft.launch.monitor import Monitor
from jax_plugins.weft.launch.rendezvous import Rendezvous
from jax_plugins.weft.launch.server import RendezvousServer
from jax_plugins.weft.launch.workers import KILL_SECONDS, TERM_SECONDS

_FAREWELL_SECONDS = 1


class Leader:
    def __init__(
        self, job: JobSpec, rendezvous: Rendezvous | None, console: Console, own_link: Link
    ) -> None:
        self._job = job
        self._members = Members()
        own = Member(f"host 0 ({socket.gethostname()})", own_link)
        self._server = RendezvousServer(job, rendezvous, console, own, self._members)
        self._coordinator = HostedCoordinator(job.token, job.tls)
        self._reserved_ports = contextlib.ExitStack()
        self._stop_seconds = job.sigterm_grace + TERM_SECONDS + KILL_SECONDS

    async def gather(self) -> None:
        await self._server.gather()

    async def lead(self) -> None:
        outcome: Outcome | None
        try:
            outcome = await self._run_attempts()
        except Ended as ended:
            outcome = ended.outcome
        except LaunchError as error:
            outcome = Outcome(1, str(error))
        if outcome:
            await self._end(outcome)

    def close(self) -> None:
        self._server.close()
        self._coordinator.stop()
        self._reserved_ports.close()

    async def _run_attempts(self) -> Outcome:
        present = self._members.present.values()
        adopted = next((member.running for member in present if member.running), None)
        number = adopted.number if adopted else max(member.next_attempt for member in present)
        while True:
            # Each host tells a new leader how many replacements there have been.
            attempt = dataclasses.replace(adopted, replacements=0) if adopted else self._new(number)
            monitor = Monitor(self._job, attempt, self._members, self._coordinator)
            if adopted:
                monitor.adopt()
            else:
                monitor.start()
            outcome = await monitor.run()
            if not outcome.code or number >= self._job.max_restarts:
                return outcome
            adopted, number = None, number + 1
            reason = outcome.then(f"restart {number} of {self._job.max_restarts}")
            self._members.broadcast("restart", reason=reason, cause=outcome.encode())
            await self._await_stopped()
            self._coordinator.stop()
            await self._await_hosts(self._job.awaiting_lost_host(attempt.recoverable), outcome)

    def _new(self, number: int) -> Attempt:
        name = f"weft-run-{secrets.token_hex(8)}"
        return Attempt(number, name, self._job.jax_port or self._reserve_port())

    def _reserve_port(self) -> int:
        """A port for JAX. Bound but not listening, it is safe from others and free for JAX."""
        try:
            return int(self._reserved_ports.enter_context(network.bind("", 0)).getsockname()[1])
        except OSError as error:
            raise LaunchError(f"host 0 found no port for JAX: {network.describe(error)}.") from None

    async def _await_stopped(self) -> None:
        waiting = dict(self._members.present)
        seconds = self._stop_seconds + self._job.timeout
        try:
            async with asyncio.timeout(seconds):
                while waiting:
                    index, message = await self._members.receive()
                    if message["kind"] in ("stopped", "gone"):
                        waiting.pop(index, None)
        except TimeoutError:
            late = ", ".join(member.name for member in waiting.values())
            raise LaunchError(
                f"cannot restart: {late} did not stop within {seconds:g} s. See the log there."
            ) from None

    async def _await_hosts(self, job: JobSpec, cause: Outcome) -> None:
        def missing() -> list[int]:
            return [i for i in range(job.hosts) if i not in self._members.present]

        if missing():
            text = f"waiting up to {job.timeout:g} s for {name_hosts(missing())}"
            self._members.broadcast("notice", text=text)
        try:
            async with asyncio.timeout(job.timeout):
                while missing():
                    await self._members.receive()
        except TimeoutError:
            raise not_replaced(job, missing(), cause) from None

    async def _end(self, outcome: Outcome) -> None:
        """Tells every host, and keeps the coordinator for as long as their processes may run."""
        self._members.broadcast("end", outcome=outcome.encode())
        seconds = self._stop_seconds if self._coordinator.running else _FAREWELL_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._members.present.keys() - {0} or self._members.has_mail:
                    with contextlib.suppress(Ended):
                        index, message = await self._members.receive()
                        if message["kind"] == "arrived":
                            self._members.send(index, "end", outcome=outcome.encode())
