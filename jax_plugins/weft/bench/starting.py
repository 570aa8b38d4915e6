"""Finds the launcher, and joins its job.

JAX is always told which kind of cluster this is. Left to guess, it asks a cloud's metadata server.
"""

import importlib.util
import math
import os
import threading
from typing import Any

import click

from jax_plugins.weft.errors import WeftError

_SHORTEST_WAIT = 10
_OPEN_MPI_4 = "OMPI_MCA_orte_hnp_uri"
_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
# The variables with a process's count, id and index on its host: Open MPI's, then MPICH's.
_MPI_PLACES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
)


def _by_hand(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    given = {"--coordinator": coordinator, "--num-processes": count, "--process-id": index}
    if coordinator is None or count is None or index is None:
        missing = " and ".join(name for name, value in given.items() if value is None)
        raise WeftError(f"without a launcher, every process also needs {missing}.")
    if index >= count:
        raise WeftError(f"--process-id is {index}, but {count} processes are 0 to {count - 1}.")
    return {
        "coordinator_address": coordinator,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _mpi_place() -> list[int]:
    for names in _MPI_PLACES:
        if all((values := [os.environ.get(name, "") for name in names])[:2]):
            # srun sets the first two of MPICH's too.
            is_srun = not values[2] and all(name in os.environ for name in _SLURM)
            return [] if is_srun else [int(each) for each in values if each]
    return []


def is_first() -> bool:
    """False if a launcher says that this is not process 0."""
    names = "WEFT_RUN_PROCESS_ID", *(each[1] for each in _MPI_PLACES), "SLURM_PROCID"
    return next(filter(None, map(os.environ.get, names)), "0") == "0"


def find_job(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    """The arguments for jax.distributed.initialize, or none for a process that is alone."""

    def detected(method: str) -> dict[str, Any]:
        return {"cluster_detection_method": method, "coordinator_address": coordinator}

    if count is not None or index is not None:
        return _by_hand(coordinator, count, index)
    if "WEFT_RUN_PROCESS_ID" in os.environ:
        return detected("weft-run")
    if _OPEN_MPI_4 in os.environ:
        return detected("ompi")
    if place := _mpi_place():
        if coordinator:
            return _by_hand(coordinator, *place[:2]) | {"local_device_ids": place[2:] or None}
        if importlib.util.find_spec("mpi4py"):
            return detected("mpi4py")
        raise WeftError(
            "this mpirun doesn't say where process 0 is. Install mpi4py, or give its host and a "
            "free port as --coordinator HOST:PORT."
        )
    if all(name in os.environ for name in _SLURM):
        return detected("slurm")
    return _by_hand(coordinator, count, index) if coordinator else {}


def _initialize(arguments: dict[str, Any], seconds: int) -> None:
    import jax

    address = arguments["coordinator_address"]

    def give_up() -> None:
        """At its own deadline JAX aborts, with a native stack and no advice."""
        click.echo(
            f"Error: the job did not form in {seconds} s. Check that every process has started, "
            f"each with its own id, and can reach process 0{f' at {address}' if address else ''}.",
            err=True,
        )
        os._exit(1)

    if arguments.get("process_id") == 0:
        count = arguments["num_processes"]
        click.echo(f"waiting until all {count} processes have reached {address}", err=True)
    deadline = threading.Timer(seconds, give_up)
    deadline.start()
    try:
        jax.distributed.initialize(**arguments, initialization_timeout=seconds + 60)
    finally:
        deadline.cancel()


def join(arguments: dict[str, Any], timeout: float) -> None:
    """Opens weft and no other backend, whatever is set for the user's own programs."""
    os.environ["JAX_PLATFORMS"] = "weft"
    os.environ["JAX_ENABLE_PREEMPTION_SERVICE"] = "false"  # It would swallow SIGTERM.
    for name in ("JAX_PLATFORM_NAME", "JAX_ENABLE_RECOVERABILITY", "JAX_DISABLE_JIT"):
        os.environ.pop(name, None)

    import jax

    if arguments:
        _initialize(arguments, max(math.ceil(timeout), _SHORTEST_WAIT))
    jax.devices()
