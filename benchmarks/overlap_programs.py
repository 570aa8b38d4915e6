"""Training steps whose communication can hide behind their computation, and each of the two alone."""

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

    @property
    def bytes_sent(self) -> int:
        """By each of two devices."""
        return self.layers * self.width**2 * (6 if self.sharded else 4)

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


def _communication(model: Model) -> Callable[[], Any]:
    """The least that the step needs: its bytes in one all-reduce, which on a pair sends its size."""
    total = jax.shard_map(
        lambda x: lax.pmax(x, "x"), mesh=line(), in_specs=P("x"), out_specs=P("x"), check_vma=False
    )
    rows = np.arange(model.bytes_sent // 2, dtype="f").reshape(2, -1)
    run = _repeated(jax.jit(total, donate_argnums=0), spread(rows, line(), P("x")))
    assert_shards(run(), rows[[1, 1]])
    return run


def prepare(model: Model) -> None:
    """Checks the step and its computation alone against stock JAX, on two devices."""
    parameters = model.initial()
    state = parameters, jax.tree.map(np.zeros_like, parameters)
    batch = np.random.default_rng(1).normal(size=(2 * model.examples, model.width)).astype("f")
    stock = jax.local_devices(backend="cpu")[0]

    def checked(run: Callable[[], Any], examples: np.ndarray) -> Callable[[], Any]:
        expected = jax.jit(model.step)(*jax.device_put((state, examples), stock))
        jax.tree.map(functools.partial(assert_shards, tolerance=1e-6), run(), expected)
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
    _programs["communication"] = _communication(model)


def choose(name: str) -> Callable[[int], Any]:
    """A case for `programs.prepare`."""

    def run(steps: int) -> None:
        for _ in range(steps):
            jax.block_until_ready(_programs[name]())

    return run
