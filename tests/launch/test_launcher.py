"""weft-run on one host. The programs need no JAX."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from click.testing import CliRunner
from launchers import Bench, eventually, gone

from jax_plugins.weft.launch import cli


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


LIKE_PYTHON = """
import atexit, sys
print(__name__, sys.argv, sys.path, __file__, __package__, __spec__ and __spec__.name)
atexit.register(lambda: print(sys.modules["__main__"].fail.__name__, sys.last_value))
def fail():
    raise KeyError("oops")
fail()
"""


@pytest.mark.parametrize(
    ("program", "source"),
    [
        ("pkg/__main__.py -n 5 --help -- x", LIKE_PYTHON),
        ("-m pkg -m 1", LIKE_PYTHON),
        ("pkg a", LIKE_PYTHON),
        ("pkg/__main__.py", "def broken(:"),
        ("pkg/__main__.py", "raise SystemExit('a message')"),
        ("pkg/__main__.py", "raise SystemExit(256)"),
        ("-m absent", ""),
    ],
    ids=["script", "module", "folder", "syntax", "message", "wraps", "absent"],
)
def test_program_runs_as_under_python(bench, program, source):
    (bench.folder / "pkg").mkdir()
    (bench.folder / "pkg/__main__.py").write_text(source)
    command = [sys.executable, *program.split()]
    plain = subprocess.run(command, cwd=bench.folder, capture_output=True, text=True)
    job = bench.run(program)
    assert job.returncode == plain.returncode
    for ours, theirs in (job.out, plain.stdout), (job.err, plain.stderr):
        lines = [line for line in ours.splitlines() if not line.startswith("weft-run:")]
        assert lines == ["[0] " + line for line in theirs.splitlines()]


def test_children_of_a_process_are_its_own_business(bench):
    bench.write("""
        import multiprocessing
        def double(x):
            return 2 * x
        if __name__ == "__main__":
            if os.fork() == 0:
                sys.exit(5)
            os.wait()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(double, (21,)))
    """)
    job = bench.run("job.py")
    assert (job.returncode, job.out, job.err) == (0, "[0] 42\n", "")


def test_jax_is_not_imported_for_the_program(bench):
    bench.write("assert 'jax' not in sys.modules")
    job = bench.run("job.py", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in job.err.splitlines()}
    assert job.returncode == 0
    assert "click" in imported and not imported & {"jax", "jaxlib"}


def test_failure_does_not_wait_for_exit_handlers(bench):
    # As with JAX's shutdown barrier, whose process also survives SIGTERM.
    bench.write("""
        import atexit
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        atexit.register(time.sleep, 600)
        sys.exit(7) if me == 1 else time.sleep(600)
    """)
    job = bench.run("-n 2 --grace 0.2 job.py")
    assert job.returncode == 7
    assert job.err.endswith("weft-run: process 1 failed with exit code 7\n")


@pytest.mark.parametrize(
    ("failure", "code", "reason"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
        ("os._exit(9)", 9, "failed with exit code 9"),
        ("sys.exit(3)", 3, "failed with exit code 3"),
        ("raise KeyboardInterrupt", 130, "was killed by SIGINT"),
    ],
)
def test_first_failure_is_the_first_in_cause(bench, failure, code, reason):
    # Process 0 fails as soon as it sees process 1 go, and process 1 is the slower to finish.
    os.mkfifo(bench.folder / "wire")
    bench.write(f"""
        import atexit
        if me == 0:
            open("wire").read()
            sys.exit("my peer has gone")
        wire = open("wire", "w")
        atexit.register(lambda: (wire.close(), time.sleep(0.2)))
        {failure}
    """)
    job = bench.run("-n 2 job.py")
    assert job.returncode == code
    assert "[0] my peer has gone\n" in job.err
    assert job.err.endswith(f"weft-run: process 1 {reason}\n")


def test_survivors_get_time_then_sigterm_then_sigkill(bench):
    bench.write("""
        if me == 0:
            signal.signal(signal.SIGTERM, lambda *_: print("not leaving"))
            open("ready", "w")
            time.sleep(600)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        sys.exit(3)
    """)
    start = time.monotonic()
    job = bench.run("-n 2 --grace 1 job.py")
    assert time.monotonic() - start > 3
    assert (job.returncode, job.out) == (3, "[0] not leaving\n")
    assert "sending SIGKILL to process 0" in job.err


@pytest.mark.parametrize("ending", ["sys.exit()", "os.kill(os.getppid(), signal.SIGKILL)"])
def test_no_orphans(bench, ending):
    bench.write(f"""
        import subprocess
        child = subprocess.Popen(["sleep", "600"])
        print(os.getpid(), child.pid, file=open("pids", "w"), flush=True)
        {ending}
        time.sleep(600)
    """)
    bench.run("job.py")
    pids = [int(pid) for pid in (bench.folder / "pids").read_text().split()]
    assert len(pids) == 2 and eventually(lambda: all(map(gone, pids)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_are_forwarded_and_end_restarts(bench, number):
    bench.write(f"""
        wanted = signal.SIGUSR1, {int(number)}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print("ready")
        for _ in wanted:
            print(signal.sigwait(wanted).name)
        sys.exit(1)
    """)
    job = bench.start("-n 2 --max-restarts 3 job.py")
    assert job.read_lines(2) == ["[0] ready", "[1] ready"]
    for sent in signal.SIGUSR1, number:
        job.send_signal(sent)
        assert job.read_lines(2) == [f"[0] {sent.name}", f"[1] {sent.name}"]
    assert job.finish() == 128 + number
    assert (job.out, job.err) == ("", f"weft-run: ended by {number.name}\n")


def test_suspend_and_second_interrupt(bench):
    bench.write("""
        signal.signal(signal.SIGINT, lambda *_: print("not leaving"))
        print(os.getpid())
        time.sleep(600)
    """)
    job = bench.start("--grace 600 job.py")
    both = psutil.Process(job.pid), psutil.Process(int(job.read_lines(1)[0][4:]))
    job.send_signal(signal.SIGTSTP)
    assert eventually(lambda: all(p.status() == psutil.STATUS_STOPPED for p in both))
    job.send_signal(signal.SIGCONT)
    job.send_signal(signal.SIGINT)
    assert job.read_lines(1) == ["[0] not leaving"]
    job.send_signal(signal.SIGINT)
    assert job.finish() == 130


def test_restarts_run_out(bench):
    bench.write("print(os.environ['WEFT_RUN_COORDINATOR']); sys.exit(10 + attempt)")
    job = bench.run("--max-restarts 2 job.py")
    assert job.returncode == 12
    assert len(set(job.out.splitlines())) == 3
    assert "process 0 failed with exit code 11; restart 2 of 2" in job.err


def test_output_is_labelled_whole_lines(bench):
    bench.write(r"""
        for _ in range(20):
            os.write(1, b"\xff\xfe")
            os.write(1, str(me).encode() * 100_000 + b"\n")
        os.write(2, b"50%\r100%\r\nunfinished")
    """)
    out, err = bench.start("-n 2 job.py").communicate()
    lines = [b"[%d] \xff\xfe" % i + b"%d" % i * 100_000 for i in (0, 1)]
    assert sorted(out.splitlines()) == sorted(lines * 20)
    ends = b"50%\r", b"100%\r\n", b"unfinished\n"
    assert sorted(err.splitlines(True)) == sorted(b"[%d] " % i + e for i in (0, 1) for e in ends)


def test_endless_line_comes_out_in_pieces(bench):
    bench.write("sys.stdout.write('x' * 5_000_000)")
    pieces = bench.run("job.py").out.splitlines()
    assert len(pieces) > 1
    assert "".join(piece.removeprefix("[0] ") for piece in pieces) == "x" * 5_000_000


def test_unbuffered_output_stdin_and_a_closed_pipe(bench):
    bench.write("""
        print("ready")
        line = sys.stdin.readline()
        print("x\\n" * 200_000)
        print(repr(line), file=sys.stderr)
    """)
    job = bench.start("-n 2 job.py", stdin=subprocess.PIPE)
    assert job.stdout.readline().endswith(b"] ready\n")
    job.stdout.close()
    job.stdin.write(b"typed\n")
    assert job.wait(60) == 0
    assert sorted(job.stderr.read().splitlines()) == [b"[0] 'typed\\n'", b"[1] ''"]


def test_stalled_reader_does_not_stall_supervision(bench):
    bench.write("""
        if me == 0:
            open("pid.new", "w").write(str(os.getpid()))
            os.rename("pid.new", "pid")
            while True:
                print("x" * 1000)
        while not os.path.exists("pid"):
            time.sleep(0.01)
        sys.exit(4)
    """)
    job = bench.start("-n 2 --grace 0.3 job.py")
    pid = bench.folder / "pid"
    assert eventually(lambda: pid.exists() and gone(int(pid.read_text())))
    assert job.finish() == 4


@pytest.mark.parametrize(
    ("options", "shares"),
    [("-n 2", [[0], [1]]), ("-n 3", [[0, 1]] * 3), ("-n 2 --no-bind-cores", [[0, 1]] * 2)],
)
def test_cores_are_shared_out(bench, options, shares):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    bench.write(f"print(sorted(map({cores}.index, os.sched_getaffinity(0))))")
    job = bench.run(f"{options} job.py", prefix=["taskset", "-c", f"{cores[0]},{cores[1]}"])
    assert sorted(line[4:] for line in job.out.splitlines()) == list(map(str, shares))


def test_settings_of_the_environment_are_kept(bench):
    bench.write("print(os.environ['no_grpc_proxy'], os.environ['WEFT_RUN_COORDINATOR'])")
    env = {"https_proxy": "http://127.0.0.1:1", "no_proxy": "a,b", "JAX_COORDINATOR_PORT": "4321"}
    assert bench.run("job.py", env=env).out == "[0] a,b,127.0.0.1 127.0.0.1:4321\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("absent.py", "absent.py does not exist"),
        ("--hosts 2 job.py", "needs --host-index and --rendezvous"),
        ("--hosts 2 --host-index 2 --rendezvous file:///x job.py", "must be below --hosts"),
        ("--hosts 2 --host-index 1 --rendezvous tcp://localhost job.py", "not tcp://host:port"),
    ],
)
def test_bad_usage(bench, monkeypatch, arguments, complaint):
    bench.write("")
    monkeypatch.chdir(bench.folder)
    result = CliRunner().invoke(cli.main, arguments)
    assert result.exit_code == 2 and complaint in result.output
