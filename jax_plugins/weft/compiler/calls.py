"""The custom calls that stand for collectives, once they are lowered."""

from collections.abc import Callable, Iterable

from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Op, Value

SMALL_BYTES = 64 << 10


def is_collective(op: Op) -> bool:
    return tools.call_target(op) in (tools.COLLECTIVE, tools.BACKGROUND_COLLECTIVE)


def is_background(op: Op) -> bool:
    """Such a collective's results go to one wait, and it may take until then."""
    return tools.call_target(op) == tools.BACKGROUND_COLLECTIVE


def is_wait(op: Op) -> bool:
    return tools.call_target(op) == tools.WAIT


def contains(op: Op, is_wanted: Callable[[Op], bool]) -> bool:
    """Whether `op` is wanted, or is control flow around something that is."""
    return any(map(is_wanted, tools.walk(op))) if op.name in tools.CONTROL_FLOW else is_wanted(op)


def total_bytes(values: Iterable[Value]) -> int:
    return sum(map(tools.byte_size, values))


def size(op: Op) -> int:
    """The larger of its operands and its results."""
    return max(total_bytes(op.operands), total_bytes(op.results))
