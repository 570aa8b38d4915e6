"""weft-run replaces and outlives processes. Puppets say what a recoverable program would."""

import os
import signal
import socket

import psutil
import pytest
from launchers import PuppetCluster, eventually, gone, listening

from jax_plugins.weft.launch.attempt import Ledger
from jax_plugins.weft.launch.job import Outcome


@pytest.fixture
def cluster(tmp_path):
    with PuppetCluster(tmp_path) as cluster:
        yield cluster


def test_only_the_failed_process_is_replaced_until_none_is_left(cluster):
    job = cluster.start("-n 2 --max-replacements 2 --grace 0.2 job.py")
    first, second = cluster.puppets(2)
    cores = os.sched_getaffinity(second.pid)
    first.form()
    second.kill()
    [third] = cluster.puppets(1)
    assert os.sched_getaffinity(third.pid) == cores
    third.do("import atexit; atexit.register(time.sleep, 600)")
    third.exit(3)
    [fourth] = cluster.puppets(1)
    assert gone(third.pid)
    line = second, third, fourth
    assert [(p.index, p.job, p.replacement) for p in line] == [(1, first.job, i) for i in range(3)]
    fourth.exit(4)
    job.hear("carries on")
    first.tell("outlived", processes=[1])
    first.exit()
    assert job.finish() == 0
    # Nothing from gRPC, whose server ran in the launcher while it started processes.
    assert job.err.replace("weft-run: ", "").splitlines() == [
        "process 1 was killed by SIGKILL; replacement 1 of 2",
        "process 1 failed with exit code 3; replacement 2 of 2",
        f"sending SIGKILL to the failed process 1, pid {third.pid}",
        "process 1 failed with exit code 4; no replacement is left, so the job carries on"
        " without it",
    ]


def test_a_program_that_is_not_recoverable_gets_no_replacement(cluster):
    job = cluster.start("--max-replacements 5 job.py")
    cluster.puppets(1)[0].exit(2)
    cluster.puppets(1)[0].order("tell('joining', recoverable=False); os._exit(7)")
    assert job.finish() == 7
    assert "replacement 1 of 5" in job.err and "replacement 2" not in job.err
    assert "need a program that sets jax_enable_recoverability" in job.err


def test_a_job_that_has_not_formed_restarts_with_a_new_name_and_coordinator(cluster):
    env = {"JAX_COORDINATOR_PORT": str(cluster.port)}
    job = cluster.start("-n 2 --max-restarts 1 --grace 0 job.py", env=env)
    names = set()
    for _ in range(2):
        first, second = cluster.puppets(2)
        names |= {first.job, second.job}
        assert not listening(cluster.port)
        first.tell("joining", recoverable=True)
        assert eventually(lambda: listening(cluster.port))
        assert not listening(cluster.port, "127.0.0.2")
        second.exit(5)
    assert job.finish() == 5 and len(names) == 2


@pytest.mark.parametrize("choices", [(True, False), (False, True)])
def test_processes_that_differ_in_being_recoverable_end_the_job(cluster, choices):
    job = cluster.start("-n 2 --max-replacements 5 --grace 0 job.py")
    puppets = cluster.puppets(2)
    puppets[0].tell("joining", recoverable=choices[0])
    puppets[1].order(f"tell('joining', recoverable={choices[1]})")
    assert job.finish() == 1
    assert f"process {choices.index(True)} is recoverable, and process" in job.err


def test_a_coordinator_that_cannot_listen(cluster):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        job = cluster.start("--grace 0 job.py", env={"JAX_COORDINATOR_PORT": str(port)})
        cluster.puppets(1)[0].order("tell('joining', recoverable=True)")
        assert job.finish() == 1
    assert f"coordinator cannot listen on port {port}" in job.err


def test_a_replacement_that_comes_too_late_is_neither_replaced_nor_a_success(cluster):
    job = cluster.start("-n 2 --max-replacements 9 job.py")
    first, second = cluster.puppets(2)
    first.tell("formed")
    first.kill()
    second.exit(6)
    for code, late in enumerate(cluster.puppets(2)):
        late.tell("final")
        late.exit(code)
    assert job.finish() in (137, 6)
    assert "replacement 3" not in job.err


