"""The built-in driver: XLA:CPU from jaxlib."""

import functools
import math
import platform
import weakref
from collections.abc import Sequence

import jax
import jaxlib

from jax_plugins.weft import _native
from jax_plugins.weft.compat import clients, cpu_client, stock_cpu, waiting
from jax_plugins.weft.compiler import dtypes
from jax_plugins.weft.compiler.ir import BACKGROUND_COLLECTIVE, COLLECTIVE, UNREACHABLE, WAIT
from jax_plugins.weft.drivers.driver import Driver, Shape
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.settings import Settings

# XLA blocks a launch, deaf to signals, while 32 are unfinished on its device. weft waits sooner,
# which leaves room for the launches of other threads.
_DEPTH = 28
# XLA:CPU's devices are all the same memory, and each loads its own copy of a program's code, which
# can take as long as compiling it. So several of weft's share one, and its depth.
_SHARING = 4
_MOST_SHARING = 8

_attached: "weakref.WeakSet[BuiltinDriver]" = weakref.WeakSet()


def _catch_up() -> None:
    for driver in list(_attached):
        driver.native.catch_up()


@functools.cache
def _set_up() -> None:
    for name, handler in [
        (COLLECTIVE, _native.collective_handler()),
        (BACKGROUND_COLLECTIVE, _native.background_handler()),
        (WAIT, _native.wait_handler()),
        (UNREACHABLE, _native.unreachable_handler()),
    ]:
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    clients.forward_ffi_targets_to_cpu()
    waiting.install(_catch_up)


class BuiltinDriver(Driver):
    identity = f"XLA:CPU {jaxlib.__version__} ({platform.machine()})"
    in_program = True
    lowers_like = "cpu"
    native: _native.BuiltinDevice

    def __init__(self, settings: Settings) -> None:
        if settings.driver_options:
            raise WeftError(
                "WEFT_DRIVER_OPTIONS is set, but WEFT_DRIVER isn't. Set both or neither."
            )
        count = stock_cpu.device_count(settings)
        self.descriptions = [("cpu", {})] * count
        # A waiting collective holds a thread of XLA's, which has one for each device that it is
        # asked for. The one more is for a launch that the collective's launch depends on.
        self._client = cpu_client.for_running(count + 1)
        _set_up()

    def attach(self, node: _native.Node, first: int) -> None:
        count, own = len(self.descriptions), self._client.local_devices()
        sharing = min(max(_SHARING, math.ceil(count / _SHARING)), _MOST_SHARING, count)
        self.devices = {first + index: own[index // sharing] for index in range(count)}
        places = {device: cpu_client.place(each) for device, each in self.devices.items()}
        calls = cpu_client.calls({each.pjrt: each.numpy for each in dtypes.ALL})
        self.native = _native.BuiltinDevice(calls, places, _DEPTH // sharing)
        _attached.add(self)

    def load(
        self,
        device: int,
        loaded: clients.LoadedExecutable,
        name: str,
        results: Sequence[Shape],
        donated: Sequence[int],
    ) -> _native.Executable:
        handlers = [
            cpu_client.result_handler(*dtypes.array_type(element, shape), self.devices[device])
            for element, shape, _ in results
        ]
        return self.native.load(device, loaded, handlers, results, donated)
