"""`pjrt_inspect cluster` on real jobs: healthy, stuck, frozen and dead."""

import ctypes
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import netns
import numpy as np
import pytest
from commands import command, inspect_json, run
from jobs import Job, clean_environment

from jax_plugins.weft import _native
from jax_plugins.weft.inspect import display
from jax_plugins.weft.inspect.cluster.render import render
from jax_plugins.weft.inspect.cluster.report import inspect_job, merge
from jax_plugins.weft.job import discovery
from weft_coordinator import coordinator_pb2 as pb

pytestmark = pytest.mark.xdist_group("inspect-cluster")
TOKEN = "correct horse"
ELEMENTS = 1 << 16


def add_up(processes):
    """Sums over the devices of those processes, and returns how many there are."""
    import jax

    mesh = jax.sharding.Mesh([d for d in jax.devices() if d.process_index in processes], "x")
    spec = jax.P("x")

    def total(x):
        return jax.lax.psum(x, "x")

    sharding = jax.NamedSharding(mesh, spec)
    own = np.ones(ELEMENTS * len(mesh.local_devices), np.float32)
    x = jax.make_array_from_process_local_data(sharding, own, (ELEMENTS * mesh.size,))
    y = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=spec, out_specs=spec))(x)
    return int(np.asarray(y.addressable_data(0))[0])


@pytest.fixture(scope="module")
def cluster():
    """Process 0 has a host to itself, 1 and 2 share one, and the third host is a bystander."""
    with netns.network(3) as net:
        a, b, _ = net.hosts
        with Job((1, 1, 2), hosts=[a, b, b], env={"WEFT_TOKEN": TOKEN}, forked=True) as job:
            job.hosts = net.hosts
            assert job.run(add_up, (0, 1, 2)) == [4] * 3
            yield job


def states(report):
    return [each["state"] for each in report["processes"]]


def look_until(expected, *arguments, **options):
    """Also waits for every device of a waiting process: one that is late is rightly a cause."""
    deadline = time.monotonic() + 60
    while True:
        report = inspect_json("cluster", *arguments, **options)
        due = {d for p in report["processes"] if p["state"] == "waiting" for d in p["devices"]}
        settled = {wait["device"] for wait in report["waits"] if wait["seconds"] >= 1}
        if states(report) == expected and settled == due:
            return report
        assert time.monotonic() < deadline, report


def refusal(*arguments, **options):
    done = run("pjrt_inspect", "cluster", *arguments, **options)
    assert (done.returncode, done.stdout) == (1, "")
    assert TOKEN not in done.stderr and "Traceback" not in done.stderr
    return done.stderr


def test_a_healthy_job_needs_no_arguments(cluster):
    report = inspect_json("cluster", host=cluster.hosts[1])
    assert [(p["index"], p["host"], p["state"], p["devices"]) for p in report["processes"]] == [
        (0, "host0", "running", [0]),
        (1, "host1", "running", [1]),
        (2, "host1", "running", [2, 3]),
    ]
    assert [p["pid"] for p in report["processes"]] == [p.pid for p in cluster.processes]
    links = {(link["device"], link["peer"]): link for link in report["links"]}
    for (device, peer), link in links.items():
        expected = "tcp" if 0 in (device, peer) else "shm" if 1 in (device, peer) else "local"
        assert link["transport"] == expected
        assert link["bytes_sent"] == links[peer, device]["bytes_received"]
    assert sum(link["bytes_sent"] for link in links.values() if link["device"] == 0) >= 4 * ELEMENTS
    assert {each["device"] for each in report["collectives"]} == {0, 1, 2, 3}
    for each in report["collectives"]:
        assert "all-reduce" in each["label"] and each["state"] == "done"
    assert report["waits"] == report["causes"] == []


def test_a_process_gives_its_own_status_under_these_keys(cluster):
    def status():
        from jax_plugins import weft

        return weft.status()

    for each in cluster.run(status):
        assert json.loads(json.dumps(each)) == each
        released = {"failure": None, "finished": False, "ranks": []}
        members = {"failed_launches": 0, "epoch": 0, "processes": 3, "members": 3}
        assert each | {"ranks": []} == released | members
        rank = each["ranks"][0]
        keys = "device lane links collectives waiting_for waited_ms"
        assert " ".join(rank) == f"{keys} collective_count arrived_last recent"
        keys = "peer transport bytes_sent bytes_received waited_us moving_us blocked_us"
        assert " ".join(rank["links"][0]) == keys
        keys = "label launch bytes transport state duration_us age_us waited_us source"
        assert " ".join(rank["collectives"][0]) == keys


