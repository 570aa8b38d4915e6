"""Where the job's devices are, and what carries their traffic."""

import dataclasses
import socket
from typing import Any

import jax
import psutil

from jax_plugins import weft
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.compat import stock_cpu
from jax_plugins.weft.job import network


@dataclasses.dataclass
class Host:
    """As weft sees one: processes that can share memory. Several may have one name."""

    index: int
    name: str
    address: str
    kernel: str
    free_bytes: int
    devices: list[Any] = dataclasses.field(default_factory=list)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "address": self.address,
            "processes": sorted({each.process_index for each in self.devices}),
            "devices": len(self.devices),
        }

    def __str__(self) -> str:
        return f"host {self.index} ({self.name}, {self.address})"


def own_address() -> str:
    return stock_cpu.address() or "127.0.0.1"


def survey(peers: Peers) -> list[Host]:
    free = psutil.virtual_memory().available
    own = network.machine_id(), socket.gethostname(), own_address(), network.boot_id(), free
    processes = peers.share(own)
    hosts: dict[str, Host] = {}
    for device in jax.devices():
        machine, *facts = processes[device.process_index]
        hosts.setdefault(machine, Host(len(hosts), *facts)).devices.append(device)
    return list(hosts.values())


def transports(peers: Peers) -> list[str]:
    """Those of the latest collective on each of this process's devices among `peers`."""
    ids = {each.id for each in peers.devices}
    latest: dict[int, dict[str, Any]] = {}
    for rank in weft.status()["ranks"]:
        for each in rank["collectives"] if rank["device"] in ids else []:
            if each["age_us"] <= latest.get(rank["device"], each)["age_us"]:
                latest[rank["device"]] = each
    return sorted({name for each in latest.values() for name in each["transport"].split("+")})
