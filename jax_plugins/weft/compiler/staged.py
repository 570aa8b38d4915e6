"""The staged way: cuts a program at its collectives into one-device stages and a plan."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from jax_plugins.weft.compiler import artifact_pb2 as pb
from jax_plugins.weft.compiler import calls, counting, placement, signature
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.ir import Block, Module, Op, Value
from jax_plugins.weft.compiler.stage import build_stage, digest, is_token, may_have_effect
from jax_plugins.weft.compiler.target import Target
from jax_plugins.weft.errors import Unsupported

_CONTROL = {
    "stablehlo.while": pb.Step.WHILE,
    "stablehlo.case": pb.Step.CASE,
    "stablehlo.if": pb.Step.IF,
}
# Cheaper to compute again in each stage than to keep on the device.
_FREE = ("stablehlo.constant", "stablehlo.iota")
_FREE_OF_FREE = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.convert")
_TOKEN_SLOT = 0
# From this size, a round's copies are worth doing while its other collectives are on the links.
_LARGE_ROUND = 1 << 20


def cut(module: Module, artifact: pb.Artifact, target: Target) -> list[Module]:
    """Fills in the artifact's plan, and returns the stages. No two of those are equal."""
    main = tools.functions(module)["main"]
    signature.settle_layouts(main)
    artifact.constants.extend(tools.take_ids(main))  # type: ignore[arg-type]
    block = tools.body(main)
    meant, returned = signature.donated(main), tools.operations(block)[-1].operands
    artifact.donated.extend(meant)
    donated = {
        block.arguments[position]: None if result is None else returned[result]
        for position, result in meant.items()
        if target.donates
    }
    cutter = _Cutter(module, artifact, target.donates)
    artifact.plan.CopyFrom(cutter.whole(block, donated) or cutter.block(block, donated))
    artifact.num_slots = cutter.num_slots
    return cutter.stages


@dataclasses.dataclass
class _Reads:
    """How long a block needs each of its values."""

    last: dict[Value, int]
    """The number of the last round whose stage reads it, or 1 more if its boundaries do."""
    outside_stages: set[Value]


