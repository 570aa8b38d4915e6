"""Which interfaces of two hosts face each other, and how many connections a link may have."""

import ipaddress
import itertools
from collections.abc import Callable, Sequence

from jax_plugins.weft import _native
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

    def to(self, peer: pb.Process) -> list[_native.Path]:
        own = self._own
        if max(len(own.interfaces), len(peer.interfaces)) < 2 or _share_a_host(own, peer):
            return []
        if own.index < peer.index:
            pairs = pair(_interfaces(own), _interfaces(peer))
        else:
            pairs = [(b, a) for a, b in pair(_interfaces(peer), _interfaces(own))]
        # The first is left to the routing table, as it is on a host with one interface.
        sources = [("", ""), *((str(a.ip), self._devices[a]) for a, _ in pairs[1:])]
        return [
            _native.Path(_native.Interface(*source), str(b.ip))
            for source, (_, b) in zip(sources, pairs, strict=False)
        ]


def _interfaces(process: pb.Process) -> list[AddressInSubnet]:
    return [ipaddress.ip_interface(each) for each in process.interfaces]


def _share_a_host(a: pb.Process, b: pb.Process) -> bool:
    return (
        a.machine == b.machine or a.address == b.address or bool({*a.interfaces} & {*b.interfaces})
    )
