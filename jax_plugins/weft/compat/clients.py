"""Arrays and executables of a jaxlib client that JAX's own dispatch never sees."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import cache_key, core
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client

from jax_plugins.weft import _native
from jax_plugins.weft.compat import table, xla_pb2

Client = Any
Device = Any
LoadedExecutable = Any
ArrayType = tuple[tuple[int, ...], np.dtype]

_Semantics = _jax.HostBufferSemantics
aval = functools.lru_cache(maxsize=4096)(core.ShapedArray)
sharding = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


class Renamed:
    """A client under another platform's name."""

    def __init__(self, client: Client, platform: str) -> None:
        self._client, self.platform = client, platform

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


def forward_ffi_targets_to_cpu() -> None:
    """Makes a target or type that is registered for "weft" reach XLA:CPU."""

    # It is called under the lock that xla_client's own function takes.
    def register(name: str, target: Any, _: str, /, *args: Any, **kwargs: Any) -> None:
        _jax.register_custom_call_target(name, target, "Host", *args, **kwargs)

    xla_client.register_custom_call_handler("weft", register)
    xla_client.register_custom_type_handler("weft", _jax.register_custom_type)


def donates(client: Client) -> bool:
    """Whether JAX would let a program on that client overwrite its arguments."""
    return table.platform_of(client) in mlir._platforms_with_donation


def stablehlo_version(client: Client) -> tuple[int, ...] | None:
    version = getattr(client, "stablehlo_current_version", None)
    return None if version is None else tuple(version)


def cache_key_of(devices: Sequence[Device]) -> str:
    """What JAX's compile cache would key on for these, such as the processor's features."""
    digest = hashlib.sha256()
    cache_key._hash_accelerator_config(digest, np.array(devices))  # type: ignore[arg-type,unused-ignore]
    return digest.hexdigest()


def put(value: np.ndarray, device: Device, *, in_place: bool) -> jax.Array:
    """With `in_place`, the array may go on using `value`'s memory."""
    semantics = _Semantics.ZERO_COPY if in_place else _Semantics.IMMUTABLE_ONLY_DURING_CALL
    return _jax.batched_device_put(
        aval(value.shape, value.dtype),
        sharding(device),
        [value],
        [device],
        True,
        not in_place,
        semantics,
        True,
    )


def stand_in(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array of that type that takes no memory, for a `put` that is given its buffer."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def weakly_typed(array: jax.Array, shards: list[jax.Array]) -> jax.Array:
    """No function of JAX's does this without compiling."""
    constructor: Any = ArrayImpl
    return constructor(jax.typeof(array).update(weak_type=True), array.sharding, shards, True)


def to_host(array: jax.Array) -> np.ndarray:
    """Unlike np.asarray, this keeps no copy with the array."""
    return ArrayImpl._single_device_array_to_np_array_did_copy(array)[0]  # type: ignore[arg-type]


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


def plugin_executable(executable: LoadedExecutable) -> int:
    """The address of its PJRT_LoadedExecutable."""
    if hasattr(executable, "unsafe_executable_pointer"):
        return executable.unsafe_executable_pointer
    _native.want_loaded_executable(True)
    try:
        return executable.size_of_generated_code_in_bytes()
    finally:
        _native.want_loaded_executable(False)


def reword(error: Any, opening: str) -> Exception:
    """A JaxRuntimeError's text with `opening` in front, under the same status code."""
    reworded: Any = RuntimeError(opening + str(error).removeprefix(f"{error.error_code_string}: "))
    reworded.error_code, reworded.error_code_string = error.error_code, error.error_code_string
    return reworded
