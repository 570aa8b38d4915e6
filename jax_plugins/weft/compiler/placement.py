"""Decides which stage each operation of a block goes in."""

import dataclasses

from jax_plugins.weft.compiler import calls, constants, costs, overlap
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Block, Op, Value


@dataclasses.dataclass
class Round:
    """Some computation, then boundaries that don't depend on each other."""

    compute: list[Op] = dataclasses.field(default_factory=list)
    boundaries: list[Op] = dataclasses.field(default_factory=list)
    beside: bool = False
    """Whether a collective is in the background during its computation."""


def is_boundary(op: Op) -> bool:
    return calls.is_collective(op) or calls.is_wait(op) or tools.is_callback(op)


def _rounds(ops: list[Op]) -> list[Round]:
    rounds, under_way, size = [Round()], 0, 0
    made: set[Value] = set()
    for op in ops:
        is_step = calls.contains(op, is_boundary)
        if rounds[-1].boundaries and (
            not is_step or size >= overlap.ROUND_BYTES or not made.isdisjoint(tools.uses(op))
        ):
            rounds.append(Round(beside=under_way > 0))
            made, size = set(), 0
        (rounds[-1].boundaries if is_step else rounds[-1].compute).append(op)
        if is_step:
            made.update(op.results)
            size += calls.size(op) if calls.is_collective(op) else 0
            under_way += calls.is_background(op) - calls.is_wait(op)
    return [*rounds, Round()] if rounds[-1].boundaries else rounds


def _cost_to_keep(value: Value) -> int:
    source = tools.producer(value)
    if source is None or constants.is_free(source):
        return 0
    # A broadcast that nothing else reads will follow its reader.
    follows = source.name == "stablehlo.broadcast_in_dim" and len(list(value.uses)) == 1
    return tools.byte_size(source.operands[0] if follows else value)


def _can_move(op: Op, values: list[Value]) -> bool:
    is_plain = not len(op.regions) and op.name not in ("stablehlo.custom_call", "func.call")
    return is_plain and all(map(tools.is_tensor, (*values, *op.results)))


def _delay(rounds: list[Round], terminator: Op) -> None:
    """Moves each operation to the round that first needs it, if that leaves no more to keep in
    between. An optimizer's arithmetic then fuses with its use, after the gradients are reduced."""
    made = {value for each in rounds for op in each.compute for value in op.results}
    first = dict.fromkeys(terminator.operands, len(rounds) - 1)
    last = dict(first)
    delayed: list[list[Op]] = [[] for _ in rounds]

    def note_reads(values: list[Value], number: int) -> None:
        for value in values:
            first[value] = min(first.get(value, number), number)
            last[value] = max(last.get(value, number), number)

    def round_for(op: Op, values: list[Value], number: int) -> int:
        target = min((first[value] for value in op.results if value in first), default=number)
        if target == number or not _can_move(op, values):
            return number
        # Work that is beside a collective stays there, unless it can be beside another.
        if rounds[number].beside and (target == len(rounds) - 1 or costs.work(op)):
            return number
        longer = (v for v in set(values) if v in made and last.get(v, number) < target)
        return (
            target if sum(map(_cost_to_keep, longer)) <= calls.total_bytes(op.results) else number
        )

    for number, each in reversed(list(enumerate(rounds))):
        for op in each.boundaries:
            note_reads(tools.uses(op), number)
        for op in reversed(each.compute):
            values = tools.uses(op)
            target = round_for(op, values, number)
            delayed[target].append(op)
            note_reads(values, target)
    for each, ops in zip(rounds, delayed, strict=True):
        each.compute = ops[::-1]


def place(block: Block) -> list[Round]:
    """For a block that is scheduled. Each round's computation is a stage, and the last has no
    boundaries."""
    *ops, terminator = tools.operations(block)
    rounds = _rounds(ops)
    _delay(rounds, terminator)
    return rounds
