"""Loads an artifact onto this process's devices. The native library reads the public attributes
once, and after that calls only to ask about the program."""

import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jax_plugins.weft import _native
from jax_plugins.weft.compat import clients, compiling, mlir, xla_pb2
from jax_plugins.weft.compiler import dtypes, storage
from jax_plugins.weft.compiler.artifact_pb2 import Artifact, Block, Collective, Step
from jax_plugins.weft.compiler.constants import LARGE_BYTES
from jax_plugins.weft.drivers import callbacks, offload, reports
from jax_plugins.weft.drivers.driver import Driver, Offer, Shape
from jax_plugins.weft.drivers.roles import Role, roles
from jax_plugins.weft.errors import WeftError

_MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


@dataclasses.dataclass(frozen=True)
class Part:
    """A program on one device."""

    stages: list[_native.Executable]
    constants: list[tuple[Shape, bytes]]
    roles: list[Role]
    tags: list[int]
    """The index in the frames of each role. The two sides of a channel have the same."""
    offered: list[bool]


@dataclasses.dataclass
class Compiled:
    """What doesn't depend on which devices run a program. The first Program fills it in."""

    artifact: Artifact
    is_shared: bool
    """Whether Programs for other devices may use it too."""
    stages: dict[clients.Device, list[clients.LoadedExecutable]] = dataclasses.field(
        default_factory=dict
    )
    """By the driver's device."""
    description: tuple[xla_pb2.Module, list[int]] | None = None
    """The module that JAX is shown, and the parameters that are donated."""


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


def _stage_steps(block: Block) -> Iterator[Step]:
    for step in block.steps:
        if step.kind == Step.STAGE:
            yield step
        for inner in step.blocks:
            yield from _stage_steps(inner)


def _map(work: Callable[[Any], Any], items: Sequence[Any], threads: int) -> list[Any]:
    # Python starts no pool once it is exiting.
    if min(threads, len(items)) < 2 or not threading.main_thread().is_alive():
        return list(map(work, items))
    with ThreadPoolExecutor(threads, "weft-compile") as pool:
        return list(pool.map(work, items))


def _offer(offer: Offer, parts: dict[int, Part], device: int, index: int, *arrays: Any) -> Any:
    return offer(device, parts[device].roles[index], *arrays)


def _without_large_values(module: xla_pb2.Module) -> xla_pb2.Module:
    """jaxlib asks for a program's HLO at once, and copies it several times. It prints none."""
    for instruction in (each for part in module.computations for each in part.instructions):
        if instruction.opcode == "constant" and len(instruction.literal) > LARGE_BYTES:
            instruction.ClearField("literal")
    # A message keeps the memory of a field that is cleared.
    return xla_pb2.Module.FromString(module.SerializeToString())


def _one_side(permute: Role, spec: Collective) -> Role:
    """It has no group, since a vendor's Communicator has no such call."""
    label = permute.label.removeprefix(spec.kind)
    if spec.side == Collective.SEND:
        return dataclasses.replace(permute, label=f"send{label}", group=(), source=-1)
    return dataclasses.replace(permute, label=f"receive{label}", group=(), target=-1)


