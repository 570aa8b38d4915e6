"""Jobs that go wrong: what their processes run, and how a test reads what happened to them.

Times are time.monotonic(), which all processes of a machine share.
"""

import contextlib
import dataclasses
import json
import os
import re
import time
from pathlib import Path

import jax
import numpy as np
import psutil
from arrays import assert_shards, line, per_device, spread
from jax.sharding import PartitionSpec as P
from jobs import TLS, Script
from plugins import driver_environment

LARGE = 1 << 20
_PRELUDE = """
import signal, sys, time
import numpy as np
from faults import LARGE, Sum, mark, meet, recording, write_note
"""


class Sum:
    """A compiled all-reduce, named jit_on_row, of `size` numbers from each device."""

    def __init__(self, size=8, devices=None):
        mesh = line(devices)
        self._rows = np.arange(mesh.size * size, dtype=np.int32).reshape(mesh.size, size) % 1001
        self._argument = spread(self._rows, mesh, P("x"))
        # Each round's numbers differ, so a message from another round gives a wrong sum.
        program = per_device(lambda row: (jax.lax.psum(row, "x"), row + 1), mesh)
        self._program = program.lower(self._argument).compile()

    def launch(self):
        total, self._argument = self._program(self._argument)
        self._rows = self._rows + 1
        return total

    def check(self, wait=jax.block_until_ready):
        expected = np.broadcast_to(self._rows.sum(0, dtype=np.int32), self._rows.shape)
        total = self.launch()
        wait(total)
        assert_shards(total, expected)

    def forever(self, wait=jax.block_until_ready):
        while True:
            self.check(wait)


def write_note(name, value):
    Path(f"{name}.part").write_text(json.dumps(value))
    os.rename(f"{name}.part", f"{name}.note")


def mark(name="fault"):
    """Notes the time."""
    write_note(name, time.monotonic())


def meet(name="ready"):
    """Waits for all the processes, without any collective."""
    mark(f"{name}-{os.environ['WEFT_TEST_RANK']}")
    while len(list(Path().glob(f"{name}-*.note"))) < int(os.environ["WEFT_TEST_SIZE"]):
        time.sleep(0.01)


@contextlib.contextmanager
def recording():
    """Notes an exception on its way through."""
    try:
        yield
    except BaseException as error:
        details = [time.monotonic(), type(error).__name__, str(error)]
        write_note(f"raised-{os.environ['WEFT_TEST_RANK']}", details)
        raise


@dataclasses.dataclass
class Raised:
    at: float
    kind: str
    text: str


def need_tls():
    import pytest  # Here, since a job's processes load this module too.

    from jax_plugins.weft import _native

    try:
        _native.load_tls()
    except RuntimeError as error:
        pytest.skip(str(error))


def named_in(text):
    """The processes that a message names."""
    return {int(number) for number in re.findall(r"process (\d+)", text)}


class Trial(Script):
    """`name` is as for conftest.shared_job, and may have `tls` for its transport. Keywords in
    capitals are environment variables."""

    def __init__(self, name, source, **options):
        layout, transport, driver = [*name.split("-"), None, None][:3]
        devices = [int(count) for count in layout.split("+")]
        own = {"WEFT_TRANSPORT": transport or "", **driver_environment(driver, max(devices))}
        if transport == "tls":
            own |= {"WEFT_TRANSPORT": "tcp", **TLS}
        own |= {key: options.pop(key) for key in list(options) if key.isupper()}
        env = [own | each for each in options.pop("env", [{}] * len(devices))]
        if any(each.get("WEFT_TLS") for each in env):
            need_tls()
        self.ranks = range(len(devices))
        super().__init__(source, devices, env=env, prelude=_PRELUDE, forked=True, **options)

    def note(self, name, timeout=120):
        path, deadline = self.folder / f"{name}.note", time.monotonic() + timeout
        while True:
            running = any(each.poll() is None for each in self.processes)
            if path.exists():
                return json.loads(path.read_text())
            assert running and time.monotonic() < deadline, f"no {name}\n{self.logs()}"
            time.sleep(0.01)

    def ready(self, name="ready"):
        """When the last process came to `meet`."""
        return max(self.note(f"{name}-{rank}") for rank in self.ranks)

    def raised(self, rank):
        return Raised(*self.note(f"raised-{rank}"))

    def others(self, victim):
        return [rank for rank in self.ranks if rank != victim]

    def signal(self, rank, number):
        """Returns when it was sent."""
        self.processes[rank].send_signal(number)
        return time.monotonic()

    def wait_until_stopped(self, rank, timeout=120):
        process, deadline = psutil.Process(self.processes[rank].pid), time.monotonic() + timeout
        while process.status() != psutil.STATUS_STOPPED:
            assert time.monotonic() < deadline, f"process {rank} did not stop\n{self.logs()}"
            time.sleep(0.01)

    def check_blamed(self, victim, why, by, what="all-reduce(sum)"):
        """Every other process raised, and printed, an error that names only the victim."""
        for rank in self.others(victim):
            raised = self.raised(rank)
            assert raised.kind == "JaxRuntimeError", raised
            assert named_in(raised.text) == {victim}, raised
            pattern = rf"weft: {re.escape(what)}.* in jit_\w+ failed: .*process {victim} \(\S+, .*"
            assert re.search(pattern + why, raised.text, re.DOTALL), raised
            assert raised.at < by, f"process {rank} was {raised.at - by:.2f} s late"
            assert re.search(rf"(?ms)^weft: .*process {victim} .*{why}", self.stderr(rank))

    def statuses(self, by, ranks=None):
        """The exit statuses, all of which must be in by that time."""
        return self.wait(max(by - time.monotonic(), 0), ranks)
