"""Recoverable programs as users start them."""

import os
import re
import signal
import threading
from pathlib import Path

import pytest
from jobs import Script
from launchers import Cluster
from recoverable_jobs import Coordinator, until

EXAMPLES = Path(__file__).parents[2] / "examples"
# It passes no state from one block to the next, and uses JAX's own names alone.
SUMS = """
import jax, jax.numpy as jnp
from jax.experimental.multihost_utils import live_devices
jax.config.update("jax_enable_recoverability", True)
jax.distributed.initialize(heartbeat_timeout_seconds=3)
"""
LOOP = """
import os, time
while not os.path.exists("stop"):
    try:
        with live_devices(jax.devices()) as devices:
            jax.set_mesh(jax.make_mesh((len(devices),), ("i",), devices=devices))
            total = int(jnp.sum(jax.device_put(jnp.arange(len(devices)) + 1, jax.P("i"))))
    except Exception as error:
        print("failed:", error, flush=True)
    else:
        print("pid", os.getpid(), "has", total, flush=True)
    time.sleep(0.02)
"""


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


class Output:
    """What launchers print, as it comes."""

    def __init__(self, *launchers):
        self.lines, self._readers = [], []
        for launcher in launchers:
            self.follow(launcher)

    def follow(self, launcher):
        lines = map(bytes.decode, launcher.stdout)
        self._readers.append(threading.Thread(target=lambda: [self.lines.append(x) for x in lines]))
        self._readers[-1].start()

    def next(self, pattern):
        """The first match from now on."""
        start = len(self.lines)
        find = lambda: next(filter(None, (re.search(pattern, x) for x in self.lines[start:])), None)  # noqa: E731
        return until(find, lambda: f"{pattern} after {self.lines[-10:]}")

    def whole(self):
        for reader in self._readers:
            reader.join()
        return "".join(self.lines)

    def pid(self, index, total):
        return int(self.next(rf"\[{index}\] pid (\d+) has {total}\n")[1])


@pytest.mark.slow
def test_each_process_in_turn_is_replaced_and_then_the_job_goes_on_without_one(cluster):
    cluster.write(SUMS + LOOP)
    job = cluster.start("-n 3 --max-replacements 3 job.py")
    output = Output(job)
    for index, number in enumerate([signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL]):
        pid = output.pid(index, 6)
        os.kill(pid, number)
        output.pid((index + 1) % 3, 3)
        assert output.pid(index, 6) != pid
    os.kill(output.pid(0, 6), signal.SIGKILL)
    output.pid(1, 3), output.pid(2, 3)
    (cluster.folder / "stop").touch()
    assert job.wait(120) == 0
    assert output.whole().count("[1] failed") == 3
    assert "no replacement is left" in job.stderr.read().decode()


@pytest.mark.slow
def test_a_job_outlives_host_0_with_a_coordinator_of_its_own(cluster):
    cluster.write(SUMS + LOOP)
    with Coordinator() as coordinator:
        env = {"WEFT_COORDINATOR": coordinator.address}
        first, second = (cluster.host(index, env=env) for index in range(2))
        output = Output(first, second)
        output.pid(1, 3)
        first.kill()
        output.pid(1, 1)
        output.follow(first := cluster.host(0, env=env))
        output.pid(0, 3), output.pid(1, 3)
        (cluster.folder / "stop").touch()
        assert [first.wait(120), second.wait(120)] == [0, 0]
        output.whole()


def test_a_death_before_the_first_use_of_a_device_is_made_good(cluster):
    cluster.write(
        SUMS
        + """
if me == 0 and os.environ["WEFT_RUN_REPLACEMENT"] == "0":
    os.kill(os.getpid(), signal.SIGKILL)
with live_devices(jax.devices()) as devices:
    print(len(devices))
"""
    )
    job = cluster.run("-n 2 --max-replacements 1 job.py")
    assert (job.returncode, sorted(job.out.splitlines())) == (0, ["[0] 2", "[1] 2"]), job.err


