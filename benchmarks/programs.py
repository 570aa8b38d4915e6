"""The JAX programs that are timed, the same on every backend.

A case returns a function that runs its program for some steps. What the last timed run returned is
then checked against NumPy.
"""

import ctypes
import dataclasses
import functools
import math
import threading
import time as clock
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from arrays import assert_shards, line, spread
from jax import lax
from jax.sharding import PartitionSpec as P

Steps = Callable[[int], Any]
_current: list[Steps] = []
_latest: list[Any] = []


@dataclasses.dataclass(frozen=True)
class Checked:
    """Steps, with what the latest run of them should have returned."""

    run: Steps
    expected: Callable[[], Any]
    tolerance: float = 0

    def __call__(self, steps: int) -> Any:
        return self.run(steps)


def load(case: Callable[..., Steps], *args: Any) -> None:
    _current.clear()
    _latest.clear()
    _current.append(case(*args))


def advance(steps: int) -> None:
    _latest.clear()
    _latest.append(jax.block_until_ready(_current[0](steps)))


def prepare(case: Callable[..., Steps], *args: Any) -> None:
    # JAX's MPI collectives can start only on the main thread, where so small a program runs.
    _barrier()().block_until_ready()
    load(case, *args)
    advance(1)


def latest() -> Any:
    return _latest[0]


def verify() -> None:
    [case], [found] = _current, _latest
    for array in jax.tree.leaves(found):
        shards = [each.data for each in getattr(array, "addressable_shards", [])] or [array]
        assert all(np.isfinite(each).all() for each in shards), "the timed result is not finite"
    if isinstance(case, Checked):
        check = functools.partial(assert_shards, tolerance=case.tolerance)
        jax.tree.map(check, found, case.expected())


@functools.cache
def _barrier() -> Callable[[], Any]:
    ones = spread(np.ones(jax.device_count(), np.float32), line(), P("x"))
    return functools.partial(jax.jit(jnp.sum), ones)


def time(steps: int) -> float:
    _barrier()().block_until_ready()
    start = clock.perf_counter()
    advance(steps)
    return clock.perf_counter() - start


def _sharded(body: Callable[..., Any], *in_specs: P, **options: Any) -> Any:
    mapped = jax.shard_map(body, mesh=line(), in_specs=in_specs, out_specs=P("x"), check_vma=False)
    return jax.jit(mapped, **options)


def _rows(length: int) -> np.ndarray:
    shape = jax.device_count(), length
    return np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype("f")


def _owned(rows: np.ndarray) -> jax.Array:
    """A flat array of a row for each device. It can be donated, as it shares no NumPy memory."""
    return jnp.copy(spread(rows.ravel(), line(), P("x")))


def _collective(kind: str) -> tuple[Callable[..., Any], Callable[[np.ndarray], np.ndarray]]:
    """A collective over "x", and NumPy's way from all devices' operands to all their results."""
    count = jax.device_count()
    ring = [(i, (i + 1) % count) for i in range(count)]
    return {
        "all-reduce": (lambda x: lax.psum(x, "x"), lambda r: np.tile(r.sum(0), count)),
        "all-gather": (
            lambda x: lax.all_gather(x, "x", tiled=True),
            lambda r: np.tile(r, (count, 1)),
        ),
        "reduce-scatter": (lambda x: lax.psum_scatter(x, "x", tiled=True), lambda r: r.sum(0)),
        "all-to-all": (
            lambda x: lax.all_to_all(x, "x", 0, 0, tiled=True),
            lambda r: r.reshape(count, count, -1).swapaxes(0, 1),
        ),
        "permute": (lambda x: lax.ppermute(x, "x", ring), lambda r: np.roll(r, 1, 0)),
        "broadcast": (lambda x: lax.pbroadcast(x, "x", 0), lambda r: np.tile(r[0], count)),
    }[kind]


