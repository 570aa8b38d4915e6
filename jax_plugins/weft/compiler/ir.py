"""Small tools for walking and building StableHLO."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax_plugins.weft.compat.mlir import ir, stablehlo
from jax_plugins.weft.compiler import dtypes

Op = Any
Value = Any
Block = Any
Module = Any

# The custom call that stands for a collective once it is lowered, and the FFI target that runs it.
COLLECTIVE = "weft_collective"
BACKGROUND_COLLECTIVE = "weft_collective_in_background"
WAIT = "weft_wait"
UNREACHABLE = "weft_unreachable"
CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
SHARDINGS = ("mhlo.sharding", "sdy.sharding")
# The attribute whose entries XLA carries along unread.
HINTS = "mhlo.frontend_attributes"
# In the order of Artifact.Constant.
IDS = ("stablehlo.partition_id", "stablehlo.replica_id")
_ADVANCE = ir.WalkResult.ADVANCE


def operations(block: Block) -> list[Op]:
    return [each.operation for each in block.operations]


def blocks(op: Op) -> list[Block]:
    regions = op.regions
    return [block for region in regions for block in region.blocks] if len(regions) else []


def walk(op: Op) -> list[Op]:
    """Everything inside `op`, each after what is inside it, and then `op`."""
    found: list[Op] = []

    def visit(each: Op) -> Any:
        found.append(each)
        return _ADVANCE

    op.walk(visit)
    return found


def functions(module: Module) -> dict[str, Op]:
    return {
        op.attributes["sym_name"].value: op
        for op in operations(module.body)
        if op.name == "func.func"
    }


def rename(op: Op, name: str) -> None:
    """A module or a function. What refers to it is left as it is."""
    op.attributes["sym_name"] = ir.StringAttr.get(name)


def body(function: Op) -> Block:
    return function.regions[0].blocks[0]


def attribute(op: Op, name: str) -> Any:
    return op.attributes[name] if name in op.attributes else None  # noqa: SIM401


def attribute_names(op: Op) -> list[str]:
    """It reads no value: jaxlib 0.10.2 aborts on that of a complex constant."""
    return [op.attributes[index].name for index in range(len(op.attributes))]


def attributes(op: Op) -> dict[str, Any]:
    named = (op.attributes[index] for index in range(len(op.attributes)))
    return {each.name: each.attr for each in named}


def hints(op: Op) -> dict[str, Any]:
    found = attribute(op, HINTS) or ()
    return {found[index].name: found[index].attr for index in range(len(found))}


def set_hints(op: Op, named: dict[str, Any]) -> None:
    op.attributes[HINTS] = ir.DictAttr.get(named)
    if not named:
        del op.attributes[HINTS]


def call_target(op: Op) -> str | None:
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else None


def is_callback(op: Op) -> bool:
    return call_target(op) in (
        "xla_ffi_python_cpu_callback",
        "xla_ffi_partitioned_python_cpu_callback",
    )


def has_effect(op: Op) -> bool:
    """Whether it is a custom call that must be made even if nothing reads its results."""
    marked = op.name == "stablehlo.custom_call" and attribute(op, "has_side_effect")
    return bool(marked and marked.value)


def producer(value: Value) -> Op | None:
    """None for an argument of a block."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def only_user(value: Value, name: str) -> Op | None:
    """The operation with that name that reads it once, if nothing else does."""
    users = [use.owner.operation for use in value.uses]
    return users[0] if len(users) == 1 and users[0].name == name else None


def uses(op: Op) -> list[Value]:
    """The values from outside `op` that it reads, in its regions too."""
    if not len(op.regions):
        return list(op.operands)
    inside: set[Value] = set()
    read: dict[Value, None] = {}
    for each in walk(op):
        read.update(dict.fromkeys(each.operands))
        inside.update(each.results)
        inside.update(argument for block in blocks(each) for argument in block.arguments)
    return [value for value in read if value not in inside]


def replace(op: Op, values: Iterable[Value]) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def copy(op: Op, copies: dict[Value, Value]) -> None:
    """Adds a copy that reads the `copies` of values where there are any, and lists its results."""
    new = op.clone().operation
    for inner in walk(new):
        for position, operand in enumerate(inner.operands):
            if operand in copies:
                inner.operands[position] = copies[operand]
    copies.update(zip(op.results, new.results, strict=True))


def splice(block: Block, arguments: Sequence[Value], place: Op) -> list[Value]:
    """Moves a block's operations to just before `place`, and returns what the block returned."""
    for parameter, argument in zip(block.arguments, arguments, strict=True):
        parameter.replace_all_uses_with(argument)
    *inside, terminator = operations(block)
    for op in inside:
        op.move_before(place)
    return list(terminator.operands)


