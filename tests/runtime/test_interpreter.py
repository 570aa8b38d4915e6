"""Launches need nothing of Python: not the GIL, and no bytecode that a signal could land in."""

import contextlib
import ctypes
import gc
import queue
import re
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from arrays import assert_shards, line, per_device, spread
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import PartitionSpec as P

one_process = pytest.mark.on("4", "2-shm-toy")
any_driver = pytest.mark.on("4", "2+2-shm", "2+2-shm-toy")


def sharded_ones(*shape):
    return spread(np.ones((jax.device_count(), *shape), np.float32), line(), P("x"))


def mean_of_rows():
    return per_device(lambda row: lax.pmean(row, "x") + 1, line())


@contextlib.contextmanager
def handling_alarms(handler):
    before = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python drops an exception that lands in JAX's callback from the collector.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        gc.enable()


class Preempted(RuntimeError):
    pass


@any_driver
def test_queued_launches_finish_while_the_gil_is_held(job):
    def check():
        alone = jax.jit(lambda x: x @ x / len(x))
        together = per_device(lambda x: lax.pmean(x @ x / len(x), "x"), line())
        for step, value in (alone, jnp.ones((400, 400))), (together, sharded_ones(200, 200)):
            start = time.monotonic()
            for _ in range(10):
                value = step(value).block_until_ready()
            hold = 1 + 3 * (time.monotonic() - start)
            interval = sys.getswitchinterval()
            sys.setswitchinterval(1000)  # No other thread gets the GIL by asking for it.
            try:
                results = [value := step(value) for _ in range(10)]
                ctypes.PyDLL(None).usleep(int(hold * 1e6))
                assert results[-1].is_ready() and results[0].is_ready()
            finally:
                sys.setswitchinterval(interval)
            assert_shards(value, np.ones(value.shape, np.float32))

    job.run(check)


@pytest.mark.on("4", "2+2-shm")
def test_a_dropped_result_is_freed_while_the_gil_is_held(job):
    def check():
        def step(x):
            # The loop makes it slower than its dispatch.
            ones = lax.fori_loop(0, 4, lambda _, m: m @ m / len(m), x[:512, :512] / x[0, 0])
            return x + ones[0, 0]

        step, value, steps = jax.jit(step), jnp.ones((3000, 3000)), 16
        step(value).block_until_ready()
        start = time.monotonic()
        step(value).block_until_ready()
        hold = 0.5 + 2 * steps * (time.monotonic() - start)
        process, interval = psutil.Process(), sys.getswitchinterval()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = process.memory_info().rss
        sys.setswitchinterval(1000)
        try:
            for _ in range(steps):
                value = step(value)
            ctypes.PyDLL(None).usleep(int(hold * 1e6))
        finally:
            sys.setswitchinterval(interval)
        assert value[-1, -1] == steps + 1
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        assert peak - before < steps // 2 * value.nbytes

    job.run(check)


@any_driver
def test_a_launch_runs_no_bytecode(job):
    def check():
        together, alone = mean_of_rows(), jax.jit(lambda x, y: x + y, donate_argnums=0)
        rows, total = sharded_ones(3), jnp.zeros(3)
        called = []
        for watched in (False, True):
            watch = lambda frame, event, _: event == "call" and called.append(frame.f_code)  # noqa: E731
            hosts = [np.ones(size, np.float32)[-3:] for size in range(3, 35)]
            sys.setprofile(watch if watched else None)
            threading.setprofile(watch if watched else None)
            for host in hosts:
                rows, total = together(rows), alone(total, host)
            sys.setprofile(None)
            threading.setprofile(None)
        assert [code for code in called if "weft" in code.co_filename] == []
        assert_shards(rows, np.full(rows.shape, 65, np.float32))
        assert_shards(total, np.full(3, 64, np.float32))

    job.run(check)


@one_process
def test_a_signal_handler_can_use_jax(job):
    def check():
        step, total = mean_of_rows(), jax.jit(jnp.sum)
        state, steps, saved = sharded_ones(2), 0, []
        total(step(step(state)))
        total(state)

        def save(*_):
            saved.append((steps, float(total(state)) / state.size - 1))
            signal.setitimer(signal.ITIMER_REAL, 0.003)

        with handling_alarms(save):
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            while len(saved) < 50:
                state, steps = step(state), steps + 1
        assert all(counted == computed for counted, computed in saved)

    job.run(check)


@one_process
def test_a_finalizer_can_use_jax(job):
    def check():
        step, total, rows, seen = mean_of_rows(), jax.jit(jnp.sum), sharded_ones(2), []
        state = step(step(rows))
        total(rows)

        class Cycle:
            def __init__(self):
                self.itself = self

            def __del__(self):
                seen.append(float(total(rows)))

        thresholds = gc.get_threshold()
        try:
            for turn in range(200):
                gc.set_threshold(1 + turn % 20, 1 << 20)
                Cycle()
                state = step(state)
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
        assert seen == [rows.size] * 200
        assert_shards(state, np.full(rows.shape, 203, np.float32))

    job.run(check)


