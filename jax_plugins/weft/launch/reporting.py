"""How a process tells its launcher what only it can know. This never imports jax.

    joining {recoverable}      it is in jax.distributed.initialize
    formed                     its recoverable job has formed
    lost {index, pid, host}    the coordinator has put that process out
    outlived {processes}       it is ending well, and its last block went without those ids
    final                      it found the job already over, and is exiting

The shim adds `failing {status}`. Each report is a JSON object in one packet.
"""

import json
import os
from contextlib import suppress


def tell(kind: str, **fields: object) -> None:
    """Never raises or blocks, and does nothing in a process that weft-run didn't itself start."""
    with suppress(Exception):
        pid, fd, inode = map(int, os.environ["WEFT_RUN_REPORTS"].split(":"))
        # After an exec, or a program's closing of all its files, the number may be another file's.
        if pid == os.getpid() and os.fstat(fd).st_ino == inode:
            os.write(fd, json.dumps({"kind": kind, **fields}, default=_plain).encode())


def _plain(value: object) -> object:
    """For NumPy's numbers and arrays, and for sets."""
    return value.tolist() if hasattr(value, "tolist") else list(value)  # type: ignore[call-overload]
