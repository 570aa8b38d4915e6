"""Every collective against NumPy, on real processes."""

import hashlib
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from all_collectives import DTYPES, check_all_collectives
from arrays import assert_shards, line, per_device, run_rows, spread, transports
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

BUILT_IN = ["1", "4"]
BUILT_IN += [
    f"{layout}-{way}" for layout in ("1+1", "2+2", "1+3", "1+1+1") for way in ("tcp", "shm")
]
VENDORS = ["1+1-tcp-toy", "2+2-shm-toy", "1+1-shm-xla", "2+2-tcp-xla"]
VENDORS += ["1+1-tcp-iree", "2+2-shm-iree"]
everywhere = pytest.mark.on(*BUILT_IN, *VENDORS)
on_four = pytest.mark.on("4", "2+2-tcp", "1+3-shm", "2+2-shm-toy", "2+2-tcp-xla", "2+2-shm-iree")

# plugin/collectives: kSmall, kChunk and a cell's size, and kMaxFramePayload.
BOUNDARIES = [32 << 10, 256 << 10, 1 << 20]


def dtypes():
    """Those that the job's device has."""
    is_iree = jax.devices()[0].device_kind.startswith("IREE")
    return [each for each in DTYPES if not (is_iree and "int4" in np.dtype(each).name)]


@everywhere
def test_devices_are_dense_and_ordered_by_process(job):
    def describe():
        devices = [(d.id, d.process_index, d.platform) for d in jax.devices()]
        return devices, [d.id for d in jax.local_devices()], jax.process_index()

    views = job.run(describe)
    owners = [index for _, local, index in views for _ in local]
    assert [index for *_, index in views] == list(range(job.size))
    assert [device for _, local, _ in views for device in local] == list(range(job.device_count))
    assert all(view[0] == [(i, owner, "weft") for i, owner in enumerate(owners)] for view in views)


@everywhere
def test_small_and_large_collectives_use_the_chosen_transport(job, request):
    def check():
        for size in (1, 300_001):
            check_all_collectives(line(), ("x",), np.float32, size, seed=size)
        return transports()

    chosen = set(request.node.callspec.params["job"].split("-")[1:2])
    assert all(used - {"local"} == chosen for used in job.run(check))


@everywhere
def test_seeded_types_groups_and_sizes(job, request):
    """Each job draws its own cases; the next two tests leave none out."""

    def check(seed):
        random = np.random.default_rng(seed)
        for _ in range(3):
            devices = random.permutation(jax.devices())
            rows = random.choice([d for d in (1, 2) if len(devices) % d == 0])
            mesh = Mesh(devices.reshape(rows, -1), ("a", "b"))
            axes = [("a",), ("b",), ("a", "b"), ("b", "a")][random.integers(4)]
            dtype = dtypes()[random.integers(len(dtypes()))]
            edge = random.choice(BOUNDARIES) // np.dtype(dtype).itemsize + random.integers(-1, 2)
            check_all_collectives(mesh, axes, dtype, random.choice([0, 1, edge, edge]), seed)

    job.run(check, list(request.node.callspec.params["job"].encode()))


@pytest.mark.on("1+1+1-tcp", "1+1-tcp-toy", slow=VENDORS)
def test_every_dtype(job):
    job.run(lambda: [check_all_collectives(line(), ("x",), t, 67, seed=1) for t in dtypes()])


