"""How process 0 tells the others where to join, and hears of those that can't.

Both go through JAX's key-value store.
"""

import collections
import dataclasses
import json
import socket
import time
from collections.abc import Callable

from jax_plugins.weft import _native
from jax_plugins.weft.errors import WeftError, log

_WARNING_SECONDS = 30
# The store's wait can't be interrupted, so it is taken in pieces.
_PIECE_MS = 1000
_GLANCE_MS = 50
# Every version uses these keys, so that a job of mixed versions can be told so.
_INFO_KEY, _FAILURE_KEY = "weft/invitation/{}", "weft/apology/{}"

# JAX may close its backends and open them again. Keys can't be reused.
_openings: collections.Counter[int] = collections.Counter()


@dataclasses.dataclass
class BootstrapInfo:
    """From process 0. Its fields are sent by name, so they keep their names."""

    job: str = ""
    host: str = ""  # Process 0's address.
    coordinator: str = ""
    embedded: bool = False  # The coordinator runs in process 0.
    token: str = dataclasses.field(default="", repr=False)  # Empty if it came from WEFT_TOKEN.
    tls: bool = False  # A process whose own setting differs goes no further.
    failure: str = ""  # Why process 0 could not start.


@dataclasses.dataclass
class StartupFailure:
    """From a process other than 0 that could not start."""

    index: int
    host: str
    reason: str


def decline(put: Callable[[str, str], None], index: int) -> None:
    """For a process that is ending. If it has never begun to join, it says that it won't."""
    if _openings[index]:
        return
    host = socket.gethostname()
    why = "it ended without using a device. Every process must use the weft backend."
    if index == 0:
        info = BootstrapInfo(failure=f"({host}) {why}")
        put(_INFO_KEY.format(1), json.dumps(dataclasses.asdict(info)))
    else:
        put(
            _FAILURE_KEY.format(1),
            json.dumps(dataclasses.astuple(StartupFailure(index, host, why))),
        )


class BootstrapStore:
    def __init__(self, store: _native.Store, process_index: int) -> None:
        self._store = store
        _openings[process_index] += 1
        self._info_key = _INFO_KEY.format(_openings[process_index])
        self._failure_key = _FAILURE_KEY.format(_openings[process_index])

    def put_info(self, info: BootstrapInfo) -> None:
        self._store.put(self._info_key, json.dumps(dataclasses.asdict(info)))

    def put_failure(self, failure: StartupFailure) -> None:
        """The store keeps only the first, and raises RuntimeError for the rest."""
        self._store.put(self._failure_key, json.dumps(dataclasses.astuple(failure)))

    def first_failure(self) -> StartupFailure | None:
        try:
            return StartupFailure(*json.loads(self._store.get(self._failure_key, _GLANCE_MS)))
        except RuntimeError:
            return None

    def wait_for_info(self, timeout: float) -> BootstrapInfo:
        start = time.monotonic()
        next_warning = _WARNING_SECONDS
        while True:
            asked = time.monotonic()
            try:
                posted = json.loads(self._store.get(self._info_key, _PIECE_MS))
                break
            except RuntimeError as error:
                if time.monotonic() - asked < _PIECE_MS / 2000:
                    raise WeftError(f"cannot read JAX's store in process 0: {error}") from None
            waited = time.monotonic() - start
            if waited > timeout:
                raise WeftError(
                    f"process 0 never joined in {timeout:g} s. Every process must use the weft "
                    "backend; if it is only slow to start, raise WEFT_TIMEOUT."
                )
            if waited > next_warning:
                log.warning("after %d s, still waiting for process 0 to join", next_warning)
                next_warning += _WARNING_SECONDS
        # Another version may post other fields. The coordinator is the one to refuse it.
        known = {field.name for field in dataclasses.fields(BootstrapInfo)}
        info = BootstrapInfo(**{key: value for key, value in posted.items() if key in known})
        if info.failure:
            raise WeftError(f"process 0 could not start: {info.failure}")
        return info
