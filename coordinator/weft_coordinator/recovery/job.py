"""The calls of one job that outlives its processes."""

import contextlib
import time
from collections.abc import Callable, Iterator

import grpc

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import Refusal, check_limits, find_excess, find_misfit, name_process
from weft_coordinator.recovery.blocks import Blocks
from weft_coordinator.recovery.ledger import Ledger
from weft_coordinator.recovery.liveness import Liveness
from weft_coordinator.recovery.roster import Roster
from weft_coordinator.recovery.store import Store

# Takes what to call when the stream ends. Returns False if it already has.
OnEnd = Callable[[Callable[[], None]], object]

_POLL = 0.1
_MOST_CAUSE = 1500


class RecoverableJob:
    """Thread-safe."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.record = ledger, ledger.record
        self._roster = Roster(ledger)
        self._liveness = Liveness(ledger, self._roster)
        self._blocks = Blocks(ledger, self._roster)
        self._store = Store(ledger, self._roster, self._blocks)
        # For the latest notice of preemption: the step at which each process has stopped.
        self._steps: dict[int, int] = {}

    @property
    def started(self) -> float:
        return self.record.started

    def accept(self, application: pb.Application) -> pb.Caller | None:
        """None if the job is over, and this process may begin another."""
        with self.ledger.held():
            member = self._find_place(application)
            if member is not None:
                own = member.process
                return pb.Caller(job=self.ledger.job, index=own.index, incarnation=own.incarnation)
            if application.replacement and self.record.formed:
                raise self._roster.ending()
            return None

    def _find_place(self, application: pb.Application) -> pb.MemberRecord | None:
        """Waits to see whether those in its way are alive. They may be of a job that has gone."""
        index, came, liveness = application.process.index, time.monotonic(), self._liveness
        fits = application.num_processes == self.record.num_processes
        while not self.record.ending:
            holder, live = self._roster.members.get(index), self._roster.live()
            if holder is not None and holder.nonce == application.nonce:
                return holder
            rivals = [each for own, each in live.items() if own == index or not fits]
            if fits and not rivals and (not live or liveness.is_in_touch()):
                return self._roster.add(application)
            for rival in (each for each in rivals if liveness.heard(each) > came):
                raise self._conflict(application, rival)
            has_waited = time.monotonic() - came > 6 * liveness.interval
            if liveness.is_deserted():
                self._roster.end("Every process of the job fell silent, and another has begun.")
            elif fits and rivals and has_waited and liveness.is_in_touch():
                self._roster.lose(index, "fell silent, and another process came in its place.")
            else:
                self.ledger.wait(lambda: self.record.ending, _POLL)
        return None

    def _conflict(self, application: pb.Application, rival: pb.MemberRecord) -> Refusal:
        own, other = application.process, rival.process
        if application.num_processes != self.record.num_processes:
            return Refusal(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"{name_process(own)} expects {application.num_processes} processes, but "
                f"{name_process(other)} expects {self.record.num_processes}. Give every process "
                "the same num_processes, and each job its own coordinator_address.",
            )
        return Refusal(
            grpc.StatusCode.ALREADY_EXISTS,
            f"process id {own.index} is taken by pid {other.pid} on {other.host[:100]}, which is "
            "still running. Give every process its own process_id, and each job its own "
            "coordinator_address.",
        )

    def attend(
        self, caller: pb.Caller, beats: Iterator[pb.Beat], on_end: OnEnd
    ) -> Iterator[pb.News]:
        with self.ledger.held():
            member = self._roster.find(caller)
            self._liveness.connect(member)

        def disconnect() -> None:
            with contextlib.suppress(Refusal), self.ledger.held():
                self._liveness.disconnect(member)

        if not on_end(disconnect):
            disconnect()
        for beat in beats:
            with self.ledger.held():
                news = self._answer(caller, beat)
            yield news

    def _answer(self, caller: pb.Caller, beat: pb.Beat) -> pb.News:
        member, ledger = self._roster.find(caller), self.ledger
        self._liveness.hear(member)
        self._note_preemption(member, beat)
        ledger.wait(lambda: ledger.news_number != beat.news_seen, self._liveness.interval, True)
        self._roster.find(caller)
        failure = self._blocks.failures.get(member.view, "")
        return pb.News(
            caller=caller,
            number=ledger.news_number,
            missing="" if self.record.gathered else self._roster.lacking(self._roster.live()),
            losses=self._roster.losses_after(beat.losses_seen),
            failed_view=member.view if failure else 0,
            failure=failure,
            is_awaited=self._blocks.is_awaited(member),
            preemption=self.record.preemption,
            some_address=self.record.some_address,
            interval_seconds=self._liveness.interval,
        )

    def _note_preemption(self, member: pb.MemberRecord, beat: pb.Beat) -> None:
        """All stop where they are, and then go on to the first step that none has reached."""
        preemption, index = self.record.preemption, member.process.index
        is_settled = len(preemption.steps) == preemption.notices
        if beat.preempted and not member.preempted:
            member.preempted = True
            self._roster.members.save(index)
            # A scheduler's signal reaches the processes at different times, and is one notice.
            if is_settled and (not preemption.notices or preemption.epoch != self.record.epochs):
                preemption.notices += 1
                preemption.epoch = self.record.epochs
                self._steps = {}
                self.ledger.save_record()
                self.ledger.announce()
        elif not is_settled and beat.notice == preemption.notices:
            self._steps[index] = beat.step
            if (self._roster.admitted() or self._roster.live()).keys() <= self._steps.keys():
                preemption.steps.append(max(self._steps.values()) + 1)
                self.ledger.save_record()
                self.ledger.announce()

    def enlist(self, request: pb.EnlistRequest) -> pb.Decision:
        join = request.join
        check_limits(join)
        with self.ledger.held():
            member = self._roster.find(request.caller)
            if not member.process.devices:
                self._take_devices(member, join)
            if not self.ledger.wait(
                lambda: self.record.formed or not member.live, join.timeout_seconds
            ):
                raise Refusal(
                    grpc.StatusCode.ABORTED,
                    f"{self._not_enlisted()} never joined in {join.timeout_seconds:g} s. Every "
                    "process must use the weft backend; if they are only slow to start, raise "
                    "WEFT_TIMEOUT.",
                )
            return self._blocks.latest(self._roster.find(request.caller))

    def _enlisted(self) -> dict[int, pb.Process]:
        return {i: each.process for i, each in self._roster.live().items() if each.process.devices}

    def _not_enlisted(self) -> str:
        return self._roster.lacking(self._enlisted())

    def _take_devices(self, member: pb.MemberRecord, join: pb.JoinRequest) -> None:
        process, others = join.process, self._enlisted()
        process.index, process.incarnation = member.process.index, member.process.incarnation
        if not others and not self.record.formed:
            self.record.requirements.clear()
            self.record.requirements.update(join.requirements)
            self.ledger.save_record()
        holder = name_process(others[min(others)]) if others else "the job"
        problem = find_misfit(join, self.record.requirements, holder)
        if self.record.formed and not problem:
            new, old = (
                [device.kind for device in each.devices]
                for each in (process, self._roster.placed[process.index])
            )
            if new != old:
                problem = (
                    f"{name_process(process)} has {len(new)} of {new[0][:100]}, but must have the "
                    f"devices of the process that it replaces: {len(old)} of {old[0][:100]}."
                )
        is_last = not self.record.formed and len(others) + 1 == self.record.num_processes
        if is_last and not problem:
            everyone = [*others.values(), process]
            problem = find_excess(
                sum(len(each.devices) for each in everyone),
                sum(each.ByteSize() for each in everyone),
            )
        if problem:
            if not self.record.formed:
                self._roster.end(f"The job cannot form: {problem}")
            raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, problem)
        member.process.CopyFrom(process)
        self._roster.members.save(process.index)
        self._liveness.knock(member)
        if is_last:
            self.record.formed = True
            self._blocks.form()

    def fence(self, request: pb.FenceRequest) -> pb.Decision:
        request.failure = request.failure[:_MOST_CAUSE]
        with self.ledger.held():
            return self._blocks.fence(request)

    def store(self, request: pb.StoreRequest) -> pb.StoreReply:
        with self.ledger.held():
            return self._store.call(request)

    def leave(self, request: pb.LeaveRequest) -> pb.Empty:
        with self.ledger.held():
            if self._roster.is_live(request.caller.index, request.caller.incarnation):
                cause = request.failure[:_MOST_CAUSE] or "exited."
                self._roster.lose(request.caller.index, cause, finished=not request.failure)
        return pb.Empty()

    def sweep(self) -> None:
        with self.ledger.held():
            self._liveness.let_go()
            if self.record.ending:
                self._store.clear()
            else:
                self._liveness.sweep()

    def is_abandoned(self) -> bool:
        with self.ledger.held():
            return bool(self.record.ending) or self._liveness.is_deserted()

    def topology(self) -> bytes:
        with self.ledger.held():
            if not self.record.formed:
                why = self.record.ending or f"still waiting for {self._not_enlisted()}"
                raise Refusal(grpc.StatusCode.NOT_FOUND, why)
            return self._roster.topology().SerializeToString()
