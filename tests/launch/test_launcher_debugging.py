"""Debuggers and prompts under weft-run, in a real terminal and with pipes."""

import re
import subprocess

import pytest
from launchers import Bench
from terminal import Terminal

AWAIT = """
def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


def piped(bench, arguments, text, **options):
    job = bench.start(arguments, stdin=subprocess.PIPE, **options)
    job.stdin.write(text.encode())
    job.finish()
    return job


@pytest.mark.parametrize(
    ("process", "stop"),
    [(0, "breakpoint()"), (1, "breakpoint()"), (1, "import pdb; pdb.set_trace()")],
)
def test_a_breakpoint_in_a_terminal(bench, process, stop):
    bench.write(f"if me == {process}:\n    {stop}\n    print('went on')")
    label = f"[{process}] "
    with Terminal(bench, "-n 2 job.py") as terminal:
        terminal.answer(label + "(Pdb) ", "p me + 40")
        terminal.answer(label + "(Pdb) ", "c")
        assert terminal.finish() == 0
    notice, where, _, *rest = terminal.screen
    assert notice.startswith(f"weft-run: process {process} has stopped in a debugger")
    assert where.startswith(f"{label}> {bench.folder}/job.py(")
    lines = "(Pdb) p me + 40", str(process + 40), "(Pdb) c", "went on"
    assert rest == [*(label + line for line in lines), ""]


def test_processes_take_turns(bench):
    bench.write("breakpoint()\nprint('went on')")
    waiting = {f"[{process}] (Pdb) ": process for process in range(3)}
    with Terminal(bench, "-n 3 job.py") as terminal:
        terminal.expect("waits for its turn")
        terminal.expect("waits for its turn")
        while waiting:
            process = waiting.pop(prompt := terminal.expect_any(waiting))
            terminal.type("p me + 40\n")
            terminal.expect(f"[{process}] {process + 40}\r\n")
            terminal.answer(prompt, "c")
        assert terminal.finish() == 0
    assert sum(line.endswith("] went on") for line in terminal.screen) == 3


def test_a_step_that_waits_for_another_process_gives_up_the_turn(bench):
    bench.write(f"""{AWAIT}
if me == 0:
    await_file("second")
breakpoint()
await_file("third") if me else open("third", "w")
pass
""")
    with Terminal(bench, "-n 2 job.py") as terminal:
        terminal.answer("[1] (Pdb) ", "!_ = open('second', 'w')")
        terminal.expect("process 0 has stopped in a debugger too")
        terminal.type("until 12\n")
        terminal.answer("[0] (Pdb) ", "c")
        terminal.expect("[1] -> pass")
        terminal.answer("[1] (Pdb) ", "c")
        assert terminal.finish() == 0


def test_a_hidden_process_is_shown_while_it_is_stopped(bench):
    bench.write("print('before')\nif me == 1:\n    breakpoint()\n    print('after')")
    with Terminal(bench, "-n 2 --show none --log-dir logs job.py") as terminal:
        terminal.answer("[1] (Pdb) ", "p me + 40")
        terminal.answer("[1] 41\r\n[1] (Pdb) ", "c")
        assert terminal.finish() == 0
    assert not {"[0] before", "[1] before", "[1] after"} & set(terminal.screen)
    assert "\n(Pdb) \n41\n(Pdb) \nafter\n" in (bench.folder / "logs/process-1.log").read_text()


def test_a_debugger_comes_before_process_0s_input(bench):
    bench.write(f"""{AWAIT}
if me == 0:
    print("hello", input("name? "))
else:
    await_file("go")
    breakpoint()
    pass
""")
    with Terminal(bench, "-n 2 job.py") as terminal:
        terminal.expect("[0] name? ")
        (bench.folder / "go").touch()
        terminal.answer("[1] (Pdb) ", "p me + 40")
        terminal.expect("[1] 41\r\n")
        terminal.answer("[1] (Pdb) ", "c")
        terminal.answer("[0] name? ", "Ada")
        assert terminal.finish() == 0
    assert terminal.screen[-3:] == ["[0] name? Ada", "[0] hello Ada", ""]


def test_a_prompt_stays_below_other_output_and_ctrl_c_ends_the_job(bench):
    bench.write(f"""{AWAIT}
if me == 0:
    print("name? ", end="")
    sys.stdin.readline()
