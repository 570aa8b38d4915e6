"""Says what makes a job slow: a process that is late, or a link.

It goes by each device's recent accounts (plugin/collectives/accounts.h), as shares of its time. A
device that others wait for may itself be waiting, or taking in bytes. It is late only by as much as
it spends more time outside collectives than they do.
"""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

# Less than this says too little.
_FEWEST_COLLECTIVES = 3
_SHORTEST_US = 1e6
# A cause is named if it takes this share of the time.
_WORTH_NAMING = 0.1
# Waits for a peer that take less than this share lead nowhere.
_FAINT = 0.01
# Where every process takes turns to be last, each waits about as much as the rest.
_OWN_WAITS = 0.5
# Being late by less than this, on average when it happens, is the scheduler's doing.
_LEAST_LATENESS_US = 250
_ALIKE = 0.2
_MOST_GROUPS = 8
# Devices' accounts are compared only if they cover about the same time.
_SAME_SPAN = 1.5
# A link is slow if others are this many times as fast. Small messages show only latency.
_SLOWER = 2.5
_SMALLEST_MESSAGE = 4096
# Below this size a receiver that is slow to wake looks much the same, so it takes more evidence.
_LARGE_MESSAGE = 256 << 10
_WORTH_NAMING_IF_SMALL = 0.25


@dataclasses.dataclass
class _Device:
    id: int
    process: int
    recent: Mapping[str, Any]
    transports: Mapping[int, str]

    def __post_init__(self) -> None:
        self.span: int = self.recent["duration_us"]
        links = self.recent["links"]
        self.waits = {e["peer"]: (e["waited_us"] + e["blocked_us"]) / self.span for e in links}
        self.waiting: float = sum(self.waits.values())
        self.moving: float = sum(link["moving_us"] for link in links) / self.span
        self.outside = 1 - self.waiting - self.moving
        self.last: float = self.recent["arrived_last"] / self.recent["collective_count"]


