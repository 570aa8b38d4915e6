"""How long many simulated hosts take to join one real coordinator.

    python benchmarks/join_scale.py [HOSTS [DEVICES]]

Each host has a connection of its own, and lives with many others in a worker process. The
workers share this machine's cores with the coordinator, which real hosts would not, so the result
also gives the processor time that the coordinator alone took.
"""

import asyncio
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any
from unittest import mock

import grpc

from weft_coordinator import Server
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator import coordinator_pb2_grpc as rpc
from weft_coordinator.client import CHANNEL_OPTIONS
from weft_coordinator.secret import credential

_TOKEN, _JOB = "benchmark", "0" * 32
_MOST_WORKERS = 8


def _request(index: int, hosts: int, devices: int) -> pb.JoinRequest:
    """With fields as long as a real host's."""
    process = pb.Process(
        index=index,
        host=f"node-{index:04}",
        pid=100000 + index,
        machine=f"{index:036}/node-{index:04}/4026531840/25/1000",
        address=f"10.0.{index // 256}.{index % 256}",
        port=41000,
        unix_name=f"weft-{index:032}",
        rdma_port="mlx5_0:1:3",
        devices=[pb.Device(kind="accelerator")] * devices,
    )
    return pb.JoinRequest(job=_JOB, num_processes=hosts, process=process, timeout_seconds=120)


async def _join(address: str, request: pb.JoinRequest) -> None:
    """The calls of `Client.join`. A thousand of those would spend their time vying for the GIL."""
    options = {"metadata": (("authorization", credential(_TOKEN)),), "timeout": 125}
    async with grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        stub = rpc.CoordinatorStub(channel)
        with suppress(grpc.RpcError):
            await stub.Describe(pb.DescribeRequest(job="none"), wait_for_ready=True, **options)
        processes = (await stub.Join(request, **options)).processes
    own = request.process
    if len(processes) != request.num_processes or processes[own.index] != own:
        raise RuntimeError(f"host {own.index} was given a wrong topology")


async def _simulate(address: str, hosts: int, devices: int, first: int, stride: int) -> None:
    """A worker. It prints a line when ready, starts on reading one, and prints one when done."""
    requests = [_request(index, hosts, devices) for index in range(first, hosts, stride)]
    print("ready", flush=True)
    sys.stdin.readline()
    await asyncio.gather(*(_join(address, request) for request in requests))
    print("joined", flush=True)


def _await(workers: list[subprocess.Popen[str]], word: str) -> None:
    for worker in workers:
        if worker.stdout is None or worker.stdout.readline().strip() != word:
            raise RuntimeError("a worker failed: see its output")


def measure(hosts: int = 1024, devices: int = 8) -> dict[str, Any]:
    """`seconds` runs from before the first connection until every host has parsed the reply."""
    encode, sizes = pb.Topology.SerializeToString, []

    def counted(topology: pb.Topology) -> bytes:
        encoded = encode(topology)
        sizes.append(len(encoded))
        return encoded

    count = min(hosts, len(os.sched_getaffinity(0)), _MOST_WORKERS)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(pb.Topology, "SerializeToString", counted))
        server = Server("127.0.0.1:0", token=_TOKEN, job=_JOB)
        stack.callback(server.stop)
        workers = []
        for first in range(count):
            task = json.dumps([server.address, hosts, devices, first, count])
            command = [sys.executable, __file__, "--worker", task]
            pipe = subprocess.PIPE
            workers.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            stack.enter_context(workers[-1])
            stack.callback(workers[-1].kill)
        _await(workers, "ready")
        start, start_cpu = time.perf_counter(), time.process_time()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        _await(workers, "joined")
        return {
            "hosts": hosts,
            "devices": devices,
            "seconds": time.perf_counter() - start,
            "coordinator_cpu_seconds": time.process_time() - start_cpu,
            "encodings": len(sizes),
            "reply_bytes": sizes[0],
        }


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        asyncio.run(_simulate(*json.loads(sys.argv[2])))
    else:
        print(json.dumps(measure(*map(int, sys.argv[1:])), indent=2))