class _Cutter:
    def __init__(self, module: Module, artifact: pb.Artifact, donates: bool) -> None:
        self._donates = donates
        self._name, self._collectives = artifact.name, artifact.collectives
        self._functions = tools.functions(module)
        self._arguments = set(tools.body(self._functions["main"]).arguments)
        # A block has slots of its own even for a constant of an outer one, since it empties them.
        self._slots: collections.ChainMap[Value, int] = collections.ChainMap()
        self._free: dict[Value, Op] = {}
        self._counts: dict[Op, counting.Count] = {}
        self._numbers: dict[str, int] = {}
        self.num_slots = _TOKEN_SLOT + 1
        self.stages: list[Module] = []

    def _read(self, values: Sequence[Value]) -> list[int]:
        _check_passable(values)
        return [_TOKEN_SLOT if is_token(value) else self._slots[value] for value in values]

    def _fill(self, values: Sequence[Value]) -> list[int]:
        _check_passable(values)
        slots = list(range(self.num_slots, self.num_slots + len(values)))
        self.num_slots += len(values)
        self._slots.update(zip(values, slots, strict=True))
        return slots

    def _step(
        self, kind: "pb.Step.Kind", index: int, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> pb.Step:
        step = pb.Step(kind=kind, index=index, inputs=self._read(inputs))
        step.outputs.extend(self._fill(outputs))
        for value in outputs:
            step.output_types.add(element=tools.element(value).pjrt, dimensions=tools.shape(value))
        return step

    def whole(self, block: Block, donated: dict[Value, Value | None]) -> pb.Block | None:
        """A program with nothing to cut at is one stage, to which a launch is simply passed on."""
        *ops, terminator = tools.operations(block)
        inputs, outputs = list(block.arguments), list(terminator.operands)
        if not all(map(tools.is_tensor, inputs + outputs)):
            return None
        if any(calls.contains(op, placement.is_boundary) for op in ops):
            return None
        arguments = self._fill(inputs)
        used = [op for op in ops if op.name != "stablehlo.tuple" or list(op.result.uses)]
        step = self._add_stage(used, inputs, outputs, donated)
        return pb.Block(arguments=arguments, steps=[step], results=step.outputs)

    def block(self, block: Block, donated: dict[Value, Value | None]) -> pb.Block:
        """`donated` has the arguments to overwrite, each with the result meant for it."""
        self._slots = self._slots.new_child()
        for op in tools.operations(block):
            is_step = op.name == "stablehlo.while" and calls.contains(op, placement.is_boundary)
            if is_step and (count := counting.take_over(op)):
                self._counts[op] = count
        results = list(tools.operations(block)[-1].operands)
        rounds = placement.place(block)
        for op in (op for each in rounds for op in each.compute):
            if op.name in _FREE or (op.name in _FREE_OF_FREE and op.operands[0] in self._free):
                self._free[op.results[0]] = op
        reads = _find_reads(rounds, results)

        plan = pb.Block(arguments=self._fill(list(block.arguments)))
        for number, each in enumerate(rounds):
            direct = [value for op in each.boundaries for value in self._inputs(op)]
            direct = direct if each.boundaries else results
            plan.steps.extend(self._stage(each.compute, direct, number, reads, donated))
            for _, ops in itertools.groupby(each.boundaries, _phase):
                plan.steps.extend(self._boundaries(list(ops)))
        plan.results.extend(self._read(results))
        _mark_dead(plan)
        self._slots = self._slots.parents
        return plan

    def _boundaries(self, ops: list[Op]) -> list[pb.Step]:
        """A library gets its collectives as one group. All copies to the host start before the
        first of weft's, and if they are large, each copy back starts after its own."""
        lent = list(filter(self._is_for_library, ops))
        ops = [op for op in ops if op not in lent]
        collectives = list(filter(calls.is_collective, ops))
        is_large = len(collectives) > 1 and sum(map(calls.size, collectives)) >= _LARGE_ROUND
        steps = []
        if lent:
            inputs, outputs = [op.operands[0] for op in lent], [op.result for op in lent]
            steps.append(self._step(pb.Step.LIBRARY, 0, inputs, outputs))
            steps[-1].collectives.extend(map(tools.config_index, lent))
        if len(collectives) > 1 and not is_large:
            operands = dict.fromkeys(value for op in collectives for value in op.operands)
            steps.append(self._step(pb.Step.FETCH, 0, list(operands), []))
        for op in ops:
            steps.append(step := self._boundary(op))
            step.background = calls.is_background(op) or (is_large and calls.is_collective(op))
        return steps

    def _is_for_library(self, op: Op) -> bool:
        return calls.is_collective(op) and bool(self._collectives[tools.config_index(op)].teams)

    def _inputs(self, op: Op) -> list[Value]:
        count = self._counts.get(op)
        return [*op.operands, count.limit] if count else list(op.operands)

    def _stage(
        self,
        compute: list[Op],
        direct: list[Value],
        number: int,
        reads: _Reads,
        donated: dict[Value, Value | None],
    ) -> list[pb.Step]:
        """`direct` is what the next steps read. It must make the constants among those."""
        steps = []
        constants = []
        for value in dict.fromkeys(direct):
            if (literal := counting.literal(value)) is not None:
                steps.append(self._step(pb.Step.CONSTANT, 0, [], [value]))
                steps[-1].number = literal
            elif value in self._free:
                constants.append(value)

        ops: list[Op] = []
        made: dict[Value, None] = {}
        inputs: dict[Value, None] = {}

        def add(op: Op) -> None:
            for value in tools.uses(op):
                if value in self._free:
                    make_free(value)
                elif value not in made and not is_token(value):
                    inputs[value] = None
            ops.append(op)
            made.update(dict.fromkeys(op.results))

        def make_free(value: Value) -> None:
            if value not in made:
                add(self._free[value])

        for op in compute:
            is_unused = op.name == "stablehlo.tuple" and op.results[0] not in reads.last
            if not is_unused and (len(op.results) != 1 or op.results[0] not in self._free):
                add(op)
        for value in constants:
            make_free(value)
        outputs = constants + [
            value
            for value in made
            if reads.last.get(value, 0) > number and value not in self._free and not is_token(value)
        ]
        if not outputs and not any(may_have_effect(op, self._functions) for op in ops):
            return steps

        def is_spent(value: Value) -> bool:
            return value not in reads.outside_stages and reads.last.get(value) == number

        # A donated argument can be overwritten by the last stage to read it, if only stages do.
        spent = {value: donated[value] for value in inputs if value in donated and is_spent(value)}
        own = self._slots.maps[0]
        updated = {
            value: result
            for value, result in (_updated(ops, outputs) if self._donates else {}).items()
            if value in inputs and value in own and value not in self._arguments and is_spent(value)
        }
        step = self._add_stage(ops, list(inputs), outputs, spent | updated)
        step.overwritten.extend(at for at, value in enumerate(inputs) if value in updated)
        return [*steps, step]

    def _add_stage(
        self,
        ops: list[Op],
        inputs: list[Value],
        outputs: list[Value],
        spent: dict[Value, Value | None],
    ) -> pb.Step:
        aliases = _find_aliases(inputs, outputs, spent)
        stage = build_stage(ops, inputs, outputs, aliases, self._functions)
        if (key := digest(stage)) not in self._numbers:
            self._numbers[key] = len(self.stages)
            tools.rename(stage.operation, f"{self._name}_stage_{key[:8]}")
            self.stages.append(stage)
        return self._step(pb.Step.STAGE, self._numbers[key], inputs, outputs)

    def _boundary(self, op: Op) -> pb.Step:
        inputs, outputs = self._inputs(op), list(op.results)
        if calls.is_wait(op):
            return self._step(pb.Step.WAIT, 0, inputs, outputs)
        if op.name not in _CONTROL:
            kind = pb.Step.CALLBACK if tools.is_callback(op) else pb.Step.COLLECTIVE
            return self._step(kind, tools.config_index(op), inputs, outputs)
        step, blocks = self._step(_CONTROL[op.name], 0, inputs, outputs), tools.blocks(op)
        if count := self._counts.get(op):
            step.kind, step.index, step.number = pb.Step.FOR, count.position, count.step
            step.comparison = pb.Step.Comparison.Value(count.comparison)  # type: ignore[assignment]
            blocks = blocks[1:]
        # Nothing inside may overwrite an argument: it may run again.
        step.blocks.extend(self.block(block, {}) for block in blocks)
        return step


def _phase(op: Op) -> tuple[bool, bool]:
    return calls.is_wait(op), calls.is_background(op)


def _updated(ops: list[Op], outputs: list[Value]) -> dict[Value, Value]:
    """The large arrays of which a stage only writes a part, as `lax.scan` stacks its results. Each
    has the output that it becomes."""
    found, kept = {}, set(outputs)
    for op in ops:
        is_update = op.name == "stablehlo.dynamic_update_slice"
        if is_update and tools.byte_size(op.result) > calls.SMALL_BYTES and op.result in kept:
            found[op.operands[0]] = op.result
    return found


def _check_passable(values: Sequence[Value]) -> None:
    for value in values:
        if not tools.is_tensor(value) and not is_token(value):
            raise Unsupported(f"a value of type {value.type} cannot pass between stages")


def _find_reads(rounds: list[placement.Round], results: list[Value]) -> _Reads:
    reads = _Reads(dict.fromkeys(results, len(rounds)), set(results))
    for number, each in enumerate(rounds):
        for ops, is_late in (each.compute, False), (each.boundaries, True):
            for value in (value for op in ops for value in tools.uses(op)):
                reads.last[value] = max(reads.last.get(value, 0), number + is_late)
                if is_late:
                    reads.outside_stages.add(value)
    return reads


def _find_aliases(
    inputs: list[Value], outputs: list[Value], spent: dict[Value, Value | None]
) -> dict[int, int]:
    """Gives each spent input an output of its type: the one meant for it, or else any."""
    room: dict[str, dict[int, Value]] = collections.defaultdict(dict)
    for position, value in enumerate(outputs):
        room[str(value.type)][position] = value
    aliases: dict[int, int] = {}
    for only_meant in (True, False):
        for position, value in enumerate(inputs):
            if value not in spent or position in aliases:
                continue
            free, meant = room[str(value.type)], spent[value]
            fitting = (
                at
                for at, output in free.items()
                if not only_meant or (meant is not None and output == meant)
            )
            if (found := next(fitting, None)) is not None:
                aliases[position] = found
                del free[found]
    return aliases


def _slots_read_inside(step: pb.Step) -> set[int]:
    slots: set[int] = set()
    for block in step.blocks:
        slots.update(block.results, *map(_slots_read, block.steps))
    return slots


def _slots_read(step: pb.Step) -> set[int]:
    return _slots_read_inside(step).union(step.inputs)


def _mark_dead(block: pb.Block) -> None:
    """Empties each slot that this block fills after the last step that reads it."""
    own = {*block.arguments, *(slot for step in block.steps for slot in step.outputs)}
    live, dead = set(block.results), set[int]()
    for step in reversed(block.steps):
        touched = (_slots_read(step) | set(step.outputs)) & own
        step.dead.extend(sorted(touched - live))
        dead.update(step.dead)
        if step.blocks or step.overwritten:
            step.taken.extend(sorted(set(step.dead) & set(step.inputs) - _slots_read_inside(step)))
        live |= touched
    block.leftovers.extend(sorted(own - dead))
