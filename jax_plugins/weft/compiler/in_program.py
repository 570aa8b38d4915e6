"""The in-program way: collectives stay in the program, as calls into the native library.

`main` gets more arguments: the device's ids, and the chain, which tells a call which launch it is
part of. So one executable serves every device.
"""

from jax_plugins.weft.compat.mlir import ir, stablehlo
from jax_plugins.weft.compiler import chain, decoy, segments
from jax_plugins.weft.compiler import ir as tools
from jax_plugins.weft.compiler.artifact_pb2 import Artifact
from jax_plugins.weft.compiler.calls import contains, is_collective, is_wait
from jax_plugins.weft.compiler.ir import Module, Op, Value


def attach(module: Module, artifact: Artifact) -> None:
    main = tools.functions(module)["main"]
    artifact.constants.extend(tools.take_ids(main))  # type: ignore[arg-type]
    if artifact.collectives or artifact.num_replicas * artifact.num_partitions > 1:
        artifact.constants.append(Artifact.FALSE)
        [never] = tools.extend_signature(main, [tools.tensor([], "pred")])
        decoy.add(module, never, artifact)
    if not artifact.collectives:
        return
    [start] = tools.extend_signature(main, [tools.tensor([2], "u32")])
    for op in tools.walk(main):
        if op.name == "stablehlo.while" and any(
            contains(each, is_collective) for each in tools.operations(tools.body(op))
        ):
            with op.location:
                _hoist_condition(op)
    end = chain.thread(tools.body(main), start, list(artifact.collectives))
    # Nothing makes XLA run a call with no results before the last one, so it might yet fail.
    artifact.reports_success = not any(map(_may_run_late, tools.walk(module.operation)))
    if artifact.reports_success:
        chain.report_success(tools.body(main), end)
    if len(artifact.collectives) > segments.LONG:
        segments.cut(module)


def _may_run_late(op: Op) -> bool:
    is_own = is_collective(op) or is_wait(op) or tools.call_target(op) == tools.UNREACHABLE
    return tools.is_callback(op) or (tools.has_effect(op) and not is_own)


def _hoist_condition(loop: Op) -> None:
    """A condition can't hand the chain on. So compute it before the loop and at the end of the
    body, and carry its value."""

    def condition_before(place: Op, values: list[Value]) -> Value:
        copy = loop.clone(ip=ir.InsertionPoint(loop)).operation
        [result] = tools.splice(tools.body(copy), values, place)
        copy.erase()
        return result

    body = tools.blocks(loop)[1]
    terminator = tools.operations(body)[-1]
    operands = [*loop.operands, condition_before(loop, list(loop.operands))]
    carried = [*terminator.operands, condition_before(terminator, list(terminator.operands))]
    with ir.InsertionPoint(terminator):
        stablehlo.return_(carried)
    terminator.erase()
    types = [each.type for each in operands]
    with ir.InsertionPoint(loop):
        wider = ir.Operation.create(loop.name, types, operands, tools.attributes(loop), regions=2)
    condition = wider.regions[0].blocks.append(*types)
    with ir.InsertionPoint(condition):
        stablehlo.return_([condition.arguments[len(types) - 1]])
    body.add_argument(types[-1], loop.location)
    body.append_to(wider.regions[1])
    tools.replace(loop, wider.results[:-1])
