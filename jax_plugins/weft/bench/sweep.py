"""Each collective at each size, on all the job's devices."""

from typing import Any

from jax_plugins.weft.bench import cases, hosts, progress, sizes, timing
from jax_plugins.weft.bench.gloo import Gloo
from jax_plugins.weft.bench.options import Options
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.inspect.display import finding

_CHECK_THE_DRIVER = "With a vendor's driver, run `pjrt_inspect plugin DRIVER --conformance`."


def run(report: dict[str, Any], peers: Peers, options: Options, gloo: Gloo | None) -> None:
    """It adds to the report as it goes, so that a failure loses nothing."""
    chosen = cases.sweep(options.collectives, len(peers.devices), options.sizes)
    refused, wrong = set(), set()
    with progress.steps(len(chosen)) as begin:
        for case in chosen:
            begin(name := f"{case.collective} of {sizes.show(case.size)}")
            if case.collective in refused:
                continue
            try:
                measured = timing.measure(case, peers, options.effort, hosts.transports)
            except timing.Refused as error:
                refused.add(case.collective)
                message = f"The {name} could not be set up, so no larger one was tried: {error}"
                report["findings"].append(finding("error", message, _CHECK_THE_DRIVER))
                continue
            row = {"collective": case.collective, "bytes": case.size, **measured.describe()}
            row |= {"gloo": None, "speedup": None}
            report["results"].append(row)
            if measured.faults and case.collective not in wrong:
                wrong.add(case.collective)
                message = f"The {name} is wrong: {measured.faults[0]}"
                report["findings"].append(finding("error", message, _CHECK_THE_DRIVER))
            if gloo and (theirs := gloo.measure(case)):
                row |= {"gloo": theirs, "speedup": theirs["seconds"] / row["seconds"]}
