"""`live_devices` blocks in a recoverable job, with each fault at a chosen moment."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import time

import jax
import netns
import numpy as np
import pytest
from arrays import line, per_device, spread
from commands import run
from jax.experimental.multihost_utils import live_devices
from jax.sharding import PartitionSpec as P
from jobs import Failure
from plugins import toy_environment
from recoverable_jobs import Coordinator, RecoverableJob, until

from jax_plugins import weft

ALL = [0, 1, 2]


@pytest.fixture(scope="module")
def coordinator():
    with Coordinator() as coordinator:
        yield coordinator


@pytest.fixture
def three(coordinator):
    with RecoverableJob(coordinator, [2, 2, 2]) as job:
        assert job.run(block) == [committed(ALL)] * 3
        yield job


def devices_of(processes):
    return [each for each in jax.devices() if each.process_index in processes]


def start_sum(devices):
    """Of the devices' ids."""
    mesh = line(devices)
    ids = spread(np.array([each.id for each in devices], "i"), mesh, P("x"))
    return per_device(lambda x: jax.lax.psum(x, "x"), mesh)(ids)


def sum_on(processes):
    return int(start_sum(devices_of(processes)).addressable_data(0)[0])


def block(before=lambda: None, after=lambda: None, offered=None):
    """The block's processes, and their devices' sum."""
    with live_devices(devices_of(offered) if offered else jax.devices()) as devices:
        before()
        total = start_sum(devices)
        after()
    return sorted({each.process_index for each in devices}), int(total.addressable_data(0)[0])


def committed(processes, devices=2):
    return processes, sum(p * devices + each for p in processes for each in range(devices))


def on(process, action):
    return lambda: action() if jax.process_index() == process else None


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def texts(outcomes):
    assert all(isinstance(each, Failure) for each in outcomes), outcomes
    return [each.text for each in outcomes]


def rejoin(job, rank, devices=2, **options):
    """Replaces a process, and runs blocks on the others until it has been in one."""
    job.replace(rank, **options)
    job.start(block, ranks=[rank])
    others, everyone = sorted({*range(job.size)} - {rank}), list(range(job.size))

    def has_joined():
        outcomes = job.on(others, block)
        assert outcomes == [outcomes[0]] * len(others) and not isinstance(outcomes[0], Failure)
        return outcomes[0] == committed(everyone, devices)

    until(has_joined)
    assert job.outcomes([rank]) == [committed(everyone, devices)]


def test_survivors_keep_their_arrays_and_executables_as_each_process_is_replaced(three):
    def keep():
        mesh = line()
        os.kept = spread(np.arange(6, dtype="i"), mesh, P("x"))
        os.compiled = per_device(lambda x: jax.lax.psum(x, "x"), mesh).lower(os.kept).compile()

    def use():
        with live_devices(jax.devices()):
            return int(os.compiled(os.kept).addressable_data(0)[0])

    three.run(keep)
    for victim in ALL:
        others = [each for each in ALL if each != victim]
        three.start(block, on(victim, die))
        for text in texts(three.outcomes(others)):
            assert f"process {victim} (" in text and "closed its connection" in text
        assert three.on(others, block) == [committed(others)] * 2
        rejoin(three, victim)
        three.on([victim], keep)
        assert three.run(use) == [15] * 3

    report = json.loads(run("pjrt_inspect", "cluster", "--json", "--job", job_id(three)).stdout)
    assert [(each["incarnation"], each["state"]) for each in report["processes"]] == [
        (2, "running")
    ] * 3
    assert [(each["index"], each["incarnation"]) for each in report["losses"]] == [
        (victim, 1) for victim in ALL
    ]


def job_id(job):
    def own():
        from jax_plugins.weft.recovery import attendance

        return attendance.current.session.caller.job

    return job.on([1], own)[0]


def test_only_launches_that_include_the_lost_process_fail(three):
    def donate_to_all():
        x = spread(np.arange(6, dtype="i"), line(), P("x"))
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"process 0 \("):
            jax.jit(lambda x: x - x.sum(), donate_argnums=0)(x).block_until_ready()
        return np.asarray(x.addressable_data(0)).tolist()

    three.start(sum_on, ALL, ranks=[1])  # Process 2 never makes this launch.
    three.processes[0].kill()
    assert "process 0 (" in texts(three.outcomes([1]))[0]
    three.wait_for_output("goes on without it", [1, 2])
    assert three.on([1, 2], donate_to_all) == [[2], [4]]
    assert three.on([1, 2], sum_on, [1, 2]) == [14, 14]
    assert three.on([2], sum_on, [2]) == [9]

    shown = run("pjrt_inspect", "cluster", "--job", job_id(three), COLUMNS=200).stdout
    assert "1 lost" in shown and "Losses" in shown and "is out of the job" in shown


