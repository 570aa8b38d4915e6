"""The fingerprint by which processes tell whether they are running the same program.

It ignores names, source locations and the values of constants, all of which may differ between
processes that are in step. Each value is hashed by how it is computed, so it doesn't matter whether
two equal constants were merged, and whatever comes from constants alone counts as one.

It is taken from the program as JAX wrote it, since the partitioner simplifies `x + 0` and `x * 1`.
"""

import functools
import hashlib
from collections.abc import Sequence

from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.artifact_pb2 import Collective
from jax_plugins.weft.compiler.inline import callee
from jax_plugins.weft.compiler.ir import Block, Module, Op, Value

_CONSTANT = "constant "
_EFFECTS = ("stablehlo.custom_call", "sdy.manual_computation", *tools.CONTROL_FLOW)


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def fingerprint(module: Module, collectives: Sequence[Collective]) -> int:
    known = tools.functions(module)
    hashes: dict[Value, str] = {}
    text = functools.cache(str)  # Of a type or an attribute, of which a program has few.

    @functools.cache
    def of_function(name: str) -> str:
        return of_block(tools.body(known[name]), 0)

    def details(op: Op) -> object:
        if name := callee(op):
            return of_function(name)
        # A custom call's configuration can hold addresses. A name with a dot is only a hint.
        if target := tools.call_target(op):
            return target
        return [(k, text(op.attributes[k])) for k in tools.attribute_names(op) if "." not in k]

    def of_block(block: Block, depth: int) -> str:
        for number, argument in enumerate(block.arguments):
            hashes[argument] = _hash(depth, number, text(argument.type))
        effects = []
        for op in tools.operations(block):
            name, results = op.name, list(op.results)
            operands = [hashes[each] for each in op.operands]
            has_effect = name in _EFFECTS
            is_constant = all(each.startswith(_CONSTANT) for each in operands)
            if is_constant and results and not has_effect and name not in tools.IDS:
                hashes.update({each: _CONSTANT + text(each.type) for each in results})
                continue
            inner = [of_block(each, depth + 1) for each in tools.blocks(op)]
            own = _hash(name, details(op), operands, inner, [text(each.type) for each in results])
            hashes.update({each: f"{own}.{number}" for number, each in enumerate(results)})
            if has_effect:
                effects.append(own)
        return _hash(effects, own)  # The last operation is the terminator.

    return int(_hash(of_function("main"), list(map(_without_source, collectives))), 16)


def _without_source(collective: Collective) -> bytes:
    """Hosts may have the program under different paths."""
    plain = Collective()
    plain.CopyFrom(collective)
    plain.ClearField("source")
    return plain.SerializeToString()