@pytest.mark.slow
def test_a_failure_after_the_last_block_is_not_hidden_by_a_replacement(cluster):
    cluster.write(SUMS + "with live_devices(jax.devices()): pass\nassert me, 'the disk is full'")
    job = cluster.run("-n 2 --max-replacements 3 job.py")
    assert job.returncode == 1 and job.err.count("Traceback") == 1


@pytest.mark.slow
def test_the_example_heals_a_replacement_and_trains_as_if_unharmed(cluster):
    program = f"{EXAMPLES / 'train_through_losses.py'} --width=8 --layers=1 --steps=1000000"
    job = cluster.start(f"-n 2 --max-replacements 1 {program}")
    output = Output(job)
    output.next(r"\[1\] step \d\d+ on 2 devices")
    [first, _] = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(first), signal.SIGKILL)
    alone = int(output.next(r"\[1\] step (\d+) on 1 devices")[1])
    assert int(output.next(r"\[0\] step (\d+) on 2 devices")[1]) > alone
    output.next(r"\[1\] step \d+ on 2 devices")
    job.kill()
    losses = sorted(
        {(int(n), x) for n, x in re.findall(r"step (\d+) on .*: loss (\S+)", output.whole())}
    )
    assert [step for step, _ in losses] == list(range(1, len(losses) + 1))
    assert float(losses[-1][1]) < float(losses[0][1])


@pytest.mark.slow
def test_with_no_preparation_a_job_outlives_any_process_but_the_first():
    source = SUMS.replace("jax.distributed.initialize(heartbeat_timeout_seconds=3)", "")
    with Script(LOOP, [1, 1, 1], {"JAX_ENABLE_RECOVERABILITY": "1"}, prelude=source) as job:
        job.wait_for_output("has 6")
        job.processes[1].kill()
        job.wait_for_output("has 3", [0, 2])
        job.replace(1)
        job.wait_for_output(f"pid {job.processes[1].pid} has 6", [1])
        (job.folder / "stop").touch()
        assert job.wait() == [0, 0, 0]
        assert "import jax_plugins.weft.recoverable" in job.stderr(0)


@pytest.mark.slow
def test_the_flag_is_too_late_after_initialize(cluster):
    cluster.write("""
        import jax
        from jax.experimental.multihost_utils import process_allgather
        jax.distributed.initialize()
        jax.config.update("jax_enable_recoverability", True)
        print(process_allgather(me + 1).sum())
    """)
    job = cluster.run("-n 2 job.py")
    assert job.returncode == 0 and job.out.count("] 3") == 2
    assert "weft: jax_enable_recoverability was set after" in job.err
    assert "use weft-run" not in job.err


@pytest.mark.parametrize("index", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_in_any_job_a_process_that_ends_without_using_a_device_is_named(cluster, index):
    cluster.write(f"import jax\njax.distributed.initialize()\nme == {index} or jax.devices()")
    job = cluster.run("-n 2 --grace 0.5 job.py")
    assert job.returncode == 1 and "ended without using a device" in job.err
    assert "SIGABRT" not in job.err


@pytest.mark.slow
def test_in_any_job_weft_and_not_jax_decides_how_long_a_freeze_may_last(cluster):
    """The program says what timeout JAX was given, which would take 100 s to see."""
    cluster.write("""
        import jax
        from jaxlib import _jax
        make = _jax.get_distributed_runtime_service
        def show(*args, **options):
            print(options["heartbeat_timeout"])
            return make(*args, **options)
        _jax.get_distributed_runtime_service = show
        jax.distributed.initialize()
    """)
    for env, least, most in [
        ({"WEFT_TIMEOUT": "500"}, 501, 9999),
        ({"JAX_PLATFORMS": "cpu"}, 100, 100),
    ]:
        job = cluster.run("-n 2 job.py", env=env)
        assert job.returncode == 0 and least <= int(job.out.split()[1]) <= most
