"""Decides how each `live_devices` block has ended, and who runs the next.

Processes that run blocks together share a view. While all is well they count its rounds among
themselves. Otherwise each comes to a fence here, and when all that are live have, they get one
decision. It either counts one more round, or gives them a new view, and with it a new epoch if
their links can't be trusted. jax_plugins/weft/recovery/blocks.py has their side.
"""

import collections
import time

import grpc

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import Refusal, name_process, name_processes
from weft_coordinator.recovery.ledger import Ledger, Shelf
from weft_coordinator.recovery.roster import Roster

# The others get this long to end a failed block by themselves, which spares their other launches.
_TO_FOLLOW = 0.2
_NO_STATE = (
    "every process that had committed a block is lost. The job goes on with whatever state its "
    "replacements began with."
)


class Blocks:
    """Call it with the ledger held."""

    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self._ledger, self._job, self._roster = ledger, ledger.record, roster
        self._decisions = Shelf(ledger, "view", int, pb.Decision)
        self._arrivals: dict[int, pb.FenceRequest] = {}
        self.failures: dict[int, str] = {}
        """By view: why the block that is running will fail."""

    def form(self) -> None:
        everyone = range(self._job.num_processes)
        self._begin_view(pb.Decision(view=pb.View(scope=everyone)), list(everyone), None)
        for member in self._roster.members.values():
            member.has_state = True

    def latest(self, member: pb.MemberRecord, known_view: int = 0) -> pb.Decision:
        decision = pb.Decision()
        if member.view:
            decision.CopyFrom(self._decisions[member.view])
        if member.view != known_view or not member.view:
            decision.topology.CopyFrom(self._roster.topology())
        return decision

    def why_failing(self, member: pb.MemberRecord) -> str:
        """Why the block that it is in will fail, if that is known."""
        if not member.view:
            return ""
        lost = self._lost(self._decisions[member.view].view)
        return (
            f"{name_processes(lost)} left the job" if lost else self.failures.get(member.view, "")
        )

    def is_awaited(self, member: pb.MemberRecord) -> bool:
        """Whether a replacement is waiting to join its blocks."""
        newcomers = [each for each in self._arrivals.values() if not each.view]
        return bool(member.view) and any(
            each.scope == self._decisions[member.view].view.scope
            and self._roster.is_live(each.caller.index, each.caller.incarnation)
            for each in newcomers
        )

    def has(self, member: pb.MemberRecord, index: int) -> bool:
        """Whether that process is in its view."""
        return bool(member.view) and index in self._decisions[member.view].view.members

    def fence(self, request: pb.FenceRequest) -> pb.Decision:
        member = self._roster.find(request.caller)
        self._check(request, member)

        def is_over() -> bool:
            latest = self._decisions.get(member.view)
            return not member.live or (
                latest is not None and (member.view, latest.round) > (request.view, request.round)
            )

        def wait_for_loss(losses: int, seconds: float) -> None:
            """That wakes all who wait, and the first to run decides for the rest."""
            self._ledger.wait(lambda: is_over() or self._job.losses != losses, seconds)

        def wait(seconds: float) -> bool:
            end = time.monotonic() + seconds
            while not is_over() and (left := end - time.monotonic()) > 0:
                self._decide(list(request.scope))
                wait_for_loss(self._job.losses, left)
            return is_over()

        if not is_over():
            self._arrive(request, member)
        # Others may be waiting for one whose vote has failed, in that vote or in the next block.
        failure = request.failure or request.needs_new_links * "lost touch with the others."
        if failure and not wait(_TO_FOLLOW) and member.view not in self.failures:
            self.failures[member.view] = f"{name_process(member.process)} {failure}"
            self._ledger.announce()
        while not wait(request.timeout_seconds):
            self._give_up(request, member)
        return self.latest(self._roster.find(request.caller), request.view)

    def _check(self, request: pb.FenceRequest, member: pb.MemberRecord) -> None:
        scope = request.scope
        if not (self._job.formed and member.process.devices):
            problem = "a process must enlist before its first block"
        elif request.caller.index not in scope or not request.timeout_seconds > 0:
            problem = "a block needs its caller in its scope, and a positive timeout"
        elif min(scope) < 0 or max(scope) >= self._job.num_processes:
            problem = f"a job of {self._job.num_processes} processes has no such scope"
        elif request.view > member.view:
            raise Refusal(
                grpc.StatusCode.PERMISSION_DENIED,
                "the coordinator's state file is older than the job. Start the job again.",
            )
        else:
            return
        raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, problem)

    def _arrive(self, request: pb.FenceRequest, member: pb.MemberRecord) -> None:
        if not member.view:
            self._ledger.announce()
        elif request.round > (latest := self._decisions[member.view]).round:
            self._commit(latest, request.round)
        self._arrivals.pop(request.caller.index, None)
        self._arrivals[request.caller.index] = request

    def _sides(self, scope: list[int]) -> tuple[list[int], list[int]]:
        """Those of the scope that are at its fence, and the admitted ones that are not."""
        came, awaited = [], []
        for index in scope:
            member, arrival = self._roster.members[index], self._arrivals.get(index)
            if not member.live:
                continue
            if arrival is not None and self._is_own(arrival, member) and arrival.scope == scope:
                came.append(index)
            elif member.view:
                awaited.append(index)
        return came, awaited

    def _is_own(self, arrival: pb.FenceRequest, member: pb.MemberRecord) -> bool:
        """Rather than an earlier incarnation's."""
        if member.view:
            return arrival.view == member.view
        return not arrival.view and arrival.caller.incarnation == member.process.incarnation

    def _give_up(self, request: pb.FenceRequest, member: pb.MemberRecord) -> None:
        came, awaited = self._sides(list(request.scope))
        seconds = f"{request.timeout_seconds:g} s"
        if not member.view:
            self._arrivals.pop(request.caller.index, None)
            raise Refusal(
                grpc.StatusCode.ABORTED,
                f"{name_processes(awaited)} came to no live_devices block in {seconds}, so this "
                "replacement could not join. If blocks are that far apart, raise WEFT_TIMEOUT.",
            )
        came = [index for index in came if self._roster.members[index].view]
        if len(awaited) <= len(came):
            out, cause = awaited, f"kept the others waiting at a live_devices block for {seconds}."
        else:
            out, cause = came, f"waited {seconds} at a live_devices block that most never came to."
        for index in out:
            self._roster.lose(index, f"{cause} If that is expected, raise WEFT_TIMEOUT.")

    def _lost(self, view: pb.View) -> list[int]:
        return sorted(
            i for i, number in view.members.items() if not self._roster.is_live(i, number)
        )

    def _decide(self, scope: list[int]) -> None:
        came, awaited = self._sides(scope)
        if awaited or not came:
            return
        order = sorted(came, key={index: n for n, index in enumerate(self._arrivals)}.__getitem__)
        arrivals = {index: self._arrivals.pop(index) for index in order}
        self._separate(arrivals)
        members = {i: self._roster.members[i] for i in came if self._roster.members[i].live}
        if not members:
            return
        views = {member.view for member in members.values()}
        ended = [self._decisions[view] for view in views if view]
        lost = sorted({index for each in ended for index in self._lost(each.view)})
        failure = next(
            (
                f"{name_process(members[index].process)} {arrival.failure}"
                for index, arrival in arrivals.items()  # The first to come is likeliest the cause.
                if arrival.failure and index in members
            ),
            "",
        )
        failure = next((self.failures[view] for view in views if view in self.failures), failure)
        is_sound = not (lost or failure or any(each.needs_new_links for each in arrivals.values()))
        has_state = any(member.has_state for member in members.values())
        warning = _NO_STATE if lost and not has_state else ""
        if ended and all(arrivals[i].prepared for i, member in members.items() if member.view):
            lost, failure = [], ""  # One that is gone may have committed it.
        if not (lost or failure):
            for index, member in members.items():
                if arrivals[index].ends_block and member.view and not member.has_state:
                    member.has_state = True
                    self._roster.members.save(index)
        epochs = {each.view.epoch for each in ended}
        keeps_links = is_sound and 0 not in views and len(epochs) == 1
        if keeps_links and len(views) == 1 and ended[0].view.scope == scope:
            return self._commit(ended[0], ended[0].round + 1)
        decision = pb.Decision(
            view=pb.View(scope=scope), failure=failure, lost=lost, warning=warning
        )
        self._begin_view(decision, list(members), epochs.pop() if keeps_links else None)

    def _separate(self, arrivals: dict[int, pb.FenceRequest]) -> None:
        """Puts out as few as it takes for the rest to reach each other."""
        members = self._roster.members
        cuts = {
            frozenset((index, other))
            for index, arrival in arrivals.items()
            for other in arrival.unreachable
            if other in arrivals and other != index and members[other].view == members[index].view
        }
        while cuts:
            counts = collections.Counter(index for cut in cuts for index in cut)
            worst = max(counts, key=lambda i: (counts[i], not members[i].has_state, i))
            others = sorted(min(cut - {worst}) for cut in cuts if worst in cut)
            self._roster.lose(worst, f"was cut off from {name_processes(others)}.")
            cuts = {cut for cut in cuts if worst not in cut}

    def _commit(self, decision: pb.Decision, round_: int) -> None:
        decision.round = round_
        decision.failure = decision.warning = ""
        decision.ClearField("lost")
        for index in decision.view.members:
            if index in self._arrivals and self._arrivals[index].view == decision.view.id:
                del self._arrivals[index]
        self._decisions.save(decision.view.id)

    def _begin_view(self, decision: pb.Decision, indices: list[int], epoch: int | None) -> None:
        self._job.views += 1
        self._job.epochs += epoch is None
        decision.view.id, decision.view.epoch = self._job.views, epoch or self._job.epochs
        for index in indices:
            decision.view.members[index] = self._roster.members[index].process.incarnation
            self._roster.admit(index, decision.view.id)
        self._decisions.put(decision.view.id, decision)
        in_use = {member.view for member in self._roster.admitted().values()}
        self._decisions.drop(*(self._decisions.keys() - in_use))
        self.failures = {view: why for view, why in self.failures.items() if view in in_use}
        self._ledger.announce()
        self._ledger.save_record()
