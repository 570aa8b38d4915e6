"""Orders a block in rounds, so that its collectives run while it computes.

The order is that of a simulated run. Light operations happen as soon as they can. Of the heavy
ones, that which leads to the earliest collective goes first. A round ends when a *bucket* of
collectives is ready, which then *starts*. Buckets *land* in the order in which they started, and
only when the device has nothing else to do. A block with too little to overlap has no buckets to
fill, so each of its rounds computes all that it can, and then does every collective that is ready.

Nothing here depends on more than the program, so every process gets the same order.
"""

import collections
import dataclasses
import enum
import heapq
import math
from collections.abc import Callable

from jax_plugins.weft.compiler import calls, costs
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Block, Op, Value

# A gather makes more than it takes, so only this many buckets of them are started and yet to be
# used. A scatter takes more than it makes, so only this many buckets of them are under way.
AHEAD = 3
ROUND_BYTES = 64 << 20
_BYTES_UNDER_WAY = 256 << 20

Bucket = list[Op]
_Rank = tuple[float, ...]
_NEVER: _Rank = (math.inf,)


@dataclasses.dataclass
class Round:
    compute: list[Op]
    landed: int
    """How many buckets of earlier rounds."""
    boundaries: list[Op]
    """Collectives that land at once, and the others, which need the links to themselves."""
    started: list[Bucket]


class _Kind(enum.Enum):
    LIGHT = enum.auto()
    HEAVY = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    EXCHANGE = enum.auto()
    """Any other collective."""
    FENCE = enum.auto()
    """Any other boundary, such as a loop around a collective. These keep their order."""


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    op: Op
    place: int
    kind: _Kind = _Kind.LIGHT
    size: int = 0
    work: int = 0
    users: list["_Node"] = dataclasses.field(default_factory=list)
    missing: int = 0
    """How many of the nodes that it reads are yet to happen."""
    depth: int = 0
    """The longest line of heavy operations and fences up to it."""
    due: _Rank = _NEVER
    """Of the earliest boundary that it leads to."""
    need: _Rank = _NEVER
    """The rank of the first heavy operation or fence that it leads to, which ends in its place."""
    is_done: bool = False

    @property
    def rank(self) -> _Rank:
        return (*self.due, self.place)


def _classify(node: _Node, is_boundary: Callable[[Op], bool]) -> None:
    if calls.is_collective(node.op):
        taken, made = map(calls.total_bytes, (node.op.operands, node.op.results))
        node.size = max(taken, made)
        is_even = taken == made or len(node.op.operands) > 1
        node.kind = _Kind.EXCHANGE if is_even else _Kind.GATHER if taken < made else _Kind.SCATTER
    elif calls.contains(node.op, is_boundary):
        node.kind = _Kind.FENCE
    elif work := costs.work(node.op):
        node.kind, node.work = _Kind.HEAVY, work


def _graph(ops: list[Op], is_boundary: Callable[[Op], bool]) -> list[_Node]:
    nodes = [_Node(op, place) for place, op in enumerate(ops)]
    makers: dict[Value, _Node] = {}
    for node in nodes:
        _classify(node, is_boundary)
        for source in filter(None, map(makers.get, tools.uses(node.op))):
            source.users.append(node)
            node.missing += 1
            node.depth = max(node.depth, source.depth)
        node.depth += node.kind in (_Kind.HEAVY, _Kind.FENCE)
        makers.update(dict.fromkeys(node.op.results, node))
    for node in reversed(nodes):
        if node.kind not in (_Kind.LIGHT, _Kind.HEAVY):
            node.due = (node.depth, -node.size, node.place)
        for user in node.users:
            node.due, node.need = min(node.due, user.due), min(node.need, user.need)
        if node.kind in (_Kind.HEAVY, _Kind.FENCE):
            node.need = node.rank
    return nodes


class _Line:
    """Collectives that are ready, with the one that is needed first in front."""

    def __init__(self) -> None:
        self._heap: list[tuple[_Rank, _Rank, int, _Node]] = []
        self.bytes = 0

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, node: _Node) -> None:
        heapq.heappush(self._heap, (node.need, node.due, node.place, node))
        self.bytes += node.size

    @property
    def first_need(self) -> _Rank:
        return self._heap[0][0]

    def take(self, least: int, later: _Rank | None = None) -> list[_Node]:
        """One, and more until they have `least` bytes, or aren't needed before `later`."""
        taken: list[_Node] = []
        left = self.bytes - least
        while self._heap and self.bytes > left:
            if taken and later is not None and self.first_need >= later:
                break
            taken.append(heapq.heappop(self._heap)[-1])
            self.bytes -= taken[-1].size
        return taken


def _bytes(bucket: list[_Node]) -> int:
    return sum(node.size for node in bucket)


def _ops(nodes: list[_Node]) -> list[Op]:
    return [node.op for node in sorted(nodes, key=lambda node: node.place)]


