"""Trains a small transformer, data-parallel, and carries on when processes die. No checkpoint.

    pip install "jax-weft[examples]"
    weft-run -n 3 --max-replacements 5 examples/train_through_losses.py --steps 5000

Kill any of the processes. The others go on without it, and then heal its replacement.
"""

import argparse
import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.experimental.multihost_utils import live_devices
from jax.sharding import Mesh, NamedSharding
from train_transformer import BATCH, HEADS, LENGTH, VOCABULARY, Trainer, Transformer

from jax_plugins.weft import catch_up, prepare_catch_up


def make_trainer(width, layers):
    return Trainer(Transformer(width, layers), optax.adamw(3e-3))


def make_mesh(devices):
    return Mesh(devices, ("data",))


def initial_state(trainer):
    """The same in every process, and made alone: a replacement has no peers until its block."""
    return jax.jit(lambda: nn.unbox(trainer.annotated_state()))()


def batch(step, mesh):
    """A step's sequences and their weights. Rows with no weight make it divide among any mesh."""
    random = np.random.default_rng(step)
    start, stride = random.integers(VOCABULARY, size=(BATCH, 1)), random.integers(1, 4, (BATCH, 1))
    tokens = ((start + stride * np.arange(LENGTH + 1)) % VOCABULARY).astype(np.int32)
    padding = -BATCH % mesh.size
    weights = np.pad(np.full(BATCH, 1 / BATCH, np.float32), (0, padding))
    sharding = NamedSharding(mesh, jax.P("data"))
    return [
        jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        for whole in (np.pad(tokens, [(0, padding), (0, 0)]), weights)
    ]


@functools.partial(jax.jit, static_argnums=0)
def train_step(trainer, state, tokens, weights):
    """It donates nothing, since the old state is needed if the step fails."""

    def loss_of(params):
        logits = trainer.model.apply(params, tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(axis=1) @ weights

    loss, gradients = jax.value_and_grad(loss_of)(state["params"])
    updates, optimizer = trainer.optimizer.update(gradients, state["optimizer"], state["params"])
    new = {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}
    # Only what every device holds whole survives a loss.
    whole = NamedSharding(jax.typeof(tokens).sharding.mesh, jax.P())
    return jax.lax.with_sharding_constraint((new, loss), whole)


def compile_ahead(trainer, state):
    """For all devices, and for the loss of each other process.

    That is two compiles, since weft reuses a program for any devices as many. The other meshes only
    spare JAX some bookkeeping at the moment of a loss.
    """
    others = set(range(jax.process_count())) - {jax.process_index()}
    for lost in [None, *others]:
        mesh = make_mesh([device for device in jax.devices() if device.process_index != lost])
        like = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, jax.P()))
        shapes = jax.tree.map(lambda x, like=like: like(x.shape, x.dtype), state)
        train_step.lower(trainer, shapes, *batch(0, mesh)).compile()
        prepare_catch_up(mesh)


def print_step(step, devices, loss):
    print(f"step {step} on {len(devices)} devices: loss {float(loss):.5f}", flush=True)


def train(trainer, state, steps, on_commit=print_step):
    """The last block runs no step. In it, a process that has only just joined learns the result."""
    step = 0
    while True:
        try:
            with live_devices(jax.devices()) as devices:
                mesh = make_mesh(devices)
                state, step = catch_up(state, step, mesh)
                if step < steps:
                    new = jax.block_until_ready(train_step(trainer, state, *batch(step + 1, mesh)))
        except Exception as error:
            print(f"step {step + 1} failed, and will be tried again: {error}", flush=True)
        else:
            if step >= steps:
                return state
            (state, loss), step = new, step + 1
            on_commit(step, devices, loss)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args(arguments)
    if options.width % HEADS:
        parser.error(f"--width must be a multiple of the {HEADS} heads")

    trainer = make_trainer(options.width, options.layers)
    state = initial_state(trainer)
    compile_ahead(trainer, state)
    train(trainer, state, options.steps)


if __name__ == "__main__":
    jax.config.update("jax_enable_recoverability", True)
    jax.distributed.initialize()
    main()
