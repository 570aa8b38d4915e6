"""The limit on open files. It is often 1,024 for the sake of `select`, which weft doesn't use."""

import contextlib
import resource

# A hard limit can be a billion, and some programs that a process starts close each in turn.
_AMPLE = 1 << 20


def highest_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(soft, min(hard, _AMPLE))


def raise_limit() -> int:
    """Raises the soft limit as far as the hard one allows, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest_limit(), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
