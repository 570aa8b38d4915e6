"""The leader's watch over one attempt: decides what follows from each loss, and when it is over.

    leader:  start {attempt, host, late}
    host:    joining, formed, lost, outlived     its processes' reports: see `reporting`
    leader:  update {attempt}                    to all, when what is known has changed
    leader:  notice {text}                       to all, to print
    leader:  lost {index, pid, host}             to the host that has that process
    host:    ended {process, outcome, final}     for a process that needs no verdict
    host:    failed {process, outcome}
    leader:  verdict {process, replace}          if the attempt goes on; otherwise
    leader:  poll
    hosts:   polled {outcome}                    the host's first failure, if any

A host that kept its processes running with no leader gets no `start`, and sends `resume {attempt,
spent, ledger}`. A host's messages carry the attempt's name as `job`, so stale ones can be dropped.

The poll finds the first failure in cause, with no need for clocks that agree. A process that
raises is held by its shim until the poll is over, so no failure in the poll comes from its exit.
A process that died without warning is in the poll, and outranks those that it made raise.
"""

import asyncio
import contextlib
import time

from jax_plugins.weft.launch.attempt import Attempt, Ledger
from jax_plugins.weft.launch.coordinator import HostedCoordinator
from jax_plugins.weft.launch.job import JobSpec, Outcome, lost_host, not_replaced
from jax_plugins.weft.launch.link import Message
from jax_plugins.weft.launch.members import Members
from weft_coordinator.address import HostPort

_POLL_SECONDS = 3


