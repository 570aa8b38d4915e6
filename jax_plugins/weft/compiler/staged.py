"""The staged way: cuts a program at its collectives into one-device stages and a plan."""

import collections
from collections.abc import Sequence

from jax_plugins.weft.compiler import artifact_pb2 as pb
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler import schedule, signature
from jax_plugins.weft.compiler.ir import Block, Module, Op, Value
from jax_plugins.weft.compiler.stage import build_stage, is_token
from jax_plugins.weft.errors import Unsupported

_CONTROL = {
    "stablehlo.while": pb.Step.WHILE,
    "stablehlo.case": pb.Step.CASE,
    "stablehlo.if": pb.Step.IF,
}
# Cheaper to compute again in each stage than to keep on the device.
_FREE = ("stablehlo.constant", "stablehlo.iota")
_FREE_OF_FREE = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.convert")


def is_boundary(op: Op) -> bool:
    return schedule.is_collective(op) or tools.is_callback(op)


def _delay(rounds: list[schedule.Round], terminator: Op) -> None:
    """Moves each operation to the round that first needs it, if that leaves no more to keep in
    between. An optimizer's arithmetic then fuses with its use, after the gradients are reduced."""
    made = {value for each in rounds for op in each.compute for value in op.results}
    needed = dict.fromkeys(terminator.operands, len(rounds) - 1)
    delayed: list[list[Op]] = [[] for _ in rounds]
    for number in reversed(range(len(rounds))):
        for op in rounds[number].boundaries:
            needed.update(dict.fromkeys(tools.uses(op), number))
        for op in reversed(rounds[number].compute):
            values, results, target = tools.uses(op), list(op.results), number
            is_plain = not len(op.regions) and op.name not in ("stablehlo.custom_call", "func.call")
            kept = sum(tools.byte_size(value) for value in set(values) if value in made)
            if is_plain and all(map(tools.is_tensor, values + results)):
                wanted = [needed[value] for value in results if value in needed]
                if wanted and kept <= sum(map(tools.byte_size, results)):
                    target = min(wanted)
            delayed[target].append(op)
            needed.update({value: min(needed.get(value, target), target) for value in values})
    for each, ops in zip(rounds, delayed, strict=True):
        each.compute = ops[::-1]


