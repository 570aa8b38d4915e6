"""Links of several connections, on several interfaces. plugin/tests/striped_test.cc has more."""

import ipaddress
import types

import netns
import psutil
import pytest
from commands import inspect_json
from faults import LARGE, Sum, Trial, need_tls
from jobs import TLS, Job
from overlap import overlapping
from recoverable_jobs import Coordinator, RecoverableJob, until

from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.job import network, paths

PORT, BOTH = 41000, "eth0,eth1"
SIZE = 4 * LARGE


def start(net, *settings):
    """With the settings of each host, or of all."""
    each = settings * (len(net.hosts) // len(settings))
    env = [{"WEFT_PORTS": f"{PORT}-{PORT + 1}", **own} for own in each]
    return Job([1] * len(net.hosts), hosts=net.hosts, env=env, forked=True)


def sums(size=LARGE, count=1):
    total = Sum(size)
    for _ in range(count):
        total.check()


def sums_in_a_block(count=1):
    import jax
    from jax.experimental.multihost_utils import live_devices

    with live_devices(jax.devices()) as devices:
        total = Sum(LARGE, devices)
        for _ in range(count):
            total.check()
    return len(devices)


def link_connections(net):
    """Those that process 0 has made to process 1."""
    return [ends for ends in net.connections(net.hosts[1], PORT) if ends[0] == PORT]


def widen(net, job, connections=4):
    job.run(sums)
    until(lambda: len(link_connections(net)) == connections)


def shares(net, work):
    """Of what each host receives and sends meanwhile, the parts that go through eth1."""
    before = [net.traffic(host) for host in net.hosts]
    work()
    found = []
    for host, old in zip(net.hosts, before, strict=True):
        new = net.traffic(host)
        for way in (0, 1):
            first, second = (new[name][way] - old[name][way] for name in ("eth0", "eth1"))
            found.append(second / (first + second))
    return found


def check_both_carry(net, work):
    assert all(0.2 < each < 0.8 for each in shares(net, work))


@pytest.mark.parametrize(
    ("settings", "connections"),
    [([{}], 4), ([{"WEFT_CONNECTIONS": 6}, {"WEFT_CONNECTIONS": " 2 "}], 2)],
    ids=["default", "the lesser"],
)
def test_further_connections_open_only_for_a_large_collective(settings, connections):
    with netns.network(2) as net, start(net, *settings) as job:
        job.run(sums, 16 << 10, 20)
        assert len(link_connections(net)) == 1
        widen(net, job, connections)
        job.run(sums, LARGE + 3, 3)
        assert len(link_connections(net)) == connections
        assert "weft" not in job.logs()


@pytest.mark.parametrize("tls", [{}, TLS], ids=["clear", "TLS"])
def test_lists_in_any_order_use_both_interfaces_and_outlive_a_reset(tls):
    if tls:
        need_tls()
    lists = [{"WEFT_INTERFACE": each, **tls} for each in (BOTH, " ETH1, 10.77.0.0/24,,eth1")]
    with netns.network(2, rate="1gbit") as net:
        _, second = net.add_interface(rate="1gbit")
        with start(net, *lists) as job:
            widen(net, job)
            check_both_carry(net, lambda: job.run(sums, LARGE, 2))
            assert "weft" not in job.logs()

            def reset_one():
                before = net.traffic(net.hosts[1])["eth1"][0]
                job.start(sums, LARGE, 20)
                until(lambda: net.traffic(net.hosts[1])["eth1"][0] > before + SIZE)
                [(_, port), *_] = net.connections(net.hosts[1], PORT, address=second)
                net.forget(net.hosts[1], port)
                assert job.outcomes() == [None, None]
                job.run(sums, LARGE, 2)

            check_both_carry(net, reset_one)
            assert len(net.connections(net.hosts[1], PORT, address=second)) >= 2
            assert "has been resumed with nothing lost" in job.logs()


@pytest.mark.parametrize("same_switch", [False, True], ids=["two switches", "one switch"])
def test_two_interfaces_on_one_subnet_are_both_used(same_switch):
    with netns.network(2, rate="1gbit") as net:
        net.add_interface(subnet="10.77.0", first=101, same_switch=same_switch, rate="1gbit")
        if same_switch:
            report = inspect_json("host", host=net.hosts[0], WEFT_INTERFACE=BOTH)
            assert report["interface"]["others"] == [{"name": "eth1", "address": "10.77.0.101"}]
            assert any("arp_ignore=1" in each["message"] for each in report["findings"])
            for host in net.hosts:
                net.run(host, "cd /proc/sys/net/ipv4/conf/all", "echo 1 > arp_ignore")
        with start(net, {"WEFT_INTERFACE": BOTH}, {"WEFT_INTERFACE": "eth1,eth0"}) as job:
            widen(net, job)
            check_both_carry(net, lambda: job.run(sums, LARGE, 2))
            assert ("arp_ignore=1" in job.logs()) != same_switch


def test_an_address_that_every_host_has_is_left_out():
    with netns.network(2, rate="1gbit", decoy=True) as net:
        net.add_interface(rate="1gbit")
        with start(net, {"WEFT_INTERFACE": f"eth0,{netns.DECOY_INTERFACE},lo,eth1"}) as job:
            widen(net, job)
            check_both_carry(net, lambda: job.run(sums, LARGE, 2))
            assert job.logs().count(f"not using {netns.DECOY4} of host1, since another") == 1


def test_fewer_connections_than_interfaces_get_a_warning():
    settings = {"WEFT_INTERFACE": BOTH}, {"WEFT_INTERFACE": BOTH, "WEFT_CONNECTIONS": 1}
    with netns.network(2) as net:
        net.add_interface()
        with start(net, *settings) as job:
            job.run(sums)
            assert job.logs().count("so they use only as many of 2 interfaces") == 2


def test_a_host_with_one_interface_is_reached_on_the_network_that_it_has():
    with netns.network(2) as net:
        net.add_interface()
        with start(net, {}, {"WEFT_INTERFACE": "eth1,eth0"}) as job:
            widen(net, job)
            assert max(shares(net, lambda: job.run(sums))) < 0.01
            assert "weft" not in job.logs()


def test_an_interface_that_leads_nowhere_is_named_and_left_out():
    with netns.network(2) as net:
        net.add_interface()
        net.run(net.hosts[1], "ip address flush dev eth1", "ip address add 10.79.0.2/24 dev eth1")
        with start(net, {"WEFT_INTERFACE": BOTH}) as job:
            widen(net, job)
            job.run(sums)
            [warning] = job.stderr(0).splitlines()
            assert "not using the network between 10.78.0.1 and 10.79.0.2" in warning


@pytest.mark.parametrize(
    "fault",
    ["reject with tcp reset", pytest.param("drop", marks=pytest.mark.slow)],
    ids=["rejects", "silent"],
)
@overlapping(50)
def test_connections_leave_a_second_interface_that_fails(fault):
    rule = "type filter hook input priority 0; tcp flags rst accept; "
    rule += f"iifname eth1 ip protocol tcp {fault};"
    with netns.network(2) as net:
        net.add_interface()
        with start(net, {"WEFT_INTERFACE": BOTH}) as job:
            widen(net, job)
            job.run(sums)
            for host in net.hosts:
                net.run(host, f"nft 'table inet f {{ chain input {{ {rule} }}; }}'")
            job.run(sums, LARGE, 2)
            assert "the network between 10.78.0." in job.logs() and "crashed" not in job.logs()


def test_a_process_that_dies_amid_several_connections_is_blamed():
    source = """
        total = Sum(LARGE)
        for _ in range(5):
            total.check()
        meet()
        with recording():
            total.forever()
    """
    with netns.network(3) as net:
        net.add_interface()
        with Trial("1+1+1", source, hosts=net.hosts, WEFT_INTERFACE=BOTH) as job:
            job.ready()
            job.check_blamed(1, "closed its connection", by=job.signal(1, 9) + 5)


def test_a_replacement_gets_both_interfaces_too():
    with netns.network(2, rate="1gbit") as net:
        net.add_interface(rate="1gbit")
        with (
            Coordinator(net.hosts[0]) as coordinator,
            RecoverableJob(
                coordinator, (1, 1), hosts=net.hosts, env={"WEFT_INTERFACE": BOTH}
            ) as job,
        ):
            assert job.run(sums_in_a_block, 2) == [2, 2]
            job.processes[1].kill()
            until(lambda: job.on([0], sums_in_a_block) == [1])
            job.replace(1)
            job.start(sums_in_a_block, ranks=[1])
            until(lambda: job.on([0], sums_in_a_block) == [2])
            assert job.outcomes([1]) == [2]
            check_both_carry(net, lambda: job.run(sums_in_a_block, 5))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("1.1 2.1", "2.2 1.2", "1.1-1.2 2.1-2.2"),
        ("1.1 2.1 3.1", "3.2", "3.1-3.2"),
        ("1.1 1.3", "1.2 1.4 1.6", "1.1-1.2 1.3-1.4"),
        ("1.1 2.1", "3.2 4.2", "1.1-3.2 2.1-4.2"),
        ("1.1 2.1", "2.2 4.2", "2.1-2.2 1.1-4.2"),
    ],
)
def test_interfaces_pair_up_by_subnet_and_then_in_order(first, second, expected):
    def parse(texts):
        return tuple(ipaddress.ip_interface(f"10.0.{each}/24") for each in texts)

    pairs = paths.pair(parse(first.split()), parse(second.split()))
    assert pairs == [parse(each.split("-")) for each in expected.split()]


