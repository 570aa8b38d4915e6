"""Which interfaces of two hosts face each other, and how many connections a link may have."""

import ipaddress
import itertools
from collections.abc import Callable, Sequence

from jax_plugins.weft import _native
from jax_plugins.weft.errors import log
from jax_plugins.weft.job import network
from jax_plugins.weft.job.network import AddressInSubnet
from weft_coordinator import coordinator_pb2 as pb

_USUAL_CONNECTIONS = 4


def default_connections(interfaces: int) -> int:
    """The fewest, from the usual number up, that give each interface as many."""
    return -(-_USUAL_CONNECTIONS // interfaces) * interfaces


def pair(
    first: Sequence[AddressInSubnet], second: Sequence[AddressInSubnet]
) -> list[tuple[AddressInSubnet, AddressInSubnet]]:
    """Those that share a subnet, and then the rest in order, which a router may join."""
    rules: list[Callable[[AddressInSubnet, AddressInSubnet], bool]] = [
        lambda a, b: a.ip in b.network or b.ip in a.network,
        lambda a, b: a.version == b.version,
    ]
    pairs: dict[AddressInSubnet, AddressInSubnet] = {}
    for fits, a, b in itertools.product(rules, first, second):
        if a not in pairs and b not in pairs.values() and fits(a, b):
            pairs[a] = b
    return list(pairs.items())


def connections(own: pb.Process, peer: pb.Process) -> int:
    """Within a host there is no network to fill, and more than one only takes time."""
    return 1 if _share_a_host(own, peer) else max(min(own.connections, peer.connections), 1)


class Paths:
    """From one process to each of the others. Both ends work out the same."""

    def __init__(self, own: pb.Process) -> None:
        self._own = own
        self._devices = network.devices_to_bind(_interfaces(own))
        self._warned: set[str] = set()

    def to(self, peer: pb.Process) -> list[_native.Path]:
        own = self._own
        if max(len(own.interfaces), len(peer.interfaces)) < 2 or _share_a_host(own, peer):
            return []
        common = {each.ip for each in _interfaces(own)} & {each.ip for each in _interfaces(peer)}
        mine, theirs = ([e for e in _interfaces(p) if e.ip not in common] for p in (own, peer))
        if own.index < peer.index:
            pairs = pair(mine, theirs)
        else:
            pairs = [(b, a) for a, b in pair(theirs, mine)]
        for address in common:
            self._warn(
                f"not using {address} of {own.host}, since another host has that address too. "
                "Leave its interface out of WEFT_INTERFACE."
            )
        if (count := connections(own, peer)) < len(pairs):
            self._warn(
                f"links from {own.host} have {count} connection(s), so they use only as many of "
                f"{len(pairs)} interfaces. Raise WEFT_CONNECTIONS on every host."
            )
        # The first is left to the routing table, as it is on a host with one interface.
        sources = [("", ""), *((str(a.ip), self._devices[a]) for a, _ in pairs[1:])]
        return [
            _native.Path(_native.Interface(*source), str(b.ip))
            for source, (_, b) in zip(sources, pairs, strict=False)
        ]

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


def _interfaces(process: pb.Process) -> list[AddressInSubnet]:
    return [ipaddress.ip_interface(each) for each in process.interfaces]


def _share_a_host(a: pb.Process, b: pb.Process) -> bool:
    """Hosts may have further addresses in common, as those of a bridge or of loopback."""
    return a.machine == b.machine or any(
        one.address in (other.address, *(str(each.ip) for each in _interfaces(other)))
        for one, other in ((a, b), (b, a))
    )
