"""Decides which links are slow, and whether a host is to blame for them."""

import statistics
from collections.abc import Mapping, Sequence

from jax_plugins.weft.inspect.display import finding

# The sender's index and the receiver's.
Pair = tuple[int, int]
_SLOW_SHARE = 0.5
_MOST_NAMED = 10
_AT_HOST = (
    "Check its adapter, cable, switch port and load. `pjrt_inspect host` there shows its ports."
)
_ON_PATH = "Check the switches and routes between the two."


def usual(speeds: Mapping[Pair, float]) -> float:
    """The upper quartile, since one slow host of four already slows half of the links."""
    return sorted(speeds.values(), reverse=True)[len(speeds) // 4]


def find(speeds: Mapping[Pair, float], usual: float) -> list[Pair]:
    """The slowest first."""
    slow = [pair for pair, speed in speeds.items() if speed < _SLOW_SHARE * usual]
    return sorted(slow, key=speeds.__getitem__)


def explain(
    speeds: Mapping[Pair, float], usual: float, names: Sequence[str]
) -> tuple[list[int], list[dict[str, str]]]:
    """The slow hosts, and the findings. A host is slow if all that it sends is, or all that it
    receives. With two hosts, that can't be told from a slow link."""
    slow = find(speeds, usual)
    unexplained, slow_hosts, findings = set(slow), [], []

    def figures(pairs: Sequence[Pair]) -> str:
        speed = statistics.median(speeds[each] for each in pairs)
        return f"{speed:.3g} GB/s, {speed / usual:.0%} of the usual {usual:.3g}"

    for host, name in enumerate(names if len(names) > 2 else []):
        others = [each for each in range(len(names)) if each != host]
        sides = {"to": [(host, each) for each in others], "from": [(each, host) for each in others]}
        if bad := {side: pairs for side, pairs in sides.items() if set(pairs) <= set(slow)}:
            pairs = [pair for each in bad.values() for pair in each]
            unexplained -= set(pairs)
            slow_hosts.append(host)
            message = f"Slow host: {name}, {' and '.join(bad)} every other: {figures(pairs)}."
            findings.append(finding("warning", message, _AT_HOST))

    for sender, receiver in slow:
        if (sender, receiver) in unexplained:
            pairs = sorted({(sender, receiver), (receiver, sender)} & unexplained)
            unexplained -= set(pairs)
            first, second = (names[each] for each in pairs[0])
            where = f"between {first} and {second}" if pairs[1:] else f"from {first} to {second}"
            findings.append(finding("warning", f"Slow link {where}: {figures(pairs)}.", _ON_PATH))

    if more := len(findings[_MOST_NAMED:]):
        findings[_MOST_NAMED:] = [finding("warning", f"{more} more are slow. --json has them all.")]
    even = finding("note", f"No link has under half of the usual {usual:.3g} GB/s.")
    return slow_hosts, findings or [even]
