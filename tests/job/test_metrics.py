"""WEFT_METRICS, on real jobs."""

import socket
import time

import jax
import netns
from arrays import psum_of_ranks
from jobs import Job, free_port
from recoverable_jobs import until
from scraping import scrape

from jax_plugins import weft


def test_each_process_serves_its_own_status_on_a_port_of_its_own():
    def work():
        for _ in range(5):
            time.sleep(0.1 * (jax.process_index() == 2))
            psum_of_ranks()
        return weft.status()["ranks"][0]

    with netns.network(2) as net:
        a, b = net.hosts
        env = {"WEFT_METRICS": " 0.0.0.0:9400 "}
        with Job([1, 1, 1], hosts=[a, b, b], env=env, forked=True) as job:
            ranks = job.run(work)
            for index, (host, port) in enumerate([(a, 9400), (b, 9400), (b, 9401)]):
                total = scrape(port, host)
                assert total("collectives_total", process=index, device=index) == 5
                assert total("arrived_last_total") == ranks[index]["arrived_last"]
                for link in ranks[index]["links"]:
                    which = {"peer_process": link["peer"], "transport": link["transport"]}
                    assert total("sent_bytes_total", **which) == link["bytes_sent"] > 0
                    assert total("received_bytes_total", **which) == link["bytes_received"]
                    assert total("peer_wait_seconds_total", **which) == link["waited_us"] / 1e6
                assert [total(name) for name in ("processes", "members", "failed")] == [3, 3, 0]
            job.start(psum_of_ranks, ranks=[0])
            until(lambda: scrape(9400, a)("waiting_seconds") > 0)
            job.processes[2].kill()
            job.outcomes([0])
            total = scrape(9400, a)
            assert (total("failed"), total("failed_launches_total")) == (1, 1)


def test_a_port_that_is_taken_costs_a_warning_and_is_tried_again():
    def is_served():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        socket.create_server(("127.0.0.1", port := free_port())) as taken,
        Job([None], env={"WEFT_METRICS": f"127.0.0.1:{port}"}, forked=True) as job,
    ):
        job.run(psum_of_ranks)
        assert f"cannot serve WEFT_METRICS at 127.0.0.1:{port}" in job.stderr(0)
        taken.close()
        until(is_served)
        assert scrape(port)("members") == 1
