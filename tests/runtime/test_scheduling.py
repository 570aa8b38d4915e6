"""How XLA's threads are scheduled when the built-in driver has more of them than cores."""

import os
from pathlib import Path

import pytest
from arrays import psum_of_ranks
from jobs import Job


def _policies(prefix):
    threads = Path("/proc/self/task").iterdir()
    named = (each for each in threads if (each / "comm").read_text().startswith(prefix))
    return {os.sched_getscheduler(int(each.name)) for each in named}


@pytest.mark.parametrize("is_crowded", [False, True])
def test_only_a_crowded_pool_has_batch_threads(is_crowded):
    cores = len(os.sched_getaffinity(0))
    if cores < 2 or os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("needs two cores, and the usual scheduling policy")

    def observe():
        psum_of_ranks(2)
        return os.sched_getscheduler(0), _policies("tf_XLAEigen")

    with Job([cores if is_crowded else 1]) as job:
        [(own, pool)] = job.run(observe)
    assert own == os.SCHED_OTHER
    assert (os.SCHED_BATCH in pool) == is_crowded