def test_versions_of_ip_are_not_paired():
    four, six = (ipaddress.ip_interface(each) for each in ("10.0.0.1/24", "fd00::1/64"))
    assert paths.pair([four], [six]) == []


@pytest.mark.parametrize("setting", ["lo,", " LO ; lo", "lo 127.0.0.0/8", ",127.0.0.1"])
def test_a_list_as_people_type_it(setting):
    assert network.listed(setting) == network.listed("lo")


@pytest.mark.parametrize(
    ("setting", "start"),
    [("lo,eht1", "'eht1' in WEFT_INTERFACE='lo,eht1'"), (",", "WEFT_INTERFACE=','")],
)
def test_a_bad_list_names_its_bad_item(setting, start):
    with pytest.raises(WeftError, match=rf"^weft: {start} matches no address.*lo \(127.0.0.1"):
        network.listed(setting)


@pytest.mark.parametrize(("speed", "warns"), [(1000, True), (5000, False), (0, False)])
def test_an_interface_that_is_much_slower_gets_a_warning(monkeypatch, speed, warns):
    own = {name: [ipaddress.ip_interface(f"10.0.{i}.1/24")] for i, name in enumerate("ab")}
    stats = {"a": types.SimpleNamespace(speed=10000), "b": types.SimpleNamespace(speed=speed)}
    monkeypatch.setattr(network, "_subnets", lambda: own)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: stats)
    problems = network.problems(network.listed("a,b"))
    assert ["b of " in each and "1000 Mbit/s" in each for each in problems] == [True] * warns
