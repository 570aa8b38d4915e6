"""Puts a matrix product's transpose back beside it, where the partitioner has parted them.

JAX writes a weight's gradient as a product and a transpose, which a compiler folds into one product
of swapped operands. Over a sharded batch a reduction comes between them, and the transpose
would have to move every element.
"""

from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Op, Value

_PRODUCTS = ("stablehlo.dot", "stablehlo.dot_general")


def _source(value: Value, names: tuple[str, ...]) -> Op | None:
    """The operation with one of these names that makes only `value`, for only one reader."""
    op = tools.producer(value)
    if op is None or op.name not in names:
        return None
    return op if len(op.results) == 1 == len(list(value.uses)) else None


def hoist(transposes: list[Op]) -> None:
    for op in transposes:
        total = _source(op.operands[0], ("stablehlo.all_reduce", "stablehlo.reduce_scatter"))
        if total is None or _source(product := total.operands[0], _PRODUCTS) is None:
            continue
        order = list(op.attributes["permutation"])
        if (axis := tools.attribute(total, "scatter_dimension")) is not None:
            # Shares along any other dimension would have to be copied together.
            if order[0] != axis.value:
                continue
            total.attributes["scatter_dimension"] = ir.IntegerAttr.get(axis.type, 0)
        transposed, summed = op.result, total.result
        summed.set_type(transposed.type)
        transposed.replace_all_uses_with(summed)
        # A reduction may give a wider type than it takes.
        transposed.set_type(tools.tensor([tools.shape(product)[each] for each in order], product))
        op.operands[0], total.operands[0] = product, transposed
        op.move_before(total)
