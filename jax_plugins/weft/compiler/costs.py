"""Rough costs, which say whether a block's collectives are worth running beside its computation.

They come from shapes alone, since one artifact serves every process and any network.
"""

import math
from collections.abc import Iterable

from jax_plugins.weft.compiler import calls
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Op

_PRODUCTS = {f"stablehlo.{name}" for name in ("dot_general", "dot", "convolution")}
_HEAVY = {
    *_PRODUCTS,
    *(f"stablehlo.{name}" for name in ("fft", "sort", "custom_call", "composite")),
    "func.call",
}
_LARGE_OPERAND = 64 << 10
_FLOPS_A_BYTE = 8

# A bucket costs a handover between threads, and with a vendor's driver a stage or two.
LEAST_BUCKET = 256 << 10
MOST_BUCKET = 32 << 20
_MOST_BUCKETS = 32
_FLOPS_A_BUCKET = 24_000_000


def _flops(op: Op) -> int:
    name = op.name
    if name not in _HEAVY or calls.is_collective(op) or calls.is_wait(op):
        return 0
    if all(tools.byte_size(each) < _LARGE_OPERAND for each in op.operands):
        return 0
    flops = _FLOPS_A_BYTE * calls.total_bytes(op.operands)
    if name in _PRODUCTS:
        # Exact for two matrices, each of whose three lengths is in two of the shapes.
        shapes = map(tools.shape, (*op.operands, op.result))
        flops += 2 * math.isqrt(math.prod(map(math.prod, shapes)))
    return flops


def work(op: Op) -> int:
    """In flops, with one turn of a loop. It is 0 unless `op` is heavy: all else may be fused."""
    return sum(map(_flops, tools.walk(op))) if op.name in tools.CONTROL_FLOW else _flops(op)


def bucket_bytes(works: Iterable[int], sizes: Iterable[int]) -> int | None:
    """For a block with that work and those collectives. None if overlap would gain it nothing."""
    count, total = min(sum(works) // _FLOPS_A_BUCKET, _MOST_BUCKETS), sum(sizes)
    if count == 0 or total < LEAST_BUCKET:
        return None
    return min(max(total // count, LEAST_BUCKET), MOST_BUCKET)
