"""The built-in driver: XLA:CPU from jaxlib."""

import functools
import platform

import jax
import jaxlib

from jax_plugins.weft import _native
from jax_plugins.weft.compat import backends, clients
from jax_plugins.weft.compiler.ir import BACKGROUND_COLLECTIVE, COLLECTIVE
from jax_plugins.weft.drivers.driver import Driver
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.settings import Settings

# XLA:CPU's devices are all the same memory, so many of weft's share one, and a program compiles
# once for them all. XLA lets one device have 32 launches in flight.
_SHARING = 16


@functools.cache
def _register_targets() -> None:
    jax.ffi.register_ffi_target(COLLECTIVE, _native.collective_handler(), platform="cpu")
    jax.ffi.register_ffi_target(BACKGROUND_COLLECTIVE, _native.background_handler(), platform="cpu")
    clients.forward_ffi_targets_to_cpu()


def open_builtin(settings: Settings) -> Driver:
    if settings.driver_options:
        raise WeftError("WEFT_DRIVER_OPTIONS is set, but WEFT_DRIVER isn't. Set both or neither.")
    count = (
        settings.local_devices
        or backends.requested_cpu_devices()
        or len(backends.local_device_ids() or [0])
    )
    # A waiting collective can hold a thread of XLA's pool, which has one for each device it is
    # asked for. So ask for them all.
    devices = clients.make_cpu_client(count).local_devices()
    _register_targets()
    return Driver(
        identity=f"XLA:CPU {jaxlib.__version__} ({platform.machine()})",
        devices=[devices[index // _SHARING] for index in range(count)],
        descriptions=[("cpu", {})] * count,
        in_program=True,
        lowers_like="cpu",
    )
