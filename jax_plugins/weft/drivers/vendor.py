"""A vendor's single-host PJRT plugin as weft's driver."""

import ctypes
import functools
import importlib.metadata
import os
from pathlib import Path
from typing import Any

import jax
import jaxlib

from jax_plugins.weft import _native
from jax_plugins.weft.compat import backends, clients
from jax_plugins.weft.drivers.driver import Driver
from jax_plugins.weft.errors import WeftError, log
from jax_plugins.weft.settings import Settings, local_place


def _find(name: str) -> tuple[Path, dict[str, Any], Any]:
    """The library, options and communicator that WEFT_DRIVER stands for."""
    entries = {e.name.lower(): e for e in importlib.metadata.entry_points(group="weft.drivers")}
    if name.lower() in entries:
        try:
            package = entries[name.lower()].load()
            options = dict(getattr(package, "options", None) or {})
            return Path(package.library_path), options, getattr(package, "communicator", None)
        except Exception as error:
            raise WeftError(
                f"the weft.drivers entry point {name!r} is broken ({error!r}). "
                "It must load to an object that has `library_path`."
            ) from None
    path = Path(name).expanduser()
    if not path.is_file():
        raise WeftError(
            f"WEFT_DRIVER={name!r} is neither a file nor an installed driver. Give the path of a "
            f"PJRT plugin, or one of: {', '.join(sorted(entries)) or '(none are installed)'}."
        )
    return path, {}, None


@functools.cache
def _load(path: Path) -> tuple[Any, int]:
    """The table to give jaxlib, and the address of the plugin's own."""
    get_api = ctypes.CDLL(os.fspath(path)).GetPjrtApi
    get_api.restype = ctypes.c_void_p
    if not (address := get_api()):
        raise RuntimeError("its GetPjrtApi returned null")
    return _native.watch_plugin(address), address


_clients: dict[Path, clients.Client] = {}


def _open(path: Path, options: dict[str, Any]) -> clients.Client:
    """Opens the hardware once, however often JAX reopens its backends."""
    if path not in _clients:
        try:
            _clients[path] = backends.open_plugin(*_load(path), options)
        except (OSError, AttributeError, RuntimeError, jax.errors.JaxRuntimeError) as error:
            raise WeftError(
                f"cannot open the driver {path}: {error}. Run `pjrt_inspect plugin {path}`."
            ) from None
    return _clients[path]


def _own_share(devices: list[clients.Device], wanted: int | None) -> list[clients.Device]:
    """The devices that this process takes, out of all that the driver shows it."""
    index, count = local_place()
    if ids := backends.local_device_ids():
        by_id = {device.local_hardware_id: device for device in devices}
        if all(each in by_id for each in ids):
            devices = [by_id[each] for each in ids]
        elif len(ids) != len(devices):  # Otherwise the driver has hidden the others itself.
            raise WeftError(
                f"local_device_ids is {ids}, but the driver's devices are {list(by_id)}."
            )
    elif count > 1:
        each = wanted or max(len(devices) // count, 1)
        if each * count <= len(devices):
            devices = devices[index * each : (index + 1) * each]
        else:
            log.info("%d processes share the driver's %d devices", count, len(devices))
    if not devices or (wanted or 0) > len(devices):
        raise WeftError(
            f"this process needs {wanted or 1} devices (WEFT_LOCAL_DEVICES), but the driver has "
            f"{len(devices)} for it. WEFT_DRIVER_OPTIONS may give the driver more."
        )
    return devices[:wanted]


def open_vendor(settings: Settings) -> Driver:
    assert settings.driver is not None
    path, options, communicator = _find(settings.driver)
    client = _open(path.resolve(), {**options, **(settings.driver_options or {})})
    devices = _own_share(client.local_devices(), settings.local_devices)
    platform = backends.lowering_platform(client)
    version = " ".join(client.platform_version.split())
    library = ", its own collectives" if communicator else ""
    return Driver(
        identity=f"{platform} ({version}{library}), jaxlib {jaxlib.__version__}",
        devices=devices,
        descriptions=[(each.device_kind, _native.device_attributes(each.id)) for each in devices],
        in_program=False,
        # JAX's rules for cpu call LAPACK in jaxlib, which no other build of XLA:CPU has.
        lowers_like=None if platform == "cpu" else platform,
        communicator=communicator,
    )
