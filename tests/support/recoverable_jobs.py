"""Recoverable jobs for tests: a real `weft-coordinator`, and processes that can start again."""

import contextlib
import json
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from jobs import Job, Processes, clean_environment, free_port

COORDINATOR = str(Path(sys.executable).with_name("weft-coordinator"))
INITIALIZE = """
import os
import jax
import jax_plugins.weft.recoverable
RANK, SIZE = int(os.environ["WEFT_TEST_RANK"]), int(os.environ["WEFT_TEST_SIZE"])
jax.config.update("jax_enable_recoverability", True)
silence = int(os.environ.get("WEFT_TEST_SILENCE", 100))
jax.distributed.initialize(
    os.environ["WEFT_TEST_ADDRESS"], SIZE, RANK, heartbeat_timeout_seconds=silence
)
"""


def until(condition, what="", timeout=120):
    """Returns the condition's first true value. `what` may be a function."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain: {what() if callable(what) else what}"
        time.sleep(0.01)
    return value


class Coordinator:
    """`host` is from netns.py."""

    def __init__(self, host=None, with_state=True):
        self._folder = tempfile.TemporaryDirectory(prefix="weft-test-")
        self.state = Path(self._folder.name) / "state.db"
        address, port = (host.address, 7171) if host else ("127.0.0.1", free_port())
        self.address = f"{address}:{port}"
        self._command = [*(host.prefix if host else []), COORDINATOR]
        self._command += ["--host", address, "--port", str(port)]
        self._command += ["--state", str(self.state)] * with_state
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command, env=clean_environment(), stdout=subprocess.PIPE, text=True
        )
        with self.process.stdout:
            assert "listening" in self.process.stdout.readline()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()


class RecoverableJob(Job):
    """As `Job`, and `replace` starts a process again."""

    initialize = INITIALIZE

    def __init__(self, coordinator, devices=(1, 1, 1), env=None, **options):
        env = {"WEFT_COORDINATOR": coordinator.address, **(env or {})}
        super().__init__(devices, env=env, forked=True, **options)

    def on(self, ranks, function, *args):
        """What each of those processes returned, or a Failure."""
        self.start(function, *args, ranks=ranks)
        return self.outcomes(ranks)


class Loop(Processes):
    """A program whose processes each print a JSON object for each thing that they do."""

    def __init__(self, coordinator, source, devices, env=None, **options):
        self.events = []
        self._read = [0] * len(devices)
        env = {"WEFT_COORDINATOR": coordinator.address, **(env or {})}
        super().__init__(INITIALIZE + textwrap.dedent(source), devices, env, **options)

    def read(self):
        """Adds to `events`, and returns it. Each gets its `rank`."""
        for rank, start in enumerate(self._read):
            with self._log(rank, "out").open("rb") as log:
                log.seek(start)
                whole = log.read().rpartition(b"\n")[0]
            self._read[rank] += len(whole) + bool(whole)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):  # A kill may have cut it short.
                    self.events.append({"rank": rank, **json.loads(line)})
        return self.events

    def logs(self):
        return "\n".join(
            f"--- process {rank} (status {each.poll()})\n"
            f"{self.stdout(rank)[-1500:]}{self.stderr(rank)[-3000:]}"
            for rank, each in enumerate(self.processes)
        )
