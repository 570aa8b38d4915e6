"""What a process opens, and tells the coordinator of itself, in order to join."""

import json
import os
import secrets
import socket
from collections.abc import Sequence

import jaxlib

from jax_plugins.weft import __version__, _native
from jax_plugins.weft.drivers.driver import Driver
from jax_plugins.weft.errors import WeftError, log
from jax_plugins.weft.job import network
from jax_plugins.weft.settings import Settings
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.address import HostPort


class Applicant:
    def __init__(self, index: int, partition: int | None) -> None:
        self.process = pb.Process(
            index=index, host=socket.gethostname(), pid=os.getpid(), partition_index=partition
        )
        self.process.boot_id = network.boot_id() or self.process.host

    def listen(self, settings: Settings, address: str) -> _native.Endpoint:
        own = self.process
        own.address, own.machine = address, network.machine_id()
        if settings.transport in ("auto", "shm"):
            own.unix_name = f"weft-{secrets.token_hex(16)}"
        endpoint = _native.Endpoint()
        try:
            own.port = endpoint.listen(address, *settings.ports, own.unix_name)
        except RuntimeError as error:
            raise WeftError(error) from None
        if settings.transport in ("auto", "rdma"):
            try:
                own.rdma_port = endpoint.open_rdma(settings.rdma_device, address)
            except RuntimeError as error:
                own.rdma_problem = str(error)
        log.info("process %d listens on %s", own.index, HostPort(address, own.port))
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
        request = pb.JoinRequest(process=self.process, requirements=requirements)
        for kind, attributes in driver.descriptions:
            request.process.devices.add(
                kind=kind, attributes=json.dumps(attributes) if attributes else ""
            )
        for device, chip in zip(request.process.devices, chips, strict=False):
            device.chip = chip
        return request
