"""A few rounds of tests/support/chaos.py. Between them, the four jobs meet each fault twice."""

import contextlib

import pytest
from chaos import Chaos

JOBS = [(None, "tcp"), ("toy", "tcp"), (None, "shm"), ("toy", "shm")]


@pytest.mark.slow
@pytest.mark.parametrize(("driver", "transport"), JOBS)
def test_every_committed_step_agrees_with_numpy(driver, transport):
    seed = JOBS.index((driver, transport))
    with contextlib.ExitStack() as stack:
        chaos = Chaos(stack, seed, driver, transport)
        faults = Chaos.FAULTS[seed in (1, 2) :: 2]
        for fault in faults:
            chaos.round(fault)
        assert chaos.replay() > len(faults)
