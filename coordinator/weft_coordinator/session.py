"""One process's standing connection to the coordinator, in a job that outlives its processes."""

import contextlib
import functools
import queue
import threading
import time
from typing import Any, NoReturn, Protocol

import grpc

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator import coordinator_pb2_grpc as rpc
from weft_coordinator.client import (
    CHANNEL_OPTIONS,
    SUSPICIOUS_SECONDS,
    CoordinatorError,
    check_match,
    explain,
    open_channel,
)
from weft_coordinator.secret import credential

_OPTIONS = [
    *CHANNEL_OPTIONS,
    # A coordinator that comes back on another host, or after a power cut, closes nothing.
    ("grpc.keepalive_time_ms", 4000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 2000),  # How long an attempt to connect may take.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.enable_retries", 0),
]
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)
_OVER = (grpc.StatusCode.OUT_OF_RANGE, grpc.StatusCode.DATA_LOSS)
_TICK, _STEP = 0.1, 1.0
_WARN_AFTER, _WARN_EVERY = 5.0, 30.0
_LEAVE_SECONDS = 5.0
# Fewer than the coordinator waits before it puts anyone out.
_LEASE_INTERVALS = 3


class Owner(Protocol):
    def hear(self, news: pb.News, reply: pb.Beat) -> None:
        """On the session's thread. It may add to `reply`."""

    def warn(self, text: str) -> None: ...

    def end(self, why: str, is_over: bool, has_finished: bool) -> NoReturn:
        """This process is out of the job, or can't know that it isn't. The rest is of the job."""


