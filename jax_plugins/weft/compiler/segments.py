"""Cuts a long run of in-program collectives into functions that XLA must not inline.

XLA:CPU compares every pair of a function's operations to find which may run together, and the
chain makes all pairs of collectives conflict. Its time and memory grow with the square of their
number, so that is kept small.
"""

from jax_plugins.weft.compat.mlir import func, ir
from jax_plugins.weft.compiler import constants
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Block, Module, Op, Value

# Nothing overlaps the end of a segment or is fused across it, so a block of ordinary length is
# left whole.
LONG = 256
LENGTH = 64


def _take_needed(last: Op, waiting: dict[Op, int]) -> list[Op]:
    """`last` and all that leads to it among `waiting`, which gives each one's place."""
    found, fresh = {last: waiting.pop(last)}, [last]
    while fresh:
        for source in map(tools.producer, tools.uses(fresh.pop())):
            if source in waiting:
                found[source] = waiting.pop(source)
                fresh.append(source)
    return sorted(found, key=found.__getitem__)


def _outline(module: Module, name: str, ops: list[Op]) -> None:
    """Puts a call where the last of `ops` was. What else read their results must come after it."""
    with ir.InsertionPoint(module.body):
        function: Op = func.FuncOp(name, ([], [])).operation
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    block = function.regions[0].blocks.append()
    inside = {each for op in ops for each in tools.walk(op)}
    made = [value for op in ops for value in op.results]
    outputs = [v for v in made if any(use.owner.operation not in inside for use in v.uses)]
    own: dict[Value, Value] = dict(zip(made, made, strict=True))
    inputs: list[Value] = []

    def bring(value: Value) -> Value:
        if value not in own:
            source = tools.producer(value)
            if source is not None and constants.is_free(source):
                operands = list(map(bring, source.operands))
                copy = source.clone(ip=ir.InsertionPoint(block))
                for position, operand in enumerate(operands):
                    copy.operands[position] = operand
                own[value] = copy.result
            else:
                inputs.append(value)
                own[value] = block.add_argument(value.type, ir.Location.unknown())
        return own[value]

    for value in (value for op in ops for value in tools.uses(op)):
        bring(value)
    types = [each.type for each in outputs]
    with ir.InsertionPoint(ops[-1]):
        call = func.CallOp(types, name, inputs).operation
    tools.set_hints(call, {"inlineable": ir.StringAttr.get("false")})
    for old, new in zip(outputs, call.results, strict=True):
        for use in [use for use in old.uses if use.owner.operation not in inside]:
            use.owner.operands[use.operand_number] = new
    for op in inside:
        for position, operand in enumerate(op.operands):
            if own.get(operand, operand) != operand:
                op.operands[position] = own[operand]
    with ir.InsertionPoint(block):
        terminator = func.ReturnOp(outputs).operation
    for op in ops:
        op.move_before(terminator)
    tools.set_signature(function, types)


def _cut_block(module: Module, block: Block, name: str) -> None:
    *ops, terminator = tools.operations(block)
    # A collective in the background goes in the segment of its wait.
    calls = [op for op in ops if tools.call_target(op) in (tools.COLLECTIVE, tools.WAIT)]
    if len(calls) <= LONG:
        return
    waiting = {op: place for place, op in enumerate(ops) if not constants.is_free(op)}
    segments = [_take_needed(last, waiting) for last in calls[LENGTH - 1 :: LENGTH]]
    for op in (op for part in (*segments, waiting) for op in part):
        op.move_before(terminator)
    for number, segment in enumerate(segments):
        _outline(module, f"{name}_{number}", segment)


def cut(module: Module) -> None:
    """The chain must be in place."""
    ops = tools.walk(tools.functions(module)["main"])
    blocks = [block for op in ops if op.name in tools.CONTROL_FLOW for block in tools.blocks(op)]
    for number, block in enumerate([*blocks, tools.body(ops[-1])]):
        _cut_block(module, block, f"weft_segment_{number}")
