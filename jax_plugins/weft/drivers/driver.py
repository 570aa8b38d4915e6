"""A driver is a jaxlib client that belongs to weft, and what weft knows about it."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_plugins.weft.compat import clients
from jax_plugins.weft.drivers.communicator import Communicator, Group


@dataclasses.dataclass(frozen=True)
class Driver:
    identity: str
    """The same on all hosts of a job, and for every program in a compile cache."""
    devices: Sequence[clients.Device]
    """For each of weft's local devices, the client's device that does its work."""
    descriptions: Sequence[tuple[str, dict[str, Any]]]
    """Their kinds and attributes."""
    in_program: bool
    """Whether programs run in this process's memory, where they can call weft's collectives."""
    lowers_like: str | None
    """The platform whose lowering rules JAX should use."""
    communicator: Callable[[Group], Communicator] | None = None

    def put(
        self,
        value: np.ndarray,
        device: clients.Device,
        minor_to_major: Sequence[int] = (),
        in_place: bool = True,
    ) -> jax.Array:
        array = clients.put(value, device, in_place=in_place)
        if len(minor_to_major) > 1 and sorted(minor_to_major, reverse=True) != list(minor_to_major):
            array = clients.relayout(array, minor_to_major)
        clients.block_until_ready([array])
        return array

    def token(self, device: clients.Device) -> jax.Array:
        with jax.transfer_guard("allow"):
            return self.put(np.zeros(0, bool), device)

    def get(self, array: jax.Array) -> np.ndarray:
        return clients.to_host(array)

    def copy(self, array: jax.Array, device: clients.Device) -> jax.Array:
        with jax.transfer_guard("allow"):
            try:
                copy = clients.copy(array, device)
            except jax.errors.JaxRuntimeError:
                if self.in_program:
                    raise
                # Single-host JAX can do without this call, or without it for one device.
                copy = clients.put(self.get(array), device, in_place=False)
        clients.block_until_ready([copy])
        return copy

    def memory_stats(self, device: clients.Device) -> dict[str, int]:
        """Empty if the driver keeps none. weft then counts its own buffers."""
        if not self.in_program:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                return device.memory_stats() or {}
        return {}
