"""Moves collectives of a counted loop into a neighbouring turn, where there is work beside them.

A body is split into an *early* part and a *late* one, such that the early part needs nothing of the
late, even of an earlier turn. Each turn then does the late part of one and the early part of the
next, with the first early part before the loop and the last late part after it.

Under `lax.scan` over layers, this is done once with the gathers of a layer's weights as the early
part, and once with the reduction of its gradients as the late part.
"""

import collections
from collections.abc import Iterable, Mapping

from jax_plugins.weft.compat.mlir import ir, stablehlo
from jax_plugins.weft.compiler import calls, costs, counting
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.constants import is_free
from jax_plugins.weft.compiler.ir import Op, Value

# Each rotation takes a turn out of the loop, and one must be left to gain anything.
_LEAST_TURNS = 3
_MOST_CARRIED = 256 << 20


def _reach(starts: Iterable[Value], edges: Mapping[Value, Iterable[Value]]) -> set[Value]:
    found = set(starts)
    fresh = list(found)
    while fresh:
        new = set(edges.get(fresh.pop(), ())) - found
        found |= new
        fresh += new
    return found


class _Body:
    """How the values of a loop's body depend on each other, from turn to turn too."""

    def __init__(self, loop: Op) -> None:
        self.loop, block = loop, tools.blocks(loop)[1]
        *self.ops, terminator = tools.operations(block)
        self.arguments, self.following = list(block.arguments), list(terminator.operands)
        self.collectives = list(filter(calls.is_collective, self.ops))
        pairs = zip(self.arguments, self.following, strict=True)
        self.sources: dict[Value, tuple[Value, ...]] = {now: (then,) for now, then in pairs}
        for op in self.ops:
            self.sources.update(dict.fromkeys(op.results, (*tools.uses(op), *op.results)))
        self.users: dict[Value, list[Value]] = collections.defaultdict(list)
        for value, sources in self.sources.items():
            for source in sources:
                self.users[source].append(value)
        self._heavy = [value for op in self.ops if costs.work(op) for value in op.results]

    def for_prefetching(self, counter: int) -> set[Value] | None:
        """The early values, if some collectives need neither heavy work nor any other."""
        slow = _reach([*self._heavy, *(op.result for op in self.collectives)], self.users)
        chosen = [op for op in self.collectives if slow.isdisjoint(op.operands)]
        if sum(map(calls.size, chosen)) < costs.LEAST_BUCKET:
            return None
        return _reach([self.arguments[counter], *(op.result for op in chosen)], self.sources)

    def for_deferring(self, _: int) -> set[Value] | None:
        """The early values, if some collectives lead to neither heavy work nor any other."""
        operands = (value for op in self.collectives for value in op.operands)
        urgent = _reach([*self._heavy, *operands], self.sources)
        chosen = [op for op in self.collectives if op.result not in urgent]
        if sum(map(calls.size, chosen)) < costs.LEAST_BUCKET:
            return None
        return set(self.sources) - _reach((op.result for op in chosen), self.users)


class _Rotation:
    def __init__(self, body: _Body, early: set[Value]) -> None:
        self._body = body
        pairs = list(zip(body.arguments, body.following, strict=True))
        free = {op.result for op in body.ops if is_free(op)}
        shared = free | {argument for argument, following in pairs if argument == following}
        self._ops: dict[bool, list[Op]] = {True: [], False: []}
        self._carried: dict[bool, list[int]] = {True: [], False: []}
        for op in body.ops:
            for is_early in (True, False) if op.results[0] in free else [op.results[0] in early]:
                self._ops[is_early].append(op)
        for position, argument in enumerate(body.arguments):
            self._carried[argument in early].append(position)
        read = [value for op in self._ops[False] for value in tools.uses(op)]
        read += [body.following[position] for position in self._carried[False]]
        self.crossing = [
            value
            for value in dict.fromkeys(read)
            if value in early and value in body.sources and value not in shared
        ]

    def _add(self, is_early: bool, state: list[Value], crossed: list[Value]) -> list[Value]:
        """Adds a copy of one part, and updates `state`. Returns what crosses to the late part."""
        copies = dict(zip(self._body.arguments, state, strict=True))
        copies.update(zip(self.crossing, crossed, strict=False))
        for op in self._ops[is_early]:
            tools.copy(op, copies)
        for position in self._carried[is_early]:
            following = self._body.following[position]
            state[position] = copies.get(following, following)
        return [copies[value] for value in self.crossing]

    def apply(self) -> Op:
        """Returns the loop that replaces the old one."""
        old = self._body.loop
        state, count = list(old.operands), len(old.operands)
        with ir.InsertionPoint(old), old.location:
            crossed = self._add(True, state, [])
            types = [each.type for each in (*state, *crossed)]
            new = ir.Operation.create(
                old.name, types, state + crossed, tools.attributes(old), regions=2
            )
            condition, body = tools.body(old), new.regions[1].blocks.append(*types)
            for each in crossed:
                condition.add_argument(each.type, old.location)
            condition.append_to(new.regions[0])
            with ir.InsertionPoint(body):
                state, crossed = list(body.arguments)[:count], list(body.arguments)[count:]
                self._add(False, state, crossed)
                crossed = self._add(True, state, [])
                stablehlo.return_(state + crossed)
            state = list(new.results)[:count]
            self._add(False, state, list(new.results)[count:])
        tools.replace(old, state)
        return new


def _is_plain(op: Op) -> bool:
    """Whether it may run in another turn. Control flow around a collective may not."""
    if calls.is_collective(op):
        return True
    has_effect = any(tools.has_effect(each) or tools.is_callback(each) for each in tools.walk(op))
    return not has_effect and len(op.results) > 0 and all(map(tools.is_tensor, op.results))


def rotate(loop: Op) -> None:
    """Its collectives must be lowered, and not yet scheduled."""
    count = counting.find(loop)
    if count is None or (counting.turns(loop, count) or 0) < _LEAST_TURNS:
        return
    ops = tools.operations(tools.blocks(loop)[1])[:-1]
    sizes = map(calls.size, filter(calls.is_collective, ops))
    if costs.bucket_bytes(map(costs.work, ops), sizes) is None or not all(map(_is_plain, ops)):
        return
    for choose in (_Body.for_prefetching, _Body.for_deferring):
        body = _Body(loop)
        if early := choose(body, count.position):
            rotation = _Rotation(body, early)
            if calls.total_bytes(rotation.crossing) <= _MOST_CARRIED:
                loop = rotation.apply()
