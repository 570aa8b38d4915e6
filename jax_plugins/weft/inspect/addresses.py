"""Addresses as people type them."""

import contextlib
import ipaddress
import re
import socket

from jax_plugins.weft.errors import WeftError


def parse(text: str) -> tuple[str, int | None]:
    """The host and port of "host", "host:port", "[::1]:port" or a URL."""
    bare = re.sub(r"^\w+://", "", text).rstrip("/")
    with contextlib.suppress(ValueError):
        return str(ipaddress.IPv6Address(bare)), None
    match = re.fullmatch(r"(?:\[([^\s\]]+)\]|([\w.-]+))(?::(\d{1,5}))?", bare, re.ASCII)
    if not match or not 1 <= int(match[3] or 1) <= 65535:
        raise WeftError(f"{text!r} is not an address. Give host, host:port or [IPv6 address]:port.")
    return (match[1] or match[2]).lower(), int(match[3]) if match[3] else None


def aliases(host: str) -> set[str]:
    """The host's name, and the addresses that it resolves to."""
    try:
        return {host, *(str(entry[4][0]) for entry in socket.getaddrinfo(host, None))}
    except (OSError, UnicodeError):
        return {host}
