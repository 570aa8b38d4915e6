"""Training steps whose collectives run beside their computation: the order, and the values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arrays import assert_shards, line, run_rows, spread
from compiling import compile_for
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_plugins.weft.compat import mlir
from jax_plugins.weft.compiler import chain, overlap, segments
from jax_plugins.weft.compiler.artifact_pb2 import Step


def layer(x, weights):
    return x + jnp.tanh(x @ weights)


@jax.checkpoint
def gathering(x, share):
    return layer(x, lax.all_gather(share, "x", tiled=True))


def loss(apply, weights, x):
    if isinstance(weights, list | tuple):
        return jnp.mean(functools.reduce(apply, weights, x) ** 2)
    return jnp.mean(lax.scan(lambda y, each: (apply(y, each), None), x, weights)[0] ** 2)


def data_parallel(x, *weights):
    gradients = jax.grad(loss, 1)(lambda y, w: jnp.tanh(y @ w), weights, x)
    return [w - lax.psum(each, "x") for w, each in zip(weights, gradients, strict=True)]


def fsdp(x, *shares):
    return jax.grad(loss, 1)(gathering, shares, x)


def outline(artifact, block=None):
    """The plan, with a collective as its kind, and "+" after one that is in the background."""
    return [
        artifact.collectives[step.index].kind + "+" * step.background
        if step.kind == Step.COLLECTIVE
        else Step.Kind.Name(step.kind)
        for step in (block or artifact.plan).steps
    ]


@pytest.mark.parametrize("in_program", [True, False])
def test_gradients_are_reduced_from_the_last_layer_to_the_first(in_program):
    widths = [512, 520, 528, 536, 544]
    shapes = [(2 * a, b) for a, b in itertools.pairwise(widths)]
    artifact = compile_for(2, data_parallel, (512, 512), *shapes, in_program=in_program)
    wanted = [f"f32[{rows // 2},{columns}]" for rows, columns in reversed(shapes)]
    assert [each.operands for each in artifact.collectives] == wanted
    if not in_program:
        assert outline(artifact)[:8] == ["STAGE", "all-reduce+"] * 4


def test_many_gradients_go_in_few_buckets_and_few_stages():
    artifact = compile_for(2, data_parallel, (4096, 64), *[(128, 64)] * 64)
    assert outline(artifact).count("all-reduce+") == len(artifact.collectives) == 4
    assert artifact.collectives[0].operands.endswith("and 13 more")
    assert outline(artifact).count("STAGE") <= 8


def test_a_step_with_little_to_compute_has_nothing_in_the_background():
    artifact = compile_for(2, data_parallel, (8, 64), *[(128, 64)] * 32)
    assert outline(artifact) == ["STAGE", "all-reduce", "STAGE"]


def test_gathers_start_ahead_of_their_use_but_not_far():
    artifact = compile_for(2, fsdp, (256, 512), *[(512, 512)] * 8)
    under_way, at_stages = [], []
    for step, name in zip(artifact.plan.steps, outline(artifact), strict=True):
        if step.background:
            under_way.append(name)
        elif step.kind == Step.WAIT:
            under_way.pop(0)
        elif step.kind == Step.STAGE:
            at_stages.append(list(under_way))
    gathers = [each.count("all-gather+") for each in at_stages]
    # One more is in use. The backward pass has its gathers ahead too, in spite of the checkpoints.
    assert min(gathers[:14]) == overlap.AHEAD - 1 and max(gathers) <= overlap.AHEAD
    assert 0 < max(each.count("reduce-scatter+") for each in at_stages) <= overlap.AHEAD


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_barrier_still_guards_a_rounding_that_is_gathered(is_tied):
    def gather(x, y):
        narrow = x.astype(jnp.bfloat16)
        narrow, y = (
            lax.optimization_barrier((narrow, y))
            if is_tied
            else (lax.optimization_barrier(narrow), y)
        )
        return lax.all_gather(narrow.astype(jnp.float32), "x", tiled=True), y

    artifact = compile_for(2, gather, (4, 8), (4, 8))
    with mlir.make_ir_context():
        lines = str(mlir.parse(artifact.stages[0].code)).splitlines()
    assert any("optimization_barrier" in each and "bf16" in each for each in lines)


def test_a_scan_gathers_a_turn_ahead_and_reduces_a_turn_behind():
    def step(x, shares):
        return jax.grad(loss, 1)(gathering, shares, x)

    artifact = compile_for(2, step, (256, 512), (16, 256, 512))
    loops = [each.blocks[0] for each in artifact.plan.steps if each.kind == Step.FOR]
    # The computation before the last wait, and what is in the background then.
    for body, wanted in zip(
        loops, [["all-gather+"], ["all-gather+", "reduce-scatter+"]], strict=True
    ):
        names = outline(artifact, body)
        first = names.index("WAIT")
        assert names[first - 1] == "STAGE"
        assert sorted(each for each in names[:first] if each != "STAGE") == wanted
        assert any(each.overwritten for each in body.steps)


def test_the_gradient_of_a_sharded_weight_is_scattered():
    def gradient(x):
        return lax.with_sharding_constraint(
            x.T @ x, NamedSharding(jax.typeof(x).sharding.mesh, P("x"))
        )

    artifact = compile_for(4, gradient, (4096, 256), manual=False)
    assert [each.kind for each in artifact.collectives] == ["reduce-scatter"]


def check_step(mesh, spec, is_scanned):
    def step(weights, x):
        value, gradients = jax.value_and_grad(loss, 1)(jax.checkpoint(layer), weights, x)
        return jax.tree.map(lambda w, each: w - 100 * each, weights, gradients), value

    random = np.random.default_rng(0)
    weights, x = (
        random.normal(0, 0.02, (4, 384, 384)).astype(np.float32),
        random.normal(size=(1536, 384)).astype(np.float32),
    )
    weights, spec = (weights, P(None, *spec)) if is_scanned else (list(weights), spec)
    expected = jax.jit(step)(*jax.device_put((weights, x), jax.local_devices(backend="cpu")[0]))
    shares = jax.tree.map(lambda each: spread(each, mesh, spec), weights)
    program = jax.jit(step, out_shardings=(NamedSharding(mesh, spec), None))
    for actual in [program(shares, spread(x, mesh, P("x"))) for _ in range(2)]:
        jax.tree.map(functools.partial(assert_shards, tolerance=1e-5), actual, expected)


@pytest.mark.on("2+2-shm", "2+2-tcp-xla")
@pytest.mark.parametrize(
    ("shape", "spec", "is_scanned"),
    [((4, 1), P(), False), ((4, 1), P("x"), True), ((2, 2), P("y", "x"), False)],
    ids=["data-parallel", "scanned-fsdp", "fsdp-and-tensor"],
)
def test_a_step_gives_what_stock_jax_does(job, shape, spec, is_scanned):
    job.run(
        lambda: check_step(Mesh(np.reshape(jax.devices(), shape), ("x", "y")), spec, is_scanned)
    )


@pytest.mark.on("2+2-shm")
def test_a_collective_that_could_not_start_runs_at_its_wait(job):
    def check():
        def body(x, matrix):
            return lax.psum(x + 1, "x"), lax.all_gather(x, "x"), matrix @ matrix

        rows = np.arange(4 << 17, dtype=np.float32).reshape(4, -1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(chain, "_NONE", 99)  # It is to follow one that never comes.
            total, gathered, _ = run_rows(body, line(), rows, np.ones((4, 256, 256), np.float32))
        assert_shards(total, np.broadcast_to(rows.sum(0) + 4, rows.shape))
        assert_shards(gathered, np.broadcast_to(rows, (4, *rows.shape)))

    job.run(check)


@pytest.mark.on("2+2-shm")
def test_a_step_never_holds_all_its_gathered_weights(job):
    def temporaries():
        def forward(x, *shares):
            return functools.reduce(gathering, shares, x)

        mapped = jax.shard_map(forward, mesh=line(), in_specs=P("x"), out_specs=P("x"))
        rows = NamedSharding(line(), P("x"))
        shapes = [(64, 1024), *[(1024, 1024)] * 12]
        arguments = [jax.ShapeDtypeStruct(each, np.float32, sharding=rows) for each in shapes]
        return jax.jit(mapped).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert max(job.run(temporaries)) < (overlap.AHEAD + 1.5) * (4 << 20)


@pytest.mark.on("2+2-shm", "2+2-tcp-xla")
@pytest.mark.parametrize("turns", [2, 3, 5])
def test_a_loop_accumulates_and_stacks_as_written(job, turns):
    def body(psum, scan, xs, start):
        def turn(state, x):
            total, last = state
            summed = psum(x.swapaxes(-1, -2) @ x)
            return (total % 7 + summed, total), (psum(x) + last, total)

        return scan(turn, (start, start + 1), xs)

    def plain_scan(turn, state, xs):
        made = []
        for x in xs.swapaxes(0, 1):
            state, y = turn(state, x)
            made.append(y)
        return state, tuple(np.stack(each, 1) for each in zip(*made, strict=True))

    def check():
        xs = np.random.default_rng(0).integers(0, 3, (4, turns, 256, 256)).astype(np.float32)
        actual = run_rows(
            functools.partial(body, lambda x: lax.psum(x, "x"), lax.scan), line(), xs, xs[:, 0]
        )
        wanted = body(lambda x: np.broadcast_to(x.sum(0), x.shape), plain_scan, xs, xs[:, 0])
        jax.tree.map(assert_shards, actual, wanted)

    job.run(check)


@pytest.mark.on("2+2-shm")
def test_a_collective_may_be_in_the_background_at_the_end_of_a_segment(job):
    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(segments, "LONG", 4)
            patch.setattr(segments, "LENGTH", 5)
            check_step(line(), P("x"), is_scanned=False)

    job.run(check)
