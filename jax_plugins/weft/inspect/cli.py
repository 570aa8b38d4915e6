"""The `pjrt_inspect` command line. Each subcommand imports its work late, so --help is quick."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from jax_plugins.weft.drivers.options import OptionValue, parse_option
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.settings import MAX_TIMEOUT


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Look into a PJRT plugin, this host, or a running weft job."""


_json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def _seconds_option(name: str, default: float, help_: str) -> Callable[[Any], Any]:
    def check(context: click.Context, parameter: click.Parameter, value: float) -> float:
        if not 0 < value <= MAX_TIMEOUT:
            raise click.BadParameter("give a number of seconds, above 0 and up to a year")
        return value

    return click.option(
        name,
        type=float,
        default=default,
        callback=check,
        show_default=True,
        metavar="SECONDS",
        help=help_,
    )


def _parse_options(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, OptionValue]:
    try:
        return dict(parse_option(text) for text in texts)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@main.command()
@click.argument("path", required=False)
@click.option(
    "--option",
    "-o",
    "options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_options,
    help='A client option. 2, 0.5, true and [0,1] are typed; "2" and other text are strings.',
)
@_seconds_option("--timeout", 60, "How long one call into the plugin may take.")
@click.option(
    "--conformance",
    is_flag=True,
    help="Also run sharded programs through weft on two processes, against stock CPU JAX.",
)
@_json_option
def plugin(
    path: str | None,
    options: dict[str, OptionValue],
    timeout: float,
    conformance: bool,
    as_json: bool,
) -> None:
    """Load a PJRT plugin, try it, and say whether it works on several hosts.

    PATH is a shared library or the name of a weft.drivers entry point. Without it, weft itself is
    inspected. The exit status is 1 if the plugin can't be loaded, or a probe or a program fails.
    """
    from jax_plugins.weft.inspect.plugin.report import inspect_plugin

    try:
        report = inspect_plugin(path, options, timeout, conformance=conformance)
    except WeftError as error:
        raise click.UsageError(error.problem) from None
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        from jax_plugins.weft.inspect.plugin.render import render

        render(report)
    sys.exit(0 if report["ok"] else 1)


@main.command()
@click.argument("address", required=False, metavar="[ADDRESS | FOLDER]")
@click.option("--job", "job_id", default="", metavar="ID", help="Choose one of several jobs.")
@click.option("--watch", is_flag=True, help="Repeat until the job ends, or Ctrl-C.")
@_seconds_option("--interval", 2, "The pause between reports with --watch.")
@_seconds_option("--timeout", 2, "How long a process may take to answer.")
@click.option("--stacks", is_flag=True, help="Also show each process's Python stack.")
@click.option("--all", "everything", is_flag=True, help="Don't shorten long tables.")
@_json_option
def cluster(
    address: str | None,
    job_id: str,
    watch: bool,
    interval: float,
    timeout: float,
    stacks: bool,
    everything: bool,
    as_json: bool,
) -> None:
    """Show a job: its processes, links and collectives, who waits for whom, and what is slow.

    On a host of the job it needs no arguments. Elsewhere, ADDRESS is the host:port of the job's
    weft coordinator, and WEFT_TOKEN must hold its secret. For a job that is over, FOLDER is its
    `weft-run --log-dir`. The exit status is 1 if no job is found.
    """
    from jax_plugins.weft.inspect import display
    from jax_plugins.weft.inspect.cluster.find import as_folder, find_job
    from jax_plugins.weft.inspect.cluster.folder import inspect_folder
    from jax_plugins.weft.inspect.cluster.render import render
    from jax_plugins.weft.inspect.cluster.report import follow_job

    address, job_id = address or "", job_id.strip().lower()
    reports: Iterable[dict[str, Any]]
    try:
        if folder := as_folder(address):
            if watch:
                raise click.UsageError("--watch needs a running job, and not a folder.")
            reports = [inspect_folder(folder, job_id, stacks)]
        else:
            job = find_job(address.strip(), job_id, timeout)
            reports = follow_job(job, timeout, stacks, interval if watch else None)
    except WeftError as error:
        raise click.ClickException(error.problem) from None
    console = display.console()
    with contextlib.suppress(KeyboardInterrupt):
        for report in reports:
            if as_json:
                click.echo(json.dumps(report, indent=None if watch else 2))
            else:
                with console:  # In one write, so that a terminal doesn't flicker.
                    if watch:
                        console.clear()
                    render(report, console, everything)


@main.command()
@click.argument("coordinator", required=False, envvar="JAX_COORDINATOR_ADDRESS")
@_json_option
def host(coordinator: str | None, as_json: bool) -> None:
    """Show this host's interfaces, RDMA ports, limits and settings, and what weft would choose.

    COORDINATOR is the address that the job will give jax.distributed.initialize, which decides the
    interface. Nothing is sent to it. The exit status is 1 if a job could not start here.
    """
    from jax_plugins.weft.inspect.host.report import inspect_host

    report = inspect_host((coordinator or "").strip())
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        from jax_plugins.weft.inspect.host.render import render

        render(report)
    sys.exit(0 if report["ok"] else 1)
