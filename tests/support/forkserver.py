"""Starts Python scripts by forking a process that has already imported JAX.

That saves three quarters of the cost of a short job. A script is still a process of its own, which
ends as any Python program does, with its output buffered as usual. The catch is that variables
which are read before or during `import jax` (JAX_*, LD_*) have no effect.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

_MOST_BYTES = 1 << 17
_starting = threading.Lock()


def _pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _server():
    with _starting:  # Overlapping tests all come at once.
        return _start_server()


@functools.cache
def _start_server():
    mine, theirs = _pair()
    ignored = ("WEFT_", "JAX_", "XLA_", "PYTHONUNBUFFERED")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    with theirs:
        command = [sys.executable, __file__]
        server = subprocess.Popen(command, env=env, stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(lambda: (mine.close(), server.wait()))
    return mine


class Forked:
    """Like a subprocess.Popen. `prefix` is a host's, from netns.py."""

    def __init__(self, prefix, script, env, out, err, fds):
        self.returncode = None
        self._keeper, theirs = _pair()
        with theirs:
            request = json.dumps([prefix, str(script), env]).encode()
            passed = [theirs.fileno(), out.fileno(), err.fileno(), *fds]
            socket.send_fds(_server(), [request], passed)
        self.pid = int(self._keeper.recv(32))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._keeper, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.pid, timeout)
            with self._keeper:
                self.returncode = int(self._keeper.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _enter_host(prefix):
    command = [*prefix, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as resident:
        resident.stdout.readline()
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{resident.pid}/ns/{kind}") as space:
                assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0


def _keep(child, client):
    """Reports the child's pid and its status. The pid stays taken until the client has heard."""

    def report(*_):
        if end := os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT | os.WNOHANG):
            client.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))

    with contextlib.suppress(OSError):
        client.send(b"%d" % child)
        signal.signal(signal.SIGCHLD, report)
        report()
        client.recv(1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    os._exit(0)


def _serve():
    """Returns only in a new process, with the script for it to run."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, fds, _, _ = socket.recv_fds(requests, _MOST_BYTES, 8)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            break
        for fd in fds:
            os.close(fd)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prefix, script, env = json.loads(request)
    client, out, err, *extra = fds
    if prefix:
        _enter_host(prefix)
    if child := os.fork():
        for fd in extra:
            os.close(fd)
        _keep(child, socket.socket(fileno=client))
    os.close(client)
    os.dup2(out, 1)
    os.dup2(err, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(Path(script).parent)
    sys.argv = [script, *map(str, extra)]
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    return script


if __name__ == "__main__":
    import jax_plugins.weft.job.backend
    import jax_plugins.weft.recovery.joining  # noqa: F401

    gc.freeze()
    path = _serve()
    exec(compile(Path(path).read_text(), path, "exec"), {"__name__": "__main__"})
