"""Bandwidth and large jobs."""

import time
from collections.abc import Iterator
from typing import Any

import jobs
import join_scale
import netns
import programs
from harness import Figure, Timing, compare, duration, quartiles, start

MIB = 1 << 20
_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "permute", "broadcast")


def _links() -> list[list[dict[str, Any]]]:
    from jax_plugins import weft

    return [rank["links"] for rank in weft.status()["ranks"]]


def _bytes_between_hosts() -> int:
    return sum(each["bytes_sent"] for own in _links() for each in own if each["transport"] == "tcp")


def _least_bytes(kind: str, size: int, hosts: int, devices: int) -> float:
    """What the average host must send, with so many devices. A permute goes round a ring."""
    times = {"all-reduce": 2, "all-to-all": devices}.get(kind, 1)
    return size if kind == "permute" else times * size * (hosts - 1) / hosts


def shaped() -> Iterator[Figure]:
    """Large collectives between network namespaces, on links of 1 Gbit/s"""
    for count, processes, devices in [(4, 1, 1), (2, 2, 2)]:
        with netns.network(count, rate="1gbit") as network:
            hosts = [host for host in network.hosts for _ in range(processes)]
            with start(["weft"], [devices] * len(hosts), hosts=hosts) as sides:
                for kind in _KINDS:
                    yield from _against_the_bound(sides["weft"], kind, count, processes * devices)


def _against_the_bound(job: jobs.Job, kind: str, hosts: int, devices: int) -> Iterator[Figure]:
    size = 32 * MIB // (devices if kind == "all-to-all" else 1)
    seconds = compare({"weft": job}, programs.in_loop, kind, size, rounds=5, steps=2)["weft"]
    before = sum(job.run(_bytes_between_hosts))
    job.run(programs.time, 1)
    sent = (sum(job.run(_bytes_between_hosts)) - before) / hosts
    least = _least_bytes(kind, size, hosts, devices)
    # One host sends nothing of a broadcast, and each of the others sends it all.
    most = size if kind == "broadcast" else least
    shares = Timing.of(100 * most * 8 / 1e9 / each for each in seconds.rounds)
    name, spread = f"{kind}, {hosts} hosts of {devices}", quartiles(shares.rounds)
    detail = f"{size // MIB} MiB in {duration(seconds)}"
    yield Figure(f"{name}, of the bound", shares, 93, unit="%", detail=detail, spread=spread)
    yield Figure(f"{name}, bytes over the least", sent / least, 1.01, ceiling=True)


def _compile_for(count: int) -> tuple[float, int]:
    import psutil
    from compiling import compile_for

    compile_for(2, lambda x: x.T @ x, (2, 4), in_program=True, manual=False)
    threads, began = psutil.Process().num_threads(), time.perf_counter()
    compile_for(count, lambda x: x.T @ x, (count, 4), in_program=True, manual=False)
    return time.perf_counter() - began, psutil.Process().num_threads() - threads


def _most_links_after_small_collectives() -> int:
    for kind in _KINDS:
        programs.prepare(programs.in_loop, kind, 512)
        programs.verify()
    return max(map(len, _links()))


def simulated() -> Iterator[Figure]:
    """Large jobs, simulated"""
    joined = join_scale.measure(1024, 8)
    yield Figure("1,024 hosts of 8 devices join", joined["seconds"], 5, ceiling=True, unit=" s")
    yield Figure("times that the reply is encoded", joined["encodings"], 1, ceiling=True, unit="")
    with start(["weft"], [64]) as sides:
        [(seconds, threads)] = sides["weft"].run(_compile_for, 1024)
        links = {"1 host of 64": max(sides["weft"].run(_most_links_after_small_collectives))}
    detail = f"in {duration(seconds)}"
    yield Figure("threads to partition for 1,024", threads, 0, True, unit="", detail=detail)
    with start(["tcp"], [8] * 8) as sides:
        links["8 hosts of 8"] = max(sides["tcp"].run(_most_links_after_small_collectives))
    for layout, most in links.items():
        yield Figure(f"links of a device for small collectives, {layout}", most, 18, True, unit="")
