"""Stands between `jax.distributed.initialize` and jaxlib, which it asks for a service and a client.

JAX still detects the cluster and checks the arguments.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax._src import config, distributed

from jax_plugins.weft.compat import patches

DEFAULT_HEARTBEAT_SECONDS = 100
_DEFAULT_INITIALIZATION_SECONDS = 300


@dataclasses.dataclass(frozen=True)
class Call:
    """What the program gave `initialize`, or JAX found out."""

    address: str
    index: int
    count: int
    is_recoverable: bool
    heartbeat_seconds: float = DEFAULT_HEARTBEAT_SECONDS
    initialization_seconds: float = _DEFAULT_INITIALIZATION_SECONDS
    wants_tls: bool = False


def is_recoverable() -> bool:
    return bool(config.config.values.get("jax_enable_recoverability"))


def was_set_too_late() -> bool:
    """Only a process that was prepared for `initialize` can tell."""
    return getattr(distributed._jax, "was_recoverable", None) is False


def _describe(count: int, options: dict[str, Any]) -> Call:
    state = distributed.global_state
    return Call(
        state.coordinator_address or "",
        state.process_id,
        count,
        is_recoverable(),
        options.get("heartbeat_timeout") or DEFAULT_HEARTBEAT_SECONDS,
        options.get("init_timeout") or _DEFAULT_INITIALIZATION_SECONDS,
        bool(options.get("mtls_cert_file") or options.get("verify_secure_credentials")),
    )


def earlier_call() -> Call:
    """As much of it as JAX has kept."""
    return _describe(distributed.global_state.num_processes, {})


@dataclasses.dataclass
class _Jaxlib:
    _real: Any
    _takes_over: Callable[[Call], bool]
    _make_client: Callable[[Call], Any]
    heartbeat_for: Callable[[Call], float] = lambda call: call.heartbeat_seconds
    was_recoverable: bool | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def get_distributed_runtime_service(self, address: str, count: int, **options: Any) -> Any:
        if self._takes_over(call := _describe(count, options)):
            return None
        options["heartbeat_timeout"] = int(self.heartbeat_for(call))
        return self._real.get_distributed_runtime_service(address, count, **options)

    def get_distributed_runtime_client(self, address: str, index: int, **options: Any) -> Any:
        self.was_recoverable = is_recoverable()
        if self._takes_over(call := _describe(distributed.global_state.num_processes, options)):
            return self._make_client(call)
        options["heartbeat_timeout"] = int(self.heartbeat_for(call))
        return self._real.get_distributed_runtime_client(address, index, **options)

    def create_preemption_sync_manager(self) -> Any:
        own = getattr(distributed.global_state.client, "preemption", None)
        return own or self._real.create_preemption_sync_manager()


def intercept(takes_over: Callable[[Call], bool], make_client: Callable[[Call], Any]) -> None:
    """If `takes_over`, there is no service, and `make_client` stands in for jaxlib's client. Its
    `preemption` stands in for the preemption manager."""
    patches.wrap("jax._src.distributed._jax", lambda real: _Jaxlib(real, takes_over, make_client))


def choose_heartbeat(heartbeat_for: Callable[[Call], float]) -> None:
    """For JAX's own service. Call it after `intercept`."""
    patches.find("jax._src.distributed._jax").heartbeat_for = heartbeat_for
