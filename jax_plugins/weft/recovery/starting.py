"""Chooses, in `jax.distributed.initialize`, between JAX's own service and weft's coordinator."""

import functools
import itertools
import os
from typing import TYPE_CHECKING

from jax_plugins.weft import compat, settings
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.launch import reporting

if TYPE_CHECKING:
    from jax_plugins.weft.compat.initializing import Call
    from jax_plugins.weft.recovery.client import Client

_calls = itertools.count()


@functools.cache
def prepare() -> None:
    if problem := compat.why_unsupported(["initializing", "table", "backends"]):
        raise WeftError(problem)
    from jax_plugins.weft.compat import initializing

    initializing.intercept(_takes_over, _make_client)


def _coordinator() -> str | None:
    return settings.read().coordinator or os.environ.get("WEFT_RUN_COORDINATOR")


def _takes_over(call: "Call") -> bool:
    from jax_plugins.weft.compat import registration

    if call.is_recoverable and call.count == 1:
        return False
    takes_over = call.is_recoverable and bool(_coordinator()) and registration.will_be_default()
    reporting.tell("joining", recoverable=takes_over)
    return takes_over


def _make_client(call: "Call") -> "Client":
    from jax_plugins.weft.recovery.attendance import Attendance
    from jax_plugins.weft.recovery.client import Client

    if call.wants_tls:
        raise WeftError(
            "a recoverable job doesn't use JAX's own service, so it can't have that service's "
            "mutual TLS. Leave out the mtls settings, and set WEFT_TOKEN and WEFT_TLS=on."
        )
    chosen = settings.read()
    # A program may shut down and begin another job, while the first is still ending.
    name = f"{os.environ.get('WEFT_RUN_JOB') or call.address}/{next(_calls)}"
    return Client(Attendance(_coordinator() or "", chosen.token or "", name, call))
