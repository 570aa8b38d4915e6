"""What a job is, and how it can end."""

import dataclasses
import signal
from pathlib import Path
from typing import Any

SIGTERM_GRACE_SECONDS = 25
"""With the 2 s before SIGKILL, it fits in the 30 s that SLURM and Kubernetes give by default."""
_BRIEF_WAIT_SECONDS = 30


class LaunchError(Exception):
    """The job can't start or go on. The text says why and what to do."""


@dataclasses.dataclass(frozen=True)
class JobSpec:
    program: tuple[str, ...]
    """What would follow `python`: a script or `-m` and a module, then its arguments."""
    local_count: int
    hosts: int
    host_index: int
    max_restarts: int
    max_replacements: int
    timeout: float
    has_default_timeout: bool
    grace: float
    has_default_grace: bool
    log_dir: Path | None
    shown: tuple[range, ...] | None
    """The processes whose output the launcher shows; None for all."""
    bind_cores: bool
    jax_port: int
    """Where JAX's coordinator listens; 0 for a new free port on each attempt."""
    token: str = dataclasses.field(repr=False)
    tls: bool = False

    @property
    def terms(self) -> dict[str, int]:
        """The options that every host must agree on."""
        return {
            "--hosts": self.hosts,
            "-n": self.local_count,
            "--max-restarts": self.max_restarts,
            "--max-replacements": self.max_replacements,
        }

    @property
    def max_silence(self) -> float:
        """Seconds after which an unreachable host counts as lost."""
        return min(self.timeout, 60)

    @property
    def sigterm_grace(self) -> float:
        """The grace once a launcher has had SIGTERM, which programs answer with a checkpoint."""
        return SIGTERM_GRACE_SECONDS if self.has_default_grace else self.grace

    def shows(self, process: int) -> bool:
        return self.shown is None or any(process in span for span in self.shown)

    def awaiting_lost_host(self, recoverable: bool | None) -> "JobSpec":
        """With the timeout for that wait. A job that has asked for no such thing ends soon."""
        if recoverable or self.max_replacements or not self.has_default_timeout:
            return self
        return dataclasses.replace(self, timeout=_BRIEF_WAIT_SECONDS)

    def processes_of(self, host_index: int) -> range:
        return range(host_index * self.local_count, (host_index + 1) * self.local_count)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a job or one of its processes ended."""

    code: int = 0
    reason: str = ""
    signal: int = 0
    """A signal that a launcher received, for every host to pass on to its processes."""
    rank: int = 0
    """Among failures seen at the same moment, the lowest is the likeliest cause of the others."""

    @classmethod
    def of_exit(cls, who: str, status: int, *, reported: bool) -> "Outcome":
        """A failure, from a `Popen.returncode` or from the status that the shim reported.

        A process that is gone may have made others raise, but one that reported is still held
        and has affected nobody. SIGABRT is how JAX ends a process that has lost a peer.
        """
        rank = 3 if reported else 2 if status == -signal.SIGABRT else 1 if status > 0 else 0
        if status < 0:
            return cls(128 - status, f"{who} was killed by {signal_name(-status)}", rank=rank)
        return cls(status, f"{who} failed with exit code {status}", rank=rank)

    def then(self, consequence: str) -> str:
        return f"{self.reason.removesuffix('.')}; {consequence}"

    def encode(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def lost_host(name: str, how: str) -> Outcome:
    reason = f"lost {name}: {how}. Its weft-run was killed, or the machine or network is down."
    return Outcome(1, reason, rank=-1)


def not_replaced(job: JobSpec, hosts: list[int], cause: Outcome) -> LaunchError:
    return LaunchError(
        cause.then(f"{name_hosts(hosts)} did not come back within {job.timeout:g} s.")
        + " Start weft-run sooner with the same --host-index, or raise --timeout."
    )


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def name_hosts(indices: list[int]) -> str:
    return ("host " if len(indices) == 1 else "hosts ") + ", ".join(map(str, indices))
