"""Reads the stacks that faulthandler wrote in each process, and groups those that are equal."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x(\w+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
# A thread that runs nothing but these is a library's own, and is waiting for work.
_PLUMBING = re.compile(
    r"/(jax_plugins/weft|weft_coordinator|grpc|prometheus_client|concurrent/futures|asyncio)/"
    r"|/(threading|selectors|socketserver|queue)\.py$"
)
# How `weft-run` starts a program.
_LAUNCHER = re.compile(r"/jax_plugins/weft/launch/|^<frozen runpy>$")

_Frame = tuple[str, int, str]


def _unescaped(text: str) -> str:
    plain = _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 0], 16)), text)
    return plain.encode(errors="replace").decode()


def _threads(stacks: Mapping[str, Any]) -> Iterator[tuple[bool, bool, tuple[_Frame, ...]]]:
    """Whether each is the main one, whether it is cut short, and its frames from the outermost."""
    if stacks["text"].endswith("\n...\n"):  # Too many threads, and the main one was to be last.
        yield True, True, ()
    for identity, lines in _THREAD.findall(stacks["text"]):
        found = reversed(_FRAME.findall(lines))
        frames = [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in found]
        is_main = int(identity, 16) == stacks["main_thread"]
        while is_main and frames and _LAUNCHER.search(frames[0][0]):
            del frames[0]
        if frames and (is_main or not all(_PLUMBING.search(file) for file, _, _ in frames)):
            yield is_main, lines.endswith("  ...\n"), tuple(frames)


def group(by_process: Iterable[tuple[int, Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """Main threads come first, and the commonest stacks before the rest."""
    groups, ages = collections.defaultdict(list), {}
    for process, stacks in by_process:
        ages[process] = stacks["age_us"] / 1e6
        for thread in dict.fromkeys(_threads(stacks)):
            groups[*thread, stacks["holds_gil"]].append(process)
    return [
        {
            "processes": processes,
            "main_thread": is_main,
            "gil_held": gil_held,
            "truncated": truncated,
            "age_seconds": max(map(ages.__getitem__, processes)),
            "frames": [
                dict(zip(("file", "line", "function"), each, strict=True)) for each in frames
            ],
        }
        for (is_main, truncated, frames, gil_held), processes in sorted(
            groups.items(), key=lambda item: (not item[0][0], -len(item[1]), item[1])
        )
    ]