def test_it_loads_no_jax(cluster):
    done = run("pjrt_inspect", "cluster", host=cluster.hosts[0], PYTHONPROFILEIMPORTTIME=1)
    assert "none is waiting" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"jax", "jaxlib"}


@pytest.mark.parametrize("address", ["host0:1234", " HOST1 ", "http://10.77.0.1:1234/"])
def test_on_its_own_host_a_job_goes_by_any_of_its_addresses(cluster, address):
    assert len(inspect_json("cluster", address, host=cluster.hosts[1])["processes"]) == 3


def test_from_another_host_it_needs_the_coordinator_and_the_secret(cluster):
    here = inspect_json("cluster", host=cluster.hosts[0])
    address, outside = here["coordinator"], cluster.hosts[2]
    there = inspect_json("cluster", address, host=outside, WEFT_TOKEN=TOKEN)
    assert (there["processes"], there["links"]) == (here["processes"], here["links"])
    assert "no weft job is running on this host" in refusal(host=outside)
    assert "'host0:' is not an address" in refusal("host0:", host=outside)
    assert "Set WEFT_TOKEN" in refusal(address, host=outside)
    assert "secret is wrong" in refusal(address, host=outside, WEFT_TOKEN="another")
    assert "may be JAX's" in refusal("host0:1234", host=outside, WEFT_TOKEN=TOKEN)
    assert "host0:7171 does not answer" in refusal("host0", host=outside, WEFT_TOKEN=TOKEN)


def test_the_end_of_a_chain_is_named_while_it_holds_the_gil(cluster):
    gate = cluster.folder / "gate"
    os.mkfifo(gate)

    def late():
        import jax

        if jax.process_index() == 0:
            os.close(ctypes.PyDLL(None).open(bytes(gate), os.O_RDONLY))
        first = add_up((0, 1)) if jax.process_index() < 2 else None
        return first, add_up((1, 2)) if jax.process_index() > 0 else None

    cluster.start(late)
    try:
        report = look_until(["running", "waiting", "waiting"], host=cluster.hosts[1])
        text = run("pjrt_inspect", "cluster", host=cluster.hosts[1]).stdout
    finally:
        gate.open("w").close()
    assert cluster.outcomes() == [(2, None), (2, 3), (None, 3)]
    assert report["causes"] == [0] and {wait["cause"] for wait in report["waits"]} == {0}
    for wait in report["waits"]:
        assert (0 in wait["waiting_for"]) == (wait["process"] == 1)
    assert "end of the chain, process 0 (host0) has not reached this collective" in text


@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_process_is_named(cluster, frozen):
    expected = ["silent" if rank == frozen else "waiting" for rank in range(3)]
    cluster.processes[frozen].send_signal(signal.SIGSTOP)
    try:
        cluster.start(add_up, (0, 1, 2))
        report = look_until(expected, "--timeout", 1, host=cluster.hosts[0])
    finally:
        cluster.processes[frozen].send_signal(signal.SIGCONT)
    assert cluster.outcomes() == [4] * 3
    assert report["causes"] == [frozen]
    assert "frozen or cut off" in report["findings"][-1]["message"]


NOTE = """
import sys
from jax_plugins.weft.job import discovery
from weft_coordinator import coordinator_pb2 as pb
process = pb.Process(host="host1", address="127.0.0.1", port=9, devices=[{}])
topology = pb.Topology(job="second", processes=[process])
discovery.announce(discovery.JobInfo("127.0.0.1:9", topology, bytes(64), "127.0.0.1:8"))
print(flush=True)
sys.stdin.read()
"""


def test_several_jobs_are_listed_and_one_can_be_chosen(cluster):
    host = cluster.hosts[1]
    real = inspect_json("cluster", host=host)["job"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*host.prefix, sys.executable, "-c", NOTE], **pipes) as second:
        second.stdout.readline()
        listing = refusal(host=host)
        assert "2 jobs" in listing and f"--job {real}" in listing and "--job second" in listing
        assert inspect_json("cluster", "--job", real[:6], host=host)["job"] == real


