"""Joining a recoverable job, when its backend opens."""

import time
from collections.abc import Callable, Sequence

from jax_plugins.weft import _native
from jax_plugins.weft.compat import distributed, initializing
from jax_plugins.weft.drivers.driver import Driver
from jax_plugins.weft.errors import log
from jax_plugins.weft.job import joining, lifecycle
from jax_plugins.weft.job.applicant import Applicant
from jax_plugins.weft.recovery import attendance
from jax_plugins.weft.recovery.attendance import Attendance
from jax_plugins.weft.settings import Settings
from weft_coordinator import Client, CoordinatorError
from weft_coordinator import coordinator_pb2 as pb

_POLL = 0.25
_LEAST_WAIT_FOR_OTHERS = 1800.0


class Joiner:
    """As job.joining.Joiner. It has a `store` only if JAX's own service is running after all,
    since the program was not prepared in time."""

    def __init__(self, store: _native.Store | None, applicant: Applicant, count: int) -> None:
        self._applicant = applicant
        self._by_store = joining.Joiner(store, applicant, count) if store else None

    def join(
        self, settings: Settings, driver: Driver, chips: Sequence[str]
    ) -> tuple[_native.Node, pb.Topology]:
        own = attendance.current
        # JAX may close its backends and open them again.
        if own is None or (epochs := own.epochs) is None:
            if own is None:
                own, endpoint = self._attend_late(settings)
            else:
                endpoint = self._applicant.listen(settings, own.address())
            epochs = own.enlist(endpoint, self._applicant.request(settings, driver, chips))
        self._epochs = epochs
        return epochs.node, epochs.topology

    def attach(self, client: _native.Client) -> None:
        self._epochs.client = client

    def report(self, error: BaseException) -> None:
        if attendance.current:
            attendance.current.fail(f"could not start: {str(error).removeprefix('weft: ')}")
        elif self._by_store:
            self._by_store.report(error)

    def close(self) -> None:
        """The attendance outlasts a backend."""

    def _attend_late(self, settings: Settings) -> tuple[Attendance, _native.Endpoint]:
        assert self._by_store is not None
        call, by_store = initializing.earlier_call(), self._by_store
        endpoint, info, token = by_store.find_coordinator(settings)
        if call.index == 0:
            log.warning(
                "this job can outlive any process but process 0, which has JAX's own service. To "
                "outlive that too, use weft-run, or set WEFT_COORDINATOR and put `import "
                "jax_plugins.weft.recoverable` before jax.distributed.initialize."
            )
        own = Attendance(info.coordinator, token, info.job, call)
        own.open()

        def shut_down(original: Callable[[], None]) -> None:
            """JAX aborts any process that is still connected when process 0 goes."""
            has_failed = own.session.has_left
            if attendance.current is own and call.index == 0:
                own.finish()
                if not has_failed:
                    _wait_for_others(own, token)
                by_store.close()
            if has_failed:
                distributed.skip_shutdown_barrier()
            original()
            own.finish()

        lifecycle.around_shutdown = shut_down
        return own, endpoint


def _wait_for_others(own: Attendance, token: str) -> None:
    deadline = time.monotonic() + max(own.settings.timeout, _LEAST_WAIT_FOR_OTHERS)
    with Client(own.session.address, token, tls=own.settings.tls) as client:
        while time.monotonic() < deadline:
            try:
                topology = client.describe(own.session.caller.job)
            except CoordinatorError:
                return
            if topology.is_over:
                return
            time.sleep(_POLL)
