"""weft-run's --log-dir and --show."""

import os
import re
import subprocess

import pytest
from click.testing import CliRunner
from launchers import Cluster, PuppetCluster, eventually

from jax_plugins.weft.launch import cli


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def logged(cluster, name):
    """That file's lines, with `*` for the launcher's time stamp."""
    text = (cluster.folder / f"logs/{name}.log").read_text()
    return re.sub(r"weft-run \d{4}-\d\d-\d\d [\d:]{8} [-+]\d{4}:", "*", text).splitlines()


def test_hosts_share_a_folder_and_the_terminal_still_shows_all(cluster):
    cluster.write("""
        print(me, os.environ["WEFT_RUN_LOG_DIR"])
        sys.stderr.write("unfinished")
    """)
    jobs = [cluster.host(index, "-n 2 --log-dir logs") for index in (0, 1)]
    assert [job.finish() for job in jobs] == [0, 0]
    folder = cluster.folder.resolve() / "logs"
    names = ["launcher-0.log", "launcher-1.log", *(f"process-{i}.log" for i in range(4))]
    assert sorted(os.listdir(folder)) == names
    for i in range(4):
        first, *output, last = logged(cluster, f"process-{i}")
        assert first == f"* process {i} starts on {os.uname().nodename}: attempt 0, replacement 0"
        assert sorted(output) == [f"{i} {folder}", "unfinished"]
        assert last.startswith(f"* process {i} (host {i // 2}, ") and last.endswith(" succeeded")
        assert f"[{i}] {i} {folder}\n" in jobs[i // 2].out


@pytest.mark.parametrize("again", ["--max-restarts", "--max-replacements"])
def test_nothing_earlier_is_lost(cluster, again):
    cluster.write("print('try', attempt + int(os.environ['WEFT_RUN_REPLACEMENT'])); sys.exit(3)")
    for _ in range(2):
        assert cluster.run(f"--log-dir logs {again} 1 job.py").returncode == 3
    failure = "* process 0 failed with exit code 3"
    lines = [line for line in logged(cluster, "process-0") if "starts on" not in line]
    assert lines == ["try 0", failure, "try 1", failure] * 2
    said = [line for line in logged(cluster, "launcher-0") if "started on" not in line]
    assert said == [f"{failure}; {again.removeprefix('--max-')[:-1]} 1 of 1", failure] * 2


def test_a_file_is_current_while_the_job_runs(cluster):
    cluster.write("print('so far'); input()")
    job = cluster.start("--log-dir=~/logs job.py", stdin=subprocess.PIPE, env={"HOME": "."})
    assert job.read_lines(1) == ["[0] so far"]
    assert logged(cluster, "process-0")[-1] == "so far"


def test_an_inherited_folder_is_not_passed_on(cluster):
    cluster.write("print(os.environ.get('WEFT_RUN_LOG_DIR'))")
    assert cluster.run("job.py", env={"WEFT_RUN_LOG_DIR": "outer"}).out == "[0] None\n"


@pytest.mark.parametrize(
    ("folder", "why"),
    [("job.py", "it is not a folder"), ("job.py/logs", "Not a directory"), ("/proc", "No such")],
)
def test_an_unwritable_folder_is_refused_before_the_rendezvous(cluster, folder, why):
    cluster.write("")
    job = cluster.host(1, f"--log-dir {folder}")
    assert job.finish() == 2
    assert re.search(f"--log-dir: cannot write to .*{folder}.*: {why}", job.err)


def test_a_full_disk_is_one_warning(cluster):
    cluster.write("for _ in range(1000): print('x' * 99)")
    # Files can't grow past this, as on a disk that has filled up.
    job = cluster.run("-n 2 --log-dir logs job.py", prefix=["prlimit", "--fsize=50000"])
    assert (job.returncode, len(job.out.splitlines())) == (0, 2000)
    [warning] = job.err.splitlines()
    assert re.match(r"weft-run: cannot write to .*/process-\d.log .* The job goes on", warning)
    assert (cluster.folder / "logs/process-1.log").stat().st_size == 50000


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["0,2-3"], [0, 2, 3]),
        ([" 3, 1 - 2 ,"], [1, 2, 3]),
        (["3", "--show", "0"], [0, 3]),
        (["ALL"], [0, 1, 2, 3]),
        (["None"], []),
    ],
)
def test_show(cluster, words, shown):
    cluster.write("print('out'); print('err', file=sys.stderr)")
    job = cluster.run(["-n", "4", "--log-dir", "logs", "--show", *words, "job.py"])
    assert sorted(job.out.splitlines()) == [f"[{i}] out" for i in shown]
    assert sorted(job.err.splitlines()) == [f"[{i}] err" for i in shown]
    assert all({"out", "err"} < set(logged(cluster, f"process-{i}")) for i in range(4))


