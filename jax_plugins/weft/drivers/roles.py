"""One device's side of each of a program's collectives."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from jax_plugins.weft import _native
from jax_plugins.weft.compiler.artifact_pb2 import Collective

_MOST_OF_SOURCE = 120


@dataclasses.dataclass(frozen=True)
class Role:
    """Devices are global ids, and -1 is none. A permute's group is all who send or receive."""

    kind: Any
    label: str
    group: tuple[int, ...]
    reducer: Any = _native.Reducer["none"]
    dtype: Any = _native.DType["bytes"]
    source: int = -1
    target: int = -1
    row_bytes: int = 0
    by_library: bool = False


def roles(
    collectives: Sequence[Collective],
    program: str,
    devices: Sequence[int],
    device: int,
    caller: str = "",
) -> list[Role]:
    """`devices` has the global id of each of the program's. A barrier of them all comes last.
    `caller` is the line that runs the program first."""
    position = devices.index(device)
    found = [_role(spec, program, devices, position, caller) for spec in collectives]
    barrier = Role(_native.OpKind["barrier"], f"barrier in {program}", tuple(devices))
    return [*found, barrier] if found else []


def _shortened(source: str) -> str:
    """Without the folder that this process runs in. A label holds only so much."""
    with contextlib.suppress(OSError):  # The folder may have been removed.
        source = source.removeprefix(f"{os.getcwd()}/")
    return source if len(source) <= _MOST_OF_SOURCE else f"...{source[-_MOST_OF_SOURCE:]}"


def _role(
    spec: Collective, program: str, devices: Sequence[int], position: int, caller: str
) -> Role:
    groups = [group.members for group in spec.groups]
    source = target = -1
    if spec.kind == "collective-permute":
        involved = sorted({member for pair in groups for member in pair})
        own: Sequence[int] = involved if position in involved else []
        source = next((devices[first] for first, second in groups if second == position), -1)
        target = next((devices[second] for first, second in groups if first == position), -1)
    else:
        own = next((group for group in groups if position in group), [])
    label = f"{spec.operands} in {program}"
    if spec.teams:
        own = next((team.members for team in spec.teams if position in team.members), [])
        label += " (driver's library)"
    if spec.source not in ("", caller):
        label += f" at {_shortened(spec.source)}"
    elif caller:
        # It is a program of JAX's, such as that of `x.sum()`, which other lines may run too.
        label += f" at {_shortened(caller)}, when first run"
    reducer = "" if spec.reducer == "none" else f"({spec.reducer})"
    return Role(
        _native.OpKind[spec.kind],
        f"{spec.kind}{reducer} {label}",
        tuple(devices[member] for member in own),
        _native.Reducer[spec.reducer],
        _native.DType[spec.dtype],
        source,
        target,
        spec.row_bytes,
        bool(spec.teams),
    )
