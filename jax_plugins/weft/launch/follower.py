"""A launcher's side of the job: passes its processes' news to the leader, and does as it says.

`leader` and `monitor` describe the messages. When host 0 is lost and the job can outlive it, this
host judges its own processes by the same rules until there is a leader again.
"""

import asyncio
import dataclasses
from typing import Any

from jax_plugins.weft.launch import coordinator, joining
from jax_plugins.weft.launch.attempt import Attempt, Ledger
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.job import JobSpec, Outcome, lost_host
from jax_plugins.weft.launch.link import Link, Message
from jax_plugins.weft.launch.network import describe
from jax_plugins.weft.launch.rendezvous import Rendezvous
from jax_plugins.weft.launch.workers import Workers
from weft_coordinator.address import HostPort


@dataclasses.dataclass
class _Share:
    """This host's part in an attempt."""

    attempt: Attempt
    ledger: Ledger
    unjudged: dict[int, Outcome] = dataclasses.field(default_factory=dict)
    spent: int = 0
    """Replacements that no leader has counted."""


class Follower:
    def __init__(self, job: JobSpec, rendezvous: Rendezvous | None, console: Console) -> None:
        self.workers = Workers(job, console, self._on_report)
        self.link: Link | None = None
        self.is_ending = False
        """Once set, failures are of the launcher's own making, and call for no verdict."""
        self._job = job
        self._rendezvous = rendezvous
        self._console = console
        self._share: _Share | None = None
        self._next_attempt = 0
        self._own_outcome: asyncio.Future[Outcome] | None = None
        """Only while the processes run with no leader."""

    @property
    def carries_on(self) -> bool:
        """Whether the job could do without this host's processes."""
        self.workers.poll()
        return self._share is not None and self._share.attempt.carries_on

    async def follow(self, link: Link) -> Outcome:
        """Returns how the job ended, under this leader or a later one."""
        while True:
            self.link = link
            try:
                return await self._obey(link)
            except OSError as error:
                loss = lost_host(f"host 0 ({link.peer_address})", describe(error))
            link.close()
            self.link = None
            try:
                found = await self._outlive_leader(loss)
            except joining.NeverCame as error:
                found = Outcome(1, str(error))
            if isinstance(found, Outcome):
                if self._rendezvous:
                    self._rendezvous.withdraw(link.job_id)
                return found
            link = found

    async def _obey(self, link: Link) -> Outcome:
        if share := self._share:
            known, ledger = share.attempt.encode(), share.ledger.encode()
            self._send("resume", attempt=known, spent=share.spent, ledger=ledger)
            share.spent = 0
            for process, failure in share.unjudged.items():
                self._send("failed", process=process, outcome=failure.encode())
        with link.reading_ahead() as receive:
            while (message := await receive())["kind"] != "end":
                await self._handle(link, message)
        return Outcome(**message["outcome"])

    async def _handle(self, link: Link, message: Message) -> None:
        match message:
            case {"kind": "start", "attempt": known, "host": host, "late": late}:
                await self._stop()
                attempt = Attempt(**known)
                self._share = _Share(attempt, Ledger(self._job.processes_of(self._job.host_index)))
                self._next_attempt = attempt.number + 1
                address = HostPort(host or link.peer_address, attempt.port)
                self.workers.start(attempt, address, late=late)
            case {"kind": "update", "attempt": known} if self._share:
                attempt = self._share.attempt
                attempt.learn(known["recoverable"], known["formed"])
                attempt.replacements = max(attempt.replacements, known["replacements"])
            case {"kind": "notice", "text": text}:
                self._console.say(text)
            case {"kind": "lost", "index": process, "pid": pid, "host": host}:
                self.workers.put_out(process, pid, host)
            case {"kind": "verdict", "process": process, "replace": replace} if self._share:
                self._carry_out(self._share, process, replace=replace)
            case {"kind": "poll"}:
                link.send("polled", outcome=(await self.workers.first_failure()).encode())
            case {"kind": "restart", "reason": reason, "cause": cause}:
                await self._stop(Outcome(**cause))
                self._console.say(reason)
                link.send("stopped")

    async def _stop(self, cause: Outcome | None = None) -> None:
        self._share = None
        await self.workers.stop(cause)

    def _carry_out(self, share: _Share, process: int, *, replace: bool) -> None:
        share.ledger.end(process, share.unjudged.pop(process))
        if replace:
            share.ledger.running.add(process)
        self.workers.dismiss(process, replace=replace)

    def _on_report(self, report: Message) -> None:
        if not (share := self._share):
            return
        match report:
            case {"kind": "joining", "recoverable": recoverable}:
                share.attempt.learn(recoverable)
            case {"kind": "formed"}:
                share.attempt.learn(formed=True)
            case {"kind": "lost", "index": process, "pid": pid, "host": host}:
                self.workers.put_out(process, pid, host)
            case {"kind": "outlived", "processes": processes}:
                share.ledger.outlived.update(processes)
            case {"kind": "ended", "process": process, "outcome": outcome, "final": final}:
                share.ledger.end(process, Outcome(**outcome), final=final)
            case {"kind": "failed", "process": process, "outcome": outcome}:
                if self.is_ending:
                    return
                share.unjudged[process] = Outcome(**outcome)
        self._send(**report)
        self._judge_alone(share)

    def _send(self, kind: str, **fields: Any) -> None:
        if self.link and self._share:
            self.link.send(kind, job=self._share.attempt.name, **fields)

    async def _outlive_leader(self, loss: Outcome) -> Link | Outcome:
        """Returns a link to the next leader, or else how the job ends here."""
        job, share = self._job, self._share
        if self._rendezvous is None or job.host_index == 0:
            return loss
        self.workers.poll()
        if share and share.attempt.recoverable and coordinator.is_external():
            heir = "a weft-run with --host-index 0"
            self._console.say(loss.then(f"the job carries on, and {heir} can take its place"))
            return await self._run_alone(share, self._rendezvous)
        if max(self._next_attempt, 1) > job.max_restarts:
            return loss
        job = job.awaiting_lost_host(share.attempt.recoverable if share else None)
        await self._stop()
        self._console.say(loss.then(f"waiting up to {job.timeout:g} s for host 0, to restart"))
        return await joining.join(job, self._rendezvous, self._next_attempt)

    async def _run_alone(self, share: _Share, rendezvous: Rendezvous) -> Link | Outcome:
        outcome = self._own_outcome = asyncio.Future()
        rejoin = asyncio.create_task(
            joining.rejoin(self._job, rendezvous, share.attempt, self._console)
        )
        try:
            self._judge_alone(share)
            either: list[asyncio.Future[Any]] = [rejoin, outcome]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return rejoin.result() if rejoin.done() else outcome.result()
        finally:
            self._own_outcome = None
            rejoin.cancel()

    def _judge_alone(self, share: _Share) -> None:
        if self._own_outcome is None or self._own_outcome.done():
            return
        for process, failure in list(share.unjudged.items()):
            verdict = share.attempt.judge(failure, self._job.max_replacements)
            if verdict is None:
                self._own_outcome.set_result(failure)
                return
            share.spent += verdict.replace
            self._console.say(verdict.notice)
            self._carry_out(share, process, replace=verdict.replace)
        if not share.ledger.running:
            self._own_outcome.set_result(share.ledger.outcome())