def assess(report: dict[str, Any], ranks: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
    """Adds `time`, `stragglers` and `slow_links`. `ranks` are from all statuses, with processes."""
    devices = {
        rank["device"]: _Device(
            rank["device"],
            process,
            rank["recent"],
            {link["peer"]: link["transport"] for link in rank["links"]},
        )
        for process, rank in ranks
        if rank["lane"] == 0
        and rank["recent"]["collective_count"]
        and rank["recent"]["duration_us"]
    }
    by_process = _grouped(devices.values())
    owner = {device: each["index"] for each in report["processes"] for device in each["devices"]}
    report["time"] = [_time(own, owner) for own in by_process.values()]
    known = {
        number: each
        for number, each in devices.items()
        if each.recent["collective_count"] >= _FEWEST_COLLECTIVES and each.span >= _SHORTEST_US
    }
    report["stragglers"] = sorted(
        _stragglers(known), key=lambda each: (-each["cost"], each["process"])
    )
    links = _slow_links(known, [report["processes"][owner[device]] for device in sorted(owner)])
    report["slow_links"] = sorted(links, key=lambda each: -each["cost"])


def _grouped(devices: Iterable[_Device]) -> dict[int, list[_Device]]:
    groups = collections.defaultdict(list)
    for each in devices:
        groups[each.process].append(each)
    return groups


def _time(own: Sequence[_Device], owner: Mapping[int, int]) -> dict[str, Any]:
    waits: dict[int, float] = collections.defaultdict(float)
    for each in own:
        for peer, share in each.waits.items():
            waits[owner[peer]] += share / len(own)
    waits.pop(own[0].process, None)
    most = max(waits, key=waits.__getitem__, default=None)
    return {
        "process": own[0].process,
        "seconds": max(each.span for each in own) / 1e6,
        "collectives": max(each.recent["collective_count"] for each in own),
        "arrives_last": min(sum(each.last for each in own), 1.0),
        "waiting": statistics.fmean(each.waiting for each in own),
        "moving": statistics.fmean(each.moving for each in own),
        "waits_most_for": most if most is not None and waits[most] >= _FAINT else None,
    }


def _reach(starts: Iterable[int], edges: Mapping[int, Sequence[int]]) -> set[int]:
    reached = set(starts)
    queue = list(reached)
    for device in queue:
        queue += (fresh := set(edges.get(device, ())) - reached)
        reached |= fresh
    return reached


def _stragglers(devices: Mapping[int, _Device]) -> Iterator[dict[str, Any]]:
    waiters, neighbours = collections.defaultdict(list), collections.defaultdict(list)
    for each in devices.values():
        for peer, share in each.waits.items():
            neighbours[peer].append(each.id)
            neighbours[each.id].append(peer)
            if share >= _FAINT:
                waiters[peer].append(each.id)
    by_process = _grouped(devices.values())
    busiest = [max(own, key=lambda each: each.outside) for own in by_process.values()]
    busiest.sort(key=lambda each: -each.outside)
    for _ in range(_MOST_GROUPS):
        if not busiest:
            return
        suspect = busiest[0]
        near = {
            number: devices[number] for number in _reach([suspect.id], neighbours) & devices.keys()
        }
        # Those that are about as late, as a slow host's processes are, share the blame.
        least = suspect.outside - _ALIKE * (suspect.outside - min(e.outside for e in near.values()))
        group = [each for each in busiest if each.id in near and each.outside >= least]
        busiest = [each for each in busiest if each.id not in near or each.outside < least]
        late = [each for first in group for each in by_process[first.process]]
        others = [each for each in near.values() if each.process != suspect.process]
        if cost := others and _group_cost(
            suspect, late, others, _reach((e.id for e in late), waiters)
        ):
            yield from (_describe(each, by_process[each.process], cost) for each in group)


def _group_cost(
    suspect: _Device, late: Sequence[_Device], others: Sequence[_Device], held_up: set[int]
) -> float:
    """0 unless it is worth naming. `suspect` is the latest of `late`."""
    costs = [_cost(suspect, each, held_up) for each in others]
    # One long wait, as for a compile, is no habit.
    habit = statistics.fmean(
        max(cost - each.recent["longest_wait_us"] / each.span, 0)
        for cost, each in zip(costs, others, strict=True)
    )
    cost, last = statistics.fmean(costs), min(sum(each.last for each in late), 1.0)
    lateness = cost * suspect.span / max(last * suspect.recent["collective_count"], 1)
    waits_less = suspect.waiting <= _OWN_WAITS * statistics.fmean(e.waiting for e in others)
    works_more = suspect.outside * _OWN_WAITS >= statistics.median(e.outside for e in others)
    is_clear = lateness >= _LEAST_LATENESS_US and (waits_less or works_more)
    return cost if habit >= _WORTH_NAMING and is_clear else 0.0


def _describe(latest: _Device, own: Sequence[_Device], cost: float) -> dict[str, Any]:
    is_alone = all(latest.outside - each.outside >= cost / 2 for each in own if each is not latest)
    return {
        "process": latest.process,
        "device": latest.id if is_alone and len(own) > 1 else None,
        "arrives_last": min(sum(each.last for each in own), 1.0),
        "cost": cost,
        "seconds": latest.span / 1e6,
    }


def _cost(suspect: _Device, other: _Device, held_up: set[int]) -> float:
    """The share of its time that `other` loses."""
    if max(suspect.span, other.span) > _SAME_SPAN * min(suspect.span, other.span):
        return 0.0
    waits = sum(share for peer, share in other.waits.items() if peer in held_up)
    return max(min(suspect.outside - other.outside, waits), 0.0)


@dataclasses.dataclass
class _Route:
    """All the links from one host to another."""

    source: Mapping[str, Any]
    target: Mapping[str, Any]
    transport: str
    links: list[tuple[_Device, Mapping[str, Any]]] = dataclasses.field(default_factory=list)

    def total(self, key: str) -> int:
        return sum(link[key] for _, link in self.links)

    def rate(self, count: str, time: str) -> float:
        return self.total(count) / self.total(time) * 1e6 if self.total(time) else 0.0


def _slow_links(
    devices: Mapping[int, _Device], processes: Sequence[Mapping[str, Any]]
) -> Iterator[dict[str, Any]]:
    """`processes` has each device's. A route's best case is held against the others' worst."""
    routes: dict[tuple[str, str, str], _Route] = {}
    for each in devices.values():
        for link in each.recent["links"]:
            source, target = processes[link["peer"]], processes[each.id]
            transport = each.transports[link["peer"]]
            is_bulk = link["bytes_received"] >= _SMALLEST_MESSAGE * link["collective_count"]
            if is_bulk and source["address"] != target["address"] and transport in ("tcp", "rdma"):
                key = source["address"], target["address"], transport
                routes.setdefault(key, _Route(source, target, transport)).links.append((each, link))
    speeds = collections.defaultdict(list)
    for route in routes.values():
        if speed := route.rate("timed_bytes", "timed_us"):
            speeds[route.transport].append(speed)
    # One bad adapter can slow half of the routes of a small job.
    usual = {transport: sorted(each)[len(each) * 3 // 4] for transport, each in speeds.items()}
    for route in routes.values():
        speed, expected = route.rate("bytes_received", "moving_us"), usual.get(route.transport, 0)
        if not 0 < speed * _SLOWER <= expected:
            continue
        lost: dict[int, float] = collections.defaultdict(float)
        for each, link in route.links:
            lost[each.id] += (
                link["moving_us"] - link["bytes_received"] / expected * 1e6
            ) / each.span
        receiver, least = devices[max(lost, key=lost.__getitem__)], _WORTH_NAMING
        if route.total("bytes_received") < _LARGE_MESSAGE * route.total("collective_count"):
            least = max(_WORTH_NAMING_IF_SMALL, receiver.waiting)
        if lost[receiver.id] >= least:
            yield {
                "source": route.source["index"],
                "target": route.target["index"],
                "transport": route.transport,
                "bytes_per_second": speed,
                "usual_bytes_per_second": expected,
                "cost": lost[receiver.id],
            }
