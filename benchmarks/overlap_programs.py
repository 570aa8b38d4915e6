"""Training steps for two devices, and their computation and their communication alone."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from arrays import assert_shards, line, spread
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

_programs: dict[str, Callable[[], Any]] = {}


@dataclasses.dataclass(frozen=True)
class Model:
    """Residual layers with biases, trained by SGD with momentum under a plain `jit`."""

    sharded: bool
    """With FSDP, each device has a share of each weight, and each pass gathers the whole."""
    scanned: bool = False
    layers: int = 16
    width: int = 512
    examples: int = 2048
    """On each device."""

    def initial(self) -> Any:
        random = np.random.default_rng(0)
        weights = random.normal(0, 0.2 * self.width**-0.5, (self.layers, self.width, self.width))
        stacked = weights.astype("f"), np.zeros((self.layers, self.width), "f")
        return stacked if self.scanned else list(zip(*stacked, strict=True))

    def layout(self) -> Any:
        specs = P(*[None] * self.scanned, "x" if self.sharded else None), P()
        return specs if self.scanned else [specs] * self.layers

    def loss(self, parameters: Any, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            return x + jnp.tanh(x @ own[0] + own[1]), None

        # As FSDP is used: the backward pass keeps no gathered weights, but repeats no product.
        policy = jax.checkpoint_policies.dots_saveable
        step = jax.checkpoint(layer, policy=policy) if self.sharded else layer
        if self.scanned:
            return jnp.mean(lax.scan(step, x, parameters)[0] ** 2)
        for own in parameters:
            x, _ = step(x, own)
        return jnp.mean(x**2)

    def step(self, state: Any, x: jax.Array) -> Any:
        parameters, momenta = state
        gradients = jax.grad(self.loss)(parameters, x)
        momenta = jax.tree.map(lambda old, new: 0.9 * old + new, momenta, gradients)
        return jax.tree.map(lambda old, change: old - 0.01 * change, parameters, momenta), momenta


def _repeated(program: Callable[..., Any], state: Any, *others: Any) -> Callable[[], Any]:
    def run() -> Any:
        nonlocal state
        state = program(state, *others)
        return state

    return run


def _bytes_sent() -> int:
    from jax_plugins import weft

    return sum(link["bytes_sent"] for rank in weft.status()["ranks"] for link in rank["links"])


def prepare_communication(size: int) -> None:
    """As quick as so many bytes can be: one all-reduce, in which each of a pair sends its size."""
    largest = functools.partial(lax.pmax, axis_name="x")
    mapped = jax.shard_map(largest, mesh=line(), in_specs=P("x"), out_specs=P("x"), check_vma=False)
    rows = np.arange(size // 4 * 2, dtype="f").reshape(2, -1)
    run = _repeated(jax.jit(mapped, donate_argnums=0), spread(rows, line(), P("x")))
    assert_shards(run(), rows[[1, 1]])
    _programs["communication"] = run


def prepare_step(model: Model) -> int:
    """Checks the step and its computation alone against stock JAX. Returns the bytes it sends."""
    parameters = model.initial()
    state = parameters, jax.tree.map(np.zeros_like, parameters)
    batch = np.random.default_rng(1).normal(size=(2 * model.examples, model.width)).astype("f")
    stock = jax.local_devices(backend="cpu")[0]

    def checked(run: Callable[[], Any], examples: np.ndarray) -> Callable[[], Any]:
        expected = jax.jit(model.step)(*jax.device_put((state, examples), stock))
        jax.tree.map(functools.partial(assert_shards, tolerance=1e-7), run(), expected)
        return run

    layout = model.layout(), model.layout()
    shardings = jax.tree.map(lambda spec: NamedSharding(line(), spec), layout)
    shares = jax.tree.map(lambda value, spec: spread(value, line(), spec), state, layout)
    step = jax.jit(model.step, donate_argnums=0, out_shardings=shardings)
    _programs["step"] = checked(
        _repeated(step, jax.tree.map(jnp.copy, shares), spread(batch, line(), P("x"))), batch
    )

    own = batch[: model.examples]
    whole, x = jax.tree.map(jnp.copy, jax.device_put((state, own), jax.local_devices()[0]))
    _programs["computation"] = checked(
        _repeated(jax.jit(model.step, donate_argnums=0), whole, x), own
    )
    before = _bytes_sent()
    jax.block_until_ready(_programs["step"]())
    return _bytes_sent() - before


def part(name: str) -> Callable[[int], Any]:
    """A case for `programs.load`."""

    def run(steps: int) -> Any:
        for _ in range(steps - 1):
            _programs[name]()
        return _programs[name]()

    return run
