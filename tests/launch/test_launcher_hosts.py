"""weft-run across hosts: launchers side by side on loopback, and in network namespaces."""

import contextlib
import os
import signal
import socket
import subprocess

import netns
import pytest
from launchers import Cluster, eventually, listening

DESCRIBE = """
    names = "PROCESS_COUNT", "LOCAL_INDEX", "LOCAL_COUNT"
    print(*(os.environ["WEFT_RUN_" + name] for name in names))
"""
SLEEP = "print('ready'); time.sleep(600)"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def test_ids_when_host_0_comes_last(cluster):
    cluster.write(DESCRIBE)
    jobs = {index: cluster.host(index, "-n 2", hosts=3) for index in (2, 1, 0)}
    for index, job in jobs.items():
        assert (job.finish(), job.err) == (0, "")
        assert sorted(job.out.splitlines()) == [f"[{2 * index + i}] 6 {i} 2" for i in (0, 1)]


def test_host_0_tells_everyone_who_is_missing(cluster):
    cluster.write("")
    jobs = cluster.host(1, hosts=4), cluster.host(0, "--timeout 3", hosts=4)
    for job in jobs:
        assert job.finish() == 1
        assert f"hosts 2, 3 did not come to {cluster.url} within 3 s" in job.err


def test_a_host_that_gives_up_names_the_missing_and_frees_its_index(cluster):
    cluster.write("")
    leader = cluster.host(0, hosts=3)
    assert eventually(lambda: listening(cluster.port))
    impatient = cluster.host(1, "--timeout 1", hosts=3)
    assert impatient.finish() == 1 and "host 2 did not come" in impatient.err
    jobs = leader, cluster.host(1, hosts=3), cluster.host(2, hosts=3)
    assert [job.finish() for job in jobs] == [0, 0, 0]


def test_host_0_never_comes(cluster):
    cluster.write("")
    job = cluster.host(1, "--timeout 0.5")
    assert job.finish() == 1
    assert "host 0 did not come" in job.err and "Connection refused" in job.err


def test_wrong_hosts_and_strangers_leave_the_rendezvous_intact(cluster):
    cluster.write("print('ready'); me or input()")
    token = {"WEFT_TOKEN": "the right one"}
    leader = cluster.host(0, env=token, stdin=subprocess.PIPE)
    assert eventually(lambda: listening(cluster.port))

    def refusal(*args, env=token, **kwargs):
        job = cluster.host(*args, env=env, **kwargs)
        assert (job.finish(), job.out) == (1, "")
        assert "right one" not in job.err
        return job.err

    with contextlib.ExitStack() as strangers:
        noise = b"GET / HTTP/1.1\r\n\r\n", b"[" * 50_000 + b"\n", b"\xff" * 70_000, b'{"kind":1}\n'
        for data in (*noise, *[b""] * 300):
            stranger = socket.create_connection(("127.0.0.1", cluster.port))
            strangers.enter_context(stranger).sendall(data)
        assert "it has -n 2 and host 0 has -n 1" in refusal(1, "-n 2")
        assert "it has --hosts 3 and host 0 has --hosts 2" in refusal(1, hosts=3)
        assert "different values of WEFT_TOKEN" in refusal(1, env={"WEFT_TOKEN": "another"})
        assert "no other host has --host-index 0" in refusal(0)
        follower = cluster.host(1, env=token)
        assert follower.read_lines(1) == ["[1] ready"]
        assert "has that index" in refusal(1)
    leader.stdin.write(b"\n")
    assert (leader.finish(), follower.finish()) == (0, 0)
    assert [" was refused: " in line for line in leader.err.splitlines()] == [True] * 3


def test_restart_across_hosts(cluster):
    cluster.write("""
        print(os.environ["WEFT_RUN_COORDINATOR"])
        if me == 0:
            open(f"printed{attempt}", "w")
            time.sleep(600 if attempt == 0 else 0)
        while not os.path.exists(f"printed{attempt}"):
            time.sleep(0.01)
        sys.exit(5 if me == 1 and attempt < 2 else 0)
    """)
    jobs = [cluster.host(index, "--max-restarts 5 --grace 0.2") for index in (0, 1)]
    assert [job.finish() for job in jobs] == [0, 0]
    first, second = (job.out.split()[1::2] for job in jobs)
    assert first == second and len(set(first)) == 3
    assert all("failed with exit code 5; restart 2 of 5" in job.err for job in jobs)


