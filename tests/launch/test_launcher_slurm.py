"""Jobs on a real SLURM of two nodes."""

import re
from pathlib import Path

import pytest
from launchers import Bench, eventually
from slurm import NODES, cluster

pytestmark = pytest.mark.slurm

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
AUTO = "weft-run", "--hosts", "auto", "job.py"
WHERE = "print(os.uname().nodename, 'of', os.environ['WEFT_RUN_PROCESS_COUNT'])"


@pytest.fixture(scope="module")
def slurm():
    with cluster() as slurm:
        yield slurm


def submit(slurm, folder, program):
    """Submits the example, and returns the job's id."""
    return slurm.run("sbatch", "--parsable", EXAMPLES / "slurm.sbatch", program, cwd=folder).strip()


def await_end(slurm, job):
    """Returns its state. `sbatch --wait` would look less and less often."""

    def state():
        return slurm.run("squeue", "--noheader", "--states=all", "--format=%T", "-j", job).strip()

    assert eventually(lambda: not state().endswith("ING"), seconds=180, pause=0.3), slurm.logs()
    return state()


def test_the_example(slurm, tmp_path):
    job = submit(slurm, tmp_path, EXAMPLES / "hello.py")
    state, output = await_end(slurm, job), (tmp_path / f"slurm-{job}.out").read_text()
    line = "process {} has 1 of 8 weft devices; the sum is 319600\n"
    assert (state, output) == ("COMPLETED", "[0] " + line.format(0))
    for process in range(8):
        log = (tmp_path / f"logs/{job}/process-{process}.log").read_text()
        assert f"starts on {NODES[process // 4]}" in log and line.format(process) in log


def test_scancel_signals_once_and_leaves_time_for_a_checkpoint(slurm, tmp_path):
    # Longer than a failure's grace and the 2 s after it.
    Bench(tmp_path).write("""
        wanted = signal.SIGUSR1, signal.SIGTERM
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        open(f"ready{me}", "w")
        assert signal.sigwait(wanted) == signal.SIGUSR1
        open(f"warned{me}", "w")
        assert signal.sigwait(wanted) == signal.SIGTERM
        print(signal.sigtimedwait(wanted, 8) or "saved")
    """)
    job = submit(slurm, tmp_path, "job.py")
    assert eventually(lambda: len(list(tmp_path.glob("ready*"))) == 8)
    slurm.run("scancel", "--signal=USR1", job)
    assert eventually(lambda: len(list(tmp_path.glob("warned*"))) == 8)
    slurm.run("scancel", job)
    assert await_end(slurm, job) == "CANCELLED"
    logs = [path.read_text() for path in tmp_path.glob(f"logs/{job}/process-*.log")]
    assert ["\nsaved\n" in log for log in logs] == [True] * 8


def test_steps_and_jobs_at_once_on_the_same_nodes(slurm, tmp_path):
    # No process ends until all have started, so the three rendezvous are open together.
    Bench(tmp_path).write(f"""
        import glob
        open(f"{{os.getpid()}}.started", "w")
        while len(glob.glob("*.started")) < 6:
            time.sleep(0.02)
        {WHERE}
    """)
    step = f"srun --overlap {' '.join(AUTO)}"
    jobs = [
        slurm.start("salloc", "--quiet", "-N2", "sh", "-c", script, cwd=tmp_path)
        for script in (f"{step} & {step}; wait", step)
    ]
    for job, steps in zip(jobs, (2, 1), strict=True):
        lines = job.communicate(timeout=60)[0].splitlines()
        assert sorted(lines) == sorted(["[0] node09 of 2", "[1] node10 of 2"] * steps)


def test_a_step_on_fewer_nodes_and_wrong_ways_to_start(slurm, tmp_path):
    Bench(tmp_path).write(WHERE)
    command = " ".join(AUTO)
    script = f"srun -N1 -n1 -w node10 {command}; srun -n4 {command}; {command}"
    output = slurm.run("salloc", "-Q", "-N2", "-n4", "sh", "-c", script, cwd=tmp_path, status=2)
    assert re.findall(r"^\[.*", output, re.MULTILINE) == ["[0] node10 of 1"]
    assert "needs one weft-run on each node, but srun started 4 on 2" in output
    assert "but not under srun" in output


def test_a_step_with_no_hosts_option_gets_one_warning(slurm, tmp_path):
    Bench(tmp_path).write(WHERE)
    assert slurm.run("srun", "-N2", "weft-run", "job.py", cwd=tmp_path).count("--hosts auto") == 1


def test_srun_alone(slurm, tmp_path):
    output = slurm.run("srun", "-N2", "python", EXAMPLES / "hello.py", cwd=tmp_path)
    expected = [f"process {i} has 1 of 2 weft devices; the sum is 19900" for i in (0, 1)]
    assert sorted(output.splitlines()) == expected
