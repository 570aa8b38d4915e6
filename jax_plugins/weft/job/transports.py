"""What the topology means for the links between processes."""

from collections.abc import Sequence
from typing import Any

from jax_plugins.weft import _native
from jax_plugins.weft.errors import WeftError, log
from jax_plugins.weft.job import network, paths
from jax_plugins.weft.settings import Settings
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import name_processes


def forced(transport: str) -> Any:
    return None if transport == "auto" else _native.Transport[transport]


def uses_tls(topology: pb.Topology) -> bool:
    return topology.requirements.get("WEFT_TLS") == "on"


def listen(
    endpoint: _native.Endpoint,
    interfaces: Sequence[network.AddressInSubnet],
    ports: tuple[int, int],
    unix_name: str = "",
) -> int:
    """Returns the port. Raises RuntimeError."""
    devices = network.devices_to_bind(interfaces)
    bound = [_native.Interface(str(each.ip), device) for each, device in devices.items()]
    return endpoint.listen(bound, *ports, unix_name)


def open_rdma(
    endpoint: _native.Endpoint, settings: Settings, address: str, local_index: int
) -> str:
    """Returns the port's name. Raises RuntimeError."""
    return endpoint.open_rdma(
        settings.rdma_device,
        address,
        local_index,
        settings.rdma_traffic_class,
        settings.rdma_service_level,
        settings.rdma_pkey,
    )


def native_processes(topology: pb.Topology, index: int) -> list[_native.Process]:
    """As the process `index` sees them."""
    own = topology.processes[index]
    ways = paths.Paths(own)
    machines: dict[str, int] = {}
    homes: dict[str, int] = {}
    processes = []
    for each in topology.processes:
        process = _native.Process(
            each.host,
            each.address,
            each.port,
            each.unix_name,
            machines.setdefault(each.machine, len(machines)),
            bool(each.rdma_port),
            len(each.devices),
        )
        process.home = homes.setdefault(each.home or each.machine, len(homes))
        process.paths, process.connections = ways.to(each), paths.connections(own, each)
        processes.append(process)
    return processes


def _has_rdma_adapter() -> bool:
    try:
        _native.describe_rdma_ports("")
    except RuntimeError:
        return False
    return True


def check(topology: pb.Topology, transport: str, index: int) -> None:
    """Every process reaches the same verdict from the same topology."""
    first = topology.processes[0]
    apart = [each for each in topology.processes if each.machine != first.machine]
    if transport == "shm" and apart:
        raise WeftError(
            f"WEFT_TRANSPORT=shm, but process {apart[0].index} ({apart[0].host}) cannot share "
            f"memory with process 0 ({first.host}). Use auto or tcp."
        )
    without = [each for each in topology.processes if each.rdma_problem]
    if not without:
        return
    why = f"process {without[0].index} ({without[0].host}) has no RDMA: {without[0].rdma_problem}"
    if transport == "rdma":
        raise WeftError(f"WEFT_TRANSPORT=rdma, but {why}")
    if apart and index == 0:
        # No RDMA anywhere is the usual case, and no news.
        expected = len(without) < len(topology.processes) or _has_rdma_adapter()
        names = name_processes(each.index for each in without)
        (log.warning if expected else log.info)("using TCP for %s, since %s", names, why)
