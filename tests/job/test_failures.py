"""A process dies, leaves or freezes while the others wait for it."""

import signal
import time

import pytest
from faults import Trial, named_in
from overlap import overlapping

LOOP = """
    total = Sum({size})
    meet("compiled")  # Or a short WEFT_TIMEOUT could pass while another process compiles.
    total.check()
    meet()
    with recording():
        total.forever({wait})
"""
AS_NUMPY = "lambda result: np.asarray(result.addressable_data(0))"


@pytest.mark.parametrize(
    ("name", "victim", "size", "wait"),
    [
        ("1+1+1+1-tcp", 2, "LARGE", ""),
        pytest.param("2+1+2-shm", 1, 8, AS_NUMPY, id="2+1+2-shm-numpy"),
        ("1+2+1-shm-toy", 2, "LARGE", ""),
        ("1+1+1-tls", 1, "LARGE", ""),
    ],
)
def test_a_killed_process_is_named_by_all(name, victim, size, wait):
    with Trial(name, LOOP.format(size=size, wait=wait)) as job:
        job.ready()
        time.sleep(0.2)
        killed = job.signal(victim, signal.SIGKILL)
        job.check_blamed(victim, "closed its connection", by=killed + 2)
        assert set(job.statuses(killed + 7, job.others(victim))) == {1}


def test_a_loop_that_never_waits_for_a_result_raises_too():
    source = """
        total = Sum()
        meet()
        with recording():
            while True:
                total.launch()
    """
    with Trial("1+1-shm", source) as job:
        job.ready()
        job.check_blamed(1, "closed its connection", by=job.signal(1, signal.SIGKILL) + 2)


@pytest.mark.parametrize("frozen", [0, 0.6], ids=["closed", "reset"])
def test_the_death_of_process_zero_is_printed_before_jax_aborts_the_rest(frozen):
    """One that dies with heartbeats unread resets its connections, as a firewall would."""
    with Trial("1+1+1-tcp", LOOP.format(size=8, wait="")) as job:
        job.ready()
        if frozen:
            job.signal(0, signal.SIGSTOP)
            time.sleep(frozen)
        killed = job.signal(0, signal.SIGKILL)
        job.statuses(killed + 7)
        for rank in job.others(0):
            lines = [line for line in job.stderr(rank).splitlines() if line.startswith("weft:")]
            assert named_in("".join(lines)) == {0}
            assert "closed its connection" in lines[0]


def test_a_forked_child_does_not_hide_its_parents_death():
    source = """
        import multiprocessing
        total = Sum()
        context = multiprocessing.get_context("fork")
        brief = context.Process(target=print)
        brief.start()
        brief.join()
        total.check()
        if RANK == 1:
            context.Process(target=time.sleep, args=[4]).start()
            meet()
            mark()
            os._exit(0)
        meet()
        with recording():
            total.check()
    """
    with Trial("1+1-shm", source) as job:
        job.check_blamed(1, "closed its connection", by=job.note("fault") + 2)


@pytest.mark.parametrize(
    ("name", "victim", "warm", "action", "why", "status"),
    [
        ("1+1+1-shm", 0, True, "sys.exit()", "finished its program", 0),
        ("1+1+1-tcp-toy", 1, False, "sys.exit(3)", "(status 3|finished its program)", 3),
        ("1+2+1-tcp", 1, True, "raise ValueError('bad batch')", "raised ValueError: bad batch", 1),
        ("1+1-shm-toy", 0, False, "raise ValueError('bad batch')", "raised ValueError", 1),
        ("1+1-tcp", 1, False, "jax.distributed.shutdown(); sys.exit()", "finished its program", 0),
    ],
)
def test_a_process_that_ends_early_is_named(name, victim, warm, action, why, status):
    source = f"""
        total = Sum()
        if {warm}:
            total.check()
        meet()
        print("the last line")
        if RANK == {victim}:
            mark()
            {action}
        with recording():
            total.check()
    """
    with Trial(name, source) as job:
        job.check_blamed(victim, why, by=job.note("fault") + 5)
        last = max(job.raised(rank).at for rank in job.others(victim))
        assert job.statuses(last + 5) == [status if rank == victim else 1 for rank in job.ranks]
        assert all(job.stdout(rank) == "the last line\n" for rank in job.ranks)


@overlapping(5)
@pytest.mark.parametrize(
    ("name", "victim", "size"), [("1+1+1+1-shm", 3, 8), ("1+1+2-tcp-toy", 0, "LARGE")]
)
def test_a_frozen_process_is_blamed_and_not_those_that_wait_for_it(name, victim, size):
    with Trial(name, LOOP.format(size=size, wait=""), WEFT_TIMEOUT=3) as job:
        job.ready()
        running = time.monotonic()
        frozen = job.signal(victim, signal.SIGSTOP)
        job.check_blamed(victim, "frozen or cut off", by=frozen + 3 + 3)
        assert all(job.raised(rank).at > running + 2.5 for rank in job.others(victim))
        assert set(job.statuses(frozen + 11, job.others(victim))) == {1}


@overlapping(4)
def test_a_short_pause_heals():
    source = """
        total = Sum(LARGE)
        total.check()
        for turn in range(SIZE):
            meet(f"turn{turn}")
            result = total.launch()
            if RANK == turn:
                signal.raise_signal(signal.SIGSTOP)
            total.check()
    """
    with Trial("1+1-shm", source, WEFT_TIMEOUT=8) as job:
        for turn in job.ranks:
            job.wait_until_stopped(turn)
            time.sleep(2)
            job.signal(turn, signal.SIGCONT)
        assert job.wait() == [0, 0]
        assert "weft" not in job.logs()


@pytest.mark.slow
@overlapping(32)
@pytest.mark.parametrize(
    ("name", "before", "delay"),
    [
        ("1+1+1-shm", "total = Sum()", "ctypes.PyDLL(None).sleep(32)"),
        ("1+1-tcp-toy", "total = Sum(LARGE); total.check()", "time.sleep(32)"),
        ("1+1-tcp", "total = None", "time.sleep(34)"),
    ],
    ids=["holding the GIL", "sleeping", "before joining"],
)
def test_a_slow_process_is_named_in_a_warning_and_waited_for_quietly(name, before, delay):
    source = f"""
        import ctypes
        {before}
        meet()
        if RANK == SIZE - 1:
            {delay}
        start = time.process_time()
        (total or Sum()).check()
        print(time.process_time() - start)
    """
    with Trial(name, source) as job:
        assert set(job.wait()) == {0}
        slow = job.ranks[-1]
        for rank in job.others(slow):
            [warning] = job.complaints(rank).splitlines()
            assert "30 s" in warning and named_in(warning) == {slow}
            assert float(job.stdout(rank)) < 0.1 * 32


@overlapping(4)
def test_a_script_can_catch_the_error_and_finish_its_work():
    source = """
        total = Sum()
        total.check()
        meet()
        if RANK == 2:
            os._exit(9)
        for _ in range(2):
            try:
                total.forever()
            except jax.errors.JaxRuntimeError as error:
                assert "process 2" in str(error)
        time.sleep(4 * RANK)
        print(jax.numpy.arange(4).sum())
    """
    with Trial("1+1+1-tcp", source) as job:
        assert job.wait() == [0, 0, 9]
        assert job.stdout(0) == job.stdout(1) == "6\n"
