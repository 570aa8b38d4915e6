"""In a recoverable job, a program compiled for some devices serves any others as many."""

import collections
import contextlib
import functools
import gc
import time
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arrays import assert_shards, line, spread
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.backend import get_compile_options
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_plugins.weft.compat import clients
from jax_plugins.weft.compiler.library import Library
from jax_plugins.weft.drivers import reuse
from jax_plugins.weft.job import backend, lifecycle

both_drivers = pytest.mark.on("2+2+2-shm", "2+2+2-shm-toy")
builtin = pytest.mark.on("2+2+2-shm")
ROWS = np.arange(24, dtype=np.float32).reshape(8, 3)
# As if each process were lost in turn, and then in another order.
SURVIVORS = [(0, 1, 2, 3), (0, 1, 4, 5), (2, 3, 4, 5), (5, 0, 4, 1)]


@contextlib.contextmanager
def settings(**values):
    before = {name: jax.config.values[name] for name in values}
    try:
        for name, value in values.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@contextlib.contextmanager
def counting(recoverable=True):
    """Counts weft's compiles, and the driver's compiles and loads."""
    counts = collections.Counter()

    def spy(owner, name, label):
        original = getattr(owner, name)

        def call(*args):
            counts[label] += 1
            return original(*args)

        return mock.patch.object(owner, name, call)

    with (
        settings(jax_enable_recoverability=recoverable),
        spy(backend, "compile_program", "weft"),
        spy(clients, "compile_and_load", "driver"),
        spy(clients, "deserialize", "loads"),
    ):
        yield counts


def own_meshes(sets=SURVIVORS, kind=AxisType.Auto):
    meshes = [Mesh([jax.devices()[i] for i in ids], ("x",), axis_types=(kind,)) for ids in sets]
    return [mesh for mesh in meshes if mesh.local_devices]


def centred(x):
    return x - x.sum(0)


def check(function, mesh):
    assert_shards(function(spread(ROWS, mesh, P("x"))), centred(ROWS))


def afresh(mesh):
    """JAX traces it again, and with other source locations for each caller."""
    check(jax.jit(lambda x: centred(x)), mesh)


def under_set_mesh(mesh):
    with jax.set_mesh(mesh):
        check(jax.jit(centred), mesh)


def mapped(mesh):
    def body(x):
        return x - jax.lax.psum(x.sum(0), "x")

    check(jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))), mesh)


def lowered(function, mesh):
    like = jax.ShapeDtypeStruct(ROWS.shape, ROWS.dtype, sharding=NamedSharding(mesh, P("x")))
    return jax.jit(function).lower(like)


@both_drivers
@pytest.mark.parametrize(
    ("run", "kind"),
    [
        (afresh, AxisType.Auto),
        (afresh, AxisType.Explicit),
        (under_set_mesh, AxisType.Auto),
        (under_set_mesh, AxisType.Explicit),
        (mapped, AxisType.Auto),
    ],
)
def test_other_devices_need_no_compile(job, run, kind):
    def program():
        jax.clear_caches()
        first, *others = own_meshes(kind=kind)
        with counting() as counts:
            run(first)
            assert counts["weft"] == 1
            counts.clear()
            for mesh in others:
                run(mesh)
        assert not counts

    job.run(program)


@builtin
def test_nothing_is_reused_unless_the_job_is_recoverable(job):
    def program():
        meshes = own_meshes(SURVIVORS[:3])
        with counting(recoverable=False) as counts:
            for mesh in meshes:
                afresh(mesh)
        assert counts["weft"] == 2

    job.run(program)


@both_drivers
def test_a_process_can_compile_ahead_for_devices_that_are_not_its_own(job):
    def program():
        jax.clear_caches()
        with counting() as counts:
            lowered(lambda x: centred(x), line(jax.devices()[:2])).compile()
            afresh(own_meshes([(0, 1), (2, 3), (4, 5)])[0])
            afresh(own_meshes([(1, 3), (4, 5)])[0])
        assert counts["weft"] == 1

    job.run(program)


@builtin
def test_other_constants_sizes_and_options_are_compiled(job):
    def program():
        jax.clear_caches()
        mesh = line(jax.local_devices())
        with counting() as counts:
            for scale in (2, 3):
                scaled = jax.jit(lambda x, scale=scale: centred(x) * scale)
                assert_shards(scaled(spread(ROWS, mesh, P("x"))), centred(ROWS) * scale)
            afresh(mesh)
            afresh(line(jax.local_devices()[:1]))
            lowered(lambda x: centred(x), mesh).compile({"xla_backend_optimization_level": 0})
        assert counts["weft"] == 5

    job.run(program)


