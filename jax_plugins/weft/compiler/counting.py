"""Finds the loops that the host can count, so that a plan never reads their conditions."""

import dataclasses
import re

import numpy as np

from jax_plugins.weft.compat.mlir import stablehlo
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Op, Value

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}


@dataclasses.dataclass(frozen=True)
class Count:
    """The loop goes on while `counter comparison limit`, and adds `step` to it each time."""

    position: int
    """The counter's, among the values that the loop carries."""
    comparison: str
    limit: Value
    """From outside the loop, or a constant."""
    step: int


def _is_whole(value: Value) -> bool:
    name = tools.element(value).name if tools.is_tensor(value) else ""
    return bool(re.fullmatch(r"[su](8|16|32|64)", name)) and not tools.shape(value)


def _as_int64(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def literal(value: Value) -> int | None:
    """The bits of a constant whole number, as an int64."""
    op = tools.producer(value)
    if op is None or op.name != "stablehlo.constant" or not _is_whole(value):
        return None
    return _as_int64(int(np.array(op.attributes["value"]).item()))


def _step(counter: Value, following: Value) -> int | None:
    op = tools.producer(following)
    if op is None or op.name not in ("stablehlo.add", "stablehlo.subtract"):
        return None
    left, right = op.operands
    if op.name == "stablehlo.add" and right == counter:
        left, right = right, left
    step = literal(right) if left == counter else None
    return step if step is None or op.name == "stablehlo.add" else _as_int64(-step)


def find(loop: Op) -> Count | None:
    condition, body = tools.blocks(loop)
    *inside, terminator = tools.operations(condition)
    others = [op for op in inside if op.name != "stablehlo.constant"]
    if [op.name for op in others] != ["stablehlo.compare"]:
        return None
    [compare] = others
    if terminator.operands[0] != compare.result or not _is_whole(compare.operands[0]):
        return None
    parameters, following = list(condition.arguments), list(tools.operations(body)[-1].operands)
    comparison = stablehlo.ComparisonDirectionAttr(compare.attributes["comparison_direction"]).value
    left, right = compare.operands
    for counter, limit, holds in (left, right, comparison), (right, left, _MIRRORED[comparison]):
        if counter not in parameters:
            continue
        position = parameters.index(counter)
        step = _step(body.arguments[position], following[position])
        if limit in parameters:
            carried = parameters.index(limit)
            if following[carried] != body.arguments[carried]:
                continue
            limit = loop.operands[carried]
        if step is not None:
            return Count(position, holds, limit, step)
    return None


def turns(loop: Op, count: Count) -> int | None:
    """How many times it runs, if it counts up between constants."""
    start, limit = literal(loop.operands[count.position]), literal(count.limit)
    if start is None or limit is None or count.comparison != "LT":
        return None
    return len(range(start, limit, count.step)) if start >= 0 and count.step > 0 else None


def take_over(loop: Op) -> Count | None:
    """If the host can count this `while`, its body is changed to leave the counter as it is."""
    if count := find(loop):
        body = tools.blocks(loop)[1]
        terminator = tools.operations(body)[-1]
        following = terminator.operands[count.position]
        terminator.operands[count.position] = body.arguments[count.position]
        if not list(following.uses):
            following.owner.operation.erase()
    return count
