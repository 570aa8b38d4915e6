"""The Coordinator service."""

import contextlib
import hmac
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import MAX_JOBS, WRONG_SECRET, Job, Refusal, check_limits
from weft_coordinator.recovery.job import RecoverableJob
from weft_coordinator.recovery.jobs import RecoverableJobs
from weft_coordinator.secret import credential

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name
_ATTEND = f"/{SERVICE_NAME}/Attend"
_CREDENTIAL_LENGTH = len(credential(""))
_TURN_AWAY: grpc.RpcMethodHandler = grpc.stream_unary_rpc_method_handler(
    lambda _, context: context.abort(*WRONG_SECRET)
)


def _same(first: str, second: str) -> bool:
    return hmac.compare_digest(first.encode(errors="replace"), second.encode(errors="replace"))


@contextlib.contextmanager
def _answering_refusals(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except DecodeError:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is malformed")
    except Refusal as refusal:
        context.abort(refusal.code, str(refusal))


class Service(grpc.GenericRpcHandler):
    """Keeps jobs apart by their credential and id, so none can see or disturb another.

    Given a `token`, it serves only callers that hold it; given a `job`, only that job.
    """

    def __init__(self, token: str | None, job: str | None, recoverable: RecoverableJobs) -> None:
        self._recoverable = recoverable
        self._credential = None if token is None else credential(token)
        self._only_job = job
        self._lock = threading.Lock()
        self._jobs: dict[tuple[str, str], Job] = {}
        self._methods: dict[str, tuple[Callable[..., bytes], Any]] = {
            f"/{SERVICE_NAME}/Join": (self._join, pb.JoinRequest),
            f"/{SERVICE_NAME}/Describe": (self._describe, pb.DescribeRequest),
            f"/{SERVICE_NAME}/Enlist": (self._of_job("enlist"), pb.EnlistRequest),
            f"/{SERVICE_NAME}/Fence": (self._of_job("fence"), pb.FenceRequest),
            f"/{SERVICE_NAME}/Store": (self._of_job("store"), pb.StoreRequest),
            f"/{SERVICE_NAME}/Leave": (self._of_job("leave"), pb.LeaveRequest),
        }

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        """Checks the caller before gRPC waits for its request, so a stranger holds no thread."""
        if details.method not in self._methods and details.method != _ATTEND:
            return None
        shown = str(dict(details.invocation_metadata).get("authorization", ""))
        expected = self._credential or shown
        if len(shown) != _CREDENTIAL_LENGTH or not _same(shown, expected):
            return _TURN_AWAY

        def attend(beats: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with _answering_refusals(context):
                parsed = map(pb.Beat.FromString, beats)
                for news in self._recoverable.attend(shown, parsed, context.add_callback):
                    yield news.SerializeToString()

        if details.method == _ATTEND:
            return grpc.stream_stream_rpc_method_handler(attend)
        body, request_type = self._methods[details.method]

        def call(raw: bytes, context: grpc.ServicerContext) -> bytes:
            with _answering_refusals(context):
                return body(shown, request_type.FromString(raw), context)

        # With no serializer, every caller is sent the same bytes.
        return grpc.unary_unary_rpc_method_handler(call)

    def _of_job(self, method: str) -> Callable[..., bytes]:
        def call(shown: str, request: Any, _: grpc.ServicerContext) -> bytes:
            job = self._recoverable.find(shown, request.caller.job)
            return getattr(job, method)(request).SerializeToString()

        return call

    def _join(self, shown: str, request: pb.JoinRequest, context: grpc.ServicerContext) -> bytes:
        check_limits(request)
        if self._only_job not in (None, request.job):
            raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "this coordinator serves another job")
        job = self._find_or_make((shown, request.job), request)
        job.add(request)
        if not context.add_callback(lambda: job.lose(request.process)):
            job.lose(request.process)
        if not job.settled.wait(min(request.timeout_seconds, threading.TIMEOUT_MAX)):
            job.time_out(request.timeout_seconds)
        return job.topology()

    def close(self) -> None:
        """Tells those that are waiting that their jobs will never form."""
        self._recoverable.close()
        with self._lock:
            for job in self._jobs.values():
                job.abandon("it was stopped while the job was forming")

    def _find_or_make(self, key: tuple[str, str], request: pb.JoinRequest) -> Job:
        with self._lock:
            if key not in self._jobs:
                if any(name == request.job for _, name in self._jobs):
                    raise Refusal(*WRONG_SECRET)  # Else each part would wait for the other.
                if len(self._jobs) == MAX_JOBS:
                    oldest = next((k for k, j in self._jobs.items() if j.settled.is_set()), None)
                    if oldest is None:
                        reason = f"{MAX_JOBS} jobs are already forming here. Try again later."
                        raise Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
                    del self._jobs[oldest]
                self._jobs[key] = Job(request)
            return self._jobs[key]

    def _describe(self, shown: str, request: pb.DescribeRequest, _: grpc.ServicerContext) -> bytes:
        with self._lock:
            jobs: list[Job | RecoverableJob] = [
                job
                for (owner, name), job in self._jobs.items()
                if _same(owner, shown) and name.startswith(request.job)
            ]
        jobs += self._recoverable.matching(shown, request.job)
        if not jobs:
            raise Refusal(grpc.StatusCode.NOT_FOUND, "no job with this secret has joined")
        return max(reversed(jobs), key=lambda job: job.started).topology()