class Session:
    """While the coordinator is away, calls wait for it, for `patience` seconds at most."""

    def __init__(
        self, address: str, token: str, patience: float, owner: Owner, *, tls: bool = False
    ) -> None:
        self.address, self.caller = address, pb.Caller()
        self._patience, self._owner = patience, owner
        self._metadata = (("authorization", credential(token)),)
        self._channel = open_channel(address, token, tls, _OPTIONS)
        self._check_match = functools.partial(check_match, address, token, tls)
        self._stub = rpc.CoordinatorStub(self._channel)
        self._beat = pb.Beat()
        self._gathered = threading.Event()
        self._left = threading.Event()
        self._ending = threading.Lock()
        self._missing = ""
        self._in_touch_until = 0.0
        self._refusal: grpc.RpcError | None = None
        self._silent, self._next_warning = 0.0, _WARN_AFTER
        self._thread = threading.Thread(target=self._attend, name="weft-session", daemon=True)

    @property
    def has_left(self) -> bool:
        return self._left.is_set()

    @property
    def is_in_touch(self) -> bool:
        """Whether the coordinator has answered a heartbeat that was sent a moment ago."""
        return time.monotonic() < self._in_touch_until

    def wait_until_in_touch(self) -> None:
        while not self.is_in_touch and not self._left.wait(_TICK / 10):
            pass

    def open(self, application: pb.Application, timeout: float) -> None:
        """Returns once every process of the job has come."""
        self._beat.application.CopyFrom(application)
        self._thread.start()
        start, warnings, next_check = time.monotonic(), 1, SUSPICIOUS_SECONDS
        try:
            while not self._gathered.wait(_TICK):
                waited, missing = time.monotonic() - start, self._missing
                if self._refusal:
                    self._refuse(self._refusal)
                if waited > next_check and not missing:
                    next_check += min(next_check, _WARN_EVERY)
                    self._check_match()
                if waited > timeout:
                    raise CoordinatorError(
                        f"{missing} never called jax.distributed.initialize in {timeout:g} s. Give "
                        "every process the same coordinator_address and WEFT_COORDINATOR; if they "
                        "are only slow to start, raise initialization_timeout."
                        if missing
                        else f"the coordinator at {self.address} did not answer in {timeout:g} s. "
                        "Check that it is running and that no firewall blocks its port."
                    )
                if waited > warnings * _WARN_EVERY:
                    whom = missing or f"the coordinator at {self.address}"
                    self._owner.warn(f"after {waited:.0f} s, still waiting for {whom}")
                    warnings += 1
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._count_silence, name="weft-silence", daemon=True).start()

    def enlist(self, join: pb.JoinRequest) -> pb.Decision:
        done = threading.Event()

        def report() -> None:
            request, start = pb.DescribeRequest(job=self.caller.job), time.monotonic()
            while not done.wait(_WARN_EVERY):
                try:
                    self._stub.Describe(request, metadata=self._metadata, timeout=_WARN_AFTER)
                except grpc.RpcError as progress:
                    if progress.code() == grpc.StatusCode.NOT_FOUND:
                        waited = time.monotonic() - start
                        self._owner.warn(f"after {waited:.0f} s, {progress.details()}")

        threading.Thread(target=report, name="weft-enlist", daemon=True).start()
        try:
            return self._call(self._stub.Enlist, pb.EnlistRequest(join=join))
        finally:
            done.set()

    def fence(self, request: pb.FenceRequest) -> pb.Decision:
        return self._call(self._stub.Fence, request)

    def store(self, request: pb.StoreRequest) -> pb.StoreReply:
        return self._call(self._stub.Store, request)

    def leave(self, failure: str = "") -> None:
        """`failure` completes the sentence "process N ...". Only the first call counts."""
        if self._left.is_set():
            return
        self._left.set()
        request = pb.LeaveRequest(caller=self.caller, failure=failure)
        with contextlib.suppress(grpc.RpcError):
            self._stub.Leave(
                request, metadata=self._metadata, timeout=_LEAVE_SECONDS, wait_for_ready=True
            )
        self.close()

    def close(self) -> None:
        self._left.set()
        self._channel.close()
        self._thread.join(_LEAVE_SECONDS)

    def _call(self, method: Any, request: Any) -> Any:
        request.caller.CopyFrom(self.caller)
        # The coordinator keeps the time of each wait, and `_count_silence` that of the coordinator.
        while not self._left.is_set():
            try:
                return method(request, metadata=self._metadata, wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() not in _BROKEN and not self._left.is_set():
                    self._refuse(error)
            time.sleep(_TICK)
        raise CoordinatorError("this process has left its job")

    def _refuse(self, error: grpc.RpcError) -> NoReturn:
        if error.code() in (*_OVER, grpc.StatusCode.PERMISSION_DENIED):
            self._end(error)
        raise explain(self.address, error) from None

    def _end(self, error: grpc.RpcError) -> NoReturn:
        code = error.code()
        with self._ending:  # Two threads may hear it at once.
            self._owner.end(error.details() or code.name, code in _OVER, code == _OVER[0])

    def _attend(self) -> None:
        while not self._left.is_set():
            beats = queue.SimpleQueue[pb.Beat | None]()
            beats.put(self._beat)
            sent = time.monotonic()
            try:
                stream = self._stub.Attend(
                    iter(beats.get, None), metadata=self._metadata, wait_for_ready=True
                )
                for news in stream:
                    beat = self._hear(news)
                    self._in_touch_until = sent + _LEASE_INTERVALS * news.interval_seconds
                    sent = time.monotonic()
                    beats.put(beat)
            except ValueError:
                if not self._left.is_set():  # Else it is that the channel has been closed.
                    raise
            except grpc.RpcError as error:
                if error.code() not in _BROKEN and not self._left.is_set():
                    if self._gathered.is_set():
                        self._end(error)
                    self._refusal = error
                    return
            finally:
                self._in_touch_until = 0.0
                beats.put(None)
            self._left.wait(_TICK)

    def _hear(self, news: pb.News) -> pb.Beat:
        if self._silent > _WARN_AFTER and self._gathered.is_set():
            self._owner.warn(f"the coordinator at {self.address} is back")
        self._silent, self._next_warning = -news.interval_seconds, _WARN_AFTER
        self.caller, self._missing = news.caller, news.missing
        seen = news.losses[-1].number if news.losses else self._beat.losses_seen
        self._beat = pb.Beat(caller=news.caller, news_seen=news.number, losses_seen=seen)
        self._owner.hear(news, self._beat)
        if not news.missing:
            self._gathered.set()
        return self._beat

    def _count_silence(self) -> None:
        """In steps, so that time for which this process was suspended doesn't count."""
        while not self._left.wait(_STEP):
            self._silent += _STEP
            if self._silent > self._patience:
                self._owner.end(
                    f"the coordinator at {self.address} has not answered for {self._patience:g} s "
                    "(WEFT_TIMEOUT). It is down, or this host is cut off from it.",
                    is_over=False,
                    has_finished=False,
                )
            if self._silent > self._next_warning:
                self._next_warning += _WARN_EVERY
                problem = f"the coordinator at {self.address} does not answer."
                try:
                    self._check_match()
                except CoordinatorError as mismatch:
                    problem = str(mismatch)
                self._owner.warn(
                    f"{problem} No block can end without it, and this process exits after "
                    f"{self._patience:g} s (WEFT_TIMEOUT)."
                )
