"""Where a job's processes are in the user's program: their stacks, and their collectives' lines."""

import os
import re

import pytest
from commands import inspect_json
from jobs import Job, Script
from recoverable_jobs import until
from test_inspect_cluster import as_text

from jax_plugins.weft.job import discovery

STUCK = """
    import ctypes, threading
    import numpy as np
    from arrays import line, per_device, spread

    def übung(gate):
        os.close(ctypes.PyDLL(None).open(gate, os.O_RDONLY))  # holds the GIL

    def load():
        threading.Event().wait()  # loads

    def add(row):
        return jax.lax.psum(row, "x")  # adds

    threading.Thread(target=load, daemon=True).start()
    for _ in range(150 * (RANK == 0)):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    x, step = spread(np.ones(3, "f"), line(), jax.P("x")), per_device(add, line())
    step(x).block_until_ready()
    print("ready", flush=True)
    if RANK == 1:
        übung(b"gate")
    step(x).block_until_ready()  # waits
"""


def line_of(job, mark):
    lines = (job.folder / "program.py").read_text().splitlines()
    return next(n for n, text in enumerate(lines, 1) if text.endswith(f"# {mark}"))


def test_equal_stacks_are_grouped_and_the_holder_of_the_gil_has_one_too(tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    with Script(STUCK.replace('b"gate"', repr(bytes(gate))), (1, 1, 1)) as job:
        job.wait_for_output("ready")

        pid = job.processes[0].pid
        [own] = [e.topology for e in discovery.local_jobs() if e.topology.processes[0].pid == pid]

        def stuck():
            report = inspect_json("cluster", "--job", own.job, "--stacks", "--timeout", 20)
            held = {p for each in report["stacks"] if each["gil_held"] for p in each["processes"]}
            return len(report["waits"]) == 2 and held == {1} and report

        report = until(stuck)
        text = as_text(report)
        assert inspect_json("cluster", "--job", own.job)["stacks"] == []
        gate.open("w").close()
        assert job.wait() == [0, 0, 0] and not any(map(job.stderr, range(3)))

        def innermost(stack):
            *_, own = (f for f in stack["frames"] if f["file"].endswith("program.py"))
            return own["function"], own["line"]

        found = [(s["processes"], s["main_thread"], *innermost(s)) for s in report["stacks"]]
        assert found == [
            ([0, 2], True, "<module>", line_of(job, "waits")),
            ([1], True, "übung", line_of(job, "holds the GIL")),
            ([0, 2], False, "load", line_of(job, "loads")),
            ([1], False, "load", line_of(job, "loads")),
        ]
        assert [stack["gil_held"] for stack in report["stacks"]] == [False, True] * 2
        assert {wait["source"] for wait in report["waits"]} == {
            f"program.py:{line_of(job, 'adds')}"
        }
        assert f"in jit_on_row at program.py:{line_of(job, 'adds')}" in text
        assert re.search(
            r"Main thread of process 1, where the GIL is held\n.*\n.* in übung\n", text
        )


SOURCES = """
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import multihost_utils
from arrays import line, spread
from jax_plugins import weft

def latest(result):
    jax.block_until_ready(result)
    return weft.status()["ranks"][0]["collectives"][-1]["source"]

def total(x):
    return x.sum()  # by the partitioner

def sine(x):
    return jnp.sin(x)  # for its result

def in_loop(x):
    def body(_, x):
        return x + jax.lax.pmax(x, "x")  # in a loop
    return jax.lax.fori_loop(0, 2, body, x)

rows, whole = jax.P("x"), jax.NamedSharding(line(), jax.P())
x = spread(np.ones(4, "f"), line(), rows)
mapped = jax.shard_map(in_loop, mesh=line(), in_specs=rows, out_specs=rows, check_vma=False)
found = {
    "by the partitioner": latest(jax.jit(total)(x)),
    "for its result": latest(jax.jit(sine, out_shardings=whole)(x)),
    "in a loop": latest(jax.jit(mapped)(x)),
    "eager": latest(x.max()),  # eager
    "barrier": latest(multihost_utils.sync_global_devices("here")),  # barrier
}
"""


@pytest.mark.on("1+1-shm", "1+1-shm-xla")
def test_a_collective_has_the_users_line_and_the_path_may_differ_by_host(job):
    def sources():
        import jax

        scope = {}
        exec(compile(SOURCES, f"/on host {jax.process_index()}/modèle at work.py", "exec"), scope)
        return scope["found"]

    numbers = {text.partition("  # ")[2]: n for n, text in enumerate(SOURCES.splitlines(), 1)}
    for rank, found in enumerate(job.run(sources)):
        for mark, source in found.items():
            shared = ", when first run" * (mark in ("eager", "barrier"))
            assert source == f"/on host {rank}/modèle at work.py:{numbers[mark]}{shared}"


def test_an_error_has_the_line_of_each_side():
    def disagree():
        import jax
        import numpy as np
        from arrays import line, run_rows

        scope = {"jax": jax}
        source = "def body(x):\n" + "\n" * jax.process_index() + "  return jax.lax.psum(x, 'x')"
        exec(compile(source, "train.py", "exec"), scope)
        run_rows(scope["body"], line(), np.ones((2, 4 + jax.process_index()))).block_until_ready()

    with Job(forked=True) as job:
        for failure in job.attempt(disagree):
            assert re.search(r"\) at train.py:2 against .*\) at train.py:3\. ", failure.text)
            assert "collective at" not in failure.text
