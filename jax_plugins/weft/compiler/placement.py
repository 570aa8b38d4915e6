"""Decides which stage each operation of a block goes in."""

import dataclasses

from jax_plugins.weft.compiler import calls, costs, overlap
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


def _delay(rounds: list[Round], terminator: Op) -> None:
    """Moves each operation to the round that first needs it, if that leaves no more to keep in
    between. An optimizer's arithmetic then fuses with its use, after the gradients are reduced."""
    made = {value for each in rounds for op in each.compute for value in op.results}
    needed = dict.fromkeys(terminator.operands, len(rounds) - 1)
    delayed: list[list[Op]] = [[] for _ in rounds]
    for number, each in reversed(list(enumerate(rounds))):
        for op in each.boundaries:
            needed.update(dict.fromkeys(tools.uses(op), number))
        for op in reversed(each.compute):
            values, results, target = tools.uses(op), list(op.results), number
            is_plain = not len(op.regions) and op.name not in ("stablehlo.custom_call", "func.call")
            stays = each.beside and costs.work(op)
            kept = sum(tools.byte_size(value) for value in set(values) if value in made)
            if is_plain and not stays and all(map(tools.is_tensor, values + results)):
                wanted = [needed[value] for value in results if value in needed]
                if wanted and kept <= sum(map(tools.byte_size, results)):
                    target = min(wanted)
            if each.beside and target == len(rounds) - 1:
                target = number  # Nothing would be beside it there.
            delayed[target].append(op)
            needed.update({value: min(needed.get(value, target), target) for value in values})
    for each, ops in zip(rounds, delayed, strict=True):
        each.compute = ops[::-1]


def place(block: Block) -> list[Round]:
    """For a block that is scheduled. Each round's computation is a stage, and the last has no
    boundaries."""
    *ops, terminator = tools.operations(block)
    rounds = _rounds(ops)
    _delay(rounds, terminator)
    return rounds
