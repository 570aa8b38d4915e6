"""Keeps a profile for every process of a job.

jaxlib saves a trace as `plugins/profile/<time>/<host>.xplane.pb`, so processes with one hostname
overwrite each other, or get separate runs if they stop in different seconds. It has no option for
the file's name. So it saves into a folder of this process's, and the files then move to the job's
run, with the process in their names. XProf lists each such name as a host.
"""

import contextlib
import errno
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jax._src import distributed

from jax_plugins.weft.compat import patches, profile_runs, stock_cpu
from jax_plugins.weft.errors import log

_RUNS = "plugins/profile"
_TRACE = ".trace.json.gz"

# The files of the last trace that was saved, if it was one of a job's.
_saved: list[Path] = []


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """In `parent`, so that a file leaves it by a rename."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".weft-", dir=parent) as folder:
        yield Path(folder)


class _Saver:
    """Saves one trace of this process's."""

    def __init__(self, trace: profile_runs.Trace) -> None:
        state = distributed.global_state
        digits = len(str(state.num_processes - 1))
        self._trace, self._process = trace, f"process{state.process_id:0{digits}}"

    def save(self, export: Callable[[str], None], log_dir: str, session_id: str) -> None:
        if "://" in log_dir:  # Only jaxlib can reach it, so nothing there can be renamed.
            export(f"{log_dir.rstrip('/')}/{self._process}")
            return
        root = Path(log_dir).absolute()
        with _scratch(root) as scratch:
            run = root / _RUNS / (session_id or self._trace.join_run(root))
            export(str(scratch))
            run.mkdir(parents=True, exist_ok=True)
            files = [each for each in scratch.rglob("*") if each.is_file()]
            _saved[:] = [each.replace(run / f"{self._process}_{each.name}") for each in files]


class _Session:
    def __init__(self, make: Callable[..., Any], options: Any, savers: dict[int, _Saver]) -> None:
        self._session_id, self._savers = options.session_id, savers
        self._trace = profile_runs.Trace()
        self._saver = _Saver(self._trace)
        self._real = make(options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def stop(self) -> Any:
        self._trace.stop()
        return self._real.stop()

    def stop_and_export(self, log_dir: str) -> None:
        self._trace.stop()
        self._saver.save(self._real.stop_and_export, log_dir, self._session_id)

    def stop_and_get_profile_data(self) -> Any:
        """Newer JAX saves that in a second step, which the program may put off."""
        self._trace.stop()
        data = self._real.stop_and_get_profile_data()
        self._savers[id(data)] = self._saver
        return data


class _Profiler:
    """Stands in for jaxlib's module."""

    def __init__(self, real: Any) -> None:
        self._real = real
        self._savers: dict[int, _Saver] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def ProfilerSession(self, options: Any) -> Any:
        _saved.clear()
        if stock_cpu.has_peers():
            return _Session(self._real.ProfilerSession, options, self._savers)
        return self._real.ProfilerSession(options)

    def export_to_xprof(self, data: Any, log_dir: str, session_id: str = "") -> None:
        _saved.clear()
        export = functools.partial(self._real.export_to_xprof, data, session_id=session_id)
        if saver := self._savers.get(id(data)):
            saver.save(export, log_dir, session_id)
        else:
            export(log_dir)


def _write_for_perfetto(original: Callable[[Any], Path], log_dir: Any) -> Path:
    """JAX converts the trace in the newest run, and fails if that has several."""
    own = next((each for each in _saved if each.name.endswith(_TRACE)), None)
    if own is None:
        return original(log_dir)
    with _scratch(Path(log_dir).absolute()) as scratch:
        alone = scratch / _RUNS / "run" / own.name
        alone.parent.mkdir(parents=True)
        own.replace(alone)
        try:
            written = original(scratch)
        finally:
            alone.replace(own)
        process = own.name.partition("_")[0]
        kept = written.replace(own.with_name(f"{process}_{written.name}"))
    # JAX's own name for it goes to the first process that gets here.
    with contextlib.suppress(OSError):
        kept.with_name(written.name).symlink_to(kept.name)
    return kept


def _serve_to_perfetto(original: Callable[[Any], None], path: Any) -> None:
    try:
        original(path)
    except OSError as error:
        if error.errno != errno.EADDRINUSE or not _saved:
            raise
        log.warning(
            "process %d has no Perfetto link, since the one port for that is taken, probably by "
            "another process on its host. Open %s at ui.perfetto.dev.",
            *(distributed.global_state.process_id, path),
        )


def keep_for_every_process() -> None:
    patches.wrap("jax._src.profiler._profiler", _Profiler)
    patches.wrap(
        "jax._src.profiler._write_perfetto_trace_file",
        lambda original: functools.partial(_write_for_perfetto, original),
    )
    patches.wrap(
        "jax._src.profiler._host_perfetto_trace_file",
        lambda original: functools.partial(_serve_to_perfetto, original),
    )
