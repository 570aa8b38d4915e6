"""Joining a job of several processes, by way of JAX's own service."""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence

from jax_plugins.weft import _native
from jax_plugins.weft.compat import distributed, stock_cpu
from jax_plugins.weft.drivers.driver import Driver
from jax_plugins.weft.errors import WeftError, log
from jax_plugins.weft.job import discovery, flight, lifecycle, network, transports
from jax_plugins.weft.job.applicant import Applicant
from jax_plugins.weft.job.bootstrap import BootstrapInfo, BootstrapStore, StartupFailure
from jax_plugins.weft.settings import Settings
from weft_coordinator import Client, CoordinatorError, Server, tls
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.address import HostPort, parse
from weft_coordinator.secret import peer_keys

# Starting up takes seconds on a busy host, however short the collectives' timeout is.
_SHORTEST_WAIT = 10.0
_REPORT_WAIT = 2.0
_CONNECT_WAIT = 20.0
# Longer than process 0 takes to name a process that doesn't connect to it.
_FORMING_WAIT = 45.0
_POLL = 0.25


class Joiner:
    """One process's way into a job. Call `join`, and `report` if this process can't start."""

    def __init__(self, store: _native.Store, applicant: Applicant, count: int) -> None:
        self._applicant, self._self, self._count = applicant, applicant.process, count
        self._bootstrap = BootstrapStore(store, self._self.index)
        self._info: BootstrapInfo | None = None
        self._server: Server | None = None
        self._note: int | None = None

    def join(
        self, settings: Settings, driver: Driver, chips: Sequence[str]
    ) -> tuple[_native.Node, pb.Topology]:
        wait = max(settings.timeout, _SHORTEST_WAIT)
        endpoint, info, token = self.find_coordinator(settings)
        request = self._applicant.request(settings, driver, chips)
        with self._relaying_failures(token):
            topology = self._call(token, wait, request)
        transports.check(topology, settings.transport, self._self.index)
        keys = peer_keys(token, info.job)
        processes, forced = (
            transports.native_processes(topology, self._self.index),
            transports.forced(settings.transport),
        )
        node = _native.Node(processes, self._self.index, endpoint, keys, forced, settings.timeout)
        self._wait_until_formed(node, wait)
        stock_cpu.listen_on(self._self.address)
        job = discovery.JobInfo(info.coordinator, topology, keys)
        self._note = discovery.announce(job)
        flight.follow(node, job)
        lifecycle.watch(node)
        return node, topology

    def attach(self, client: _native.Client) -> None:
        """Only a recoverable job needs to know it."""

    def find_coordinator(self, settings: Settings) -> tuple[_native.Endpoint, BootstrapInfo, str]:
        """Process 0 starts it if need be. This process is then listening, and has the secret."""
        wait, listen = max(settings.timeout, _SHORTEST_WAIT), self._applicant.listen
        address = settings.interface and network.address_of_interface(settings.interface)
        if self._self.index == 0:
            address = address or network.address_of_process_zero(distributed.coordinator_address())
            endpoint = listen(settings, address)
            info = self._publish(settings, address)
        else:
            info = self._info = self._bootstrap.wait_for_info(wait)
            if info.tls != settings.tls:
                theirs, own = ("on", "off") if info.tls else ("off", "on")
                raise WeftError(
                    f"process 0 has WEFT_TLS={theirs}, and process {self._self.index} has "
                    f"WEFT_TLS={own}. {tls.SAME_EVERYWHERE}"
                )
            endpoint = listen(settings, address or network.address_towards(info.host))
            if info.embedded:
                _check_reachable(info.coordinator, min(wait / 2, _CONNECT_WAIT))
        return endpoint, info, self._token(settings.token)

    def report(self, error: BaseException) -> None:
        """Tells the others that this process can't start, so that they don't wait for it."""
        failure = str(error).removeprefix("weft: ") or type(error).__name__
        try:
            if self._self.index != 0:
                own = StartupFailure(self._self.index, self._self.host, failure)
                self._bootstrap.put_failure(own)
            elif self._info is None:
                self._bootstrap.put_info(BootstrapInfo(failure=f"({self._self.host}) {failure}"))
        except RuntimeError as reply:
            log.debug("reported a failure to start: %s", reply)

    def close(self) -> None:
        if self._server is not None:
            self._server.stop()
        if self._note is not None:
            os.close(self._note)
        self._server = self._note = None

    @contextlib.contextmanager
    def _relaying_failures(self, token: str) -> Iterator[None]:
        """Process 0 speaks to the coordinator for one that can't, having no route or no secret."""
        done = threading.Event()

        def relay() -> None:
            while not done.wait(_POLL):
                if failed := self._bootstrap.first_failure():
                    process = pb.Process(index=failed.index, host=failed.host)
                    request = pb.JoinRequest(process=process, failure=failed.reason)
                    with contextlib.suppress(WeftError):
                        self._call(token, _REPORT_WAIT, request)
                    return

        thread = threading.Thread(target=relay, name="weft-bootstrap", daemon=True)
        if self._self.index == 0:
            thread.start()
        try:
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()

    def _wait_until_formed(self, node: _native.Node, wait: float) -> None:
        """JAX opens `cpu` next, which would wait minutes for a process that fails at this step."""
        deadline = time.monotonic() + max(wait, _FORMING_WAIT)
        while not _is_formed(node):
            if self._self.index == 0 and (failed := self._bootstrap.first_failure()):
                node.fail(failed.index, f"could not start: {failed.reason}")
            if time.monotonic() > deadline:
                raise WeftError("process 0 stopped responding while the job was forming.")

    def _publish(self, settings: Settings, address: str) -> BootstrapInfo:
        token = settings.token or secrets.token_hex(32)
        info = BootstrapInfo(secrets.token_hex(16), address, token="" if settings.token else token)
        info.tls = settings.tls
        if settings.coordinator:
            info.coordinator = settings.coordinator
        else:
            # The native listener finds a free port quietly, where gRPC logs each one it tries.
            try:
                own = [_native.Interface(address, "")]
                port = settings.ports[0] and _native.Endpoint().listen(own, *settings.ports, "")
                listen = str(HostPort(address, port))
                self._server = Server(listen, token=token, job=info.job, tls=settings.tls)
            except RuntimeError as error:
                raise WeftError(error) from None
            info.coordinator, info.embedded = self._server.address, True
        self._bootstrap.put_info(info)
        self._info = info
        return info

    def _token(self, own: str | None) -> str:
        assert self._info is not None
        if token := own or self._info.token:
            return token
        raise WeftError("process 0 has WEFT_TOKEN set and this one doesn't. Set it on every host.")

    def _call(self, token: str, wait: float, request: pb.JoinRequest) -> pb.Topology:
        assert self._info is not None
        request.job, request.num_processes = self._info.job, self._count
        request.timeout_seconds = wait
        try:
            with Client(self._info.coordinator, token, tls=self._info.tls) as client:
                return client.join(request, log.warning)
        except CoordinatorError as error:
            index = self._self.index
            whom = " process 0" if index and self._info.embedded else ""
            raise WeftError(f"process {index} could not join{whom}: {error}") from None


def _check_reachable(coordinator: str, wait: float) -> None:
    """Finds a blocked port before process 0 gives up on this one, and with the system's reason."""
    try:
        socket.create_connection(parse(coordinator), wait).close()
    except OSError as error:
        raise WeftError(
            f"cannot reach the coordinator of process 0 at {coordinator} ({error}). If a firewall "
            "is in the way, open a range of ports and give it as WEFT_PORTS; if that is the wrong "
            "network, put the right one first in WEFT_INTERFACE."
        ) from None


def _is_formed(node: _native.Node) -> bool:
    try:
        return node.wait_until_formed(_POLL)
    except RuntimeError as error:
        raise WeftError(error) from None
