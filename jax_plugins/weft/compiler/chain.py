"""Passes the chain through an in-program executable's collectives, loops and branches.

It tells a call which launch it is part of. It also keeps their order, or XLA would run independent
calls in a different order on each device.

XLA:CPU runs whatever is ready, and gives a buffer to later work as soon as it thinks it free. So a
collective in the background takes three calls, of which the first and last are on the chain:

1. A *mark* comes after its operands and the work before it, and gives it a ticket.
2. The collective itself takes the ticket, and gives XLA a future. It doesn't wait for the one
   before it, so that the links need no thread of XLA's between the two.
3. Its *wait* comes after the work beside it, which therefore can't be given its buffers.

XLA might begin the work beside it first, and have no thread left to start the collective with. So
that work takes an operand from a later mark. This can cost a copy, so it isn't done for a
collective that follows both heavy work and another collective, which keeps the links busy.
"""

import collections
import dataclasses
from collections.abc import Sequence

from jax_plugins.weft.compat.mlir import ir, stablehlo
from jax_plugins.weft.compiler import calls, constants, control, costs, segments
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.artifact_pb2 import Collective
from jax_plugins.weft.compiler.ir import Block, Op, Value
from jax_plugins.weft.errors import Unsupported

# As the index of a call. See LaunchContext.
_NOTHING, _SUCCESS, _TICKET = -1, -2, -3
# As the index of the collective before one in the background.
_NONE = -1
# XLA copies an argument to pass it through a mark. That is little beside this much work.
_FLOPS_A_COPIED_BYTE = 256
_VIEWS = ("stablehlo.transpose", "stablehlo.reshape")


def report_success(block: Block, chain: Value) -> None:
    """Adds a call that comes after the chain and every result."""
    terminator = tools.operations(block)[-1]
    results = [each for each in dict.fromkeys(terminator.operands) if tools.byte_size(each)]
    with ir.InsertionPoint(terminator):
        tools.collective_call(_SUCCESS, [chain, *results], [chain.type])


def thread(block: Block, chain: Value, collectives: list[Collective]) -> Value:
    """Returns the chain's end."""
    threader = _Threader(chain, collectives)
    for op in tools.operations(block):
        threader.visit(op)
    return threader.chain


@dataclasses.dataclass
class _Flight:
    call: Op
    index: int
    operands: list[Value]
    """Empty if it works in its results."""


class _Threader:
    def __init__(self, chain: Value, collectives: list[Collective]) -> None:
        self.chain, self._collectives = chain, collectives
        # XLA takes quadratic time to prove that a long run of calls can share a buffer.
        self._is_long = len(collectives) > segments.LONG
        self._flights: collections.deque[_Flight] = collections.deque()
        self._computed: list[Op] = []
        # The values that come after the latest start, while any collective is in the background.
        self._after_start: set[Value] = set()
        self._is_urgent = False

    def visit(self, op: Op) -> None:
        target = tools.call_target(op)
        if target in (tools.COLLECTIVE, tools.BACKGROUND_COLLECTIVE, tools.WAIT):
            with ir.InsertionPoint(op), op.location:
                if target == tools.COLLECTIVE:
                    self._run(op)
                elif target == tools.WAIT:
                    self._wait(op)
                else:
                    self._start(op)
        elif not len(op.regions) or not any(map(calls.is_collective, tools.walk(op))):
            self._computed.append(op)
            if self._flights and self._is_urgent:
                self._keep_after_start(op)
            return
        elif op.name in tools.CONTROL_FLOW:
            [self.chain] = control.carry(
                op, [self.chain], lambda b, v: [thread(b, v[0], self._collectives)]
            )
        else:
            raise Unsupported(f"a collective inside {op.name} is not supported")
        self._computed.clear()

    def _on_chain(
        self,
        index: int,
        operands: Sequence[Value],
        results: Sequence[Value],
        aliases: Sequence[tuple[int, int]] = (),
        target: str = tools.COLLECTIVE,
    ) -> list[Value]:
        """`aliases` are of results and operands, and count the chain."""
        aliases = aliases if self._is_long else [(0, 0), *aliases]
        call = _call(index, [self.chain, *operands], [self.chain, *results], aliases, target)
        self.chain, *made = call.results
        return made

    def _run(self, op: Op) -> None:
        index, operands, results = tools.config_index(op), list(op.operands), list(op.results)
        kind, aliases = self._collectives[index].kind, []
        if self._is_long and calls.total_bytes(results) <= calls.SMALL_BYTES:
            pass
        elif kind == "all-reduce":
            aliases = [(i, i) for i, each in enumerate(operands, 1) if _can_overwrite(each)]
        elif kind == "ragged-all-to-all" and _can_overwrite(operands[1]):
            aliases = [(1, 2)]
        if not aliases:
            operands = list(map(_before_reshape, operands))
            results = list(map(_after_reshape, results))
        _replace(op, self._on_chain(index, operands, results, aliases))

    def _start(self, op: Op) -> None:
        index, operands = tools.config_index(op), list(op.operands)
        wait = next(iter(op.results[0].uses)).owner.operation
        results = list(wait.results)
        is_in_place = self._collectives[index].kind == "all-reduce" and all(
            map(_can_overwrite, operands)
        )
        if not is_in_place:
            operands = list(map(_before_reshape, operands))
            results = list(map(_after_reshape, results))
        earlier = [*operands, *_last_results(self._computed, list(op.operands))]
        [ticket] = self._on_chain(_TICKET, earlier, [self.chain])
        aliases = [(i, i) for i in range(1 + is_in_place * len(operands))]
        call = _call(
            index, [ticket, *operands], [ticket, *results], aliases, tools.BACKGROUND_COLLECTIVE
        )
        after = self._flights[-1].index if self._flights else _NONE
        config = {"index": tools.integer(index), "after": tools.integer(after)}
        call.attributes["backend_config"] = ir.DictAttr.get(config)
        self._flights.append(_Flight(call, index, [] if is_in_place else operands))
        for position in range(len(wait.operands)):
            wait.operands[position] = self.chain
        op.erase()
        self._after_start.clear()
        if after == _NONE or any(map(costs.work, self._computed)):
            self._is_urgent = after == _NONE

    def _keep_after_start(self, op: Op) -> None:
        if self._after_start.isdisjoint(tools.uses(op)):
            if (operand := _operand_to_pass(op)) is None:
                return
            self._pass_through_mark(operand, op)
        self._after_start.update(op.results)

    def _pass_through_mark(self, value: Value, reader: Op) -> None:
        """Whatever reads it from here on gets the mark's result, so that XLA need keep no copy."""
        views: list[Op] = []
        while (source := tools.producer(value)) is not None and source.name in _VIEWS:
            views.insert(0, source)
            value = source.operands[0]
        with ir.InsertionPoint(reader), reader.location:
            [new] = self._on_chain(_NOTHING, [value], [value], [(1, 1)])
            copies = {value: new}
            for view in views:
                tools.copy(view, copies)
        for old, new in copies.items():
            self._after_start.add(new)
            for use in list(old.uses):
                user = use.owner.operation
                if user.block == reader.block and not user.is_before_in_block(reader):
                    user.operands[use.operand_number] = new

    def _wait(self, op: Op) -> None:
        if beside := _last_results(self._computed, []):
            self._on_chain(_NOTHING, beside, [])
        flight = self._flights.popleft()
        ticket, *results = flight.call.results
        aliases = [(i, i + 1) for i in range(1, 1 + len(results))]
        operands = [ticket, *results, *flight.operands]
        made = self._on_chain(flight.index, operands, results, aliases, tools.WAIT)
        self._after_start.update(_replace(op, made))


