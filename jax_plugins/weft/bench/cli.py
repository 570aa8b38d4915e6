"""The command line. It imports JAX late, so that --help and refusals are quick."""

import contextlib
import io
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from jax_plugins.weft.bench import cases, sizes, starting
from jax_plugins.weft.bench.options import Effort, Options
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.settings import MAX_TIMEOUT
from weft_coordinator import address

_LEAST, _MOST, _FACTOR, _MATRIX_SIZE = 8, 32 << 20, 4, 4 << 20
# Without hyphens, and as JAX and nccl-tests call them.
_NAMES = {each.replace("-", ""): each for each in cases.COLLECTIVES} | {
    "psum": "all-reduce",
    "psumscatter": "reduce-scatter",
    "ppermute": "permute",
    "sendrecv": "permute",
    "pbroadcast": "broadcast",
}


def _collectives(text: str) -> list[str]:
    chosen: list[str] = []
    for word in re.split(r"[\s,;]+", text.strip().strip(",")):
        key = re.sub("[-_]", "", word.lower())
        if key != "all" and key not in _NAMES:
            raise ValueError(f"{word!r} is none of {', '.join(cases.COLLECTIVES)}.")
        chosen += cases.COLLECTIVES if key == "all" else [_NAMES[key]]
    return chosen


def _address(text: str) -> str:
    host, port = address.parse_typed(text.strip())
    if port is None:
        raise ValueError(f"{text!r} has no port. Add any that is free there, as in node0:1234.")
    return str(address.HostPort(host, port))


def _seconds(text: str) -> float:
    if not 1 <= float(text) <= MAX_TIMEOUT:
        raise ValueError("give a number of seconds, from 1 up to a year")
    return float(text)


def _option(
    *names: str, parse: Callable[[str], Any], metavar: str, help_: str, **more: Any
) -> Callable[[Any], Any]:
    def read(context: click.Context, parameter: click.Parameter, given: Any) -> Any:
        try:
            if isinstance(given, tuple):
                return list(dict.fromkeys(item for each in given for item in parse(each)))
            return None if given is None else parse(given)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(*names, callback=read, metavar=metavar, help=help_, **more)


def _size_option(*names: str, help_: str, default: int) -> Callable[[Any], Any]:
    help_ += f"  [default: {sizes.show(default)}]"
    return _option(*names, parse=sizes.parse, metavar="SIZE", help_=help_)


def _sizes(listed: list[int], least: int | None, most: int | None, factor: int | None) -> list[int]:
    if listed:
        if least or most or factor:
            raise click.UsageError(
                "give --sizes, or --min-size, --max-size and --factor, not both."
            )
        return sorted(listed)
    least = least or min(_LEAST, most or _LEAST)
    most = most or max(_MOST, least)
    if least > most:
        raise click.UsageError(
            f"--min-size is {sizes.show(least)}, which is above --max-size, {sizes.show(most)}."
        )
    return sizes.steps(least, most, factor or _FACTOR)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@_option(
    "-c",
    "--collectives",
    multiple=True,
    parse=_collectives,
    metavar="LIST",
    help_=f"Some of {', '.join(cases.COLLECTIVES)}.  [default: all]",
)
@_size_option("-b", "--min-size", help_="The first size.", default=_LEAST)
@_size_option("-e", "--max-size", help_="The last size.", default=_MOST)
@click.option(
    "-f",
    "--factor",
    type=click.IntRange(2),
    metavar="N",
    help=f"Each size over the one before.  [default: {_FACTOR}]",
)
@_option(
    "-s",
    "--sizes",
    "listed",
    multiple=True,
    parse=sizes.parse_list,
    metavar="LIST",
    help_="Just these sizes, such as 8,64K,1MiB.",
)
@click.option("--gloo", is_flag=True, help="Run the same programs on stock JAX with Gloo too.")
@click.option(
    "--matrix",
    is_flag=True,
    help="Measure each pair of hosts, each way, and mark what is slow. There is then no sweep, "
    "unless an option above is given.",
)
@_size_option("--matrix-size", help_="The size of the matrix's messages.", default=_MATRIX_SIZE)
@click.option(
    "--rounds",
    type=click.IntRange(1, 1000),
    default=5,
    metavar="N",
    help="Timed runs, of which the median counts.  [default: 5]",
)
@click.option(
    "--iterations",
    type=click.IntRange(1, 1_000_000),
    metavar="N",
    help="Collectives in a round.  [default: as many as take 40 ms]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Also write the JSON to this file, on process 0's host.",
)
@_option(
    "--coordinator",
    parse=_address,
    metavar="HOST:PORT",
    envvar="JAX_COORDINATOR_ADDRESS",
    help_="With no launcher: where process 0 is to listen.",
)
@click.option(
    "--num-processes", type=click.IntRange(1, 8192), metavar="N", help="With no launcher: how many."
)
@click.option(
    "--process-id", type=click.IntRange(0), metavar="I", help="With no launcher: which, from 0."
)
@_option(
    "--timeout",
    parse=_seconds,
    default="300",
    metavar="SECONDS",
    help_="How long to wait for the others to start, and for Gloo at each size.  [default: 300]",
)
def main(
    collectives: list[str],
    min_size: int | None,
    max_size: int | None,
    factor: int | None,
    listed: list[int],
    gloo: bool,
    matrix: bool,
    matrix_size: int | None,
    rounds: int,
    iterations: int | None,
    as_json: bool,
    output: Path | None,
    coordinator: str | None,
    num_processes: int | None,
    process_id: int | None,
    timeout: float,
) -> None:
    """Time weft's collectives between the processes of a job, and check their results.

    Start it with the same options in every process, as you would start a JAX program:

    \b
        weft-run -n 2 -m jax_plugins.weft.bench --gloo
        srun python -m jax_plugins.weft.bench --matrix

    Sizes and bandwidths are defined as in nccl-tests. The exit status is 1 if a result is wrong
    or weft fails.
    """
    matrix = matrix or matrix_size is not None
    sweeps = not matrix or any([collectives, min_size, max_size, factor, listed, gloo])
    options = Options(
        collectives=(collectives or list(cases.COLLECTIVES)) if sweeps else [],
        sizes=_sizes(listed, min_size, max_size, factor) if sweeps else [],
        matrix_size=(matrix_size or _MATRIX_SIZE) if matrix else None,
        gloo=gloo,
        effort=Effort(rounds, iterations),
        timeout=timeout,
        as_json=as_json,
        output=output and output.expanduser(),
    )
    try:
        arguments = starting.find_job(coordinator, num_processes, process_id)
    except WeftError as error:
        raise click.UsageError(error.problem) from None
    try:
        starting.join(arguments, timeout)

        from jax_plugins.weft.bench import running

        status = running.run(options)
    except RuntimeError as error:
        raise click.ClickException(str(error)) from None
    sys.exit(status)


def start() -> None:
    """Unlike click, this leaves Ctrl-C uncaught. weft then tells the job that the process was
    interrupted, and Python dies of SIGINT."""
    show = sys.excepthook

    def show_unless_interrupted(kind: type[BaseException], *details: Any) -> None:
        if not issubclass(kind, KeyboardInterrupt):
            show(kind, *details)

    sys.excepthook = show_unless_interrupted
    try:
        # Only the help is affected. Every process prints a usage error, since the first to exit
        # may end the job, and may be alone in having one.
        with contextlib.redirect_stdout(sys.stdout if starting.is_first() else io.StringIO()):
            context = main.make_context("python -m jax_plugins.weft.bench", sys.argv[1:])
        with context:
            main.invoke(context)
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
