"""Each process gets a signal once, whoever else it was sent to."""

import os
import signal

import psutil
import pytest
from launchers import Cluster, eventually, gone

SYSTEMD = {"INVOCATION_ID": "1"}
# Signals are taken as they come, so that two can't merge. SIGUSR2 marks the end.
COUNT = """
    wanted = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
    signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    print("ready")
    while (got := signal.sigwait(wanted)) != signal.SIGUSR2:
        print(got.name)
    while more := signal.sigtimedwait(wanted, 0):
        print("and", more.si_signo)
"""


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.write(COUNT)
        yield cluster


def canary(job):
    children = psutil.Process(job.pid).children()
    [found] = (child for child in children if "canary.py" in " ".join(child.cmdline()))
    return found


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_signals_sent_to_every_process_of_one_host_after_another(cluster, ending):
    jobs = [cluster.host(i, "--grace 600", env={"SLURM_JOB_ID": "1"}) for i in (0, 1)]
    assert [job.read_lines(1) for job in jobs] == [["[0] ready"], ["[1] ready"]]
    steps = [[job, *psutil.Process(job.pid).children()] for job in jobs]
    for number in signal.SIGUSR1, ending:
        for index, (job, step) in enumerate(zip(jobs, steps, strict=True)):
            for process in step if index else reversed(step):
                os.kill(process.pid, number)
            assert job.read_lines(1) == [f"[{index}] {number.name}"]
    for job in jobs:
        job.send_signal(signal.SIGUSR2)  # It is passed on after any that came before it.
    assert [(job.finish(), job.out) for job in jobs] == [(128 + ending, "")] * 2


def test_a_signal_to_the_launcher_alone_follows_one_to_all(cluster):
    job = cluster.start("job.py", env=SYSTEMD)
    job.read_lines(1)
    for process in *psutil.Process(job.pid).children(), job:
        process.send_signal(signal.SIGUSR1)
    assert job.read_lines(1) == ["[0] SIGUSR1"]
    job.terminate()
    assert job.read_lines(1) == ["[0] SIGTERM"]
    # Two signals that are pending together may be handled in either order.
    job.send_signal(signal.SIGUSR1)
    assert job.read_lines(1) == ["[0] SIGUSR1"]
    job.send_signal(signal.SIGUSR2)
    assert (job.finish(), job.out) == (143, "")


def test_sigterm_is_passed_on_with_no_canary_and_no_grace(cluster):
    job = cluster.start("--grace 0 job.py", env=SYSTEMD)
    job.read_lines(1)
    canary(job).kill()
    job.terminate()
    assert job.read_lines(1) == ["[0] SIGTERM"]


def test_the_canary_ends_with_a_launcher_that_is_killed(cluster):
    job = cluster.start("job.py", env=SYSTEMD)
    job.read_lines(1)
    pid = canary(job).pid
    job.kill()
    assert eventually(lambda: gone(pid))
