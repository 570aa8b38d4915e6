"""From a whole program to an artifact that any device of the job can run."""

import collections
import hashlib
import os
import re
from pathlib import Path

from jax_plugins.weft.compat import clients, donation, mlir
from jax_plugins.weft.compat.mlir import ir
from jax_plugins.weft.compiler import artifact_pb2 as pb
from jax_plugins.weft.compiler import (
    barriers,
    calls,
    collectives,
    composites,
    deadlocks,
    float6,
    matching,
    notes,
    placement,
    portable,
    rotation,
    scatters,
    schedule,
    sides,
    signature,
    staged,
    structure,
    transposes,
    unshard,
)
from jax_plugins.weft.compiler import in_program as inside
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.groups import Grid
from jax_plugins.weft.compiler.inline import inline_into_main
from jax_plugins.weft.compiler.partition import partition
from jax_plugins.weft.compiler.target import Target
from jax_plugins.weft.errors import WeftError, log

# XLA:CPU can't run these even on one device.
_NEVER_WHOLE = ("ragged_all_to_all", "stablehlo.collective_broadcast")


def compile_program(
    code: bytes, options: bytes, target: Target, dump: Path | None = None
) -> pb.Artifact:
    parsed = clients.parse_options(options)
    grid = Grid(parsed.num_replicas, parsed.num_partitions)
    with mlir.make_ir_context(), ir.Location.unknown():
        try:
            module = mlir.parse(code)
            main = tools.functions(module)["main"]
        except (ir.MLIRError, KeyError) as error:
            raise WeftError(f"the program is not StableHLO with a `main`: {error}") from None
        donation.reveal(module)
        artifact = pb.Artifact(
            name=getattr(tools.attribute(module.operation, "sym_name"), "value", "main"),
            num_replicas=grid.replicas,
            num_partitions=grid.partitions,
            fingerprint=_digest(code, options),
            compile_options=options,
            output_memory_kinds=[
                getattr(notes.get(signature.MEMORY_KIND), "value", "device")
                for notes in signature.read(main)[1]
            ],
        )
        show = _Dumper(dump, artifact)
        show("input", module)
        # All of a device's kinds of memory are the same to a driver.
        signature.drop(main, signature.MEMORY_KIND)
        is_alone, ops = grid == Grid(1, 1), tools.walk(module.operation)
        kinds = {tools.call_target(op) or op.name for op in ops}
        may_send, may_communicate = kinds & matching.NAMES.keys(), kinds & collectives.KINDS
        # Unlike parsing again, this shares the constants.
        written = module.operation.clone(ip=False)
        if target.in_program and (may_send or may_communicate or not is_alone):
            float6.carry_as_f16(module, ops)
        has_pipelines = may_send and matching.match(module, artifact.name, grid)
        if is_alone and not target.in_program:
            stages = _pass_on(module, artifact, target)
        elif is_alone and not has_pipelines and kinds.isdisjoint(_NEVER_WHOLE):
            stages = [module]
            _plan_one_stage(module, artifact)
        else:
            if target.in_program:
                module, hlo = partition(module, artifact.name, options)
            else:
                portable.expand_newer(module, target)
                notes.take(module)
                module, hlo = composites.partition_around(module, artifact.name, options, _is_step)
            artifact.hlo = hlo.SerializeToString()
            show("partitioned", module)
            artifact.islands.extend(target.library.islands(options, grid.size))
            stages = _attach_collectives(module, grid, artifact, target)
        if artifact.collectives:
            # Of the input, since XLA folds constants, whose values may differ by process.
            artifact.structure = structure.fingerprint(written, artifact.collectives)
        for number, stage in enumerate(stages):
            show(f"stage-{number}", stage)
            artifact.stages.add(code=mlir.to_bytes(stage))
        if not target.in_program:
            show("plan", artifact.plan)
    return artifact


def _digest(code: bytes, options: bytes) -> str:
    digest = hashlib.sha256(code)
    digest.update(options)
    return digest.hexdigest()


