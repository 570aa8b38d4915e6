"""Progress on process 0's standard error: a bar on a terminal, and elsewhere a line a step."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from jax_plugins.weft.inspect import display


@contextlib.contextmanager
def steps(count: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call as each step begins."""
    console = display.console(stderr=True, quiet=jax.process_index() != 0)
    what = TextColumn("{task.description}", markup=False)
    columns = BarColumn(24), MofNCompleteColumn(), TimeElapsedColumn(), what
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=1)
    task, begun = bar.add_task("", total=count), 0
    is_live = console.is_interactive and not console.quiet

    def begin(step: str) -> None:
        nonlocal begun
        bar.update(task, completed=begun, description=step, refresh=is_live)
        begun += 1
        if not is_live:
            console.print(f"[{begun:{len(str(count))}}/{count}] {step}", soft_wrap=True)

    with bar if is_live else contextlib.nullcontext():
        yield begin
