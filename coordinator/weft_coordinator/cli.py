"""The `weft-coordinator` command."""

import os
import signal
import threading
from pathlib import Path

import click

from weft_coordinator.address import HostPort, unbracket
from weft_coordinator.client import DEFAULT_PORT, CoordinatorError
from weft_coordinator.server import Server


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
    """
    # As in a job's processes, the name may be in any case, and upper case wins.
    values = (value for name, value in sorted(os.environ.items()) if name.upper() == "WEFT_TOKEN")
    token = next(filter(None, map(str.strip, values)), None)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    errors: list[str] = []

    def give_up(error: str) -> None:
        errors.append(error)
        stopping.set()

    try:
        address = str(HostPort(unbracket(host), port))
        server = Server(address, token=token, state=state and state.expanduser(), on_error=give_up)
    except CoordinatorError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"weft-coordinator: listening on {server.address}")
    stopping.wait()
    server.stop()
    if errors:
        raise click.ClickException(errors[0])
