"""Real multi-process JAX jobs for tests.

A `Job` starts its processes once and then runs functions on all of them, which keeps the cost of
importing JAX out of each test. `Script` runs a program to its end, for tests of how jobs end.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import forkserver

# Functions are pickled by the name of their module, so a job's processes search every test folder.
TESTS = Path(__file__).resolve().parents[1]
FOLDERS = sorted({str(module.parent) for module in TESTS.glob("*/*.py")})
TLS = {"WEFT_TLS": "on", "WEFT_TOKEN": "0f3c9a1be47d26580f3c9a1be47d2658"}
INITIALIZE = """
import os
import jax
RANK, SIZE = int(os.environ["WEFT_TEST_RANK"]), int(os.environ["WEFT_TEST_SIZE"])
if SIZE > 1:
    jax.distributed.initialize(os.environ["WEFT_TEST_ADDRESS"], SIZE, RANK)
"""


def free_port():
    """It is left in TIME_WAIT: a server can ask for it, but for a minute no other is given it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def clean_environment():
    """This process's, less anything that would configure weft or JAX. With WEFT_TEST_TLS, as
    `make test-tls` sets, whatever it is given to has TLS."""
    ignored = ("WEFT_", "JAX_", "XLA_", "TOY_", "INVOCATION_ID")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    return kept | TLS if os.environ.get("WEFT_TEST_TLS") else kept


def _spawn(prefix, script, env, out, err, fds):
    return subprocess.Popen(
        list(map(str, [*prefix, sys.executable, script, *fds])),
        env=env,
        cwd=script.parent,
        stdin=subprocess.DEVNULL,
        stdout=out,
        stderr=err,
        pass_fds=fds,
    )