def is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def element(value: Value) -> dtypes.ElementType:
    kind = value.type
    return dtypes.BY_MLIR[str(kind.element_type if isinstance(kind, ir.RankedTensorType) else kind)]


def shape(value: Value) -> list[int]:
    kind = value.type
    return kind.shape if isinstance(kind, ir.RankedTensorType) else []


def byte_size(value: Value) -> int:
    return math.prod(shape(value)) * element(value).numpy.itemsize if is_tensor(value) else 0


def describe(value: Value) -> str:
    """As "f32[8,128]"."""
    return f"{element(value).name}[{','.join(map(str, shape(value)))}]"


def tensor(dimensions: Sequence[int], like: Value | str) -> Any:
    """A tensor type with the elements of a value, or of the type with that name."""
    if isinstance(like, str):
        return ir.RankedTensorType.get(dimensions, ir.Type.parse(dtypes.BY_NAME[like].mlir))
    return ir.RankedTensorType.get(dimensions, like.type.element_type)


def convert(value: Value, name: str) -> Value:
    same = element(value).name == name
    return value if same else stablehlo.convert(tensor(shape(value), name), value)


def reshape(value: Value, dimensions: Sequence[int]) -> Value:
    same = shape(value) == list(dimensions)
    return value if same else stablehlo.reshape(tensor(dimensions, value), value)


def move_axis(value: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(len(shape(value))) if axis != source]
    order.insert(destination, source)
    return value if source == destination else stablehlo.transpose(value, order)


def rows(value: Value, start: int, stop: int) -> Value:
    """value[start:stop]"""
    rest = shape(value)[1:]
    return stablehlo.slice(value, [start] + [0] * len(rest), [stop, *rest], [1] * (len(rest) + 1))


def scalar(number: int, name: str) -> Value:
    """A constant of the integer type with that name."""
    return stablehlo.constant(ir.Attribute.parse(f"dense<{number}> : {tensor([], name)}"))


def zeros_like(value: Value) -> Value:
    zero = convert(scalar(0, "s32"), element(value).name)
    return stablehlo.broadcast_in_dim(value.type, zero, [])


def integer(number: int) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), number)


def collective_call(
    index: int, operands: Sequence[Value], results: Sequence[Any], target: str = COLLECTIVE
) -> Op:
    """A call of the program's collective number `index`."""
    return ir.Operation.create(
        "stablehlo.custom_call",
        list(results),
        list(operands),
        {
            "call_target_name": ir.StringAttr.get(target),
            "api_version": integer(4),
            "has_side_effect": ir.BoolAttr.get(True),
            "backend_config": ir.DictAttr.get({"index": integer(index)}),
        },
    ).operation


def config_index(op: Op) -> int:
    """The `index` of a collective's or a callback's custom call."""
    config = attribute(op, "mhlo.backend_config") or op.attributes["backend_config"]
    return config["index"].value


def set_signature(function: Op, results: Sequence[Any]) -> None:
    """Gives it these types of results, and a parameter for each argument of its block."""
    signature = ir.FunctionType.get([each.type for each in body(function).arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def extend_signature(function: Op, parameters: Sequence[Any]) -> list[Value]:
    """Adds parameters of these types at the end, and returns them."""
    block = body(function)
    added = [block.add_argument(each, ir.Location.unknown()) for each in parameters]
    set_signature(function, function.attributes["function_type"].value.results)
    if (existing := attribute(function, "arg_attrs")) is not None:
        padding = [ir.DictAttr.get({})] * len(added)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([*existing, *padding])
    return added


def take_ids(main: Op) -> list[int]:
    """Makes a parameter of each of the device's ids that it asks for. Returns which, from IDS."""
    asking = [op for op in walk(main) if op.name in IDS]
    taken = [number for number, name in enumerate(IDS) if any(op.name == name for op in asking)]
    values = extend_signature(main, [tensor([], "u32")] * len(taken))
    for op in asking:
        replace(op, [values[taken.index(IDS.index(op.name))]])
    return taken


def fold_tuples(module: Module) -> None:
    """Replaces each element that is taken from a tuple with the value that was put there."""
    for op in walk(module.operation):
        if op.name == "stablehlo.get_tuple_element":
            source = op.operands[0].owner
            if not isinstance(source, ir.Block) and source.operation.name == "stablehlo.tuple":
                replace(op, [source.operands[op.attributes["index"].value]])
