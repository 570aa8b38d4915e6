"""`--hosts auto`: this host's place in the job, from SLURM or a Kubernetes indexed Job.

Each part is looked up only if it is needed, and raises LaunchError if it can't be found.
"""

import os
import re
import socket

from jax_plugins.weft.launch.job import LaunchError
from jax_plugins.weft.launch.rendezvous import TcpRendezvous
from weft_coordinator.address import HostPort

_BY_HAND = "or give --hosts N, --host-index and --rendezvous"


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str, advice: str, least: int = 0) -> int:
    text = _text(name)
    if not text.isdecimal() or int(text) < least:
        found = f"it is {text!r}, not a whole number from {least} up" if text else "it is not set"
        raise LaunchError(f"--hosts auto needs {name}, but {found}. {advice}")
    return int(text)


class Slurm:
    """The hosts are the nodes of this job step, which may be fewer than the job's."""

    _ADVICE = f"Start weft-run with `srun --ntasks-per-node=1`, {_BY_HAND}."
    _FIRST_SPECIAL_STEP = 0xFFFFFFF0
    """From here up are a batch script, salloc's shell and the like, which run on one node only."""
    _PORTS = range(20000, 29001)
    """Below those that Linux hands out. Their number is prime, so every one gets used."""
    _STEPS_APART = 32

    def hosts(self) -> int:
        step = _text("SLURM_STEP_ID")
        if not step.isdecimal() or int(step) >= self._FIRST_SPECIAL_STEP:
            if _text("SLURM_JOB_NUM_NODES") == "1":
                return 1
            raise LaunchError(
                f"--hosts auto is in SLURM job {_text('SLURM_JOB_ID')}, but not under srun, so"
                f" nothing starts weft-run on the other nodes. {self._ADVICE}"
            )
        nodes = _number("SLURM_STEP_NUM_NODES", self._ADVICE, 1)
        tasks = _number("SLURM_STEP_NUM_TASKS", self._ADVICE, 1)
        if tasks != nodes:
            raise LaunchError(
                f"--hosts auto needs one weft-run on each node, but srun started {tasks} on"
                f" {nodes}. Give srun `--ntasks={nodes} --ntasks-per-node=1`, and let weft-run's -n"
                " set the processes on each."
            )
        return nodes

    def host_index(self) -> int:
        return 0 if self.hosts() == 1 else _number("SLURM_NODEID", self._ADVICE)

    def rendezvous(self) -> TcpRendezvous:
        job, step = (_number(name, self._ADVICE) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = self._PORTS[(job * self._STEPS_APART + step) % len(self._PORTS)]
        # Steps that are far apart can get the same port, and must then refuse each other's hosts.
        return TcpRendezvous(HostPort(self._first_node(), port), secret=f"slurm {job}.{step}")

    def _first_node(self) -> str:
        """Of a list such as `rack[1-2]n[08-11,20],login`."""
        nodes = _text("SLURM_STEP_NODELIST")
        first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
        if not re.fullmatch(r"[\w.-]+", first):
            raise LaunchError(
                f"--hosts auto finds no node in SLURM_STEP_NODELIST, which is {nodes!r}. Give"
                " --rendezvous."
            )
        return first


class Kubernetes:
    """An indexed Job gives a pod its index, and the host name JOB-INDEX. It gives no count."""

    _PORT = 29400

    def hosts(self) -> int:
        return _number(
            "WEFT_RUN_HOSTS",
            "Kubernetes doesn't tell a pod how many there are, so add it to the container's `env`"
            ' with the Job\'s `completions`, as in {name: WEFT_RUN_HOSTS, value: "2"}.',
            least=1,
        )

    def host_index(self) -> int:
        index = _number("JOB_COMPLETION_INDEX", "Add `completionMode: Indexed` to the Job's spec.")
        if index >= self.hosts():
            raise LaunchError(
                f"this pod's index, {index}, must be below WEFT_RUN_HOSTS, which is {self.hosts()}."
                " Set that to the Job's `completions`."
            )
        return index

    def rendezvous(self) -> TcpRendezvous:
        name, _, domain = self._full_name().partition(".")
        job, _, index = name.rpartition("-")
        if not job or not index.isdecimal() or _text("JOB_COMPLETION_INDEX") not in ("", index):
            raise LaunchError(
                f"--hosts auto cannot tell pod 0's name from this pod's host name, {name}, which"
                " is not JOB-INDEX. Remove `hostNetwork` from the pod's spec, or add"
                f" --rendezvous=tcp://JOB-0.SERVICE:{self._PORT} to its arguments."
            )
        if not domain:
            raise LaunchError(
                f"--hosts auto cannot reach pod {job}-0 by name, since this pod has no subdomain."
                f" Add `subdomain: {job}` to the pod's spec, and a Service named {job} with"
                f" `clusterIP: None` and the selector `job-name: {job}`."
            )
        return TcpRendezvous(HostPort(f"{job}-0.{domain}", self._PORT))

    @staticmethod
    def _full_name() -> str:
        """The kubelet puts it in /etc/hosts, with the subdomain if the pod has one."""
        name = socket.gethostname()
        try:
            return socket.getaddrinfo(name, None, flags=socket.AI_CANONNAME)[0][3] or name
        except OSError:
            return name


def in_slurm() -> bool:
    return bool(_text("SLURM_JOB_ID"))


def may_signal_all() -> bool:
    """Whether this is a SLURM job or a systemd unit, which signal every process that they have."""
    return in_slurm() or bool(_text("INVOCATION_ID"))


def warn_of_separate_jobs() -> str | None:
    """For when --hosts is not given. Only the step's first task has a warning."""
    nodes = _text("SLURM_STEP_NUM_NODES")
    if nodes.isdecimal() and int(nodes) > 1 and _text("SLURM_PROCID") == "0":
        return (
            f"this SLURM step has {nodes} nodes, and each weft-run in it runs a separate job. Give"
            " --hosts auto to make them one job, or --hosts 1 if they are meant to be separate."
        )
    return None


def detect() -> Slurm | Kubernetes:
    """SLURM comes first, because its nodes may be pods."""
    if in_slurm():
        return Slurm()
    if _text("JOB_COMPLETION_INDEX") or _text("KUBERNETES_SERVICE_HOST"):
        return Kubernetes()
    raise LaunchError(
        "--hosts auto found neither SLURM_JOB_ID nor JOB_COMPLETION_INDEX. Start weft-run with"
        f" srun or in a Kubernetes indexed Job, {_BY_HAND}."
    )
