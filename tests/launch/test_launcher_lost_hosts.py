"""weft-run when a host goes and another comes. Puppets say what a recoverable program would."""

import signal

import netns
import pytest
from faults import need_tls
from jobs import TLS
from launchers import PuppetCluster, eventually, gone, listening

EXTERNAL = {"weft_coordinator": " 127.0.0.1:1 "}
"""Spelt as the settings allow. Nothing connects to it."""


@pytest.fixture
def cluster(tmp_path):
    with PuppetCluster(tmp_path) as cluster:
        yield cluster


def start(cluster, options="", *, hosts=2, **kwargs):
    """The launchers, and the process of each."""
    jobs = [cluster.host(index, options, hosts=hosts, **kwargs) for index in range(hosts)]
    return jobs, cluster.puppets(hosts)


def form(processes):
    for process in processes:
        process.form()


def port_of(process):
    return int(process.env["WEFT_RUN_COORDINATOR"].rpartition(":")[2])


def test_replacements_are_counted_across_hosts_and_a_late_host_costs_none(cluster):
    cluster.url = f"file://{cluster.file}"
    options = "--max-replacements 1"
    with netns.network(2) as net:
        a, b = (host.prefix for host in net.hosts)
        leader, lost = cluster.host(0, options, prefix=a), cluster.host(1, options, prefix=b)
        first, frozen = cluster.puppets(2)
        form([first, frozen])
        frozen.freeze()
        first.do(f"tell('lost', index=1, pid={frozen.pid}, host='host1')")
        [second] = cluster.puppets(1)
        second.do("socket.create_connection(os.environ['WEFT_RUN_COORDINATOR'].split(':'))")
        lost.kill()
        leader.hear("a weft-run with --host-index 1 can take its place")
        cluster.file.unlink()
        late = cluster.host(1, options, prefix=b)
        [third] = cluster.puppets(1)
        assert (third.index, third.job, third.replacement) == (1, first.job, 1)
        first.kill()
        late.hear("no replacement is left")
        third.tell("outlived", processes=[0])
        third.exit()
        assert (leader.finish(), late.finish()) == (0, 0)
    assert not cluster.file.exists()


def test_a_launcher_that_does_not_answer_gives_way(cluster):
    (leader, frozen), (first, second) = start(cluster, "--grace 0")
    second.tell("formed")
    first.tell("formed")
    frozen.send_signal(signal.SIGSTOP)
    late = cluster.host(1)
    [third] = cluster.puppets(1)
    frozen.send_signal(signal.SIGCONT)
    assert frozen.finish() == 1 and "took its place" in frozen.err
    first.exit()
    third.exit()
    assert (leader.finish(), late.finish()) == (0, 0)


def test_a_host_that_is_lost_before_the_job_forms_is_awaited(cluster):
    options = "--max-replacements 1 --grace 0"
    (leader, lost), (first, _) = start(cluster, options)
    lost.kill()
    leader.hear("waiting up to 600 s for a weft-run with --host-index 1")
    lost = cluster.host(1, options)
    assert cluster.puppets(1)[0].job == first.job
    first.tell("joining", recoverable=False)
    lost.kill()
    assert leader.finish() == 1 and "lost host 1 (" in leader.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("option", "victim", "complaint"),
    [
        ("--max-replacements", 1, "host 1 did not come back within 3 s"),
        ("--max-restarts", 1, "host 1 did not come back within 3 s"),
        ("--max-restarts", 0, "host 0 did not come to"),
    ],
)
@pytest.mark.slow
def test_the_wait_for_a_lost_host_ends(cluster, option, victim, complaint):
    jobs, _ = start(cluster, f"{option} 1 --grace 0 --timeout 3")
    jobs.pop(victim).kill()
    assert jobs[0].finish() == 1 and complaint in jobs[0].err


def test_a_job_that_asked_only_for_restarts_waits_briefly(cluster):
    jobs, _ = start(cluster, "--max-restarts 1 --grace 0")
    jobs[1].kill()
    jobs[0].hear("waiting up to 30 s for host 1")


def test_restarts_wait_for_any_lost_host_until_they_run_out(cluster):
    options = "--max-restarts 2 --grace 0"
    jobs, processes = start(cluster, options)
    for attempt, victim in enumerate((1, 0), 1):
        jobs[victim].kill()
        jobs[victim].wait()
        jobs[victim] = cluster.host(victim, options)
        old, processes = processes, cluster.puppets(2)
        assert [(p.attempt, p.replacement) for p in processes] == [(attempt, 0)] * 2
        assert processes[0].job == processes[1].job != old[0].job
        assert gone(old[1 - victim].pid)
    jobs[0].kill()
    assert jobs[1].finish() == 1 and "lost host 0 (" in jobs[1].err.splitlines()[-1]