await_file("go")
print("noise")
""")
    with Terminal(bench, "-n 2 job.py") as terminal:
        terminal.expect("[0] name? ")
        (bench.folder / "go").touch()
        terminal.expect("noise\r\n[0] name? ")
        assert terminal.screen == ["[1] noise", "[0] name? "]
        terminal.type("\x03")
        assert terminal.finish() == 130


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("if me == 1:\n    breakpoint()\n    pass", "p 40 + 2\nc\n"),
        ("if me == 0:\n    print(int(input()) + 2)", "40\n"),
        ("if me == 0:\n    print(int(sys.stdin.read()) + 2)", "40\n\x04"),
    ],
    ids=["breakpoint", "input", "read"],
)
def test_a_job_in_the_background_leaves_the_terminal_alone(bench, source, keys):
    bench.write(source)
    # The shell is slow to read, so that a process that would take the line has time to.
    script = '"$@" & read; sleep 0.3; read line; echo "the shell got $line"; fg'
    with Terminal(bench, "-n 2 job.py", shell=["bash", "-mc", script, "bash"]) as terminal:
        terminal.answer("waits for `fg`", "\nall of this")
        terminal.expect("the shell got all of this")
        terminal.type(keys)
        terminal.expect("42\r\n")
        assert terminal.finish() == 0


def test_ctrl_c_at_the_prompt_interrupts_the_programs(bench):
    bench.write("breakpoint()\npass")
    with Terminal(bench, "-n 2 --grace 600 job.py") as terminal:
        terminal.expect("waits for its turn")
        terminal.expect("(Pdb) ")
        terminal.type("\x03")
        assert terminal.finish() == 130
    screen = "\n".join(terminal.screen)
    assert re.findall(r'File ".*/(.*)"', screen) == ["job.py"] * 2
    assert screen.count("] KeyboardInterrupt") == 2


def test_ctrl_c_after_continue_reaches_the_program(bench):
    bench.write("""
        breakpoint()
        try:
            print("running")
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            print("saved")
    """)
    with Terminal(bench, "--grace 600 job.py") as terminal:
        terminal.answer("(Pdb) ", "c")
        terminal.expect("running")
        terminal.type("\x03")
        terminal.expect("[0] saved")
        assert terminal.finish() == 130


def test_piped_commands_go_to_each_process_in_turn_and_a_step_keeps_it(bench):
    bench.write("breakpoint()\nx = 1\nx = 2\nx = 3")
    job = piped(bench, "-n 3 job.py", "p me + 40\nn\np me + 50\nc\n" * 3)
    assert job.returncode == 0, job.err
    answers = re.findall(r"^\[(\d)\] \(Pdb\) (\d+)$", job.out, re.MULTILINE)
    assert sorted(answers) == [(f"{i}", f"{tens}{i}") for i in range(3) for tens in (4, 5)]
    assert [process for process, _ in answers[::2]] == [process for process, _ in answers[1::2]]


def test_process_0_shares_a_pipe_between_input_and_its_debugger(bench):
    bench.write("first = input()\nbreakpoint()\nprint(first, input())")
    job = piped(bench, "job.py", "one\np 40 + 2\nc\ntwo\n")
    assert job.out.endswith("[0] (Pdb) 42\n[0] (Pdb) one two\n")


def test_a_prompt_is_visible_through_a_pipe(bench):
    bench.write("print(input('name? '))")
    job = bench.start("job.py", stdin=subprocess.PIPE)
    assert job.stdout.read(100) == b"[0] name? "
    job.stdin.write(b"Ada\n")
    assert (job.finish(), job.out) == (0, "Ada\n")


def test_a_hidden_process_prompts_only_a_terminal(bench):
    bench.write("input('name? ')")
    with Terminal(bench, "--show none job.py") as terminal:
        terminal.answer("[0] name? ", "Ada")
        assert terminal.finish() == 0
    bench.write("signal.alarm(1); input('name? ')")
    job = bench.start("--show none job.py", stdin=subprocess.PIPE)
    assert job.stdout.read() == b""


def test_a_program_that_closes_all_its_files_still_reads_its_input(bench):
    bench.write("os.closerange(3, 1000); print(input())")
    assert piped(bench, "job.py", "typed\n").out == "[0] typed\n"


def test_a_process_that_dies_in_its_turn_passes_it_on(bench):
    bench.write("breakpoint()\npass")
    job = piped(bench, "-n 2 job.py", "os._exit(0)\np 40 + 2\nc\n")
    assert job.returncode == 0 and "] (Pdb) 42\n" in job.out


def test_post_mortem(bench):
    bench.write("""
        import pdb
        try:
            1 / (1 - me)
        except ZeroDivisionError:
            pdb.post_mortem()
        assert sys.stdin.read() == "" if me else True
    """)
    job = piped(bench, "-n 2 job.py", "p me + 40\nc\nleft over\n")
    assert job.returncode == 0 and "[1] (Pdb) 41\n" in job.out


def test_with_no_input_the_debugger_quits_and_says_why(bench):
    bench.write("if me == 1:\n    breakpoint()\n    pass")
    job = bench.run("-n 2 job.py")
    assert job.returncode == 1
    assert "process 1's debugger quits, since weft-run's stdin has no more input" in job.err


@pytest.mark.parametrize(("hook", "printed"), [("0", ""), ("builtins.print", "[0] mine\n")])
def test_pythonbreakpoint_is_honoured(bench, hook, printed):
    bench.write("breakpoint('mine')")
    job = bench.run("job.py", env={"PYTHONBREAKPOINT": hook})
    assert (job.returncode, job.out, job.err) == (0, printed, "")


def test_a_module_of_the_programs_may_be_called_pdb(bench):
    (bench.folder / "pdb.py").write_text("class Pdb:\n    protein = '1BNA'")
    bench.write("import pdb; print(pdb.Pdb.protein)")
    assert bench.run("job.py").out == "[0] 1BNA\n"


@pytest.mark.slow
def test_both_debuggers_in_a_jax_job_whose_peer_waits(bench):
    bench.write("""
        import jax
        from jax.experimental.multihost_utils import process_allgather
        jax.distributed.initialize()
        jax.devices()

        @jax.jit
        def double(x):
            jax.debug.breakpoint(num_frames=1)
            return 2 * x

        value = 1
        if me == 1:
            breakpoint()
            value = int(double(value))
        print(process_allgather(value))
    """)
    with Terminal(bench, "-n 2 job.py") as terminal:
        terminal.answer("[1] (Pdb) ", "value = 21")
        terminal.answer("[1] (Pdb) ", "c")
        terminal.answer("[1] (jdb) ", "p int(x)")
        terminal.answer("[1] 21\r\n[1] (jdb) ", "c")
        assert terminal.finish() == 0
    assert "[0] [ 1 42]" in terminal.screen
