"""The time that weft-run leaves for a checkpoint."""

import time

import pytest
from launchers import Cluster, PuppetCluster, eventually, gone

SAVE = """
    import socket
    from jax_plugins.weft.launch.reporting import tell
    tell("joining", recoverable=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("ready")
    signal.sigwait([signal.SIGTERM])
    time.sleep([8, 8, 20, 600][me])
    # Host 0's launcher keeps the coordinator, even once its own processes have gone.
    socket.create_connection(os.environ["WEFT_RUN_COORDINATOR"].split(":")).close()
    print("saved")
"""
BLOCK = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])"


@pytest.fixture
def cluster(tmp_path):
    with PuppetCluster(tmp_path) as cluster:
        yield cluster


@pytest.mark.slow
def test_sigterm_to_one_launcher_leaves_25_s_on_every_host(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.write(SAVE)
        jobs = [cluster.host(index, "-n 2") for index in (0, 1)]
        assert [len(job.read_lines(2)) for job in jobs] == [2, 2]
        jobs[1].terminate()
        assert [job.finish() for job in jobs] == [143, 143]
    saved = [sorted(job.out.splitlines()) for job in jobs]
    assert saved == [["[0] saved", "[1] saved"], ["[2] saved"]]
    assert all("until 25 s after SIGTERM to exit; --grace sets" in job.err for job in jobs)
    assert "sending SIGKILL to process 3 (" in jobs[1].err
    assert "the 25 s of --grace are over" in jobs[1].err


def test_sigterm_after_a_failure_lengthens_its_grace(cluster):
    # As under SLURM, which signals the processes too: one dies of it before its launcher hears.
    job = cluster.start("-n 2 job.py")
    saver, other = cluster.puppets(2)
    saver.do(BLOCK)
    other.exit(3)
    assert eventually(lambda: gone(other.pid))
    job.terminate()
    job.hear("giving process 0 until 25 s after SIGTERM")
    saver.do("print('saved')")
    saver.exit()
    assert (job.finish(), job.out) == (3, "[0] saved\n")
    assert "SIGKILL" not in job.err


def test_a_failure_alone_has_4_s(cluster):
    job = cluster.start("-n 2 job.py")
    cluster.puppets(2)[1].exit(3)
    assert job.finish() == 3
    assert job.err.startswith("weft-run: sending SIGTERM to process 0: the 4 s of --grace are over")


def test_a_grace_that_is_given_holds_for_sigterm_too(cluster):
    job = cluster.start("--grace 0.5 job.py")
    cluster.puppets(1)[0].do(BLOCK)
    start = time.monotonic()
    job.terminate()
    assert job.finish() == 143
    assert time.monotonic() - start > 2.5
    assert job.err.splitlines() == [
        "weft-run: sending SIGKILL to process 0: the 0.5 s of --grace are over. Raise it if a"
        " checkpoint takes longer.",
        "weft-run: ended by SIGTERM",
    ]
