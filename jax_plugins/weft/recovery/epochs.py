"""Keeps the native node in step with what the coordinator has decided and heard."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from jax_plugins.weft import _native
from jax_plugins.weft.job import discovery, flight, transports
from jax_plugins.weft.settings import Settings
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import inherit, name_process

_POLL = 0.1
# Launches get this long to end by themselves before their links are taken away.
_TO_END = 0.2
# The coordinator's account of a failure gets this long to come before the network is suspected.
_FOR_NEWS = 0.05
_TO_ANSWER = 2.0
_MOST_AT_ONCE = 64
# What a process has sent last gets this long to arrive, since a container's sockets end with it.
_LINGER = 5.0
_NEWCOMER = (
    "this process replaces a lost one, and can't reach the others until its first live_devices "
    "block. Move this into a block, or do it on jax.local_devices()."
)


def describe(loss: pb.Loss) -> str:
    return f"{name_process(loss.process)} {loss.cause}"


class Epochs:
    client: _native.Client | None = None
    """The one whose launches go to the node."""
    is_awaited = False
    """By a replacement."""

    def __init__(
        self,
        node: _native.Node,
        endpoint: _native.Endpoint,
        keys: bytes,
        own: pb.Process,
        coordinator: str,
        settings: Settings,
        timeout: float,
    ) -> None:
        self.node, self.topology, self.index = node, pb.Topology(), own.index
        self._endpoint, self._keys, self._own = endpoint, keys, own
        self._coordinator, self._transport, self._timeout = coordinator, settings.transport, timeout
        self._lock = threading.Lock()
        self._view: pb.View | None = None
        self._members: Mapping[int, int] = {}  # The node's, with their incarnations.
        self._losses: dict[int, pb.Loss] = {}  # The latest of each index.
        self._failure = 0, ""
        self._has_bad_news = threading.Event()
        self._note: int | None = None
        self._counting_on: Callable[[], contextlib.AbstractContextManager[None]]
        self._counting_on = contextlib.nullcontext
        if settings.metrics:
            from jax_plugins.weft.job import metrics

            self._counting_on = metrics.counting_on

    @property
    def has_news(self) -> bool:
        """Whether the coordinator has something to decide at the next fence."""
        return self.is_awaited or self._has_bad_news.is_set()

    def settle(self) -> None:
        """Waits for this process's launches with collectives, each of which has its deadline."""
        while self.client and not self.client.settle(_POLL):
            pass

    def follow(self, decision: pb.Decision) -> None:
        """Takes up a new view. A replacement has none at first, and so a node to itself."""
        view, topology = decision.view, decision.topology
        is_new = self._view is None or view.epoch != self._view.epoch
        if not view.id:
            inherit(self._own, topology.processes[self.index])
            topology.processes[self.index].CopyFrom(self._own)
        if self._view is None:
            transports.check(topology, self._transport, self.index)
        elif is_new:
            if self.client:
                self.client.settle(_TO_END)
            self.node.end_epoch("a live_devices block failed, or its processes changed, meanwhile.")
            self.settle()
        with self._lock:
            self._view, self.topology = view, topology
            self._has_bad_news.clear()
            self._remember({loss.process.index: loss for loss in topology.losses})
            if is_new:
                self._begin(view)
            self._apply_news()
        if is_new:
            self.node.call_hub()

    def _begin(self, view: pb.View) -> None:
        self._members = dict(view.members) or {self.index: self._own.incarnation}
        processes = transports.native_processes(self.topology, self.index)
        for each, process in zip(self.topology.processes, processes, strict=True):
            if each.index not in self._members:
                process.absence = self._why_absent(each) if view.id else _NEWCOMER
        forced = transports.forced(self._transport)
        with self._counting_on():
            self.node.begin_epoch(
                view.epoch, processes, self.index, self._endpoint, self._keys, forced, self._timeout
            )

    def _why_absent(self, process: pb.Process) -> str:
        if loss := self.loss_of(process.index, process.incarnation):
            return f"{describe(loss)} Use only the devices that live_devices gives."
        return f"{name_process(process)} was not offered to this process's last live_devices block."

    def loss_of(self, index: int, incarnation: int) -> pb.Loss | None:
        loss = self._losses.get(index)
        return loss if loss and loss.process.incarnation >= incarnation else None

    def _remember(self, losses: Mapping[int, pb.Loss]) -> None:
        for index, loss in list(losses.items()):
            if loss.number > self._losses.get(index, pb.Loss()).number:
                self._losses[index] = loss

    def hear(self, losses: Mapping[int, pb.Loss], news: pb.News | None) -> None:
        """Any thread may call it."""
        with self._lock:
            self._remember(losses)
            if news and news.failure:
                self._failure = max(self._failure, (news.failed_view, news.failure))
            if self._view is not None:
                self._apply_news()

    def _apply_news(self) -> None:
        assert self._view is not None
        for index, incarnation in self._members.items():
            if loss := self.loss_of(index, incarnation):
                self._has_bad_news.set()
                if loss.finished:  # What it sent is still to be read.
                    self.node.note_finished(index)
                else:
                    self.node.lose(index, describe(loss))
        if self._failure[0] == self._view.id and self._failure[1]:
            self._has_bad_news.set()
            self.node.end_epoch(f"this live_devices block has failed: {self._failure[1]}")
        known = max((loss.number for loss in self.topology.losses), default=0)
        later = (loss for loss in self._losses.values() if loss.number > known)
        self.topology.losses.extend(sorted(later, key=lambda loss: loss.number))
        self.topology.absent[:] = [
            each.index
            for each in self.topology.processes
            if self.loss_of(each.index, each.incarnation)
        ]
        note = discovery.JobInfo(self._coordinator, self.topology, self._keys)
        earlier, self._note = self._note, discovery.announce(note)
        if earlier is not None:
            os.close(earlier)
        flight.follow(self.node, note)

    def unreachable(self) -> list[int]:
        """After a launch has failed: the members that don't answer, unless the cause is known."""
        if self._has_bad_news.wait(_FOR_NEWS):
            return []

        def answers(index: int) -> bool:
            process = self.topology.processes[index]
            try:
                _native.query_status(
                    process.address, process.port, self._keys, _TO_ANSWER, self._endpoint.tls
                )
            except _native.LinkError:
                return False
            return True

        others = sorted(self._members.keys() - {self.index})
        with ThreadPoolExecutor(_MOST_AT_ONCE, "weft-asking") as pool:
            return [
                index for index, ok in zip(others, pool.map(answers, others), strict=True) if not ok
            ]

    def linger(self) -> None:
        self.node.wait_for_ending(_LINGER)
        with self._lock:
            if self._note is not None:
                os.close(self._note)
            self._note = None
