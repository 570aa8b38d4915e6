"""The Coordinator service."""

import hmac
import threading
from collections.abc import Callable
from typing import Any

import grpc

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import Job, Refusal, check_limits
from weft_coordinator.secret import credential

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Coordinator"].full_name
MAX_JOBS = 64


class Service:
    """Keeps jobs apart by their credential and id, so none can see or disturb another.

    Given a `token`, it serves only callers that hold it; given a `job`, only that job.
    """

    def __init__(self, token: str | None, job: str | None) -> None:
        self._credential = None if token is None else credential(token)
        self._only_job = job
        self._lock = threading.Lock()
        self._jobs: dict[tuple[str, str], Job] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "Join": self._method(self._join, pb.JoinRequest),
            "Describe": self._method(self._describe, pb.DescribeRequest),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def _method(self, body: Callable[..., bytes], request_type: Any) -> grpc.RpcMethodHandler:
        """A method that checks the caller before it parses anything, and replies with bytes."""

        def call(raw: bytes, context: grpc.ServicerContext) -> bytes:
            try:
                shown = self._authenticate(context)
                return body(shown, request_type.FromString(raw), context)
            except Refusal as refusal:
                context.abort(refusal.code, str(refusal))

        return grpc.unary_unary_rpc_method_handler(call)

    def _authenticate(self, context: grpc.ServicerContext) -> str:
        shown = str(dict(context.invocation_metadata()).get("authorization", ""))
        if not shown or not hmac.compare_digest(shown, self._credential or shown):
            raise Refusal(
                grpc.StatusCode.UNAUTHENTICATED,
                "the secret is wrong. WEFT_TOKEN must be the same for every process and for the "
                "coordinator, or unset for all.",
            )
        return shown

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

    def _find_or_make(self, key: tuple[str, str], request: pb.JoinRequest) -> Job:
        with self._lock:
            if key not in self._jobs:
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
                if hmac.compare_digest(owner, shown) and name.startswith(request.job)
            ]
        if not jobs:
            raise Refusal(grpc.StatusCode.NOT_FOUND, "no job with this secret has joined")
        return jobs[-1].topology()
