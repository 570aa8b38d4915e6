"""`python -m jax_plugins.weft.bench` as real jobs. Only a shaped link's speed is asserted."""

import json
import re
import signal
import statistics
import subprocess
import sys

import netns
import psutil
import pytest
from commands import command, run
from jobs import Processes, clean_environment, free_port
from launchers import eventually, gone, open_mpi
from plugins import driver_environment, toy_environment

MODULE = "jax_plugins.weft.bench"
QUICK = "--rounds 1 --iterations 3"
# If JAX were left to guess the cluster, this would fail the process, and ask no one.
NO_GUESSING = """
import jax._src.clusters
def refuse(*_):
    raise SystemExit("JAX was left to guess")
for cluster in jax._src.clusters.GceTpuCluster, jax._src.clusters.GkeTpuCluster:
    cluster.is_env_present = classmethod(refuse)
"""
BY_HAND = """
names = {"--coordinator": "ADDRESS", "--num-processes": "SIZE", "--process-id": "RANK"}
sys.argv += [f"{option}={os.environ['WEFT_TEST_' + name]}" for option, name in names.items()]
"""


def start(arguments, devices=(1, 1), prelude="", by_hand=True, **options):
    source = f"""import os, runpy, sys
{NO_GUESSING}
sys.argv = ["bench", *{arguments!r}.split(), *os.environ.get("MORE", "").split()]
{BY_HAND if by_hand else ""}
{prelude}
runpy.run_module({MODULE!r}, run_name="__main__")
"""
    return Processes(source, devices, forked=True, **options)


def said(job, rank):
    """All of its output, less weft's remark on another process's exit status."""
    remark = r"weft: the job has failed: .* exited with status \d.*\n"
    return re.sub(remark, "", job.stdout(rank) + job.complaints(rank))


def report_of(job, status=0):
    """Of a job with --json, in which only process 0 may print."""
    others = range(1, len(job.processes))
    assert job.wait(300) == [status] * len(job.processes)
    assert [said(job, each) for each in others] == [""] * len(others)
    report = json.loads(job.stdout(0))
    assert report["ok"] == (status == 0)
    return report


def messages(report, level):
    return [each["message"] for each in report["findings"] if each["level"] == level]


def column(report, key):
    return [row[key] for row in report["results"]]


