"""Measures each pair of hosts, in each direction, between their first devices."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_plugins.weft.bench import cases, hosts, progress, slow_links, timing
from jax_plugins.weft.bench.hosts import Host
from jax_plugins.weft.bench.options import Effort
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.bench.slow_links import Pair
from jax_plugins.weft.inspect.display import finding

Link = dict[str, Any]
# A link that seems slow is measured alone up to this often, and its best figure counts.
_RETRIES = 2
# So many links for each host are, at most: enough for two slow hosts.
_RETRIED_PER_HOST = 4


def turns(count: int) -> Iterator[list[Pair]]:
    """Every ordered pair is in one turn, and no host is twice in a turn."""
    wheel = count - 1 + count % 2
    for turn in range(wheel):
        pairs = [
            ((turn + step) % wheel, (turn - step) % wheel) for step in range(1, wheel // 2 + 1)
        ]
        if wheel < count:
            pairs.append((turn, wheel))
        yield pairs
        yield [(receiver, sender) for sender, receiver in pairs]


def _measure(
    everyone: Peers, places: list[Host], case: cases.Case, effort: Effort, pairs: list[Pair]
) -> dict[Pair, Link]:
    """All the pairs at once. The other processes wait."""
    own = None
    for sender, receiver in pairs:
        ends = [places[each].devices[0] for each in (sender, receiver)]
        if jax.process_index() in [each.process_index for each in ends]:
            measured = timing.measure(case, Peers(ends), effort, hosts.transports)
            figures = measured.describe()
            own = {"from": sender, "to": receiver, "bandwidth": figures["algbw"]}
            own |= {key: figures[key] for key in ("seconds", "transport", "correct")}
            own["faults"] = measured.faults
    return {(each["from"], each["to"]): each for each in everyone.share(own) if each}


def _speeds(links: dict[Pair, Link]) -> dict[Pair, float]:
    return {pair: link["bandwidth"] for pair, link in links.items()}


def _measure_each(
    links: dict[Pair, Link], measure: Callable[[list[Pair]], dict[Pair, Link]], count: int
) -> None:
    schedule = list(turns(count))
    with progress.steps(len(schedule)) as begin:
        for pairs in schedule:
            shown = ", ".join(f"{sender} to {receiver}" for sender, receiver in pairs[:4])
            begin(f"host {shown}{', ...' * (len(pairs) > 4)}")
            links |= measure(pairs)


def _measure_again(
    links: dict[Pair, Link],
    measure: Callable[[list[Pair]], dict[Pair, Link]],
    count: int,
    usual: float,
) -> None:
    """Pairs that ran together may have shared a switch's uplink, or met some passing load."""
    suspects = slow_links.find(_speeds(links), usual)[: _RETRIED_PER_HOST * count]
    with progress.steps(len(suspects)) as begin:
        for pair in suspects:
            begin(f"host {pair[0]} to {pair[1]} again, alone")
            for _ in range(_RETRIES):
                if links[pair]["correct"] and pair in slow_links.find(_speeds(links), usual):
                    again = measure([pair])[pair]
                    if again["bandwidth"] > links[pair]["bandwidth"] or not again["correct"]:
                        links[pair] = again


def _record(
    report: dict[str, Any], links: dict[Pair, Link], places: list[Host], size: int, usual: float
) -> None:
    slow = set(slow_links.find(_speeds(links), usual))
    for (sender, receiver), link in links.items():
        link["slow"] = (sender, receiver) in slow
        for fault in link.pop("faults")[:1]:
            message = f"What {places[sender]} sent to {places[receiver]} is wrong: {fault}"
            report["findings"].append(finding("error", message))
    ordered = [links[pair] for pair in sorted(links)]
    report["matrix"] = {"bytes": size, "usual": usual, "links": ordered, "slow_hosts": []}


def run(
    report: dict[str, Any], peers: Peers, places: list[Host], size: int, effort: Effort
) -> None:
    """If it is cut short, the report has the links so far, and no verdict on them."""
    case = cases.nearest(cases.ONE_WAY, 2, size)
    measure = functools.partial(_measure, peers, places, case, effort)
    links: dict[Pair, Link] = {}
    usual = 0.0
    try:
        _measure_each(links, measure, len(places))
        usual = slow_links.usual(_speeds(links))
        _measure_again(links, measure, len(places), usual)
    finally:
        if links:
            _record(report, links, places, case.size, usual or slow_links.usual(_speeds(links)))
    slow_hosts, findings = slow_links.explain(_speeds(links), usual, [str(each) for each in places])
    report["matrix"]["slow_hosts"] = slow_hosts
    report["findings"] += findings
