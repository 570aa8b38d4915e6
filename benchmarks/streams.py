"""Several connections and several interfaces, between network namespaces."""

import contextlib
from collections.abc import Iterator, Mapping

import jobs
import netns
import programs
from harness import HERE, SIZES, Figure, compare, ratio

MIB = 1 << 20
_PORT = 41000
_BOTH = {"WEFT_INTERFACE": f"{netns.INTERFACE},{netns.SECOND_INTERFACE}"}
_ONE_OR_FOUR: dict[str, dict[str, str]] = {"one": {"WEFT_CONNECTIONS": "1"}, "four": {}}


@contextlib.contextmanager
def _start(
    sides: Mapping[str, Mapping[str, str]], rate: str | None = None, second_rate: str | None = None
) -> Iterator[tuple[dict[str, jobs.Job], list[netns.Network]]]:
    """Each side has these settings, two hosts of its own, and all its connections open."""
    with contextlib.ExitStack() as stack:
        started, networks = {}, []
        for side, settings in sides.items():
            networks.append(network := stack.enter_context(netns.network(2, rate=rate)))
            if second_rate:
                network.add_interface(rate=second_rate)
            env = {"PYTHONPATH": str(HERE), "WEFT_PORTS": f"{_PORT}-{_PORT + 1}", **settings}
            started[side] = stack.enter_context(jobs.Job(env=env, hosts=network.hosts))
        compare(started, programs.in_loop, "all-reduce", MIB, rounds=1)
        yield started, networks


def _speed_up(
    name: str,
    sides: Mapping[str, jobs.Job],
    size: int,
    target: float | None,
    kind: str = "all-reduce",
) -> Figure:
    """Of the second side over the first."""
    seconds = compare(sides, programs.in_loop, kind, size, rounds=5 if size > MIB else 15)
    return ratio(name, seconds, *sides, target=target)


def streams() -> Iterator[Figure]:
    """Speed-up of a 16 MiB all-reduce on two hosts, from more interfaces or connections"""
    for second, target in [("1gbit", 1.8), ("500mbit", 1), ("100mbit", 0.2)]:
        with _start({"one link": {}, "two": _BOTH}, "1gbit", second) as (sides, _):
            yield _speed_up(f"links of 1gbit and {second}, over the first", sides, 16 * MIB, target)
    with _start(_ONE_OR_FOUR) as (sides, networks):
        for network in networks:
            network.limit_flows(_PORT, "500mbit")
        yield _speed_up("four connections of 500mbit each, over one", sides, 16 * MIB, 3)


def striping() -> Iterator[Figure]:
    """Speed with four connections over one, where they can't help"""
    for link, rate, target in [("1gbit", "1gbit", 0.9), ("unshaped", None, None)]:
        with _start(_ONE_OR_FOUR, rate) as (sides, _):
            for name, size in SIZES.items():
                yield _speed_up(f"{link}, all-reduce of {name}", sides, size, target)
            yield _speed_up(f"{link}, permute of 16 MiB", sides, 16 * MIB, target, "permute")
