"""The launcher's standard streams and log files, and each process's share of them.

All writing happens on threads, so a stalled reader slows the processes, as it would under plain
`python`, but never keeps the launcher from noticing a failure or a signal.
"""

import functools
import os
import queue
import socket
import threading
from collections.abc import Callable

from jax_plugins.weft import memfd
from jax_plugins.weft.launch.job import JobSpec
from jax_plugins.weft.launch.logs import LogFolder
from jax_plugins.weft.launch.prompts import Prompts
from jax_plugins.weft.launch.pump import Pump
from jax_plugins.weft.launch.sink import Sink


class Console:
    """Raises LaunchError if the job's log folder can't be written to."""

    def __init__(self, job: JobSpec) -> None:
        # Otherwise the next file to be opened would take the place of a closed stream.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(spare, True)
        os.close(spare)
        self.stdin_fds = os.dup(0), memfd.create("weft-stdin-lock")
        """For every process to inherit: the launcher's stdin, and the lock on it. See `stdin`."""
        self._job = job
        self._stdout = Sink(1)
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else Sink(2)
        self._pumps: list[Pump] = []
        self._writes: queue.Queue[Callable[[], None]] = queue.Queue()
        self._logs = LogFolder(job.log_dir, job, self.say) if job.log_dir else None
        threading.Thread(target=self._write_in_order, daemon=True).start()
        if self._logs:
            self._logs.launcher.note(f"started on {socket.gethostname()}, pid {os.getpid()}")
            self._writes.put(self._logs.launcher.write)

    def attach(self, process: int) -> tuple[Pump, Pump, Prompts]:
        """A process's stdout and stderr, and what listens for its prompts."""
        log = self._logs.processes[process] if self._logs else None
        is_shown = self._job.shows(process)
        stdout, stderr = (
            Pump(f"[{process}] ", sink, log, is_shown=is_shown)
            for sink in (self._stdout, self._stderr)
        )
        self._pumps = [*(pump for pump in self._pumps if pump.is_alive()), stdout, stderr]
        return stdout, stderr, Prompts(process, (stderr, stdout), self._print, is_shown=is_shown)

    def say(self, text: str) -> None:
        self._writes.put(functools.partial(self._print, text))

    def note(self, process: int, text: str) -> None:
        """Adds a line to that process's log file, if it has one."""
        if self._logs:
            self._logs.processes[process].note(text)
            self._writes.put(self._logs.processes[process].write)

    def reveal(self, process: int, stderr: Pump) -> None:
        """Shows the last words of a process that has failed, if --show hid them."""
        if stderr.is_shown:
            return
        tail = stderr.hidden_tail()
        rest = "--log-dir would keep all its output"
        if self._logs:
            rest = f"all its output is in {self._logs.processes[process].path}"
        last = "Its stderr ended with:" if tail else "It has no stderr to show."
        text = f"--show hides process {process}; {rest}. {last}"
        self._writes.put(functools.partial(self._print, text, tail))

    def flush(self) -> None:
        """Waits until everything so far is written. For when the processes are gone."""
        for pump in self._pumps:
            pump.finish()
            pump.join()
        self._writes.join()

    def _print(self, text: str, quoted: bytes = b"") -> None:
        if self._logs:
            self._logs.launcher.note(text)
            self._logs.launcher.write(quoted)
        self._stderr.write(f"weft-run: {text}\n".encode(errors="backslashreplace") + quoted)

    def _write_in_order(self) -> None:
        while True:
            self._writes.get()()
            self._writes.task_done()