def test_under_weft_run_with_a_table_a_file_and_progress(tmp_path):
    output = tmp_path / "report.json"
    arguments = ["-c", "AllReduce", "-b", "8", "-e", "1 mb", "-f", "1024", "--rounds", "3"]
    done = run("weft-run", "-n", 2, "-m", MODULE, *arguments, "-o", output, JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stderr
    names = "8 B", "8 KiB", "1 MiB"
    steps = [f"[0] [{step}/3] all-reduce of {name}" for step, name in enumerate(names, 1)]
    assert done.stderr.splitlines() == steps
    assert all(line.startswith("[0] ") for line in done.stdout.splitlines())
    assert re.search(r"size +time +algbw GB/s +busbw GB/s +transport +check", done.stdout)
    rows = json.loads(output.read_text())["results"]
    for name, row in zip(names, rows, strict=True):
        figures = f"{row['algbw']:.3f} +{row['busbw']:.3f}"
        assert re.search(rf"{name} +[\d.]+ [µm ]s +{figures} +shm +ok", done.stdout)
        assert len(row["rounds"]) == 3 and row["seconds"] == statistics.median(row["rounds"])


@pytest.mark.parametrize("driver", [None, pytest.param("toy", marks=pytest.mark.slow)])
def test_each_collective_on_uneven_processes(driver):
    env = driver_environment(driver, 2) | {"WEFT_TRANSPORT": "tcp"}
    env["WEFT_PLATFORM"] = "driver" if driver else ""
    with start("-s 64K --rounds 2 --iterations 40 --json", (2, 1), env=env) as job:
        report = report_of(job)
    assert (report["processes"], report["devices"]) == (2, 3)
    assert [(each["processes"], each["devices"]) for each in report["hosts"]] == [([0, 1], 3)]
    # As nccl-tests has them, for three ranks.
    defined = {
        "all-reduce": (65536, 4 / 3),
        "all-gather": (65532, 2 / 3),
        "reduce-scatter": (65532, 2 / 3),
        "all-to-all": (65532, 2 / 3),
        "permute": (65536, 1),
        "broadcast": (65536, 1),
    }
    assert column(report, "collective") == list(defined)
    for row in report["results"]:
        size, factor = defined[row["collective"]]
        assert (row["bytes"], row["correct"], row["iterations"]) == (size, True, 40)
        assert row["algbw"] == pytest.approx(size / row["seconds"] / 1e9)
        assert row["busbw"] == pytest.approx(row["algbw"] * factor)
        assert "tcp" in row["transport"].split("+")


@pytest.mark.on("1+1-tcp")
def test_every_iteration_sends_what_its_size_says(job):
    def sent_by_each():
        import jax

        from jax_plugins import weft
        from jax_plugins.weft.bench import cases, loop, peers

        def total():
            ranks = weft.status()["ranks"]
            return sum(link["bytes_sent"] for rank in ranks for link in rank["links"])

        sent = {}
        for case in cases.sweep(cases.COLLECTIVES, 2, [1 << 18]):
            program, before = loop.Loop(case, peers.Line(jax.devices())), total()
            program.run(70)
            assert program.faults() == []
            sent[case.collective] = (total() - before) / (70 * case.size * case.bus_factor)
        return sent

    sent = job.run(sent_by_each)[0]
    assert list(sent.values()) == pytest.approx([1] * 6, rel=0.01)


SPOIL = """
import itertools, numpy as np
from toy_device.collectives import ToyCommunicator
calls, original = itertools.count(), ToyCommunicator.all_reduce
def all_reduce(self, array, reducer):
    total = np.array(original(self, array, reducer))
    if self.group.rank == 1 and {}:
        total.flat[{}] += 1
    return self.group.put(total)
ToyCommunicator.all_reduce = all_reduce
"""


@pytest.mark.parametrize(
    ("when", "element", "fault"),
    [
        ("next(calls) > 1", 7, r"1 of 16 elements differ from NumPy's. Element 7 is \d+, not \d+"),
        ("next(calls) == 3", 0, "1 of 5 results began wrongly"),
    ],
)
def test_a_wrong_result_in_a_timed_round_fails_it(when, element, fault):
    env = toy_environment() | {"WEFT_DRIVER": "toy-ccl"}
    prelude = SPOIL.format(when, element)
    with start(f"-c psum,sendrecv -s 64 {QUICK} --json", prelude=prelude, env=env) as job:
        report = report_of(job, status=1)
    assert column(report, "correct") == [False, True]
    assert column(report, "transport") == ["library", "shm"]
    [message] = messages(report, "error")
    assert re.match(f"The all-reduce of 64 B is wrong: on device 1 of process 1, {fault}", message)


def test_a_lost_process_leaves_the_results_so_far():
    with start("-c all-reduce -s 8,4M --rounds 1 --iterations 30000 --json") as job:
        job.wait_for_output("[2/2]", [0])
        job.processes[1].kill()
        assert job.wait(ranks=[0]) == [1]
        report = json.loads(job.stdout(0))
        assert job.stderr(0).count("process 1") == 1
    assert column(report, "bytes") == [8] and not report["ok"]
    [message] = messages(report, "error")
    assert "cut short" in message and "process 1" in message


def test_ctrl_c_leaves_the_results_so_far(tmp_path):
    output = tmp_path / "report.json"
    arguments = "-c", "psum", "-s", "8,16M", "--rounds", 1, "--iterations", 30000, "-o", output
    with subprocess.Popen(
        command("weft-run", "-n", 2, "-m", MODULE, *arguments),
        env=clean_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        assert any("[2/2]" in line for line in launcher.stderr)
        launcher.send_signal(signal.SIGINT)
        table, complaints = launcher.communicate(timeout=120)
    assert launcher.returncode == 128 + signal.SIGINT
    assert re.search("8 B .* ok", table) and "cut short" in table
    assert not re.search("Aborted|Traceback|exited with status", complaints), complaints
    assert column(json.loads(output.read_text()), "bytes") == [8]


def test_ctrl_c_leaves_the_links_so_far():
    prelude = """import itertools, signal
from jax_plugins.weft.bench import matrix
calls, original = itertools.count(), matrix._measure
def measure(*arguments):
    if next(calls) == 1 and os.environ["WEFT_TEST_RANK"] == "0":
        signal.raise_signal(signal.SIGINT)
    return original(*arguments)
matrix._measure = measure
"""
    arguments = f"--matrix-size 4K {QUICK} -o report.json"
    with netns.network(2) as net, start(arguments, prelude=prelude, hosts=net.hosts) as job:
        assert job.wait() == [-signal.SIGINT, 1]
        report = json.loads((job.folder / "report.json").read_text())
        assert "GB/s from host to host" in job.stdout(0)
        assert "was interrupted" in job.stderr(1)
    assert [(each["from"], each["to"]) for each in report["matrix"]["links"]] == [(0, 1)]
    assert [each["message"] for each in report["findings"]] == [
        "The test was cut short. It was interrupted."
    ]


def test_a_collective_that_one_process_cannot_compile_is_left_out():
    prelude = """if os.environ["WEFT_TEST_RANK"] == "1":
    def refuse(*_, **__):
        raise RuntimeError("no such instruction")
    jax.lax.psum = refuse"""
    with start(f"-c psum,permute -s 8,64 {QUICK} --json", prelude=prelude) as job:
        report = report_of(job, status=1)
    assert column(report, "collective") == ["permute"] * 2
    [message] = messages(report, "error")
    assert re.match("The all-reduce of 8 B could not be set up.*no such instruction", message)


def test_under_slurms_variables_with_a_vendors_library():
    slurm = {"SLURM_JOB_ID": 1, "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": 2}
    slurm |= toy_environment() | {"JAX_COORDINATOR_PORT": free_port(), "WEFT_DRIVER": "toy-native"}
    slurm["WEFT_DRIVER_OPTIONS"] = "device_count=2"
    env = [slurm | {"SLURM_PROCID": each, "SLURM_LOCALID": each} for each in (0, 1)]
    with start(f"-c psum -s 8 {QUICK} --json", (None, None), by_hand=False, env=env) as job:
        report = report_of(job)
    assert (report["processes"], report["driver"]) == (2, "toy-native")
    assert column(report, "transport") == ["library"]


def test_under_mpirun():
    with open_mpi() as (mpirun, _):
        done = mpirun([sys.executable, "-m", MODULE, *f"-c psum -s 8 {QUICK} --json".split()])
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["processes"] == 2 and column(report, "correct") == [True]
    assert [each["address"] for each in report["hosts"]] == ["10.77.0.1"]  # The namespace's.


def test_with_no_launcher_it_has_the_local_devices():
    with start(f"-c psum -s 8 {QUICK} --json", [2], by_hand=False) as job:
        assert column(report_of(job), "transport") == ["local"]
    with start("--gloo", [2], by_hand=False) as job:
        assert job.wait() == [2] and "--gloo needs two or more" in job.stderr(0)
    with start("", [None], by_hand=False) as job:
        assert job.wait() == [2]
        assert "only one device" in job.stderr(0) and "weft-run -n 2" in job.stderr(0)


def test_a_process_that_never_comes():
    prelude = "from jax_plugins.weft.bench import starting; starting._SHORTEST_WAIT = 1\n"
    with start("--timeout 1", [1], prelude + "sys.argv += ['--num-processes=2']") as job:
        assert job.wait() == [1]
        assert re.search("did not form in 1 s. .* process 0 at 127.0.0.1:", job.stderr(0))


@pytest.mark.parametrize(
    ("arguments", "second", "refusal"),
    [
        ("--matrix", "", "--matrix compares hosts"),
        ("-s 8", "-s 16", r"processes 0 and 1 have different options .* \[8\] and \[8, 16\]"),
        ("-o nowhere/report.json", "", "process 0 has no folder nowhere"),
        ("-e 4G", "", "a size of 4 GiB may need 64.0 GiB of memory on host 0 .* has 1.0 GiB free"),
    ],
)
def test_what_only_the_job_can_refuse(arguments, second, refusal):
    prelude = "import psutil, types\n"
    prelude += "psutil.virtual_memory = lambda: types.SimpleNamespace(available=1 << 30)"
    with start(arguments, prelude=prelude, env=[{}, {"MORE": second}]) as job:
        assert job.wait() == [2, 2]
        assert re.fullmatch(f"waiting until all 2 .*\nError: .*{refusal}.*\n", said(job, 0))
        assert job.stdout(0) + said(job, 1) == ""


@pytest.mark.slow
def test_gloo_between_hosts_whose_names_lead_elsewhere():
    hosts = {"hostnames": ["box"] * 2, "etc_hosts": [f"{netns.DECOY4} box"] * 2}
    arguments = f"-c all-reduce,all-to-all,broadcast -s 4K {QUICK} --gloo -o report.json"
    env = {"WEFT_PLATFORM": "driver", "https_proxy": "http://127.0.0.1:1", "no_proxy": "10.77.0.1"}
    with (
        netns.network(2, decoy=True, **hosts) as net,
        start(arguments, (2, 1), hosts=net.hosts, env=env) as job,
    ):
        assert job.wait() == [0, 0]
        report, table = json.loads((job.folder / "report.json").read_text()), job.stdout(0)
    assert report["findings"] == [] and len(report["hosts"]) == 2
    *both, broadcast = report["results"]
    assert len(both) == 2 and broadcast["gloo"] is None
    for row in both:
        assert row["gloo"]["correct"] and row["gloo"]["iterations"] == 3
        assert row["speedup"] == row["gloo"]["seconds"] / row["seconds"]
        assert re.search(rf"ok +[\d.]+ [µm ]s +{row['gloo']['busbw']:.3f} +[\d.]+x", table)


def gloo_workers(job):
    def of(process):
        children = psutil.Process(process.pid).children()
        return [each for each in children if "gloo_worker" in " ".join(each.cmdline())]

    assert eventually(lambda: all(map(of, job.processes)))
    return [of(each)[0] for each in job.processes]


@pytest.mark.slow
def test_a_gloo_that_dies_costs_weft_nothing():
    with start("-c psum -b 8 -e 8K --rounds 3 --gloo --json") as job:
        job.wait_for_output("[2/6]", [0])
        workers = gloo_workers(job)
        workers[1].kill()
        report = report_of(job)
    assert column(report, "correct") == [True] * 6
    first, *_, last = column(report, "gloo")
    assert first and not last
    [message] = messages(report, "warning")
    assert message.startswith("Gloo failed at the all-reduce of")
    assert all(gone(each.pid) for each in workers)


def test_a_gloo_that_hangs_costs_weft_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    # Only what process 1 starts is affected.
    prelude = f"os.environ['PYTHONPATH'] = {str(tmp_path)!r} * int(os.environ['WEFT_TEST_RANK'])"
    with start(f"-c psum -s 8 {QUICK} --gloo --timeout 1 --json", prelude=prelude) as job:
        report = report_of(job)
    assert column(report, "correct") == [True] and column(report, "gloo") == [None]
    [message] = messages(report, "warning")
    assert re.match("Gloo failed as it started.* no answer in 1 s", message)


def matrix_of(net, devices=(1, 1, 1, 1), hosts=None):
    """The report, and what is printed."""
    arguments = "--matrix-size 512K --rounds 3 -o report.json"
    with start(arguments, devices, hosts=hosts or net.hosts) as job:
        assert job.wait(300) == [0] * len(devices)
        return json.loads((job.folder / "report.json").read_text()), job.stdout(0)


def marked(report):
    return {(each["from"], each["to"]) for each in report["matrix"]["links"] if each["slow"]}


@pytest.mark.slow
def test_a_link_shaped_to_a_tenth_is_named_among_four_hosts():
    with netns.network(4, hostnames=["box"] * 4, rate="400mbit") as net:
        net.shape_link(net.hosts[1], net.hosts[3], "40mbit")
        net.shape_link(net.hosts[2], net.hosts[0], "40mbit", both_ways=False)
        report, table = matrix_of(net)
    assert marked(report) == {(1, 3), (3, 1), (2, 0)} and report["matrix"]["slow_hosts"] == []
    assert sorted(each.partition("):")[0] for each in messages(report, "warning")) == [
        "Slow link between host 1 (box, 10.77.0.2) and host 3 (box, 10.77.0.4",
        "Slow link from host 2 (box, 10.77.0.3) to host 0 (box, 10.77.0.1",
    ]
    assert re.search(r"1 +box +10.77.0.2 +[\d.]+ +- +[\d.]+ +\*[\d.]+ +tcp", table)
    assert report["results"] == []


@pytest.mark.slow
def test_no_link_is_marked_when_all_are_equal():
    with netns.network(4, rate="400mbit") as net:
        report, table = matrix_of(net, (1, 1, 2, 1, 1), [*net.hosts, net.hosts[0]])
    assert [each["processes"] for each in report["hosts"]] == [[0, 4], [1], [2], [3]]
    assert len(report["matrix"]["links"]) == 12 and marked(report) == set()
    assert messages(report, "warning") == [] and "note: No link has under half" in table
