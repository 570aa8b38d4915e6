"""weft: a PJRT plugin that makes any device multi-host in JAX."""


def initialize() -> None:
    """Called by JAX when it discovers plugins."""
