"""Keeps large constants out of the partitioner, which would copy each many times over, and
those that it would change.

Each goes through it as a custom call. XLA partitions the two alike: every device has the whole
value, and slices its share from that.
"""

import re

from jax_plugins.weft.compat import partitioner
from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Block, Op, Value

LARGE_BYTES = 256 << 10
_STAND_IN = "weft_constant"
# In MLIR's text: a number near the least of f32, a complex one near its greatest, or raw bytes.
_EXTREME = re.compile(r'(?i)e-(3[7-9]|[4-9]\d|\d{3})|e\+(38|308).*complex|"0x')


def is_large(op: Op) -> bool:
    """One value repeated takes no room. It is told by its text, since a complex constant's value
    can't be read."""
    return (
        op.name == "stablehlo.constant"
        and tools.byte_size(op.result) >= LARGE_BYTES
        and "__elided__" in op.get_asm(large_elements_limit=1, use_local_scope=True)
    )


def is_free(op: Op) -> bool:
    """Whether it is better made again where it is used, since it can be fused there."""
    if op.name == "stablehlo.broadcast_in_dim":
        source = tools.producer(op.operands[0])
        return source is not None and is_free(source)
    return op.name in ("stablehlo.constant", "stablehlo.iota") and not is_large(op)


def is_fragile(op: Op) -> bool:
    """Whether it might not survive as HLO's text, which is all that an older jaxlib shows. That
    has zero for the smallest floats, and can't be parsed with the largest complex ones."""
    return (
        not partitioner.HAS_HOOK
        and op.name == "stablehlo.constant"
        and tools.element(op.result).name in ("bf16", "f32", "f64", "c64", "c128")
        and _EXTREME.search(op.get_asm(use_local_scope=True)) is not None
    )


def set_aside(constants: list[Op]) -> None:
    """Takes them out of their module. Shardy gives each use of a constant a sharding of its own, so
    each gets its own call."""
    for number, op in enumerate(constants):
        shardings = {k: op.attributes[k] for k in tools.SHARDINGS if k in op.attributes}
        for count, use in enumerate(list(op.result.uses)):
            attributes = {
                "call_target_name": ir.StringAttr.get(_STAND_IN),
                "backend_config": ir.StringAttr.get(f"{number} {count}"),
                **shardings,
            }
            with ir.InsertionPoint(op), op.location:
                call = ir.Operation.create(
                    "stablehlo.custom_call", [op.result.type], [], attributes
                )
            use.owner.operands[use.operand_number] = call.result
        for name in shardings:
            del op.attributes[name]
        op.detach_from_parent()


def put_back(calls: list[Op], constants: list[Op]) -> None:
    """`calls` are the custom calls of the partitioned module, in order."""
    made: dict[tuple[Block, int], Value] = {}
    for op in calls:
        if tools.call_target(op) == _STAND_IN:
            number = int(op.attributes["backend_config"].value.split()[0])
            if (op.block, number) not in made:
                made[op.block, number] = constants[number].clone(ip=ir.InsertionPoint(op)).result
            tools.replace(op, [made[op.block, number]])
