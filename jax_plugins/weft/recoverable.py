"""Import this before `jax.distributed.initialize`, under any launcher but weft-run.

A program that sets `jax_enable_recoverability` then talks only to the coordinator that
WEFT_COORDINATOR names, and so outlives process 0 too. Any other program is left as it is.
"""

from jax_plugins.weft.recovery import starting

starting.prepare()
