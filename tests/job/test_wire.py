"""A network that flips bits and resets connections. plugin/tests/wire_test.cc tries many more."""

import random
import re
import time

import netns
import pytest
import relay
from faults import LARGE, Sum, Trial
from jobs import TLS
from overlap import overlapping
from recoverable_jobs import Coordinator, RecoverableJob, until

AFTER_GO = """
    total = Sum({size})
    total.check()
    meet()
    while not os.path.exists("go"):
        time.sleep(0.01)
    with recording():
        for _ in range({steps}):
            total.check()
"""
BOTH = r"process {} \(\S+, \S+\) {} process {} \(\S+, \S+\)"


def sum_in_a_block():
    import jax
    from jax.experimental.multihost_utils import live_devices

    with live_devices(jax.devices()) as devices:
        Sum(devices=devices).check()
    return len(devices)


@pytest.mark.parametrize(
    ("transport", "size", "places", "sender"),
    [
        ("tcp", LARGE, range(1000, 4 * LARGE), 0),
        ("tcp", 8, range(80), 1),
        ("tls", LARGE, range(4 * LARGE), 1),
    ],
    ids=["payload", "header", "TLS"],
)
def test_a_flipped_bit_is_an_error_that_names_the_link(transport, size, places, sender):
    seeded, source = random.Random(size), relay.PRELUDE + AFTER_GO.format(size=size, steps=2)
    with (
        relay.Relay() as first,
        relay.Relay() as second,
        Trial(f"1+1-{transport}", source, env=[first.env, second.env]) as job,
    ):
        first.serve(job, 0)
        second.serve(job, 1)
        job.ready()
        second.flip((0, sender == 0), seeded.choice(places), seeded.randrange(8))
        (job.folder / "go").touch()
        for rank in job.ranks:
            ends = BOTH.format(sender, "to", 1 - sender)
            assert re.search(f"from {ends} was damaged on their TCP link", job.raised(rank).text)
        assert job.wait() == [1, 1]


def test_only_the_sender_decides_on_a_checksum():
    source = relay.PRELUDE + AFTER_GO.format(size=LARGE, steps=1)
    with (
        relay.Relay() as first,
        relay.Relay() as second,
        Trial("1+1-tcp", source, env=[first.env | {"WEFT_CHECKSUM": "off"}, second.env]) as job,
    ):
        first.serve(job, 0)
        second.serve(job, 1)
        job.ready()
        second.flip((0, True), 100_000, 0)
        (job.folder / "go").touch()
        assert job.raised(1).kind == "AssertionError", "the flip should have reached the sum"


@overlapping(3)
@pytest.mark.parametrize("env", [{}, TLS], ids=["clear", "TLS"])
def test_a_firewall_that_forgets_its_connections_costs_nothing(env):
    """The links are slow, so most resets come with bytes in flight."""
    source = AFTER_GO.format(size=LARGE, steps=10)
    with (
        netns.network(3, rate="400mbit") as net,
        Trial("1+1+1", source, hosts=net.hosts, WEFT_PORTS="41000-41001", **env) as job,
    ):
        job.ready()
        for turn, host in enumerate(2 * net.hosts):
            net.forget(host, 41000)
            if turn == 0:
                (job.folder / "go").touch()
            time.sleep(0.2)
        assert job.wait() == [0, 0, 0]
        assert "has been resumed with nothing lost" in job.logs() and "crashed" not in job.logs()


@overlapping(3)
def test_a_firewall_that_rejects_everything_for_a_while_costs_nothing():
    """Device 0 has its link to the other host by then, and device 1 has yet to open its own."""
    source = """
        first, second = (Sum(LARGE, devices=jax.devices()[i :: 2 - i]) for i in (0, 1))
        first.check()
        meet()
        while not os.path.exists("go"):
            time.sleep(0.01)
        second.check()
        first.check()
    """
    with netns.network(2) as net, Trial("2+1", source, hosts=net.hosts) as job:
        job.ready()
        net.reject(*net.hosts)
        (job.folder / "go").touch()
        time.sleep(1.5)
        net.unreject()
        assert job.wait() == [0, 0]
        assert "has been resumed with nothing lost" in job.logs() and "crashed" not in job.logs()


@overlapping(4)
def test_a_recoverable_job_keeps_a_process_that_a_firewall_rejects_for_a_while():
    with (
        netns.network(3) as net,
        Coordinator(net.hosts[2]) as coordinator,
        RecoverableJob(coordinator, (1, 1), hosts=net.hosts) as job,
    ):
        assert job.run(sum_in_a_block) == [2, 2]
        for other in net.hosts[0], net.hosts[2]:
            net.reject(net.hosts[1], other)
        time.sleep(2)
        net.unreject()
        assert job.run(sum_in_a_block) == [2, 2]
        assert "crashed" not in job.logs()


@overlapping(6)
def test_a_link_that_a_firewall_keeps_closed_is_not_taken_for_a_crash():
    source = AFTER_GO.format(size=LARGE, steps=1)
    with netns.network(3) as net, Trial("1+1+1", source, hosts=net.hosts) as job:
        job.ready()
        net.reject(*net.hosts[1:])
        (job.folder / "go").touch()
        for rank in job.ranks:
            ends = BOTH.format("[12]", "and", "[12]")
            assert re.search(f"between {ends} broke while both were alive", job.raised(rank).text)
        assert job.wait() == [1, 1, 1]
        assert "crashed" not in job.logs()


@overlapping(3)
def test_a_reset_of_the_call_to_the_coordinator_does_not_fail_the_join():
    source = """
        while RANK == 2 and not os.path.exists("go"):
            time.sleep(0.01)
        Sum().check()
    """
    with (
        netns.network(3) as net,
        Trial("1+1+1", source, hosts=net.hosts, WEFT_PORTS="41000-41001") as job,
    ):
        until(lambda: net.connections(net.hosts[1], 41001))
        time.sleep(0.5)
        net.abort(net.hosts[1], 41001)
        time.sleep(2.5)
        (job.folder / "go").touch()
        assert job.wait() == [0, 0, 0]
