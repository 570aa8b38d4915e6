"""A real SLURM of two nodes, each a network namespace. It uses no file or daemon of the machine's.

The daemons end with their namespaces.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import netns
import pytest
from jobs import clean_environment
from launchers import eventually

NODES = "node09", "node10"
_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
_CONFIGURATION = """\
ClusterName=weft
SlurmctldHost=node09
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
# The nodes claim more cores than this machine may have.
SlurmdParameters=config_overrides
NodeName=node[09-10] CPUs=32
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, stack, home, hosts):
        self._stack, self._home, self._hosts = stack, home, hosts
        inherited = {k: v for k, v in clean_environment().items() if not k.startswith("SLURM_")}
        self._env = inherited | {"PATH": _PATH, "SLURM_CONF": str(home / "slurm.conf")}

    def start(self, *command, cwd=None, host=0, **options):
        """Starts a command on a node, with its stdout and stderr as one text."""
        process = subprocess.Popen(
            [*self._hosts[host].prefix, *map(str, command)],
            cwd=cwd or self._home,
            env=self._env,
            stdin=subprocess.DEVNULL,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *command, status=0, **options):
        process = self.start(*command, **options)
        output, _ = process.communicate(timeout=180)
        assert process.returncode == status, output + self.logs()
        return output

    def logs(self):
        return "".join(path.read_text() for path in sorted(self._home.glob("*.log")))

    def boot(self):
        home = self._home
        (home / "slurm.conf").write_text(_CONFIGURATION.format(home=home))
        # A node sees no cgroups, and slurmd wants to know their version though it uses none.
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._daemon(0, "munged", "--foreground", f"--socket={home}/munge.socket", *files)
        assert eventually((home / "munge.socket").exists), self.logs()
        self._daemon(0, "slurmctld", "-D")
        for index, node in enumerate(NODES):
            (home / node).mkdir()
            self._daemon(index, "slurmd", "-D")
        states = "sinfo", "--noheader", "--Node", "--format=%t"
        assert eventually(lambda: self.run(*states).split() == ["idle"] * 2), self.logs()

    def _daemon(self, host, name, *arguments):
        with (self._home / f"{name}-{host}.log").open("w") as log:
            self.start(name, *arguments, host=host, stdout=log)


@contextlib.contextmanager
def cluster():
    """Yields a `Slurm` whose nodes are idle, or skips the test."""
    for program in "munged", "slurmctld", "slurmd", "sbatch":
        if not shutil.which(program, path=_PATH):
            pytest.skip(f"needs `{program}`: apt install munge slurm-client slurmctld slurmd")
    with contextlib.ExitStack() as stack:
        # A short path for the sockets, and one that munged finds open to all, as it demands.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        home.chmod(0o755)
        net = stack.enter_context(netns.network(len(NODES), hostnames=NODES))
        slurm = Slurm(stack, home, net.hosts)
        slurm.boot()
        yield slurm