def test_a_block_names_the_devices_that_it_lost(three):
    def lost():
        try:
            block(after=on(1, die))
        except Exception as error:
            return sorted(each.id for each in error.failed_devices)

    three.start(lost)
    assert three.outcomes([0, 2]) == [[2, 3]] * 2


def test_one_process_that_fails_a_block_fails_it_for_all(three):
    def refuse(*_):
        raise ValueError("no data é")

    def fail_unseen():
        mesh = line(jax.local_devices())

        def body(x):
            jax.debug.callback(refuse)
            return jax.lax.psum(x, "x")

        per_device(body, mesh)(spread(np.ones(2, "f"), mesh, P("x")))

    for moment in [on(1, refuse), lambda: None], [lambda: None, on(1, refuse)]:
        first, own, last = texts(three.attempt(block, *moment))
        assert own == "no data é"
        assert "process 1 (" in first and "ValueError: no data" in first and "no data" in last
        assert three.run(block) == [committed(ALL)] * 3
    assert all("no data" in text for text in texts(three.attempt(block, on(2, fail_unseen))))
    # One has a collective more than the others.
    assert all(
        "disagree" in t
        for t in texts(three.attempt(block, on(0, lambda: start_sum(jax.devices()))))
    )
    assert three.run(block) == [committed(ALL)] * 3


def test_a_block_that_is_interrupted_fails_for_the_others(three):
    def interrupt():
        raise KeyboardInterrupt

    def again():
        with contextlib.suppress(KeyboardInterrupt):
            block(interrupt)
        return block()

    three.start(again, ranks=[1])
    assert all("was interrupted" in text for text in texts(three.on([0, 2], block)))
    assert three.on([0, 2], block) + three.outcomes([1]) == [committed(ALL)] * 3


def test_a_death_between_the_two_votes_commits_for_all_survivors(three):
    def die_when_prepared():
        from jax_plugins.weft.recovery import attendance

        blocks = attendance.current.blocks
        vote = blocks._vote

        class Once:
            def any(self, flag):
                if vote.any(flag):
                    return True
                time.sleep(0.5)  # The others have then had its vote.
                die()

        blocks._vote = Once()

    three.on([1], die_when_prepared)
    # A busy machine may send a block to the coordinator instead.
    while three.processes[1].poll() is None:
        three.start(block)
        assert three.outcomes([0, 2]) == [committed(ALL)] * 2
        with contextlib.suppress(AssertionError):
            three.outcomes([1])
            continue
        three.processes[1].wait()
    assert three.on([0, 2], block) == [committed([0, 2])] * 2


def test_blocks_on_some_of_the_processes(three):
    def apart():
        own = [0, 1] if jax.process_index() < 2 else [2]
        return [block(offered=own) for _ in range(2 + len(own))][-1]

    assert three.run(apart) == [committed([0, 1])] * 2 + [committed([2])]
    assert three.run(sum_on, ALL) == [15] * 3
    three.processes[2].kill()
    three.wait_for_output("goes on without it", [0, 1])
    assert three.on([0, 1], apart) == [committed([0, 1])] * 2
    assert three.on([0, 1], block) == [committed([0, 1])] * 2


def test_a_replacement_that_does_not_fit_is_refused_alone(three):
    incumbent = three.replace(2)
    assert three.wait(ranks=[2]) == [1] and "process id 2 is taken by pid" in three.stderr(2)
    incumbent.kill()
    three.wait_for_output("goes on without it", [0, 1])
    three.replace(2, {"WEFT_LOCAL_DEVICES": "1"})
    assert "must have the devices of the process" in texts(three.on([2], jax.device_count))[0]
    three.processes[2].kill()
    three.replace(2)
    assert three.on([2], sum_on, [2]) == [9]
    assert "until its first live_devices block" in texts(three.on([2], sum_on, ALL))[0]
    texts(three.on([0, 1], block))
    assert three.on([0, 1], block) == [committed([0, 1])] * 2


