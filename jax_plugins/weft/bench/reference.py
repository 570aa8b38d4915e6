"""Each device's operand, and the result that NumPy says it must get.

An element is a random number for its position, plus a number for its device. So any device's
operand, and the sum of all, can be had in the time that one takes. All are whole numbers, and
small enough that f32 holds their sum exactly, in any order.
"""

import dataclasses

import numpy as np

from jax_plugins.weft.bench.cases import ONE_WAY, Case

# Each iteration adds its stamp to the first element of every row. Stamps count up to this, and
# start again.
STAMPS = 64
_EXACT = 1 << 24


@dataclasses.dataclass(frozen=True)
class Data:
    collective: str
    by_position: np.ndarray
    by_device: np.ndarray

    @classmethod
    def of(cls, case: Case) -> "Data":
        limit = (_EXACT // case.devices - STAMPS) // 2
        shape = case.operand_rows, case.chunk
        by_position = np.random.default_rng(0).integers(1, limit, shape, np.int32)
        by_device = np.arange(case.devices) % limit
        return cls(case.collective, by_position.astype(np.float32), by_device.astype(np.float32))

    def first_column(self) -> "Data":
        return dataclasses.replace(self, by_position=self.by_position[:, :1])

    def operand(self, rank: int) -> np.ndarray:
        return self.by_position + self.by_device[rank]

    def result(self, rank: int, stamp: int) -> np.ndarray:
        everyone = list(range(len(self.by_device)))

        def sent(row: int, senders: list[int]) -> np.ndarray:
            rows = self.by_position[row] + self.by_device[senders, None]
            rows[:, 0] += stamp
            return rows

        def summed(row: int) -> np.ndarray:
            total = len(everyone) * self.by_position[[row]] + self.by_device.sum()
            total[:, 0] += len(everyone) * stamp
            return total

        return {
            "all-reduce": lambda: summed(0),
            "all-gather": lambda: sent(0, everyone),
            "reduce-scatter": lambda: summed(rank),
            "all-to-all": lambda: sent(rank, everyone),
            "permute": lambda: sent(0, [everyone[rank - 1]]),
            "broadcast": lambda: sent(0, [0]),
            ONE_WAY: lambda: sent(0, [0]) if rank else np.zeros_like(self.by_position),
        }[self.collective]()
