"""Lowers StableHLO's collectives to the few that the runtime has.

Those work on whole bytes, split and stack along the first dimension, and reduce only with a kernel.
Everything else is done around them, in the program. A driver's own library gets what it can do.
"""

import math
from collections.abc import Callable, Sequence

from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler import library, locating, sides
from jax_plugins.weft.compiler.artifact_pb2 import Collective
from jax_plugins.weft.compiler.calls import SMALL_BYTES
from jax_plugins.weft.compiler.dtypes import ElementType
from jax_plugins.weft.compiler.groups import Grid, Groups
from jax_plugins.weft.compiler.ir import Op, Value, convert, element, move_axis, reshape, shape
from jax_plugins.weft.errors import Unsupported

_REDUCERS = {
    "stablehlo.add": "sum",
    "stablehlo.multiply": "product",
    "stablehlo.minimum": "min",
    "stablehlo.maximum": "max",
    "stablehlo.and": "and",
    "stablehlo.or": "or",
    "stablehlo.xor": "xor",
}
_ON_BOOLEANS = {"sum": "or", "max": "or", "product": "and", "min": "and"}
_UNSUPPORTED = ("stablehlo.send", "stablehlo.recv", "stablehlo.infeed", "stablehlo.outfeed")


def is_collective(op: Op) -> bool:
    return (tools.call_target(op) or op.name) in KINDS


def _widened(kind: ElementType, reducer: str = "none") -> str:
    """Narrow floats add up in f32, and are rounded once, as on JAX's CPU backend. Elements smaller
    than a byte are packed, so a share of them needn't start on one."""
    if reducer != "none" and kind.name == "pred":
        return "u8"
    if reducer != "none" and "f" in kind.name and kind.bits < 32:
        return "f32"
    return kind.name if kind.bits >= 8 else {"s": "s8", "u": "u8", "f": "f16"}[kind.name[0]]


def _movable(value: Value) -> Value:
    return convert(value, _widened(element(value)))


def _kernel(op: Op) -> str | None:
    """The name of the kernel that does what the body of `op` does."""
    block = tools.body(op)
    inside = tools.operations(block)
    if len(inside) != 2 or set(inside[0].operands) != set(block.arguments):
        return None
    if list(inside[1].operands) != list(inside[0].results):
        return None
    name, kind = _REDUCERS.get(inside[0].name), element(block.arguments[0]).name
    if kind == "pred":
        return _ON_BOOLEANS.get(name or "", name)
    return None if kind.startswith("c") and name in ("min", "max") else name


