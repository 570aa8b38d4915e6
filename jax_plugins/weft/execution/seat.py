"""One device's place in a program: its ids, and its side of each collective."""

import dataclasses
from collections.abc import Sequence

from jax_plugins.weft import _native
from jax_plugins.weft.compiler.artifact_pb2 import Artifact, Collective


@dataclasses.dataclass(frozen=True)
class Role:
    """Devices are global ids, and -1 is none. A permute's group is all who send or receive."""

    spec: Collective
    group: tuple[int, ...]
    source: int = -1
    target: int = -1


def label(spec: Collective, program: str) -> str:
    """As "all-reduce(sum) f32[1024] in jit_step"."""
    reducer = "" if spec.reducer == "none" else f"({spec.reducer})"
    return " ".join(filter(None, [spec.kind + reducer, spec.operands, "in", program]))


class Seat:
    def __init__(
        self, node: _native.Node, artifact: Artifact, devices: Sequence[int], device: int
    ) -> None:
        """`devices` has the global id of each of the program's devices."""
        self.device = device
        self._name = artifact.name
        position = devices.index(device)
        self.replica, self.partition = divmod(position, artifact.num_partitions)
        self.table = _native.CollectiveTable(node, device)
        self.roles = [_role(spec, devices, position) for spec in artifact.collectives]
        for role in self.roles:
            self._add(role)
        if self.roles:
            barrier = Collective(kind="barrier", reducer="none", dtype="bytes")
            self._add(Role(barrier, tuple(devices)))

    def _add(self, role: Role) -> None:
        spec = role.spec
        self.table.add(
            _native.OpKind[spec.kind],
            _native.Reducer[spec.reducer],
            _native.DType[spec.dtype],
            label(spec, self._name),
            () if spec.kind == "collective-permute" else role.group,
            role.source,
            role.target,
            spec.row_bytes,
        )

    def barrier(self) -> None:
        """Waits for all of the program's devices."""
        self.table.run(len(self.roles), [], [])


def _role(spec: Collective, devices: Sequence[int], position: int) -> Role:
    groups = [group.members for group in spec.groups]
    if spec.kind != "collective-permute":
        own: Sequence[int] = next((group for group in groups if position in group), [])
        return Role(spec, tuple(devices[member] for member in own))
    involved = sorted({member for pair in groups for member in pair})
    return Role(
        spec,
        tuple(devices[member] for member in involved) if position in involved else (),
        next((devices[source] for source, target in groups if target == position), -1),
        next((devices[target] for source, target in groups if source == position), -1),
    )
