"""This process's place in a recoverable job, from `initialize` until it exits."""

import contextlib
import functools
import ipaddress
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from jax_plugins.weft import _native, settings
from jax_plugins.weft.compat import backends, distributed
from jax_plugins.weft.compat import blocks as jaxs_blocks
from jax_plugins.weft.compat.initializing import Call
from jax_plugins.weft.errors import WeftError, log, set_log_level
from jax_plugins.weft.job import lifecycle, network
from jax_plugins.weft.launch import reporting
from jax_plugins.weft.recovery.blocks import Blocks
from jax_plugins.weft.recovery.epochs import Epochs, describe
from jax_plugins.weft.recovery.preemption import Preemption
from weft_coordinator import CoordinatorError
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.address import split
from weft_coordinator.client import CONNECT_SECONDS
from weft_coordinator.secret import peer_keys
from weft_coordinator.session import Session

# Any sooner, and a busy host would look like a frozen one.
_SHORTEST_SILENCE = 2.0

current: "Attendance | None" = None


def _find_block(devices: Sequence[Any]) -> jaxs_blocks.Block | None:
    if current is None or not len(devices):
        return None
    current.refuse_forked_child()
    if current.blocks is None or not backends.is_weft(devices[0].client):
        raise WeftError("in this job, live_devices takes weft's devices: jax.devices('weft').")
    return current.blocks.run(devices)


@functools.cache
def _install() -> None:
    lifecycle.install()
    lifecycle.on_failure.append(lambda what: current.fail(what) if current else None)
    jaxs_blocks.intercept(_find_block)


class Attendance:
    def __init__(self, coordinator: str, token: str, name: str, call: Call) -> None:
        self.settings = chosen = settings.read()
        set_log_level(chosen.log)
        settings.check_tls(chosen)
        self.call, self._token, self._name, self._pid = call, token, name, os.getpid()
        patience = max(chosen.timeout, CONNECT_SECONDS)
        self.session = Session(coordinator, token, patience, self, tls=chosen.tls)
        self.preemption = Preemption()
        self.epochs: Epochs | None = None
        self.blocks: Blocks | None = None
        self._silence = max(min(call.heartbeat_seconds, chosen.timeout), _SHORTEST_SILENCE)
        self._news: pb.News | None = None
        self._losses: dict[int, pb.Loss] = {}

    def open(self) -> None:
        """Returns once every process has come, or at once to a replacement."""
        global current
        own = pb.Process(index=self.call.index, host=socket.gethostname(), pid=os.getpid())
        with contextlib.suppress(WeftError):  # Its name may not resolve until it has started.
            own.address = self.address()
        application = pb.Application(
            name=self._name,
            num_processes=self.call.count,
            process=own,
            nonce=secrets.token_hex(16),
            silence_seconds=self._silence,
            replacement=os.environ.get("WEFT_RUN_REPLACEMENT", "0") != "0",
        )
        try:
            self.session.open(application, self.call.initialization_seconds)
        except CoordinatorError as error:
            raise WeftError(f"process {own.index} could not join: {error}") from None
        current = self
        distributed.keep_from_other_backends(True)
        _install()

    def address(self) -> str:
        """The one at which the others can reach this process."""
        if self.settings.interface:
            return network.address_of_interface(self.settings.interface)
        address = network.address_towards(split(self.session.address)[0])
        # On the coordinator's own host, its name often leads to loopback.
        if ipaddress.ip_address(address).is_loopback and self._news and self._news.some_address:
            return network.address_towards(self._news.some_address)
        return address

    def enlist(self, endpoint: _native.Endpoint, join: pb.JoinRequest) -> Epochs:
        """Returns once the job has formed."""
        keys = peer_keys(self._token, self.session.caller.job)
        node = _native.Node.answering(endpoint, keys)
        join.num_processes = self.call.count
        join.timeout_seconds = starting = max(
            self.settings.timeout, self.call.initialization_seconds
        )
        try:
            decision = self.session.enlist(join)
        except CoordinatorError as error:
            raise WeftError(f"process {self.call.index} could not join: {error}") from None
        join.process.incarnation = self.session.caller.incarnation
        # A frozen process is put out before any launch gives up on it, so that no other fails.
        timeout = max(self.settings.timeout, self._silence + _SHORTEST_SILENCE)
        epochs = Epochs(
            node, endpoint, keys, join.process, self.session.address, self.settings, timeout
        )
        self.epochs = epochs
        epochs.hear(self._losses, self._news)
        epochs.follow(decision)
        self.blocks = Blocks(
            self.session, epochs, decision, max(timeout, CONNECT_SECONDS), starting
        )
        reporting.tell("formed")
        return epochs

    def refuse_forked_child(self) -> None:
        if os.getpid() != self._pid:
            raise WeftError(f"a forked child has no part in the job. {_native.FORK_ADVICE}")

    def fail(self, what: str) -> None:
        self.session.leave(what)
        if self.epochs:
            self.epochs.node.end_epoch(f"this process {what}")

    def finish(self) -> None:
        """Call it once no launch is left."""
        global current
        if os.getpid() != self._pid or current is not self:
            return
        current = None
        distributed.keep_from_other_backends(False)
        if self.session.has_left:
            return
        if self.blocks:
            reporting.tell("outlived", processes=self.blocks.outlived)
        if self.epochs:
            self.epochs.node.leave(False)
        self.session.leave()
        if self.epochs:
            self.epochs.linger()

    # The session calls these.

    def hear(self, news: pb.News, reply: pb.Beat) -> None:
        self.preemption.hear(news.preemption, reply)
        # The first brings those from before this process came.
        for loss in news.losses if self._news else ():
            if loss.finished:
                log.info("%s", describe(loss))
            else:
                log.warning("%s The job goes on without it.", describe(loss))
                gone = loss.process
                reporting.tell("lost", index=gone.index, pid=gone.pid, host=gone.host)
        self._losses.update({loss.process.index: loss for loss in news.losses})
        self._news = news
        if self.epochs:
            self.epochs.is_awaited = news.is_awaited
            if news.losses or news.failure:
                self.epochs.hear(self._losses, news)

    def warn(self, text: str) -> None:
        log.warning("%s", text)

    def end(self, why: str, is_over: bool, has_finished: bool) -> NoReturn:
        """An exception would be caught by the program's loop, which would go round for ever."""
        if is_over:
            reporting.tell("final")
        tell = log.warning if has_finished else log.error
        tell(
            "process %d is out of the job, and exits: %s", self.call.index, why[0].lower() + why[1:]
        )
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0 if has_finished else 1)