class Processes:
    """`devices` has a count for each process; None leaves it to weft. `env` is one mapping for all,
    or a list with one each. `hosts` are from netns.py. For `forked`, see forkserver.py."""

    def __init__(
        self, source, devices=(1, 1), env=None, hosts=None, address=None, fds=None, forked=False
    ):
        self._folder = tempfile.TemporaryDirectory(prefix="weft-test-")
        self.folder = Path(self._folder.name)
        script = self.folder / "program.py"
        script.write_text(textwrap.dedent(source))
        address = address or (hosts[0].endpoint(1234) if hosts else f"127.0.0.1:{free_port()}")
        self._start = forkserver.Forked if forked else _spawn
        self._commands, self._replaced = [], []
        for rank, count in enumerate(devices):
            own = {
                **clean_environment(),
                "WEFT_TEST_RANK": str(rank),
                "WEFT_TEST_SIZE": str(len(devices)),
                "WEFT_TEST_ADDRESS": address,
                "WEFT_LOCAL_DEVICES": str(count or ""),
                **(env[rank] if isinstance(env, list) else env or {}),
            }
            own["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, own.get("PYTHONPATH")]))
            own = {name: str(value) for name, value in own.items()}
            self._commands.append((hosts[rank].prefix if hosts else [], script, own))
        self.processes = [
            self._launch(rank, [fds[rank]] if fds else [], {}) for rank in range(len(devices))
        ]

    def _launch(self, rank, fds, env, host=None):
        prefix, script, own = self._commands[rank]
        with self._log(rank, "out").open("a") as out, self._log(rank, "err").open("a") as err:
            return self._start(host.prefix if host else prefix, script, own | env, out, err, fds)

    def replace(self, rank, env=None, host=None, fds=()):
        """Starts a process again, and returns the old one, which is left as it is."""
        old = self.processes[rank]
        self._replaced.append(old)
        self.processes[rank] = self._launch(rank, list(fds), env or {}, host)
        return old

    def _log(self, rank, kind):
        return self.folder / f"{rank}.{kind}"

    def stdout(self, rank):
        return self._log(rank, "out").read_text(errors="replace")

    def stderr(self, rank):
        return self._log(rank, "err").read_text(errors="replace")

    def complaints(self, rank):
        """Its standard error, less the warning that the toy's processes get for sharing chips."""
        return re.sub(r"weft: process \d+ shares chip.*\n", "", self.stderr(rank))

    def logs(self):
        return "\n".join(
            f"--- process {rank} (status {each.poll()})\n{self.stdout(rank)}{self.stderr(rank)}"
            for rank, each in enumerate(self.processes)
        )

    def wait_for_output(self, text, ranks=None, timeout=120):
        deadline = time.monotonic() + timeout
        for rank in range(len(self.processes)) if ranks is None else ranks:
            while True:
                ended = self.processes[rank].poll() is not None
                if text in self.stdout(rank) + self.stderr(rank):
                    break
                assert not ended and time.monotonic() < deadline, f"no {text!r}\n{self.logs()}"
                time.sleep(0.02)

    def wait(self, timeout=120, ranks=None):
        """The exit statuses."""
        deadline = time.monotonic() + timeout
        chosen = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        try:
            return [each.wait(max(deadline - time.monotonic(), 0)) for each in chosen]
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s\n{self.logs()}") from None

    def __enter__(self):
        return self

    def __exit__(self, kind, error=None, _=None):
        if error is not None:
            error.add_note(self.logs())
        for each in [*self._replaced, *reversed(self.processes)]:
            each.kill()
            each.wait()
        self._folder.cleanup()


class Script(Processes):
    """`prelude` and `source` run after jax.distributed.initialize, with RANK and SIZE set."""

    def __init__(self, source, *args, prelude="", **options):
        super().__init__(INITIALIZE + prelude + textwrap.dedent(source), *args, **options)


class Failure(AssertionError):
    """A function raised in a job's process. `text` is its message, `at` its time.monotonic()."""

    def __init__(self, text, trace="", at=None):
        super().__init__(text, trace, at)
        self.text, self.trace, self.at = text, trace, at

    def __str__(self):
        return self.trace or self.text


class Job(Processes):
    initialize = INITIALIZE

    def __init__(self, devices=(1, 1), **options):
        pairs = [socket.socketpair() for _ in devices]
        source = self.initialize + "import jobs\njobs.serve()\n"
        super().__init__(source, devices, fds=[theirs.fileno() for _, theirs in pairs], **options)
        self._connections = [Connection(mine.detach()) for mine, _ in pairs]
        for _, theirs in pairs:
            theirs.close()
        self.size, self.device_count = len(devices), sum(count or 1 for count in devices)
        self.broken = False

    def replace(self, rank, env=None, host=None):
        mine, theirs = socket.socketpair()
        self._connections.append(self._connections[rank])  # Closing it would end the old process.
        self._connections[rank] = Connection(mine.detach())
        with theirs:
            return super().replace(rank, env, host, [theirs.fileno()])

    def start(self, function, *args, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            self._connections[rank].send_bytes(cloudpickle.dumps((function, args)))

    def outcomes(self, ranks=None, timeout=200):
        """What each process returned, or a Failure."""
        deadline = time.monotonic() + timeout
        found = []
        for rank in range(self.size) if ranks is None else ranks:
            with contextlib.suppress(EOFError, ConnectionError):
                if self._connections[rank].poll(max(deadline - time.monotonic(), 0)):
                    found.append(cloudpickle.loads(self._connections[rank].recv_bytes()))
                    continue
            self.broken = True
            raise AssertionError(f"process {rank} hung or died\n{found}\n{self.logs()}")
        return found

    def attempt(self, function, *args):
        self.start(function, *args)
        return self.outcomes()

    def run(self, function, *args):
        """Calls the function on every process, and returns the results."""
        self.start(function, *args)
        found = []
        for rank in range(self.size):
            [outcome] = self.outcomes([rank])
            if isinstance(outcome, Failure):
                self.broken = True  # The others may be waiting for it.
                raise outcome
            found.append(outcome)
        return found

    def __exit__(self, *error):
        for connection in self._connections:
            connection.close()
        super().__exit__(*error)


def serve():
    """The main loop of a Job's process."""
    connection = Connection(int(sys.argv[1]))
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, args = cloudpickle.loads(message)
            reply = cloudpickle.dumps(function(*args))
        except Exception as error:
            reply = cloudpickle.dumps(Failure(str(error), traceback.format_exc(), time.monotonic()))
        connection.send_bytes(reply)
