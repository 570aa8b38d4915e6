"""WEFT_PLATFORM=driver: weft has its driver's name and place in JAX."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import plugins
import psutil
import pytest
from arrays import assert_shards, line, psum_of_ranks, run_rows, spread, transports
from jax import lax
from jax.extend import backend
from jax.sharding import PartitionSpec as P
from jobs import Failure, Job
from registering import has_native_library

from jax_plugins import weft

NAMED = {"WEFT_PLATFORM": "driver"}
ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)
built_in = pytest.mark.on("2+2-shm-named")


def describe():
    """The default's name, every backend's, and whether the default is weft."""
    name = jax.default_backend()
    assert jax.devices(name) == jax.devices("weft") == jax.devices()
    assert {device.platform for device in jax.devices()} == {name}
    with jax.default_device(name):
        assert jnp.ones(1).device == jax.local_devices()[0]
    return name, sorted(backend.backends()), "weft" in jax.devices()[0].client.platform_version


def ports():
    jax.devices()
    return sum(each.status == "LISTEN" for each in psutil.Process().net_connections("tcp"))


@built_in
def test_it_is_cpu_with_no_other_client_and_no_gloo(job):
    assert job.run(describe) == [("cpu", ["cpu"], True)] * 2
    job.run(psum_of_ranks)
    assert all("shm" in each for each in job.run(transports))
    assert job.run(lambda: repr(jax.devices()[3]) + str(jax.devices()[3]))[0] == (
        "CpuDevice(id=3)cpu:3"
    )
    # weft's own, and in process 0 also the coordinator's and JAX's.
    assert job.run(ports) == [3, 1]


@built_in
def test_what_only_stock_cpu_or_only_weft_could_do(job):
    def check():
        value, index = spread(ROWS, line(), P("x")), jax.process_index()
        square = ROWS.T @ ROWS
        eigenvalues = jax.jit(lambda x: jnp.linalg.eigvalsh(x.T @ x))
        assert_shards(eigenvalues(value), np.linalg.eigvalsh(square), tolerance=1e-4)
        assert eigenvalues.lower(ROWS).cost_analysis()["flops"] > 0
        exported = jax.export.export(eigenvalues)(ROWS)
        assert exported.platforms == ("cpu",)
        assert_shards(exported.call(ROWS), np.linalg.eigvalsh(square), tolerance=1e-4)
        assert lax.platform_dependent(cpu=lambda: 1, default=lambda: 2) == 1

        second = run_rows(lambda x: lax.pbroadcast(x, "x", 1), line(), ROWS)
        assert_shards(second, np.tile(ROWS[1], (4, 1)))
        jax.jit(lambda x: x - x.sum(0), donate_argnums=0)(value)
        assert value.is_deleted()

        source = jnp.arange(1 << 16) + index
        view = np.from_dlpack(source)
        back = jnp.from_dlpack(view if view.flags.writeable else source, copy=False)
        assert back.device == jax.local_devices()[0]
        assert back.unsafe_buffer_pointer() == view.ctypes.data == source.unsafe_buffer_pointer()
        assert_shards(jnp.from_dlpack(ROWS.ravel()[1:]), ROWS.ravel()[1:])

    job.run(check)


@built_in
def test_callbacks_on_every_device_compute_on_the_device_that_they_hold(job):
    def check():
        offset = jax.device_put(np.float32([1, 2]), jax.local_devices()[0])

        def body(x):
            x = jax.pure_callback(lambda v: jnp.cumsum(v + offset), x, lax.psum(x, "x"))
            return lax.psum(x, "x")

        for _ in range(20):
            total = run_rows(body, line(), ROWS)
        assert_shards(total, np.tile(4 * np.cumsum(ROWS.sum(0) + np.float32([1, 2])), (4, 1)))

    job.run(check)


def choose(platforms):
    jax.config.update("jax_platforms", platforms)


@pytest.mark.parametrize("platforms", ["cpu", "weft", "weft,cpu", "cpu,weft", "cuda,cpu"])
def test_either_name_in_jax_platforms_gives_weft(platforms):
    if "cuda" in platforms and os.path.exists("/dev/nvidiactl"):
        pytest.skip("JAX passes over cuda only where there is no GPU")
    with Job((2,), env={"WEFT_PLATFORM": " Driver "}, forked=True) as job:
        job.run(choose, platforms)
        assert job.run(describe) == [("cpu", ["cpu"], True)]
        job.run(psum_of_ranks)


def test_one_device_alone_is_stock_jax_until_the_program_asks_for_more():
    def ask_for_two():
        backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", 2)

    with Job((None,), env=NAMED | {"WEFT_LOCAL_DEVICE": "2"}) as job:
        assert job.run(describe) == [("cpu", ["cpu"], False)]
        assert job.run(has_native_library) == [False]
        assert "Did you mean WEFT_LOCAL_DEVICES?" in job.stderr(0)
        alone = {"failed_launches": 0, "epoch": 0, "processes": 1, "members": 1}
        assert job.run(weft.status) == [{"failure": None, "finished": False, "ranks": [], **alone}]
        job.run(ask_for_two)
        assert job.run(describe) == [("cpu", ["cpu"], True)]
        job.run(psum_of_ranks)


def test_a_vendors_name_is_wefts_whether_or_not_its_package_has_registered_it():
    def callback_and_sum():
        total = run_rows(
            lambda x: lax.psum(jax.pure_callback(np.negative, x, x), "x"), line(), ROWS[:2]
        )
        assert_shards(total, np.tile(-ROWS[:2].sum(0), (2, 1)))

    toy = plugins.driver_environment("toy", 1) | NAMED
    with Job(env=[toy, toy | plugins.toy_environment()], forked=True) as job:
        assert job.run(describe) == [("toy", ["cpu", "toy"], True)] * 2
        job.run(callback_and_sum)
        assert job.run(ports) == [3, 1]


@pytest.mark.parametrize(
    ("driver", "platforms", "expected"),
    [
        ("toy", "toy", ("toy", ["cpu", "toy"], True)),
        ("toy", "weft,toy,cpu", ("toy", ["cpu", "toy"], True)),
        ("xla", None, ("cpu", ["cpu", "toy"], True)),
    ],
)
def test_a_vendors_name_in_jax_platforms(driver, platforms, expected):
    def compute():
        psum_of_ranks()
        exported = jax.export.export(jax.jit(jnp.negative))(ROWS)
        assert exported.platforms == (jax.default_backend(),)
        assert_shards(exported.call(ROWS), -ROWS)
        assert_shards(jax.pure_callback(jnp.negative, ROWS, ROWS), -ROWS)
        assert_shards(jnp.linalg.cholesky(4 * jnp.eye(2)), 2 * np.eye(2, dtype=np.float32))

    env = plugins.driver_environment(driver, 2) | plugins.toy_environment() | NAMED
    with Job((2,), env=env, forked=True) as job:
        job.run(choose, platforms)
        assert job.run(describe) == [expected]
        job.run(compute)


def test_cpu_alone_leaves_a_vendors_driver_shut():
    with Job((1,), env={"WEFT_DRIVER": "/no/such.so"} | NAMED, forked=True) as job:
        job.run(choose, "cpu")
        assert job.run(lambda: (jax.default_backend(), int(jnp.arange(4).sum()))) == [("cpu", 6)]


@pytest.mark.parametrize(
    ("env", "text"),
    [
        ([{"WEFT_PLATFORM": "cpu"}], "It must be weft or driver"),
        ([NAMED | {"WEFT_TIMEOUT": "soon"}], "WEFT_TIMEOUT='soon' is not valid"),
        ([NAMED | {"WEFT_DRIVER": "/no/such.so"}], "neither a file nor an installed driver"),
        ([NAMED, {}], "has WEFT_PLATFORM"),
    ],
)
def test_a_bad_set_up_is_an_error(env, text):
    with Job((1,) * len(env), env=env, forked=True) as job:
        for failure in job.attempt(describe):
            assert isinstance(failure, Failure) and text in failure.text
