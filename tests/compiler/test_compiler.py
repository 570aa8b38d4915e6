"""What the compiler makes of a program. None of it is run."""

import re
import threading

import jax
import jax.numpy as jnp
import psutil
import pytest
from compiling import compile_for
from jax import lax

from jax_plugins.weft.compat import mlir
from jax_plugins.weft.compiler.artifact_pb2 import Step


def stage_texts(artifact):
    with mlir.make_ir_context():
        return [str(mlir.parse(stage.code)) for stage in artifact.stages]


def kinds(block):
    return [Step.Kind.Name(step.kind) for step in block.steps]


def test_stages_are_portable():
    def program(x):
        x = lax.fori_loop(0, 3, lambda _, y: jnp.roll(y, 1, 0) @ (y.T @ y), x)
        return lax.top_k(lax.erf(x) + jnp.arcsin(x) + jnp.sinh(x), 2), jnp.sort(x, 0), x[1:].sum()

    text = "\n".join(stage_texts(compile_for(4, program, (8, 8), manual=False)))
    assert set(re.findall(r"\b([a-z]+)\.[a-z_]{2,}", text)) <= {"stablehlo", "chlo", "func"}
    assert not re.search("all_|collective|partition_id|replica_id|custom_call|shard", text)


def test_independent_collectives_share_a_boundary():
    def program(x, y, z):
        return lax.psum(x * 2, "x") + 1, lax.pmax(y * 3, "x") + 1, lax.all_gather(z * 4, "x") + 1

    artifact = compile_for(2, program, *[(2, 1 << 15)] * 3)
    assert kinds(artifact.plan) == ["STAGE", "FETCH", *["COLLECTIVE"] * 3, "STAGE"]


def test_a_loop_with_no_collective_stays_on_the_device():
    def program(x):
        x = lax.fori_loop(0, 100, lambda _, y: jnp.sin(y), x)
        return lax.fori_loop(0, 100, lambda _, y: lax.psum(y, "x"), x)

    assert kinds(compile_for(2, program, (2,)).plan).count("FOR") == 1


def test_small_all_reduces_are_combined():
    def program(*values):
        return [lax.psum(value * 2, "x") for value in values]

    artifact = compile_for(2, program, *[(2, n + 1) for n in range(10)], in_program=True)
    assert [each.kind for each in artifact.collectives] == ["all-reduce"]


def test_a_gradient_is_transposed_before_it_is_summed():
    def program(x, y):
        return lax.psum(x @ y, "x").T

    [stage] = stage_texts(compile_for(2, program, (6, 4), (8, 5)))
    assert re.search(r"dot.*\n.*transpose.*-> tensor<5x3xf32>", stage)


@pytest.mark.parametrize("in_program", [True, False])
def test_a_thousand_partitions_need_no_threads(in_program):
    compile_for(2, lambda x: x.T @ x, (2, 4), manual=False)
    before, most, done = psutil.Process().num_threads(), 0, threading.Event()

    def watch():
        nonlocal most
        while not done.wait(0.002):
            most = max(most, psutil.Process().num_threads())

    watcher = threading.Thread(target=watch)
    watcher.start()
    artifact = compile_for(1024, lambda x: x.T @ x, (1024, 4), in_program=in_program, manual=False)
    done.set()
    watcher.join()
    [collective] = artifact.collectives
    assert list(collective.groups[0].members) == list(range(1024))
    assert 0 < most < before + 16


def test_each_step_is_dumped(tmp_path):
    compile_for(2, lambda x: lax.psum(x * 2, "x") + 1, (2,), dump=tmp_path / "dump")
    steps = {path.name.split(".", 3)[3] for path in (tmp_path / "dump").iterdir()}
    assert steps == {"input.mlir", "partitioned.mlir", "stage-0.mlir", "stage-1.mlir", "plan.txt"}


def steps_of(block):
    for step in block.steps:
        yield step
        for inner in step.blocks:
            yield from steps_of(inner)


def effect(x):
    jax.ffi.ffi_call("an_effect", (), has_side_effect=True)(x)


@pytest.mark.parametrize(
    "around",
    [
        lambda x: lax.cond(x[0] > 0, effect, lambda _: None, x),
        lambda x: lax.fori_loop(0, 3, lambda _, none: effect(x), None),
        lambda x: lax.fori_loop(
            0, 3, lambda i, _: lax.cond(i > 1, effect, lambda _: None, x), None
        ),
        jax.jit(effect),
    ],
    ids=["branch", "loop", "both", "call"],
)
def test_an_effect_with_no_result_is_kept(around):
    def program(x):
        total = lax.psum(x, "x")
        around(total)
        return total

    assert "an_effect" in "".join(stage_texts(compile_for(2, program, (2,))))


def test_no_two_steps_fill_one_slot():
    def program(x):
        def inner(_, y):
            return lax.cond(y[0] > 0, lambda: lax.psum(jnp.ones(1), "x"), lambda: jnp.ones(1))

        return lax.fori_loop(0, 3, lambda _, y: lax.fori_loop(0, 3, inner, y), x), jnp.ones(1)

    filled = [
        slot for step in steps_of(compile_for(2, program, (2,)).plan) for slot in step.outputs
    ]
    assert len(set(filled)) == len(filled) > 3


def test_work_that_a_large_collective_does_not_need_runs_beside_it():
    def program(x, matrix):
        return lax.psum(x * 2, "x") + 1, matrix @ matrix

    plan = compile_for(2, program, (2 << 18,), (512, 256)).plan
    assert kinds(plan) == ["STAGE", "COLLECTIVE", "STAGE", "WAIT", "STAGE"]
    assert [step.background for step in plan.steps] == [False, True, False, False, False]


def test_a_program_with_no_collective_is_one_stage():
    plan = compile_for(2, lambda x, y: (y, x + 1, y, jnp.ones(1)), (2,), (2,)).plan
    [stage] = plan.steps
    assert (stage.inputs, stage.outputs) == (plan.arguments, plan.results)
