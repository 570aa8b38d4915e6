"""Calls to a coordinator."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import grpc

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator import coordinator_pb2_grpc as rpc
from weft_coordinator import tls as certificates
from weft_coordinator.job import MAX_TOPOLOGY_BYTES, REJOIN_SECONDS
from weft_coordinator.secret import credential

DEFAULT_PORT = 7171
# How long a coordinator may take to come up, or a firewall may stay silent.
CONNECT_SECONDS = 30.0
_REPORT_SECONDS = 30.0
_PAUSE_SECONDS = 0.05
SUSPICIOUS_SECONDS = 1.0
"""After this long with no answer, and each time it has doubled, a client calls `check_match`."""
_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_TOPOLOGY_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_channelz", 0),
    # Room for the whole reply, with no round trips to widen the window.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MAX_TOPOLOGY_BYTES),
    ("grpc.http2.max_frame_size", 1 << 20),
]


class CoordinatorError(RuntimeError):
    """The coordinator could not be reached or started, or it refused."""


@contextlib.contextmanager
def without_fork_handlers() -> Iterator[None]:
    """While a call is open, gRPC's handlers log at each fork, and may abort the child. It reads
    this once, at its first use."""
    is_users = _FORK_SUPPORT in os.environ
    os.environ.setdefault(_FORK_SUPPORT, "0")
    try:
        yield
    finally:
        if not is_users:
            os.environ.pop(_FORK_SUPPORT, None)


def open_channel(
    address: str, token: str, tls: bool, options: Sequence[tuple[str, Any]]
) -> grpc.Channel:
    with without_fork_handlers():
        if not tls:
            return grpc.insecure_channel(address, options=options)
        if not token:
            raise CoordinatorError(certificates.NEEDS_TOKEN)
        own = certificates.identity(token)
        credentials = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
        named = [*options, ("grpc.ssl_target_name_override", certificates.NAME)]
        return grpc.secure_channel(address, credentials, options=named)


def check_match(address: str, token: str, tls: bool) -> None:
    """To gRPC, a coordinator with another WEFT_TLS or another key is one that doesn't answer."""
    if mismatch := certificates.find_mismatch(address, token, tls):
        raise CoordinatorError(f"the coordinator at {address} {mismatch}")


class Client:
    """A connection to the coordinator at `address`. Use it as a context manager.

    With `tls` it is encrypted, and only a coordinator that has the same `token` is believed.
    """

    def __init__(self, address: str, token: str, *, tls: bool = False) -> None:
        self._address = address
        self._check_match = functools.partial(check_match, address, token, tls)
        self._metadata = (("authorization", credential(token)),)
        self._channel = open_channel(address, token, tls, CHANNEL_OPTIONS)
        self._stub = rpc.CoordinatorStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def join(
        self, request: pb.JoinRequest, report: Callable[[str], None] | None = None
    ) -> pb.Topology:
        """Waits for the other processes. `report` hears every 30 s who is still missing."""
        self._connect(request.job, min(request.timeout_seconds, CONNECT_SECONDS))
        # The coordinator keeps the time, since it knows who is missing.
        deadline = request.timeout_seconds + 5
        call = self._stub.Join.future(request, timeout=deadline, metadata=self._metadata)
        start = time.monotonic()
        while True:
            try:
                return call.result(timeout=_REPORT_SECONDS)
            except grpc.RpcError as error:
                left = start + deadline - time.monotonic()
                if error.code() != grpc.StatusCode.UNAVAILABLE or left <= 0:
                    raise explain(self._address, error) from None
                time.sleep(_PAUSE_SECONDS)
                self._connect(request.job, REJOIN_SECONDS)
                repeat = pb.JoinRequest(is_repeat=True)
                repeat.MergeFrom(request)
                call = self._stub.Join.future(repeat, timeout=left, metadata=self._metadata)
            except grpc.FutureTimeoutError:
                try:
                    self.describe(request.job)
                except CoordinatorError as progress:
                    if report is not None:
                        report(f"after {time.monotonic() - start:.0f} s, {progress}")

    def describe(self, job: str = "", timeout: float = 5.0) -> pb.Topology:
        """The topology of `job`, or of the latest one with this secret."""
        try:
            request = pb.DescribeRequest(job=job)
            return self._stub.Describe(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                self._check_match()
            raise explain(self._address, error) from None

    def _connect(self, job: str, timeout: float) -> None:
        """Waits until the coordinator answers, whatever it says."""
        # No job has this name, so the reply is short.
        request = pb.DescribeRequest(job=f"not {job}")
        call = self._stub.Describe.future(
            request, timeout=timeout, metadata=self._metadata, wait_for_ready=True
        )
        wait = SUSPICIOUS_SECONDS
        while True:
            try:
                call.result(timeout=wait)
            except grpc.FutureTimeoutError:
                self._check_match()
                wait *= 2
                continue
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise explain(self._address, error) from None
            return


def explain(address: str, error: grpc.RpcError) -> CoordinatorError:
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return CoordinatorError(
            f"the coordinator at {address} does not answer. Check that it is running "
            "and that no firewall blocks its port (WEFT_PORTS chooses the ports)."
        )
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return CoordinatorError(
            f"{address} is not a weft coordinator. It may be JAX's, which is another "
            "service on another port."
        )
    return CoordinatorError(f"the coordinator at {address} says: {error.details()}")
