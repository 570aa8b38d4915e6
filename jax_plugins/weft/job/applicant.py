"""What a process opens, and tells the coordinator of itself, in order to join."""

import ipaddress
import json
import os
import resource
import secrets
import socket
from collections.abc import Sequence

import jaxlib
import psutil

from jax_plugins.weft import __version__, _native
from jax_plugins.weft.compat import stock_cpu
from jax_plugins.weft.drivers.driver import Driver
from jax_plugins.weft.errors import WeftError, log
from jax_plugins.weft.job import network, paths, transports
from jax_plugins.weft.settings import MAX_CONNECTIONS, Settings, local_place
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.address import HostPort

# For gRPC, for JAX's `cpu` backend, and for the modules and files that a program has open.
_SPARE_FILES = 32


class Applicant:
    def __init__(self, index: int, partition: int | None, count: int) -> None:
        self._count = count
        self.process = pb.Process(
            index=index, host=socket.gethostname(), pid=os.getpid(), partition_index=partition
        )
        self.process.boot_id = network.boot_id() or self.process.host

    def listen(self, settings: Settings, address: str) -> _native.Endpoint:
        """`address` is the first of those that WEFT_INTERFACE lists, if it is set."""
        own = self.process
        listed = settings.interface and network.listed(settings.interface)
        interfaces = listed or [ipaddress.ip_interface(address)]
        own.interfaces[:] = map(str, interfaces)
        for problem in network.problems(interfaces):
            (log.info if local_place()[0] else log.warning)("%s", problem)
        own.address, own.machine = address, network.machine_id()
        if settings.transport in ("auto", "shm"):
            own.unix_name = f"weft-{secrets.token_hex(16)}"
        endpoint = _native.Endpoint()
        endpoint.tls, endpoint.checksum = settings.tls, settings.checksum
        try:
            own.port = transports.listen(endpoint, interfaces, settings.ports, own.unix_name)
        except RuntimeError as error:
            raise WeftError(error) from None
        if settings.transport in ("auto", "rdma") and not settings.tls:
            try:
                own.rdma_port = transports.open_rdma(
                    endpoint, settings, address, self._local_index()
                )
            except RuntimeError as error:
                own.rdma_problem = str(error)
        places = ", ".join(str(HostPort(str(each.ip), own.port)) for each in interfaces)
        log.info("process %d listens on %s", own.index, places)
        return endpoint

    def request(self, settings: Settings, driver: Driver, chips: Sequence[str]) -> pb.JoinRequest:
        """Call it after `listen`."""
        requirements = {
            "weft version": f"{__version__} (protocol {_native.PROTOCOL_VERSION})",
            "jaxlib version": jaxlib.__version__,
            "driver": driver.identity,
            "WEFT_PLATFORM": settings.platform,
            "WEFT_TRANSPORT": settings.transport,
        }
        if settings.tls:
            requirements["WEFT_TLS"] = "on"
        devices = len(driver.descriptions)
        self.process.connections = self._afford(settings, devices, self._check_open_files(devices))
        request = pb.JoinRequest(process=self.process, requirements=requirements)
        for kind, attributes in driver.descriptions:
            request.process.devices.add(
                kind=kind, attributes=json.dumps(attributes) if attributes else ""
            )
        for device, chip in zip(request.process.devices, chips, strict=False):
            device.chip = chip
        return request

    def _local_index(self) -> int:
        """Among its host's processes. Under `srun` and `mpirun`, JAX makes that its device's id."""
        index, count = local_place()
        if count > 1:
            return index
        ids = stock_cpu.local_device_ids()
        return min(ids) // len(ids) if ids else self.process.index

    def _most_links(self, devices: int) -> int:
        """They open on first use, so a job may never need them all. It is taken that every process
        has as many devices."""
        return devices * devices * (self._count - 1)

    def _afford(self, settings: Settings, devices: int, spare_files: int) -> int:
        """How many connections a link may have. The program keeps half of `spare_files`."""
        interfaces, links = len(self.process.interfaces), max(self._most_links(devices), 1)
        wanted = settings.connections or min(paths.default_connections(interfaces), MAX_CONNECTIONS)
        afforded = 1 + max(spare_files, 0) // 2 // links
        if afforded < wanted:
            (log.warning if settings.connections or interfaces > 1 else log.info)(
                "process %d (%s) may open too few files for %d TCP connections on each link, and "
                "uses %d. Raise the hard limit, `ulimit -Hn`, by %d.",
                *(self.process.index, self.process.host, wanted, afforded),
                2 * links * (wanted - 1) - spare_files,
            )
        return min(wanted, afforded)

    def _check_open_files(self, devices: int) -> int:
        """Returns how many are to spare when every link has one connection."""
        links = self._most_links(devices) * (2 if self.process.rdma_port else 1)
        # Process 0 hears from every other once at the coordinator, and twice at the hub.
        centre = 3 * self._count if self.process.index == 0 else 0
        needed = psutil.Process().num_fds() + _SPARE_FILES + 2 * devices + links + centre
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if needed > limit:
            log.warning(
                "process %d (%s) may open only %d files, and in a job of %d processes with %d "
                "device(s) each it may need %d. Raise the hard limit: `ulimit -Hn` as root, "
                "`--ulimit nofile=` in Docker, or LimitNOFILE in systemd.",
                *(self.process.index, self.process.host, limit, self._count, devices, needed),
            )
        return limit - needed
