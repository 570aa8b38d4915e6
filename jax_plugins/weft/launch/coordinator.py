"""weft's coordinator, which host 0's launcher runs for a recoverable job that names no other."""

import socket
from typing import TYPE_CHECKING

from jax_plugins.weft import settings
from jax_plugins.weft.launch.job import LaunchError
from weft_coordinator.address import HostPort

if TYPE_CHECKING:
    from weft_coordinator import Server


def is_external() -> bool:
    return settings.is_set("WEFT_COORDINATOR")


class HostedCoordinator:
    def __init__(self, token: str, tls: bool) -> None:
        self._token, self._tls = token, tls
        self._server: Server | None = None

    @property
    def running(self) -> bool:
        return self._server is not None

    def start(self, address: HostPort) -> None:
        """Serves the job whose processes were given `address`, unless something already does."""
        if self._server or is_external():
            return
        # Here, so that other jobs don't wait for gRPC to load.
        from weft_coordinator import CoordinatorError, Server

        host = address.host if address.host == "127.0.0.1" else "::"
        try:
            self._server = Server(
                str(HostPort(host, address.port)), token=self._token or None, tls=self._tls
            )
        except CoordinatorError:
            raise LaunchError(
                f"the job's coordinator cannot listen on port {address.port} of host 0"
                f" ({socket.gethostname()}). Set JAX_COORDINATOR_PORT there to a free port, or"
                " unset it, and check that every process sets jax_enable_recoverability."
            ) from None

    def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            server.stop()
