"""Heat spreading through a plate, of which each device holds a strip.

    weft-run -n 2 examples/halo_exchange.py

Before each step, a device swaps its first and last rows (the halo) with its neighbours. The loop is
one compiled program, so Python takes no part in the exchanges.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def step(strip):
    """One explicit step of the heat equation. Beyond the plate's edges the temperature is 0."""
    down = [(i, i + 1) for i in range(lax.axis_size("rows") - 1)]
    up = [(target, source) for source, target in down]
    # A device that nobody sends to gets zeros, which is just what the two outer edges need.
    above = lax.ppermute(strip[-1:], "rows", down)
    below = lax.ppermute(strip[:1], "rows", up)
    padded = jnp.pad(jnp.concatenate([above, strip, below]), ((0, 0), (1, 1)))
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return strip + 0.2 * (around - 4 * strip)


def solve(plate, steps):
    """Takes the same NumPy array on every process, and returns an array split over all devices."""
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    strips = jax.P("rows")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=strips, out_specs=strips)
    def run(strip):
        return lax.fori_loop(0, steps, lambda _, strip: step(strip), strip)

    sharding = jax.NamedSharding(mesh, strips)
    return run(jax.make_array_from_callback(plate.shape, sharding, lambda rows: plate[rows]))


def hot_square(size):
    plate = np.zeros((size, size), np.float32)
    plate[size // 4 : -size // 4, size // 4 : -size // 4] = 100
    return plate


def main():
    plate, steps = hot_square(64 * jax.device_count()), 1000
    result = solve(plate, steps)
    # These are collectives too, so every process computes them, though only one prints.
    hottest, heat = float(result.max()), float(result.sum())
    if jax.process_index() == 0:
        print(f"after {steps} steps: hottest {hottest:.2f}, {heat / plate.sum():.2%} of the heat")


if __name__ == "__main__":
    jax.distributed.initialize()
    main()
