"""compose.yaml on a real engine. `.ci/with-engine make test-compose` starts one for the purpose."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import base_image
import pytest
import yaml
from recoverable_jobs import until
from wheels import PIP, ROOT, UV, check_hello, run

pytestmark = [pytest.mark.compose, pytest.mark.timeout(1500)]

PROJECT = f"weft-test-{os.getpid()}"
WHEELHOUSE = ROOT / "build" / "wheelhouse"
HOSTS, TOYS = ("host0", "host1"), ("toy0", "toy1")
PROFILES = "--profile", "coordinator", "--profile", "toy", "--profile", "recovery"
SURVIVORS = "recovery0", "recovery1", "recovery2"


def succeeds(*command):
    found = shutil.which(command[0])
    return bool(found) and subprocess.run(command, capture_output=True).returncode == 0


def fill_wheelhouse(version):
    """Builds weft and the toy as they are now for that Python, and adds what they need."""
    shutil.rmtree(WHEELHOUSE, ignore_errors=True)
    python = sys.executable if sys.version.startswith(f"{version}.") else version
    for project in ROOT, ROOT / "examples" / "custom_device":
        run(*UV, "build", "--wheel", "--python", python, "--out-dir", WHEELHOUSE, project)
    options = "--only-binary=:all:", "--python-version", version, "--dest", WHEELHOUSE
    run(*PIP, "download", *options, *WHEELHOUSE.glob("*.whl"))


class Compose:
    def __init__(self, program, override):
        self._command = [*program, "-p", PROJECT, "-f", "compose.yaml", "-f", override]

    def __call__(self, *arguments, **env):
        return run(*self._command, *arguments, env=env, cwd=ROOT).stdout

    def container(self, service):
        labels = (
            f"label=com.docker.compose.{x}" for x in (f"project={PROJECT}", f"service={service}")
        )
        return run("docker", "ps", "-aq", *(f"--filter={x}" for x in labels)).stdout.strip()

    def logs(self, service):
        return run("docker", "logs", self.container(service))

    def wait(self, service):
        """The container's exit code, which `compose up` doesn't pass on."""
        return int(run("docker", "wait", self.container(service), timeout=240).stdout)

    def wait_for_output(self, service, text):
        deadline = time.monotonic() + 240
        while text not in self.logs(service).stdout:
            assert time.monotonic() < deadline, f"{service} never printed {text!r}"
            time.sleep(0.5)

    def execute(self, service, *command):
        return run("docker", "exec", self.container(service), *command).stdout


@pytest.fixture(scope="module")
def program():
    """The compose command."""
    if not succeeds("docker", "version"):
        pytest.skip("no Docker engine is running: try `sudo .ci/with-engine make test-compose`")
    for command in ("docker", "compose"), ("docker-compose",):
        if succeeds(*command, "version"):
            return command
    pytest.skip("needs Docker Compose")


@pytest.fixture(scope="module")
def build_arguments(program):
    """For the plain image and for the toy's. None are needed where the default base can be had."""
    base = re.search("ARG BASE=(.+)", (ROOT / "Dockerfile").read_text())[1]
    if succeeds("docker", "pull", base):
        yield [], []
        return
    if reason := base_image.why_unavailable():
        pytest.skip(reason)
    base_image.make()
    fill_wheelhouse(base_image.python_version())
    base = f"{PROJECT}-base"
    run("docker", "import", base_image.ARCHIVE, base)
    plain = [f"BASE={base}", "WHEELHOUSE=build/wheelhouse", "WEFT=jax-weft"]
    yield plain, [*plain, "EXTRA=toy-device"]
    shutil.rmtree(WHEELHOUSE)
    run("docker", "rmi", base)


