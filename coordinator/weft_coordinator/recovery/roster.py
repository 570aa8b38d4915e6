"""Who is in a job, who has been, and the topology that they make."""

import contextlib
import ipaddress
import time
from collections.abc import Iterable

import grpc

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import Refusal, inherit, name_process, name_processes
from weft_coordinator.recovery.ledger import Ledger, Shelf

# And one more for each process, since all may go at once.
_LOSSES_KEPT = 100


class Roster:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._job = ledger, ledger.record
        self.members = Shelf(ledger, "member", int, pb.MemberRecord)
        self.placed = Shelf(ledger, "process", int, pb.Process)
        """The latest incarnation of each index to have been admitted."""
        self.losses = Shelf(ledger, "loss", int, pb.Loss)

    def is_live(self, index: int, incarnation: int) -> bool:
        member = self.members.get(index)
        return member is not None and member.live and member.process.incarnation == incarnation

    def live(self) -> dict[int, pb.MemberRecord]:
        return {index: member for index, member in self.members.items() if member.live}

    def admitted(self) -> dict[int, pb.MemberRecord]:
        return {index: member for index, member in self.live().items() if member.view}

    def lacking(self, present: Iterable[int]) -> str:
        return name_processes(sorted({*range(self._job.num_processes)}.difference(present)))

    def find(self, caller: pb.Caller) -> pb.MemberRecord:
        """Refuses one that is out."""
        if self.is_live(caller.index, caller.incarnation):
            return self.members[caller.index]
        for loss in self.losses.values():
            if (loss.process.index, loss.process.incarnation) == (caller.index, caller.incarnation):
                went_on = self._job.ending or "The others have gone on without it."
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, f"it {loss.cause} {went_on}")
        if self._job.ending:
            raise self.ending()
        raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "the others have gone on without it.")

    def ending(self) -> Refusal:
        codes = grpc.StatusCode
        code = codes.OUT_OF_RANGE if self._job.finished else codes.DATA_LOSS
        return Refusal(code, self._job.ending)

    def add(self, application: pb.Application) -> pb.MemberRecord:
        """The index must be free."""
        given = application.process
        earlier = self.members.get(given.index, pb.MemberRecord()).process.incarnation
        member = pb.MemberRecord(
            process=pb.Process(
                index=given.index, host=given.host[:255], pid=given.pid, incarnation=earlier + 1
            ),
            nonce=application.nonce,
            silence_seconds=application.silence_seconds,
            live=True,
        )
        self.members.put(given.index, member)
        with contextlib.suppress(ValueError):
            if not ipaddress.ip_address(given.address).is_loopback:
                self._job.some_address = given.address
                self._ledger.save_record()
        if not self._job.gathered and len(self.live()) == self._job.num_processes:
            self._job.gathered = True
            self._ledger.save_record()
            self._ledger.announce()
        return member

    def admit(self, index: int, view: int) -> None:
        member = self.members[index]
        if not member.view:
            process = pb.Process()
            process.CopyFrom(member.process)
            process.home = process.machine
            if first := self.placed.get(index):
                inherit(process, first)
            self.placed.put(index, process)
        member.view = view
        self.members.save(index)

    def lose(self, index: int, cause: str, finished: bool = False) -> None:
        member = self.members[index]
        if not member.live:
            return
        member.live = False
        self.members.save(index)
        self._job.losses += 1
        self._job.finished |= finished and member.has_state
        loss = pb.Loss(
            number=self._job.losses,
            process=member.process,
            cause=cause,
            finished=finished,
            time=time.time(),
        )
        loss.process.ClearField("devices")
        self.losses.put(loss.number, loss)
        self.losses.drop(loss.number - _LOSSES_KEPT - self._job.num_processes)
        self._ledger.save_record()
        self._ledger.announce()
        if ending := self._why_over(loss):
            self.end(ending)

    def _why_over(self, last: pb.Loss) -> str:
        if not self._job.formed:
            return "" if self.live() else "Every process went away before the job had formed."
        admitted = self.admitted().values()
        # A newcomer that was left alone would run the whole program again.
        if self._job.finished and not any(member.has_state for member in admitted):
            return "The job has finished."
        if admitted:
            return ""
        return (
            "The job has lost every process that had joined it, so start it again from a "
            f"checkpoint. The last was {name_process(last.process)}, which {last.cause}"
        )

    def end(self, why: str) -> None:
        self._job.ending = why
        self._ledger.save_record()
        for index, member in self.live().items():
            member.live = False
            self.members.save(index)
        self._ledger.announce()

    def losses_after(self, number: int) -> list[pb.Loss]:
        first = max(number, self._job.losses - len(self.losses)) + 1
        return [self.losses[each] for each in range(first, self._job.losses + 1)]

    def topology(self) -> pb.Topology:
        return pb.Topology(
            job=self._ledger.job,
            processes=[self.placed[index] for index in range(self._job.num_processes)],
            requirements=self._job.requirements,
            epoch=self._job.epochs,
            losses=self.losses_after(0),
            joining=[each.process for _, each in sorted(self.live().items()) if not each.view],
            is_over=bool(self._job.ending),
            absent=[i for i, each in self.placed.items() if not self.is_live(i, each.incarnation)],
        )
