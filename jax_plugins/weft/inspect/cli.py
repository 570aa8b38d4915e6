"""The `pjrt_inspect` command line. Each subcommand imports its work late, so --help is quick."""

import json
import sys

import click

from jax_plugins.weft.inspect.plugin.options import OptionValue, parse_option


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Find out what a PJRT plugin can do, and why it doesn't work."""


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
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long one call into the plugin may take.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def plugin(
    path: str | None, options: dict[str, OptionValue], timeout: float, as_json: bool
) -> None:
    """Load a PJRT plugin, try it, and say whether it works on several hosts.

    PATH is a shared library or the name of a weft.drivers entry point. Without it, weft itself is
    inspected. The exit status is 1 if the plugin can't be loaded or a probe fails.
    """
    from jax_plugins.weft.inspect.plugin.report import inspect_plugin

    report = inspect_plugin(path, options, timeout)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        from jax_plugins.weft.inspect.plugin.render import render

        render(report)
    sys.exit(0 if report["ok"] else 1)
