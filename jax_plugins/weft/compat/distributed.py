"""JAX's own distributed service."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

from jax._src import dispatch, distributed

from jax_plugins.weft.compat import patches

_is_wefts_alone = False


def coordinator_address() -> str | None:
    return distributed.global_state.coordinator_address


def process_count() -> int:
    return distributed.global_state.num_processes


def keep_from_other_backends(keep: bool) -> None:
    """They would wait for every process as they open, and jaxlib takes no stand-in for a client."""
    global _is_wefts_alone
    _is_wefts_alone = keep


@contextlib.contextmanager
def opening_another_backend() -> Iterator[None]:
    state = distributed.global_state
    before = state.client, state.process_id, state.num_processes
    if _is_wefts_alone:
        state.client, state.process_id, state.num_processes = None, 0, 1
    try:
        yield
    finally:
        state.client, state.process_id, state.num_processes = before


def put_in_store(key: str, value: str) -> None:
    """Where weft's client would find it. jaxlib puts the plugin's name before a plugin's keys."""
    if client := distributed.global_state.client:
        client.key_value_set(f"weft:{key}", value)


def intercept_shutdown(replacement: Callable[[Callable[[], None]], None]) -> None:
    """Calls `replacement(original)` for jax.distributed.shutdown(), which also runs at exit."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: replacement(lambda: original(*args, **kwargs))

    patches.wrap("jax._src.distributed.global_state.shutdown", wrap)


def skip_shutdown_barrier() -> None:
    """Leaves JAX's client and service running until the process ends.

    Shutting them down, or destroying them, waits for every other process, and aborts after 300 s.
    """
    state = distributed.global_state
    for name in ("preemption_sync_manager", "client", "service"):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(state, name)))
        setattr(state, name, None)


def forget_pending_effects() -> None:
    """Keeps JAX from raising a failed launch's error at exit, which would skip its shutdown."""
    dispatch.runtime_tokens.clear()