@pytest.fixture(scope="module")
def built(program, build_arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    job = folder / "job.py"
    job.write_bytes((ROOT / "tests" / "support" / "compose_job.py").read_bytes())
    job.chmod(0o644)
    # Services that are built alike share an image, since even a cached build copies the context.
    groups = (*HOSTS, "coordinator", *SURVIVORS, "recovery-coordinator"), TOYS
    services = {
        name: {"image": f"{PROJECT}-{names[0]}", "volumes": [f"{job}:/job.py:ro"]}
        for names in groups
        for name in names
    }
    (folder / "job.yaml").write_text(yaml.safe_dump({"services": services}))
    compose = Compose(program, folder / "job.yaml")
    for names, arguments in zip(groups, build_arguments, strict=True):
        compose(*PROFILES, "build", *(f"--build-arg={each}" for each in arguments), names[0])
    yield compose
    run("docker", "rmi", *{service["image"] for service in services.values()})


@pytest.fixture
def compose(built):
    yield built
    print(built(*PROFILES, "logs"))
    built(*PROFILES, "down", "--timeout", "0")


def finish(compose, services):
    """Checks that each service succeeds at hello.py, and returns what else it printed."""
    others = []
    for index, service in enumerate(services):
        assert compose.wait(service) == 0
        hello, _, rest = compose.logs(service).stdout.partition("\n")
        check_hello(hello, [index])
        others.append(rest)
    return others


def test_up(compose):
    compose("up", "--detach")
    assert finish(compose, HOSTS) == ["", ""]
    assert [compose.container(name) for name in ("coordinator", *TOYS)] == ["", "", ""]


def test_a_running_job_is_inspected_and_then_a_container_is_killed(compose):
    compose("up", "--detach", PROGRAM="/job.py --forever")
    for service in HOSTS:
        compose.wait_for_output(service, "kind cpu")
    assert compose.execute("host1", "id", "-un") == "weft\n"
    cluster = json.loads(compose.execute("host1", "pjrt_inspect", "cluster", "--json"))
    assert [(each["index"], each["host"]) for each in cluster["processes"]] == [*enumerate(HOSTS)]
    links = {(link["device"], link["peer"], link["transport"]) for link in cluster["links"]}
    assert links == {(0, 1, "tcp"), (1, 0, "tcp")}
    assert all(link["bytes_sent"] and link["bytes_received"] for link in cluster["links"])

    run("docker", "kill", compose.container("host1"))
    assert compose.wait("host0") != 0
    errors = compose.logs("host0").stderr
    assert re.search(r"weft: .*process 1 \(host1", errors)
    assert "weft-run: lost host 1 (host1" in errors


def test_standalone_coordinator(compose):
    settings = {"PROGRAM": "/job.py", "WEFT_COORDINATOR": "coordinator:7171"}
    compose("--profile", "coordinator", "up", "--detach", **settings)
    assert all("coordinator coordinator:7171" in text for text in finish(compose, HOSTS))
    compose("--profile", "coordinator", "stop", "coordinator")
    assert compose.wait("coordinator") == 0


def test_toy_plugin(compose):
    compose("--profile", "toy", "up", "--detach", *TOYS, PROGRAM="/job.py")
    assert all("kind toy" in text.lower() for text in finish(compose, TOYS))


def test_a_killed_container_comes_back_and_the_job_goes_on(compose):
    def steps(service):
        found = re.findall(r"step (\d+) on (\d) devices: total (\d+)", compose.logs(service).stdout)
        return [tuple(map(int, each)) for each in found]

    def wait_until_whole():
        latest = max((step for name in SURVIVORS for step, *_ in steps(name)), default=0)
        for name in SURVIVORS:
            until(lambda name=name: any(n > latest + 1 and d == 3 for n, d, _ in steps(name)), name)

    compose("--profile", "recovery", "up", "--detach", *SURVIVORS)
    wait_until_whole()
    for victim in "recovery0", "recovery-coordinator":
        # Docker takes this for a wish, and leaves the container stopped.
        run("docker", "kill", compose.container(victim))
        compose.wait(victim)
        run("docker", "start", compose.container(victim))
        wait_until_whole()
    cluster = json.loads(compose.execute("recovery1", "pjrt_inspect", "cluster", "--json"))
    # After a crash, it starts the container again by itself.
    launcher = run("docker", "inspect", "--format={{.State.Pid}}", compose.container("recovery2"))
    os.kill(int(launcher.stdout), signal.SIGKILL)
    until(lambda: compose.logs("recovery2").stdout.count("has started") == 2)
    wait_until_whole()

    assert [each["incarnation"] for each in cluster["processes"]] == [2, 1, 1]
    history = sorted({each for name in SURVIVORS for each in steps(name)})
    assert [step for step, *_ in history] == list(range(1, len(history) + 1))
    counts = [devices for _, devices, _ in history]
    assert [total for *_, total in history] == list(itertools.accumulate(counts)) and 2 in counts


def test_the_rdma_override_applies_to_both_hosts(program):
    services = yaml.safe_load(Compose(program, "compose.rdma.yaml")("config"))["services"]
    for name in HOSTS:
        assert services[name]["environment"]["WEFT_TRANSPORT"] == "rdma"
        assert services[name]["ulimits"] == {"memlock": -1}
        assert "/dev/infiniband" in str(services[name]["devices"])
