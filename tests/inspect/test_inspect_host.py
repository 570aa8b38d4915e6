"""`pjrt_inspect host`."""

import json
import os
import resource

import jax
import netns
import pytest
from click.testing import CliRunner
from commands import inspect_json
from jobs import clean_environment

from jax_plugins.weft.inspect.cli import main
from jax_plugins.weft.inspect.host.report import hide_credentials


def host(*arguments, **settings):
    cleared = dict.fromkeys(os.environ.keys() - clean_environment().keys())
    env = cleared | {"COLUMNS": "200"} | settings
    return CliRunner().invoke(main, ["host", *arguments], env=env, catch_exceptions=False)


def messages(report, level):
    return " ".join(each["message"] for each in report["findings"] if each["level"] == level)


def test_it_reports_this_host():
    result = host("--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["ok"]
    assert report["versions"]["jax"] == jax.__version__
    assert report["limits"]["open_files"] == resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    assert "127.0.0.1" in [a for each in report["interfaces"] for a in each["addresses"]]
    assert report["transports"]["this_host"]["transport"] == "shm"
    rdma, far = report["rdma"], report["transports"]["other_hosts"]
    assert far["transport"] == ("rdma" if rdma["choice"] else "tcp")
    assert (rdma["choice"] or rdma["problem"]) in far["why"]


def test_the_route_to_the_coordinator_chooses_the_interface():
    with netns.network(2, decoy=True) as net:
        report = inspect_json("host", "host0:1234", host=net.hosts[1])
    assert report["host"] == "host1"
    assert netns.DECOY_INTERFACE in [each["name"] for each in report["interfaces"]]
    assert report["interface"] == {
        "name": netns.INTERFACE,
        "address": net.hosts[1].address,
        "why": "the route to host0",
        "others": [],
    }


def test_settings_choose():
    report = json.loads(host("--json", WEFT_INTERFACE="127.0.0.0/8", WEFT_TRANSPORT=" TCP").stdout)
    assert report["interface"]["address"] == "127.0.0.1"
    assert {each["transport"] for each in report["transports"].values()} == {"tcp"}


def test_every_bad_setting_is_reported():
    bad = {"WEFT_TIMEOUT": "soon", "WEFT_PORTS": "9-1", "WEFT_INTERFACE": "nosuch0"}
    rdma = {"WEFT_TRANSPORT": "rdma", "WEFT_RDMA_DEVICE": "nosuch_0"}
    result = host("--json", **bad, **rdma, WEFT_TRANSPROT="tcp", JAX_PLATFORMS="cpu")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and not report["ok"]
    for name in [*bad, "WEFT_TRANSPORT=rdma, but"]:
        assert name in messages(report, "error")
    assert "Did you mean WEFT_TRANSPORT?" in messages(report, "warning")
    assert "JAX_PLATFORMS=cpu" in messages(report, "warning")


def test_cpu_is_weft_if_it_takes_that_name():
    report = json.loads(host("--json", JAX_PLATFORMS="cpu", WEFT_PLATFORM="driver").stdout)
    assert report["ok"] and "JAX_PLATFORMS" not in messages(report, "warning")


@pytest.mark.parametrize("arguments", [(), ("--json",)])
def test_no_secret_is_printed(arguments):
    secrets = {"WEFT_TOKEN": "hunter2", "weft_token": "hunter2", "WEFT_TOKN": "hunter2"}
    urls = {"HTTPS_PROXY": "http://me:hunter2@proxy:3128", "WEFT_COORDINATOR": "me:hunter2@a:b"}
    output = host(*arguments, **secrets, **urls).output
    assert "hunter2" not in output
    assert "http://***@proxy:3128" in output and "WEFT_TOKEN" in output


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://proxy:3128", "http://proxy:3128"),
        ("me:pass@proxy", "***@proxy"),
        ("socks5h://me:p@s/s:w@proxy:1080", "socks5h://***@proxy:1080"),
    ],
)
def test_credentials_in_urls_are_hidden(url, shown):
    assert hide_credentials(url) == shown