@pytest.mark.on("1+1+1-shm", "2+2-tcp", "1+1-shm-xla", slow=VENDORS)
def test_sizes_around_each_boundary(job):
    def check():
        # A ring's segment has a chunk for each device, and two levels take 16 at a time.
        edges = [*BOUNDARIES, (3 if jax.device_count() == 3 else 16) * BOUNDARIES[1]]
        for size in [0, 1, *(edge // 4 + step for edge in edges for step in (-1, 0, 1))]:
            check_all_collectives(line(), ("x",), np.int32, size, seed=size)

    job.run(check)


@on_four
def test_sub_axes_of_a_permuted_mesh(job):
    def check():
        mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("a", "b"))
        for axes in [("a",), ("b",), ("b", "a")]:
            check_all_collectives(mesh, axes, np.float32, 7, seed=2)

    job.run(check)


@on_four
def test_a_subset_of_the_devices_and_uneven_groups(job):
    def check():
        devices = jax.devices()
        for subset in ([devices[3], devices[0]], devices[2:], devices[:3]):
            if any(device.process_index == jax.process_index() for device in subset):
                check_all_collectives(line(subset), ("x",), np.int32, 3, seed=3)
        rows = np.array([1, 10, 100, 1000], np.int32)
        total = run_rows(
            lambda v: lax.psum(v, "x", axis_index_groups=[[0, 2, 3], [1]]), line(), rows
        )
        assert_shards(total, np.array([1101, 10, 1101, 1101], np.int32))

    job.run(check)


@everywhere
def test_inside_loops_branches_and_calls(job):
    def check():
        count = jax.device_count()
        rows = np.arange(count * 3, dtype=np.float32).reshape(count, 3)
        ring = [(i, (i + 1) % count) for i in range(count)]

        @jax.jit
        def step(v, i):
            branches = [lambda: lax.pmax(v, "x"), lambda: v + 1, lambda: lax.ppermute(v, "x", ring)]
            return lax.switch(i % 3, branches), lax.psum(v.sum() + lax.axis_index("x"), "x")

        def body(v):
            v, sums = lax.scan(step, v, jnp.arange(5, 0, -1))
            v = lax.while_loop(lambda v: lax.psum(v.sum(), "x") < 500, lambda v: v * 2 + 1, v)
            return lax.cond(sums[0] > 0, lambda: lax.psum(v, "x"), lambda: v), sums

        values, sums = rows, []
        for i in range(5, 0, -1):
            sums.append(values.sum() + sum(range(count)))
            values = [
                np.broadcast_to(values.max(0), rows.shape),
                values + 1,
                np.roll(values, 1, 0),
            ][i % 3]
        while values.sum() < 500:
            values = values * 2 + 1
        actual = run_rows(body, line(), rows)
        assert_shards(actual[0], np.broadcast_to(values.sum(0), rows.shape))
        assert_shards(actual[1], np.tile(np.float32(sums), (count, 1)))

    job.run(check)


@on_four
def test_only_some_groups_take_a_branch(job):
    def check():
        mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))

        def body(v):
            v = lax.cond(lax.axis_index("b") == 0, lambda: lax.psum(v, "a"), lambda: v)
            return lax.psum(v, ("a", "b"))

        assert_shards(run_rows(body, mesh, np.int32([1, 10, 100, 1000])), np.int32([1212] * 4))

    job.run(check)


@everywhere
def test_many_independent_collectives(job):
    def check():
        count = jax.device_count()
        sizes = [1 + 37 * i for i in range(20)] + [40_000, 70_000]
        values = [np.arange(count * n).reshape(count, n).astype("if"[n % 2]) for n in sizes]

        def body(*rows):
            return lax.psum(rows, "x"), [lax.all_gather(row, "x") for row in rows[::4]]

        program = per_device(body, line())
        inputs = [spread(value, line(), P("x")) for value in values]
        # Without a fixed order, some launch would pair the wrong ones.
        sums, gathered = jax.block_until_ready([program(*inputs) for _ in range(10)])[-1]
        for actual, value in zip(sums, values, strict=True):
            assert_shards(actual, np.broadcast_to(value.sum(0, dtype=value.dtype), value.shape))
        for actual, value in zip(gathered, values[::4], strict=True):
            assert_shards(actual, np.broadcast_to(value, (count, *value.shape)))

    job.run(check)


@pytest.mark.on("2+2-tcp", "2+2-shm", *VENDORS)
def test_two_hundred_launches_none_awaited(job):
    def check():
        step = per_device(lambda v, ones: lax.pmax(v, "x") + lax.psum(ones, "x"), line())
        count = jax.device_count()
        value = spread(np.arange(count, dtype=np.int32), line(), P("x"))
        ones = spread(np.ones(count, np.int32), line(), P("x"))
        results = [value := step(value, ones) for _ in range(200)]
        for number, result in enumerate(results, start=1):
            assert_shards(result, np.full(count, count - 1 + count * number, np.int32))

    job.run(check)


