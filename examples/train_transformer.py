"""Trains a small transformer with FSDP and tensor parallelism, and resumes from its checkpoint.

    pip install "jax-weft[examples]"
    weft-run -n 4 --max-restarts 3 examples/train_transformer.py --checkpoints /shared/run1

Nothing here is specific to weft. Every process must see the same checkpoint folder.
"""

import argparse
import dataclasses
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding

VOCABULARY, LENGTH, HEADS, BATCH = 32, 16, 4, 16


def dense(features, axes):
    """A linear layer whose weights are split over these two axes of the mesh."""
    initializer = nn.with_partitioning(nn.initializers.lecun_normal(), axes)
    return nn.Dense(features, use_bias=False, kernel_init=initializer)


class Block(nn.Module):
    """Each half splits its first layer by columns and its second by rows over `tensor`.

    Every weight is also split over `fsdp`, and the compiler gathers it where it is used.
    """

    @nn.compact
    def __call__(self, x):
        batch, length, width = x.shape
        qkv = dense(3 * width, ("fsdp", "tensor"))(nn.RMSNorm()(x))
        q, k, v = jnp.split(qkv.reshape(batch, length, HEADS, -1), 3, axis=-1)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense(width, ("tensor", "fsdp"))(attended.reshape(x.shape))
        hidden = nn.gelu(dense(4 * width, ("fsdp", "tensor"))(nn.RMSNorm()(x)))
        return x + dense(width, ("tensor", "fsdp"))(hidden)


class Transformer(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens):
        x = dense(self.width, ("tensor", "fsdp"))(jax.nn.one_hot(tokens, VOCABULARY))
        x += self.param("positions", nn.initializers.zeros, (LENGTH, self.width))
        for _ in range(self.layers):
            x = Block()(x)
        return dense(VOCABULARY, ("fsdp", "tensor"))(nn.RMSNorm()(x))


def batch(step, mesh):
    """Sequences that count in strides of 1 to 3. A step's batch is the same after a restart."""
    random = np.random.default_rng(step)
    start, stride = random.integers(VOCABULARY, size=(BATCH, 1)), random.integers(1, 4, (BATCH, 1))
    tokens = ((start + stride * np.arange(LENGTH + 1)) % VOCABULARY).astype(np.int32)
    # Each process is asked only for the rows that its own devices hold.
    sharding = NamedSharding(mesh, jax.P("fsdp"))
    return jax.make_array_from_callback(tokens.shape, sharding, lambda rows: tokens[rows])


def make_mesh(tensor):
    """Neighbouring devices, which share a process or a host, form the busier `tensor` axis."""
    return Mesh(np.reshape(jax.devices(), (-1, tensor)), ("fsdp", "tensor"))


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


@dataclasses.dataclass(frozen=True)
class Trainer:
    model: nn.Module
    optimizer: optax.GradientTransformation

    def annotated_state(self):
        params = self.model.init(jax.random.key(0), jnp.zeros((1, LENGTH), jnp.int32))
        return {"params": params, "optimizer": self.optimizer.init(params)}

    def layout(self, mesh):
        """The shape and sharding of each array in the state. Nothing is allocated."""
        annotated = jax.eval_shape(self.annotated_state)
        shardings = nn.get_sharding(annotated, mesh)
        return jax.tree.map(lambda x, s: x.update(sharding=s), nn.unbox(annotated), shardings)

    def loss(self, params, tokens):
        logits = self.model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(self, state, tokens):
        loss, gradients = jax.value_and_grad(self.loss)(state["params"], tokens)
        updates, optimizer = self.optimizer.update(gradients, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": optimizer}, loss


def train(trainer, mesh, checkpoints, steps, save_every):
    layout = trainer.layout(mesh)
    shardings = jax.tree.map(lambda x: x.sharding, layout)
    if done := checkpoints.latest_step() or 0:
        state = checkpoints.restore(done, args=ocp.args.StandardRestore(layout))
        say(f"resumed after step {done}")
    else:
        state = jax.jit(lambda: nn.unbox(trainer.annotated_state()), out_shardings=shardings)()

    train_step = jax.jit(trainer.step, out_shardings=(shardings, None), donate_argnums=0)
    for step in range(done + 1, steps + 1):
        state, loss = train_step(state, batch(step, mesh))
        say(f"step {step}: loss {float(loss):.5f}")
        if step % save_every == 0 or step == steps:
            checkpoints.save(step, args=ocp.args.StandardSave(state))


def evaluate(trainer, mesh, checkpoints):
    """A checkpoint holds whole arrays, so any mesh can read it."""
    restore = ocp.args.StandardRestore(trainer.layout(mesh))
    state = checkpoints.restore(checkpoints.latest_step(), args=restore)
    loss = jax.jit(trainer.loss)(state["params"], batch(0, mesh))
    say(f"restored onto {dict(mesh.shape)}: loss {float(loss):.5f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoints", type=Path, default="checkpoints", help="a shared folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=25)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tensor", type=int, help="devices on the tensor axis (default: 2)")
    options = parser.parse_args(arguments)
    count = jax.device_count()
    tensor = options.tensor or min(count, 2)
    if BATCH % count or count % tensor or options.width % max(count, HEADS):
        parser.error(
            f"the batch ({BATCH}) and --width must be multiples of the {count} devices, --width "
            f"also of the {HEADS} heads, and the devices a multiple of --tensor"
        )

    trainer = Trainer(Transformer(options.width, options.layers), optax.adamw(3e-3))
    policy = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
    with ocp.CheckpointManager(options.checkpoints.resolve(), options=policy) as checkpoints:
        train(trainer, make_mesh(tensor), checkpoints, options.steps, options.save_every)
        evaluate(trainer, make_mesh(1 if tensor > 1 else count), checkpoints)


if __name__ == "__main__":
    jax.distributed.initialize()
    main()
