"""The parts of the network test that need no job: its options, and its verdict on a matrix."""

import itertools
import subprocess
import sys

import pytest
from click.testing import CliRunner
from commands import run
from jobs import clean_environment

from jax_plugins.weft.bench import cases, cli, matrix, sizes, slow_links, starting


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8", [8]),
        ("64K,1MiB, 1 mb,", [64 << 10, 1 << 20, 1 << 20]),
        (" 8B 1.5 k 2 GB ", [8, 1536, 2 << 30]),
        ("100 bytes;.5Mi", [100, 1 << 19]),
        ("8,64,1024, 128B,256", [8, 64, 1024, 128, 256]),
    ],
)
def test_sizes_as_people_type_them(text, expected):
    assert sizes.parse_list(text) == expected


def test_a_size_can_be_typed_as_it_is_printed():
    chosen = [8, 128, 1000, 102_384, 1_234_568, 1000 << 10, 1500 << 20, 4 << 30]
    for separator in ",", " ", ", ":
        assert sizes.parse_list(separator.join(map(sizes.show, chosen))) == chosen


@pytest.mark.parametrize("text", ["102,384 B", "102 384", "1M,102,384B", "8,102,384", "4,096K"])
def test_what_may_be_a_thousands_separator_is_refused(text):
    with pytest.raises(ValueError, match=r"one number or several. Write \d+ for one, or \d+B,"):
        sizes.parse_list(text)


def test_a_range_has_both_ends_and_no_size_comes_twice():
    assert sizes.steps(8, 1024, 8) == [8, 64, 512, 1024]
    assert [each.size for each in cases.sweep(["all-gather"], 3, [4, 8, 16, 64])] == [12, 60]


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        ("-s lots", "'lots' is not a size. Write it as 8, 64K"),
        ("-s -8", "'-8' is not a size"),
        ("-s 8,,16", "'' is not a size"),
        ("-s 1,5M", "'1' is too small"),
        ("-s 102.384", "'102.384' is not a size"),
        ("-e 102,384", "'102,384' is not a size"),
        ("-e 1Mbit", "'1Mbit' is not a size"),
        ("-e 1T", "'1T' is too large. Give a size from 4 B"),
        ("-b 1M -e 1K", "--min-size is 1 MiB, which is above --max-size, 1 KiB"),
        ("-s 8 -e 1K", "not both"),
        ("-f 1", "--factor"),
        ("--rounds 0", "--rounds"),
        ("--timeout nan", "a number of seconds"),
        ("-c gather", "'gather' is none of all-reduce, all-gather"),
        ("-o .", "is a directory"),
        ("--coordinator node0", "'node0' has no port"),
        ("--coordinator 127.0.0.1:1", "also needs --num-processes and --process-id"),
        ("--coordinator 127.0.0.1:1 --num-processes 2 --process-id 2", "are 0 to 1"),
    ],
)
def test_bad_options_are_refused(arguments, refusal):
    result = CliRunner().invoke(cli.main, arguments.split())
    assert result.exit_code == 2 and refusal in result.output


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jax_plugins.weft.bench", "--help"]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "--matrix" in done.stdout
    assert "click" in done.stderr and "jaxlib" not in done.stderr


def test_under_a_launcher_only_process_0_prints_the_help():
    done = run("weft-run", "-n", 2, "-m", "jax_plugins.weft.bench", "--help")
    assert done.returncode == 0 and "[0] Usage:" in done.stdout and "[1]" not in done.stdout


@pytest.mark.parametrize(
    "names",
    [
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ],
)
def test_an_mpirun_that_jax_does_not_know_needs_only_the_address(monkeypatch, names):
    for name, value in zip(names, "651", strict=True):
        monkeypatch.setenv(name, value)
    assert starting.find_job("node0:1234", None, None) == {
        "coordinator_address": "node0:1234",
        "num_processes": 6,
        "process_id": 5,
        "local_device_ids": [1],
        "cluster_detection_method": "deactivate",
    }


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16])
def test_every_direction_is_measured_once_and_no_host_twice_at_a_time(count):
    turns = list(matrix.turns(count))
    assert sorted(itertools.chain(*turns)) == list(itertools.permutations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in turns)


@pytest.mark.parametrize(
    ("count", "is_slow", "slow_hosts", "verdicts"),
    [
        (4, lambda pair: False, [], ["No link has under half of the usual 1 GB/s."]),
        (4, lambda pair: 2 in pair, [2], ["Slow host: C, to and from every other: 0.1 GB/s, 10%"]),
        (3, lambda pair: 0 in pair, [0], ["Slow host: A, to and from"]),
        (4, lambda pair: pair[1] == 3, [3], ["Slow host: D, from every other"]),
        (2, lambda pair: pair == (1, 0), [], ["Slow link from B to A"]),
        (3, lambda pair: 0 not in pair, [], ["Slow link between B and C"]),
        (
            6,
            lambda pair: pair[0] == 0 or set(pair) == {4, 5},
            [0],
            ["Slow host: A, to every other", "Slow link between E and F"],
        ),
        (8, lambda pair: (pair[0] < 4) != (pair[1] < 4), [], ["Slow link"] * 10 + ["6 more"]),
    ],
)
def test_a_slow_link_is_told_from_a_slow_host(count, is_slow, slow_hosts, verdicts):
    pairs = itertools.permutations(range(count), 2)
    speeds = {pair: 0.1 if is_slow(pair) else 1.0 for pair in pairs}
    found, findings = slow_links.explain(speeds, slow_links.usual(speeds), "ABCDEFGH"[:count])
    assert found == slow_hosts
    for finding, verdict in zip(findings, verdicts, strict=True):
        assert finding["message"].startswith(verdict)
