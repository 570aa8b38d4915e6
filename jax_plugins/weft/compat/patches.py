"""Every part of JAX that weft changes. docs/architecture.md lists the same."""

import pkgutil
from collections.abc import Callable
from typing import Any

_MLIR = "jax._src.interpreters.mlir"
_ARRAY = "jax._src.array.ArrayImpl"

# By the module of this package that makes the change.
PATCHES = {
    "blocks": ["jax.experimental.multihost_utils._LiveDevices.__call__"],
    "cluster": ["jax._src.clusters.ClusterEnv._cluster_types"],
    "compiling": [
        "jaxlib.xla_client.Client.compile_and_load",
        "jaxlib.xla_client.Client.deserialize_executable",
    ],
    "distributed": ["jax._src.distributed.global_state.shutdown"],
    "dlpack": [
        "jax._src.dlpack._place_array",
        "jaxlib._jax.dlpack_managed_tensor_to_buffer",
        f"{_ARRAY}.__dlpack__",
        f"{_ARRAY}.__dlpack_device__",
    ],
    "features": [
        "jax._src.compilation_cache.is_cache_used",
        "jax._src.config.default_device._parser",
        "jax._src.interpreters.pxla.MeshComputation.cost_analysis",
    ],
    "initializing": ["jax._src.distributed._jax"],
    "lowering": [
        f"{_MLIR}.lower_jaxpr_to_module",
        f"{_MLIR}._platform_specific_lowerings",
        f"{_MLIR}._platforms_with_donation",
        "jax._src.callback.emit_python_callback",
        "jax.interpreters.mlir.emit_python_callback",
        "jax._src.export._export.default_export_platform",
        "jax.export.default_export_platform",
    ],
    "meshes": ["jax._src.sharding_impls.hasattr"],
    "mixing": [
        "jax._src.pjit._resolve_and_lower",
        "jax._src.pjit._get_fastpath_data",
        "jax._src.interpreters.pxla.MeshExecutable.create_cpp_call",
    ],
    "profiles": [
        "jax._src.profiler._profiler",
        "jax._src.profiler._write_perfetto_trace_file",
        "jax._src.profiler._host_perfetto_trace_file",
    ],
    "setups": [
        "jax._src.compiler.compile_or_get_cached",
        "jax._src.xla_bridge._get_backend_uncached",
    ],
    "table": [
        "jax._src.xla_bridge._backend_factories",
        "jax._src.xla_bridge._backends",
        "jax._src.xla_bridge._init_backend",
    ],
    "partitioner": ["jaxlib._xla.register_xla_transform"],
    "waiting": [
        f"{_ARRAY}.is_ready",
        f"{_ARRAY}._single_device_array_to_np_array_did_copy",
        f"{_ARRAY}._to_np_array_did_copy",
        f"{_ARRAY}.unsafe_buffer_pointer",
    ],
}
# Those that JAX may lack.
OPTIONAL = {
    "jax.interpreters.mlir.emit_python_callback",
    "jax._src.sharding_impls.hasattr",
    "jaxlib._xla.register_xla_transform",
    f"{_ARRAY}._to_np_array_did_copy",
}


def _locate(name: str) -> tuple[Any, str]:
    if not any(name in names for names in PATCHES.values()):
        raise LookupError(f"{name} must be listed in PATCHES before it is changed")
    owner, _, attribute = name.rpartition(".")
    return pkgutil.resolve_name(owner), attribute


def find(name: str) -> Any:
    """One of JAX's tables, to be changed in place."""
    return getattr(*_locate(name))


def replace(name: str, value: Any) -> None:
    setattr(*_locate(name), value)


def wrap(name: str, make: Callable[[Any], Any]) -> None:
    """Replaces a function with `make(original)`."""
    replace(name, make(find(name)))
