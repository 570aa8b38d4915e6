"""A process's side of its flight record, which `weft-run --log-dir` asks for and writes to disk."""

import functools
import json
import os
import threading
import traceback
from typing import Any

from google.protobuf import json_format

from jax_plugins.weft import _native
from jax_plugins.weft.errors import log
from jax_plugins.weft.job import lifecycle, stacks
from jax_plugins.weft.job.discovery import JobInfo
from jax_plugins.weft.launch.flight import FILE_NAME, VARIABLE

_node: _native.Node | None = None
_note: dict[str, Any] = {}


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
    lifecycle.on_exception.append(_keep_traceback)
    return True


def follow(node: _native.Node, job: JobInfo) -> None:
    """Call it again when the job's members change. The job's keys are not recorded."""
    global _node
    if start():
        topology = json_format.MessageToDict(job.topology, preserving_proto_field_name=True)
        _node, _note["job"] = node, {"coordinator": job.coordinator, "topology": topology}
        _native.record_flight(node, json.dumps(_note))


def _keep_traceback(error: BaseException) -> None:
    """It stands for the main thread's stack, which has unwound by the time that anyone asks."""
    if _node is not None:
        thread = threading.main_thread().ident or 0
        frames = reversed([*traceback.walk_tb(error.__traceback__)])
        # Less the signal handler by which weft interrupts a program.
        own = (each for each in frames if each[0].f_globals is not vars(lifecycle))
        text = stacks.describe(thread, own)
        _note["stacks"] = {"text": text, "main_thread": thread, "holds_gil": False, "age_us": 0}
        _native.record_flight(_node, json.dumps(_note))
