"""Finds out, through JAX's key-value store, which of the job's traces belong to one run.

No process waits for another, since any of them may trace alone. A trace joins the earliest run
that has none by this process's id, and that is under way or has only just ended. Or it begins one.
"""

import contextlib
import dataclasses
import itertools
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from jax._src import distributed

from jax_plugins.weft.errors import log

_T = TypeVar("_T")
# How long after a run's first trace has ended another can still join it.
_LATE_SECONDS = 10.0
_STORE_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Run:
    name: str
    number: int = -1
    client: Any = None


_latest = Run("")


def _key(number: int, what: str) -> str:
    return f"weft/profiles/{number}/{what}"


def _get(client: Any, key: str) -> str | None:
    try:
        return client.key_value_try_get(key)
    except RuntimeError as error:
        if not str(error).startswith("NOT_FOUND"):
            raise
        return None


def _set_if_absent(client: Any, key: str, value: str) -> str:
    """Returns the value that the key then has."""
    try:
        client.key_value_set(key, value)
    except RuntimeError:
        return client.key_value_try_get(key)
    return value


def _find(client: Any, process: int, now: str) -> Run:
    run = _latest if _latest.client is client else Run("")
    token = secrets.token_hex(8)
    for number in itertools.count(run.number + 1):
        name = f"{now}_{number}" if run.name.startswith(now) else now
        run = Run(_set_if_absent(client, _key(number, "name"), name), number, client)
        ended = _get(client, _key(number, "ended"))
        is_open = ended is None or time.time() - float(ended) < _LATE_SECONDS
        if is_open and _set_if_absent(client, _key(number, f"process{process}"), token) == token:
            break
    return run


def _ask_store(ask: Callable[[], _T]) -> _T | None:
    """None if the store is gone or silent, which must not cost the program its profile."""
    answers: list[_T] = []

    def work() -> None:
        with contextlib.suppress(RuntimeError):
            answers.append(ask())

    thread = threading.Thread(target=work, name="weft-profile", daemon=True)
    thread.start()
    thread.join(_STORE_SECONDS)
    return answers[0] if answers else None


def join() -> Run:
    """The run of a trace that is about to start. Its name is a time, in jaxlib's format."""
    global _latest
    state, now = distributed.global_state, time.strftime("%Y_%m_%d_%H_%M_%S")
    if run := _ask_store(lambda: _find(state.client, state.process_id, now)):
        _latest = run
        return run
    log.warning(
        "process %d will save its profile as a run of its own, since the job's coordinator did not "
        "answer.",
        state.process_id,
    )
    return Run(now)


def leave(run: Run) -> None:
    if run.client is not None and run.client is distributed.global_state.client:
        _ask_store(lambda: _set_if_absent(run.client, _key(run.number, "ended"), str(time.time())))