@pytest.mark.parametrize(
    ("ends", "outlived", "code"),
    [
        ([(0, 5), (1, 0), (0, 0)], [], 0),
        ([(0, 5), (1, 0)], [0], 0),
        ([(0, 5), (1, 0)], [], 5),
        ([(0, 5), (1, 6), (2, 0)], [0], 6),
        ([(0, 5), (1, 6)], [0, 1], 5),
        ([(0, 5), (1, 6), (0, 7)], [], 6),
        ([(0, 5), (1, -9)], [], 137),
    ],
)
def test_the_outcome_is_the_first_failure_that_was_not_made_good(ends, outlived, code):
    ledger = Ledger(process for process, _ in ends)
    ledger.outlived.update(outlived)
    for process, status in ends:
        ledger.end(process, Outcome.of_exit("it", status, reported=False) if status else Outcome())
    assert ledger.outcome().code == code


def test_a_lost_process_is_replaced_beside_itself_and_counted_once(cluster):
    job = cluster.start("-n 2 --max-replacements 9 job.py")
    witness, frozen = cluster.puppets(2)
    witness.tell("formed")
    witness.tell("lost", index=0, pid=witness.pid, host="elsewhere")
    frozen.freeze()
    witness.report_lost(frozen)
    [cut_off] = cluster.puppets(1)
    witness.report_lost(frozen)
    os.kill(frozen.pid, signal.SIGCONT)
    frozen.do("assert me == 1")
    frozen.exit(1)
    assert eventually(lambda: gone(frozen.pid))

    witness.report_lost(cut_off)
    [exiting] = cluster.puppets(1)
    cut_off.do("assert me == 1")
    exiting.order("tell('lost', index=1, pid=os.getpid(), host=socket.gethostname()); os._exit(8)")
    cluster.puppets(1)[0].exit()
    witness.exit()
    assert job.finish() == 0 and gone(cut_off.pid)
    assert job.err.splitlines() == [
        "weft-run: process 1 is frozen or cut off from the job; replacement 1 of 9",
        "weft-run: process 1 is frozen or cut off from the job; replacement 2 of 9",
        "weft-run: process 1 failed with exit code 8; replacement 3 of 9",
    ]


def test_a_lost_process_gives_up_its_chips_first(cluster):
    cluster.start("-n 2 --max-replacements 1 job.py", env={"WEFT_DRIVER": "toy"})
    witness, frozen = cluster.puppets(2)
    frozen.freeze()
    witness.report_lost(frozen)
    cluster.puppets(1)
    assert gone(frozen.pid)


def test_reports_from_children_and_malformed_ones_are_ignored(cluster):
    job = cluster.start("--max-replacements 1 job.py")
    [process] = cluster.puppets(1)
    process.do("os.fork() or (tell('final'), os._exit(0)); os.wait()")
    process.do("tell('lost', index='x'); tell('outlived', processes=3); tell('x', y=object())")
    process.do("tell('outlived', processes=[0] * 50_000)")
    job.send_signal(signal.SIGSTOP)
    process.do("[tell('formed') for _ in range(5000)]")
    job.send_signal(signal.SIGCONT)
    process.exit()
    assert (job.finish(), job.err) == (0, "")


@pytest.mark.parametrize("count", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_replacements_leave_nothing_behind(cluster, count):
    job = cluster.start("--max-replacements 1000 job.py")
    launcher = psutil.Process(job.pid)

    def held():
        return launcher.num_fds(), launcher.num_threads(), len(launcher.children())

    [process] = cluster.puppets(1)
    before, memory = held(), launcher.memory_info().rss
    for _ in range(count):
        process.exit(1)
        [process] = cluster.puppets(1)
    assert eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert launcher.memory_info().rss < memory + (4 << 20)
