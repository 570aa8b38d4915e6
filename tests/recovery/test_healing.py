"""catch_up, and the example that uses it."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arrays import line, spread
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from jobs import Failure
from test_reuse import both_drivers, builtin, counting

from jax_plugins import weft
from jax_plugins.weft.compat import clients
from jax_plugins.weft.healing import catch_up, prepare_catch_up

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "train_through_losses.py"


def awkward(seed):
    """A tree whose every bit depends on the seed."""
    noise = np.random.default_rng(seed).integers(256, size=48, dtype=np.uint8)
    nan = np.uint64(0x7FF4000000000001 + seed).view(np.float64)
    old_mesh, device = line(jax.devices()[::-1]), jax.local_devices()[-1]
    with jax.enable_x64(True):
        wide = jax.device_put(noise.view(np.float64))
    return {
        "floats": np.uint32([0x7FA00001 + seed, 0x80000000, 1]).view(np.float32),
        "noise": [noise.view(each) for each in (jnp.bfloat16, np.int8, np.complex64)],
        "bools": noise > 127,
        "nibbles": (noise % 8).astype(jnp.int4),
        "strided": noise.view(np.int32).reshape(3, 4).T,
        "numpy64": (noise.view(np.int64).reshape(2, 3).T, nan, np.zeros((0, 2))),
        "jax64": wide,
        "old": spread(noise.view(np.float32), old_mesh, P()),
        "single": jax.device_put(noise, device),
        "pinned": jax.device_put(noise, clients.sharding(device, memory_kind="pinned_host")),
        "key": jax.random.wrap_key_data(noise.view(np.uint32).reshape(6, 2)),
        "rbg": jax.random.wrap_key_data(noise.view(np.uint32)[:4], impl="rbg"),
        "weak": jax.device_put(seed + 0.5),
        "scalars": [seed == 1, -(2**70) - seed, float(nan), -0.0, complex(seed, -0.0)],
        "nothing": (None, np.zeros((0, 3), np.float32), np.float32(seed)),
    }


def bits(leaf):
    if isinstance(leaf, int):
        return type(leaf), leaf
    if type(leaf) in (float, complex):
        return type(leaf), np.array(leaf).tobytes()
    about = str(leaf.dtype), leaf.shape, getattr(leaf, "weak_type", False)
    if not isinstance(leaf, jax.Array):
        return about, {leaf.tobytes()}
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return about, {np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}


def assert_same(actual, expected, devices):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert list(map(bits, jax.tree.leaves(actual))) == list(map(bits, jax.tree.leaves(expected)))
    for leaf in jax.tree.leaves(actual):
        if isinstance(leaf, jax.Array):
            assert leaf.is_fully_replicated and leaf.sharding.device_set == set(devices)
        elif isinstance(leaf, np.ndarray):
            assert leaf.dtype in (np.float64, np.int64)


def bytes_sent():
    return sum(link["bytes_sent"] for rank in weft.status()["ranks"] for link in rank["links"])


@both_drivers
@pytest.mark.parametrize(
    ("ids", "progress", "source"),
    [
        (range(6), [2**32, 2**32 + 1, -1], 1),
        ([5, 0, 1], [3, None, 4], 2),
        ([2, 4], [None, 9, 0], 1),
        ([3], [None, 2, None], 1),
    ],
)
def test_all_get_the_bits_of_the_most_advanced(job, ids, progress, source):
    def program():
        rank, devices = jax.process_index(), [jax.devices()[i] for i in ids]
        if progress[rank] is None:
            return
        mine = awkward(rank)
        prepare_catch_up(devices)
        everyone = Mesh(jax.devices(), ("all",), axis_types=(AxisType.Explicit,))
        with counting() as counts, jax.set_mesh(everyone):
            tree, reached = catch_up(mine, progress[rank], devices)
            again, _ = catch_up(tree, reached, devices)
        assert reached == progress[source] and not counts
        assert_same(tree, awkward(source), devices)
        assert tree["pinned"].sharding.memory_kind == "pinned_host"
        assert all(a is b for a, b in zip(*map(jax.tree.leaves, (tree, again)), strict=True))
        assert jax.tree.map(bits, mine) == jax.tree.map(bits, awkward(rank))

    job.run(program)


@builtin
def test_the_first_among_equals_heals(job):
    def program():
        rank = jax.process_index()
        return catch_up(rank, min(rank, 1), jax.devices())

    assert job.run(program) == [(1, 1), (1, 1), (2, 1)]


@builtin
def test_a_loss_needs_no_compile_and_moves_no_leaf(job):
    def program():
        jax.clear_caches()
        rank, large = jax.process_index(), np.arange(1 << 18, dtype=np.float32)
        with counting() as counts:
            prepare_catch_up(jax.devices()[:4])
            tree, _ = catch_up({"large": large}, 5, jax.devices())
            counts.clear()
            before = bytes_sent()
            if rank != 0:
                tree, _ = catch_up(tree, 5, jax.devices()[2:])
                assert_same(tree, {"large": large}, jax.devices()[2:])
        assert not counts and bytes_sent() - before < 4096

    job.run(program)


@builtin
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_step_is_traced_once_and_a_newcomer_takes_the_others_types(job, kind):
    def program():
        traces = []
        mesh = Mesh(np.reshape(jax.devices(), (2, 3)), ("a", "b"), axis_types=(kind, kind))
        smaller = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"), axis_types=(kind, kind))

        @jax.jit
        def step(tree):
            traces.append(1)
            return {
                **jax.tree.map(lambda x: x + 1, {**tree, "key": None}),
                "key": jax.random.fold_in(tree["key"], 1),
            }

        def initial():
            return {"count": 0, "wide": np.zeros((2, 2)), "key": jax.random.key(0)}

        tree, done = initial(), 0
        if jax.process_index() < 2:
            tree, done = step(catch_up(tree, done, smaller)[0]), 1
        traces.clear()
        with jax.set_mesh(mesh):
            for _ in range(3):
                tree, done = catch_up(tree, done, mesh)
                assert all(leaf.sharding.mesh == mesh for leaf in jax.tree.leaves(tree))
                tree, done = step(tree), done + 1
        assert len(traces) == 1 and tree["count"].weak_type
        return int(tree["count"]), done, np.asarray(tree["wide"]).sum()

    assert job.run(program) == [(4, 4, 16)] * 3


@builtin
def test_whatever_the_program_has_switched_off(job):
    def program():
        tree = awkward(jax.process_index())
        mesh = Mesh(jax.devices(), ("never_seen",))
        with jax.disable_jit(), jax.transfer_guard("disallow"):
            tree, _ = catch_up(tree, jax.process_index(), mesh)
        assert_same(tree, awkward(2), jax.devices())
        assert type(tree["numpy64"][1]) is np.float64

    job.run(program)


@builtin
def test_static_fields_must_agree(job):
    def program(rates):
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class State:
            value: int
            rate: float = dataclasses.field(metadata={"static": True})
            apply: object = dataclasses.field(metadata={"static": True})

        me = jax.process_index()
        return catch_up(State(me, rates[me], lambda: None), me, jax.devices())[0].value

    assert job.run(program, [0.5] * 3) == [2] * 3
    for outcome in job.attempt(program, [0.5, 0.5, 0.25]):
        assert "[0.5, ...], and process 2 has State(1) with [0.25, ...]" in outcome.text


@builtin
def test_a_tree_from_a_failed_launch_is_healed_but_never_from_an_older_one(job):
    def program(failing, progresses):
        def produce():
            if jax.process_index() in failing:
                raise OSError("no disk")
            return np.float32(7)

        def step(x):
            return x + jax.pure_callback(produce, jax.ShapeDtypeStruct((), np.float32))

        me = jax.process_index()
        tree, progress = catch_up(jax.jit(step)(np.float32(1)), progresses[me], jax.devices())
        return float(tree), progress

    assert job.run(program, [0, 2], [3, 3, 3]) == [(8, 3)] * 3
    for failing, progresses in [([0], [3, 0, 0]), ([0, 1, 2], [3, 3, 3])]:
        [text] = {each.text for each in job.attempt(program, failing, progresses)}
        assert "in process 0, the tree comes from a launch that failed" in text
        assert "no disk" in text


@builtin
def test_a_newcomers_placeholder_takes_any_kind_of_number(job):
    def program():
        stepped = [0.5, jnp.float32(1.5), np.float64(2.5), 3]
        tree = stepped if jax.process_index() == 1 else [0, 0, False, jnp.float32(0)]
        tree, _ = catch_up(tree, int(tree is stepped), jax.devices())
        return [(float(leaf), str(np.asarray(leaf).dtype)) for leaf in tree]

    expected = [(0.5, "float64"), (1.5, "float32"), (2.5, "float64"), (3, "int64")]
    assert job.run(program) == [expected] * 3


def deleted():
    array = jax.device_put(np.zeros(6, np.float32))
    array.delete()
    return {"a": [array]}


FAULTS = {
    "not fully replicated": lambda: {"a": [spread(np.zeros(6, np.float32), line(), P("x"))]},
    "tree['a'][0] has been deleted": deleted,
    "tree['a'][0] is a str": lambda: {"a": ["text"]},
    "has the dtype <U1": lambda: {"a": [np.array(["t"])]},
    "float32[6] as tree['a'][0], and process 1 has float32[2, 3]": lambda: {
        "a": [np.zeros((2, 3), np.float32)]
    },
    "process 1 has int32[6]": lambda: {"a": [np.zeros(6, np.int32)]},
    "has tree['a'][0], and process 1 has no such leaf": lambda: {"b": [np.zeros(6, np.float32)]},
    "list(1), and process 1 has tuple(1)": lambda: {"a": (np.zeros(6, np.float32),)},
    "has dict(2) with ['a', 'b']": lambda: {"a": [np.zeros(6, np.float32)], "b": None},
    "which no device has": lambda: {"a": [np.zeros(6, jax.dtypes.float0)]},
}


@builtin
def test_one_bad_tree_raises_the_same_error_everywhere(job):
    def program(fault, progress):
        if jax.process_index() != 1:
            return catch_up({"a": [np.zeros(6, np.float32)]}, 0, jax.devices())
        return catch_up(FAULTS[fault]() if fault in FAULTS else {}, progress, jax.devices())

    cases = [(fault, progress) for fault in FAULTS for progress in (0, 1)]
    for fault, progress in [*cases, ("the progress is 0.5, and not an integer", 0.5)]:
        outcomes = job.attempt(program, fault, progress)
        assert all(isinstance(each, Failure) for each in outcomes), fault
        [text] = {each.text for each in outcomes}
        assert fault in text and "process 1" in text

    [outsider, *_] = job.attempt(lambda: catch_up(0, 0, jax.devices()[2:]))
    assert "owns none of its devices" in outsider.text
