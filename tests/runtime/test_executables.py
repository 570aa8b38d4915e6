"""Compiling ahead of time, serializing, JAX's compile cache, the profiler and dumps."""

import contextlib
import glob
import pickle
import platform
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wheels
from arrays import assert_shards, line, run_rows, spread
from jax import lax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import PartitionSpec as P

from jax_plugins.weft.compiler import storage
from jax_plugins.weft.compiler.artifact_pb2 import Artifact
from jax_plugins.weft.errors import WeftError

any_driver = pytest.mark.on("4", "2+2-shm", "2+2-shm-toy")
ROWS = np.arange(64, dtype=np.float32).reshape(8, 8)


@any_driver
def test_ahead_of_time(job):
    def check():
        value = spread(ROWS, line(), P("x"))
        compiled = jax.jit(lambda x: x.T @ x).lower(value).compile()
        assert "all-reduce" in compiled.as_text() and "weft_collective" not in compiled.as_text()
        assert compiled.cost_analysis()["flops"] == pytest.approx(2 * 8 * 8 * 2, rel=0.3)
        memory = compiled.memory_analysis()
        assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (64, 256)
        assert compiled.output_shardings.is_fully_replicated
        assert_shards(compiled(value), ROWS.T @ ROWS)

    job.run(check)


@pytest.mark.on("4", "2+2-shm")
def test_costs_before_compiling_are_stock_cpus(job):
    def costs():
        return jax.jit(lambda x: x.T @ x).lower(ROWS).cost_analysis()

    assert costs()["flops"] == 2 * 8**3
    assert job.run(costs) == [costs()] * job.size


@pytest.mark.on("4")
def test_a_collective_reads_and_writes_its_arrays_where_they_are(job):
    def check():
        def body(x):
            x = x.at[0].set(1)
            return x, lax.psum_scatter(x, "x", tiled=True), lax.all_to_all(x, "x", 0, 0, tiled=True)

        mapped = jax.shard_map(body, mesh=line(), in_specs=P("x"), out_specs=P("x"))
        value = spread(np.ones(1 << 16, np.float32), line(), P("x"))
        compiled = jax.jit(mapped, donate_argnums=0).lower(value).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 1024

    job.run(check)


@any_driver
def test_serialized_executables(job):
    def check():
        local = jax.local_devices()[-1]
        for value in (spread(ROWS, line(), P("x")), jax.device_put(ROWS, local)):
            compiled = jax.jit(lambda x: x - x.sum(0)).lower(value).compile()
            devices = sorted(value.sharding.device_set, key=lambda device: device.id)
            for _ in range(2):  # What was loaded can be stored again.
                stored = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
                compiled = serialize_executable.deserialize_and_load(
                    *stored, execution_devices=devices
                )
                assert_shards(compiled(value), ROWS - ROWS.sum(0))

    job.run(check)


def test_an_executable_from_another_version_or_with_a_flipped_bit_is_refused():
    packed = storage.pack(Artifact(name="step"), "weft 1")
    assert storage.unpack(packed, "weft 1").name == "step"
    with pytest.raises(WeftError, match="not made by weft 2"):
        storage.unpack(packed, "weft 2")
    with pytest.raises(WeftError, match="corrupt"):
        storage.unpack(packed[:-1] + b"q", "weft 1")


@contextlib.contextmanager
def compile_cache(folder):
    """Yields a list that gets an item for each hit. Memory starts empty, as on a restart."""
    hits = []

    def listen(event, **_):
        if event.endswith("/cache_hits"):
            hits.append(event)

    jax.clear_caches()
    compilation_cache.reset_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.monitoring.register_event_listener(listen)
    try:
        yield hits
    finally:
        jax.monitoring.unregister_event_listener(listen)
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


def hits_with(folders):
    with compile_cache(folders[jax.process_index()]) as hits:
        total = run_rows(lambda x: lax.psum(x, "x") + lax.axis_index("x"), line(), ROWS[:4])
        assert_shards(total, ROWS[:4].sum(0) + np.arange(4, dtype=np.float32)[:, None])
    return len(hits)


@pytest.mark.on("2+2-shm", "2+2-shm-named", "2+2-shm-toy")
def test_the_compile_cache(job, tmp_path):
    shared, empty, spoilt = (tmp_path / name for name in ("shared", "empty", "spoilt"))
    assert job.run(hits_with, [shared, shared])[0] == 0
    assert job.run(hits_with, [shared, shared]) == [1, 1]
    assert job.run(hits_with, [shared, empty]) == [1, 0]
    assert job.run(hits_with, [empty, shared]) == [0, 1]
    shutil.copytree(shared, spoilt)
    for entry in spoilt.glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:-40])
    assert job.run(hits_with, [shared, spoilt]) == [1, 0]


CACHED = """
import jax
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(jax.default_backend(), jax.jit(lambda x: x * 3.0 + 1)(2.0), sum(hits))
"""


@pytest.mark.slow
def test_a_processor_with_other_features_misses_the_compile_cache(tmp_path):
    if platform.machine() != "x86_64" or not (qemu := shutil.which("qemu-x86_64")):
        pytest.skip("needs x86-64 and QEMU: apt install qemu-user")
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def on(*processor):
        return wheels.run(*processor, sys.executable, "-c", CACHED, env=env).stdout

    assert [on(), on()] == ["weft 7.0 0\n", "weft 7.0 1\n"]
    # The oldest that every jaxlib runs on: it has AVX2, and nothing that came later.
    assert on(qemu, "-cpu", "Haswell") == "weft 7.0 0\n"


@pytest.mark.on("2+2-tcp", "2+2-shm-toy")
def test_the_profiler_shows_each_collective(job, tmp_path):
    def trace():
        folder = tmp_path / str(jax.process_index())
        with jax.profiler.trace(folder):
            run_rows(
                lambda x: lax.all_gather(lax.psum(x, "x"), "x"), line(), ROWS[:4]
            ).block_until_ready()
        [path] = glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)
        planes = jax.profiler.ProfileData.from_file(path).planes
        events = [event for plane in planes for row in plane.lines for event in row.events]
        return [(e.name, dict(e.stats)) for e in events if e.name in ("all-reduce", "all-gather")]

    for events in job.run(trace):
        assert sorted(name for name, _ in events) == ["all-gather"] * 2 + ["all-reduce"] * 2
        assert all(stats["bytes"] == 32 for _, stats in events)
        used = {name for _, stats in events for name in stats["transport"].split("+")}
        assert len(used - {"local"}) == 1 and used <= {"local", "tcp", "shm"}


@any_driver
def test_compiler_options_reach_the_driver_and_bad_ones_are_named(job):
    def check():
        lowered = jax.jit(jnp.sum).lower(spread(ROWS, line(), P("x")))
        lowered.compile({"xla_embed_ir_in_executable": True})
        if jax.devices()[0].device_kind == "cpu":
            with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
                lowered.compile({"no_such_option": 1})

    job.run(check)
