"""Opens PJRT plugins through JAX: weft itself, and a vendor's as its driver."""

import ctypes
import functools
from typing import Any

from jax._src import config, distributed, xla_bridge
from jax._src.lib import _jax, _profiler, xla_client

from jax_plugins.weft import __version__
from jax_plugins.weft.compat import table

# The client option by which weft takes its driver's name.
TAKES_NAME = "takes_drivers_name"
# And the one that says that its job outlives its processes.
RECOVERABLE = "recoverable"
# How the platform version of a client of weft's begins.
VERSION = f"weft {__version__} on "


def open_weft(api: Any, takes_name: bool) -> Any:
    if not xla_client.pjrt_plugin_loaded("weft"):
        xla_client.load_pjrt_plugin_with_c_api("weft", api)
        _profiler.register_plugin_profiler(api)
    state = distributed.global_state
    options: dict[str, Any] = {TAKES_NAME: True} if takes_name else {}
    is_stand_in = state.client and not isinstance(state.client, _jax.DistributedRuntimeClient)
    if is_stand_in or config.config.values.get("jax_enable_recoverability"):
        options[RECOVERABLE] = True
    if not is_stand_in:
        return xla_bridge.make_pjrt_c_api_client("weft", options or None)
    options.update(node_id=state.process_id, num_nodes=state.num_processes)
    if state.partition_index is not None:
        options["partition_index"] = state.partition_index
    if not xla_client.pjrt_plugin_initialized("weft"):
        xla_client.initialize_pjrt_plugin("weft")
    return xla_client.make_c_api_client("weft", options)


def is_weft(client: Any) -> bool:
    """Its name is no guide, since it may have its driver's."""
    return VERSION in getattr(client, "platform_version", "")


def discover_plugins() -> None:
    xla_bridge._discover_and_register_pjrt_plugins()


def registered_name(api_address: int) -> str | None:
    """The name under which this plugin's own package registered it with JAX."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    unwrap = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    for name, entry in table.factories.items():
        if entry.c_api is not None and unwrap(entry.c_api, b"pjrt_c_api") == api_address:
            return name
    return None


def package_options(name: str | None) -> dict[str, Any]:
    """The client options with which a vendor's package registered its plugin."""
    if not (name and isinstance(factory := table.factories[name].factory, functools.partial)):
        return {}
    own = factory.keywords.get("options")
    if factory.func is xla_bridge.make_pjrt_c_api_client and factory.args[1:]:
        own = factory.args[1]
    return dict((own() if callable(own) else own) or {})


def configured_options(name: str) -> dict[str, Any]:
    """The client options that JAX's own settings give a plugin of that name."""
    return xla_bridge._options_from_jax_configs(name)


def open_plugin(api: Any, options: dict[str, Any]) -> Any:
    """A client on a vendor's plugin for this process alone. `api` stands in for its table."""
    if not xla_client.pjrt_plugin_loaded("weft-driver"):
        xla_client.load_pjrt_plugin_with_c_api("weft-driver", api)
    if not xla_client.pjrt_plugin_initialized("weft-driver"):
        xla_client.initialize_pjrt_plugin("weft-driver")
    return xla_client.make_c_api_client("weft-driver", options)


def share_client(client: Any, name: str | None) -> None:
    """If the vendor's package registered the plugin too, JAX gets the driver's client under that
    name instead of opening the hardware again."""
    for alias in {name, table.platform_of(client)} - {None, "cpu", "weft"}:
        if entry := table.factories.get(str(alias)):
            entry.factory = lambda: client
            entry.experimental = False
