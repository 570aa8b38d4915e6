"""The program that is timed: a loop with one collective in it.

The compiler can't drop an iteration, merge two, or move the collective out. It doesn't know how
many there are, each stamps the operand differently, and each counts whether its result's first
element has that stamp.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_plugins.weft.bench.cases import ONE_WAY, Case
from jax_plugins.weft.bench.peers import AXIS, BY_DEVICE, Line
from jax_plugins.weft.bench.reference import STAMPS, Data

# The operand, the latest result, and the count of results that began rightly.
State = tuple[jax.Array, jax.Array, jax.Array]


def _collective(case: Case) -> Callable[[jax.Array], jax.Array]:
    ring = [(rank, (rank + 1) % case.devices) for rank in range(case.devices)]
    return {
        "all-reduce": lambda x: lax.psum(x, AXIS),
        "all-gather": lambda x: lax.all_gather(x, AXIS, tiled=True),
        "reduce-scatter": lambda x: lax.psum_scatter(x, AXIS, tiled=True),
        "all-to-all": lambda x: lax.all_to_all(x, AXIS, 0, 0, tiled=True),
        "permute": lambda x: lax.ppermute(x, AXIS, ring),
        "broadcast": lambda x: lax.pbroadcast(x, AXIS, 0),
        ONE_WAY: lambda x: lax.ppermute(x, AXIS, [(0, 1)]),
    }[case.collective]


def _iterate(
    case: Case,
    start: jax.Array,
    stop: jax.Array,
    unstamped: jax.Array,
    expected: jax.Array,
    state: State,
) -> State:
    """`expected` has the result's first element with a stamp of 0, and what each stamp adds."""

    def step(number: jax.Array, state: State) -> State:
        operand, _, right = state
        stamp = lax.rem(number, np.int32(STAMPS)).astype(np.float32)
        operand = lax.dynamic_update_slice(operand, unstamped + stamp, (0, 0))
        result = _collective(case)(operand)
        is_right = result[:1, :1] == expected[:, :1] + expected[:, 1:] * stamp
        return operand, result, right + is_right.astype(np.int32)

    return lax.fori_loop(start, stop, step, state)


class Loop:
    def __init__(self, case: Case, line: Line) -> None:
        """It compiles, but communicates with no one."""
        self._line, self._data, self._done = line, Data.of(case), 0
        column = self._data.first_column()

        def expected(rank: int) -> np.ndarray:
            first, second = (column.result(rank, stamp)[0, 0] for stamp in (0, 1))
            return np.array([[first, second - first]])

        blank = len(column.result(0, 0)), case.chunk
        self._fixed = line.spread(column.operand), line.spread(expected)
        self._state = (
            line.spread(self._data.operand),
            line.spread(lambda _: np.full(blank, -1, np.float32)),
            line.spread(lambda _: np.zeros((1, 1), np.int32)),
        )
        body = functools.partial(_iterate, case)
        body.__name__ = case.collective.replace("-", "_")  # type: ignore[attr-defined]
        specs = PartitionSpec(), PartitionSpec(), BY_DEVICE, BY_DEVICE, BY_DEVICE
        # With donation, no run waits for fresh pages.
        lowered = line.jit(body, specs, donate_argnums=4).lower(*self._arguments(0))
        self._program = lowered.compile()

    def _arguments(self, iterations: int) -> tuple[object, ...]:
        return np.int32(self._done), np.int32(self._done + iterations), *self._fixed, self._state

    def run(self, iterations: int) -> None:
        self._state = jax.block_until_ready(self._program(*self._arguments(iterations)))
        self._done += iterations

    def faults(self) -> list[str]:
        """What is wrong on this process's devices, with the latest result or any before it."""
        _, results, counts = self._state
        right, faults = self._line.read(counts), []
        for rank, result in self._line.read(results).items():
            device = self._line.devices[rank]
            where = f"device {device.id} of process {device.process_index}"
            wanted = self._data.result(rank, (self._done - 1) % STAMPS)
            if (differs := result != wanted).any():
                first = int(differs.argmax())
                faults.append(
                    f"on {where}, {differs.sum()} of {differs.size} elements differ from NumPy's. "
                    f"Element {first} is {result.flat[first]:.9g}, not {wanted.flat[first]:.9g}."
                )
            elif wrong := self._done - right[rank].item():
                faults.append(f"on {where}, {wrong} of {self._done} results began wrongly.")
        return faults