def test_only_the_hidden_cause_of_each_failure_is_revealed(cluster):
    os.mkfifo(cluster.folder / "wire")
    cluster.write("""
        if me == 1:
            open("wire").read()
            sys.exit("my peer has gone")
        if me == 2:
            wire = open("wire", "w")
            print(*range(100), sep="\\n", file=sys.stderr)
            raise KeyError(attempt)
    """)
    jobs = [cluster.host(i, "--show 0 --max-restarts 1 --log-dir logs", hosts=3) for i in range(3)]
    assert [job.finish() for job in jobs] == [1, 1, 1]
    assert "[1]" not in jobs[1].err and "my peer has gone" in logged(cluster, "process-1")
    err = jobs[2].err
    assert re.findall(r"\[2\] KeyError: (\d)\nweft-run: process 2 .* exit code 1", err) == [
        "0",
        "1",
    ]
    assert re.match(r"weft-run: --show hides process 2; all its output is in .*/process-2.log", err)
    assert "[2] 99\n" in err and "[2] 50\n" not in err


@pytest.mark.parametrize("update", ["\r{}%", "{}%\r", "\r{}%\x1b[A\n\n"])
def test_a_progress_bar_is_one_line_of_what_is_revealed(cluster, update):
    cluster.write(f"""
        print("corrupt", file=sys.stderr)
        for i in range(100):
            sys.stderr.write({update!r}.format(i))
        sys.exit(3)
    """)
    assert "ended with:\n[0] corrupt\n[0] 99%\nweft-run:" in cluster.run("--show none job.py").err


def test_a_hidden_process_that_is_replaced_is_revealed(tmp_path):
    with PuppetCluster(tmp_path) as cluster:
        job = cluster.start("--show none --max-replacements 1 job.py")
        cluster.puppets(1)[0].kill()
        cluster.puppets(1)[0].exit()
        assert job.finish() == 0
    assert "--show hides process 0; --log-dir would keep" in job.err
    assert "It has no stderr to show." in job.err


def test_the_last_failure_of_a_recoverable_job_is_logged_once_and_gives_its_status(cluster):
    cluster.write("""
        from jax_plugins.weft.launch.reporting import tell
        tell("joining", recoverable=True)
        tell("formed")
        # With no output to wait for, the launcher sees it off just as the job ends.
        os.closerange(1, 3)
        time.sleep(0.3)
        os._exit(5)
    """)
    job = cluster.run("--log-dir logs job.py")
    assert job.returncode == 5, job.err
    assert logged(cluster, "process-0")[1:] == ["* process 0 failed with exit code 5"]


def test_a_hidden_process_that_fails_to_save_is_revealed(cluster):
    cluster.write("""
        if me == 1:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("cannot save"))
        open(f"ready{me}", "w")
        time.sleep(600)
    """)
    job = cluster.start("-n 2 --show none job.py")
    assert eventually(lambda: len(list(cluster.folder.glob("ready*"))) == 2)
    job.terminate()
    assert job.finish() == 143
    assert job.err.endswith("[1] cannot save\nweft-run: ended by SIGTERM\n")
    assert "process 0" not in job.err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        *((["--show", text], "such as 0,2-3") for text in ("", "one", "1-0", "-1", "0;1", "all,0")),
        (["--show", "0-99999999999"], "no process 99999999999. The job's ids go from 0 to 1"),
        (["--log-dir", " "], "it is empty"),
    ],
)
def test_bad_usage(arguments, complaint):
    result = CliRunner().invoke(cli.main, ["-n", "2", *arguments, __file__])
    assert result.exit_code == 2 and complaint in result.output
