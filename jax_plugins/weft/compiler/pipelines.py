"""Keeps a pipeline's communication in the order in which it was written.

A *pipeline* is the part of a block from a receive that comes before its send, to where no send is
owed any more. Its devices are at different places in it, so moving a collective into it, or within
it, could make them wait for each other. Neither HLO nor weft's schedule keeps any order but that of
the data. So a value is passed from each communication to the next, and the whole becomes the one
branch of a `case`, which is scheduled as a single collective is.
"""

import itertools
from collections.abc import Iterator

from jax_plugins.weft.compat.mlir import ir, stablehlo
from jax_plugins.weft.compiler import collectives, control, locating, sides
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.calls import contains
from jax_plugins.weft.compiler.ir import Block, Op, Value
from jax_plugins.weft.errors import Unsupported


def _is_asynchronous(op: Op) -> bool:
    return op.name == "stablehlo.async_start" or (tools.call_target(op) or "").endswith("-start")


def communicates(op: Op) -> bool:
    return collectives.is_collective(op) or _is_asynchronous(op)


def _owed(op: Op) -> int:
    """How many more sends are owed after it than before. Branches agree, and loops add none."""
    if sides.is_side(op):
        return -1 if sides.read(op).sends else 1
    is_branch = op.name in tools.CONTROL_FLOW and op.name != "stablehlo.while"
    return sum(map(_owed, tools.operations(tools.body(op)))) if is_branch else 0


def _barrier(values: list[Value]) -> Op:
    return stablehlo.OptimizationBarrierOp(values).operation


def _thread(block: Block, values: list[Value]) -> list[Value]:
    """Passes a value through each of the block's communications in turn."""
    for op in tools.operations(block):
        if communicates(op):
            with ir.InsertionPoint(op), op.location:
                before = _barrier([*values, *op.operands])
                after = _barrier([before.results[0], *op.results])
            after.move_after(op)
            for position, operand in enumerate(list(before.results)[1:]):
                op.operands[position] = operand
            for old, new in zip(op.results, list(after.results)[1:], strict=True):
                old.replace_all_uses_except(new, after)
            values = [after.results[0]]
        elif contains(op, communicates):
            values = control.carry(op, values, _thread)
    return values


def _enclose(ops: list[Op]) -> None:
    inside = {each for op in ops for each in tools.walk(op)}
    made = (value for op in ops for value in op.results)
    uses = {v: [use for use in v.uses if use.owner.operation not in inside] for v in made}
    outputs = [value for value, outer in uses.items() if outer]
    with ops[0].location:
        with ir.InsertionPoint(ops[0]):
            # XLA would inline the branch that a constant chooses.
            [zero] = _barrier([tools.scalar(0, "s32")]).results
            types = [each.type for each in outputs]
            case = ir.Operation.create("stablehlo.case", types, [zero], regions=1)
        for old, new in zip(outputs, case.results, strict=True):
            for use in uses[old]:
                use.owner.operands[use.operand_number] = new
        block = case.regions[0].blocks.append()
        with ir.InsertionPoint(block):
            terminator = stablehlo.ReturnOp(outputs).operation
    for op in ops:
        op.move_before(terminator)
    _thread(block, [zero])


def find(block: Block) -> Iterator[list[Op]]:
    """The operations of each pipeline, in a block at whose start no send is owed."""
    owed, pipeline = 0, []
    for op in tools.operations(block):
        change = _owed(op)
        if not owed and not change:
            for inner in tools.blocks(op):
                yield from find(inner)
            continue
        owed += change
        pipeline.append(op)
        if not owed:
            yield pipeline
            pipeline = []


def keep_in_order(block: Block, name: str) -> None:
    """For the body of `main`, before it is partitioned."""
    for ops in list(find(block)):
        for op in filter(_is_asynchronous, itertools.chain(*map(tools.walk, ops))):
            raise Unsupported(
                f"cannot compile {name}: the asynchronous collective{locating.at(op)} is between a "
                "precv and its psend. Use the plain collective, or move it."
            )
        _enclose(ops)
