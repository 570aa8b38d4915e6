"""Makes `weft` one of JAX's platforms, and decides whether it opens.

A program that doesn't use weft must not pay for it, or be broken by it. So this module uses only
public names, and imports another of this package only after checking the names that that one needs.
"""

import contextlib
import functools
import importlib.metadata
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax

from jax_plugins.weft import compat, settings
from jax_plugins.weft.errors import WeftError, log, set_log_level

Client = Any

# JAX gives cpu 0, tpu 300 and other plugins 400 or 500.
_PRIORITY = 100
_PRIORITY_WITH_DRIVER = 1000
# What it takes to decide.
_FIRST_MODULES = ("table", "stock_cpu", "distributed")


class _SteppedAside(Exception):
    """JAX is to go on without weft."""


class _Quietly:
    """JAX's `fail_quietly`, which it looks at once a backend has failed to open."""

    value = False

    def __bool__(self) -> bool:
        return self.value


_quietly = _Quietly()


def _has_driver() -> bool:
    return settings.is_set("WEFT_DRIVER")


def _takes_name() -> bool:
    return settings.given().get("WEFT_PLATFORM", "").lower() == "driver"


def _listed() -> list[str]:
    """JAX_PLATFORMS."""
    platforms = jax.config.jax_platforms or ""  # type: ignore[attr-defined]
    return list(filter(None, platforms.split(",")))


def may_open(listed: list[str]) -> bool:
    """With that JAX_PLATFORMS. A vendor's name isn't known until its driver is open."""
    if not listed or "weft" in listed:
        return True
    return _takes_name() and (listed != ["cpu"] if _has_driver() else "cpu" in listed)


def _is_asked_for() -> bool:
    """If so, JAX may not go on without it."""
    return "weft" in _listed() or (_has_driver() and may_open(_listed()))


