"""What each process is given: its cores and its environment."""

import os
from pathlib import Path
from typing import NamedTuple

from jax_plugins.weft.launch.attempt import Attempt
from jax_plugins.weft.launch.job import JobSpec
from weft_coordinator.address import HostPort


class Place(NamedTuple):
    """What a process shares with its replacements."""

    cores: list[int]
    """Empty for all of them."""
    env: dict[str, str]


def places(job: JobSpec, attempt: Attempt, coordinator: HostPort, census: int) -> dict[int, Place]:
    """For each of this host's process ids."""
    shares = _core_shares(job.local_count)
    return {
        process: Place(
            shares[index] if job.bind_cores else [],
            _environment(job, index, attempt, coordinator, census),
        )
        for index, process in enumerate(job.processes_of(job.host_index))
    }


def _core_shares(count: int) -> list[list[int]]:
    """Splits this process's cores evenly, or gives everyone all of them if there are too few."""
    cores = sorted(os.sched_getaffinity(0), key=_position)
    if len(cores) < count:
        return [cores] * count
    return [cores[i * len(cores) // count : (i + 1) * len(cores) // count] for i in range(count)]


def _position(cpu: int) -> tuple[int, int, int, int]:
    """Orders CPUs so that a NUMA node, and the threads of a core, tend to stay in one share."""
    folder = Path(f"/sys/devices/system/cpu/cpu{cpu}")
    try:
        node = min((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        package = int((folder / "topology/physical_package_id").read_text())
        return node, package, int((folder / "topology/core_id").read_text()), cpu
    except (OSError, ValueError):
        return 0, 0, 0, cpu


def _environment(
    job: JobSpec, local_index: int, attempt: Attempt, coordinator: HostPort, census: int
) -> dict[str, str]:
    env = os.environ | {
        "WEFT_RUN_COORDINATOR": str(coordinator),
        "WEFT_RUN_PROCESS_ID": str(job.processes_of(job.host_index)[local_index]),
        "WEFT_RUN_PROCESS_COUNT": str(job.hosts * job.local_count),
        "WEFT_RUN_LOCAL_INDEX": str(local_index),
        "WEFT_RUN_LOCAL_COUNT": str(job.local_count),
        "WEFT_RUN_ATTEMPT": str(attempt.number),
        "WEFT_RUN_JOB": attempt.name,
        "WEFT_RUN_CENSUS": f"/proc/{os.getpid()}/fd/{census}",
        "PYTHONUNBUFFERED": "1",
    }
    env.pop("WEFT_RUN_LOG_DIR", None)
    if job.log_dir:
        env["WEFT_RUN_LOG_DIR"] = str(job.log_dir)
    # Meant for some outer job, but JAX would prefer them to the cluster that it detects.
    env.pop("JAX_COORDINATOR_ADDRESS", None)
    env.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    # Only when there is a proxy, because JAX warns about any variable with such a name.
    if any(env.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        # gRPC ignores no_proxy once no_grpc_proxy is set.
        direct = env.get("no_grpc_proxy", env.get("no_proxy"))
        env["no_grpc_proxy"] = f"{direct},{coordinator.host}" if direct else coordinator.host
    return env
