"""A process's side of its flight record, which `weft-run --log-dir` asks for and writes to disk."""

import functools
import json
import os

from google.protobuf import json_format

from jax_plugins.weft import _native
from jax_plugins.weft.errors import log
from jax_plugins.weft.job.discovery import JobInfo
from jax_plugins.weft.launch.flight import FILE_NAME, VARIABLE


@functools.cache
def start() -> bool:
    """Whether this process records. A child of its own may inherit the variable, but no file."""
    descriptor = os.environ.get(VARIABLE, "")
    try:
        if os.readlink(f"/proc/self/fd/{descriptor}") != f"/memfd:{FILE_NAME} (deleted)":
            return False
    except OSError:
        return False
    try:
        _native.open_flight_recorder(os.dup(int(descriptor)))
    except (OSError, RuntimeError) as error:
        log.warning("cannot keep a flight record: %s", error)
        return False
    return True


def follow(node: _native.Node, job: JobInfo) -> None:
    """Call it again when the job's members change. The job's keys are not recorded."""
    if start():
        topology = json_format.MessageToDict(job.topology, preserving_proto_field_name=True)
        _native.record_flight(
            node, json.dumps({"coordinator": job.coordinator, "topology": topology})
        )
