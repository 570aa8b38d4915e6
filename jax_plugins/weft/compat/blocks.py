"""Runs `multihost_utils.live_devices` blocks weft's way.

JAX's own raises a process's exception in that process alone, and doesn't wait for launches. So
its blocks are atomic only against deaths.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax.experimental import multihost_utils

from jax_plugins.weft.compat import patches
from jax_plugins.weft.errors import WeftError

Block = AbstractContextManager[list[Any]]


def intercept(find_block: Callable[[Sequence[Any]], Block | None]) -> None:
    """JAX's own runs when that returns None."""

    def wrap(original: Callable[..., Block]) -> Callable[..., Block]:
        return lambda self, devices: find_block(devices) or original(self, devices)

    patches.wrap("jax.experimental.multihost_utils._LiveDevices.__call__", wrap)


def loss_error(devices: set[Any], cause: str) -> Exception:
    """What JAX raises from a block that has lost these."""
    kind = getattr(multihost_utils, "ProcessFailureError", None)
    if kind is None:
        return WeftError(cause)
    error: Exception = kind(devices)
    error.args = (f"{error}. weft: {cause}",)
    return error