def test_a_new_host_0_adopts_the_running_job(cluster):
    options = "--max-replacements 3"
    jobs, processes = start(cluster, options, hosts=3, env=EXTERNAL)
    form(processes)
    name = processes[0].job
    processes[0].kill()
    cluster.puppets(1)
    assert not listening(port_of(processes[0]))
    for job in jobs:
        job.hear("replacement 1 of 3")
    jobs[0].kill()
    for index in 1, 2:
        jobs[index].hear("a weft-run with --host-index 0 can take its place")
    processes[1].kill()
    [processes[1]] = cluster.puppets(1)

    wrong = cluster.host(0, hosts=3, env=EXTERNAL)
    jobs[1].hear("host 0 has --max-replacements 0")
    wrong.terminate()
    wrong.wait()
    jobs[0] = cluster.host(0, options, hosts=3, env=EXTERNAL)
    [processes[0]] = cluster.puppets(1)
    assert (processes[0].job, processes[0].replacement) == (name, 1)
    # A host says what it spent alone before it prints the new leader's first notice.
    for index in 1, 2:
        jobs[index].hear("running job")
    processes[1].kill()
    jobs[0].hear("replacement 3 of 3")
    [processes[1]] = cluster.puppets(1)
    for process in processes:
        process.exit()
    assert [job.finish() for job in jobs] == [0, 0, 0]


def test_with_no_new_host_0_each_host_has_its_own_outcome(cluster):
    cluster.url = f"file://{cluster.file}"
    with netns.network(1) as net:
        jobs, processes = start(cluster, hosts=3, env=EXTERNAL, prefix=net.hosts[0].prefix)
        form(processes)
        jobs.pop(0).kill()
        for job, process, code in zip(jobs, processes[1:], (0, 4), strict=True):
            job.hear("the job carries on")
            process.exit(code)
            assert job.finish() == code
    assert not cluster.file.exists()


@pytest.mark.parametrize(("victim", "env"), [(1, {}), (0, EXTERNAL)])
def test_sigterm_takes_only_that_host_out(cluster, victim, env):
    jobs, processes = start(cluster, env=env)
    form(processes)
    jobs[victim].terminate()
    assert jobs[victim].finish() == 143
    jobs[1 - victim].hear("the job carries on")
    processes[1 - victim].tell("outlived", processes=[victim])
    processes[1 - victim].exit()
    assert jobs[1 - victim].finish() == 0


def test_sigterm_to_the_coordinators_host_ends_the_job_and_the_coordinator_last(cluster):
    jobs, (first, second) = start(cluster, "--grace 60")
    form([first, second])
    assert eventually(lambda: listening(port_of(first)))
    second.do("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])")
    jobs[0].terminate()
    second.do("signal.sigwait([signal.SIGTERM])")
    assert eventually(lambda: gone(first.pid)) and listening(port_of(first))
    second.exit()
    assert [job.finish() for job in jobs] == [143, 143]


@pytest.mark.slow
def test_a_host_that_was_cut_off_comes_back_with_its_processes(cluster):
    cluster.url = "tcp://host0:29400"
    options = "--max-replacements 2 --timeout 4"
    with netns.network(2) as net:
        jobs = [cluster.host(h.index, options, prefix=h.prefix, env=EXTERNAL) for h in net.hosts]
        first, second = cluster.puppets(2)
        form([first, second])
        net.drop(net.hosts[1])
        for job in jobs:
            job.hear("the job carries on")
        second.kill()
        [third] = cluster.puppets(1)
        net.undrop()
        jobs[1].hear("has joined the running job")
        third.kill()
        jobs[0].hear("replacement 2 of 2")
        cluster.puppets(1)[0].exit()
        first.exit()
        assert [job.finish() for job in jobs] == [0, 0]


@pytest.mark.parametrize("env", [{}, TLS], ids=["clear", "TLS"])
def test_a_reset_between_launchers_loses_no_host_and_no_message(cluster, env):
    if env:
        need_tls()
    with netns.network(2) as net:
        cluster.url = f"tcp://{net.hosts[0].endpoint(29400)}"
        options = "--max-replacements 2"
        jobs = [
            cluster.host(host.index, options, prefix=host.prefix, env=env) for host in net.hosts
        ]
        first, second = cluster.puppets(2)
        form([first, second])
        # The news of a failure meets the first reset, and the verdict on another the second.
        for host in net.hosts:
            assert eventually(lambda: len(net.connections(host, 29400)) == 1)  # noqa: B023
            net.forget(host, 29400)
            second.kill()
            [second] = cluster.puppets(1)
        assert second.replacement == 2
        second.form()
        for process in first, second:
            process.exit()
        assert [job.finish() for job in jobs] == [0, 0]
        assert "lost host" not in jobs[0].err + jobs[1].err
