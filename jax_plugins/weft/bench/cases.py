"""What is measured: a collective at a size. Sizes and bus factors are those of nccl-tests."""

import dataclasses
from collections.abc import Iterable

from jax_plugins.weft.bench.sizes import ELEMENT

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute", "broadcast")
# For the matrix: the first of two devices sends to the second.
ONE_WAY = "one-way"
# The size of these is that of a whole array, which has an equal chunk for each device.
_CHUNKED = ("all-gather", "reduce-scatter", "all-to-all")


@dataclasses.dataclass(frozen=True)
class Case:
    """A device's operand and its result are each some rows of `chunk` elements."""

    collective: str
    devices: int
    chunk: int

    @property
    def operand_rows(self) -> int:
        return self.devices if self.collective in ("reduce-scatter", "all-to-all") else 1

    @property
    def size(self) -> int:
        """The larger of a device's operand and its result, in bytes."""
        return ELEMENT * self.chunk * (self.devices if self.collective in _CHUNKED else 1)

    @property
    def bus_factor(self) -> float:
        others = (self.devices - 1) / self.devices
        if self.collective == "all-reduce":
            return 2 * others
        return others if self.collective in _CHUNKED else 1.0


def nearest(collective: str, devices: int, size: int) -> Case:
    """The size is rounded down to whole chunks, or up to chunks of one element."""
    return Case(collective, devices, max(size // Case(collective, devices, 1).size, 1))


def sweep(collectives: Iterable[str], devices: int, sizes: Iterable[int]) -> list[Case]:
    cases = (nearest(each, devices, size) for each in collectives for size in sizes)
    return list(dict.fromkeys(cases))
