"""Starts weft-run for the launcher's tests."""

import contextlib
import importlib.util
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import netns
import psutil
import pytest
from jobs import clean_environment

WEFT_RUN = str(Path(sys.executable).with_name("weft-run"))
PRELUDE = """\
import os, signal, sys, time
me, attempt = int(os.environ["WEFT_RUN_PROCESS_ID"]), int(os.environ["WEFT_RUN_ATTEMPT"])
"""


PUPPET = """
    import json, socket
    from jax_plugins.weft.launch.reporting import tell
    line = socket.socket(socket.AF_UNIX)
    line.connect("strings")
    line.sendall(json.dumps([os.getpid(), dict(os.environ)]).encode() + b"\\n")
    for order in line.makefile():
        exec(order)
        line.sendall(b"done\\n")
"""


class Launcher(subprocess.Popen):
    heard = b""

    def hear(self, text):
        """Reads stderr until it has had `text`."""
        while text.encode() not in self.heard:
            assert select.select([self.stderr], [], [], 60)[0], self.heard
            self.heard += (more := self.stderr.read(4096))
            assert more, self.heard

    def finish(self, timeout=120):
        """Returns the exit code, and leaves stderr in `err` and the unread stdout in `out`."""
        out, err = self.communicate(timeout=timeout)
        streams = out or b"", self.heard + err
        self.out, self.err = (text.decode(errors="replace") for text in streams)
        # Those of its processes have their ids in front.
        assert "\nTraceback" not in f"\n{self.err}", f"weft-run crashed:\n{self.err}"
        return self.returncode

    def read_lines(self, count):
        return sorted(self.stdout.readline().decode().rstrip() for _ in range(count))


class Bench:
    """Starts launchers in a folder, and ends any that a test leaves running."""

    def __init__(self, folder):
        self.folder = folder
        self._cleanup = contextlib.ExitStack()

    def write(self, source, name="job.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source))

    def start(self, arguments, *, env=None, prefix=(), **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        words = arguments.split() if isinstance(arguments, str) else arguments
        command = [*prefix, WEFT_RUN, *words]
        env = clean_environment() | (env or {})
        options = pipes | {"bufsize": 0, "cwd": self.folder, "env": env} | options
        launcher = self._cleanup.enter_context(Launcher(command, **options))
        self._cleanup.callback(launcher.kill)
        return launcher

    def run(self, arguments, **options):
        launcher = self.start(arguments, **options)
        launcher.finish()
        return launcher

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()


class Puppet:
    """A process of the job that runs what the test tells it to."""

    def __init__(self, line):
        self._line = line
        self.pid, self.env = json.loads(line.readline())
        self.index = int(self.env["WEFT_RUN_PROCESS_ID"])
        self.replacement = int(self.env["WEFT_RUN_REPLACEMENT"])
        self.attempt = int(self.env["WEFT_RUN_ATTEMPT"])
        self.job = self.env["WEFT_RUN_JOB"]

    def order(self, source):
        print(source, file=self._line, flush=True)

    def do(self, source):
        self.order(source)
        assert self._line.readline() == "done\n"

    def tell(self, kind, **fields):
        self.do(f"tell({kind!r}, **{fields})")

    def form(self):
        self.tell("joining", recoverable=True)
        self.tell("formed")

    def report_lost(self, other):
        self.tell("lost", index=other.index, pid=other.pid, host=socket.gethostname())

    def exit(self, code=0):
        self.order(f"sys.exit({code})")

    def kill(self):
        self.order("os.kill(os.getpid(), signal.SIGKILL)")

    def freeze(self):
        os.kill(self.pid, signal.SIGSTOP)
        assert eventually(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)


class Cluster(Bench):
    """Starts launchers as hosts, which meet at `url`: a loopback port, unless a test changes it."""

    def __init__(self, folder):
        super().__init__(folder)
        reserved = self._cleanup.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        self.port = reserved.getsockname()[1]
        self.url = f"tcp://127.0.0.1:{self.port}"
        self.file = folder / "meet"

    def host(self, index, options="", *, hosts=2, **kwargs):
        place = f"--hosts {hosts} --host-index {index} --rendezvous {self.url}"
        return self.start(f"{place} {options} job.py", **kwargs)


class PuppetCluster(Cluster):
    """Its job.py makes each process a `Puppet`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.write(PUPPET)
        self._strings = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        with contextlib.chdir(folder):  # The whole path may be too long for a socket's.
            self._strings.bind("strings")
        self._strings.listen()
        self._strings.settimeout(60)

    def puppets(self, count):
        """The next processes to start, in order of id."""
        found = []
        for _ in range(count):
            with self._strings.accept()[0] as connection:
                connection.settimeout(60)
                found.append(Puppet(self._cleanup.enter_context(connection.makefile("rw"))))
        return sorted(found, key=lambda puppet: puppet.index)


@contextlib.contextmanager
def open_mpi():
    """Yields a function that runs a command as two processes, and what JAX needs to be told."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    mpirun = shutil.which("mpirun", path=path)
    version = mpirun and subprocess.check_output([mpirun, "--version"], text=True)
    if not (found := re.search(r"(?:Open MPI|OpenRTE)\) (\d+)", version or "")):
        pytest.skip("needs Open MPI: apt install openmpi-bin")
    # JAX finds Open MPI 4 by its variables, and later versions through mpi4py.
    detection = "cluster_detection_method='mpi4py'" if int(found[1]) > 4 else "None"
    if detection != "None" and not importlib.util.find_spec("mpi4py"):
        pytest.skip("JAX needs mpi4py under Open MPI 5")

    def run(command, env=None):
        options = ["--allow-run-as-root", "--oversubscribe", "-n", "2"]
        return subprocess.run(
            [*net.hosts[0].prefix, mpirun, *options, *command],
            env=clean_environment() | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )

    # mpirun gives JAX the address of a network interface, never loopback.
    with netns.network(1) as net:
        yield run, detection


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def eventually(condition, seconds=30, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
    return condition()
