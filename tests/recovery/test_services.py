"""JAX's store, barriers and preemption notice, and weft's metrics, in a recoverable job."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import netns
import numpy as np
import pytest
from arrays import line, spread
from jax._src import distributed
from jax.experimental import multihost_utils
from jax.experimental.multihost_utils import live_devices
from jax.sharding import PartitionSpec as P
from jobs import Job
from recoverable_jobs import Coordinator, RecoverableJob, until
from scraping import scrape
from test_blocks import block, committed, die, on, rejoin, texts

CALLS = [
    ("key_value_set", "a/b", "1"),
    ("key_value_set", "/a//b/", "2"),
    ("key_value_set", "a/b", "é", True),
    ("key_value_set_bytes", "a/c/d", b"\0x"),
    ("key_value_set", "ab", ""),
    ("key_value_try_get", "a/b"),
    ("key_value_try_get", "ab"),
    ("key_value_try_get_bytes", "a"),
    ("blocking_key_value_get", "a//b", 1000),
    ("blocking_key_value_get_bytes", "a/c/d", 1000),
    ("blocking_key_value_get", "none", 10),
    ("key_value_dir_get", "a"),
    ("key_value_dir_get_bytes", "a/c/"),
    ("key_value_dir_get", "none"),
    ("key_value_set", "n", "5"),
    ("key_value_increment", "n", -7),
    ("key_value_increment", "new", 3),
    ("key_value_increment", "a/b", 1),
    ("key_value_delete", "a/"),
    ("key_value_delete", "none"),
    ("key_value_dir_get", "a"),
    ("key_value_try_get", "ab"),
    ("wait_at_barrier", "alone", 1000, [0]),
    ("wait_at_barrier", "alone", 1000, [0]),
    ("wait_at_barrier", "without me", 1000, [1]),
    ("wait_at_barrier", "with all", 10),
]


def call(name, *args):
    return getattr(distributed.global_state.client, name)(*args)


@pytest.fixture
def coordinator():
    with Coordinator() as coordinator:
        yield coordinator


def test_the_store_answers_as_that_of_jax_does(coordinator):
    def answers():
        found = []
        for each in CALLS:
            try:
                found.append(call(*each))
            except jax.errors.JaxRuntimeError as error:
                found.append(str(error).partition(":")[0])
        return found, [name for name in dir(distributed.global_state.client) if name[0] != "_"]

    with RecoverableJob(coordinator, [1, 1]) as own, Job(forked=True) as stock:
        stock.start(answers, ranks=[0])
        [(found, methods)], [(expected, expected_methods)] = (
            own.on([0], answers),
            stock.outcomes([0]),
        )
        assert list(zip(CALLS, found, strict=True)) == list(zip(CALLS, expected, strict=True))
        assert set(methods) >= set(expected_methods)
        assert "Split it" in texts(own.on([0], call, "key_value_set", "k", "x" * (1 << 20)))[0]


def test_the_job_waits_for_a_coordinator_that_is_started_again(coordinator):
    with RecoverableJob(coordinator) as job:
        job.run(block)
        job.on([0], call, "key_value_set", "kept", "yes")
        job.start(call, "wait_at_barrier", "across", 120_000, ranks=[0])
        job.start(call, "blocking_key_value_get", "later", 120_000, ranks=[1])
        job.on([2], call, "key_value_increment", "count", 1)
        coordinator.kill()
        job.start(call, "key_value_increment", "count", 1, ranks=[2])
        coordinator.start()
        assert job.outcomes([2]) == [2]
        job.on([2], call, "key_value_set", "later", "here")
        assert job.outcomes([1]) == ["here"]
        assert job.on([1, 2], call, "wait_at_barrier", "across", 120_000) == [None] * 2
        assert job.outcomes([0]) == [None]

        def barrier_in_block():
            with live_devices(jax.devices()):
                call("wait_at_barrier", "doomed", 600_000)

        job.start(barrier_in_block, ranks=[1, 2])
        job.processes[0].kill()
        assert all("process 0 (" in text for text in texts(job.outcomes([1, 2])))
        assert all("needs process 0" in text for text in texts(job.on([1, 2], barrier_in_block)))
        rejoin(job, 0, devices=1)
        assert job.run(call, "key_value_try_get", "kept") == ["yes"] * 3


def test_a_coordinator_with_no_state_ends_the_job_when_it_is_started_again():
    with Coordinator(with_state=False) as coordinator, RecoverableJob(coordinator, [1, 1]) as job:
        job.run(block)
        coordinator.kill()
        coordinator.start()
        assert job.wait() == [1, 1] and "--state FILE" in job.stderr(0)


def test_a_notice_of_preemption_stops_all_at_one_step(coordinator):
    def run_until_notice(pace):
        for step in range(10**6):
            if multihost_utils.reached_preemption_sync_point(step):
                return step
            print("running", flush=True)
            time.sleep(pace)

    with RecoverableJob(coordinator) as job:
        job.run(block)
        job.processes[0].kill()
        job.start(run_until_notice, 0.01, ranks=[1])
        job.start(run_until_notice, 0.02, ranks=[2])
        job.wait_for_output("running", [1, 2])
        job.processes[2].send_signal(signal.SIGTERM)
        first, second = job.outcomes([1, 2])
        assert first == second > 0


@pytest.mark.slow
def test_orbax_saves_before_and_after_process_0_is_replaced(coordinator, tmp_path):
    values = np.arange(12, dtype="f")

    def save_and_restore(step):
        import orbax.checkpoint as ocp

        with live_devices(jax.devices()), ocp.CheckpointManager(tmp_path) as checkpoints:
            tree = {"x": spread(values + step, line(), P("x"))}
            checkpoints.save(step, args=ocp.args.StandardSave(tree))
            checkpoints.wait_until_finished()
            restored = checkpoints.restore(1, args=ocp.args.StandardRestore(tree))["x"]
            return checkpoints.all_steps(), multihost_utils.process_allgather(
                restored, True
            ).tolist()

    with RecoverableJob(coordinator, [1, 1]) as job:
        assert job.run(save_and_restore, 1) == [([1], list(values + 1))] * 2
        job.processes[0].kill()
        until(lambda: texts(job.on([1], block)))
        rejoin(job, 0, devices=1)
        assert job.run(save_and_restore, 2) == [([1, 2], list(values + 1))] * 2


@pytest.mark.slow
def test_an_asynchronous_save_fails_when_a_process_is_lost(coordinator, tmp_path):
    """Not process 0, for whose folders Orbax polls the file system."""

    def save():
        import orbax.checkpoint as ocp

        with live_devices(jax.devices()):
            checkpoints = ocp.CheckpointManager(tmp_path)
            tree = {"x": spread(np.ones(12, "f"), line(), P("x"))}
            checkpoints.save(1, args=ocp.args.StandardSave(tree))
            on(1, die)()
            checkpoints.wait_until_finished()

    with RecoverableJob(coordinator, [1, 1]) as job:
        job.start(save)
        assert "process 1 (" in texts(job.outcomes([0]))[0]
        assert job.on([0], block) == [committed([0], 1)]


def test_a_thread_that_a_block_started_stops_waiting_at_a_loss(coordinator):
    def wait_aside(name, *args):
        setattr(os, name, ThreadPoolExecutor(1).submit(call, *args))

    def result(name):
        return str(getattr(os, name).exception() or getattr(os, name).result())

    with RecoverableJob(coordinator) as job:
        job.on([0], wait_aside, "early", "blocking_key_value_get", "key", 600_000)
        job.run(block)
        job.on([0], wait_aside, "get", "blocking_key_value_get", "key", 600_000)
        job.on([0], wait_aside, "all", "wait_at_barrier", "all", 600_000)
        job.on([0], wait_aside, "pair", "wait_at_barrier", "pair", 600_000, [0, 1])
        job.processes[2].kill()
        texts(job.on([0, 1], block))
        job.on([1], wait_aside, "all", "wait_at_barrier", "another", 600_000)
        for text in job.on([0], result, "get") + job.on([0, 1], result, "all"):
            assert "the job has lost process 2" in text
        job.on([1], call, "wait_at_barrier", "pair", 600_000, [0, 1])
        job.on([1], call, "key_value_set", "key", "value")
        assert job.on([0], result, "pair") + job.on([0], result, "early") == ["None", "value"]


@pytest.mark.slow
def test_metrics_count_on_through_a_loss_and_follow_the_members():
    with (
        netns.network(1) as net,
        Coordinator(host := net.hosts[0]) as coordinator,
        RecoverableJob(
            coordinator, env={"WEFT_METRICS": "127.0.0.1:9400"}, hosts=[host] * 3
        ) as job,
    ):
        for _ in range(5):
            job.run(block)
        before = scrape(9400, host)
        job.start(block, on(2, die))
        job.outcomes([0, 1])
        assert job.on([0, 1], block) == [committed([0, 1], 1)] * 2
        after = scrape(9400, host)
        assert (before("members"), after("members"), after("processes")) == (3, 2, 3)
        assert after("epoch") > before("epoch")
        assert after("collectives_total") > before("collectives_total") >= 5
        rejoin(job, 2, devices=1)
        assert scrape(9402, host)("members", process=2) == 3
