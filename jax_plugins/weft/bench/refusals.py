"""Why the test can't run as asked. Every process reaches the same verdict."""

import collections
import dataclasses
import os
from pathlib import Path

import jax

from jax_plugins.weft.bench import sizes
from jax_plugins.weft.bench.hosts import Host
from jax_plugins.weft.bench.options import Options
from jax_plugins.weft.bench.peers import Peers
from jax_plugins.weft.inspect import display

# The arrays of the test's size that a device may need at once: its operand and result, the
# driver's copies, and NumPy's.
_COPIES = 8
TOO_FEW_DEVICES = (
    "there is only one device, so there is nothing to measure. Start several processes, as in "
    "`weft-run -n 2 -m jax_plugins.weft.bench` or under mpirun or srun, or give each "
    "--coordinator, --num-processes and --process-id."
)


def _why_unwritable(path: Path | None) -> str | None:
    if path is None:
        return None
    if not path.parent.is_dir():
        return f"--output can't be written, since process 0 has no folder {path.parent}."
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        return f"--output can't be written, since process 0 may not write to {path}."
    return None


def _why_too_large(options: Options, places: list[Host]) -> str | None:
    # Containers are hosts of their own, but have their kernel's memory in common.
    needs: collections.Counter[str] = collections.Counter()
    largest = max(options.sizes, default=0)
    for host in places:
        in_sweep = largest * len(host.devices) * (1 + options.gloo)
        needs[host.kernel] += _COPIES * max(in_sweep, options.matrix_size or 0)
    for host in places:
        if needs[host.kernel] > host.free_bytes:
            size = sizes.show(max(largest, options.matrix_size or 0))
            return (
                f"a size of {size} may need {display.size(needs[host.kernel])} of memory on "
                f"{host}, which has {display.size(host.free_bytes)} free. Give smaller sizes."
            )
    return None


def find(options: Options, peers: Peers, places: list[Host]) -> str | None:
    work = dataclasses.asdict(options)
    for own in ("as_json", "output", "timeout"):
        del work[own]
    unwritable = _why_unwritable(options.output) if jax.process_index() == 0 else None
    everyone = peers.share([work, unwritable])
    first, unwritable = everyone[0]
    for index, (other, _) in enumerate(everyone):
        if differing := [key for key in first if first[key] != other[key]]:
            return (
                f"processes 0 and {index} have different options ({differing[0]}: "
                f"{first[differing[0]]} and {other[differing[0]]}). Give every process the same."
            )
    if options.matrix_size and len(places) < 2:
        return (
            f"--matrix compares hosts, and every process is on {places[0].name}. Start the job "
            "on two or more."
        )
    if options.gloo and jax.process_count() < 2:
        return "Gloo only carries what goes between processes, so --gloo needs two or more."
    return unwritable or _why_too_large(options, places)