class Cutter:
    """`plan` and `stages` are its result. Each value that a step passes on has a slot."""

    def __init__(self, module: Module, name: str) -> None:
        self._name = name
        self._functions = tools.functions(module)
        self._slots: dict[Value, int] = collections.defaultdict(lambda: len(self._slots))
        self._free: dict[Value, Op] = {}
        self.stages: list[Module] = []
        main = self._functions["main"]
        block = tools.body(main)
        arguments, results = signature.read(main)
        for notes in signature.only(arguments + results, signature.LAYOUT):
            if notes and notes[signature.LAYOUT].value not in ("default", "auto"):
                _check_row_major(notes[signature.LAYOUT].value)
        donation = signature.only(arguments, signature.ALIAS, signature.DONOR)
        self.donated = [position for position, notes in enumerate(donation) if notes]
        self._donated = {block.arguments[position] for position in self.donated}
        ids = self._take_ids(main)
        self.plan = self._cut(block, ids)

    def _take_ids(self, main: Op) -> list[Value]:
        """Makes the device's ids two more arguments, which the plan's first step fills."""
        uses = [op for op in tools.walk(main) if op.name in tools.IDS]
        ids = tools.extend_signature(main, [tools.tensor([], "u32")] * 2) if uses else []
        for op in uses:
            tools.replace(op, [ids[tools.IDS.index(op.name)]])
        return ids

    def _step(
        self, kind: "pb.Step.Kind", index: int, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> pb.Step:
        for value in (*inputs, *outputs):
            if not tools.is_tensor(value) and not is_token(value):
                raise Unsupported(f"a value of type {value.type} cannot pass between stages")
        return pb.Step(
            kind=kind,
            index=index,
            inputs=[self._slots[value] for value in inputs],
            outputs=[self._slots[value] for value in outputs],
            output_types=[
                pb.Type(element=tools.element(value).name, dimensions=tools.shape(value))
                for value in outputs
            ],
        )

    def _cut(self, block: Block, ids: Sequence[Value] = ()) -> pb.Block:
        terminator = tools.operations(block)[-1]
        rounds = schedule.rounds(block, is_boundary)
        _delay(rounds, terminator)
        for each in rounds:
            for op in each.compute:
                is_free = op.name in _FREE_OF_FREE and op.operands[0] in self._free
                if is_free or op.name in _FREE:
                    self._free[op.results[0]] = op

        # A value is read last by the round in which it maps to the largest number here.
        last_read = dict.fromkeys(terminator.operands, len(rounds))
        escapes = set(terminator.operands)
        for number, each in enumerate(rounds):
            for op in each.compute + each.boundaries:
                late = op in each.boundaries
                for value in tools.uses(op):
                    last_read[value] = max(last_read.get(value, 0), number + late)
                    if late:
                        escapes.add(value)

        steps = [self._step(pb.Step.IDS, 0, [], ids)] if ids else []
        for number, each in enumerate(rounds):
            direct = [value for op in each.boundaries for value in op.operands]
            if each is rounds[-1]:
                direct = list(terminator.operands)
            steps += self._stage(each.compute, direct, number, last_read, escapes)
            steps += [self._boundary(op) for op in each.boundaries]
        own = list(block.arguments)[: len(block.arguments) - len(ids)]
        plan = pb.Block(
            arguments=[self._slots[value] for value in own],
            steps=steps,
            results=[self._slots[value] for value in terminator.operands],
        )
        _mark_dead(plan)
        return plan

    def _stage(
        self,
        compute: list[Op],
        direct: list[Value],
        number: int,
        last_read: dict[Value, int],
        escapes: set[Value],
    ) -> list[pb.Step]:
        """`direct` is what the next steps read. It must make the constants among those."""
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
            is_unused = op.name == "stablehlo.tuple" and op.results[0] not in last_read
            if not is_unused and (len(op.results) != 1 or op.results[0] not in self._free):
                add(op)
        constants = [value for value in dict.fromkeys(direct) if value in self._free]
        for value in constants:
            make_free(value)
        outputs = constants + [
            value
            for value in made
            if last_read.get(value, 0) > number and value not in self._free and not is_token(value)
        ]
        has_effect = any(op.name == "stablehlo.custom_call" for op in ops)
        if not outputs and not has_effect:
            return []

        # A donated argument can be overwritten by the last stage to read it, if only stages do.
        aliases: dict[int, int] = {}
        room: dict[str, list[int]] = collections.defaultdict(list)
        for position, value in enumerate(outputs):
            room[str(value.type)].append(position)
        for position, value in enumerate(inputs):
            is_spent = (
                value in self._donated and value not in escapes and last_read[value] == number
            )
            if is_spent and room[str(value.type)]:
                aliases[position] = room[str(value.type)].pop(0)

        name = f"{self._name}_stage_{len(self.stages)}"
        self.stages.append(build_stage(name, ops, list(inputs), outputs, aliases, self._functions))
        return [self._step(pb.Step.STAGE, len(self.stages) - 1, list(inputs), outputs)]

    def _boundary(self, op: Op) -> pb.Step:
        inputs, outputs = list(op.operands), list(op.results)
        if op.name not in _CONTROL:
            kind = pb.Step.CALLBACK if tools.is_callback(op) else pb.Step.COLLECTIVE
            return self._step(kind, tools.config_index(op), inputs, outputs)
        step = self._step(_CONTROL[op.name], 0, inputs, outputs)
        # Nothing inside may overwrite an argument: it may run again.
        donated, self._donated = self._donated, set()
        step.blocks.extend(self._cut(block) for block in tools.blocks(op))
        self._donated = donated
        return step


def _check_row_major(layout: str) -> None:
    order = [int(axis) for axis in layout.strip("{}").partition(":")[0].split(",") if axis]
    if order != sorted(order, reverse=True) or "T(" in layout:
        raise Unsupported(f"the layout {layout} is not supported with a vendor driver")


def _reads(step: pb.Step) -> set[int]:
    slots = set(step.inputs)
    for block in step.blocks:
        slots.update(block.results, *map(_reads, block.steps))
    return slots


def _mark_dead(block: pb.Block) -> None:
    """Frees each slot that this block fills after the last step that reads it."""
    own = {*block.arguments, *(slot for step in block.steps for slot in step.outputs)}
    live = set(block.results)
    for step in reversed(block.steps):
        touched = (_reads(step) | set(step.outputs)) & own
        step.dead.extend(sorted(touched - live))
        live = (live | touched) - set(step.outputs)
