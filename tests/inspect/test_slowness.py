"""`pjrt_inspect cluster` on jobs that are slow, and on jobs that only look so."""

import json
import subprocess
import time

import jax
import netns
import numpy as np
import pytest
from arrays import line, per_device, spread
from commands import command, inspect_json, run
from jax import lax
from jobs import Job, clean_environment
from test_inspect_cluster import as_text, imagined_job

from jax_plugins import weft
from jax_plugins.weft.inspect.cluster.report import merge

RING = [(each, (each + 1) % 4) for each in range(4)]
BODIES = {
    "all-reduce": lambda row: lax.psum(row, "x"),
    "ring": lambda row: lax.ppermute(row, "x", RING),
}


def steps(kind, size, pauses, count):
    step = per_device(BODIES[kind], line())
    x = spread(np.ones((jax.device_count(), size // 4), "f"), line(), jax.P("x"))
    for _ in range(count):
        time.sleep(pauses[jax.process_index()])
        step(x).block_until_ready()
    return weft.status()


@pytest.fixture
def net():
    with netns.network(4, rate="1gbit") as net:
        yield net


def messages(report):
    return " ".join(each["message"] for each in report["findings"])


@pytest.mark.parametrize(
    ("kind", "size"), [("all-reduce", 8), pytest.param("ring", 1 << 18, marks=pytest.mark.slow)]
)
def test_a_late_process_is_named_and_not_those_that_pass_its_delay_on(net, kind, size):
    with Job([1] * 4, hosts=net.hosts, forked=True) as job:
        statuses = job.run(steps, kind, size, [0.01, 0.1, 0.01, 0.01], 25)
        report = inspect_json("cluster", host=net.hosts[3])
    [late] = report["stragglers"]
    assert (late["process"], report["slow_links"]) == (1, [])
    assert late["arrives_last"] > 0.7 and 0.4 < late["cost"] < 0.92
    said = f"process 1 arrives last at {late['arrives_last']:.0%} of collectives, and costs the "
    assert f"{said}others {late['cost']:.0%} of their time" in as_text(report)
    for status, shown in zip(statuses, report["time"], strict=True):
        recent = status["ranks"][0]["recent"]
        waited = sum(link["waited_us"] + link["blocked_us"] for link in recent["links"])
        assert shown["waiting"] == pytest.approx(waited / recent["duration_us"])
        assert shown["arrives_last"] == recent["arrived_last"] / recent["collective_count"]
    assert any(each["waits_most_for"] not in (1, None) for each in report["time"])


def test_a_link_shaped_to_a_tenth_is_named_and_its_receiver_is_not_called_late(net):
    net.shape_link(net.hosts[1], net.hosts[2], "100mbit", both_ways=False)
    with Job([1] * 4, hosts=net.hosts, forked=True) as job:
        job.run(steps, "all-reduce", 2 << 20, [0] * 4, 10)
        report = inspect_json("cluster", host=net.hosts[0])
    [link] = report["slow_links"]
    assert (link["source"], link["target"], report["stragglers"]) == (1, 2, [])
    assert link["bytes_per_second"] == pytest.approx(100e6 / 8, rel=0.5)
    assert "from process 1 (host1) to process 2 (host2) is slow" in messages(report)


def test_a_balanced_job_gets_no_finding_and_watch_shows_its_rates(net):
    watch = command("pjrt_inspect", "cluster", "--watch", "--json", "--interval", 0.1)
    options = {"env": clean_environment(), "stdout": subprocess.PIPE}
    work = "all-reduce", 1 << 20, [0.03] * 4
    with Job([1] * 4, hosts=net.hosts, forked=True) as job:
        job.run(steps, *work, 1)
        with subprocess.Popen([*net.hosts[0].prefix, *watch], **options) as watcher:
            try:
                reports = map(json.loads, watcher.stdout)
                assert next(reports)["rates"] == []
                job.start(steps, *work, 60)
                busy = next(r for r in reports if r["rates"][0]["collectives_per_second"])
                job.outcomes()
            finally:
                watcher.kill()
        text = run("pjrt_inspect", "cluster", host=net.hosts[0]).stdout
    assert text.endswith("\n\nnote: Every process answers, and none is waiting.\n")
    assert [each["process"] for each in busy["rates"]] == [0, 1, 2, 3]
    assert "MiB/s" in as_text(busy).partition("Rates")[2]


def accounts(device, waits, last=0, longest=0.01, seconds=10, **link):
    """The status of a process that spent these shares of its time waiting for those peers."""
    span = int(seconds * 1e6)
    figures = {"collective_count": 100, "bytes_received": 800, "timed_bytes": 0, "timed_us": 0}
    figures |= {"bytes_sent": 800, "transport": "tcp", "moving_us": 1, "blocked_us": 0, **link}
    links = [{"peer": p, "waited_us": share * span, **figures} for p, share in waits.items()]
    recent = {"duration_us": span, "collective_count": 100, "arrived_last": last, "links": links}
    rank = {"device": device, "lane": 0, "links": links, "collectives": [], "current": None}
    rank |= {"waiting_for": [], "collective_count": 101}
    rank["recent"] = recent | {"longest_wait_us": longest * span}
    return {"failure": None, "finished": False, "ranks": [rank]}


def named(statuses):
    report = merge(imagined_job(len(statuses)), statuses)
    return {each["process"]: round(each["cost"], 2) for each in report["stragglers"]}


def test_a_delay_is_followed_round_a_ring_of_1024():
    statuses = [accounts(i, {(i - 1) % 1024: 0.3}) for i in range(1024)]
    statuses[700] = accounts(700, {699: 0}, last=100)
    assert named(statuses) == {700: 0.3}
    assert len(as_text(merge(imagined_job(1024), statuses)).splitlines()) < 65


def test_two_late_processes_are_both_named():
    late = [accounts(i, {0: 0}, last=50) for i in (2, 3)]
    early = [accounts(i, {2: 0.3, 3: 0.3}) for i in (0, 1)]
    assert named(early + late) == {2: 0.4, 3: 0.4}


def test_the_many_processes_of_a_slow_host_share_one_finding():
    late = [accounts(i, {i - 1: 0}, last=5) for i in range(44, 64)]
    early = [accounts(i, dict.fromkeys(range(44, 64), 0.03)) for i in range(44)]
    [finding] = merge(imagined_job(64), early + late)["findings"]
    assert "process 47 and 16 more arrive last at 100% of collectives" in finding["message"]
    assert named(early + late) == dict.fromkeys(range(44, 64), round(0.6 * 44 / 63, 2))


def test_a_process_is_not_blamed_for_the_waits_of_another_mesh():
    statuses = [accounts(0, {1: 0}), accounts(1, {0: 0}), accounts(2, {3: 0.5})]
    assert named([*statuses, accounts(3, {2: 0}, last=100)]) == {3: 0.5}


@pytest.mark.parametrize(
    "statuses",
    [
        pytest.param([accounts(0, {1: 0.5}, longest=0.48), accounts(1, {0: 0})], id="one compile"),
        pytest.param([accounts(0, {1: 0.45}), accounts(1, {0: 0.3})], id="in turns"),
        pytest.param([accounts(0, {1: 0.5}), accounts(1, {0: 0}, seconds=99)], id="other spans"),
        pytest.param([accounts(0, {1: 0.5}), accounts(1, {0: 0}, moving_us=5e6)], id="moving"),
    ],
)
def test_these_waits_are_no_lateness(statuses):
    assert named(statuses) == {}
