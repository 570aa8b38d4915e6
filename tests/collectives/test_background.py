"""Large collectives that run while the program goes on with other work."""

import ctypes
import json
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from arrays import assert_shards, line, per_device, run_rows, spread
from compiling import compile_for
from faults import Trial
from jax import lax
from jax.experimental import io_callback
from jax.sharding import PartitionSpec as P
from jobs import Failure, Script

from jax_plugins.weft.compiler.ir import BACKGROUND_COLLECTIVE

LARGE = 3 << 18
SIDE = 128


def products(matrix):
    """Leaves a matrix of ones as it is. XLA runs a program of few operations in sequence."""
    for _ in range(6):
        matrix = matrix @ matrix / SIDE
    return matrix


def ones():
    return np.ones((jax.device_count(), SIDE, SIDE), np.float32)


def beside(x, matrix):
    return lax.psum(x, "x"), products(matrix)


def before(x, matrix):
    total = lax.psum(x, "x")
    return total, products(matrix + total[0])


def after(x, matrix):
    return lax.psum(x + products(matrix)[0, 0], "x"), matrix


def in_a_loop(x, matrix):
    return lax.fori_loop(0, 3, lambda _, pair: beside(*pair), (x, matrix))


@pytest.mark.parametrize(
    ("body", "size", "expected"),
    [
        (beside, LARGE, True),
        (in_a_loop, LARGE, True),
        (beside, 1024, False),
        (before, LARGE, False),
        (after, LARGE, False),
    ],
)
def test_only_a_large_collective_with_independent_work_goes(body, size, expected):
    artifact = compile_for(2, body, (2 * size,), (2 * SIDE, SIDE), in_program=True)
    assert (BACKGROUND_COLLECTIVE.encode() in artifact.stages[0].code) == expected


@pytest.mark.on("1+1-shm", "1+1+1-tcp", "2+2-shm", "4")
def test_every_kind_is_right_with_many_launches_in_flight(job):
    def check():
        count = jax.device_count()
        rows = np.random.default_rng(0).integers(-9999, 9999, (count, LARGE)).astype(np.float32)

        def body(x, matrix):
            return (
                lax.all_gather(x, "x"),
                lax.psum_scatter(x, "x", tiled=True),
                lax.all_to_all(x, "x", 0, 0, tiled=True),
                lax.ppermute(x, "x", [(i, (i + 1) % count) for i in range(count)]),
                lax.psum(x[0], "x"),
                (x[:3] % 8).astype(jnp.int4),
                *in_a_loop(x, products(matrix)),
            )

        program = per_device(body, line())
        inputs = [spread(each, line(), P("x")) for each in (rows, ones())]
        expected = (
            np.broadcast_to(rows, (count, *rows.shape)),
            rows.sum(0).reshape(count, -1),
            rows.reshape(count, count, -1).swapaxes(0, 1).reshape(count, -1),
            np.roll(rows, 1, 0),
            np.full(count, rows[:, 0].sum()),
            (rows[:, :3] % 8).astype(ml_dtypes.int4),
            np.broadcast_to(rows.sum(0) * count**2, rows.shape),
            ones(),
        )
        for results in [program(*inputs) for _ in range(5)]:
            jax.tree.map(assert_shards, results, expected)

    job.run(check)


@pytest.mark.on("1+1-shm")
def test_subnormals_sum_as_in_the_foreground(job):
    def check():
        rows = np.full((2, LARGE), 1e-39, np.float32)
        expected = run_rows(lambda x: lax.psum(x, "x"), line(), rows)
        actual, _ = run_rows(beside, line(), rows, ones())
        np.testing.assert_array_equal(actual.addressable_data(0), expected.addressable_data(0))

    job.run(check)


@pytest.mark.on("1+1+1-tcp", "2+2-shm")
def test_a_launch_that_fails_on_one_process_fails_on_all_and_the_next_works(job):
    def launch(culprit):
        def callback(_):
            if jax.process_index() == culprit:
                raise ValueError("no more data")
            return np.float32(0)

        def body(x, matrix):
            zero = io_callback(callback, jax.ShapeDtypeStruct((), np.float32), x[0])
            return beside(x + zero, matrix)

        rows = np.ones((jax.device_count(), LARGE), np.float32)
        assert_shards(run_rows(body, line(), rows, ones())[0], rows * len(rows))

    for failure in job.attempt(launch, 1):
        assert isinstance(failure, Failure) and "no more data" in failure.text
    job.run(launch, None)


