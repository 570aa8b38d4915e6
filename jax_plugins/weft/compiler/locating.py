"""Finds the line of the user's source that an error or a collective is about.

XLA's messages quote an HLO instruction at best, with a name that many operations may share.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence

from jax_plugins.weft.compat.compiling import INSTALLED
from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compat.partitioner import Refused
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.inline import callee
from jax_plugins.weft.compiler.ir import Module, Op

_FRAME = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')
# What XLA calls a custom call, if not by its target.
_KNOWN_AS = {"CustomSPMDPartitioning": "custom_partitioner"}
_MOST_SHOWN = 3
_MOST_NEARBY = 16


def _unescaped(text: str) -> str:
    """MLIR writes a byte that isn't printable ASCII as a backslash and two digits."""

    def byte(found: re.Match[bytes]) -> bytes:
        return bytes.fromhex(found[1].decode()) if len(found[1]) == 2 else found[1]

    return re.sub(rb"\\([0-9A-F]{2}|.)", byte, text.encode()).decode(errors="replace")


def _frames(op: Op) -> list[str]:
    """From the innermost. An operation's location may end where its function was called."""
    found = [f"{_unescaped(file)}:{line}" for file, line in _FRAME.findall(str(op.location))]
    function = op
    while function.parent is not None and function.name != "func.func":
        function = function.parent.operation
    if function.parent is None or not all(map(INSTALLED.search, found)):
        return found
    if (name := function.attributes["sym_name"].value) == "main":
        return found
    calls = (each for each in tools.walk(function.parent.operation) if callee(each) == name)
    return found + next(map(_frames, calls), [])


def line_of(op: Op) -> str | None:
    """As "train.py:12". The user's own file comes before an installed library's."""
    frames = _frames(op)
    return next((each for each in frames if not INSTALLED.search(each)), next(iter(frames), None))


def line_near(op: Op) -> str:
    """What the partitioner adds may have no line. It then takes that of what it works on."""
    nearby = [op]
    for each in itertools.islice(nearby, _MOST_NEARBY):
        if line := line_of(each):
            return line
        made = (value for value in each.operands if isinstance(value, ir.OpResult))
        nearby += (value.owner.operation for value in made)
        nearby += (use.owner.operation for value in each.results for use in value.uses)
    return ""


def at(op: Op) -> str:
    """For the middle of a sentence."""
    return f" at {line}" if (line := line_of(op)) else ""


def _suspects(ops: Sequence[Op], text: str) -> list[Op]:
    """Those that fit the most telling of the clues in the message that fit any."""
    words = set(re.findall(r"[\w$-]+(?:\.[\w$-]+)*", text))
    names = re.findall(r'op_name="([^"]*)"', text)
    kinds = re.findall(r"\} ([a-z-]+)\(|(\w+) instruction|'\w+\.(\w+)' op", text)
    opcodes = {re.sub("[-_]", "", "".join(each)).lower() for each in kinds}

    def has_target(op: Op) -> bool:
        target = tools.call_target(op)
        return target is not None and _KNOWN_AS.get(target, target) in words

    def has_name(op: Op) -> bool:
        own = re.findall(r'"([^"]*)"\(', str(op.location))[:2]
        return any(f"/{name}".endswith(f"/{each}") for name in names for each in own)

    def has_opcode(op: Op) -> bool:
        return op.name.partition(".")[2].replace("_", "") in opcodes

    found = list(ops)
    for fits in (has_target, has_name, has_opcode):
        found = list(filter(fits, found)) or found
    return found if len(found) < len(ops) else []


def _first_refused(
    calls: list[Op], attempt: Callable[[], object], refusal: Refused
) -> tuple[list[Op], Refused]:
    """Tells custom calls apart, by partitioning again with the later ones made harmless."""
    refusals = {len(calls): refusal}
    harmless = {
        "call_target_name": ir.StringAttr.get("weft_harmless"),
        "has_side_effect": ir.BoolAttr.get(False),
    }
    before = [{name: tools.attribute(op, name) for name in harmless} for op in calls]

    def is_refused(kept: int) -> bool:
        for number, (op, own) in enumerate(zip(calls, before, strict=True)):
            for name, other in harmless.items():
                op.attributes[name] = (own[name] or other) if number < kept else other
        try:
            attempt()
        except Refused as error:
            refusals[kept] = error
        return kept in refusals

    kept = bisect.bisect_left(range(len(calls)), True, key=is_refused)
    return ([calls[kept - 1]], refusals[kept]) if kept else (calls, refusal)


def explain(module: Module, name: str, refusal: Refused, attempt: Callable[[], object]) -> str:
    """What to tell the user. `attempt` partitions `module` again, which this may change."""
    ops = [op for op in tools.walk(module.operation) if op.name != "builtin.module"]
    suspects = _suspects(ops, refusal.text)
    if len(suspects) > 1 and all(map(tools.call_target, suspects)):
        suspects, refusal = _first_refused(suspects, attempt, refusal)
    lines = list(dict.fromkeys(filter(None, map(line_of, suspects[:100]))))
    if lines:
        more = ", or another like it" if len(lines) > _MOST_SHOWN else ""
        where = f"the operation at {' or '.join(lines[:_MOST_SHOWN])}{more}, in {name}"
    else:
        inside = tools.operations(tools.body(tools.functions(module)["main"]))
        first = next(filter(None, map(line_of, inside)), None)
        where = f"{name}, which starts at {first}" if first else name
    return (
        f"XLA cannot partition {where}: {refusal.text.rstrip()}\n"
        "Change its shardings, or partition it yourself with jax.shard_map."
    )
