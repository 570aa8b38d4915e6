"""JAX's key-value store and barriers. Errors begin as those of JAX's own service do."""

import dataclasses

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import MAX_TOPOLOGY_BYTES, name_processes
from weft_coordinator.recovery.blocks import Blocks
from weft_coordinator.recovery.ledger import Ledger, Shelf
from weft_coordinator.recovery.roster import Roster

MAX_STORE_BYTES = 256 << 20
_Kind = pb.StoreRequest


def _normal(key: str) -> str:
    return "/".join(filter(None, key.split("/")))


@dataclasses.dataclass
class _Barrier:
    processes: set[int]
    arrivals: dict[int, pb.StoreRequest] = dataclasses.field(default_factory=dict)


class Store:
    """Call it with the ledger held."""

    def __init__(self, ledger: Ledger, roster: Roster, blocks: Blocks) -> None:
        self._ledger, self._roster, self._blocks = ledger, roster, blocks
        self._values = Shelf(ledger, "value", str, pb.StoreReply)
        self._receipts = Shelf(ledger, "receipts", int, pb.Receipts)
        self._barriers: dict[str, _Barrier] = {}
        self._bytes = sum(len(key) + len(each.value) for key, each in self._values.items())

    def call(self, request: pb.StoreRequest) -> pb.StoreReply:
        member, key = self._roster.find(request.caller), _normal(request.key)
        if request.kind == _Kind.GET:
            return self._get(request, key, member)
        if request.kind == _Kind.LIST:
            entries = {name: self._values[name].value for name in self._below(key)}
            if sum(map(len, [*entries, *entries.values()])) > MAX_TOPOLOGY_BYTES // 2:
                most = MAX_TOPOLOGY_BYTES >> 21
                return pb.StoreReply(error=f"RESOURCE_EXHAUSTED: {key} holds over {most} MiB.")
            return pb.StoreReply(entries=entries)
        if self._receipt(request) is None:
            if request.kind == _Kind.BARRIER:
                self._meet(request, member)
            else:
                self._answer(request, self._change(request, key))
        self._roster.find(request.caller)
        return self._receipt(request) or pb.StoreReply()

    def clear(self) -> None:
        for shelf in (self._values, self._receipts):
            shelf.drop(*shelf)

    def _receipt(self, request: pb.StoreRequest) -> pb.StoreReply | None:
        receipts = self._receipts.get(request.caller.index)
        if receipts is None or receipts.incarnation != request.caller.incarnation:
            return None
        return receipts.replies.get(request.serial)

    def _answer(self, request: pb.StoreRequest, reply: pb.StoreReply) -> None:
        caller = request.caller
        earlier = self._receipts.get(caller.index, pb.Receipts())
        kept = earlier.replies.items() if earlier.incarnation == caller.incarnation else []
        replies = {serial: each for serial, each in kept if serial >= request.answered}
        replies[request.serial] = reply
        self._receipts.put(
            caller.index, pb.Receipts(incarnation=caller.incarnation, replies=replies)
        )

    def _below(self, key: str) -> list[str]:
        return [name for name in self._values if name.startswith(f"{key}/")]

    def _size(self, key: str) -> int:
        return len(key) + len(self._values[key].value) if key in self._values else 0

    def _change(self, request: pb.StoreRequest, key: str) -> pb.StoreReply:
        if request.kind == _Kind.DELETE:
            keys = [key, *self._below(key)]
            self._bytes -= sum(map(self._size, keys))
            self._values.drop(*keys)
            return pb.StoreReply()
        value, reply = request.value, pb.StoreReply()
        if request.kind == _Kind.INCREMENT:
            try:
                before = int(self._values[key].value) if key in self._values else 0
            except ValueError:
                return pb.StoreReply(error=f"FAILED_PRECONDITION: key {key} holds no integer.")
            value = reply.value = b"%d" % (before + request.increment)
        elif key in self._values and not request.overwrite:
            return pb.StoreReply(error=f"ALREADY_EXISTS: Config key {key} already exists.")
        size = self._bytes - self._size(key) + len(key) + len(value)
        if size > MAX_STORE_BYTES:
            return pb.StoreReply(
                error=f"RESOURCE_EXHAUSTED: weft's key-value store holds at most "
                f"{MAX_STORE_BYTES >> 20} MiB. Delete the keys that are no longer needed."
            )
        self._bytes = size
        self._values.put(key, pb.StoreReply(value=value))
        return reply

    def _why_hopeless(self, request: pb.StoreRequest, member: pb.MemberRecord) -> str:
        why = request.in_block and member.live and self._blocks.why_failing(member)
        if why:
            return f"ABORTED: weft: this live_devices block has failed: {why}"
        # A member that has finished would have set its keys first.
        is_excused = request.kind == _Kind.GET and self._ledger.record.finished
        lost = [
            index
            for index in request.view.scope
            if (index in request.view.members or request.kind == _Kind.BARRIER)
            and (index in request.processes or not request.processes)
            and not self._roster.is_live(index, request.view.members.get(index, 0))
        ]
        if lost and not is_excused:
            return (
                f"ABORTED: weft: the job has lost {name_processes(lost)}, so this thread no longer "
                f"waits for {request.key}. Start its work again when the job is whole."
            )
        return ""

    def _get(self, request: pb.StoreRequest, key: str, member: pb.MemberRecord) -> pb.StoreReply:
        waits = request.HasField("timeout_seconds")
        if waits:
            self._ledger.wait(
                lambda: (
                    key in self._values or not member.live or self._why_hopeless(request, member)
                ),
                request.timeout_seconds,
            )
            self._roster.find(request.caller)
        if key in self._values:
            return self._values[key]
        if not waits:
            return pb.StoreReply(error=f"NOT_FOUND: Config key {key} not found.")
        return pb.StoreReply(
            error=self._why_hopeless(request, member)
            or f"DEADLINE_EXCEEDED: nobody set key {key} in {request.timeout_seconds:g} s."
        )

    def _objection(
        self, request: pb.StoreRequest, member: pb.MemberRecord, processes: set[int]
    ) -> str:
        name, count = f"barrier {request.key}", self._ledger.record.num_processes
        if request.caller.index not in processes or not processes <= {*range(count)}:
            return f"INVALID_ARGUMENT: {name} must name its caller, and only processes of the job."
        if request.key in self._barriers and self._barriers[request.key].processes != processes:
            return f"INVALID_ARGUMENT: the callers of {name} name different processes."
        absent = [
            i for i in sorted(processes) if request.in_block and not self._blocks.has(member, i)
        ]
        if absent:
            return (
                f"UNAVAILABLE: weft: {name} needs {name_processes(absent)}, which this "
                "live_devices block doesn't have. Give it the processes of the block's devices."
            )
        return ""

    def _meet(self, request: pb.StoreRequest, member: pb.MemberRecord) -> None:
        processes = set(request.processes or range(self._ledger.record.num_processes))
        if objection := self._objection(request, member, processes):
            return self._answer(request, pb.StoreReply(error=objection))
        barrier = self._barriers.setdefault(request.key, _Barrier(processes))
        barrier.arrivals[request.caller.index] = request

        def present() -> dict[int, pb.StoreRequest]:
            return {
                index: each
                for index, each in barrier.arrivals.items()
                if self._roster.is_live(index, each.caller.incarnation)
            }

        def is_answered() -> bool:
            return self._barriers.get(request.key) is not barrier

        if len(barrier.arrivals) < len(processes) or len(present()) < len(processes):
            self._ledger.wait(
                lambda: is_answered() or not member.live or self._why_hopeless(request, member),
                request.timeout_seconds,
            )
        if is_answered() or (not member.live and present()):
            return
        error = ""
        if missing := sorted(processes - present().keys()):
            error = self._why_hopeless(request, member) or (
                f"DEADLINE_EXCEEDED: Barrier timed out: {name_processes(missing)} did not come to "
                f"{request.key} in {request.timeout_seconds:g} s."
            )
        del self._barriers[request.key]
        for each in present().values():
            self._answer(each, pb.StoreReply(error=error))
