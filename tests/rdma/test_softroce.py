"""The RDMA transport on real verbs. One virtual machine serves all these tests."""

import re

import psum_job
import pytest
from core import build_core_tests
from softroce import ADDRESS, Machine, why_unavailable
from wheels import run

pytestmark = pytest.mark.rdma

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Machine(tmp_path_factory.mktemp("softroce")) as booted:
        yield booted


@pytest.fixture(scope="module")
def core(machine):
    """Runs C++ tests over RDMA, and returns their output. With a `limit`, not as root."""
    program = machine.install(build_core_tests())

    def run_tests(selection, limit=None):
        prefix = ["prlimit", f"--memlock={limit or 'unlimited'}", *(NOBODY if limit else [])]
        settings = {"WEFT_TEST_TRANSPORT": "rdma", "WEFT_TEST_ADDRESS": ADDRESS}
        result = machine.run([*prefix, program, "--duration", selection], settings)
        print(result.stdout)
        assert result.returncode == 0
        assert re.search(r"test cases: +[1-9]", result.stdout), f"no test matches {selection}"
        return result.stdout

    return run_tests


def test_the_same_tests_as_for_tcp(core):
    output = core("--test-suite=network")
    for name in ("collectives between hosts", "a message of more than 8 MiB", "a killed peer"):
        assert f"s: {name}" in output
    assert "using TCP" not in output


def test_first_adapter_down(core):
    output = core("--test-case=adapters that are down*")
    assert "RDMA uses rxe2:1:" in output
    assert "Skipped: rxe0:1 is down; rxe1:1 has no routable RoCE v2 GID" in output


def test_the_choice_of_adapter_and_of_class(core):
    output = core("--test-case=the adapter with*,a link has the traffic class*")
    assert output.count("probing") == output.count("in traffic class 106,") == 2


def test_only_some_hosts_have_rdma(core):
    assert "weft: " not in core("--test-case=hosts that lack RDMA*")


@pytest.mark.parametrize(
    ("limit", "cases"),
    [
        (8 << 20, "collectives between hosts,a message of more than 8 MiB"),
        (64 << 10, "a link carries*,the end of a stream*,links give back*"),
    ],
    ids=["8 MiB", "64 KiB"],
)
def test_a_low_limit_on_locked_memory(core, limit, cases):
    assert "using TCP" not in core(f"--test-case={cases}", limit)


def test_too_little_locked_memory(core):
    output = core("--test-case=too little locked memory*", 64 << 10)
    assert re.search("using TCP, since .* The limit on locked memory is 16384 bytes", output)


@pytest.fixture(scope="module")
def psum(machine):
    """Importing JAX is slow in the guest, so the tests that mostly wait run meanwhile."""
    # The guest is slow to compile Python and can't save the result, so let the host do that.
    run(*psum_job.COMMAND)
    return machine.start(psum_job.COMMAND, {"WEFT_INTERFACE": f"{ADDRESS}/32"}, timeout=540)


def test_a_failed_probe_is_explained_once_by_each_process(core, psum):
    output = core("--test-case=a failed probe falls back*")
    assert sorted(re.findall(r"using TCP, since RDMA to process (\d)", output)) == ["0", "1"]


def test_a_failed_probe_is_remembered(core, psum):
    output = core("--test-case=a failed probe is remembered*")
    assert "device 0 reaches process 2" in output and "probing" not in output


def test_a_failed_probe_is_an_error_when_rdma_is_required(core, psum):
    assert "using TCP" not in core("--test-case=a failed probe is an error*")


def test_resets_and_tls(core, psum):
    output = core("--test-case=an RDMA link outlives*,with TLS\\, hosts that*")
    assert re.search(r"test cases: +2 ", output) and "has been resumed" in output


def test_a_failed_completion(core, psum):
    core("--test-case=a write that is never acknowledged*")


def test_jax_psum(psum):
    result = psum()
    assert result.returncode == 0, result.stdout
    psum_job.check_links(result.stdout, "rdma")
