"""Puts a block's operations in the order of its rounds, and merges collectives that go together."""

import collections
from collections.abc import Callable

from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compiler import calls, overlap
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.artifact_pb2 import Collective
from jax_plugins.weft.compiler.ir import Block, Op

_IN_BUCKETS = ("all-reduce", "all-gather", "reduce-scatter")


def arrange(block: Block, collectives: list[Collective], is_boundary: Callable[[Op], bool]) -> None:
    """A collective that doesn't land at once goes to the background, and gets a wait."""
    terminator = tools.operations(block)[-1]
    under_way: collections.deque[list[Op]] = collections.deque()

    def append(ops: list[Op]) -> None:
        for op in ops:
            op.move_before(terminator)

    def start(buckets: list[overlap.Bucket]) -> None:
        for bucket in buckets:
            append(bucket)
            under_way.append(_merge_alike(bucket, collectives, is_bucket=True))

    for each in overlap.rounds(block, is_boundary):
        append(each.compute)
        if not each.boundaries:
            start(each.started)
        for op in (op for _ in range(each.landed) for op in under_way.popleft()):
            _send_to_background(op, terminator)
        if each.boundaries:
            append(each.boundaries)
            for inner in (inner for op in each.boundaries for inner in tools.blocks(op)):
                arrange(inner, collectives, is_boundary)
            own = list(filter(calls.is_collective, each.boundaries))
            _merge_alike(own, collectives, is_bucket=False)
            start(each.started)


def _send_to_background(op: Op, until: Op) -> None:
    op.attributes["call_target_name"] = ir.StringAttr.get(tools.BACKGROUND_COLLECTIVE)
    with ir.InsertionPoint(until), op.location:
        types = [each.type for each in op.results]
        wait = tools.collective_call(0, list(op.results), types, tools.WAIT)
    for old, new in zip(op.results, wait.results, strict=True):
        old.replace_all_uses_except(new, wait)


def _merge_alike(ops: list[Op], collectives: list[Collective], is_bucket: bool) -> list[Op]:
    """Outside a bucket, only small all-reduces. XLA's own combiner runs too late to do that.
    Returns the calls that are left, in order."""
    if len(ops) < 2:
        return ops
    alike: dict[bytes | int, list[Op]] = {}
    for place, op in enumerate(ops):
        spec = collectives[tools.config_index(op)]
        if is_bucket:
            can_merge = spec.kind in _IN_BUCKETS
        else:
            can_merge = spec.kind == "all-reduce" and calls.size(op) <= calls.SMALL_BYTES
        key: bytes | int = place
        if can_merge and not spec.teams:
            key = Collective(
                kind=spec.kind, reducer=spec.reducer, dtype=spec.dtype, groups=spec.groups
            ).SerializeToString()
        alike.setdefault(key, []).append(op)
    return [_merge(each, collectives) if len(each) > 1 else each[0] for each in alike.values()]


def _merge(ops: list[Op], collectives: list[Collective]) -> Op:
    specs = [collectives[tools.config_index(op)] for op in ops]
    # A new one, since copies of a loop's body share theirs.
    collectives.append(spec := Collective())
    spec.CopyFrom(specs[0])
    more = f" and {len(specs) - 3} more" if len(specs) > 3 else ""
    spec.operands = ", ".join(each.operands for each in specs[:3]) + more
    with ir.InsertionPoint(ops[0]), ops[0].location:
        operands, types = [op.operands[0] for op in ops], [op.result.type for op in ops]
        merged = tools.collective_call(len(collectives) - 1, operands, types)
    for op, result in zip(ops, merged.results, strict=True):
        tools.replace(op, [result])
    return merged


def renumber(main: Op, collectives: list[Collective]) -> list[Collective]:
    """The collectives that are still called, with their calls numbered to match."""
    kept = []
    for op in filter(calls.is_collective, tools.walk(main)):
        kept.append(collectives[tools.config_index(op)])
        op.attributes["backend_config"] = ir.DictAttr.get({"index": tools.integer(len(kept) - 1)})
    return kept
