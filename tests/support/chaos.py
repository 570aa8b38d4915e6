"""Kills, freezes and cuts off the parts of a running job, and then checks every committed step.

    python tests/support/chaos.py --rounds 300 --seed 1 [--driver toy] [--transport shm]

It needs root. Three processes have two devices each. With `tcp` each has a host of its own, and
with `shm` the first two share one. The coordinator has another. A step mixes a value from each live
device into the state, in integers, so a wrong membership or a stale frame changes every later one.
"""

import argparse
import collections
import contextlib
import hashlib
import json
import os
import random
import signal
import sys
import time

import netns
import numpy as np
import psutil
from plugins import driver_environment
from recoverable_jobs import Coordinator, Loop, until

PROCESSES, DEVICES, LENGTH = 3, 2, 40_000
SILENCE = 2
_MODULUS = 32749  # A product of two residues fits in an int32.


def initial_state():
    return np.arange(LENGTH, dtype=np.int32) % _MODULUS


def contribution(state, step, device):
    return (state * (device + 2) + step % _MODULUS) % _MODULUS


def advance(state, total):
    return (state * 31 + total) % _MODULUS


def digest(state):
    return hashlib.sha256(np.asarray(state).tobytes()).hexdigest()[:16]


def train():
    """Runs in each process, until it is killed."""
    import jax
    from jax.experimental.multihost_utils import live_devices

    from jax_plugins.weft import catch_up

    def say(**event):
        os.write(1, b"\n" + json.dumps({"pid": os.getpid(), **event}).encode() + b"\n")

    @jax.jit
    def run_step(state, step, ids):
        return advance(state, contribution(state[None], step, ids[:, None]).sum(axis=0))

    state, step = initial_state(), 0
    say(started=len(jax.devices()))
    while True:
        try:
            with live_devices(jax.devices()) as devices:
                mesh, ids = jax.sharding.Mesh(devices, ("i",)), [each.id for each in devices]
                say(entered=ids)
                state, step = catch_up(state, step, mesh)
                sharding = jax.NamedSharding(mesh, jax.P("i"))
                own = np.array(ids, np.int32)
                own = jax.make_array_from_callback(own.shape, sharding, own.__getitem__)
                # Nothing waits for it here, so the block must.
                new = run_step(state, np.int32(step), own)
                time.sleep(0.01)
        except Exception as error:
            say(failed=step, error=f"{type(error).__name__}: {error}")
        else:
            state, step = new, step + 1
            say(step=step, devices=ids, digest=digest(state.addressable_data(0)))


