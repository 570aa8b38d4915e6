"""`live_devices` blocks. Each ends at a fence, which all its processes pass the same way.

A call to the coordinator takes over a millisecond, so while all is well they vote twice over their
own links instead. The first vote tells a process that all have come with no failure and no news: it
is then *prepared*. The second tells it that all are prepared, and it commits.

Anything else sends a process to the coordinator, saying whether it is prepared, and it votes no
more. If one survivor isn't, nobody can have committed, so the block may fail. If all are, it
commits. So not even a process that commits and dies at once can differ from the survivors.
"""

import contextlib
import hashlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax_plugins.weft import _native
from jax_plugins.weft.compat import blocks, distributed
from jax_plugins.weft.errors import WeftError, log
from jax_plugins.weft.recovery.epochs import Epochs, describe
from weft_coordinator import CoordinatorError
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.session import Session

_MOST_CAUSE = 1500
_COMMITTED = pb.Decision()


def _text(words: str) -> str:
    return words[:_MOST_CAUSE].encode(errors="replace").decode()


class Blocks:
    """`timeout` is how long a fence waits for a process that is alive, and `starting` how long one
    does that begins a block without ending one."""

    _round: int
    _vote: _native.Vote | None

    def __init__(
        self, session: Session, epochs: Epochs, first: pb.Decision, timeout: float, starting: float
    ) -> None:
        self._session, self._epochs = session, epochs
        self._timeout, self._starting = timeout, starting
        self._lock = threading.Lock()
        self._thread: int | None = None  # The one that is in a block.
        self._earlier_threads: list[threading.Thread] = []
        self._has_met = False
        self._owes_fence = False  # It left a block, or a fence, by an interruption.
        self._committed: pb.View | None = None
        self._take(first)

    @property
    def outlived(self) -> list[int]:
        """The processes that the last committed block went without."""
        view = self._committed or pb.View()
        return [index for index in view.scope if index not in view.members]

    def is_inside(self) -> bool:
        return self._thread == threading.get_ident()

    def view_of_offshoot(self) -> pb.View | None:
        """The members, to a thread that started after the first block. Its work, such as a save,
        came of a block, and no replacement will take up a lost process's part in that."""
        earlier = self._earlier_threads
        return None if not earlier or threading.current_thread() in earlier else self._view

    def meet(self, processes: Iterable[int]) -> dict[int, int]:
        """A fence with no block. Returns the live processes' incarnations."""
        with self._alone():
            self._begin(self._scope(processes), ends_block=True)
            return dict(self._view.members)

    @contextlib.contextmanager
    def run(self, devices: Sequence[Any]) -> Iterator[list[Any]]:
        scope = self._scope(device.process_index for device in devices)
        if self.is_inside():  # It is part of the block around it.
            yield self._live(devices)
            return
        with self._alone():
            if not self._has_met or self._owes_fence or self._view.scope != scope:
                self._begin(scope, ends_block=False)
            view, live, error = self._view, self._live(devices), None
            self._epochs.node.take_failed_launch()
            self._owes_fence = True
            try:
                yield list(live)
            except Exception as raised:
                error = raised
            decision = self._end(scope, error)
        if not (decision.lost or decision.failure or error):
            self._committed = view
            return
        distributed.forget_pending_effects()
        try:
            if decision.lost:
                losses = (self._epochs.loss_of(index, 0) for index in decision.lost)
                cause = " ".join(describe(loss) for loss in losses if loss)
                failed = {device for device in live if device.process_index in decision.lost}
                raise blocks.loss_error(failed, cause) from error
            raise error or WeftError(f"this live_devices block has failed: {decision.failure}")
        finally:
            del error  # Its traceback has this frame, and all of the block's arrays.

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise WeftError(
                "a process can be in one live_devices block at a time, and this one is."
            )
        self._thread = threading.get_ident()
        self._earlier_threads = self._earlier_threads or threading.enumerate()
        try:
            yield
        finally:
            self._thread = None
            self._lock.release()

    def _scope(self, processes: Iterable[int]) -> list[int]:
        scope = sorted(set(processes))
        if self._epochs.index not in scope:
            raise ValueError("live_devices needs at least one of this process's own devices.")
        return scope

    def _live(self, devices: Sequence[Any]) -> list[Any]:
        members = self._view.members
        return sorted(
            {each for each in devices if each.process_index in members}, key=lambda d: d.id
        )

    def _begin(self, scope: list[int], ends_block: bool) -> None:
        request = pb.FenceRequest(
            scope=scope, ends_block=ends_block, timeout_seconds=self._starting
        )
        if self._owes_fence and self._view.id:
            request.failure = "was interrupted in the block."
        self._fence(request)

    def _end(self, scope: list[int], error: Exception | None) -> pb.Decision:
        request = pb.FenceRequest(scope=scope, ends_block=True, timeout_seconds=self._timeout)
        if error is None:
            self._epochs.settle()
        launch = self._epochs.node.take_failed_launch()
        if error is not None:
            request.failure = _text(f"raised {type(error).__name__}: {error}")
        elif launch is not None:
            request.failure = _text(f"had a launch fail: {launch.removeprefix('weft: ')}")
        if launch is not None:
            request.unreachable.extend(self._epochs.unreachable())
        return self._fence(request)

    def _fence(self, request: pb.FenceRequest) -> pb.Decision:
        request.view, request.round = self._view.id, self._round
        self._owes_fence = True
        if not request.failure and self._view.scope == request.scope and self._agree(request):
            self._round += 1
            self._has_met, self._owes_fence = True, False
            return _COMMITTED
        try:
            decision = self._session.fence(request)
        except CoordinatorError as error:
            raise WeftError(error) from None
        if decision.view.id == self._view.id:
            self._round = decision.round
        else:
            self._epochs.follow(decision)
            self._take(decision)
            log.info("the next block has processes %s", sorted(decision.view.members))
        if decision.warning:
            log.warning("%s", decision.warning)
        self._has_met, self._owes_fence = True, False
        return decision

    def _agree(self, request: pb.FenceRequest) -> bool:
        """Whether the block has committed. If not, `request` says how far it got."""
        # The coordinator must see a process's first block, to know that it has the job's state.
        objects = self._epochs.has_news or not self._session.is_in_touch or not self._committed
        if self._vote is None:
            return not objects
        if (any_objects := self._vote.any(objects)) is False:
            request.prepared = True
            if self._vote.any(False) is not None:
                # It may have been frozen since it voted, and be out by now.
                self._session.wait_until_in_touch()
                return True
        if not any_objects:
            request.needs_new_links = True
            request.unreachable.extend(self._epochs.unreachable())
        return False

    def _take(self, decision: pb.Decision) -> None:
        self._view, self._round = decision.view, decision.round
        members = sorted(decision.view.members)
        self._vote = None
        if len(members) > 1:
            counts = (len(each.devices) for each in self._epochs.topology.processes)
            firsts = list(itertools.accumulate(counts, initial=0))
            name = hashlib.blake2b(b"view %d" % decision.view.id, digest_size=8).digest()
            devices, own = [firsts[index] for index in members], firsts[self._epochs.index]
            self._vote = _native.Vote(self._epochs.node, devices, int.from_bytes(name), own)