def _split(value: Value, axis: int, count: int) -> Value:
    """Cuts `axis` into `count` shares, and stacks them in front."""
    dimensions = shape(value)
    dimensions[axis : axis + 1] = [count, dimensions[axis] // count]
    return move_axis(reshape(value, dimensions), axis, 0)


def _join(stacked: Value, axis: int) -> Value:
    count, *dimensions = shape(stacked)
    dimensions[axis] *= count
    return reshape(move_axis(stacked, 0, axis), dimensions)


def _fold(op: Op, stacked: Value) -> Value:
    """Reduces the first dimension with the body of `op`, in the same order on every device."""
    count, *dimensions = shape(stacked)
    parts = [reshape(tools.rows(stacked, i, i + 1), dimensions) for i in range(count)]
    total = parts[0]
    for part in parts[1:]:
        axes: dict[str, ir.Attribute] = {
            "dimensions": ir.DenseI64ArrayAttr.get(range(len(dimensions)))
        }
        step = ir.Operation.create("stablehlo.map", [total.type], [total, part], axes, regions=1)
        copy = op.clone().operation
        tools.body(copy).append_to(step.regions[0])
        copy.erase()
        total = step.result
    return total


class Lowering:
    """Rewrites operations one by one, and lists the collectives that the result calls."""

    def __init__(self, grid: Grid, own: library.Library, islands: Sequence[int]) -> None:
        self._grid, self._library, self._islands = grid, own, islands
        self.collectives: list[Collective] = []

    def lower(self, op: Op) -> None:
        if not is_collective(op):
            # The driver would run a collective that weft doesn't know as if it were alone.
            joins_devices = "replica_groups" in op.attributes and not tools.call_target(op)
            if joins_devices or op.name in _UNSUPPORTED or op.name.endswith("async_start"):
                raise Unsupported(f"the operation {op.name}{locating.at(op)} is not supported")
            return
        groups = sides.read(op).pairs if sides.is_side(op) else self._grid.groups(op)
        first = len(self.collectives)
        with ir.InsertionPoint(op), op.location:
            if sides.is_side(op):
                results = [self._side(op.operands[0], sides.read(op))]
            elif op.name == "stablehlo.custom_call":
                results = [self._ragged(list(op.operands), groups)]
            elif "has_dynamic_root" in op.attributes:
                raise Unsupported("a broadcast whose source is traced must be lowered for weft")
            elif op.name == "stablehlo.all_to_all" and "split_dimension" not in op.attributes:
                raise Unsupported("an all-to-all needs a split dimension")
            else:
                results = [_RULES[op.name](self, op, value, groups) for value in op.operands]
            for made in self.collectives[first:]:
                made.source = locating.line_near(op)
            pairs = zip(results, op.results, strict=True)
            tools.replace(op, [convert(new, element(old).name) for new, old in pairs])

    def _call(
        self,
        kind: str,
        original: Value,
        operands: Sequence[Value],
        dimensions: Sequence[int],
        groups: Groups,
        reducer: str = "none",
        row_bytes: int = 0,
        teams: Groups | None = None,
    ) -> Value:
        self.collectives.append(
            Collective(
                kind=kind,
                reducer=reducer,
                dtype="bytes" if reducer == "none" or teams else element(operands[0]).name,
                operands=tools.describe(original),
                groups=[Collective.Group(members=group) for group in groups],
                row_bytes=row_bytes,
                teams=[Collective.Group(members=team) for team in teams or ()],
            )
        )
        result = tools.tensor(dimensions, operands[0])
        return tools.collective_call(len(self.collectives) - 1, operands, [result]).result

    def _library_type(self, kind: str, reducer: str, value: Value) -> str | None:
        """The type in which the driver's library can do it, if any."""
        names = (element(value).name, _widened(element(value), reducer))
        able = (name for name in names if (kind, reducer, name) in self._library.able)
        return next(able, None) if self._islands and tools.byte_size(value) else None

    def _send(
        self,
        kind: str,
        original: Value,
        value: Value,
        dimensions: Sequence[int],
        groups: Groups,
        reducer: str = "none",
    ) -> Value:
        """A collective of one array. The result may be of a wider type."""
        is_trivial = kind in ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")
        if is_trivial and all(len(group) == 1 for group in groups):
            return reshape(value, dimensions)
        if name := self._library_type(kind, reducer, value):
            if teams := library.teams(groups, self._islands, kind == "collective-permute"):
                operands = [convert(value, name)]
                return self._call(kind, original, operands, dimensions, groups, reducer, 0, teams)
            if kind in _IN_TIERS and (tiers := library.tiers(groups, self._islands)):
                result = _IN_TIERS[kind](self, original, value, tiers, reducer)
                if result is not None:
                    return reshape(result, dimensions)
        operands = [convert(value, _widened(element(value), reducer))]
        return self._call(kind, original, operands, dimensions, groups, reducer)

    def _all_reduce_in_tiers(
        self, original: Value, value: Value, tiers: library.Tiers, reducer: str
    ) -> Value:
        """Of a large one, each device takes only its share between the islands."""
        share, rest = divmod(math.prod(shape(value)), tiers.width)
        parts = (("reduce-scatter", reducer), ("all-gather", "none"))
        can_share = not rest and all(self._library_type(*part, value) for part in parts)
        if not can_share or tools.byte_size(value) <= SMALL_BYTES:
            for groups in (tiers.within, tiers.between):
                value = self._send("all-reduce", original, value, shape(value), groups, reducer)
            return value
        shares = reshape(value, [tiers.width, share])
        own = self._send("reduce-scatter", original, shares, [share], tiers.within, reducer)
        own = self._send("all-reduce", original, own, [share], tiers.between, reducer)
        own = convert(own, element(value).name)
        return self._send("all-gather", original, own, shape(shares), tiers.within)

    def _all_gather_in_tiers(
        self, original: Value, value: Value, tiers: library.Tiers, _: str
    ) -> Value | None:
        if not (tiers.is_blocked or tiers.is_strided):
            return None
        for groups in (tiers.between, tiers.within):
            stacked = [len(groups[0]), *shape(value)]
            value = self._send("all-gather", original, value, stacked, groups)
        return move_axis(value, 0, 1) if tiers.is_blocked else value

    def _reduce_scatter_in_tiers(
        self, original: Value, value: Value, tiers: library.Tiers, reducer: str
    ) -> Value | None:
        if not (tiers.is_blocked or tiers.is_strided):
            return None
        count, *share = shape(value)
        if tiers.is_blocked:
            value = move_axis(reshape(value, [count // tiers.width, tiers.width, *share]), 0, 1)
        value = reshape(value, [tiers.width, count // tiers.width, *share])
        for groups in (tiers.within, tiers.between):
            value = self._send("reduce-scatter", original, value, shape(value)[1:], groups, reducer)
        return value

    def _all_reduce(self, op: Op, value: Value, groups: Groups) -> Value:
        promoted = convert(value, element(tools.body(op).arguments[0]).name)
        if kernel := _kernel(op):
            return self._send("all-reduce", value, promoted, shape(value), groups, kernel)
        if len({len(group) for group in groups}) > 1:
            raise Unsupported("an all-reduce with a custom reducer needs groups of one size")
        stacked = [len(groups[0]), *shape(value)]
        gathered = self._send("all-gather", value, promoted, stacked, groups)
        return _fold(op, convert(gathered, element(promoted).name))

    def _reduce_scatter(self, op: Op, value: Value, groups: Groups) -> Value:
        promoted = convert(value, element(tools.body(op).arguments[0]).name)
        shares = _split(promoted, op.attributes["scatter_dimension"].value, len(groups[0]))
        if kernel := _kernel(op):
            share = shape(shares)[1:]
            return self._send("reduce-scatter", value, shares, share, groups, kernel)
        mine = self._send("all-to-all", value, shares, shape(shares), groups)
        return _fold(op, convert(mine, element(promoted).name))

    def _all_gather(self, op: Op, value: Value, groups: Groups) -> Value:
        stacked = [len(groups[0]), *shape(value)]
        gathered = self._send("all-gather", value, value, stacked, groups)
        return _join(gathered, op.attributes["all_gather_dim"].value)

    def _all_to_all(self, op: Op, value: Value, groups: Groups) -> Value:
        shares = _split(_movable(value), op.attributes["split_dimension"].value, len(groups[0]))
        mine = self._send("all-to-all", value, shares, shape(shares), groups)
        return _join(mine, op.attributes["concat_dimension"].value)

    def _permute(self, _: Op, value: Value, pairs: Groups) -> Value:
        return self._send("collective-permute", value, value, shape(value), pairs)

    def _side(self, value: Value, side: sides.Side) -> Value:
        result = self._call(
            "collective-permute", value, [_movable(value)], shape(value), side.pairs
        )
        self.collectives[-1].side = Collective.SEND if side.sends else Collective.RECEIVE
        self.collectives[-1].channel = side.channel
        return result

    def _broadcast(self, _: Op, value: Value, groups: Groups) -> Value:
        return self._send("collective-broadcast", value, value, shape(value), groups)

    def _ragged(self, operands: list[Value], groups: Groups) -> Value:
        data, output = map(_movable, operands[:2])
        lists = [convert(each, "s64") for each in operands[2:]]
        row_bytes = math.prod(shape(data)[1:]) * element(data).numpy.itemsize
        everything = [data, output, *lists]
        return self._call(
            "ragged-all-to-all", operands[0], everything, shape(output), groups, row_bytes=row_bytes
        )


_IN_TIERS: dict[str, Callable[[Lowering, Value, Value, library.Tiers, str], Value | None]] = {
    "all-reduce": Lowering._all_reduce_in_tiers,
    "all-gather": Lowering._all_gather_in_tiers,
    "reduce-scatter": Lowering._reduce_scatter_in_tiers,
}
_RULES: dict[str, Callable[[Lowering, Op, Value, Groups], Value]] = {
    "stablehlo.all_reduce": Lowering._all_reduce,
    "stablehlo.reduce_scatter": Lowering._reduce_scatter,
    "stablehlo.all_gather": Lowering._all_gather,
    "stablehlo.all_to_all": Lowering._all_to_all,
    "stablehlo.collective_permute": Lowering._permute,
    "stablehlo.collective_broadcast": Lowering._broadcast,
}
# The names of operations, and the targets of custom calls.
KINDS = {*_RULES, "ragged_all_to_all", sides.TARGET}