def test_watch_follows_a_job_through_a_death_to_its_end(cluster):
    """It ends the job, so it is the last to use it."""
    watch = command("pjrt_inspect", "cluster", "--watch", "--json", "--interval", 0.1)
    options = {"env": clean_environment(), "stdout": subprocess.PIPE}
    with subprocess.Popen([*cluster.hosts[0].prefix, *watch], **options) as watcher:
        try:
            reports = map(json.loads, watcher.stdout)
            assert states(next(reports)) == ["running"] * 3
            cluster.processes[2].kill()
            report = next(each for each in reports if states(each) == ["failed", "failed", "gone"])
            assert "process 2 (host1" in report["findings"][0]["message"]
        finally:
            for process in cluster.processes:
                process.kill()
        assert [*reports][-1]["findings"][0]["message"] == "The job has ended."
    assert watcher.returncode == 0


def imagined_job(count, devices=1, port=9):
    own = {"address": "127.0.0.1", "port": port, "devices": [{"kind": "cpu"}] * devices}
    processes = [pb.Process(index=i, host=f"node{i}", **own) for i in range(count)]
    return discovery.JobInfo("node0:7171", pb.Topology(job="j", processes=processes), bytes(64))


def waiting(device, peer, clique=1):
    collective = {"label": "all-reduce", "state": "running", "duration_us": 9, "age_us": 9}
    link = {"peer": peer, "transport": "tcp", "bytes_sent": 8, "bytes_received": 0}
    link |= {"waited_us": 0, "moving_us": 0, "blocked_us": 0}
    rank = {"device": device, "lane": 0, "links": [link], "waited_ms": 5000, "collective_count": 0}
    rank |= {"collectives": [collective | {"source": ""}], "recent": {"collective_count": 0}}
    return rank | {"waiting_for": [peer], "current": (clique, 1, 0)}


def arrived(device, clique=1):
    return waiting(device, device, clique) | {"links": [], "waiting_for": [], "waited_ms": 0}


def answer(*ranks):
    return {"failure": None, "finished": False, "ranks": list(ranks)}


def as_text(report, everything=False):
    console = display.console(file=io.StringIO(), width=100)
    render(report, console, everything)
    return console.file.getvalue()


def test_a_ring_of_1024_processes_fits_on_a_screen():
    statuses = [
        answer(*(waiting(d, (d - 1) % 8192) for d in range(8 * i, 8 * i + 8))) for i in range(1024)
    ]
    statuses[700] = {"unanswered": "gave no answer in 2 s", "kind": _native.LinkErrorKind.TIMED_OUT}
    report = merge(imagined_job(1024, 8), statuses)
    assert {wait["cause"] for wait in report["waits"]} == {700}
    text = as_text(report)
    assert len(text.splitlines()) < 65
    assert "1023 waiting, 1 silent" in text and "process 700 (node700) does not answer" in text
    assert ["701", "process", "700"] in [line.split()[:3] for line in text.splitlines()]


def test_waits_in_a_circle_blame_nobody():
    report = merge(imagined_job(20), [answer(waiting(i, (i + 1) % 20)) for i in range(20)])
    assert report["causes"] == [] and "in a circle" in report["findings"][0]["message"]
    assert "node19" not in as_text(report) and "node19" in as_text(report, everything=True)


@pytest.mark.parametrize(
    ("sibling", "causes", "cause_of_last"),
    [
        pytest.param([arrived(4)], [0], None, id="just arrived"),
        pytest.param([waiting(4, 2)], [0], 0, id="waiting"),
        pytest.param([arrived(4, clique=3)], [0, 2], 2, id="in another collective"),
        pytest.param([], [0, 2], 2, id="late"),
    ],
)
def test_a_device_is_a_cause_only_until_it_reaches_the_collective(sibling, causes, cause_of_last):
    statuses = [answer(), answer(waiting(2, 0, clique=2)), answer(*sibling, waiting(5, 4))]
    report = merge(imagined_job(3, devices=2), statuses)
    assert (report["causes"], report["waits"][-1]["cause"]) == (causes, cause_of_last)
    messages = " ".join(each["message"] for each in report["findings"])
    assert "circle" not in messages
    assert ("just arrived" in messages) == (cause_of_last is None)


def test_a_process_whose_port_is_closed_is_gone():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        report = inspect_job(imagined_job(2, port=unused.getsockname()[1]), timeout=10)
    assert states(report) == ["gone"] * 2


def test_silent_processes_are_asked_all_at_once():
    with socket.create_server(("127.0.0.1", 0), backlog=512) as deaf:
        start = time.monotonic()
        report = inspect_job(imagined_job(300, port=deaf.getsockname()[1]), timeout=1)
    assert states(report) == ["silent"] * 300
    assert time.monotonic() - start < 15
