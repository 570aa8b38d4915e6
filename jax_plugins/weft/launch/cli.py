"""The `weft-run` command."""

import asyncio
import os
import signal
import sys
from typing import Any

import click

from jax_plugins.weft import settings
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.launch import host, options, rendezvous, schedulers
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.job import SIGTERM_GRACE_SECONDS, JobSpec, LaunchError
from weft_coordinator import open_files


def _place(
    hosts: int | None, host_index: int | None, url: str | None
) -> tuple[int, int, rendezvous.Rendezvous | None]:
    """The number of hosts, this one's index, and where they meet. `hosts` is None for `auto`."""
    try:
        meeting = None if url is None else rendezvous.parse(url)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--rendezvous") from None
    if hosts is None:
        try:
            scheduler = schedulers.detect()
            hosts = scheduler.hosts()
            host_index = scheduler.host_index() if host_index is None else host_index
            meeting = meeting or (scheduler.rendezvous() if hosts > 1 else None)
        except LaunchError as error:
            raise click.UsageError(str(error)) from None
    if hosts > 1 and (meeting is None or host_index is None):
        raise click.UsageError(
            f"--hosts {hosts} needs --host-index and --rendezvous. Under SLURM or Kubernetes,"
            " --hosts auto finds them."
        )
    if host_index and host_index >= hosts:
        raise click.UsageError(f"--host-index must be below --hosts, which is {hosts}.")
    return hosts, host_index or 0, meeting if hosts > 1 else None


def _check_shown(job: JobSpec) -> None:
    count = job.hosts * job.local_count
    if (last := max((span[-1] for span in job.shown or ()), default=0)) >= count:
        raise click.BadParameter(
            f"there is no process {last}. The job's ids go from 0 to {count - 1}.",
            param_hint="--show",
        )


def _is_default(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is click.core.ParameterSource.DEFAULT


def _jax_port() -> int:
    text = os.environ.get("JAX_COORDINATOR_PORT", "").strip() or "0"
    if not text.isdecimal() or int(text) > 65535:
        raise click.UsageError(f"JAX_COORDINATOR_PORT is {text!r}. Set it to a port, or unset it.")
    return int(text)


def _security() -> settings.Settings:
    """The processes speak for the other settings."""
    wanted = "WEFT_TOKEN", "WEFT_TLS"
    try:
        chosen = settings.read({k: v for k, v in settings.given().items() if k in wanted})
        settings.check_tls(chosen)
    except WeftError as error:
        raise click.UsageError(error.problem) from None
    return chosen


@click.command(
    "weft-run",
    context_settings={
        "allow_interspersed_args": False,
        "help_option_names": ["-h", "--help"],
        "show_default": True,
    },
)
@click.option(
    "-n",
    "--processes",
    "local_count",
    type=click.IntRange(min=1),
    default=1,
    metavar="K",
    help="Processes to start on this host.",
)
@click.option("-m", "--module", is_flag=True, help="Run PROGRAM as a module, like `python -m`.")
@click.option(
    "--hosts",
    callback=options.hosts,
    default="1",
    metavar="N|auto",
    help="Hosts in the job. With auto, SLURM or a Kubernetes indexed Job supplies this and the"
    " next two options.",
)
@click.option(
    "--host-index",
    type=click.IntRange(min=0),
    metavar="I",
    help="Which host this is. Its processes get the ids from I*K.",
)
@click.option(
    "--rendezvous",
    "url",
    metavar="URL",
    help="Where the hosts meet: tcp://HOST0:PORT or file:///shared/path.",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(min=0),
    default=0,
    metavar="R",
    help="Times to rerun the whole job after a process fails or a host is lost.",
)
@click.option(
    "--max-replacements",
    type=click.IntRange(min=0),
    default=0,
    metavar="R",
    help="Times in all to start a failed process again, alone. Needs jax_enable_recoverability.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    metavar="SECONDS",
    help="How long to wait for the other hosts.",
)
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=4,
    show_default=f"4, or {SIGTERM_GRACE_SECONDS} after SIGTERM",
    metavar="SECONDS",
    help="How long processes get to exit by themselves after a failure or a signal.",
)
@click.option(
    "--log-dir",
    callback=options.folder,
    metavar="FOLDER",
    help="Also add each process's output to FOLDER/process-ID.log, and keep its flight record"
    " there for `pjrt_inspect cluster FOLDER`.",
)
@click.option(
    "--show",
    "shown",
    callback=options.processes,
    multiple=True,
    show_default="all",
    metavar="IDS",
    help="Show the output of only these processes, such as 0,2-3, or of none.",
)
@click.option(
    "--bind-cores/--no-bind-cores",
    default=True,
    help="Give each process its own share of this host's cores.",
)
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def main(
    program: str,
    args: tuple[str, ...],
    module: bool,
    hosts: int | None,
    host_index: int | None,
    url: str | None,
    **others: Any,
) -> None:
    """Run a Python PROGRAM as the processes of one JAX job.

    The program calls jax.distributed.initialize() with no arguments. Everything after PROGRAM is
    passed to it. The exit code is that of the first process to fail.

    \b
      weft-run -n 2 train.py --steps 100
      weft-run -n 4 --hosts 2 --host-index 0 --rendezvous tcp://node0:29400 -m train
      srun weft-run -n 4 --hosts auto --log-dir logs --show 0 train.py
    """
    hosts, host_index, meeting = _place(hosts, host_index, url)
    if not module and not os.path.exists(program):
        raise click.UsageError(f"{program} does not exist. Give a Python script, or -m MODULE.")
    secure = _security()
    open_files.raise_limit()
    job = JobSpec(
        program=("-m", program, *args) if module else (program, *args),
        hosts=hosts,
        host_index=host_index,
        jax_port=_jax_port(),
        has_default_timeout=_is_default("timeout"),
        has_default_grace=_is_default("grace"),
        token=secure.token or "",
        tls=secure.tls,
        **others,
    )
    _check_shown(job)
    try:
        console = Console(job)
    except LaunchError as error:
        raise click.BadParameter(str(error), param_hint="--log-dir") from None
    if _is_default("hosts") and (warning := schedulers.warn_of_separate_jobs()):
        console.say(warning)
    outcome = asyncio.run(host.run(job, meeting, console))
    # The processes are gone, and only a stalled reader can hold us now.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    console.flush()
    if outcome.code:
        console.say(outcome.reason)
        console.flush()
    sys.exit(outcome.code)
