"""The `jax_plugins` entry point: lets single-host JAX use the toy with `JAX_PLATFORMS=toy`."""

import jax
from jax.extend.backend import register_backend_factory
from jax.interpreters import mlir
from jaxlib import xla_client

from toy_device import library_path

PLATFORM = "toy"


def make_client() -> xla_client.Client:
    if not xla_client.pjrt_plugin_loaded(PLATFORM):
        xla_client.load_pjrt_plugin_dynamically(PLATFORM, str(library_path))
    if not xla_client.pjrt_plugin_initialized(PLATFORM):
        xla_client.initialize_pjrt_plugin(PLATFORM)
    return xla_client.make_c_api_client(PLATFORM)


def initialize() -> None:
    """Called by JAX when it discovers plugins."""
    # Below the CPU's 0, so that installing the toy doesn't make it the default.
    register_backend_factory(PLATFORM, make_client, priority=-100)

    # Recent JAX lowers this to stablehlo.fma, which is newer than the StableHLO the toy reads.
    if hasattr(jax.lax, "fmuladd_p"):
        unfused = mlir.lower_fun(lambda a, b, c: a * b + c, multiple_results=False)
        mlir.register_lowering(jax.lax.fmuladd_p, unfused, platform=PLATFORM)