def _last_results(ops: list[Op], known: list[Value]) -> list[Value]:
    """Values that, with those that are `known`, come after all the heavy ones among `ops`."""
    covered, found, passed = set(known), [], set(ops)
    for op in reversed(ops):
        if covered.isdisjoint(op.results):
            if not costs.work(op) or calls.contains(op, tools.has_effect):
                continue
            used = (each for each in op.results if _is_plain(each) and list(each.uses))
            found += [_after_transpose(each, passed) for each in used]
        covered.update(tools.uses(op))
    return found


def _is_plain(value: Value) -> bool:
    """Whether a call can take it as it is."""
    return tools.byte_size(value) > 0 and tools.element(value).bits >= 8


def _operand_to_pass(op: Op) -> Value | None:
    """The cheapest to pass through a mark, if `op` is heavy and that is worth it."""
    if not (work := costs.work(op)):
        return None
    sources = {value: tools.producer(value) for value in op.operands if _is_plain(value)}
    fitting = [
        value
        for value, source in sources.items()
        if tools.byte_size(value) * _FLOPS_A_COPIED_BYTE <= work
        or (source is not None and source.name not in _VIEWS and not constants.is_free(source))
    ]
    return min(fitting, key=lambda v: (sources[v] is None, tools.byte_size(v)), default=None)


def _after_transpose(value: Value, passed: set[Op]) -> Value:
    """XLA folds a transpose into a product only if nothing else reads that."""
    user = tools.only_user(value, "stablehlo.transpose")
    return user.result if user is not None and user in passed else value


def _can_overwrite(value: Value) -> bool:
    """XLA would copy anything else first, which costs more than writing to a new buffer."""
    owner = value.owner
    if isinstance(owner, ir.Block):
        is_temporary = owner.owner.operation.name == "stablehlo.while"
    else:
        is_temporary = owner.operation.name != "stablehlo.constant"
    return is_temporary and sum(not _is_mark(use.owner.operation) for use in value.uses) == 1


def _is_mark(op: Op) -> bool:
    return tools.call_target(op) == tools.COLLECTIVE and tools.config_index(op) < 0


def _before_reshape(value: Value) -> Value:
    """A call sees only bytes, and XLA may fuse a reshape with what came before, into a copy."""
    source = tools.producer(value)
    is_reshaped = source is not None and source.name == "stablehlo.reshape"
    return source.operands[0] if source is not None and is_reshaped else value


def _after_reshape(value: Value) -> Value:
    user = tools.only_user(value, "stablehlo.reshape")
    return value if user is None else user.result


def _call(
    index: int,
    operands: Sequence[Value],
    like: Sequence[Value],
    aliases: Sequence[tuple[int, int]],
    target: str,
) -> Op:
    call = tools.collective_call(index, operands, [each.type for each in like], target)
    is_tuple = len(like) > 1
    call.attributes["output_operand_aliases"] = ir.ArrayAttr.get(
        [stablehlo.OutputOperandAlias.get([r] * is_tuple, operand, []) for r, operand in aliases]
    )
    for name, values in (("operand_layouts", call.operands), ("result_layouts", call.results)):
        call.attributes[name] = ir.ArrayAttr.get([_row_major(each) for each in values])
    return call


def _replace(op: Op, values: list[Value]) -> list[Value]:
    pairs = zip(values, op.results, strict=True)
    tools.replace(op, shaped := [tools.reshape(new, tools.shape(old)) for new, old in pairs])
    return shaped


def _row_major(value: Value) -> ir.Attribute:
    rank = len(tools.shape(value))
    order = list(reversed(range(rank))) if rank else ""
    return ir.Attribute.parse(f"dense<{order}> : tensor<{rank}xindex>")