class _Simulation:
    def __init__(self, nodes: list[_Node]) -> None:
        self._nodes = nodes
        bucket = costs.bucket_bytes((n.work for n in nodes), (n.size for n in nodes))
        self._overlaps, self._bucket = bucket is not None, bucket or ROUND_BYTES
        self._left = sum(node.kind is not _Kind.LIGHT for node in nodes)
        self._fences = collections.deque(node for node in nodes if node.kind is _Kind.FENCE)
        self._computed: list[_Node] = []
        self._heavy: list[tuple[_Rank, _Node]] = []
        self._gathers, self._others = _Line(), _Line()
        self._under_way: collections.deque[list[_Node]] = collections.deque()
        self._ahead: list[list[_Node]] = []
        self._offer([node for node in nodes if not node.missing])

    def _offer(self, ready: list[_Node]) -> None:
        while ready:
            node = ready.pop()
            if node.kind is _Kind.LIGHT:
                self._computed.append(node)
                ready += self._finish(node)
            elif node.kind is _Kind.HEAVY:
                heapq.heappush(self._heavy, (node.rank, node))
            elif node.kind is not _Kind.FENCE:
                (self._gathers if node.kind is _Kind.GATHER else self._others).add(node)

    def _finish(self, node: _Node) -> list[_Node]:
        """Returns those that it makes ready."""
        node.is_done = True
        ready = []
        for user in node.users:
            user.missing -= 1
            if not user.missing:
                ready.append(user)
        return ready

    def _is_used(self, gather: _Node) -> bool:
        return (gather if gather.need == _NEVER else self._nodes[int(gather.need[-1])]).is_done

    def _may_gather(self) -> bool:
        for bucket in self._ahead:
            while bucket and self._is_used(bucket[-1]):
                bucket.pop()
        self._ahead = list(filter(None, self._ahead))
        # One that is ready late may overtake those that are needed after it.
        sooner = sum(bucket[0].need <= self._gathers.first_need for bucket in self._ahead)
        return sooner < AHEAD and len(self._ahead) < 2 * AHEAD

    def _take_gathers(self) -> list[_Node]:
        needs = (bucket[0].need for bucket in self._ahead)
        later = min((each for each in needs if each > self._gathers.first_need), default=None)
        taken = self._gathers.take(self._bucket, later)
        if self._overlaps:
            self._ahead.append(list(taken))
        return taken

    def _has_a_bucket(self) -> bool:
        return self._overlaps and (
            self._others.bytes >= self._bucket
            or (self._gathers.bytes >= self._bucket and self._may_gather())
        )

    def _compute(self) -> list[_Node]:
        while self._heavy and not self._has_a_bucket():
            _, node = heapq.heappop(self._heavy)
            self._left -= 1
            self._computed.append(node)
            self._offer(self._finish(node))
        computed, self._computed = self._computed, []
        return computed

    def _start(self, is_stuck: bool) -> list[list[_Node]]:
        started: list[list[_Node]] = []
        room = ROUND_BYTES
        while self._others and room > 0:
            started.append(self._others.take(self._bucket))
            room -= _bytes(started[-1])
        while self._gathers and room > 0 and (self._may_gather() or (is_stuck and not started)):
            started.append(self._take_gathers())
            room -= _bytes(started[-1])
        self._left -= sum(map(len, started))
        return started

    def _is_crowded(self) -> bool:
        if len(self._under_way) <= AHEAD:
            return False
        scatters = sum(any(n.kind is _Kind.SCATTER for n in each) for each in self._under_way)
        return scatters > AHEAD or sum(map(_bytes, self._under_way)) > _BYTES_UNDER_WAY

    def _land(self, keep: int, is_forced: bool) -> list[list[_Node]]:
        landed = []
        while len(self._under_way) > keep and (
            is_forced or not (self._heavy or self._has_a_bucket()) or self._is_crowded()
        ):
            landed.append(self._under_way.popleft())
            for node in landed[-1]:
                self._offer(self._finish(node))
        return landed

    def _round(self) -> Round:
        compute = self._compute()
        fences = []
        while not self._heavy and self._fences and not self._fences[0].missing:
            fences.append(self._fences.popleft())
        self._left -= len(fences)
        earlier = len(self._under_way)
        started = self._start(is_stuck=not (self._heavy or fences or earlier))
        self._under_way += started
        # At the end, what the first half leads to, such as an optimizer's step, hides the second.
        is_tail = earlier and not self._left and not fences
        keep = len(self._under_way) // 2 if is_tail else 0
        landed = self._land(keep, is_forced=bool(fences) or not self._overlaps)
        for node in fences:
            self._offer(self._finish(node))
        at_once = [node for bucket in landed[earlier:] for node in bucket]
        return Round(
            compute=_ops(compute),
            landed=min(len(landed), earlier),
            boundaries=_ops(at_once + fences),
            started=list(map(_ops, started[len(landed[earlier:]) :])),
        )

    def run(self) -> list[Round]:
        rounds = []
        while self._left or self._under_way or self._computed:
            rounds.append(self._round())
        return rounds


def rounds(block: Block, is_boundary: Callable[[Op], bool]) -> list[Round]:
    """The block's terminator is in none."""
    return _Simulation(_graph(tools.operations(block)[:-1], is_boundary)).run()
