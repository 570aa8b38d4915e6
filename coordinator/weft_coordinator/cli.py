"""The `weft-coordinator` command."""

import difflib
import signal
import threading
from pathlib import Path

import click

from weft_coordinator import environment, open_files
from weft_coordinator.address import HostPort, unbracket
from weft_coordinator.client import DEFAULT_PORT, CoordinatorError
from weft_coordinator.server import Server

_SETTINGS = {"WEFT_TOKEN", "WEFT_TLS"}


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--host", default="::", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    default=DEFAULT_PORT,
    type=click.IntRange(0, 65535),
    show_default=True,
    help="0 picks one.",
)
@click.option(
    "--state",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Record recoverable jobs in this SQLite file, so that they outlive this process.",
)
def main(host: str, port: int, state: Path | None) -> None:
    """Runs a coordinator for weft jobs that set WEFT_COORDINATOR to its address.

    With WEFT_TOKEN set, it serves only jobs that have the same secret. Without, it serves any job,
    and keeps each apart by the secret that its process 0 made.
    With WEFT_TLS=on as well, it serves only jobs that have that too.
    """
    given = environment.given()
    token, text = given.get("WEFT_TOKEN"), given.get("WEFT_TLS", "off")
    try:
        tls = environment.switch(text)
    except ValueError:
        raise click.UsageError(f"WEFT_TLS={text!r} is not valid. It must be on or off.") from None
    for name in sorted(given.keys() - _SETTINGS):
        for meant in difflib.get_close_matches(name, _SETTINGS, n=1, cutoff=0.85):
            click.echo(
                f"weft-coordinator: {name} is not a setting. Did you mean {meant}?", err=True
            )
    open_files.raise_limit()
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    errors: list[str] = []

    def give_up(error: str) -> None:
        errors.append(error)
        stopping.set()

    try:
        address = str(HostPort(unbracket(host), port))
        server = Server(
            address, token=token, state=state and state.expanduser(), on_error=give_up, tls=tls
        )
    except CoordinatorError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"weft-coordinator: {'with TLS, ' if tls else ''}listening on {server.address}")
    stopping.wait()
    server.stop()
    if errors:
        raise click.ClickException(errors[0])
