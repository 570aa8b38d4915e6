"""Where the job's devices are, and what carries their traffic."""

import dataclasses
import itertools
import socket
from typing import Any

import jax
import psutil

from jax_plugins import weft
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.compat import stock_cpu
from jax_plugins.weft.job import network

# In the labels of `status()`.
_BY_LIBRARY, _BY_COMMUNICATOR = "(driver's library)", "a vendor's Communicator"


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


def _carriers(collectives: list[dict[str, Any]]) -> set[str]:
    """Of one launch. The ranks meet over weft's links even if a vendor's library takes the data."""
    own = [
        each
        for each in collectives
        if not any(mark in each["label"] for mark in (_BY_LIBRARY, _BY_COMMUNICATOR))
    ]
    names = {name for each in own for name in each["transport"].split("+")} - {"none"}
    # A Communicator may hand the collective back.
    if not own or any(_BY_LIBRARY in each["label"] for each in collectives):
        names.add("library")
    return names


def transports(peers: Peers) -> list[str]:
    """Those of the latest launch on each of this process's devices among `peers`."""
    histories: dict[int, list[dict[str, Any]]] = {each.id: [] for each in peers.devices}
    for rank in weft.status()["ranks"]:
        histories.get(rank["device"], []).extend(rank["collectives"])
    names: set[str] = set()
    for history in filter(None, histories.values()):
        history.sort(key=lambda each: each["age_us"])
        _, latest = next(itertools.groupby(history, lambda each: each["launch"]))
        names |= _carriers(list(latest))
    return sorted(names)
