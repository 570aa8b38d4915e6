"""Arrays and executables of a jaxlib client that JAX's own dispatch never sees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.lib import _jax, xla_client
from jax.experimental.layout import Format, Layout

from jax_plugins.weft.compat import xla_pb2

Client = Any
Device = Any
LoadedExecutable = Any
ArrayType = tuple[tuple[int, ...], np.dtype]
Runner = Callable[[list[jax.Array]], list[jax.Array]]

block_until_ready = _jax.batched_block_until_ready
_Semantics = _jax.HostBufferSemantics
_aval = functools.lru_cache(maxsize=4096)(core.ShapedArray)
_sharding = functools.cache(
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)
# Newer result handlers never check, and have no such argument.
_SKIP_CHECKS = (True,) if "_skip_checks" in (_jax.array_result_handler.__doc__ or "") else ()


def make_cpu_client(num_devices: int) -> Client:
    """A client that runs each program on the thread that launches it."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=num_devices)


def forward_ffi_targets_to_cpu() -> None:
    """Makes a target or type that is registered for "weft" reach XLA:CPU."""

    # It is called under the lock that xla_client's own function takes.
    def register(name: str, target: Any, _: str, /, *args: Any, **kwargs: Any) -> None:
        _jax.register_custom_call_target(name, target, "Host", *args, **kwargs)

    xla_client.register_custom_call_handler("weft", register)
    xla_client.register_custom_type_handler("weft", _jax.register_custom_type)


def put(value: np.ndarray, device: Device, *, in_place: bool) -> jax.Array:
    """With `in_place`, the array may go on using `value`'s memory."""
    semantics = _Semantics.ZERO_COPY if in_place else _Semantics.IMMUTABLE_ONLY_DURING_CALL
    aval, sharding = _aval(value.shape, value.dtype), _sharding(device)
    return _jax.batched_device_put(
        aval, sharding, [value], [device], True, not in_place, semantics, True
    )


def copy(array: jax.Array, device: Device) -> jax.Array:
    sharding = _sharding(device)
    return _jax.batched_copy_array_to_devices_with_sharding(
        [array], [sharding._internal_device_list], [sharding], [_jax.ArrayCopySemantics.ALWAYS_COPY]
    )[0]


def relayout(array: jax.Array, minor_to_major: Sequence[int]) -> jax.Array:
    layout = Layout(major_to_minor=tuple(reversed(minor_to_major)))
    with jax.enable_x64(True), core.eval_context():
        return jax.device_put(array, Format(layout, array.sharding))


def to_host(array: jax.Array) -> np.ndarray:
    """Unlike np.asarray, this keeps no copy with the array."""
    return array._single_device_array_to_np_array_did_copy()[0]  # type: ignore[attr-defined]


def parse_options(serialized: bytes) -> Any:
    """Compile options with no device assignment."""
    proto = xla_pb2.CompileOptions.FromString(serialized)
    proto.build.ClearField("assignment")
    return xla_client.CompileOptions.ParseFromString(proto.SerializeToString())


def one_device_options(serialized: bytes, device: Device, *, partitioned: bool) -> Any:
    options = parse_options(serialized)
    options.num_replicas = options.num_partitions = 1
    options.compile_portable_executable = False
    options.device_assignment = xla_client.DeviceAssignment.create(
        np.array([[device.id]], np.int32)
    )
    if partitioned:
        build = options.executable_build_options
        build.use_spmd_partitioning = build.use_shardy_partitioner = False
        build.allow_spmd_sharding_propagation_to_parameters = [False]
        build.allow_spmd_sharding_propagation_to_output = [False]
    return options


def compile_and_load(
    module: Any, device: Device, options: Any, callbacks: Sequence[Any] = ()
) -> LoadedExecutable:
    return device.client.compile_and_load(
        module, xla_client.DeviceList((device,)), options, list(callbacks)
    )


def deserialize(
    serialized: bytes, device: Device, options: Any, callbacks: Sequence[Any] = ()
) -> LoadedExecutable:
    devices = xla_client.DeviceList((device,))
    return device.client.deserialize_executable(serialized, devices, options, list(callbacks))


def optimized_module(executable: LoadedExecutable) -> xla_pb2.Module:
    return xla_pb2.Module.FromString(executable.hlo_modules()[0].as_serialized_hlo_module_proto())


def make_runner(
    executable: LoadedExecutable, device: Device, outputs: Sequence[ArrayType], *, wait: bool
) -> Runner:
    """A function that launches `executable`. With `wait`, it returns when the launch is over."""
    handlers = [
        _jax.array_result_handler(_aval(*output), _sharding(device), True, *_SKIP_CHECKS)
        for output in outputs
    ]
    execute = executable.execute_sharded

    def launch(arguments: list[jax.Array]) -> list[jax.Array]:
        return execute(arguments).consume_with_handlers(handlers)

    def run(arguments: list[jax.Array]) -> list[jax.Array]:
        results = execute(arguments).consume_with_handlers(handlers)
        block_until_ready(results)
        return results

    def run_for_effects(arguments: list[jax.Array]) -> list[jax.Array]:
        execute(arguments, with_tokens=True).consume_token().block_until_ready()
        return []

    return run_for_effects if not outputs else run if wait else launch
