"""JAX's table of backends."""

import ctypes
import functools
import os
import re
from typing import Any

from jax._src import config, distributed, xla_bridge
from jax._src.lib import _jax, _profiler, xla_client

from jax_plugins.weft.errors import log

# The address that weft listens on, in a job of several processes.
_address: str | None = None


def open_first(name: str) -> None:
    """Has JAX open this backend before the others.

    So it is weft that names a process that never comes, and a failure to join can't leave `cpu`
    behind as the default for a program that catches the error.
    """
    factories = xla_bridge._backend_factories
    for other in [key for key in factories if key != name]:
        factories[other] = factories.pop(other)


def open_weft(api: Any) -> Any:
    if not xla_client.pjrt_plugin_loaded("weft"):
        xla_client.load_pjrt_plugin_with_c_api("weft", api)
        _profiler.register_plugin_profiler(api)
    client = xla_bridge.make_pjrt_c_api_client("weft")
    platforms = config.jax_platforms.value
    if platforms and "cpu" not in platforms.split(","):
        # JAX puts the arguments of host callbacks on a `cpu` device.
        xla_bridge._backends["cpu"] = xla_client.make_cpu_client()
    elif _address is not None:
        xla_bridge._backend_factories["cpu"].factory = _open_cpu
    return client


def listen_on(address: str) -> None:
    """Has Gloo, in JAX's `cpu` backend, use this address rather than that of the host's name."""
    global _address
    _address = address


def _open_cpu() -> Any:
    """Stock `cpu`, which must not stop a weft job on a network that Gloo can't use."""
    store, collectives = distributed.global_state.client, None
    if store is not None and config.cpu_collectives_implementation.value == "gloo":
        try:
            collectives = _jax.make_gloo_tcp_collectives(store, hostname=_address)
        except Exception as error:
            log.info("JAX's cpu backend will have no collectives: %s", error)
            config.update("jax_cpu_collectives_implementation", None)
    return xla_bridge.make_cpu_client(collectives)


def requested_cpu_devices() -> int | None:
    """How many devices the program asked of JAX's `cpu` backend."""
    if xla_bridge.num_cpu_devices.value > 0:
        return xla_bridge.num_cpu_devices.value
    flags = os.environ.get("XLA_FLAGS", "")
    counts = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    return int(counts[-1]) if counts else None


def local_device_ids() -> list[int] | None:
    """The `local_device_ids` of jax.distributed.initialize, which JAX keeps in a CUDA flag."""
    visible = xla_bridge.CUDA_VISIBLE_DEVICES.value
    return None if visible == "all" else [int(each) for each in visible.split(",")]


def _registered_name(api_address: int) -> str | None:
    """The name under which this plugin's own package registered it with JAX."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    unwrap = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    for name, entry in xla_bridge._backend_factories.items():
        if entry.c_api is not None and unwrap(entry.c_api, b"pjrt_c_api") == api_address:
            return name
    return None


def open_plugin(api: Any, api_address: int, options: dict[str, Any]) -> Any:
    """A client on a vendor's plugin for this process alone. `api` stands in for the plugin's table.

    If the vendor's package registered the plugin too, its options apply, and JAX gets this client
    under that name instead of opening the hardware again.
    """
    name = _registered_name(api_address)
    if name in xla_bridge._backends:
        return xla_bridge._backends[name]
    if name and isinstance(
        factory := xla_bridge._backend_factories[name].factory, functools.partial
    ):
        own = factory.keywords.get("options") or {}
        options = {**(own() if callable(own) else own), **options}
    xla_client.load_pjrt_plugin_with_c_api("weft-driver", api)
    xla_client.initialize_pjrt_plugin("weft-driver")
    client = xla_client.make_c_api_client("weft-driver", options)
    for alias in {name, lowering_platform(client)} - {None, "cpu", "weft"}:
        if entry := xla_bridge._backend_factories.get(str(alias)):
            entry.factory = lambda: client
            entry.experimental = False
    return client


def lowering_platform(client: Any) -> str:
    """The client's name in JAX's lowering tables: "cuda" where `platform` says "gpu"."""
    return getattr(client, "_raw_platform", client.platform)
