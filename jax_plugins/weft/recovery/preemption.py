"""Stands in for JAX's preemption manager, behind `reached_preemption_sync_point`."""

import contextlib
import signal
import threading

from weft_coordinator import coordinator_pb2 as pb


class Preemption:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._known = pb.Preemption()
        self._latest_step = -1
        self._is_preempted = False

    def initialize(self, _: object) -> None:
        def note(*_: object) -> None:
            self._is_preempted = True

        with contextlib.suppress(ValueError):  # Only the main thread can set a handler.
            signal.signal(signal.SIGTERM, note)

    def shutdown(self) -> None:
        with self._changed:
            self._known = pb.Preemption()
            self._changed.notify_all()

    def reached_sync_point(self, step: int) -> bool:
        with self._changed:
            # The coordinator waits only for live processes, and the session only so long for it.
            self._changed.wait_for(self._is_settled)
            self._latest_step = int(step)
            return self._latest_step in self._known.steps

    def hear(self, known: pb.Preemption, reply: pb.Beat) -> None:
        with self._changed:
            self._known, reply.preempted = known, self._is_preempted
            if not self._is_settled():
                reply.notice, reply.step = known.notices, self._latest_step
            self._changed.notify_all()

    def _is_settled(self) -> bool:
        return len(self._known.steps) == self._known.notices
