"""Which collectives a driver's own library can do, and which parts of the others.

An island is a set of devices that it can join: those of a host, or of the whole job.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jax_plugins.weft.compat import xla_pb2
from jax_plugins.weft.compiler.groups import Groups


@dataclasses.dataclass(frozen=True)
class Library:
    able: frozenset[tuple[str, str, str]] = frozenset()
    """Each kind, reducer and element type that it can do."""
    hosts: tuple[int, ...] = ()
    """The host of each of the job's devices, if it can't cross between them."""

    @property
    def only_all_reduces(self) -> bool:
        """Whether there is an all-reduce that it can do, and couldn't as a reduce-scatter."""
        return any(
            kind == "all-reduce" and ("reduce-scatter", *rest) not in self.able
            for kind, *rest in self.able
        )

    def islands(self, options: bytes, count: int) -> list[int]:
        """The island of each of a program's devices. Empty if there is no library."""
        if not self.able:
            return []
        partitions = xla_pb2.CompileOptions.FromString(options).build.assignment.partitions
        assigned = list(itertools.chain(*zip(*(p.devices for p in partitions), strict=False)))
        hosts, numbers = dict(enumerate(self.hosts)), dict[int | None, int]()
        devices = assigned if len(assigned) == count else range(count)
        return [numbers.setdefault(hosts.get(device), len(numbers)) for device in devices]


@dataclasses.dataclass(frozen=True)
class Tiers:
    """Groups that have the same number of devices on each of several islands."""

    within: Groups
    """Each group's devices on each island."""
    between: Groups
    """The first of each of those, then the second, and so on."""
    is_blocked: bool
    """Whether each group lists its devices island by island."""
    is_strided: bool
    """Whether each takes one from each island in turn."""

    @property
    def width(self) -> int:
        return len(self.within[0])


def _by_island(devices: Iterable[int], islands: Sequence[int]) -> Groups:
    found: dict[int, list[int]] = {}
    for device in devices:
        found.setdefault(islands[device], []).append(device)
    return list(found.values())


def teams(groups: Groups, islands: Sequence[int], are_pairs: bool) -> Groups | None:
    """The communicators for a collective that stays on its islands."""
    if any(len(_by_island(group, islands)) > 1 for group in groups):
        return None
    found = _by_island(sorted(set(itertools.chain(*groups))), islands) if are_pairs else groups
    return found if all(len(team) > 1 for team in found) else None


def tiers(groups: Groups, islands: Sequence[int]) -> Tiers | None:
    tables = [_by_island(group, islands) for group in groups]
    within = list(itertools.chain(*tables))
    height, width = len(tables[0]), len(within[0])
    is_even = set(map(len, tables)) == {height} and set(map(len, within)) == {width}
    if not is_even or height == 1 or width == 1:
        return None
    between = [list(column) for table in tables for column in zip(*table, strict=True)]
    listed, *orders = (list(itertools.chain(*each)) for each in (groups, within, between))
    return Tiers(within, between, orders[0] == listed, orders[1] == listed)
