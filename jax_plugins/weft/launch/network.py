"""Addresses and listening sockets."""

import ipaddress
import os
import socket
import ssl

import psutil


def plain(address: str) -> str:
    """Undoes the `::ffff:10.0.0.1` form that a dual-stack socket gives to IPv4 addresses."""
    return address.removeprefix("::ffff:") if "." in address else address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def describe(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    if isinstance(error, ssl.SSLError):  # Its `errno` is not the system's.
        return f"TLS failed ({error.reason or error})"
    return os.strerror(error.errno) if error.errno else str(error) or "no answer"


def bind(host: str, port: int) -> socket.socket:
    """A bound TCP socket. An empty `host` means every address, IPv4 and IPv6."""
    if not host:
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if host == "::":
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.bind((host, port))
    except OSError:
        sock.close()
        raise
    return sock


def own_addresses() -> list[str]:
    """Every address that another host might reach this one at, with loopback last.

    They come from the interfaces because a hostname often resolves to 127.0.1.1, or not at all.
    """
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    usable = [ip for ip in found if not (ip.version == 6 and ip.is_link_local)]
    return [str(ip) for ip in sorted(usable, key=lambda ip: (ip.is_loopback, ip.version))]
