"""JAX's own `cpu` backend: what the program asked of it, and how it opens beside weft."""

import contextlib
import os
import re
from typing import Any

from jax._src import config, distributed, xla_bridge
from jax._src.lib import _jax, xla_client

from jax_plugins.weft.compat import pools
from jax_plugins.weft.errors import WeftError, log
from jax_plugins.weft.settings import Settings

_COLLECTIVES = "jax_cpu_collectives_implementation"

# The address that weft listens on, in a job of several processes.
_address: str | None = None


def listen_on(address: str) -> None:
    """Has Gloo use this address rather than that of the host's name."""
    global _address
    _address = address


def address() -> str | None:
    return _address


def requested_devices() -> int | None:
    if xla_bridge.num_cpu_devices.value > 0:
        return xla_bridge.num_cpu_devices.value
    flags = os.environ.get("XLA_FLAGS", "")
    counts = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    return int(counts[-1]) if counts else None


def local_device_ids(platform: str = "") -> list[int] | None:
    """The `local_device_ids` of jax.distributed.initialize, which JAX keeps in a CUDA flag. A flag
    of the platform's own comes first."""
    for flag in (f"jax_{platform}_visible_devices", "jax_cuda_visible_devices"):
        if (visible := config.config.values.get(flag, "all")) != "all":
            try:
                return [int(each) for each in visible.split(",")]
            except ValueError:
                raise WeftError(f"{flag} is {visible!r}. It must be 'all', or as '0,1'.") from None
    return None


def device_count(settings: Settings) -> int:
    """How many devices the built-in driver has in this process."""
    return settings.local_devices or requested_devices() or len(local_device_ids() or [0])


def has_peers() -> bool:
    state = distributed.global_state
    return state.client is not None and state.num_processes > 1


def _gloo() -> Any:
    """None on a network that Gloo can't use, which must not stop a weft job."""
    try:
        return _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=_address)
    except Exception as error:
        log.info("JAX's cpu backend will have no collectives: %s", error)
        return None


def _threads(is_spare: bool) -> contextlib.AbstractContextManager[None]:
    """XLA starts up to three threads a core for each CPU client, so a spare one gets fewer."""
    usual = pools.usual_size()
    return pools.size(max(usual // 3, min(usual, 4))) if is_spare else contextlib.nullcontext()


def open_client(*, is_spare: bool = False, with_gloo: bool = True) -> Any:
    """One process alone needs no Gloo, which fails where the host's name doesn't resolve."""
    with _threads(is_spare):
        if config.cpu_collectives_implementation.value != "gloo":
            return xla_bridge.make_cpu_client()
        if with_gloo and has_peers() and (gloo := _gloo()):
            return xla_bridge.make_cpu_client(gloo)
        config.update(_COLLECTIVES, None)
        try:
            return xla_bridge.make_cpu_client()
        finally:
            config.update(_COLLECTIVES, "gloo")


def open_with_gloo(address: str) -> Any:
    """Unlike `open_client`, it fails if Gloo can't use the address."""
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
    return xla_bridge.make_cpu_client(gloo)


def open_for_callbacks(*, is_spare: bool) -> Any:
    """JAX puts the arguments of host callbacks on a `cpu` device, even if it was to have none."""
    with _threads(is_spare):
        return xla_client.make_cpu_client()