@both_drivers
def test_each_program_calls_its_own_callbacks(job):
    def program():
        jax.clear_caches()
        with counting() as counts:
            for number, mesh in enumerate(own_meshes()):

                def body(x, number=number):
                    shifted = jax.pure_callback(lambda x: np.asarray(x) + number, x, x)
                    return jax.lax.psum(shifted, "x")

                if number == 1:
                    counts.clear()
                # Its result is the number that each device's callback added.
                own = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P())
                total = jax.jit(own)(spread(np.zeros(4, np.float32), mesh, P("x")))
                places = [[j for j in SURVIVORS if i in j] for i in mesh.device_ids]
                ids = tuple(mesh.device_ids.tolist())
                assert_shards(total, np.float32([sum(each.index(ids) for each in places)]))
        assert not counts["weft"] and not counts["driver"]

    job.run(program)


@builtin
def test_a_partitioning_rule_is_asked_each_time(job):
    def program():
        asked, double = [], custom_partitioning(lambda x: x * 2)

        def partition(mesh, arguments, result):
            asked.append(mesh)
            return mesh, lambda x: x * 2, arguments[0].sharding, (arguments[0].sharding,)

        double.def_partition(partition=partition, sharding_rule="i j -> i j")
        with counting() as counts:
            for devices in (jax.local_devices(), jax.local_devices()[::-1]):
                assert_shards(jax.jit(double)(spread(ROWS, line(devices), P("x"))), ROWS * 2)
        assert counts["weft"] == len(asked) == 2

    job.run(program)


@both_drivers
def test_a_reused_program_serializes_with_its_own_devices(job):
    def program():
        mine = jax.local_devices()
        with counting():
            lowered(centred, line(jax.devices()[1:3])).compile()
            saved = serialize_executable.serialize(lowered(centred, line(mine)).compile())
        jax.clear_caches()
        with counting() as counts:
            loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=mine)
            check(loaded, line(mine))
            check(jax.jit(centred), line(mine[::-1]))
        assert not counts["weft"]

    job.run(program)


@both_drivers
def test_a_program_from_the_persistent_cache_is_reused(job, tmp_path):
    def program():
        if jax.process_index() != 0:  # No other writes to the cache.
            return
        first, second = line(jax.local_devices()), line(jax.local_devices()[::-1])
        jax.clear_caches()
        compilation_cache.reset_cache()
        with settings(
            jax_compilation_cache_dir=str(tmp_path), jax_persistent_cache_min_compile_time_secs=0
        ):
            with counting():
                afresh(first)
            jax.clear_caches()
            with counting() as counts:
                afresh(first)
                assert counts.pop("loads") and not counts
                afresh(second)
                assert not counts
        compilation_cache.reset_cache()

    job.run(program)


def assert_soon(condition):
    """The runtime lets go of a program on another thread."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
        gc.collect()


@builtin
def test_only_programs_in_use_and_the_latest_are_kept(job):
    def program():
        if jax.process_index() != 0:
            return
        jax.clear_caches()
        cache, mesh = lifecycle.backends[-1]._programs, line(jax.local_devices()[:1])
        with counting() as counts, mock.patch.object(reuse, "_LATEST", 2):
            in_use = lowered(lambda x: centred(x), mesh).compile()
            for scale in range(2, 7):
                lowered(functools.partial(lambda x, by: jnp.sin(x) * by, by=scale), mesh).compile()
            assert_soon(lambda: len(cache._entries) == 3)
            counts.clear()
            afresh(mesh)
            assert not counts
        entries = list(map(weakref.ref, cache._entries.values()))
        del in_use
        jax.clear_caches()
        assert_soon(lambda: not any(each() for each in entries))

    job.run(program)


def test_a_plan_is_only_reused_for_the_same_islands():
    cache = reuse.ProgramCache(Library(frozenset({("all-reduce", "sum", "f32")}), (0, 0, 1, 1)))

    def key(*devices):
        options = get_compile_options(1, len(devices), np.array([devices]))
        return cache.key_of_code(b"module {}", options.SerializeAsString())

    with settings(jax_enable_recoverability=True):
        assert key(0, 1) == key(2, 3) != key(0, 2) == key(3, 1)
        assert cache.key_of_code(b"not a program", b"") is None