def in_loop(kind: str, size: int) -> Steps:
    """`size` is the larger of a device's operand and its result."""
    if kind == "all-reduce":
        return _sums_of_sums(size)
    count = jax.device_count()
    rows = _rows(size // 4 // (count if kind == "all-gather" else 1))
    collective, reference = _collective(kind)

    def step(index: jax.Array, state: Any) -> Any:
        # One element has the step's number. It waits for the last result, so no step is skipped.
        operand = state[0].at[0].set(index + jnp.minimum(state[1][0], 0))
        return operand, collective(operand)

    def loop(steps: jax.Array, state: Any) -> Any:
        return lax.fori_loop(0, steps, step, state)

    # With donation, no step waits for fresh pages.
    program = _sharded(loop, P(), P("x"), donate_argnums=1)
    state = _owned(rows), _owned(np.zeros_like(reference(rows)))

    def run(steps: int) -> Any:
        nonlocal state
        state = program(np.int32(steps), state)
        rows[:, 0] = steps - 1
        return state[1]

    return Checked(run, lambda: reference(rows).ravel())


def _sums_of_sums(size: int) -> Steps:
    """Each all-reduce takes the result of the last as it is, which so grows by the device count.
    Just before it would overflow, after 110 steps on two devices, it is scaled back."""
    count, rows = jax.device_count(), _rows(size // 4)
    period = int(110 / math.log2(max(count, 2)))

    def sums(steps: jax.Array, x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, steps, lambda _, y: lax.psum(y, "x"), x)

    def loop(grown: jax.Array, steps: jax.Array, x: jax.Array) -> jax.Array:
        def finish_period(index: jax.Array, y: jax.Array) -> jax.Array:
            return sums(period - grown * (index == 0), y) * float(count) ** -period

        periods, rest = jnp.divmod(grown + steps, period)
        return sums(jnp.minimum(rest, steps), lax.fori_loop(0, periods, finish_period, x))

    program, state, grown = _sharded(loop, P(), P(), P("x"), donate_argnums=2), _owned(rows), 0

    def run(steps: int) -> Any:
        nonlocal state, grown
        state = program(np.int32(grown), np.int32(steps), state)
        grown = (grown + steps) % period
        return state

    def expected() -> np.ndarray:
        return np.tile(rows.sum(0) * float(count) ** (grown - 1), count)

    # Only a power of two scales exactly.
    return Checked(run, expected, 0 if count.bit_count() == 1 else 1e-3)


def with_arithmetic(size: int) -> Steps:
    """A loop of all-reduces, each of which needs the device to have worked on the last."""
    count = jax.device_count()

    def loop(steps: jax.Array, x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, steps, lambda _, y: lax.psum(y, "x") / count, x)

    rows, program = _rows(size // 4), _sharded(loop, P(), P("x"), donate_argnums=1)
    state = _owned(rows)

    def run(steps: int) -> Any:
        nonlocal state
        state = program(np.int32(steps), state)
        return state

    return Checked(run, lambda: np.tile(rows.mean(0), count))


def once(kind: str, size: int) -> Steps:
    """One collective, of `size` bytes as in `in_loop`. It is compiled, and has yet to run."""
    rows = _rows(size // 4 // (jax.device_count() if kind == "all-gather" else 1))
    collective, reference = _collective(kind)
    operand = _owned(rows).block_until_ready()
    program = _sharded(collective, P("x")).lower(operand).compile()
    return Checked(_awaited(lambda: program(operand)), lambda: reference(rows).ravel())


def _awaited(call: Callable[[], Any]) -> Steps:
    def run(steps: int) -> Any:
        for _ in range(steps - 1):
            call().block_until_ready()
        return call().block_until_ready()

    return run


def _last_awaited(call: Callable[[], Any]) -> Steps:
    """For a launch with several results. Only the run's last has each of them waited for."""

    def run(steps: int) -> Any:
        for _ in range(steps - 1):
            call()[-1].block_until_ready()
        return call()

    return run


def awaited_psum() -> Steps:
    rows = _rows(2)
    program = _sharded(lambda x: lax.psum(x, "x"), P("x"))
    run = _awaited(functools.partial(program, spread(rows, line(), P("x"))))
    return Checked(run, lambda: rows * 0 + rows.sum(0))


def sharded_arrays(count: int, summed: int) -> Steps:
    """An awaited launch that adds 1 to each of `count` small arrays on every device, and then
    all-reduces the last `summed` of them."""

    def body(arrays: list[jax.Array]) -> list[jax.Array]:
        arrays = [each + 1 for each in arrays]
        return arrays[: count - summed] + lax.psum(arrays[count - summed :], "x")

    values = [_rows(4) + index for index in range(count)]
    arguments = [spread(each, line(), P("x")) for each in values]
    expected = [each + 1 for each in values]
    expected[count - summed :] = [each * 0 + each.sum(0) for each in expected[count - summed :]]
    run = _last_awaited(functools.partial(_sharded(body, P("x")), arguments))
    return Checked(run, lambda: expected)


def _loss(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
    for each in weights:
        batch = jnp.tanh(batch @ each)
    return jnp.mean(batch**2)


def _train(weights: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
    return [w - 0.1 * g for w, g in zip(weights, jax.grad(_loss)(weights, batch), strict=True)]


def _train_by_hand(weights: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
    """Here each gradient has its weight's layout before it is summed."""

    def body(weights: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
        gradients = lax.psum(jax.grad(_loss)(weights, batch), "x")
        return [w - 0.1 / lax.axis_size("x") * g for w, g in zip(weights, gradients, strict=True)]

    specs = {"in_specs": (P(), P("x")), "out_specs": P()}
    return jax.shard_map(body, mesh=line(), check_vma=False, **specs)(weights, batch)


def _train_in_numpy(weights: list[np.ndarray], batch: np.ndarray) -> None:
    layers = [batch]
    for each in weights:
        layers.append(np.tanh(layers[-1] @ each))
    slope = 2 * layers[-1] / layers[-1].size
    for each in reversed(weights):
        inner = slope * (1 - layers.pop() ** 2)
        slope = inner @ each.T
        each -= layers[-1].T @ (0.1 * inner)


def training_step(by_hand: bool = False) -> Steps:
    """Data parallel: four 1024 x 1024 layers, so 16 MiB of gradients, and 16 examples a device.
    The partitioner places the all-reduces, unless they are written `by_hand`."""
    random = np.random.default_rng(0)
    initial = [random.normal(0, 1 / 32, (1024, 1024)).astype("f") for _ in range(4)]
    examples = random.normal(size=(16 * jax.device_count(), 1024)).astype("f")
    step, whole = _train_by_hand if by_hand else _train, jax.NamedSharding(line(), P())
    program = jax.jit(step, donate_argnums=0, out_shardings=whole)
    batch = spread(examples, line(), P("x"))
    weights, done = [jnp.copy(spread(each, line(), P())) for each in initial], 0

    def run(steps: int) -> Any:
        nonlocal weights, done
        for _ in range(steps):
            weights = program(weights, batch)
        done += steps
        return weights

    def expected() -> list[np.ndarray]:
        trained = [each.copy() for each in initial]
        for _ in range(done):
            _train_in_numpy(trained, examples)
        return trained

    return Checked(run, expected, 1e-6)


def tiny_program() -> Steps:
    run = _awaited(functools.partial(jax.jit(lambda x: x + 1), jnp.zeros(4)))
    return Checked(run, lambda: np.ones(4, "f"))


def many_arrays(count: int, from_numpy: bool) -> Steps:
    """An awaited launch that adds 1 to each of `count` small arrays."""
    values = [np.full(4, index, "f") for index in range(count)]
    program = jax.jit(lambda arrays: [each + 1 for each in arrays])
    arguments = values if from_numpy else jax.device_put(values)
    run = _last_awaited(functools.partial(program, arguments))
    return Checked(run, lambda: [each + 1 for each in values])


def sum_of_numpy(count: int) -> Steps:
    values = [np.full(4, index, "f") for index in range(count)]
    return Checked(_awaited(functools.partial(jax.jit(sum), values)), lambda: sum(values))


def _ones() -> np.ndarray:
    return np.ones((1024, 1024), "f")


def _ten_steps() -> Callable[[], jax.Array]:
    """Each gives `_ones()` again."""
    program, start = jax.jit(lambda x: x @ x / len(x)), jnp.array(_ones())
    return lambda: functools.reduce(lambda value, _: program(value), range(10), start)


def while_the_gil_is_held() -> Steps:
    """Ten matrix products are queued, and the GIL is then held for four fifths of their time."""
    queue, times = _ten_steps(), []
    for _ in range(3):
        start = clock.perf_counter()
        queue().block_until_ready()
        times.append(clock.perf_counter() - start)

    def queue_and_hold() -> jax.Array:
        result = queue()
        ctypes.PyDLL(None).usleep(int(0.8e6 * min(times)))
        return result

    return Checked(_awaited(queue_and_hold), _ones)


def beside_a_busy_thread() -> Steps:
    """The same products, while another thread runs bytecode."""
    run = _awaited(_ten_steps())

    def beside(steps: int) -> Any:
        def spin() -> None:
            while not over:
                pass

        over: list[bool] = []
        thread = threading.Thread(target=spin)
        thread.start()
        result = run(steps)
        over.append(True)
        thread.join()
        return result

    return Checked(beside, _ones)


def matmul() -> Steps:
    program, value = jax.jit(lambda x: x @ x), jnp.ones((1536, 1536))
    run = _awaited(functools.partial(program, value))
    return Checked(run, lambda: np.full(value.shape, 1536, "f"))


def put_and_get() -> Steps:
    room = np.ones((32 << 20) + 128, np.uint8)
    # Not aligned, so that it has to be copied.
    host = room[-room.ctypes.data % 64 + 16 :][: 32 << 20].view("f")
    host[:] = np.arange(host.size)

    def run(steps: int) -> jax.Array:
        for _ in range(steps - 1):
            np.asarray(jax.device_put(host))
        np.asarray(array := jax.device_put(host))
        return array

    return Checked(run, lambda: host)