@pytest.mark.on("1+1-shm", "1+1+1-tcp", "1+3-tcp", "4", *VENDORS)
def test_replicas_agree_to_the_bit_and_nan_propagates(job):
    def check():
        count, digests = jax.device_count(), set()
        for size in (100, 200_000):
            rows = np.random.default_rng(0).lognormal(0, 8, (count, size)).astype(np.float32)
            rows[:, 1::2] *= -1  # By column, since a sum that cancels has no relative bound.
            rows[-1, 0], rows[0, 1], rows[:, 2], rows[0, 2] = np.nan, -np.nan, 0.0, -0.0
            reduce = per_device(
                lambda v: [f(v, "x") for f in (lax.psum, lax.pmax, lax.pmin)], line()
            )
            for _ in range(3):
                total, largest, least = reduce(spread(rows, line(), P("x")))
                for kind, result in enumerate((total, largest, least)):
                    for shard in result.addressable_shards:
                        digests.add((size, kind, hashlib.sha1(np.asarray(shard.data)).digest()))
            assert_shards(total, np.broadcast_to(rows.sum(0), rows.shape), tolerance=1e-5)
            assert_shards(largest, np.broadcast_to(rows.max(0), rows.shape))
            assert_shards(least, np.broadcast_to(rows.min(0), rows.shape))
        return digests

    assert len(set().union(*job.run(check))) == 6


@pytest.mark.on("1+1+1-shm", "4", "2+2-shm-toy", "2+2-tcp-xla", "2+2-shm-iree")
def test_narrow_floats_are_rounded_once(job):
    """It takes three devices to round twice."""

    def check():
        count, inputs, sums = jax.device_count(), [], []
        for dtype in np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2:
            # This plus 1 rounds back to itself. Whichever devices add first, in some column they
            # hold those two.
            large = 2 << ml_dtypes.finfo(dtype).nmant
            columns = list(itertools.permutations([large, 1, 1, 0][:count]))
            inputs.append(np.tile(np.transpose(columns), count).astype(dtype))
            sums.append(np.full(inputs[-1].shape, large + 2, dtype))

        def body(*rows):
            return lax.psum(rows, "x"), lax.psum_scatter(rows, "x", tiled=True)

        expected = tuple(sums), tuple(each[:, : len(columns)] for each in sums)
        jax.tree.map(assert_shards, run_rows(body, line(), *inputs), expected)

    job.run(check)


@pytest.mark.on("1", "1+1+1-tcp", "2+2-shm", *VENDORS)
def test_ragged_all_to_all(job):
    def check():
        count = jax.device_count()
        sizes = np.random.default_rng(4).integers(0, 4, (count, count)).astype(np.int32)
        starts, places = sizes.cumsum(1) - sizes, sizes.cumsum(0) - sizes
        data = np.arange(count * 3 * count * 2, dtype=np.float32).reshape(count, -1, 2)
        expected = -np.ones_like(data)
        lists = [each.astype(np.int32) for each in (starts, sizes, places, sizes.T)]
        for (i, j), n in np.ndenumerate(sizes):
            expected[j, places[i, j] :][:n] = data[i, starts[i, j] :][:n]

        def body(*operands):
            return lax.ragged_all_to_all(*operands, axis_name="x")

        assert_shards(run_rows(body, line(), data, -np.ones_like(data), *lists), expected)
        lists[0] = lists[0] + 1000
        lists[1] = lists[3] = np.ones_like(sizes)
        with pytest.raises(
            jax.errors.JaxRuntimeError, match=r"outside the \d+ rows of its operand"
        ):
            run_rows(body, line(), data, data, *lists).block_until_ready()

    job.run(check)


@pytest.mark.slow
@pytest.mark.on("1+1-tcp")
def test_past_two_gibibytes(job):
    def check():
        size = (1 << 31) + 4099

        def body(seed):
            data = jnp.zeros(size, np.uint8) + seed
            data = jnp.concatenate([data[:-1], seed[None] * 10])
            total = lax.psum(data, "x")
            return jnp.stack(
                [total.min(), total.max(), lax.slice(total, [size - 2], [size - 1])[0]]
            )

        assert_shards(run_rows(body, line(), np.uint8([1, 2])), np.uint8([[3, 30, 3]] * 2))

    job.run(check)