def test_cause_on_another_host_wins(cluster):
    # Host 1's launcher is frozen, so the leader hears of the consequence before the cause.
    os.mkfifo(cluster.folder / "wire")
    cluster.write("""
        if me == 0:
            open("wire").read()
            print("raising")
            sys.exit(3)
        wire = open("wire", "w")
        os.kill(os.getppid(), signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    jobs = [cluster.host(index) for index in (0, 1)]
    assert jobs[0].read_lines(1) == ["[0] raising"]
    jobs[1].send_signal(signal.SIGCONT)
    assert [job.finish() for job in jobs] == [137, 137]
    assert all("process 1 (host 1, " in job.err for job in jobs)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("number", "code", "reason"),
    [(signal.SIGTERM, 143, "ended by SIGTERM on host {}"), (signal.SIGKILL, 1, "lost host {} (")],
    ids=["term", "kill"],
)
def test_ending_one_launcher_ends_the_others(cluster, victim, number, code, reason):
    cluster.write(SLEEP)
    restarts = int(number == signal.SIGTERM)
    jobs = [cluster.host(index, f"--grace 0.1 --max-restarts {restarts}") for index in (0, 1)]
    assert [job.read_lines(1) for job in jobs] == [["[0] ready"], ["[1] ready"]]
    jobs.pop(victim).send_signal(number)
    assert jobs[0].finish() == code
    assert reason.format(victim) in jobs[0].err


def test_stale_file_and_second_host_0(cluster):
    cluster.write(DESCRIBE)
    cluster.url = f"file://{cluster.file}"
    with netns.network(2) as net:
        a, b = (host.prefix for host in net.hosts)
        earlier = cluster.host(0, prefix=a)
        assert eventually(cluster.file.exists)
        assert cluster.file.stat().st_mode & 0o077 == 0
        second = cluster.host(0, prefix=b)
        assert second.finish() == 1 and "already has a host 0" in second.err

        earlier.kill()
        earlier.finish()
        alone = cluster.host(1, "--timeout 0.7", prefix=b)
        assert alone.finish() == 1 and "host 0 did not come" in alone.err
        jobs = cluster.host(1, prefix=b), cluster.host(0, prefix=a)
        assert [(job.finish(), job.out) for job in jobs] == [(0, "[1] 2 0 1\n"), (0, "[0] 2 0 1\n")]
    assert not cluster.file.exists()


@pytest.mark.parametrize("make", [lambda path: path.write_text("results"), os.mkfifo])
def test_a_file_of_the_users_is_not_replaced(cluster, make):
    cluster.write("")
    cluster.url = f"file://{cluster.file}"
    make(cluster.file)
    inode = cluster.file.stat().st_ino
    with netns.network(1) as net:
        job = cluster.host(0, prefix=net.hosts[0].prefix)
        assert job.finish() == 1 and "is not a rendezvous file" in job.err
    assert cluster.file.stat().st_ino == inode


@pytest.mark.parametrize("family", ["ipv4", "ipv6", "dual"])
@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_coordinator_address_with_unhelpful_names(cluster, kind, family):
    cluster.write("print(os.environ['WEFT_RUN_COORDINATOR'])")
    real = "fd77::1" if family == "ipv6" else "10.77.0.1"
    names = ["127.0.1.1 host0", f"{real} host0"] if kind == "tcp" else ["", ""]
    cluster.url = "tcp://host0:29400" if kind == "tcp" else f"file://{cluster.file}"
    with netns.network(2, family=family, decoy=True, etc_hosts=names) as net:
        # Hosts 0 and 1 share a machine, where the decoy and loopback do lead to the leader.
        a, b = net.hosts
        jobs = [cluster.host(i, hosts=3, prefix=h.prefix) for i, h in enumerate((a, a, b))]
        assert [job.finish() for job in jobs] == [0, 0, 0]
    [address] = {job.out.split()[1] for job in jobs}
    assert address.startswith(a.endpoint(""))


def test_silent_host_is_lost(cluster):
    cluster.write(SLEEP)
    cluster.url = "tcp://host0:29400"
    with netns.network(2) as net:
        jobs = [cluster.host(h.index, "--timeout 3 --grace 0", prefix=h.prefix) for h in net.hosts]
        assert [job.read_lines(1) for job in jobs] == [["[0] ready"], ["[1] ready"]]
        net.drop(net.hosts[1])
        assert [job.finish() for job in jobs] == [1, 1]
    assert "lost host 1 (host1, 10.77.0.2)" in jobs[0].err
    assert "lost host 0 (10.77.0.1)" in jobs[1].err
