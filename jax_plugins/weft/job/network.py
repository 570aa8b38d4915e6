"""Which of this host's addresses peers should use, and which processes can share memory."""

import collections
import contextlib
import ipaddress
import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from jax_plugins.weft.errors import WeftError
from weft_coordinator.address import split

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
AddressInSubnet = ipaddress.IPv4Interface | ipaddress.IPv6Interface


def _parse(text: str) -> Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _subnets() -> dict[str, list[AddressInSubnet]]:
    """Each interface's usable addresses, IPv4 first. Peers can't use a link-local IPv6 one."""
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        usable = []
        for entry in (each for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)):
            address = _parse(entry.address)
            bits = (
                int(_parse(entry.netmask)).bit_count() if entry.netmask else address.max_prefixlen
            )
            if not (address.version == 6 and address.is_link_local):
                usable.append(
                    ipaddress.ip_interface(f"{address}/{min(bits, address.max_prefixlen)}")
                )
        found[name] = sorted(usable, key=lambda each: each.version)
    return found


def interfaces() -> dict[str, list[Address]]:
    return {name: [each.ip for each in own] for name, own in _subnets().items()}


def _matches(wanted: str, known: Mapping[str, list[AddressInSubnet]]) -> list[AddressInSubnet]:
    with contextlib.suppress(ValueError):
        subnet = ipaddress.ip_network(wanted, strict=False)
        return [each for own in known.values() for each in own if each.ip in subnet]
    return known.get(wanted) or [
        each for name, own in known.items() if name.lower() == wanted.lower() for each in own
    ]


def listed(setting: str) -> list[AddressInSubnet]:
    """This host's address on each interface, or in each network, that WEFT_INTERFACE lists."""
    known = _subnets()
    items = [] if _matches(setting, known) else re.findall(r"[^\s,;]+", setting)
    chosen: list[AddressInSubnet] = []
    for item in items or [setting]:
        if not (matches := _matches(item, known)):
            listing = "; ".join(
                f"{name} ({', '.join(str(each.ip) for each in own) or 'no address'})"
                for name, own in known.items()
            )
            which = "" if item == setting else f"{item!r} in "
            raise WeftError(
                f"{which}WEFT_INTERFACE={setting!r} matches no address of {socket.gethostname()}. "
                "Give an interface's name or a CIDR, or several with commas between. "
                f"This host has: {listing}."
            )
        if all(each.ip != matches[0].ip for each in chosen):
            chosen.append(matches[0])
    return _with_routed_first(chosen)


def _with_routed_first(chosen: list[AddressInSubnet]) -> list[AddressInSubnet]:
    """The first one's packets follow the routing table, which knows one way to each subnet."""
    subnet, own = chosen[0].network, {each.ip for each in chosen}
    if any(each.network == subnet for each in chosen[1:]):
        with contextlib.suppress(WeftError, StopIteration):
            routed = address_towards(str(next(each for each in subnet.hosts() if each not in own)))
            return sorted(chosen, key=lambda each: str(each.ip) != routed)
    return chosen


def address_of_interface(setting: str) -> str:
    """The first that WEFT_INTERFACE lists, which carries all but large collectives."""
    return str(listed(setting)[0].ip)


def _devices() -> list[tuple[AddressInSubnet, str]]:
    # eth0:1 is a label on one of eth0's addresses.
    return [(each, name.partition(":")[0]) for name, own in _subnets().items() for each in own]


def devices_to_bind(chosen: Sequence[AddressInSubnet]) -> dict[AddressInSubnet, str]:
    """For each but the first, its device if the routing table may prefer another, or else ""."""
    devices, known = dict.fromkeys(chosen, ""), _devices() if len(chosen) > 1 else []
    for address, device in known:
        rivals = (each for each, other in known if other != device and address.ip in each.network)
        if address in chosen[1:] and any(rivals):
            devices[address] = device
    return devices


def _answers_arp_for_all(device: str) -> bool:
    folder = Path("/proc/sys/net/ipv4/conf")
    files = itertools.product(("all", device), ("arp_ignore", "arp_filter"))
    try:
        return not any(int(folder.joinpath(*each).read_text()) for each in files)
    except OSError:
        return False


def problems(chosen: Sequence[AddressInSubnet]) -> Iterator[str]:
    """What may keep these interfaces from adding up."""
    if len(chosen) < 2:
        return
    host = socket.gethostname()
    for address, device in devices_to_bind(chosen).items():
        if device and address.version == 4 and _answers_arp_for_all(device):
            yield (
                f"{device} of {host} shares {address.network} with another interface, and each "
                "answers ARP for both, so on one switch all may arrive through one of them. Run "
                "`sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2 "
                "net.ipv4.conf.all.rp_filter=2` on each host."
            )
            break
    stats = psutil.net_if_stats()
    speeds = {name: stats[name].speed for each, name in _devices() if each in chosen}
    for device, speed in speeds.items():
        if 0 < 2 * speed < (fastest := max(speeds.values())):
            yield (
                f"{device} of {host} runs at {speed} Mbit/s, and another in WEFT_INTERFACE at "
                f"{fastest}. Large collectives wait for the slower, so leave it out."
            )


def address_towards(host: str) -> str:
    """This host's address on the route to `host`. It sends nothing."""
    try:
        targets = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    except OSError as error:
        raise WeftError(f"cannot resolve {host!r} ({error}). Set WEFT_INTERFACE.") from None
    for family, kind, _, _, target in sorted(targets, key=lambda each: each[0]):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(_parse(probe.getsockname()[0]))
    raise WeftError(
        f"{socket.gethostname()} has no route to process 0 at {host}. "
        "Set WEFT_INTERFACE on every host to a network that they share."
    )


def address_of_process_zero(jax_coordinator: str | None) -> str:
    """The address at which the others reached JAX's coordinator, which runs in this process.

    Its host name is no guide: on its own host that often resolves to 127.0.1.1.
    """
    if jax_coordinator is None:
        return "127.0.0.1"
    host, port = split(jax_coordinator)
    reached: collections.Counter[Address] = collections.Counter()
    with contextlib.suppress(psutil.Error, OSError):
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and connection.laddr.port == port:
                reached[_parse(connection.laddr.ip)] += 1
    if not reached:
        return address_towards(host)
    return str(max(reached, key=lambda each: (not each.is_loopback, reached[each])))


def boot_id() -> str:
    """The same for processes under one kernel, which is how XLA tells hosts apart."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def machine_id() -> str:
    """The same for processes that can share memory, and may.

    They need one kernel, one network namespace (for the Unix socket that hands the memory over) and
    one user. Containers that were given separate /dev/shm mounts are also kept apart.
    """
    try:
        namespace = os.stat("/proc/self/ns/net").st_ino
    except OSError:
        namespace = 0
    if not (namespace and (boot := boot_id())):
        return f"unknown/{os.urandom(16).hex()}"
    shm = os.stat("/dev/shm").st_dev if os.path.isdir("/dev/shm") else 0
    return f"{boot}/{socket.gethostname()}/{namespace}/{shm}/{os.geteuid()}"