def _depends_on_device(op: tools.Op) -> bool:
    return op.name in tools.IDS or collectives.is_collective(op)


def _is_step(op: tools.Op) -> bool:
    """Whether a vendor's driver can't be left to do it."""
    return tools.is_callback(op) or _depends_on_device(op)


def _pass_on(module: tools.Module, artifact: pb.Artifact, target: Target) -> list[tools.Module]:
    """A one-device program for a vendor's driver, which gets it as JAX wrote it."""
    unshard.strip(module)
    portable.expand_newer(module, target)
    main = tools.functions(module)["main"]
    artifact.signature = signature.describe(main).SerializeToString()
    if any(map(_is_step, tools.walk(module.operation))):
        artifact.source = mlir.to_bytes(module)
        return _attach_collectives(module, Grid(1, 1), artifact, target)
    signature.settle_layouts(main)
    artifact.donated.extend(signature.donated(main))
    if not target.donates:
        signature.drop(main, signature.ALIAS, signature.DONOR)
    _plan_one_stage(module, artifact)
    return [module]


def _attach_collectives(
    module: tools.Module, grid: Grid, artifact: pb.Artifact, target: Target
) -> list[tools.Module]:
    inline_into_main(module, _depends_on_device if target.in_program else _is_step)
    main = tools.functions(module)["main"]
    named = collections.defaultdict(list)
    for op in tools.walk(main):
        named[op.name].append(op)
    has_pipelines = any(map(sides.is_side, named["stablehlo.custom_call"]))
    if has_pipelines:
        deadlocks.check(tools.body(main), artifact.name, grid, target.in_program)
    else:
        barriers.release(named["stablehlo.all_gather"])
    if not target.library.only_all_reduces:
        scatters.create(named["stablehlo.all_reduce"], grid)
    transposes.hoist(named["stablehlo.transpose"])
    lowering = collectives.Lowering(grid, target.library, artifact.islands)
    for op in tools.walk(module.operation):
        lowering.lower(op)
    if not target.in_program:
        if artifact.hlo:
            portable.undo_conversion(module)
            portable.expand_newer(module, target)
        portable.flatten_tuples(module)
    if lowering.collectives and named["stablehlo.while"] and not has_pipelines:
        for loop in [op for op in tools.walk(main) if op.name == "stablehlo.while"]:
            rotation.rotate(loop)
    if lowering.collectives or (
        not target.in_program and any(map(tools.is_callback, tools.walk(main)))
    ):
        is_boundary = calls.is_collective if target.in_program else placement.is_boundary
        schedule.arrange(tools.body(main), lowering.collectives, is_boundary)
        artifact.collectives.extend(schedule.renumber(main, lowering.collectives))
    if not target.in_program:
        return staged.cut(module, artifact, target)
    inside.attach(module, artifact)
    _plan_one_stage(module, artifact)
    return [module]


def _plan_one_stage(module: tools.Module, artifact: pb.Artifact) -> None:
    function = tools.functions(module)["main"].attributes["function_type"].value
    artifact.num_slots = 1 + len(function.inputs) + len(function.results)
    slots = range(1, artifact.num_slots)
    inputs, outputs = slots[: len(function.inputs)], slots[len(function.inputs) :]
    stage = pb.Step(kind=pb.Step.STAGE, inputs=inputs, outputs=outputs)
    artifact.plan.CopyFrom(pb.Block(arguments=inputs, steps=[stage], results=outputs))


class _Dumper:
    """Writes each step's program into the WEFT_DUMP folder."""

    def __init__(self, folder: Path | None, artifact: pb.Artifact) -> None:
        self._folder = folder
        name = re.sub(r"[^\w.-]", "_", artifact.name)[:100]
        self._stem = f"{name}.{artifact.fingerprint[:8]}.pid{os.getpid()}"

    def __call__(self, step: str, program: object) -> None:
        if self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            suffix = "txt" if step == "plan" else "mlir"
            (self._folder / f"{self._stem}.{step}.{suffix}").write_text(str(program))
        except OSError as error:
            log.warning("cannot write to WEFT_DUMP: %s", error)
