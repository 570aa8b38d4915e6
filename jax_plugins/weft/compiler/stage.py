"""Copies some of a program's operations into a module of their own."""

import collections
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax_plugins.weft.compat.mlir import func, ir, stablehlo
from jax_plugins.weft.compiler import dtypes, signature
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Module, Op, Value

_CALLERS = ("func.call", "stablehlo.composite", "stablehlo.custom_call")


def is_token(value: Value) -> bool:
    return str(value.type) == dtypes.TOKEN.mlir


def _references(op: Op) -> list[str]:
    names = []
    for each in tools.walk(op):
        if each.name in _CALLERS:
            for found in tools.attributes(each).values():
                candidates = list(found) if isinstance(found, ir.ArrayAttr) else [found]
                names += [c.value for c in candidates if isinstance(c, ir.FlatSymbolRefAttr)]
    return names


def _callees(op: Op, functions: Mapping[str, Op]) -> list[Op]:
    """The functions that `op` leads to, each once."""
    found: dict[str, Op] = {}
    needed = _references(op)
    while needed:
        if (name := needed.pop()) not in found:
            found[name] = functions[name]
            needed += _references(functions[name])
    return list(found.values())


def may_have_effect(op: Op, functions: Mapping[str, Op]) -> bool:
    """Whether there is a custom call anywhere in it, or in what it calls."""
    everything = (each for outer in (op, *_callees(op, functions)) for each in tools.walk(outer))
    return any(each.name == "stablehlo.custom_call" for each in everything)


def build_stage(
    ops: Sequence[Op],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    aliases: Mapping[int, int],
    functions: Mapping[str, Op],
) -> Module:
    """`aliases` maps the position of each input that may be overwritten to that of its output."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        main: Op = func.FuncOp("main", ([v.type for v in inputs], [v.type for v in outputs]))
    block = main.add_entry_block()
    copies: dict[Value, Value] = dict(zip(inputs, block.arguments, strict=True))
    with ir.InsertionPoint(block):
        for op in ops:
            # The plan runs its steps in order, so a token from an earlier one says nothing new.
            for value in tools.uses(op):
                if value not in copies and is_token(value):
                    copies[value] = stablehlo.create_token()
            tools.copy(op, copies)
        func.ReturnOp([copies[value] for value in outputs])
    if aliases:
        notes: signature.Notes = [{} for _ in inputs]
        for position, output in aliases.items():
            notes[position][signature.ALIAS] = tools.integer(output)
        signature.write(main.operation, notes, [{} for _ in outputs])

    _copy_callees(module, main.operation, functions)
    return module


def _copy_callees(module: Module, main: Op, functions: Mapping[str, Op]) -> None:
    """Numbers them afresh, or each layer of a model would call its functions by other names."""
    names: dict[str, str] = {}
    seen: collections.Counter[str] = collections.Counter(["main"])
    copies = [each.clone(ip=ir.InsertionPoint(module.body)) for each in _callees(main, functions)]
    for copy in copies:
        old = copy.attributes["sym_name"].value
        stem = (
            re.sub(r"([._]\d+|\.clone|_spmd)+$", "", old).replace("xla.sdy.", "weft.") or "function"
        )
        names[old] = f"{stem}_{seen[stem]}" if seen[stem] else stem
        seen[stem] += 1
        tools.rename(copy, names[old])

    def renamed(found: Any) -> Any:
        if isinstance(found, ir.ArrayAttr):
            return ir.ArrayAttr.get(list(map(renamed, found)))
        is_symbol = isinstance(found, ir.FlatSymbolRefAttr)
        return ir.FlatSymbolRefAttr.get(names[found.value]) if is_symbol else found

    for op in tools.walk(module.operation) if names else ():
        if op.name in _CALLERS:
            for key, found in tools.attributes(op).items():
                op.attributes[key] = renamed(found)


def digest(stage: Module) -> str:
    """The same for stages that differ only in their source locations."""
    text = stage.operation.get_asm(binary=True, print_generic_op_form=True, assume_verified=True)
    return hashlib.sha256(text).hexdigest()
