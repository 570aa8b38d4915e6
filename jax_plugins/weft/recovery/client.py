"""Stands in for jaxlib's DistributedRuntimeClient, whose methods and arguments these are."""

import itertools
import threading
from collections.abc import Sequence

import jax

from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.recovery.attendance import Attendance
from weft_coordinator import CoordinatorError
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import MAX_REQUEST_BYTES

_Request = pb.StoreRequest
# The rest of a request is for its other fields.
_MOST_BYTES = MAX_REQUEST_BYTES - 1024


class Client:
    def __init__(self, attendance: Attendance) -> None:
        self._attendance = attendance
        self.preemption = attendance.preemption
        self._serials = itertools.count(1)
        self._unanswered: set[int] = set()
        self._lock = threading.Lock()

    def connect(self) -> None:
        self._attendance.open()

    def shutdown(self) -> None:
        self._attendance.finish()

    def get_live_nodes(self, process_ids: Sequence[int]) -> dict[int, int]:
        jax.devices()
        if self._attendance.blocks is None:
            raise WeftError("live_devices needs weft's backend in this job, and it is not open.")
        return self._attendance.blocks.meet(process_ids)

    def wait_at_barrier(
        self, barrier_id: str, timeout_in_ms: int, process_ids: Sequence[int] | None = None
    ) -> None:
        request = _Request(kind=_Request.BARRIER, key=barrier_id, processes=process_ids)
        self._call(request, timeout_in_ms)

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str:
        return self.blocking_key_value_get_bytes(key, timeout_in_ms).decode()

    def blocking_key_value_get_bytes(self, key: str, timeout_in_ms: int) -> bytes:
        return self._call(_Request(kind=_Request.GET, key=key), timeout_in_ms).value

    def key_value_try_get(self, key: str) -> str:
        return self.key_value_try_get_bytes(key).decode()

    def key_value_try_get_bytes(self, key: str) -> bytes:
        return self._call(_Request(kind=_Request.GET, key=key)).value

    def key_value_dir_get(self, key: str) -> list[tuple[str, str]]:
        return [(name, value.decode()) for name, value in self.key_value_dir_get_bytes(key)]

    def key_value_dir_get_bytes(self, key: str) -> list[tuple[str, bytes]]:
        return sorted(self._call(_Request(kind=_Request.LIST, key=key)).entries.items())

    def key_value_set(self, key: str, value: str, allow_overwrite: bool = False) -> None:
        self.key_value_set_bytes(key, value.encode(), allow_overwrite)

    def key_value_set_bytes(self, key: str, value: bytes, allow_overwrite: bool = False) -> None:
        self._call(_Request(kind=_Request.SET, key=key, value=value, overwrite=allow_overwrite))

    def key_value_increment(self, key: str, increment: int) -> int:
        request = _Request(kind=_Request.INCREMENT, key=key, increment=increment)
        return int(self._call(request).value)

    def key_value_delete(self, key: str) -> None:
        self._call(_Request(kind=_Request.DELETE, key=key))

    def _call(self, request: pb.StoreRequest, timeout_in_ms: int | None = None) -> pb.StoreReply:
        self._attendance.refuse_forked_child()
        if request.ByteSize() > _MOST_BYTES:
            raise jax.errors.JaxRuntimeError(
                f"RESOURCE_EXHAUSTED: weft: in a recoverable job, a key and its value may have "
                f"{_MOST_BYTES} bytes, and {request.key[:100]} has more. Split it."
            )
        blocks = self._attendance.blocks
        request.in_block = blocks is not None and blocks.is_inside()
        if timeout_in_ms is not None:
            request.timeout_seconds = max(timeout_in_ms, 0) / 1000
            if blocks and not request.in_block and (view := blocks.view_of_offshoot()):
                request.view.CopyFrom(view)
        with self._lock:
            request.serial = next(self._serials)
            self._unanswered.add(request.serial)
            request.answered = min(self._unanswered)
        try:
            reply = self._attendance.session.store(request)
        except CoordinatorError as error:
            raise jax.errors.JaxRuntimeError(f"UNAVAILABLE: weft: {error}") from None
        finally:
            with self._lock:
                self._unanswered.remove(request.serial)
        if reply.error:
            raise jax.errors.JaxRuntimeError(reply.error)
        return reply
