"""How long a client's threads and descriptors last, and what works at exit and after a fork."""

import json

import pytest
from faults import Trial
from jobs import INITIALIZE, Processes, Script
from plugins import driver_environment


@pytest.mark.parametrize("name", ["2", "2-shm-toy", "1+1-tcp"])
def test_clearing_the_backends_frees_the_client(name):
    source = """
        import contextlib, gc, psutil
        from pathlib import Path
        from jax.extend.backend import clear_backends
        from jax_plugins.weft.job import lifecycle

        def used():
            if SIZE == 1:
                return np.array([psutil.Process().num_threads(), psutil.Process().num_fds()])
            # gRPC's pools size themselves, so threads are counted if weft's, XLA's or Python's.
            threads = len(sys._current_frames())
            for name in Path("/proc/self/task").glob("*/comm"):
                with contextlib.suppress(OSError):
                    threads += name.read_text().startswith(("weft", "tf_"))
            return np.array([threads, psutil.Process().num_fds()])

        def run(rounds):
            for _ in range(rounds):
                Sum().check()
                clear_backends()
                gc.collect()
            # JAX may hold the client before the latest, and a peer the job before that.
            assert len(lifecycle.backends) <= 3
            # A job that a peer leaves later is freed only when a backend next opens or closes.
            while SIZE > 1 and len(lifecycle.backends) > 1:
                time.sleep(0.01)
                lifecycle.sweep()

        if SIZE > 1:
            # JAX's own cpu backend can be opened only once in a job.
            jax.config.update("jax_platforms", "weft")
        run(3)
        time.sleep(1)  # Idle threads end by themselves.
        early = used()
        meet("early")
        run(7)
        deadline = time.monotonic() + 30
        while ((grown := used() - early) > (1, 0)).any() and time.monotonic() < deadline:
            time.sleep(0.05)
        write_note(f"grown-{RANK}", grown.tolist())
        meet("late")
    """
    with Trial(name, source) as job:
        assert set(job.wait()) == {0}
        for rank in job.ranks:
            threads, descriptors = job.note(f"grown-{rank}")
            assert threads <= 1 and descriptors <= 0


THREADS = """
    import jax, numpy as np, psutil
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    x = jax.device_put(np.ones((256, 256), "f"), rows)
    assert float(jax.jit(lambda x: (x @ x).sum())(x)) == 256**3
    jax.debug.callback(lambda _: None, x[0, 0])
    print(psutil.Process().num_threads())
"""


def test_a_process_has_few_more_threads_than_stock_jax():
    counts = {}
    for platform in ("cpu", ""):
        env = {"NPROC": 96, "JAX_PLATFORMS": platform, "JAX_NUM_CPU_DEVICES": 2}
        with Processes(THREADS, [None], env=env) as script:
            assert script.wait() == [0]
            counts[platform] = int(script.stdout(0))
    assert 96 < counts[""] <= 1.5 * counts["cpu"]


@pytest.mark.parametrize("driver", [None, "toy"])
def test_a_collective_works_in_the_last_exit_handler(driver):
    first = """
import atexit

def last():
    from jax.experimental import multihost_utils
    total.check()
    Sum(16).check()
    print(multihost_utils.process_allgather(RANK).tolist())

atexit.register(last)
"""
    source = first + INITIALIZE + "from faults import Sum\ntotal = Sum()\ntotal.check()\n"
    with Processes(source, env=driver_environment(driver, 1)) as job:
        assert job.wait() == [0, 0]
        assert [(job.stdout(rank), job.complaints(rank)) for rank in (0, 1)] == [
            ("[0, 1]\n", "")
        ] * 2


FORK = """
    import json, sys, threading, time, warnings
    import jax.numpy as jnp, numpy as np
    from jax.experimental import io_callback
    from faults import Sum

    warnings.simplefilter("ignore")
    add, square, total = jax.jit(lambda x: x + 1), jax.jit(lambda x: x @ x), Sum()
    small, large = add(jnp.ones(4)), square(jnp.ones((300, 300))).block_until_ready()
    add(small), add(np.ones(4, "f"))
    total.check()
    entered, gate = threading.Event(), threading.Event()
    hold = lambda value: entered.set() or gate.wait() * value
    pending = jax.jit(lambda x: io_callback(hold, x, x))(small)
    entered.wait()  # Until then its thread may hold JAX's own locks.
    cases = {
        "read": lambda: np.asarray(large)[0, 0] / 150,
        "put": lambda: np.asarray(jax.device_put(np.float32(2))),
        "small launch": lambda: np.asarray(add(small))[0] - 1,
        "from NumPy": lambda: np.asarray(add(np.ones(4, "f")))[0],
        "large launch": lambda: np.asarray(square(large))[0, 0] * 2 / 300**3,
        "compile": lambda: np.asarray(jax.jit(lambda x: x * 3 - 4)(small))[0],
        "pending": lambda: np.asarray(pending)[0],
        "collective": lambda: total.check() or 2,
    }
    children = []
    for name, case in cases.items():
        if child := os.fork():
            children.append(child)
            continue
        try:
            outcome = float(case())
        except Exception as error:
            outcome = str(error)
        os.write(1, json.dumps([name, outcome]).encode() + b"\\n")
        os._exit(0)
    gate.set()
    assert not any(os.waitpid(child, 0)[1] for child in children)
    total.check()
"""


@pytest.mark.parametrize("driver", [None, "toy", "xla"])
def test_a_forked_child_gets_an_answer_or_an_error(driver):
    with Script(FORK, [2], env=driver_environment(driver, 2), forked=True) as script:
        assert script.wait() == [0]
        outcomes = dict(map(json.loads, script.stdout(0).splitlines()))
    assert len(outcomes) == 8
    assert all(each == 2 or "forked child" in str(each) for each in outcomes.values()), outcomes
    assert outcomes["pending"] != 2 and outcomes["collective"] != 2
    if driver is None:  # What stock CPU can do there.
        assert {outcomes[name] for name in ("read", "put", "small launch", "from NumPy")} == {2}
