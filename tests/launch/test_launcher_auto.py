"""`--hosts auto`, given what SLURM and Kubernetes set. test_launcher_slurm.py has a real SLURM."""

import os
from pathlib import Path

import netns
import pytest
import yaml
from click.testing import CliRunner
from launchers import Cluster

from jax_plugins.weft.launch import cli, schedulers

MANIFEST = Path(__file__).resolve().parents[2] / "examples/kubernetes-job.yaml"
COUNT = "print(os.environ['WEFT_RUN_PROCESS_COUNT'])"
STEP = {
    "SLURM_JOB_ID": "4711",
    "SLURM_JOB_NUM_NODES": "5",
    "SLURM_JOB_NODELIST": "node[01-04,7]",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_STEP_NODELIST": "node[03,7]",
    "SLURM_NODEID": "1",
}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "1", "WEFT_RUN_HOSTS": "2"}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith("SLURM_") or name in POD:
            monkeypatch.delenv(name)
    with Cluster(tmp_path) as cluster:
        cluster.write(COUNT)
        yield cluster


def test_a_step_on_some_of_the_jobs_nodes_refuses_another_jobs_host(cluster):
    def start(host, **changes):
        env = STEP | {"SLURM_NODEID": str(host.index)} | changes
        return cluster.start(["--hosts", " Auto", "job.py"], env=env, prefix=host.prefix)

    with netns.network(2, hostnames=["node03", "node7"]) as net:
        leader = start(net.hosts[0])
        same_port = start(net.hosts[1], SLURM_JOB_ID=str(4711 + 9001))
        assert same_port.finish() == 1 and "--rendezvous is this job's" in same_port.err
        jobs = leader, start(net.hosts[1])
        assert [(job.finish(), job.out) for job in jobs] == [(0, "[0] 2\n"), (0, "[1] 2\n")]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("node[01-03,7]", "node01"),
        ("node[7,09-11],gpu1", "node7"),
        ("login,node[1-2]", "login"),
        ("rack[1-2]n[08-11]-ib.example", "rack1n08-ib.example"),
    ],
)
def test_the_first_of_a_node_list(monkeypatch, nodes, first):
    for name, value in (STEP | {"SLURM_STEP_NODELIST": nodes}).items():
        monkeypatch.setenv(name, value)
    assert schedulers.detect().rendezvous().read().endpoints[0].host == first


@pytest.mark.parametrize("env", [STEP, POD], ids=["slurm", "kubernetes"])
def test_options_that_are_given_win(cluster, env):
    options = f"--hosts auto --rendezvous {cluster.url}"
    jobs = [cluster.start(f"{options} {own} job.py", env=env) for own in ("--host-index 0", "")]
    assert [(job.finish(), job.out) for job in jobs] == [(0, "[0] 2\n"), (0, "[1] 2\n")]


def test_a_batch_script_on_one_node_needs_no_srun(cluster):
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1"}
    assert cluster.run("--hosts auto job.py", env=env).out == "[0] 1\n"


def test_a_step_with_no_hosts_option_gets_one_warning(cluster):
    cases = ("", "0"), ("", "1"), ("--hosts 1", "0")
    jobs = [cluster.start(f"{own} job.py", env=STEP | {"SLURM_PROCID": i}) for own, i in cases]
    assert [(job.finish(), job.out) for job in jobs] == [(0, "[0] 1\n")] * 3
    assert [job.err.count("--hosts auto") for job in jobs] == [1, 0, 0]


def test_the_kubernetes_example_in_two_namespaces(cluster):
    service, job = yaml.safe_load_all(MANIFEST.read_text())
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    assert job["spec"]["completionMode"] == "Indexed"
    assert service["metadata"]["name"] == pod["subdomain"]
    [container] = pod["containers"]
    env = {entry["name"]: entry.get("value", "a secret") for entry in container["env"]}
    cluster.write(COUNT, name="train.py")

    # The kubelet's /etc/hosts has a pod's own names, and DNS has only the others' full ones.
    names = [f"{name}-{index}" for index in range(job["spec"]["completions"])]
    domain = f"{pod['subdomain']}.default.svc.cluster.local"
    records = [f"10.77.0.{index + 1} {each}.{domain}" for index, each in enumerate(names)]
    etc_hosts = ["\n".join([f"{records[i]} {each}", *records]) for i, each in enumerate(names)]
    with netns.network(len(names), hostnames=names, etc_hosts=etc_hosts) as net:
        pods = [
            cluster.start(
                container["args"],
                env=env | {"JOB_COMPLETION_INDEX": str(host.index)},
                prefix=host.prefix,
            )
            for host in net.hosts
        ]
        assert [(each.finish(), each.err) for each in pods] == [(0, "")] * 2
    assert sorted((pods[0].out + pods[1].out).splitlines()) == [f"[{i}] 4" for i in range(4)]


@pytest.mark.parametrize(
    ("hostname", "advice"),
    [("train-1", "Add `subdomain: train` to the pod's spec"), ("node-7", "Remove `hostNetwork`")],
)
def test_a_pod_that_cannot_name_pod_0(cluster, hostname, advice):
    with netns.network(1, hostnames=[hostname]) as net:
        job = cluster.run("--hosts auto job.py", env=POD, prefix=net.hosts[0].prefix)
    assert job.returncode == 2 and advice in job.err


@pytest.mark.parametrize(
    ("hosts", "env", "complaint"),
    [
        ("auto", {}, "found neither SLURM_JOB_ID nor JOB_COMPLETION_INDEX"),
        ("auto", STEP | {"SLURM_STEP_ID": ""}, "but not under srun"),
        ("auto", STEP | {"SLURM_STEP_ID": "4294967290"}, "but not under srun"),
        ("auto", STEP | {"SLURM_STEP_NUM_TASKS": "8"}, "`--ntasks=2 --ntasks-per-node=1`"),
        ("auto", STEP | {"SLURM_STEP_NODELIST": "node[3"}, "finds no node in SLURM_STEP_NODELIST"),
        ("auto", POD | {"WEFT_RUN_HOSTS": ""}, '{name: WEFT_RUN_HOSTS, value: "2"}'),
        ("auto", POD | {"WEFT_RUN_HOSTS": "two"}, "it is 'two', not a whole number from 1 up"),
        ("auto", POD | {"WEFT_RUN_HOSTS": "1"}, "must be below WEFT_RUN_HOSTS"),
        ("auto", POD | {"JOB_COMPLETION_INDEX": ""}, "Add `completionMode: Indexed`"),
        *((text, {}, "neither `auto` nor a whole number") for text in ("", "0", "node1,node2")),
    ],
)
def test_bad_usage(cluster, hosts, env, complaint):
    result = CliRunner().invoke(cli.main, ["--hosts", hosts, __file__], env=env)
    assert result.exit_code == 2 and complaint in result.output
