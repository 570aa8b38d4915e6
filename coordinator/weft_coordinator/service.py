"""The Coordinator service."""

import hmac
import threading
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import Job, Refusal, check_limits
from weft_coordinator.secret import credential

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name
MAX_JOBS = 64
_CREDENTIAL_LENGTH = len(credential(""))
_WRONG_SECRET = (
    grpc.StatusCode.UNAUTHENTICATED,
    "the secret is wrong. WEFT_TOKEN must be the same for every process and for the coordinator, "
    "or unset for all.",
)
_TURN_AWAY: grpc.RpcMethodHandler = grpc.stream_unary_rpc_method_handler(
    lambda _, context: context.abort(*_WRONG_SECRET)
)


def _same(first: str, second: str) -> bool:
    return hmac.compare_digest(first.encode(errors="replace"), second.encode(errors="replace"))


class Service(grpc.GenericRpcHandler):
    """Keeps jobs apart by their credential and id, so none can see or disturb another.

    Given a `token`, it serves only callers that hold it; given a `job`, only that job.
    """

    def __init__(self, token: str | None, job: str | None) -> None:
        self._credential = None if token is None else credential(token)
        self._only_job = job
        self._lock = threading.Lock()
        self._jobs: dict[tuple[str, str], Job] = {}
        self._methods: dict[str, tuple[Callable[..., bytes], Any]] = {
            f"/{SERVICE_NAME}/Join": (self._join, pb.JoinRequest),
            f"/{SERVICE_NAME}/Describe": (self._describe, pb.DescribeRequest),
        }

    def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        """Checks the caller before gRPC waits for its request, so a stranger holds no thread."""
        if details.method not in self._methods:
            return None
        body, request_type = self._methods[details.method]
        shown = str(dict(details.invocation_metadata).get("authorization", ""))
        expected = self._credential or shown
        if len(shown) != _CREDENTIAL_LENGTH or not _same(shown, expected):
            return _TURN_AWAY

        def call(raw: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                return body(shown, request_type.FromString(raw), context)
            except DecodeError:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is malformed")
            except Refusal as refusal:
                context.abort(refusal.code, str(refusal))

        # With no serializer, every caller is sent the same bytes.
        return grpc.unary_unary_rpc_method_handler(call)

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
        with self._lock:
            for job in self._jobs.values():
                job.abandon("it was stopped while the job was forming")

    def _find_or_make(self, key: tuple[str, str], request: pb.JoinRequest) -> Job:
        with self._lock:
            if key not in self._jobs:
                if any(name == request.job for _, name in self._jobs):
                    raise Refusal(*_WRONG_SECRET)  # Else each part would wait for the other.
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
            jobs = [
                job
                for (owner, name), job in self._jobs.items()
                if _same(owner, shown) and name.startswith(request.job)
            ]
        if not jobs:
            raise Refusal(grpc.StatusCode.NOT_FOUND, "no job with this secret has joined")
        return jobs[-1].topology()
