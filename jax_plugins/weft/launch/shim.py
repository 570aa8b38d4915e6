"""Runs the user's program as `python` would, inside a process that weft-run started.

    python shim.py LIFELINE REPORT PROMPTS STDIN STDIN_LOCK CORES (SCRIPT | -m MODULE) [ARGS...]

The first five are file descriptors.

This file is run by path and imports nothing of weft's until the program imports jax, so the
program starts with the interpreter in the state it expects.
"""

import builtins
import fcntl
import os
import runpy
import select
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pkgutil import get_importer
from types import ModuleType, TracebackType

MAX_HOLD_SECONDS = 5
STDIN_MODULE = "weft_run_stdin"


def die_with_launcher(lifeline: int) -> None:
    """Has the kernel SIGKILL this process group when the launcher's end of the pipe closes.

    Unlike PR_SET_PDEATHSIG, that also reaches the processes that the program starts.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if readable(lifeline, 0):
        os.kill(os.getpid(), signal.SIGKILL)


def readable(fd: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


class AfterImport:
    """An import hook that calls `action` once `name` has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, AfterImport(name, action))


def describe_cluster_to_jax() -> None:
    coordinator = os.environ["WEFT_RUN_COORDINATOR"]
    count = int(os.environ["WEFT_RUN_PROCESS_COUNT"])
    process_id = int(os.environ["WEFT_RUN_PROCESS_ID"])

    def register() -> None:
        from jax_plugins.weft.launch import adapting

        adapting.adapt_jax(coordinator, count, process_id)

    # Not now: programs set XLA_FLAGS and JAX_* before their own `import jax`.
    when_imported("jax", register)


def share_stdin(source: int, lock: int, prompts: int) -> None:
    loader = SourceFileLoader(STDIN_MODULE, os.path.join(os.path.dirname(__file__), "stdin.py"))
    module = ModuleType(loader.name)
    loader.exec_module(module)
    is_owner = os.environ["WEFT_RUN_PROCESS_ID"] == "0"
    shared = module.SharedStdin(source, lock, prompts, is_owner=is_owner)
    when_imported("pdb", shared.serve_pdb)
    when_imported("cmd", shared.serve_jax)


def run_as_main(program: list[str]) -> None:
    """Unlike `runpy.run_path`, this leaves `__main__` in place for threads and exit handlers."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    # What the interpreter itself calls for a module, a folder or a zip file.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    shim_folder = slice(0 if sys.flags.safe_path else 1)
    path = os.path.join(os.getcwd(), program[0])

    if program[0] == "-m":
        sys.argv = ["-m", *program[2:]]
        sys.path[shim_folder] = [] if sys.flags.safe_path else [os.getcwd()]
        run_module(program[1])
    elif get_importer(path) is not None:
        sys.argv = program
        sys.path[shim_folder] = [path]
        run_module("__main__", alter_argv=False)
    else:
        sys.argv = program
        folder = os.path.dirname(os.path.realpath(path))
        sys.path[shim_folder] = [] if sys.flags.safe_path else [folder]
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def exit_status(error: BaseException) -> int:
    """The `Popen.returncode` that `error` leads to when nothing catches it."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code & 0xFF
        return 0 if error.code is None else 1
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def end_traceback_at_wait(frames: TracebackType | None) -> None:
    """Drops the frames of a wait for input or for a turn, and of the debugger that waited."""
    last = None
    while frames is not None:
        module = frames.tb_frame.f_globals.get("__name__")
        if module == STDIN_MODULE and last:
            last.tb_next = None
            return
        if module not in ("bdb", "pdb"):
            last = frames
        frames = frames.tb_next


def hide_shim_from_traceback() -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames is not None and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        if isinstance(error, KeyboardInterrupt):
            end_traceback_at_wait(frames)
        show(kind, error.with_traceback(frames), frames)

    sys.excepthook = hook


def main() -> None:
    lifeline, report, prompts, stdin, stdin_lock, cores, *program = sys.argv[1:]
    die_with_launcher(int(lifeline))
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    describe_cluster_to_jax()
    share_stdin(int(stdin), int(stdin_lock), int(prompts))
    pid = os.getpid()
    os.set_inheritable(int(report), False)
    os.environ["WEFT_RUN_REPORTS"] = f"{pid}:{report}:{os.fstat(int(report)).st_ino}"
    try:
        run_as_main(program)
    except BaseException as error:
        # Exit handlers can block for minutes, so say so now. Then hold still until the launchers
        # have looked for earlier failures: leaving would cause more.
        if (status := exit_status(error)) and os.getpid() == pid:
            with suppress(OSError):
                os.write(int(report), b'{"kind": "failing", "status": %d}' % status)
                readable(int(report), MAX_HOLD_SECONDS)
        hide_shim_from_traceback()
        raise


if __name__ == "__main__":
    main()