def describe_thread():
    """Its name, the size of its stack, and whether it blocks SIGINT."""
    libc = ctypes.CDLL(None)
    libc.pthread_self.restype = ctypes.c_void_p
    attributes, size = ctypes.create_string_buffer(128), ctypes.c_size_t()
    libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return Path("/proc/thread-self/comm").read_text().strip(), size.value, signal.SIGINT in blocked


def test_a_program_has_a_whole_stack_and_its_signals_on_any_thread():
    source = """
        import json, time
        import numpy as np
        from arrays import line, run_rows
        from jax.experimental import io_callback
        from test_background import LARGE, beside, describe_thread, ones

        def note(_):
            seen.add(describe_thread())
            return np.float32(0)

        def noted(x):
            return x + io_callback(note, jax.ShapeDtypeStruct((), np.float32), x[0])

        def body(x, matrix):
            total, matrix = beside(x, matrix)
            return noted(total + matrix[0, 0])

        seen, rows = set(), np.ones((SIZE, LARGE), np.float32)
        jax.jit(noted)(rows[0]).block_until_ready()
        for turn in range(4):
            # The other has nothing left to compute when the sum arrives.
            time.sleep(0.3 * (turn % 2 == RANK))
            assert (np.asarray(run_rows(body, line(), rows, ones()).addressable_data(0)) == 3).all()
        print(json.dumps(list(seen)))
    """
    # As under `ulimit -s unlimited`, where glibc gives a thread 2 MiB.
    before = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (2 << 20, before[1]))
    try:
        script = Script(source)
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, before)
    with script:
        assert script.wait() == [0, 0]
        threads = [each for rank in (0, 1) for each in json.loads(script.stdout(rank))]
        own = [(stack, blocks) for name, stack, blocks in threads if name.startswith("weft-")]
        assert own and all(stack >= 8 << 20 and not blocks for stack, blocks in own)


def test_a_killed_process_is_named():
    source = """
        from arrays import P, line, per_device, spread
        from test_background import beside, ones
        inputs = [spread(each, line(), P("x")) for each in (np.ones((3, LARGE), "f"), ones())]
        program = per_device(beside, line())
        program(*inputs)[0].block_until_ready()
        meet()
        with recording():
            while True:
                program(*inputs)[0].block_until_ready()
    """
    with Trial("1+1+1-tcp", source) as job:
        job.ready()
        time.sleep(0.2)
        killed = job.signal(2, signal.SIGKILL)
        job.check_blamed(2, "closed its connection", by=killed + 2)
        assert set(job.statuses(killed + 7, job.others(2))) == {1}


@pytest.mark.on("2+2-shm", slow=["4+4-shm"])
def test_a_process_runs_ahead_of_one_that_has_not_begun(job):
    def launch(count):
        step = per_device(lambda row: lax.pmax(row, "x") + 1, line())
        rows = spread(np.zeros((jax.device_count(), 2), np.float32), line(), P("x"))
        for _ in range(count):
            rows = step(rows)
        jax.ahead = rows

    job.run(jax.device_count)
    job.start(launch, 27, ranks=[0])
    assert job.outcomes([0], timeout=60) == [None]
    job.start(launch, 27, ranks=[1])
    assert job.outcomes([1]) == [None]
    job.run(
        lambda: assert_shards(vars(jax).pop("ahead"), np.full((jax.device_count(), 2), 27, "f"))
    )


@pytest.mark.on("4", slow=["8"])
def test_threads_run_far_ahead_on_devices_that_they_share(job):
    def check():
        def work(order):
            mesh = line([jax.devices()[index] for index in order])
            step = per_device(lambda row: lax.pmax(row + 0 * (row @ row), "x") + 1, mesh)
            rows = spread(np.zeros((len(order), SIDE, SIDE), np.float32), mesh, P("x"))
            for _ in range(100):
                rows = step(rows) + 1
            assert_shards(rows, np.full(rows.shape, 200, np.float32))

        every = list(range(jax.device_count()))
        orders = [every, every[::-1], every, [0, 1], [2, 3], [1, 2], [3, 0]]
        with ThreadPoolExecutor(len(orders)) as pool:
            list(pool.map(work, orders))

    job.run(check)
