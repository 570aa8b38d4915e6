"""`pjrt_inspect cluster FOLDER`, on what jobs leave under `weft-run --log-dir`."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
from commands import inspect_json, run
from launchers import Bench
from recoverable_jobs import until

FORMAT_1 = Path(__file__).with_name("flight-format-1")
PROGRAM = """
import jax, numpy as np
{setup}
jax.distributed.initialize()
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
x = jax.make_array_from_process_local_data(rows, np.ones(1, "f"))

@jax.jit
def total(x):
    return x.sum()

def load_batch():
    {fault}

for step in range(1000):
    if (me, step, attempt) == (1, 5, 0):
        load_batch()
    total(x).block_until_ready()
    if step == 5:
        break
"""
LINE_OF_SUM = "job.py:12"


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


def write(bench, fault, setup=""):
    bench.write(PROGRAM.format(fault=fault, setup=setup))
    return bench.folder / "logs"


def states(report):
    return [each["state"] for each in report["processes"]]


def launches(report, process, state):
    own = (each for each in report["collectives"] if each["process"] == process)
    return [each["launch"] for each in own if each["state"] == state]


@pytest.mark.slow
def test_a_job_that_timed_out_gets_the_diagnosis_that_it_had_while_it_was_stuck(bench):
    logs = write(bench, "time.sleep(600)")
    env = {"WEFT_TIMEOUT": "4", "WEFT_TOKEN": "correct horse"}
    launcher = bench.run("-n 3 --log-dir logs job.py", env=env)
    assert launcher.returncode == 1 and f"pjrt_inspect cluster {logs}" in launcher.err
    assert f"raise WEFT_TIMEOUT. (collective at {LINE_OF_SUM})" in launcher.err
    report = inspect_json("cluster", logs, "--stacks")
    assert (states(report), report["causes"]) == (["waiting", "running", "waiting"], [1])
    for wait in report["waits"]:
        assert (wait["cause"], wait["source"]) == (1, LINE_OF_SUM) and wait["seconds"] > 3
    [stack] = (each for each in report["stacks"] if each["processes"] == [1])
    assert [frame["function"] for frame in stack["frames"]] == ["<module>", "load_batch"]
    text = run("pjrt_inspect", "cluster", logs).stdout
    assert "error: The job failed: no progress for" in text
    assert "end of the chain, process 1 (" in text and "has not reached this collective" in text
    assert not any("horse" in path.read_text() for path in logs.rglob("*.json"))


@pytest.mark.slow
def test_a_killed_process_has_its_very_last_collective_and_each_attempt_is_kept(bench):
    logs = write(bench, "os.kill(os.getpid(), signal.SIGKILL)")
    assert bench.run("-n 2 --max-restarts 1 --log-dir logs job.py").returncode == 0
    latest = inspect_json("cluster", logs)
    assert states(latest) == ["finished"] * 2 and latest["record"]["failure"] is None
    [first] = {each.name for each in (logs / "flight").iterdir()} - {latest["job"]}
    assert first[:12] in latest["findings"][0]["message"]
    report = inspect_json("cluster", logs, "--job", first[:12])
    killed = report["processes"][1]
    assert (killed["state"], killed["exit"]) == ("gone", "killed by SIGKILL")
    assert launches(report, 1, "done") == launches(report, 0, "done") == [1, 2, 3, 4, 5]
    assert report["record"]["failure"] == "process 1 was killed by SIGKILL"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "state", "cause"),
    [("sys.exit(3)", "gone", "failed with exit code 3"), ("{}[7]", "failed", "raised KeyError: 7")],
)
def test_the_process_that_ended_the_job_is_named_and_not_its_victim(bench, fault, state, cause):
    logs = write(bench, fault)
    bench.run("-n 2 --log-dir logs job.py")
    report = inspect_json("cluster", logs, "--stacks")
    assert re.search(f"^The job failed: process 1.* {cause}", report["findings"][0]["message"])
    assert states(report)[1] in (state, "running" if report["waits"] else state)
    where = {p: each["frames"] for each in report["stacks"] for p in each["processes"]}
    assert (where[0][0]["function"], where[0][0]["line"]) == ("<module>", 20)
    assert state == "gone" or where[1][-1]["function"] == "load_batch"


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 5])
def test_a_recoverable_job_fails_only_if_its_launcher_says_so(bench, status):
    bench.write(f"""
        import jax
        jax.config.update("jax_enable_recoverability", True)
        jax.distributed.initialize()
        jax.devices()
        time.sleep(1 + me)
        {f"os._exit({status})" if status else ""}
    """)
    launcher = bench.run("-n 2 --log-dir logs job.py")
    assert (launcher.returncode, "pjrt_inspect cluster" in launcher.err) == (status, bool(status))
    report = inspect_json("cluster", bench.folder / "logs")
    if status:
        assert "failed with exit code 5" in report["findings"][0]["message"]
    else:
        assert states(report) == ["finished"] * 2
        assert [each["message"] for each in report["findings"]] == ["The record shows no failure."]


@pytest.mark.slow
@pytest.mark.parametrize("recoverable", [True, False])
def test_a_job_can_end_while_a_failed_process_waits_for_a_slow_disk(bench, recoverable):
    bench.write(f"""
        import jax, pathlib
        from jax_plugins.weft.job import flight
        jax.config.update("jax_enable_recoverability", {recoverable})
        jax.distributed.initialize()
        jax.devices()
        if me == 0:
            time.sleep(600)
        # Writing to a FIFO that nobody reads never ends.
        folder = pathlib.Path("logs/flight", flight._note["job"]["topology"]["job"])
        folder.mkdir(parents=True, exist_ok=True)
        os.mkfifo("fifo")
        os.rename("fifo", folder / f".1.{{os.getpid()}}.draft")
        os._exit(5)
    """)
    launcher = bench.start("-n 2 --max-restarts 1 --grace 0.2 --log-dir logs job.py")
    log, ending = bench.folder / "logs/process-1.log", "process 1 failed with exit code 5"
    until(lambda: log.exists() and ending in log.read_text())
    launcher.terminate()
    assert launcher.finish() == 143 and launcher.err.endswith("weft-run: ended by SIGTERM\n")


@pytest.mark.slow
def test_a_frozen_process_is_named(bench):
    logs = write(bench, "os.kill(os.getpid(), signal.SIGSTOP)")
    bench.run("-n 2 --grace 0.5 --log-dir logs job.py", env={"WEFT_TIMEOUT": "3"})
    report = inspect_json("cluster", logs)
    assert (states(report), report["causes"]) == (["waiting", "silent"], [1])
    assert "was frozen" in report["findings"][-1]["message"]


@pytest.mark.slow
def test_the_record_outlives_a_launcher_that_is_killed(bench):
    logs = write(bench, "time.sleep(600)")
    launcher = bench.start("-n 2 --log-dir logs job.py")

    def is_stuck():
        done = run("pjrt_inspect", "cluster", logs, "--json")
        return done.returncode == 0 and json.loads(done.stdout)["causes"]

    until(is_stuck)
    launcher.send_signal(signal.SIGKILL)
    launcher.finish()
    report = inspect_json("cluster", logs)
    assert report["causes"] == [1] and [each["exit"] for each in report["processes"]] == [None] * 2


def test_format_1_is_read_from_any_of_its_folders_however_it_is_typed():
    [job] = (FORMAT_1 / "flight").iterdir()
    for typed in (f"{FORMAT_1}/", f" {FORMAT_1 / 'flight'} ", job):
        report = inspect_json("cluster", typed, "--stacks")
        assert (states(report), report["causes"]) == (["waiting", "running", "waiting"], [1])
        assert [wait["source"] for wait in report["waits"]] == ["train.py:14"] * 2
        assert [each["process"] for each in report["stragglers"]] == [1]
        assert report["stacks"][1]["frames"][-1]["function"] == "load_batch"


def test_what_is_missing_or_damaged_is_said(tmp_path):
    def refusal(*arguments):
        done = run("pjrt_inspect", "cluster", *arguments)
        assert done.returncode and "Traceback" not in done.stderr
        return " ".join(done.stderr.split())

    assert "has no flight record" in refusal(tmp_path)
    assert "is not a folder" in refusal(tmp_path / "absent")
    logs = shutil.copytree(FORMAT_1, tmp_path / "my [logs]")
    assert "has no job nonesuch" in refusal(logs, "--job", "nonesuch")
    assert "--watch needs a running job" in refusal(logs, "--watch")
    [first], [second], [third] = (list(logs.rglob(f"process.{i}.*")) for i in range(3))
    second.unlink()
    third.write_text(third.read_text()[:100])
    report = inspect_json("cluster", logs)
    assert (states(report), report["causes"]) == (["waiting", "unknown", "unknown"], [1])
    messages = " ".join(each["message"] for each in report["findings"])
    assert "record of process 2 can't be read" in messages and "no record of process 1" in messages
    first.write_text(json.dumps({"format": 99}))
    assert "of a newer weft" in refusal(logs)
