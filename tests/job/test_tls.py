"""WEFT_TLS=on. `make test-tls` runs the tests of failures and of recovery with it too."""

import contextlib
import shutil
import socket
import ssl
import subprocess

import netns
import pytest
from commands import inspect_json, run
from core import ROOT
from faults import Trial, need_tls
from jobs import TLS
from launchers import Cluster, eventually, listening
from sniffer import sniffing

from weft_coordinator import Client, CoordinatorError, Server, tls
from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.session import Session

TOKEN = TLS["WEFT_TOKEN"]
MARK = b"a private array!"
PROGRAM = f"""
    import subprocess, jax, numpy as np
    from jax.experimental import multihost_utils
    jax.config.update("jax_enable_recoverability", True)
    jax.distributed.initialize()
    own = np.frombuffer({MARK!r} * 1000, np.uint8)
    assert (multihost_utils.process_allgather(own) == own).all()
    if me == 0:
        inspect = os.path.join(os.path.dirname(sys.executable), "pjrt_inspect")
        report = subprocess.check_output([inspect, "cluster", "--json"], text=True)
        assert '"gone"' not in report and '"silent"' not in report, report
    multihost_utils.sync_global_devices("done")
"""


@pytest.mark.parametrize("env", [TLS, {"WEFT_TOKEN": TOKEN}], ids=["on", "off"])
def test_what_passes_between_hosts(env, tmp_path):
    """A recoverable job has no service of JAX's, so all of its traffic is weft's."""
    need_tls()
    with netns.network(2) as net, Cluster(tmp_path) as cluster:
        cluster.write(PROGRAM)
        cluster.url = f"tcp://{net.hosts[0].endpoint(29400)}"
        with sniffing(net.hosts[1], netns.INTERFACE) as flows:
            jobs = [cluster.host(each.index, prefix=each.prefix, env=env) for each in net.hosts]
            assert [job.finish() for job in jobs] == [0, 0], [job.err for job in jobs]
    # Both ways: the rendezvous, the coordinator, the link, control and status.
    assert len(flows) >= 10
    is_on = "WEFT_TLS" in env
    assert [data[:2] == b"\x16\x03" for data in flows.values()] == [is_on] * len(flows)
    for text in MARK, b"all-gather", b"weft-run", b"host1":
        assert any(text in data for data in flows.values()) != is_on, text
    assert not any(TOKEN.encode() in data for data in flows.values())


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ([TLS, {"WEFT_TOKEN": TOKEN}], "process 0 has WEFT_TLS=on, and process 1 has WEFT_TLS=off"),
        ([{"WEFT_TOKEN": TOKEN}, TLS], "process 0 has WEFT_TLS=off, and process 1 has WEFT_TLS=on"),
        ([TLS, TLS | {"WEFT_TOKEN": "another"}], "the secret is wrong"),
    ],
    ids=["only the first", "only the second", "another secret"],
)
def test_a_mixed_job_is_refused_and_all_hear_why(env, why):
    with Trial("1+1", "jax.devices()", env=env) as job:
        assert job.wait(30) == [1, 1]
        assert all(why in job.stderr(rank) for rank in job.ranks)


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"WEFT_TLS": " On "}, "WEFT_TLS=on needs WEFT_TOKEN"),
        ({"WEFT_TLS": "maybe"}, "It must be on or off"),
    ],
)
def test_each_command_refuses_what_it_cannot_encrypt(env, why):
    for command in ("weft-run", __file__), ("weft-coordinator", "--host", "127.0.0.1", "--port", 0):
        done = run(*command, **env)
        assert done.returncode and why in done.stderr and "Traceback" not in done.stderr


def test_a_build_without_openssl_names_the_package(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    no_headers = f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"
    command = "cmake", "-S", ROOT / "plugin", "-B", tmp_path, *no_headers
    assert "libssl-dev (Debian, Ubuntu)" in subprocess.check_output(command, text=True)
    units = "".join(each.read_text() for each in tmp_path.rglob("unity_*.cxx"))
    assert "tls_absent.cc" in units and "transport/tls/" not in units
    main = '#include "transport/tls_absent.cc"\nint main() { weft::LoadTls(); }'
    compiler = "c++", "-std=c++20", f"-I{ROOT / 'plugin'}", "-xc++", "-", "-o", tmp_path / "load"
    subprocess.run(compiler, input=main, text=True, check=True)
    done = subprocess.run([tmp_path / "load"], capture_output=True, text=True, cwd=tmp_path)
    assert "has no TLS. Install the headers of OpenSSL 3 (libssl-dev on" in done.stderr


def test_rdma_cannot_be_forced():
    with Trial("1-rdma", "jax.devices()", **TLS) as job:
        assert job.wait() == [1]
        assert "WEFT_TLS=on, but WEFT_TRANSPORT=rdma" in job.stderr(0)


def test_the_inspection_of_a_host_knows_of_it():
    need_tls()
    report = inspect_json("host", **TLS)
    assert report["transports"]["other_hosts"]["why"].startswith("WEFT_TLS=on")


@pytest.mark.parametrize(
    ("served", "token", "wanted", "why"),
    [
        (True, TOKEN, False, "has WEFT_TLS=on, and this host doesn't"),
        (False, TOKEN, True, "doesn't use TLS, and this host has WEFT_TLS=on"),
        (True, "another", True, "has another WEFT_TOKEN"),
    ],
)
def test_a_coordinator_that_differs_is_explained(served, token, wanted, why):
    server = Server("127.0.0.1:0", token=TOKEN, tls=served)
    try:
        with (
            Client(server.address, token, tls=wanted) as client,
            pytest.raises(CoordinatorError, match=why),
        ):
            client.describe()
        with pytest.raises(CoordinatorError, match=why):
            Session(server.address, token, 60, None, tls=wanted).open(pb.Application(), 60)
    finally:
        server.stop(0)


def test_the_coordinator_speaks_tls_1_3_and_only_to_the_job():
    server = Server("127.0.0.1:0", token=TOKEN, tls=True)
    try:
        with (
            Client(server.address, TOKEN, tls=True) as client,
            pytest.raises(CoordinatorError, match="no job with this secret"),
        ):
            client.describe()
        no_certificate = tls.trusting(TOKEN)
        no_certificate.set_alpn_protocols(["h2"])
        plain = socket.create_connection(("127.0.0.1", server.port), 30)
        with no_certificate.wrap_socket(plain, server_hostname=tls.NAME) as stranger:
            assert stranger.version() == "TLSv1.3"
            with contextlib.suppress(ssl.SSLError, ConnectionError):
                assert stranger.recv(1) == b""
    finally:
        server.stop(0)


def test_launchers_that_differ_are_refused_and_the_job_still_forms(tmp_path):
    need_tls()
    with Cluster(tmp_path) as cluster, Cluster(tmp_path) as clear:
        cluster.write("")
        leader, _ = cluster.host(0, env=TLS), clear.host(0)
        assert eventually(lambda: listening(cluster.port) and listening(clear.port))
        refused = {
            "has WEFT_TLS=on, and this host doesn't": cluster.host(1, env={"WEFT_TOKEN": TOKEN}),
            "has another WEFT_TOKEN": cluster.host(1, env=TLS | {"WEFT_TOKEN": "another"}),
            "doesn't use TLS": clear.host(1, env=TLS),
        }
        for why, job in refused.items():
            assert job.finish() == 1 and why in job.err, job.err
        for job in cluster.host(1, env=TLS), leader:
            assert (job.finish(), job.err) == (0, "")
