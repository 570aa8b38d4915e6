"""What the command line asks for."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Effort:
    """With no `iterations`, a round has as many as fill a few tens of milliseconds."""

    rounds: int
    iterations: int | None


@dataclasses.dataclass(frozen=True)
class Options:
    collectives: list[str]
    """Empty if there is no sweep."""
    sizes: list[int]
    matrix_size: int | None
    """None if there is no matrix."""
    gloo: bool
    effort: Effort
    timeout: float
    as_json: bool
    output: Path | None
