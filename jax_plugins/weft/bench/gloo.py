"""Runs the sweep's programs on Gloo too, in a second job: a child of each process.

A collective of Gloo's can't be cancelled, and JAX aborts when a peer goes. A child can be killed,
and can die, at no cost to weft's job. Only one of the two jobs works at a time.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import jax

from jax_plugins.weft.bench import hosts, sizes
from jax_plugins.weft.bench.cases import Case
from jax_plugins.weft.bench.options import Options
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.inspect.display import finding
from weft_coordinator.address import HostPort

# How often the processes compare notes while they wait, so that weft's timeout never runs out.
_POLL_SECONDS = 1.0


def _free_address() -> HostPort:
    host = hosts.own_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return HostPort(host, probe.getsockname()[1])


def _environment() -> dict[str, str]:
    dropped = ("WEFT_", "JAX_COORDINATOR_", "GRPC_PROXY", "HTTP_PROXY", "HTTPS_PROXY")
    kept = {name: text for name, text in os.environ.items() if not name.upper().startswith(dropped)}
    return kept | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(jax.local_device_count())}


class Gloo:
    """Once it has failed on any process, it says so in `findings`, and measures nothing more."""

    def __init__(self, peers: Peers, options: Options, findings: list[dict[str, str]]) -> None:
        self._peers, self._options, self._findings = peers, options, findings
        self._has_failed = False
        coordinator = peers.share(str(_free_address()))[0]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        mine, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-m", "jax_plugins.weft.bench.gloo_worker", str(theirs.fileno())],
                env=_environment(),
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(mine.detach())
        place = coordinator, jax.process_count(), jax.process_index(), hosts.own_address()
        self._ask("as it started", (place, options.effort, options.timeout))

    def measure(self, case: Case) -> dict[str, Any] | None:
        if self._has_failed or case.collective == "broadcast":  # Stock CPU has none.
            return None
        return self._ask(f"at the {case.collective} of {sizes.show(case.size)}", case)

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()
        self._connection.close()
        self._log.close()

    def _ask(self, when: str, request: object) -> Any:
        with contextlib.suppress(OSError):  # The wait finds that it has gone.
            self._connection.send(request)
        deadline = time.monotonic() + self._options.timeout
        answer, problem = None, ""
        while True:
            if answer is None:
                answer, problem = self._hear(deadline)
            states = self._peers.share([answer is not None, problem])
            if failed := [(index, why) for index, (_, why) in enumerate(states) if why]:
                self._give_up(when, *failed[0])
                return None
            if all(has_answer for has_answer, _ in states):
                return answer

    def _hear(self, deadline: float) -> tuple[Any, str]:
        """The child's answer if it has one, and its problem if it has one."""
        try:
            if self._connection.poll(_POLL_SECONDS):
                return self._connection.recv()
        except (EOFError, OSError):
            self._child.kill()
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            last = f" Its last output: {lines[-1][:300]}" if lines else ""
            return None, f"its process ended with status {self._child.wait()}.{last}"
        if time.monotonic() > deadline:
            return None, f"no answer in {self._options.timeout:g} s."
        return None, ""

    def _give_up(self, when: str, process: int, problem: str) -> None:
        self._has_failed = True
        self._child.kill()
        message = f"Gloo failed {when}, and was not run again. On process {process}: {problem}"
        fix = "Gloo needs any TCP port to be open between hosts. If it is slow, raise --timeout."
        self._findings.append(finding("warning", message, fix))
