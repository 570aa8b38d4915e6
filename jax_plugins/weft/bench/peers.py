"""Some devices of the job, and how their processes tell each other things."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "x"
BY_DEVICE = PartitionSpec(AXIS)
# Room for a usual message, in 32-bit words. The first has its length.
_WORDS = 16


class Line:
    """Devices along one axis. Each has some rows of an array, and its place is its rank."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self.mesh = Mesh(np.array(self.devices), (AXIS,))
        own = jax.process_index()
        self._ranks = {each: rank for rank, each in enumerate(devices) if each.process_index == own}

    def spread(self, rows_of: Callable[[int], np.ndarray]) -> jax.Array:
        shards = [jax.device_put(rows_of(rank), device) for device, rank in self._ranks.items()]
        rows, *rest = shards[0].shape
        shape, sharding = (rows * len(self.devices), *rest), NamedSharding(self.mesh, BY_DEVICE)
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def read(self, array: jax.Array) -> dict[int, np.ndarray]:
        """This process's rows, by rank."""
        shards = array.addressable_shards
        return {self._ranks[each.device]: np.asarray(each.data) for each in shards}

    def jit(self, body: Callable[..., Any], specs: Any = BY_DEVICE, **options: Any) -> Any:
        mapped = jax.shard_map(
            body, mesh=self.mesh, in_specs=specs, out_specs=BY_DEVICE, check_vma=False
        )
        return jax.jit(mapped, **options)


class Peers(Line):
    """Every process that has one of the devices must make the same calls."""

    def __init__(self, devices: Sequence[Any]) -> None:
        super().__init__(devices)
        self._speakers = Line(list({each.process_index: each for each in devices}.values()))

        def share(words: jax.Array) -> jax.Array:
            return lax.all_gather(words, AXIS, tiled=True)

        self._gather = self._speakers.jit(share)

    def share(self, value: Any) -> list[Any]:
        """Each process's value, which JSON must be able to hold. It is also a barrier."""
        text, words = json.dumps(value).encode(), _WORDS
        while True:
            rows = self._swap(text, words)
            longest = int(rows[:, 0].max())
            if longest <= rows[0, 1:].nbytes:
                return [json.loads(row[1:].tobytes()[: row[0]]) for row in rows]
            while 4 * (words - 1) < longest:
                words *= 16

    def _swap(self, text: bytes, words: int) -> np.ndarray:
        room = 4 * (words - 1)
        row = np.frombuffer(np.int32(len(text)).tobytes() + text[:room].ljust(room), np.int32)
        gathered = self._gather(self._speakers.spread(lambda _: row[None]))
        [rows] = self._speakers.read(gathered).values()
        return rows
