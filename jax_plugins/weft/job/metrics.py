"""Serves this process's status to Prometheus, at WEFT_METRICS. docs/monitoring.md has the names."""

import collections
import contextlib
import errno
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jax_plugins.weft import _native
from jax_plugins.weft.errors import log
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.address import HostPort, parse

_RETRY = 2.0
_OF_DEVICE, _OF_LINK = ("device",), ("device", "peer", "peer_process", "transport")
# By their keys in a status: the name, the labels, and what it counts.
_COUNTERS = {
    "bytes_sent": ("sent_bytes", _OF_LINK, "Bytes of arrays sent to the peer."),
    "bytes_received": ("received_bytes", _OF_LINK, "Bytes of arrays received from the peer."),
    "waited_us": ("peer_wait_seconds", _OF_LINK, "Time until the peer had something to send."),
    "moving_us": ("moving_seconds", _OF_LINK, "Time that the peer's bytes took to come in."),
    "blocked_us": ("blocked_seconds", _OF_LINK, "Time spent waiting for room to send."),
    "collective_count": ("collectives", _OF_DEVICE, "Collectives that have succeeded."),
    "arrived_last": ("arrived_last", _OF_DEVICE, "Collectives that the device was last to reach."),
    "failed_launches": ("failed_launches", (), "Launches with collectives that failed, by device."),
}
_GAUGES = {
    "failed": "1 if the job has failed, or a recoverable job's block has.",
    "processes": "The processes that the job was started with.",
    "members": "The processes that have neither been lost nor finished.",
    "epoch": "The number of a recoverable job's membership.",
}

_Counts = collections.Counter[tuple[str, tuple[str, ...]]]


class _Status(Collector):
    """Each node counts from 0, so what the earlier ones counted is kept here."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.node: _native.Node | None = None
        self.index = 0
        self.owners: list[int] = []
        self.earlier = _Counts()

    def counts(self, status: Mapping[str, Any]) -> _Counts:
        counts = self.earlier.copy()

        def add(figures: Mapping[str, Any], *labels: object) -> None:
            for key in figures.keys() & _COUNTERS:
                counts[key, tuple(map(str, labels))] += figures[key]

        add(status)
        for rank in status["ranks"]:
            add(rank, rank["device"])
            for link in rank["links"]:
                peer = link["peer"]
                add(link, rank["device"], peer, self.owners[peer], link["transport"])
        return counts

    def collect(self) -> Iterator[Metric]:
        with self.lock:
            assert self.node is not None
            status = self.node.status()
            counts, process = self.counts(status), str(self.index)
        counters = {
            key: CounterMetricFamily(f"weft_{name}", meaning, labels=["process", *labels])
            for key, (name, labels, meaning) in _COUNTERS.items()
        }
        for (key, labels), count in sorted(counts.items()):
            counters[key].add_metric([process, *labels], count / 1e6 if "_us" in key else count)
        yield from counters.values()
        status["failed"] = status["failure"] is not None
        for name, meaning in _GAUGES.items():
            gauge = GaugeMetricFamily(f"weft_{name}", meaning, labels=["process"])
            gauge.add_metric([process], status[name])
            yield gauge
        meaning = "How long the device's current wait has lasted, once that is 0.1 s."
        waits = GaugeMetricFamily("weft_waiting_seconds", meaning, labels=["process", "device"])
        longest: dict[int, float] = {}
        for rank in status["ranks"]:
            waited = rank["waited_ms"] / 1e3 if rank["waiting_for"] else 0.0
            longest[rank["device"]] = max(longest.get(rank["device"], 0.0), waited)
        for device, waited in longest.items():
            waits.add_metric([process, str(device)], waited)
        yield waits


_status = _Status()


def serve(address: str, node: _native.Node, topology: pb.Topology, index: int) -> None:
    """A host's processes take ports in order, from that of `address`."""
    with _status.lock:
        is_first = _status.node is None
        if _status.node is not None and _status.node is not node:
            _status.earlier = _status.counts(_status.node.status())
        _status.node, _status.index = node, index
        _status.owners = [each.index for each in topology.processes for _ in each.devices]
    if is_first:
        host, port = parse(address)
        own = topology.processes[index].address
        port += sum(each.address == own for each in topology.processes[:index])
        if problem := _listen(host, port):
            _complain(host, port, index, problem)


@contextlib.contextmanager
def counting_on() -> Iterator[None]:
    """Around the start of an epoch, at which the node's own counts go back to 0."""
    with _status.lock:
        if _status.node is not None:
            _status.earlier = _status.counts(_status.node.status())
        yield


def _listen(host: str, port: int) -> Exception | None:
    registry = prometheus_client.CollectorRegistry()
    registry.register(_status)
    try:
        prometheus_client.start_http_server(port, host, registry)
    except (OSError, OverflowError, UnicodeError) as error:
        return error
    log.info("serving metrics at http://%s/metrics", HostPort(host, port))
    return None


def _complain(host: str, port: int, index: int, problem: Exception) -> None:
    """The job goes on. The port may be that of a frozen process that this one replaces."""
    advice = "Give an address of this host, or 0.0.0.0, and a port with room for its processes."
    if getattr(problem, "errno", None) == errno.EADDRINUSE:
        advice = "It keeps trying. Each of a host's processes takes the next port."
        threading.Thread(target=_retry, args=(host, port), name="weft-metrics", daemon=True).start()
    where = HostPort(host, port)
    why = str(problem).rstrip(".")
    log.warning("process %d cannot serve WEFT_METRICS at %s: %s. %s", index, where, why, advice)


def _retry(host: str, port: int) -> None:
    while _listen(host, port):
        time.sleep(_RETRY)
