"""weft's own XLA:CPU client, and the functions by which the native library drives it."""

import collections
import contextlib
import itertools
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.array import ArrayImpl
from jax._src.lib import _jax, guard_lib, xla_client
from jax.experimental.layout import Format, Layout

from jax_plugins.weft.compat import clients, pools

# Newer result handlers never check, and have no such argument.
_SKIP_CHECKS = (True,) if "_skip_checks" in (_jax.array_result_handler.__doc__ or "") else ()
# As they are before weft wraps any.
_ARRAY_METHODS = {
    "get": ArrayImpl._single_device_array_to_np_array_did_copy,
    "address": ArrayImpl.unsafe_buffer_pointer,
    "is_ready": ArrayImpl.is_ready,  # type: ignore[attr-defined]
    "is_deleted": ArrayImpl.is_deleted,
}

# A client has many threads, so the latest is used again. The key is the process that has them.
_for_running: dict[int, clients.Client] = {}
_for_compiling: dict[int, clients.Client] = {}


def for_running(num_devices: int) -> clients.Client:
    """One that runs launches on threads of its own, with no GIL."""
    known = _for_running.get(os.getpid())
    if known is None or known.local_device_count() != num_devices:
        is_crowded = num_devices > len(os.sched_getaffinity(0))
        with pools.taking_turns() if is_crowded else contextlib.nullcontext():
            _for_running[os.getpid()] = xla_client.make_cpu_client(num_devices=num_devices)
    return _for_running[os.getpid()]


def for_compiling() -> clients.Client:
    """Any will do, for any number of partitions."""
    pid = os.getpid()
    if pid not in _for_running and pid not in _for_compiling:
        with pools.size(1):
            _for_compiling[pid] = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return _for_running.get(pid) or _for_compiling[pid]


def place(device: clients.Device) -> tuple[Any, ...]:
    """What jaxlib needs to put an array on the device."""
    sharding: Any = clients.sharding(device)
    # jaxlib 0.10 calls this method in a put, and a signal handler could raise in its bytecode.
    always = itertools.repeat(sharding._to_xla_hlo_sharding(0)).__next__
    sharding._to_xla_hlo_sharding = collections.defaultdict(always).__getitem__
    return device, sharding, xla_client.DeviceList((device,))


def result_handler(shape: tuple[int, ...], dtype: np.dtype, device: clients.Device) -> Any:
    aval, sharding = clients.aval(shape, dtype), clients.sharding(device)
    return _jax.array_result_handler(aval, sharding, True, *_SKIP_CHECKS)


def _put_with_layout(
    value: np.ndarray, device: clients.Device, minor_to_major: Sequence[int]
) -> jax.Array:
    layout = Layout(major_to_minor=tuple(reversed(minor_to_major)))
    with jax.enable_x64(True), jax.transfer_guard("allow"), core.eval_context():
        array = clients.put(value, device, in_place=False)
        return jax.device_put(array, Format(layout, array.sharding)).block_until_ready()


def calls(dtypes: Mapping[int, np.dtype]) -> Any:
    """What plugin/python/builtin/jaxlib.h asks for. `dtypes` is by PJRT's numbers."""
    return types.SimpleNamespace(
        ndarray=np.ndarray,
        dtypes=dict(dtypes),
        # jaxlib reads only three attributes of an aval, and making a real one runs bytecode.
        aval=types.SimpleNamespace,
        put=_jax.batched_device_put,
        in_place=_jax.HostBufferSemantics.ZERO_COPY,
        during_call=_jax.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        put_with_layout=_put_with_layout,
        copy=_jax.batched_copy_array_to_devices_with_sharding,
        always_copy=_jax.ArrayCopySemantics.ALWAYS_COPY,
        await_arrays=_jax.batched_block_until_ready,
        execute=_jax.LoadedExecutable.execute_sharded,
        take_arrays=_jax.ExecuteResults.consume_with_handlers,
        take_token=_jax.ExecuteResults.consume_token,
        await_token=_jax.ShardedToken.block_until_ready,
        get_stream=_jax.get_execution_stream_id,
        set_stream=_jax.set_execution_stream_id,
        guards=guard_lib.thread_local_state,
        allow=guard_lib.TransferGuardLevel.ALLOW,
        **_ARRAY_METHODS,
    )