def test_a_replacement_that_comes_too_late_does_not_run_the_job_again(coordinator):
    with RecoverableJob(coordinator, [1, 1]) as job:
        job.run(block)
        job.processes[1].kill()
        texts(job.on([0], block))
        job.replace(1)
        job.on([1], jax.device_count)
        job.start(block, ranks=[1])
        job.start(exit, 0, ranks=[0])
        assert job.wait() == [0, 0]
        assert "the job has finished" in job.stderr(1)


def test_a_forked_child_neither_harms_its_parent_nor_hides_its_death(three):
    def fork(seconds):
        assert subprocess.run(["true"], preexec_fn=lambda: None).returncode == 0
        if (child := os.fork()) == 0:
            time.sleep(seconds)
            os._exit(0)
        return child

    three.run(lambda: os.waitpid(fork(0), 0)[1])
    [child] = three.on([1], fork, 600)
    try:
        assert three.run(block) == [committed(ALL)] * 3 and "gRPC" not in three.stderr(1)
        three.processes[1].kill()
        assert all("closed its connection" in text for text in texts(three.on([0, 2], block)))
    finally:
        os.kill(child, signal.SIGKILL)


def test_the_backend_can_be_opened_again(three):
    def reopen():
        jax.extend.backend.clear_backends()
        return block(), jax.local_devices(backend="cpu")[0].platform, weft.status()["failure"]

    assert three.run(reopen) == [(committed(ALL), "cpu", None)] * 3


@pytest.mark.slow
def test_holding_the_gil_is_no_silence_but_a_freeze_is(coordinator):
    with RecoverableJob(coordinator, env={"WEFT_TEST_SILENCE": 2}) as job:
        job.run(block)
        assert job.run(block, on(0, lambda: ctypes.PyDLL(None).sleep(4))) == [committed(ALL, 1)] * 3
        job.start(block, on(0, lambda: os.kill(os.getpid(), signal.SIGSTOP)))
        assert all("was silent for 2 s" in text for text in texts(job.outcomes([1, 2])))
        frozen = job.processes[0]
        rejoin(job, 0, devices=1)
        frozen.send_signal(signal.SIGCONT)
        assert frozen.wait(60) == 1 and "process 0 is out of the job" in job.stderr(0)
        assert job.run(block) == [committed(ALL, 1)] * 3


@pytest.mark.slow
def test_a_replacement_on_another_host_and_two_hosts_that_cannot_reach_each_other():
    def large_sum():
        """Its algorithm depends on who shares a host."""
        with live_devices(jax.devices()) as devices:
            mesh, rows = (
                line(devices),
                np.arange(len(devices) << 18, dtype="i").reshape(-1, 1 << 18),
            )
            os.sums = getattr(os, "sums", {})
            add = os.sums.setdefault(mesh, per_device(lambda x: jax.lax.psum(x, "x"), mesh))
            total = add(spread(rows, mesh, P("x")))
        return np.array_equal(total.addressable_data(0)[0], rows.sum(0))

    with netns.network(4) as net, Coordinator(net.hosts[3]) as coordinator:
        hosts = [net.hosts[each] for each in (0, 1, 0)]
        with RecoverableJob(coordinator, env={"WEFT_TIMEOUT": 5}, hosts=hosts) as job:
            assert job.run(large_sum) == [True] * 3
            job.processes[2].kill()
            texts(job.on([0, 1], block))
            rejoin(job, 2, devices=1, host=net.hosts[2])
            assert job.run(large_sum) == [True] * 3

            net.separate(net.hosts[0], net.hosts[2])
            job.start(block)
            assert all("cut off from process 0" in text for text in texts(job.outcomes([0, 1])))
            assert job.wait(ranks=[2]) == [1]
            assert job.on([0, 1], block) == [committed([0, 1], 1)] * 2


@pytest.mark.parametrize("driver", ["named", "toy", "toy-ccl", "toy-native"])
def test_other_drivers_names_and_collective_libraries(coordinator, driver):
    if driver == "named":
        env = {"WEFT_PLATFORM": "driver", "WEFT_TRANSPORT": "tcp"}
    else:
        env = {**toy_environment(), "WEFT_DRIVER": driver, "TOY_DEVICE_COUNT": 2}
    with RecoverableJob(coordinator, [2, 2], env) as job:
        job.run(block)
        job.start(block, on(0, die))
        texts(job.outcomes([1]))
        rejoin(job, 0)
        # No launch fails this time, so nothing tells a communicator that its peer is gone.
        job.processes[1].kill()
        job.wait_for_output("goes on without it", [0])
        texts(job.on([0], block))
        rejoin(job, 1)
