"""One process's part in the test, once it has joined the job."""

import contextlib
import json
from typing import Any

import click
import jax

from jax_plugins import weft
from jax_plugins.weft import settings
from jax_plugins.weft.bench import hosts, matrix, progress, refusals, render, sweep
from jax_plugins.weft.bench.gloo import Gloo
from jax_plugins.weft.bench.hosts import Host
from jax_plugins.weft.bench.options import Options
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.inspect.display import finding


def _empty_report(places: list[Host]) -> dict[str, Any]:
    chosen = settings.read()
    return {
        "ok": False,
        "weft": weft.__version__,
        "jax": jax.__version__,
        "driver": chosen.driver or "built-in",
        "device_kind": jax.devices()[0].device_kind,
        "tls": chosen.tls,
        "checksum": chosen.checksum,
        "processes": jax.process_count(),
        "devices": jax.device_count(),
        "hosts": [each.describe() for each in places],
        "results": [],
        "matrix": None,
        "findings": [],
    }


def _measure(report: dict[str, Any], peers: Peers, places: list[Host], options: Options) -> None:
    if options.matrix_size:
        matrix.run(report, peers, places, options.matrix_size, options.effort)
    with contextlib.ExitStack() as stack:
        gloo = None
        if options.gloo:
            with progress.steps(1) as begin:
                begin("starting Gloo")
                gloo = Gloo(peers, options, report["findings"])
            stack.callback(gloo.close)
        if options.collectives:
            sweep.run(report, peers, options, gloo)


def _deliver(report: dict[str, Any], options: Options) -> None:
    report["ok"] = all(each["level"] != "error" for each in report["findings"])
    if jax.process_index() != 0:
        return
    text = json.dumps(report, indent=2)
    # The file comes first, since Ctrl-C may have ended whatever reads the output too.
    try:
        if options.output:
            options.output.write_text(text + "\n")
    except OSError as error:
        raise click.ClickException(f"cannot write {options.output}: {error.strerror}") from None
    finally:
        if options.as_json:
            click.echo(text)
        else:
            render.render(report)


def run(options: Options) -> int:
    """Returns the exit status. Raises RuntimeError if the job fails."""
    if jax.device_count() < 2:
        raise click.UsageError(refusals.TOO_FEW_DEVICES)
    peers = Peers(jax.devices())
    places = hosts.survey(peers)
    if refusal := refusals.find(options, peers, places):
        if jax.process_index() == 0:
            click.echo(f"Error: {refusal}", err=True)
        status = 2
    else:
        report = _empty_report(places)
        try:
            _measure(report, peers, places, options)
        except (RuntimeError, KeyboardInterrupt) as error:
            cause = "It was interrupted." if isinstance(error, KeyboardInterrupt) else error
            report["findings"].append(finding("error", f"The test was cut short. {cause}"))
            _deliver(report, options)
            if isinstance(error, RuntimeError) and weft.status()["failure"]:
                return 1  # weft has logged why.
            raise
        _deliver(report, options)
        status = 0 if report["ok"] else 1
    # All wait here, since a launcher may kill process 0 as soon as another exits with an error.
    peers.share(None)
    return status
