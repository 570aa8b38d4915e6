"""Lets the gather of an argument start ahead of an optimization barrier.

`jax.checkpoint` puts a layer's weights behind one, so that its backward pass gathers them again and
doesn't keep the first copy. weft never merges two gathers, and bounds how early one starts. The
barrier would only keep it from starting until the layer needs it.
"""

from jax_plugins.weft.compat.mlir import ir, stablehlo
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Op, Value

_BARRIER = "stablehlo.optimization_barrier"
_CONVERT = "stablehlo.convert"
_VIEWS = {
    f"stablehlo.{name}" for name in ("convert", "reshape", "transpose", "slice", "dynamic_slice")
}


def _barriers_from_argument(value: Value) -> list[Value]:
    """The barriers' results on the way to `value`, if it is no more than a view of an argument."""
    found = []
    while (op := tools.producer(value)) is not None:
        if op.name == _BARRIER:
            found += [value] * (len(op.operands) > 1)
            value = op.operands[ir.OpResult(value).result_number]
        elif op.name in _VIEWS:
            value = op.operands[0]
        else:
            return []
    return found


def _alone(value: Value, barrier: Op) -> Value:
    """What has been converted keeps a barrier of its own, or its rounding might be folded away."""
    source = tools.producer(value)
    while source is not None and source.name in _VIEWS - {_CONVERT}:
        source = tools.producer(source.operands[0])
    if source is None:
        return value
    with ir.InsertionPoint(barrier), barrier.location:
        [result] = stablehlo.OptimizationBarrierOp([value]).results
    return result


def release(gathers: list[Op]) -> None:
    """Not for a program with a pipeline, whose order is kept by barriers."""
    # By each barrier's first result: an operation's hash changes with its operands.
    released: dict[Value, set[int]] = {}
    for value in (value for op in gathers for value in op.operands):
        for result in _barriers_from_argument(value):
            barrier, position = result.owner.operation, ir.OpResult(result).result_number
            result.replace_all_uses_with(_alone(barrier.operands[position], barrier))
            released.setdefault(barrier.results[0], set()).add(position)
    for first, positions in released.items():
        barrier = first.owner.operation
        values = list(barrier.operands)
        if kept := [at for at in range(len(values)) if at not in positions]:
            with ir.InsertionPoint(barrier), barrier.location:
                rest = stablehlo.OptimizationBarrierOp([values[at] for at in kept])
            for at, result in zip(kept, rest.results, strict=True):
                values[at] = result
        tools.replace(barrier, values)
