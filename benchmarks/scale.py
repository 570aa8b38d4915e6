"""Bandwidth and large jobs."""

import time
from collections.abc import Iterator
from typing import Any

import join_scale
import netns
import programs
from harness import Figure, compare, duration, start

MIB = 1 << 20


def _links() -> list[list[dict[str, Any]]]:
    from jax_plugins import weft

    return [rank["links"] for rank in weft.status()["ranks"]]


def _bytes_between_hosts() -> int:
    return sum(each["bytes_sent"] for own in _links() for each in own if each["transport"] == "tcp")


def shaped() -> Iterator[Figure]:
    """A 64 MiB all-reduce between network namespaces, on links of 1 Gbit/s"""
    size = 64 * MIB
    for count, processes, devices in [(2, 1, 1), (4, 1, 1), (2, 2, 2)]:
        with netns.network(count, rate="1gbit") as network:
            hosts = [host for host in network.hosts for _ in range(processes)]
            with start(["weft"], [devices] * len(hosts), hosts=hosts) as sides:
                [seconds] = compare(sides, programs.in_loop, "all-reduce", size, rounds=3).values()
                job = sides["weft"]
                before = sum(job.run(_bytes_between_hosts))
                job.run(programs.time, 1)
                sent = (sum(job.run(_bytes_between_hosts)) - before) / count
        least = 2 * (count - 1) / count * size
        name = f"{count} hosts, {count * processes * devices} devices"
        share = 100 * least * 8 / 1e9 / seconds
        target = 90 if devices == 1 else None
        yield Figure(f"{name}, of the bound", share, target, unit="%", detail=duration(seconds))
        yield Figure(f"{name}, bytes over the least", sent / least, 1.01, ceiling=True)


def overlap() -> Iterator[Figure]:
    """A 16 MiB all-reduce on a link of 1 Gbit/s, beside independent matrix products"""
    with netns.network(2, rate="1gbit") as network, start(["weft"], hosts=network.hosts) as sides:
        alone, products, both = (
            compare(sides, programs.sum_and_products, *case, rounds=5)["weft"]
            for case in [(16 * MIB, 0), (8, 4), (16 * MIB, 4)]
        )
    detail = f"all-reduce {duration(alone)}, products {duration(products)}, both {duration(both)}"
    yield Figure("speed-up over one after the other", (alone + products) / both, detail=detail)


def _compile_for(count: int) -> tuple[float, int]:
    import psutil
    from compiling import compile_for

    compile_for(2, lambda x: x.T @ x, (2, 4), in_program=True, manual=False)
    threads, began = psutil.Process().num_threads(), time.perf_counter()
    compile_for(count, lambda x: x.T @ x, (count, 4), in_program=True, manual=False)
    return time.perf_counter() - began, psutil.Process().num_threads() - threads


def _most_links_after_psums() -> int:
    from arrays import psum_of_ranks

    for size in (2, 1 << 18):
        psum_of_ranks(size)
    return max(map(len, _links()))


def simulated() -> Iterator[Figure]:
    """Large jobs, simulated"""
    joined = join_scale.measure(1024, 8)
    yield Figure("1,024 hosts of 8 devices join", joined["seconds"], 5, ceiling=True, unit=" s")
    yield Figure("times that the reply is encoded", joined["encodings"], 1, ceiling=True, unit="")
    with start(["weft"], [64]) as sides:
        [(seconds, threads)] = sides["weft"].run(_compile_for, 1024)
        [links] = sides["weft"].run(_most_links_after_psums)
    detail = f"in {duration(seconds)}"
    yield Figure("threads to partition for 1,024", threads, 0, True, unit="", detail=detail)
    detail = "log2(64) for small data, and the ring's 2 for large"
    yield Figure("links of a rank, of 64, for all-reduces", links, 8, True, unit="", detail=detail)