class Chaos:
    """Each method in FAULTS does its harm and mends it, and returns how many faults that was."""

    FAULTS = (
        "kill",
        "kill_first",
        "kill_two",
        "kill_while_joining",
        "kill_another_while_joining",
        "kill_coordinator",
        "kill_coordinator_and_process",
        "freeze",
        "freeze_briefly",
        "freeze_coordinator",
        "cut_off",
        "cut_off_briefly",
        "cut_off_coordinator",
    )

    def __init__(self, stack, seed, driver, transport, spare=None):
        self.random, self.spare = random.Random(seed), spare
        self.net = stack.enter_context(netns.network(PROCESSES + 1))
        places = [0, 0, 1] if transport == "shm" else range(PROCESSES)
        self.hosts = [self.net.hosts[place] for place in places]
        self.coordinator = stack.enter_context(Coordinator(self.net.hosts[-1]))
        env = {"WEFT_TEST_SILENCE": SILENCE, **driver_environment(driver, DEVICES)}
        source, devices = "import chaos\nchaos.train()", [DEVICES] * PROCESSES
        self.job = Loop(self.coordinator, source, devices, env, hosts=self.hosts, forked=True)
        stack.enter_context(self.job)
        self.history = []
        self.wait_until_whole()

    def _wait_for(self, rank, is_it):
        """Waits for that process to print something new."""
        pid, seen = self.job.processes[rank].pid, len(self.job.read())

        def has_happened():
            nonlocal seen
            new, seen = self.job.read()[seen:], len(self.job.events)
            return any(each["pid"] == pid and is_it(each) for each in new)

        until(has_happened, lambda: f"process {rank}, after {self.history[-3:]}")

    def wait_for_steps(self, ranks):
        """Until each has committed a step with exactly these."""
        ids = [rank * DEVICES + each for rank in sorted(ranks) for each in range(DEVICES)]
        for rank in ranks:
            self._wait_for(rank, lambda event: event.get("devices") == ids)

    def wait_until_whole(self):
        self.wait_for_steps(range(PROCESSES))

    def _pause(self, most):
        time.sleep(self.random.uniform(0, most))

    def _victims(self, count):
        return self.random.sample([r for r in range(PROCESSES) if r != self.spare], count)

    def _kill(self, *ranks):
        for rank in ranks:
            self.job.processes[rank].kill()
        for rank in ranks:
            self.job.processes[rank].wait()

    def _carry_on_and_replace(self, *ranks):
        self.wait_for_steps(set(range(PROCESSES)) - set(ranks))
        for rank in ranks:
            self.job.replace(rank)

    def kill(self, ranks=None):
        ranks = ranks or self._victims(1)
        self._kill(*ranks)
        self._carry_on_and_replace(*ranks)
        return len(ranks)

    def kill_first(self):
        return self.kill([1 if self.spare == 0 else 0])

    def kill_two(self):
        return self.kill(self._victims(2))

    def _wait_until_joining(self, rank):
        stage = self.random.choice([None, "started", "entered"])
        if stage:
            pid = self.job.processes[rank].pid
            until(lambda: any(e["pid"] == pid and stage in e for e in self.job.read()[-2000:]))
        self._pause(0.03 if stage else 0.3)

    def kill_while_joining(self):
        [rank] = self._victims(1)
        self.kill([rank])
        self._wait_until_joining(rank)
        return 1 + self.kill([rank])

    def kill_another_while_joining(self):
        first, second = self._victims(2)
        self.kill([first])
        self._wait_until_joining(first)
        self._kill(second)
        self.job.replace(second)
        return 2

    def kill_coordinator(self):
        self.coordinator.kill()
        self._pause(0.5)
        self.coordinator.start()
        return 0

    def kill_coordinator_and_process(self):
        [rank] = self._victims(1)
        self._kill(rank)
        self._pause(0.02)
        self.kill_coordinator()
        self._carry_on_and_replace(rank)
        return 1

    def _expect_exit(self, rank):
        assert self.job.processes[rank].wait(120) == 1
        assert f"process {rank} is out of the job" in self.job.stderr(rank).splitlines()[-1]

    def freeze(self):
        [rank] = self._victims(1)
        self.job.processes[rank].send_signal(signal.SIGSTOP)
        self.wait_for_steps(set(range(PROCESSES)) - {rank})
        self.job.processes[rank].send_signal(signal.SIGCONT)
        self._expect_exit(rank)
        self.job.replace(rank)
        return 1

    def _suspend(self, process, seconds):
        process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        process.send_signal(signal.SIGCONT)
        return 0

    def freeze_briefly(self):
        return self._suspend(self.random.choice(self.job.processes), SILENCE / 8)

    def freeze_coordinator(self):
        return self._suspend(self.coordinator.process, SILENCE + 1)

    def cut_off(self):
        spared = None if self.spare is None else self.hosts[self.spare]
        host = self.random.choice([each for each in self.hosts if each is not spared])
        ranks = [rank for rank, each in enumerate(self.hosts) if each is host]
        self.net.drop(host)
        self.wait_for_steps(set(range(PROCESSES)) - set(ranks))
        self.net.undrop()
        for rank in ranks:
            self._expect_exit(rank)
            self.job.replace(rank)
        return len(ranks)

    def _drop(self, host, seconds):
        self.net.drop(host)
        time.sleep(seconds)
        self.net.undrop()
        return 0

    def cut_off_briefly(self):
        return self._drop(self.random.choice(self.hosts), SILENCE / 20)

    def cut_off_coordinator(self):
        return self._drop(self.net.hosts[-1], SILENCE + 1)

    def round(self, fault=None):
        """Checks that it cost each process a step for each fault at most."""
        fault = fault or self.random.choice(self.FAULTS)
        self.history.append(fault)
        start = len(self.job.read())
        self._pause(0.05)
        allowed = getattr(self, fault)()
        self.wait_until_whole()
        failed = [each for each in self.job.read()[start:] if "failed" in each]
        lost = max(collections.Counter(each["pid"] for each in failed).values(), default=0)
        assert lost <= allowed, (fault, failed)
        return lost

    def usage(self, process):
        found = psutil.Process(process.pid)
        return found.num_threads(), found.num_fds(), found.memory_info().rss >> 20

    def replay(self):
        """Returns how many steps there were."""
        commits = collections.defaultdict(set)
        by_process = collections.defaultdict(list)
        for event in self.job.read():
            if "step" in event:
                commits[event["step"]].add((tuple(event["devices"]), event["digest"]))
                by_process[event["pid"]].append(event["step"])
                assert event["rank"] * DEVICES in event["devices"], event
        for steps in by_process.values():
            assert steps == list(range(steps[0], steps[-1] + 1))
        state = initial_state()
        for step in range(max(commits)):
            assert len(commits[step + 1]) == 1, (step + 1, commits[step + 1])
            [(devices, found)] = commits[step + 1]
            state = advance(state, sum(contribution(state, step, device) for device in devices))
            assert found == digest(state), (step + 1, devices)
        return max(commits)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--driver", choices=["toy"])
    parser.add_argument("--transport", choices=["tcp", "shm"], default="tcp")
    parser.add_argument(
        "--spare", type=int, help="a process that is never lost, to watch for leaks"
    )
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        chaos = Chaos(stack, options.seed, options.driver, options.transport, options.spare)
        lost = 0
        for number in range(1, options.rounds + 1):
            lost += chaos.round()
            if number % 15 == 0:
                parts = [*chaos.job.processes, chaos.coordinator.process]
                print(number, "threads, descriptors, MiB:", *map(chaos.usage, parts), flush=True)
        print(dict(collections.Counter(chaos.history)))
        print(f"{chaos.replay()} steps agree with NumPy, and {lost} were tried again")


if __name__ == "__main__":
    sys.exit(main())
