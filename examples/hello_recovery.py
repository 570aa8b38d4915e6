"""Adds up the number of live devices at each step, and goes on when processes die.

weft-run -n 3 --max-replacements 5 examples/hello_recovery.py [STEPS]
"""

import os
import sys
import time

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import live_devices

from jax_plugins.weft import catch_up

jax.config.update("jax_enable_recoverability", True)
jax.distributed.initialize()
print(f"process {jax.process_index()} has started, with pid {os.getpid()}")

steps = int(sys.argv[1]) if sys.argv[1:] else 10_000
total, step = jnp.int32(0), 0
while step < steps:
    try:
        with live_devices(jax.devices()) as devices:
            mesh = jax.make_mesh((len(devices),), ("i",), devices=devices)
            total, step = catch_up(total, step, mesh)
            with jax.set_mesh(mesh):
                new = total + jnp.ones(len(devices), int, out_sharding=jax.P("i")).sum()
    except Exception as error:
        print(f"step {step + 1} failed: {error}")
    else:
        total, step = new, step + 1
        print(f"step {step} on {len(devices)} devices: total {total}")
        time.sleep(0.2)
