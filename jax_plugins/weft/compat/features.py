"""Turns on for weft what JAX does only for platforms that it knows by name."""

from typing import Any

from jax._src.interpreters import pxla
from jax._src.lib import _jax

from jax_plugins.weft.compat import (
    backends,
    clients,
    compiling,
    cpu_client,
    dlpack,
    lowering,
    mixing,
    patches,
    profiles,
)

_enabled = False


def enable(name: str, like: str | None, client: clients.Client) -> None:
    """`name` is weft's in JAX, `like` is the platform whose lowering rules suit the driver, and
    `client` is the driver's."""
    global _enabled
    if _enabled:
        return
    _enabled = True
    lowering.enable(name, like, client)
    compiling.install()
    _enable_compile_cache()
    _enable_as_default_device({"weft", name})
    if "cpu" in (name, like):
        dlpack.enable()
        _enable_lowered_costs()
    profiles.keep_for_every_process()
    mixing.keep_off_the_fast_path()
    if like == "cpu":
        mixing.allow_with_cpu()


def _enable_compile_cache() -> None:
    def wrap(original: Any) -> Any:
        return lambda backend: original(
            clients.Renamed(backend, "cpu") if backends.is_weft(backend) else backend
        )

    patches.wrap("jax._src.compilation_cache.is_cache_used", wrap)


def _enable_as_default_device(names: set[str]) -> None:
    def wrap(original: Any) -> Any:
        return lambda value: value if isinstance(value, str) and value in names else original(value)

    patches.wrap("jax._src.config.default_device._parser", wrap)


def _enable_lowered_costs() -> None:
    """The C API can't estimate a program's costs before compiling it, so ask XLA:CPU."""
    original = pxla.MeshComputation.cost_analysis

    def cost_analysis(self: Any) -> Any:
        if not backends.is_weft(self.compile_args["backend"]):
            return original(self)
        return _jax.hlo_module_cost_analysis(cpu_client.for_compiling(), self.hlo().as_hlo_module())

    patches.replace("jax._src.interpreters.pxla.MeshComputation.cost_analysis", cost_analysis)
