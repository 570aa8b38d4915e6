"""A running coordinator: the service, with gRPC's standard health check."""

import functools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from weft_coordinator import tls as certificates
from weft_coordinator.address import HostPort, split
from weft_coordinator.client import CoordinatorError, without_fork_handlers
from weft_coordinator.job import MAX_PROCESSES, MAX_REQUEST_BYTES
from weft_coordinator.recovery.jobs import RecoverableJobs
from weft_coordinator.service import SERVICE_NAME, Service

_OPTIONS = [
    # gRPC would otherwise share a port with another coordinator, and split a job between them.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.enable_channelz", 0),
    # Every process may call at the same moment.
    ("grpc.server.max_pending_requests", 2 * MAX_PROCESSES),
    ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_PROCESSES),
    # A process of a recoverable job pings, to find out that its coordinator's host has gone.
    ("grpc.http2.max_ping_strikes", 0),
]
_IDLE_SECONDS = 2.0
_log = logging.getLogger(__name__)


class _DaemonThreads(futures.ThreadPoolExecutor):
    """Every Join waits for the last, and no waiting call may keep the process from exiting. So a
    call that finds no idle thread gets a new one."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = queue.SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]]]()
        self._idle = threading.Semaphore(0)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        future: futures.Future[Any] = futures.Future()
        try:
            if not self._idle.acquire(blocking=False):
                threading.Thread(target=self._serve, name="weft-coordinator", daemon=True).start()
            self._calls.put((future, functools.partial(fn, *args, **kwargs)))
        except RuntimeError as error:
            future.set_exception(error)
        return future

    def _serve(self) -> None:
        while True:
            try:
                future, call = self._calls.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            del future, call
            self._idle.release()


class Server:
    """Serves on `address` ("host:port"; port 0 is any free one) until it is stopped.

    Given a `token`, it serves only callers that hold it; given a `job`, only that job. With
    a `state` file, its recoverable jobs outlive it. `on_error` hears that the file can't be
    written, after which those jobs wait for another coordinator. With `tls`, which needs a `token`,
    every call is encrypted, and one from a stranger doesn't get past its handshake.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        job: str | None = None,
        state: Path | None = None,
        on_error: Callable[[str], None] = _log.error,
        tls: bool = False,
    ) -> None:
        if tls and not token:
            raise CoordinatorError(certificates.NEEDS_TOKEN)
        self._service = Service(token, job, RecoverableJobs(job, state, on_error))
        with without_fork_handlers():
            self._server = grpc.server(
                _DaemonThreads(),
                handlers=[self._service],
                options=_OPTIONS,
                maximum_concurrent_rpcs=4 * MAX_PROCESSES,
            )
        self._health = health.HealthServicer()
        self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        try:
            self.port = self._listen(address, token if tls else None)
        except RuntimeError:
            self._service.close()
            raise CoordinatorError(
                f"the coordinator cannot listen on {address}. "
                "Check that the address is this host's and that the port is free."
            ) from None
        host, _ = split(address)
        self.address = str(HostPort(host, self.port))
        self._server.start()

    def _listen(self, address: str, tls_token: str | None) -> int:
        if tls_token is None:
            return self._server.add_insecure_port(address)
        own = certificates.identity(tls_token)
        credentials = grpc.ssl_server_credentials(
            [(own.key, own.certificate)], own.authority, require_client_auth=True
        )
        return self._server.add_secure_port(address, credentials)

    def stop(self, grace: float = 1.0) -> None:
        """Gives calls in progress `grace` seconds to finish."""
        self._health.enter_graceful_shutdown()
        self._service.close()
        self._server.stop(grace).wait(grace + 1)
