"""The attributes on a function's arguments and results: layouts, memory kinds and donation."""

from typing import Any

from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compiler.ir import Op, attribute

Notes = list[dict[str, Any]]

LAYOUT = "mhlo.layout_mode"
MEMORY_KIND = "mhlo.memory_kind"
ALIAS = "tf.aliasing_output"
DONOR = "jax.buffer_donor"


def read(function: Op) -> tuple[Notes, Notes]:
    """A dictionary for each argument, and one for each result."""
    signature = function.attributes["function_type"].value

    def notes(name: str, count: int) -> Notes:
        found = attribute(function, name) or [[]] * count
        return [{entry[i].name: entry[i].attr for i in range(len(entry))} for entry in found]

    return notes("arg_attrs", len(signature.inputs)), notes("res_attrs", len(signature.results))


def write(function: Op, arguments: Notes, results: Notes) -> None:
    for name, notes in (("arg_attrs", arguments), ("res_attrs", results)):
        function.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in notes])


def only(notes: Notes, *names: str) -> Notes:
    return [{name: each[name] for name in names if name in each} for each in notes]


def without(notes: Notes, name: str) -> Notes:
    return [{key: value for key, value in each.items() if key != name} for each in notes]
