"""The limit on open files."""

from faults import Trial

# Eight devices on each side open 64 links, and the limits are set before weft opens.
SOURCE = """
    import resource, psutil, arrays
    from jax.sharding import PartitionSpec as P
    used = psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_NOFILE, (used + 10, {hard}))
    mesh = arrays.line()
    whole = np.arange(256, dtype=np.int32).reshape(16, 16)
    swap = arrays.per_device(lambda row: jax.lax.all_to_all(row, "x", 0, 0, tiled=True), mesh)
    {work}
"""
SWAP = 'arrays.assert_shards(swap(arrays.spread(whole, mesh, P("x"))), whole.T)'


def test_the_soft_limit_is_raised():
    with Trial("8+8-tcp", SOURCE.format(hard=1000, work=SWAP)) as job:
        assert job.wait() == [0, 0]
        assert "weft" not in job.logs()


def test_a_hard_limit_that_may_be_too_low_is_named_at_the_join():
    with Trial("8+8-tcp", SOURCE.format(hard="used + 60", work="")) as job:
        assert job.wait() == [0, 0]
        for rank in job.ranks:
            [warning] = job.stderr(rank).splitlines()
            for part in f"process {rank} ", "may open only", "2 processes with 8", "ulimit -Hn":
                assert part in warning


def test_further_connections_are_cut_down_to_fit_the_limit():
    with Trial("8+8-tcp", SOURCE.format(hard="used + 450", work=""), WEFT_CONNECTIONS=4) as job:
        assert job.wait() == [0, 0]
        for rank in job.ranks:
            [warning] = job.stderr(rank).splitlines()
            assert "too few files for 4 TCP connections on each link, and uses 3" in warning