@one_process
@pytest.mark.parametrize("error", [Preempted, KeyboardInterrupt])
def test_an_exception_from_a_signal_handler_arrives_as_itself_and_spoils_nothing(job, error):
    def check():
        def interrupt(*_):
            raise error

        step, state = mean_of_rows(), sharded_ones(2)
        step(step(state))
        with handling_alarms(interrupt):
            for turn in range(30):
                with pytest.raises(error):
                    signal.setitimer(signal.ITIMER_REAL, 0.001 + turn * 1e-4)
                    while True:
                        state = step(state)
                assert np.unique(state).size == 1

            # Waits that are long enough for a handler to run inside them.
            gate = threading.Event()
            held = jax.jit(lambda x: io_callback(lambda v: gate.wait(60) * v, x, x))
            add, ones = jax.jit(lambda x: x + 1), jnp.ones(())
            add(ones)

            def run_far_ahead(value):
                while True:
                    value = add(value)

            for wait in (float, np.asarray, jax.device_get, jax.block_until_ready, run_far_ahead):
                gate.clear()
                result = held(ones)
                with pytest.raises(error):
                    signal.setitimer(signal.ITIMER_REAL, 0.3)
                    wait(result)
                gate.set()
                assert float(result) == 1

    job.run(check)


@one_process
def test_ctrl_c_during_a_compile_is_never_lost(job):
    def check():
        def interrupt(*_):
            raise KeyboardInterrupt

        rows = sharded_ones(2)
        start = time.monotonic()
        jax.jit(lambda x: x.sum() * 99).lower(rows).compile()
        usual = time.monotonic() - start
        with handling_alarms(interrupt):
            for turn in range(12):
                lowered = jax.jit(lambda x, turn=turn: x.sum() * turn).lower(rows)
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, usual * (turn + 1) / 16)
                    lowered.compile()
                    time.sleep(10)
                assert float(lowered.compile()(rows)) == rows.size * turn

    job.run(check)


@one_process
def test_a_callback_can_wait_for_a_thread_that_uses_jax(job):
    def check():
        batches, total, rows = queue.Queue(1), jax.jit(jnp.sum), sharded_ones(1)

        def load():
            for number in range(5):
                time.sleep(0.05)
                batches.put(np.asarray(jnp.ones(2) * number) + np.asarray(total(rows)) - rows.size)

        step = jax.jit(lambda x: x + io_callback(lambda: batches.get(timeout=60), x))
        loader, state = threading.Thread(target=load), jnp.zeros(2)
        loader.start()
        for _ in range(5):
            state = step(state)
        assert state.tolist() == [10, 10]
        loader.join()

    job.run(check)


@one_process
def test_a_partitioning_rule_sees_its_callers_settings(job):
    def check():
        double = custom_partitioning(lambda x: x * 2)
        double.def_partition(
            lambda mesh, given, result: (
                mesh,
                lambda x: x * 2,
                result.sharding,
                (given[0].sharding,),
            ),
            sharding_rule="i -> i",
        )
        rows = np.arange(8) + 2.0**40
        with jax.enable_x64(True):
            assert_shards(jax.jit(double)(spread(rows, line(), P("x"))), rows * 2)

    # Older JAX compiles on a thread of its own, for any backend.
    if jax.__version_info__ < (0, 12):
        pytest.skip("this JAX loses a thread's settings before weft is called")
    job.run(check)


@pytest.mark.on("4")
def test_numpy_arguments_are_read_as_they_were_at_the_call(job):
    def check():
        slow = jax.jit(lambda x, m: x + (m @ m)[0, 0] * 0)
        room, matrix = np.zeros(64, np.float32), jnp.ones((256, 256))
        host = room[-room.ctypes.data % 64 // 4 + 1 :][:8]  # Not aligned, so never shared.
        results = []
        for turn in range(100):
            host[:] = turn
            with jax.transfer_guard_device_to_device("disallow"):
                results.append(slow(host, matrix))
        assert [each.tolist() for each in results] == [[turn] * 8 for turn in range(100)]
        with jax.transfer_guard("disallow"):
            assert jax.device_get(slow(jax.device_put(host), matrix)).tolist() == [99] * 8

    job.run(check)


@pytest.mark.on("4")
def test_the_finalizer_of_a_numpy_argument_can_read_a_sharded_array(job):
    def check():
        rows, add, seen = sharded_ones(2), jax.jit(lambda x: x + 1), []
        steps = [add, jax.jit(lambda x: jax.pure_callback(np.negative, x, x))]
        add(rows)
        for turn in range(100):
            room = np.zeros(5016, np.float32)
            weakref.finalize(room, lambda: seen.append(np.asarray(add(rows)).sum()))
            # Aligned, so that it is shared, and let go of by whichever thread calls jaxlib next.
            last = steps[turn % 2](room[-room.ctypes.data % 64 // 4 :][:5000])
        last.block_until_ready()
        assert set(seen) == {2 * rows.size}

    job.run(check)


@one_process
def test_an_effects_barrier_waits_for_launches_with_and_without_collectives(job):
    def check():
        log, rows = [], sharded_ones(1)

        def note(name, delay):
            jax.debug.callback(lambda delay: (time.sleep(float(delay)), log.append(name)), delay)

        alone = jax.jit(lambda delay: note("alone", delay))
        together = jax.jit(lambda delay, x: (note("together", delay), x.sum())[1])
        launches = [alone, lambda delay: together(delay, rows)]
        for first, second in launches, launches, launches[::-1]:
            first(0.3), second(0.0)
            jax.effects_barrier()
            assert sorted(log) == ["alone", "together"]
            log.clear()

    job.run(check)