class Program:
    def __init__(
        self,
        driver: Driver,
        device_count: int,
        compiled: Compiled,
        options: bytes,
        host_callbacks: Sequence[callbacks.Callback],
        version: str,
    ) -> None:
        self._driver, self._options, self._version = driver, options, version
        self._shared = compiled
        self.artifact = artifact = compiled.artifact
        self._callbacks = list(map(callbacks.marked, host_callbacks))
        self.callbacks = list(map(callbacks.as_step, self._callbacks))
        assignment = self._assign(device_count)
        self.device_assignment = assignment.SerializeToString()
        devices = [
            partition.devices[replica]
            for replica in range(artifact.num_replicas)
            for partition in assignment.partitions
        ]
        self.library = driver.library and driver.library.native
        if artifact.islands and artifact.islands != driver.target.library.islands(
            options, len(devices)
        ):
            raise WeftError(
                f"{artifact.name} was compiled for devices that were spread differently over the "
                "hosts. Compile it again."
            )
        members = sorted(devices)
        self.clique = (members, _digest(members)) if artifact.collectives else None
        self.structure = _digest((artifact.structure, devices, bool(host_callbacks)))

        local = [device for device in devices if device in driver.devices]
        # The driver binds an in-program executable's callbacks as it loads the code.
        binds_callbacks = driver.in_program and bool(host_callbacks)
        self._compiled = {} if binds_callbacks else compiled.stages
        if not self._compiled:
            # A process with no part in the program still has to describe it.
            self._load_stages((local or list(driver.devices))[0], artifact)
        self._stages = next(iter(self._compiled.values()))
        if binds_callbacks and compiled.is_shared and not artifact.stages[0].executable:
            self.artifact = artifact = compiled.artifact = self._with_executables()
        if any(driver.devices[device] not in self._compiled for device in local):
            # Loading the first device's code is quicker than compiling it again.
            with_code = self._with_executables()
            for device in local:
                self._load_stages(device, with_code)
        compiled.description = compiled.description or self._describe()
        self._module, self.donated = compiled.description
        self.num_parameters = len(self._module.signature.parameters)
        results: list[Shape] = [
            (dtypes.BY_XLA[s.element_type].pjrt, list(s.dimensions), list(s.layout.minor_to_major))
            for s in reports.results_of(self._module.signature)
        ]
        kinds = map(_MEMORY_KINDS.index, artifact.output_memory_kinds)
        self.outputs = list(zip(results, kinds, strict=True))

        # A program that was left whole has no types in its plan.
        shapes: dict[int, list[Shape]] = {
            step.index: [(each.element, list(each.dimensions), []) for each in step.output_types]
            if len(step.output_types) == len(step.outputs)
            else results
            for step in _stage_steps(artifact.plan)
        }
        self._caller = compiling.callers_line()
        self.parts = {device: self._part(device, devices, shapes) for device in local}
        self.communicator = driver.offer and functools.partial(_offer, driver.offer, self.parts)

    def _describe(self) -> tuple[xla_pb2.Module, list[int]]:
        artifact = self.artifact
        if not self._driver.in_program:
            return reports.describe_staged(artifact), list(artifact.donated)
        module = reports.describe_in_program(artifact, self._stages[0])
        if not artifact.hlo and len(artifact.stages[0].code) > LARGE_BYTES:
            module = _without_large_values(module)
        return module, sorted({each.parameter for each in module.aliases.entries})

    def _part(self, device: int, devices: list[int], shapes: dict[int, list[Shape]]) -> Part:
        artifact = self.artifact
        replica, partition = divmod(devices.index(device), artifact.num_partitions)
        values = {
            Artifact.PARTITION_ID: ("u32", np.uint32(partition)),
            Artifact.REPLICA_ID: ("u32", np.uint32(replica)),
            Artifact.FALSE: ("pred", np.False_),
        }
        own = roles(artifact.collectives, artifact.name, devices, device, self._caller)
        tags = list(range(len(own)))
        for index, spec in enumerate(artifact.collectives):
            if spec.side != Collective.BOTH:
                own[index], tags[index] = _one_side(own[index], spec), len(own) + spec.channel
        return Part(
            stages=[
                self._driver.load(device, stage, artifact.name, shapes[index], self.donated)
                for index, stage in enumerate(self._compiled[self._driver.devices[device]])
            ],
            constants=[
                ((dtypes.BY_NAME[name].pjrt, [], []), value.tobytes())
                for name, value in map(values.__getitem__, artifact.constants)
            ],
            roles=own,
            tags=tags,
            offered=list(map(offload.can_offer, own)),
        )

    def _assign(self, device_count: int) -> xla_pb2.Assignment:
        assignment = xla_pb2.CompileOptions.FromString(self._options).build.assignment
        replicas, partitions = self.artifact.num_replicas, self.artifact.num_partitions
        if not assignment.partitions:
            first = min(self._driver.devices) if replicas * partitions == 1 else 0
            assignment = xla_pb2.Assignment(num_replicas=replicas, num_partitions=partitions)
            for partition in range(partitions):
                devices = range(first + partition, first + replicas * partitions, partitions)
                assignment.partitions.add(devices=devices)
        devices_used = [device for each in assignment.partitions for device in each.devices]
        if (
            (assignment.num_replicas, assignment.num_partitions) != (replicas, partitions)
            or len(set(devices_used)) != replicas * partitions
            or not all(0 <= device < device_count for device in devices_used)
        ):
            raise WeftError(
                f"{self.artifact.name} needs {replicas * partitions} different devices of the "
                f"job's {device_count}, but was assigned {devices_used}"
            )
        return assignment

    def _load_stages(self, device: int, source: Artifact) -> None:
        target = self._driver.devices[device]
        if target not in self._compiled:
            options = clients.one_device_options(
                self._options, target, partitioned=bool(self.artifact.hlo)
            )
            load = functools.partial(self._load_stage, target=target, options=options)
            try:
                self._compiled[target] = _map(load, source.stages, self._driver.compiles_at_once)
            except jax.errors.JaxRuntimeError as error:
                raise self._driver.locate(
                    error, device, f"compiling {self.artifact.name}"
                ) from None

    def _load_stage(self, stage: Any, target: clients.Device, options: Any) -> Any:
        callbacks = self._callbacks if self._driver.in_program else ()
        if stage.executable:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                loaded = clients.deserialize(stage.executable, target, options, callbacks)
                # A driver may put it back on the device that it was compiled for.
                if loaded.local_devices() == [target]:
                    return loaded
            stage.ClearField("executable")
        with mlir.make_ir_context():
            return clients.compile_and_load(mlir.parse(stage.code), target, options, callbacks)

    def _with_executables(self) -> Artifact:
        artifact = Artifact()
        artifact.CopyFrom(self.artifact)
        for stage, loaded in zip(artifact.stages, self._stages, strict=True):
            # Some drivers leave out the code when they serialize what they have deserialized.
            if stage.executable:
                continue
            # Without it, loading compiles the stage again.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                stage.executable = loaded.client.serialize_executable(loaded)
        return artifact

    def _in_order(self) -> list[clients.LoadedExecutable]:
        """The stage of each step that has one."""
        return [self._stages[step.index] for step in _stage_steps(self.artifact.plan)]

    def optimized_hlo(self) -> bytes:
        config = xla_pb2.Config(
            signature=self._module.signature,
            num_replicas=self.artifact.num_replicas,
            num_partitions=self.artifact.num_partitions,
        )
        module = self._module
        if not module.computations:
            module = reports.unpartitioned(self.artifact, self._stages, module.signature)
        return xla_pb2.ModuleWithConfig(module=module, config=config).SerializeToString()

    def cost_analysis(self) -> dict[str, float]:
        return reports.costs(self.artifact, self._in_order())

    def memory_analysis(self) -> dict[str, int]:
        if self._driver.in_program:
            return reports.memory_in_program(self.artifact, self._stages[0])
        return reports.memory_staged(self._module.signature, self._in_order())

    def serialize(self) -> bytes:
        artifact = self._with_executables()
        if self._shared.is_shared:
            # Loaded with no other options, it runs on the devices that these assign.
            artifact.compile_options = self._options
        return storage.pack(artifact, self._version)
