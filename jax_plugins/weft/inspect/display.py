"""The look that all reports share: plain tables, and findings last, where the eye lands."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold green"}


def console(**options: Any) -> Console:
    """One that never reads a plugin's or a job's text as markup."""
    return Console(markup=False, highlight=False, emoji=False, **options)


def table(title: str, headers: list[str], rows: Iterable[Iterable[Any]]) -> Table:
    built = Table(title=title, title_justify="left", title_style="bold", box=None, min_width=60)
    built.show_header = any(headers)
    for header in headers:
        built.add_column(header, overflow="fold")
    for row in rows:
        built.add_row(*(cell if isinstance(cell, Text) else str(cell) for cell in row))
    return built


def finding(level: str, message: str, fix: str = "") -> dict[str, str]:
    return {"level": level, "message": message, "fix": fix}


def print_findings(console: Console, findings: Iterable[Mapping[str, Any]]) -> None:
    for each in findings:
        level = Text(f"{each['level']}:", _LEVEL_STYLES[each["level"]])
        # The terminal wraps these, so that a path or a setting can be copied whole.
        console.print(level, each["message"], soft_wrap=True)
        if each["fix"]:
            console.print(Text("  fix:", "bold"), each["fix"], soft_wrap=True)


def size(count: float) -> str:
    """As "512 B" or "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def rate(bytes_per_second: float) -> str:
    return f"{size(bytes_per_second)}/s"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
