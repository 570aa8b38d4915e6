"""jax.profiler keeps a profile for every process, and those of a job make one run."""

import gzip
import json
import re
import socket
import time

import jax
import netns
import pytest
from arrays import psum_of_ranks
from jobs import Job
from recoverable_jobs import Coordinator, RecoverableJob

from jax_plugins.weft.compat import profile_runs

HOST = socket.gethostname()
pair = pytest.mark.on("2+2-shm")


def work(label):
    with jax.profiler.TraceAnnotation(f"mark {label} {jax.process_index()}"):
        jax.numpy.ones(3).block_until_ready()


def quiet(**fields):
    options = jax.profiler.ProfileOptions()
    for name, value in {"python_tracer_level": 0, **fields}.items():
        setattr(options, name, value)
    return options


def trace(folder, label, **options):
    with jax.profiler.trace(folder, **{"profiler_options": quiet(), **options}):
        work(label)


def marks_in(path):
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = [event.name for plane in planes for row in plane.lines for event in row.events]
    return " ".join(name.removeprefix("mark ") for name in events if name.startswith("mark "))


def runs(folder):
    """For each run, in order, what each of XProf's hosts has marked."""
    assert [each.name for each in folder.iterdir()] == ["plugins"]
    return [
        {each.name.removesuffix(".xplane.pb"): marks_in(each) for each in run.glob("*.xplane.pb")}
        for run in sorted((folder / "plugins" / "profile").iterdir())
    ]


def of(label, processes=(0, 1), host=HOST):
    return {f"process{each}_{host}": f"{label} {each}" for each in processes}


@pytest.mark.on("2+2-shm", slow=["1+1-shm-toy", "2+2-shm-named"])
def test_each_trace_is_one_run_with_a_host_for_each_process(job, tmp_path):
    def program():
        psum_of_ranks()
        for label in "ab":  # Within a second.
            with jax.profiler.trace(tmp_path, profiler_options=quiet()):
                work(label)
                psum_of_ranks()
        jax.profiler.start_trace(str(tmp_path))
        work("c")
        psum_of_ranks()
        time.sleep(1.1 * jax.process_index())
        jax.profiler.stop_trace()

    job.run(program)
    assert runs(tmp_path) == [of("a"), of("b"), of("c")]


@pair
@pytest.mark.parametrize("lone", ["loader", "train"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_a_lone_trace_leaves_later_steps_paired(job, tmp_path, lone, overlaps):
    def start(folder, label):
        jax.profiler.start_trace(tmp_path / folder, profiler_options=quiet())
        work(label)

    def on(rank, function, *args):
        job.start(function, *args, ranks=[rank])
        assert job.outcomes([rank]) == [None]

    def stop():
        jax.profiler.stop_trace()

    job.run(psum_of_ranks)
    if overlaps:
        on(1, start, "train", "a")
    on(0, trace, tmp_path / lone, "alone")
    for label, first_to_stop in zip("abc", [1, 0, 1], strict=True):
        on(0, start, "train", label)
        if label != "a" or not overlaps:
            on(1, start, "train", label)
        job.run(psum_of_ranks)
        on(first_to_stop, stop)
        on(1 - first_to_stop, stop)
    expected = {"train": [of("a"), of("b"), of("c")]}
    expected[lone] = [of("alone", [0]), *expected.get(lone, [])]
    assert {each.name: runs(each) for each in tmp_path.iterdir()} == expected


@pair
def test_a_trace_that_overlaps_none_joins_the_latest_run_of_its_folder(job, tmp_path):
    def in_turn(*traces):
        profile_runs._LATE_SECONDS, usual = 600, profile_runs._LATE_SECONDS
        for folder, label in traces:
            trace(tmp_path / folder, label)
        profile_runs._LATE_SECONDS = usual

    job.start(in_turn, ("x", "alone"), ("x", "a"), ("y", "b"), ranks=[0])
    assert job.outcomes([0]) == [None]
    job.start(in_turn, ("x", "a"), ("y", "b"), ranks=[1])
    assert job.outcomes([1]) == [None]
    assert runs(tmp_path / "x") == [of("alone", [0]), of("a")]
    assert runs(tmp_path / "y") == [of("b")]


@pair
def test_the_programs_options_count(job, tmp_path):
    def program():
        options = quiet(session_id="mine", host_tracer_level=jax.process_index())
        trace(tmp_path, "a", profiler_options=options)
        return options.session_id

    assert job.run(program) == ["mine"] * 2
    assert runs(tmp_path) == [of("a") | {f"process0_{HOST}": ""}]
    assert (tmp_path / "plugins/profile/mine").is_dir()


@pair
def test_each_process_gets_its_own_trace_for_perfetto(job, tmp_path):
    job.run(lambda: trace(tmp_path, "a", create_perfetto_trace=True))
    assert runs(tmp_path) == [of("a")]
    [run] = tmp_path.glob("plugins/profile/*")

    def marks(name):
        events = json.loads(gzip.decompress((run / name).read_bytes()))["traceEvents"]
        return [each["name"] for each in events if each.get("name", "").startswith("mark ")]

    found = [marks(f"process{each}_perfetto_trace.json.gz") for each in (0, 1)]
    assert found == [["mark a 0"], ["mark a 1"]]
    assert marks("perfetto_trace.json.gz") in found
    assert len(list(run.glob("*.trace.json.gz"))) == 2


@pair
def test_a_url_gets_a_folder_for_each_process(job, tmp_path):
    job.run(trace, f"file://{tmp_path}", "a")
    assert [runs(tmp_path / f"process{each}") for each in (0, 1)] == [
        [{HOST: "a 0"}],
        [{HOST: "a 1"}],
    ]


@pytest.mark.on("4")
def test_one_process_has_jaxs_own_names(job, tmp_path):
    job.run(lambda: trace(tmp_path, "a", create_perfetto_trace=True))
    [run] = tmp_path.glob("plugins/profile/*")
    assert re.fullmatch(r"\d{4}(_\d\d){5}", run.name)
    names = {f"{HOST}.xplane.pb", f"{HOST}.trace.json.gz", "perfetto_trace.json.gz"}
    assert {each.name for each in run.iterdir()} == names


def test_containers_with_one_hostname_and_a_process_that_traces_alone(tmp_path):
    def beside_a_taken_port():
        with socket.create_server(("127.0.0.1", 9001)):
            trace(tmp_path, "alone", create_perfetto_link=True)

    def together():
        with jax.profiler.trace(tmp_path, profiler_options=quiet()):
            work("both")
            psum_of_ranks()

    with netns.network(2, hostnames=["box"] * 2) as net, Job(hosts=net.hosts, forked=True) as job:
        job.run(psum_of_ranks)
        job.start(beside_a_taken_port, ranks=[1])
        assert job.outcomes([1]) == [None]
        assert "process1_perfetto_trace.json.gz at ui.perfetto.dev" in job.stderr(1)
        job.run(together)
    assert runs(tmp_path) == [of("alone", [1], "box"), of("both", host="box")]


def test_a_replacement_spares_the_profile_of_the_process_before_it(tmp_path):
    def program(label):
        trace(tmp_path, label)

    def hold_runs_open():
        jax.devices()
        profile_runs._LATE_SECONDS = 600

    with Coordinator(with_state=False) as coordinator, RecoverableJob(coordinator, [1, 1]) as job:
        job.run(hold_runs_open)
        job.run(program, "a")
        job.processes[0].kill()
        job.processes[0].wait()
        job.replace(0)
        job.run(hold_runs_open)
        job.run(program, "b")
    assert runs(tmp_path) == [of("a"), of("b")]
