"""The values of `weft-run`'s options that click has no type for."""

import os
import re
from pathlib import Path

import click


def hosts(_context: click.Context, _option: click.Parameter, text: str) -> int | None:
    """None for `auto`."""
    if text.strip().lower() == "auto":
        return None
    try:
        if int(text) >= 1:
            return int(text)
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is neither `auto` nor a whole number from 1 up.")


def folder(_context: click.Context, _option: click.Parameter, text: str | None) -> Path | None:
    if text is None:
        return None
    if not text.strip():
        raise click.BadParameter("it is empty. Name a folder, or leave the option out.")
    # A shell leaves the tilde of --log-dir=~/logs alone.
    return Path(os.path.realpath(os.path.expanduser(text.strip())))


def processes(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> tuple[range, ...] | None:
    """None for all of them."""
    if not texts:
        return None
    given = ",".join(texts)
    items = re.findall(r"[^\s,]+", re.sub(r"\s*-\s*", "-", given.lower()))
    if items == ["all"]:
        return None
    if items == ["none"]:
        return ()
    spans = []
    for item in items or [""]:
        ends = re.fullmatch(r"(\d+)(?:-(\d+))?", item)
        if not ends or not (span := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise click.BadParameter(
                f"{given!r} is not `all`, `none`, or process ids and rising ranges such as 0,2-3."
            )
        spans.append(span)
    return tuple(spans)