class Monitor:
    def __init__(
        self, job: JobSpec, attempt: Attempt, members: Members, coordinator: HostedCoordinator
    ) -> None:
        self._job = job
        self._attempt = attempt
        self._members = members
        self._coordinator = coordinator
        self._ledger = Ledger(range(job.hosts * job.local_count))
        self._fatal: dict[int, Outcome] = {}
        """Failures that the attempt can't survive, by process."""
        self._began_recoverable: dict[int, bool] = {}
        """By process, as of its first `initialize`. A program may begin another job later."""
        self._absent: dict[int, tuple[float, Outcome]] = {}
        """For each lost host, the time by which it has to be back, and how it went."""
        self._expected: set[int] = set()
        """After a change of leader, the hosts that may still be running their processes."""
        self._expected_by = time.monotonic() + job.max_silence
        # weft takes its interface from the route to the coordinator, so processes on this
        # machine must use an address that the others reach too, and not loopback.
        remote = [m.link for _, m in sorted(members.present.items()) if not m.link.same_machine]
        self._address = HostPort(remote[0].local_address if remote else "127.0.0.1", attempt.port)

    def start(self) -> None:
        for index in self._members.present:
            self._start_host(index, late=False)

    def adopt(self) -> None:
        """Takes over an attempt that an earlier host 0 started."""
        self._notify("a new host 0 has taken over the running job")
        self._expected = set(range(self._job.hosts))
        for index in range(self._job.hosts):
            self._lose(index, lost_host(f"host {index}", "it dropped out of the running job"))
        for index in self._members.present:
            self._admit(index)

    async def run(self) -> Outcome:
        while (outcome := self._decided()) is None:
            # Mostly with no deadline, as this is the job itself. A silent host breaks its link.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._seconds_to_deadline()):
                    self._handle(*await self._members.receive())
            if self._fatal and (outcome := await self._find_cause()):
                break
        if outcome.code and self._job.max_replacements and self._attempt.recoverable is False:
            self._notify(
                "--max-replacements has no effect: replacements need a program that sets"
                " jax_enable_recoverability"
            )
        return outcome

    def _decided(self) -> Outcome | None:
        now = time.monotonic()
        outcome = None if self._ledger.running else self._ledger.outcome()
        if self._absent and not self._attempt.carries_on:
            index, (deadline, loss) = next(iter(self._absent.items()))
            if not self._awaits_hosts():
                return loss
            if outcome and not outcome.code:
                return outcome
            if now >= deadline:
                raise not_replaced(self._job, [index], loss)
            return None
        if outcome and outcome.code and self._expected and now < self._expected_by:
            return None
        return outcome

    def _awaits_hosts(self) -> bool:
        """Whether a job that has not formed could still do so with a new host."""
        recoverable = self._attempt.recoverable
        return self._job.max_replacements > 0 if recoverable is None else recoverable

    def _seconds_to_deadline(self) -> float | None:
        if self._absent and not self._attempt.carries_on:
            return min(deadline for deadline, _ in self._absent.values()) - time.monotonic()
        if self._expected and not self._ledger.running:
            return self._expected_by - time.monotonic()
        return None

    def _handle(self, index: int, message: Message) -> None:
        before = self._attempt.encode()
        if message["kind"] == "gone":
            self._on_gone(index, Outcome(**message["outcome"]))
        elif message["kind"] == "arrived":
            self._notify(f"{self._members.present[index].name} has joined the running job")
            self._admit(index)
        elif message.get("job") == self._attempt.name:
            self._on_report(message)
        if self._attempt.encode() != before:
            self._members.broadcast("update", attempt=self._attempt.encode())

    def _on_report(self, message: Message) -> None:
        match message:
            case {"kind": "joining", "process": process, "recoverable": recoverable}:
                self._on_joining(process, recoverable)
            case {"kind": "formed"}:
                self._attempt.learn(formed=True)
            case {"kind": "lost", "index": process, "pid": pid, "host": host}:
                owner = process // self._job.local_count
                self._members.send(owner, "lost", index=process, pid=pid, host=host)
            case {"kind": "outlived", "processes": processes}:
                self._ledger.outlived.update(processes)
            case {"kind": "ended", "process": process, "outcome": outcome, "final": final}:
                self._ledger.end(process, Outcome(**outcome), final=final)
            case {"kind": "failed", "process": process, "outcome": outcome}:
                self._judge(process, Outcome(**outcome))
            case {"kind": "resume", "attempt": known, "spent": spent, "ledger": ledger}:
                attempt = self._attempt
                attempt.learn(known["recoverable"], known["formed"])
                attempt.replacements = max(attempt.replacements + spent, known["replacements"])
                self._ledger.merge(ledger)

    def _on_joining(self, process: int, recoverable: bool) -> None:
        self._attempt.learn(recoverable)
        self._began_recoverable.setdefault(process, recoverable)
        if len(by_choice := {each: p for p, each in self._began_recoverable.items()}) > 1:
            # They would wait for each other, at different services.
            self._fatal[process] = Outcome(
                1,
                f"process {by_choice[True]} is recoverable, and process {by_choice[False]} is not."
                " Set jax_enable_recoverability in every process or in none, and give all the same"
                " JAX_PLATFORMS.",
                rank=-1,
            )
        elif recoverable:
            self._coordinator.start(self._address)

    def _judge(self, process: int, failure: Outcome) -> None:
        verdict = self._attempt.judge(failure, self._job.max_replacements)
        if verdict is None:
            self._fatal[process] = failure
            return
        self._ledger.end(process, failure)
        if verdict.replace:
            self._ledger.running.add(process)
        self._notify(verdict.notice)
        owner = process // self._job.local_count
        self._members.send(owner, "verdict", process=process, replace=verdict.replace)

    async def _find_cause(self) -> Outcome | None:
        """The first failure, or None if the poll brings word that the job had just formed."""
        failures = list(self._fatal.values())
        waiting = set(self._members.present)
        self._members.broadcast("poll")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                while waiting:
                    index, message = await self._members.receive()
                    self._handle(index, message)
                    if message["kind"] in ("polled", "gone"):
                        waiting.discard(index)
                        failures.append(Outcome(**message["outcome"]))
        if not self._attempt.carries_on:
            return min((each for each in failures if each.code), key=lambda each: each.rank)
        for process in list(self._fatal):
            self._judge(process, self._fatal.pop(process))
        return None

    def _on_gone(self, index: int, loss: Outcome) -> None:
        self._lose(index, loss)
        heir = f"a weft-run with --host-index {index}"
        if self._attempt.carries_on:
            self._notify(loss.then(f"the job carries on, and {heir} can take its place"))
        elif self._awaits_hosts():
            self._notify(loss.then(f"waiting up to {self._job.timeout:g} s for {heir}"))

    def _lose(self, index: int, loss: Outcome) -> None:
        self._absent[index] = time.monotonic() + self._job.timeout, loss
        for process in self._ledger.running.intersection(self._job.processes_of(index)):
            self._ledger.end(process, loss)

    def _admit(self, index: int) -> None:
        del self._absent[index]
        self._expected.discard(index)
        self._ledger.running.update(self._job.processes_of(index))
        running = self._members.present[index].running
        if running and running.name == self._attempt.name:
            self._members.send(index, "update", attempt=self._attempt.encode())
        else:
            self._start_host(index, late=True)

    def _start_host(self, index: int, *, late: bool) -> None:
        link = self._members.present[index].link
        # With no host given, a member uses the address at which it reached the leader.
        host = self._address.host if link.same_machine else ""
        link.send("start", attempt=self._attempt.encode(), host=host, late=late)

    def _notify(self, text: str) -> None:
        self._members.broadcast("notice", text=text)