def _has_other_plugins() -> bool:
    modules = {each.name for each in pkgutil.iter_modules(sys.modules["jax_plugins"].__path__)}
    entries = {each.name for each in importlib.metadata.entry_points(group="jax_plugins")}
    return bool((modules | entries) - {"weft"} or os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS"))


def will_be_default(may_import: bool = True) -> bool:
    """For use before any backend has opened. It opens none, but may need to import the plugins."""
    from jax_plugins.weft.compat import backends, table

    listed = _listed()
    if not may_open(listed) or why_unusable():
        return False
    if listed:
        return listed[0] == "weft" or (_takes_name() and (_has_driver() or listed[0] == "cpu"))
    if _has_driver():
        return True
    if _has_other_plugins():
        if not may_import:
            return False
        backends.discover_plugins()
    return not table.may_have_backend_above(_PRIORITY)


def has_stepped_aside() -> bool:
    """Whether it has said that this JAX won't do."""
    return _warn.cache_info().currsize > 0


@functools.cache
def _warn(problem: str) -> None:
    # Where warnings are errors, this one would break the program that it is sparing.
    try:
        warnings.warn(f"weft: {problem} JAX will run without weft.", stacklevel=1)
    except UserWarning as warning:
        log.warning("%s", warning)


def why_unusable() -> str | None:
    from jax_plugins.weft.compat import selfcheck

    return compat.why_unsupported() or selfcheck.why_failed()


def _why_changed(error: Exception) -> str:
    """For what neither check can see, such as a field of JAX's that has another name."""
    return f"jax {jax.__version__} is not supported ({error!r}). {compat.ADVICE}"


def register() -> None:
    priority = _PRIORITY_WITH_DRIVER if _has_driver() else _PRIORITY
    problem = compat.why_unsupported(_FIRST_MODULES)
    if not problem and compat.untested_version() and may_open(_listed()):
        # Stepping aside any later would rely on a JAX that weft has found to differ.
        problem = why_unusable()
    if not problem:
        try:
            from jax_plugins.weft.compat import table

            table.add_weft(_open, priority, _quietly)
            table.intercept_opening(_open_platform)
            return
        except (AttributeError, TypeError) as error:
            problem = _why_changed(error)
    if _is_asked_for():
        _register_refusal(problem, priority)
    elif may_open(_listed()):
        _warn(problem)


def _register_refusal(problem: str, priority: int) -> None:
    from jax.extend import backend

    def refuse() -> Client:
        raise WeftError(problem)

    backend.register_backend_factory("weft", refuse, priority=priority, fail_quietly=False)


def _open_platform(original: Callable[[str], Client], platform: str) -> Client:
    from jax_plugins.weft.compat import distributed, stock_cpu, table

    if platform == "weft" or platform in _names_to_take(platform):
        opened = table.opened()
        try:
            _quietly.value = False
            if opened.weft is None:
                opened.weft = original("weft")
            return opened.weft
        except _SteppedAside:
            _quietly.value = True
            if platform == "weft":
                raise
    if platform == "cpu" and _listed()[:2] == ["cpu", "weft"] and not stock_cpu.has_peers():
        table.factories["cpu"].factory = stock_cpu.open_client
    with distributed.opening_another_backend():
        return original(platform)


def _names_to_take(platform: str) -> Collection[str]:
    """The other names that stand for weft, now that JAX is about to open `platform`."""
    from jax_plugins.weft.compat import table

    if not _has_driver():
        # With no list, weft has had its turn.
        return ["cpu"] if _takes_name() and (_listed() or table.opened().weft) else []
    if not _is_asked_for():
        return []
    # If the driver's own package has registered it too, weft must be the one to open it.
    names: Collection[str] = [platform]
    # weft reports the same fault as it opens, and to the whole job.
    with contextlib.suppress(RuntimeError):
        if table.opened().weft is not None or not why_unusable():
            from jax_plugins.weft.drivers import opening

            names = opening.platform_names(settings.read())
    return names if _takes_name() else []


def _has_other_default() -> bool:
    from jax_plugins.weft.compat import table

    # A list is in the order of preference.
    return bool(table.opened()) if _listed() else table.has_backend_above(_PRIORITY)


def _open() -> Client:
    from jax_plugins.weft.compat import table

    is_asked_for = _is_asked_for()
    try:
        if not is_asked_for and _has_other_default():
            table.opened().open_late = _open_late
            raise _SteppedAside("another backend is the default")
        if _takes_name() and (client := _open_stock_if_alone()):
            return client
        problem = why_unusable()
    except (AttributeError, TypeError) as error:
        problem = _why_changed(error)
    if problem:
        if is_asked_for:
            raise WeftError(problem)
        _warn(problem)
        raise _SteppedAside(problem)
    client = _start(_takes_name())
    _open_cpu_beside(client)
    return client


def _open_late() -> Client:
    if problem := why_unusable():
        raise WeftError(problem)
    return _start(takes_name=False)


def _start(takes_name: bool) -> Client:
    from jax_plugins.weft import _native
    from jax_plugins.weft.compat import backends

    return backends.open_weft(_native.api(), takes_name)


def _open_stock_if_alone() -> Client | None:
    """One device of the built-in driver, in one process, is just what stock JAX has."""
    from jax_plugins.weft.compat import stock_cpu

    if _has_driver() or stock_cpu.has_peers():
        return None
    chosen = settings.read()
    counts = {stock_cpu.device_count(chosen), stock_cpu.requested_devices() or 1}
    if chosen.driver_options or chosen.metrics or counts != {1}:
        return None
    set_log_level(chosen.log)
    for message in settings.unknown_names():
        log.warning(message)
    return stock_cpu.open_client()


def _open_cpu_beside(client: Client) -> None:
    from jax_plugins.weft.compat import stock_cpu, table

    listed = _listed()
    is_spare = not _has_driver() and listed[:1] in ([], ["weft"])
    if client.platform == "cpu":
        return
    if listed and "cpu" not in listed:
        table.opened()["cpu"] = stock_cpu.open_for_callbacks(is_spare=is_spare)
    else:
        with_gloo = not _takes_name() or "JAX_CPU_COLLECTIVES_IMPLEMENTATION" in os.environ
        table.factories["cpu"].factory = functools.partial(
            stock_cpu.open_client, is_spare=is_spare, with_gloo=with_gloo
        )
