"""Makes a reduce-scatter of an all-reduce of which each device keeps only its own share.

That is how the partitioner writes the gradient of a sharded weight, and it sends twice the bytes.
"""

import numpy as np

from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compiler import calls
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.groups import Grid
from jax_plugins.weft.compiler.ir import Op, Value

_MOST_STEPS = 16


def _on_each_device(value: Value, grid: Grid, steps: int = _MOST_STEPS) -> np.ndarray | None:
    """A row for each device, if `value` is whole numbers that are looked up by the partition."""
    op, name = tools.producer(value), tools.element(value).name
    if op is None or not steps or name not in ("s32", "u32", "s64"):
        return None
    if op.name == "stablehlo.partition_id":
        return (np.arange(grid.size) % grid.partitions)[:, None]
    if op.name == "stablehlo.constant" and len(tools.shape(value)) < 2:
        row = np.broadcast_to(np.array(op.attributes["value"]), tools.shape(value)).ravel()
        return np.broadcast_to(row, (grid.size, len(row)))
    if op.name == "stablehlo.reshape":
        return _on_each_device(op.operands[0], grid, steps - 1)
    if op.name == "stablehlo.dynamic_slice" and tools.shape(value) == [1]:
        table, start = (_on_each_device(each, grid, steps - 1) for each in op.operands)
        if table is not None and start is not None:
            return np.take_along_axis(table, start.clip(0, table.shape[1] - 1), 1)
    return None


def _scattered_axis(total: Op, share: Op, grid: Grid) -> int | None:
    whole, part = tools.shape(total.result), tools.shape(share.result)
    axes = [axis for axis in range(len(whole)) if whole[axis] != part[axis]]
    if len(axes) != 1:
        return None
    [axis] = axes
    if (starts := _on_each_device(share.operands[1 + axis], grid)) is None:
        return None
    in_order = list(range(0, whole[axis], part[axis]))
    is_even = whole[axis] % part[axis] == 0
    fits = is_even and all(starts[group, 0].tolist() == in_order for group in grid.groups(total))
    return axis if fits else None


def create(ops: list[Op], grid: Grid) -> None:
    """`ops` are all-reduces. Small ones are left, since those can be merged."""
    for total in ops:
        if len(total.results) != 1 or tools.byte_size(total.result) <= calls.SMALL_BYTES:
            continue
        share = tools.only_user(total.result, "stablehlo.dynamic_slice")
        if share is None or not tools.byte_size(share.result):
            continue
        if (axis := _scattered_axis(total, share, grid)) is None:
            continue
        attributes = tools.attributes(total)
        attributes["scatter_dimension"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), axis)
        with ir.InsertionPoint(total), total.location:
            types, operands = [share.result.type], list(total.operands)
            new = ir.Operation.create(
                "stablehlo.reduce_scatter", types, operands, attributes, regions=1
            )
        tools.body(total).append_to(new.regions[0])
        tools.replace(share, [new.result])
        total.erase()
