"""One job as the coordinator sees it: who has joined, and whether they fit together."""

import collections
import threading
import time
from collections.abc import Iterable, Mapping

import grpc

from weft_coordinator import coordinator_pb2 as pb

MAX_JOBS = 64
MAX_PROCESSES = 8192
MAX_LOCAL_DEVICES = 1024
MAX_DEVICES = 32768
MAX_REQUEST_BYTES = 1 << 20
MAX_TOPOLOGY_BYTES = 64 << 20
REJOIN_SECONDS = 2.0
"""How long a process has to call again, if its connection breaks while it waits for the others."""
WRONG_SECRET = (
    grpc.StatusCode.UNAUTHENTICATED,
    "the secret is wrong. WEFT_TOKEN must be the same for every process and for the coordinator, "
    "or unset for all.",
)


class Refusal(Exception):
    """A call that the coordinator turns down."""

    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def name_processes(indices: Iterable[int], most: int = 16) -> str:
    """As "process 1, process 4", cut short if there are many."""
    names = [f"process {index}" for index in indices]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def name_process(process: pb.Process) -> str:
    return f"process {process.index} ({process.host[:100]})"


def check_limits(request: pb.JoinRequest) -> None:
    """Refuses a request that could be part of no job."""
    size, process = request.num_processes, request.process
    if not 1 <= size <= MAX_PROCESSES:
        problem = f"a job has from 1 to {MAX_PROCESSES} processes, not {size}"
    elif not 0 <= process.index < size:
        problem = f"a job of {size} processes has no process {process.index}"
    elif not request.failure and not 1 <= len(process.devices) <= MAX_LOCAL_DEVICES:
        problem = f"a process has from 1 to {MAX_LOCAL_DEVICES} devices, not {len(process.devices)}"
    elif not request.timeout_seconds > 0:
        problem = "the timeout must be a positive number of seconds"
    else:
        return
    raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, problem)


def inherit(replacement: pb.Process, earlier: pb.Process) -> None:
    """Gives it what the others have already built on, wherever it now runs: JAX's devices and their
    partitions, and its place in the algorithms of loaded programs."""
    replacement.home, replacement.boot_id = earlier.home, earlier.boot_id
    replacement.ClearField("partition_index")
    if earlier.HasField("partition_index"):
        replacement.partition_index = earlier.partition_index
    for new, old in zip(replacement.devices, earlier.devices, strict=True):
        new.attributes = old.attributes


def find_misfit(request: pb.JoinRequest, expected: Mapping[str, str], holder: str) -> str | None:
    """How the request's requirements differ from those that `holder` has."""
    for key in sorted({*request.requirements, *expected}):
        new, old = (each.get(key, "none") for each in (request.requirements, expected))
        if new != old:
            return (
                f"{name_process(request.process)} has {key[:100]} {new[:300]}, but {holder} has "
                f"{old[:300]}. All processes of a job need the same."
            )
    return None


def find_excess(devices: int, size: int) -> str | None:
    """`size` is that of the job's Process messages together."""
    if devices > MAX_DEVICES:
        return f"the job has more than {MAX_DEVICES} devices"
    if size > MAX_TOPOLOGY_BYTES // 2:
        return f"the job's topology is larger than {MAX_TOPOLOGY_BYTES >> 21} MiB"
    return None


class Job:
    """Thread-safe. It is `settled` once it has formed or failed, and never changes after that."""

    def __init__(self, first: pb.JoinRequest) -> None:
        self.settled = threading.Event()
        self.started = time.time()
        self._first = first
        self._lock = threading.Lock()
        self._members: dict[int, pb.Process] = {}
        self._calls: collections.Counter[int] = collections.Counter()
        self._devices = 0
        self._bytes = 0
        self._outcome: bytes | Refusal | None = None

    def add(self, request: pb.JoinRequest) -> None:
        """Takes in a process, or raises Refusal if it belongs to no place in this job."""
        process = request.process
        with self._lock:
            if request.num_processes != self._first.num_processes:
                refusal = Refusal(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    f"{name_process(process)} expects {request.num_processes} processes, but "
                    f"{name_process(self._first.process)} expects {self._first.num_processes}. "
                    "Give every process the same num_processes.",
                )
                if process.index < self._first.num_processes and process.index not in self._members:
                    self._settle(refusal)  # The others would wait for it in vain.
                raise refusal
            if request.is_repeat and self._members.get(process.index) == process:
                self._calls[process.index] += 1
                return
            if holder := self._members.get(process.index):
                raise Refusal(
                    grpc.StatusCode.ALREADY_EXISTS,
                    f"process id {process.index} is already taken by pid {holder.pid} on "
                    f"{holder.host[:100]}. Give every process its own process_id.",
                )
            self._members[process.index] = process
            self._calls[process.index] = 1
            self._devices += len(process.devices)
            self._bytes += process.ByteSize()
            if problem := self._misfit(request):
                self._settle(Refusal(grpc.StatusCode.FAILED_PRECONDITION, problem))
            elif len(self._members) == request.num_processes and self._outcome is None:
                processes = [self._members[index] for index in sorted(self._members)]
                topology = pb.Topology(
                    job=request.job, processes=processes, requirements=request.requirements
                )
                self._settle(topology.SerializeToString())

    def _misfit(self, request: pb.JoinRequest) -> str | None:
        """Why the job can never form with this process in it."""
        if request.failure:
            return f"{name_process(request.process)} could not start: {request.failure[:1500]}"
        first = self._first
        return find_excess(self._devices, self._bytes) or find_misfit(
            request, first.requirements, name_process(first.process)
        )

    def _settle(self, outcome: bytes | Refusal) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self.settled.set()

    def _missing(self) -> str:
        return name_processes(i for i in range(self._first.num_processes) if i not in self._members)

    def time_out(self, seconds: float) -> None:
        with self._lock:
            self._settle(
                Refusal(
                    grpc.StatusCode.ABORTED,
                    f"{self._missing()} never joined in {seconds:g} s. Every process must use "
                    "the weft backend; if they are only slow to start, raise WEFT_TIMEOUT.",
                )
            )

    def lose(self, process: pb.Process) -> None:
        """Its call has ended. That is a failure if the job is still forming, and no other comes."""

        def check() -> None:
            if not self.settled.wait(REJOIN_SECONDS) and not self._calls[process.index]:
                who = name_process(process)
                self.abandon(f"{who} went away while the job was forming. See its log.")

        with self._lock:
            self._calls[process.index] -= 1
        if not self.settled.is_set():
            threading.Thread(target=check, name="weft-rejoin", daemon=True).start()

    def abandon(self, reason: str) -> None:
        with self._lock:
            self._settle(Refusal(grpc.StatusCode.ABORTED, reason))

    def topology(self) -> bytes:
        """The serialized Topology, encoded once for all callers."""
        with self._lock:
            if self._outcome is None:
                raise Refusal(grpc.StatusCode.NOT_FOUND, f"still waiting for {self._missing()}")
            if isinstance(self._outcome, Refusal):
                raise Refusal(self._outcome.code, str(self._outcome))
            return self._outcome
