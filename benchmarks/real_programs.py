"""Whole programs, as their users write them. The partitioner places every collective.

Each is the same problem on any number of devices.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import programs
from arrays import line, spread
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from programs import Steps

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))


def latest() -> list[np.ndarray]:
    """The arrays that the latest run returned, each whole."""
    from library_programs import whole

    return jax.tree.leaves(whole(programs.latest()))


def _weights(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A matrix that keeps the scale of what it multiplies. Its rows are windows on one vector, so
    that a process writes only the shards that it holds."""
    values = random.normal(0, shape[0] ** -0.5, sum(shape) - 1).astype("f")
    return np.lib.stride_tricks.sliding_window_view(values, shape[1])


def ground_state(side: int, samples: int) -> Steps:
    """NetKet's variational Monte Carlo with stochastic reconfiguration, for the transverse-field
    Ising model on a square lattice. Importing NetKet turns on 64-bit types for the process."""
    import netket as nk

    graph = nk.graph.Square(side)
    spins = nk.hilbert.Spin(0.5, graph.n_nodes)
    ising = nk.operator.IsingJax(spins, graph, h=3.0)
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=32)
    state = nk.vqs.MCState(sampler, nk.models.RBM(), n_samples=samples, seed=1, sampler_seed=2)
    reconfiguration = nk.optimizer.SR(diag_shift=0.01, solver_restart=True)
    driver = nk.driver.VMC(
        ising, nk.optimizer.Sgd(0.01), variational_state=state, preconditioner=reconfiguration
    )
    initial = state.parameters

    def run(steps: int) -> Any:
        # Or a difference in rounding would in time send some chain another way on some side.
        state.parameters = initial
        driver.run(steps, show_progress=False)
        return driver.energy.mean, state.parameters

    # A second step compiles again, for the shardings that the first gave its results.
    run(1)
    assert len(state.samples.sharding.device_set) == jax.device_count()
    return run


def phase_field(side: int, duration: float) -> Steps:
    """diffrax solves the Allen-Cahn equation on a periodic grid, whose rows are split over the
    devices, with adaptive steps. Each of our steps is a whole solve."""
    import diffrax

    def slope(t: jax.Array, u: jax.Array, _: None) -> jax.Array:
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        return around - 4 * u + u - u**3

    @jax.jit
    def solve(start: jax.Array) -> jax.Array:
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        term, solver = diffrax.ODETerm(slope), diffrax.Tsit5()
        return diffrax.diffeqsolve(
            term, solver, 0, duration, 0.01, start, stepsize_controller=controller
        ).ys[0]

    noise = np.random.default_rng(0).uniform(-1, 1, (side, side)).astype("f")
    start = spread(noise, line(), P("x"))

    def run(steps: int) -> Any:
        for _ in range(steps):
            field = solve(start).block_until_ready()
        return field

    return run


def _decode(weights: Any, caches: Any, token: jax.Array, position: jax.Array) -> Any:
    x, updated = weights["tokens"][token] + weights["positions"][position], []
    for layer, cache in zip(weights["layers"], caches, strict=True):
        heads, length = cache.shape[1:3]
        qkv = (jax.nn.standardize(x) @ layer["qkv"]).reshape(heads, 3, 1, -1).swapaxes(0, 1)
        keys, values = cache = lax.dynamic_update_slice_in_dim(cache, qkv[1:], position, 2)
        scores = jnp.einsum("hqd,hkd->hqk", qkv[0], keys) / keys.shape[-1] ** 0.5
        attention = jax.nn.softmax(scores, where=jnp.arange(length) <= position)
        x += (attention @ values).ravel() @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
        updated.append(cache)
    logits = jax.nn.standardize(x) @ weights["head"]
    return updated, logits.argmax(), logits


def decoding(layers: int, width: int, vocabulary: int) -> Steps:
    """Greedy decoding of one sequence by a GPT with random weights and a cache of 256 positions.
    Heads, hidden units and logits are split over the devices. A step is a token."""
    random, mesh, length = np.random.default_rng(0), line(), 256
    by_rows, by_columns = P("x"), P(None, "x")

    def matrix(rows: int, columns: int, spec: P) -> jax.Array:
        return spread(_weights(random, (rows, columns)), mesh, spec)

    weights = {
        "tokens": matrix(vocabulary, width, P()),
        "positions": matrix(length, width, P()),
        "layers": [
            {
                "qkv": matrix(width, 3 * width, by_columns),
                "out": matrix(width, width, by_rows),
                "up": matrix(width, 4 * width, by_columns),
                "down": matrix(4 * width, width, by_rows),
            }
            for _ in range(layers)
        ],
        "head": matrix(width, vocabulary, by_columns),
    }
    empty = np.zeros((2, width // 64, length, 64), "f")
    caches = [jnp.copy(spread(empty, mesh, by_columns)) for _ in range(layers)]
    shardings = tuple(NamedSharding(mesh, spec) for spec in (by_columns, P(), by_rows))
    decode = jax.jit(_decode, donate_argnums=1, out_shardings=shardings)
    first = spread(np.zeros((), np.int32), mesh, P())

    def run(steps: int) -> Any:
        nonlocal caches
        token, text = first, []
        for position in range(steps):
            caches, token, logits = decode(weights, caches, token, np.int32(position))
            text.append(int(token))  # As a server does, to send it on.
        return np.array(text), logits

    return run


def transformer(width: int, layers: int, fsdp: bool) -> Steps:
    """The training step of examples/train_transformer.py, with FSDP or tensor parallelism."""
    import optax
    import train_transformer as example

    trainer = example.Trainer(example.Transformer(width, layers), optax.adamw(1e-4))
    mesh = example.make_mesh(1 if fsdp else jax.device_count())
    layout, random = trainer.layout(mesh), np.random.default_rng(0)
    shardings = jax.tree.map(lambda x: x.sharding, layout)

    def initial(x: Any) -> np.ndarray:
        return _weights(random, x.shape) if x.ndim == 2 else np.ones(x.shape, x.dtype)

    @functools.partial(jax.jit, out_shardings=shardings)
    def begin(params: Any) -> Any:
        return {"params": params, "optimizer": trainer.optimizer.init(params)}

    params = jax.tree.map(lambda x: spread(initial(x), mesh, x.sharding.spec), layout["params"])
    state, done = begin(params), 0
    step = jax.jit(trainer.step, out_shardings=(shardings, None), donate_argnums=0)

    def run(steps: int) -> Any:
        nonlocal state, done
        for _ in range(steps):
            state, loss = step(state, example.batch(done, mesh))
            loss.block_until_ready()
            done += 1
        return loss

    return run
