"""A sum over every device of the job. Run it with `weft-run -n 2 examples/hello.py`."""

import jax
import jax.numpy as jnp

jax.distributed.initialize()

mesh = jax.make_mesh((jax.device_count(),), ("x",))
with jax.set_mesh(mesh):
    # Each device holds 100 of these numbers.
    numbers = jnp.arange(100 * jax.device_count(), out_sharding=jax.P("x"))
    total = numbers.sum()

print(
    f"process {jax.process_index()} has {jax.local_device_count()} of {jax.device_count()} "
    f"{jax.default_backend()} devices; the sum is {total}"
)
