"""What a process of weft-run's does once its program has imported JAX."""

import atexit
import contextlib
import os
from typing import TYPE_CHECKING

import jax

from jax_plugins.weft import compat, settings
from jax_plugins.weft.compat import registration
from jax_plugins.weft.errors import WeftError, log, set_log_level
from jax_plugins.weft.recovery import starting

if TYPE_CHECKING:
    from jax_plugins.weft.compat.initializing import Call
    from jax_plugins.weft.compat.setups import Setup


def _warn(message: str) -> None:
    level = "warning"
    with contextlib.suppress(WeftError):
        level = settings.read().log
    set_log_level(level)
    log.warning("%s", message)


def _why_on_gloo() -> str:
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if registration.has_stepped_aside():
        return "weft can't work with this JAX, as its other warning says."
    cause = f"JAX_PLATFORMS is {platforms!r}" if platforms else "jax_platform_name is 'cpu'"
    if settings.is_set("WEFT_DRIVER"):
        return f"{cause}, which leaves out WEFT_DRIVER's device. Unset it."
    return f"{cause}. Set WEFT_PLATFORM=driver, and weft will serve as cpu."


class _Warnings:
    """Set-ups that run with no error, and aren't what anyone wants. Process 0 speaks for all."""

    def __init__(self, count: int) -> None:
        self._count, self._pid = count, os.getpid()
        self._has_joined = self._has_warned = False

    def __call__(self, setup: "Setup") -> None:
        if self._has_warned or os.getpid() != self._pid:
            return
        if setup is setup.JOINED:
            self._has_joined = True
        elif setup is not setup.ALONE or not self._has_joined:
            self._has_warned = True
            _warn(self._describe(setup))

    def _describe(self, setup: "Setup") -> str:
        if setup is setup.ALONE:
            return (
                f"weft-run started {self._count} processes, but the program uses JAX without "
                f"calling jax.distributed.initialize(), so it runs as {self._count} lone copies. "
                "Call that before anything that needs a device."
            )
        if setup is setup.APART:
            return (
                "JAX's default backend has only this process's devices, so the program runs as "
                f"{self._count} lone copies. To join them, set WEFT_DRIVER to that backend's "
                "plugin, and either unset JAX_PLATFORMS or set WEFT_PLATFORM=driver."
            )
        if setup is setup.ON_GLOO or registration.has_stepped_aside():
            return f"this job's collectives go through Gloo, not weft: {_why_on_gloo()}"
        return (
            "a program on jax.devices('cpu') spans processes, so its collectives go through Gloo, "
            "not weft. Use jax.devices('weft'). If the job has no other kind of device, "
            "WEFT_PLATFORM=driver makes them the same."
        )


def _use_jaxs_service(call: "Call") -> float:
    """Returns its heartbeat timeout. That aborts a job with no cause, so weft must be first."""
    from jax_plugins.weft.compat import initializing

    with contextlib.suppress(WeftError):  # weft says so as it opens.
        if call.count > 1 and registration.will_be_default(may_import=False):
            atexit.unregister(_say_if_unused)
            atexit.register(_say_if_unused, call.index, os.getpid())
            if call.heartbeat_seconds == initializing.DEFAULT_HEARTBEAT_SECONDS:
                return 2 * settings.read().timeout + call.heartbeat_seconds
    return call.heartbeat_seconds


def _say_if_unused(index: int, pid: int) -> None:
    """Those that do use a device would wait for this process, and it for them to shut down."""
    from jax_plugins.weft.compat import distributed
    from jax_plugins.weft.job import bootstrap

    if os.getpid() == pid:
        with contextlib.suppress(RuntimeError):
            bootstrap.decline(distributed.put_in_store, index)


def adapt_jax(coordinator: str, count: int, index: int) -> None:
    if problem := compat.why_unsupported(["cluster"]):
        _warn(f"{problem} Until then, jax.distributed.initialize needs its arguments.")
        return
    from jax_plugins.weft.compat import cluster

    cluster.register_cluster(coordinator, count, index)
    if not compat.why_unsupported(["initializing", "table", "backends", "distributed"]):
        from jax_plugins.weft.compat import initializing

        starting.prepare()
        initializing.choose_heartbeat(_use_jaxs_service)
    needed = ["setups", "backends", "stock_cpu", "table"]
    if count > 1 and index == 0 and not compat.why_unsupported(needed):
        from jax_plugins.weft.compat import setups

        setups.watch(_Warnings(count))
