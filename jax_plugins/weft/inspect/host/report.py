"""Surveys this host with the code that a joining process uses. It opens no backend."""

import dataclasses
import ipaddress
import os
import platform
import re
import resource
import shutil
import socket
from typing import Any

import psutil

from jax_plugins.weft import __version__, _native, memfd, settings
from jax_plugins.weft.errors import WeftError
from jax_plugins.weft.inspect.display import finding, size
from jax_plugins.weft.job import network, transports
from weft_coordinator import open_files
from weft_coordinator.address import parse_typed

Report = dict[str, Any]

_PROXIES = ("http_proxy", "https_proxy", "grpc_proxy", "all_proxy")
_EXEMPTIONS = ("no_proxy", "no_grpc_proxy")
_LIMITS = {
    "open_files": resource.RLIMIT_NOFILE,
    "threads": resource.RLIMIT_NPROC,
    "locked_memory": resource.RLIMIT_MEMLOCK,
}
# Below this, RDMA links get smaller rings.
_AMPLE_LOCKED_MEMORY = 32 << 20


def inspect_host(coordinator: str) -> Report:
    """`coordinator` is JAX's, or empty. docs/pjrt-inspect.md describes the result."""
    findings: list[dict[str, str]] = []
    chosen, shown = _settings(findings)
    interface = _interface(chosen, coordinator, findings)
    report: Report = {
        "host": socket.gethostname(),
        "versions": _versions(findings),
        "settings": shown,
        "interfaces": _interfaces(),
        "interface": interface,
        "shared_memory": _shared_memory(),
        "rdma": _rdma(chosen, interface["address"] or ""),
        "limits": _limits(),
        "proxies": _proxies(findings),
    }
    report["transports"] = _transports(chosen, report, findings)
    report["ok"] = all(each["level"] != "error" for each in findings)
    report["findings"] = findings or [finding("note", "Nothing here stands in weft's way.")]
    return report


def hide_credentials(text: str) -> str:
    """A password may itself hold @, / or :, so all that comes before the last @ goes."""
    return re.sub(r"^(\s*[\w+]+://)?.*@", r"\1***@", text, flags=re.DOTALL)


def _settings(findings: list[dict[str, str]]) -> tuple[settings.Settings, dict[str, str]]:
    """The valid settings, and the text of all that are set."""
    valid, shown = {}, {}
    for name, text in sorted(settings.given().items()):
        if name in settings.NAMES:
            shown[name] = hide_credentials(text) if name == "WEFT_COORDINATOR" else text
            try:
                settings.read({name: shown[name]})
                valid[name] = shown[name]
            except WeftError as error:
                findings.append(finding("error", error.problem))
    if "WEFT_DRIVER_OPTIONS" in shown and "WEFT_DRIVER" not in shown:
        findings.append(finding("error", "WEFT_DRIVER_OPTIONS is set, but WEFT_DRIVER isn't."))
    if "WEFT_TOKEN" in shown:
        shown["WEFT_TOKEN"] = "(hidden)"
    findings += [finding("warning", message) for message in settings.unknown_names()]
    chosen = settings.read(valid)
    try:
        settings.check_tls(chosen)
    except WeftError as error:
        findings.append(finding("error", error.problem))
    return chosen, shown


def _versions(findings: list[dict[str, str]]) -> dict[str, str]:
    import jax
    import jaxlib

    from jax_plugins.weft.compat import registration

    if problem := registration.why_unusable():
        findings.append(finding("error", problem))
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if platforms and not registration.may_open(platforms.split(",")):
        message = f"JAX_PLATFORMS={platforms} keeps JAX from using weft."
        findings.append(finding("warning", message, "Unset it, or put weft first in it."))
    return {
        "weft": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "python": platform.python_version(),
    }


def _interfaces() -> list[dict[str, Any]]:
    stats = psutil.net_if_stats()
    return [
        {
            "name": name,
            "addresses": list(map(str, own)),
            "up": name in stats and stats[name].isup,
            "mtu": stats[name].mtu if name in stats else None,
            "megabits": (stats[name].speed if name in stats else 0) or None,
        }
        for name, own in network.interfaces().items()
    ]


def _interface(
    chosen: settings.Settings, coordinator: str, findings: list[dict[str, str]]
) -> dict[str, Any]:
    own: list[network.AddressInSubnet] = []
    why = "weft takes the one that reaches JAX's coordinator; give that address to see which"
    try:
        if chosen.interface:
            why = f"WEFT_INTERFACE={chosen.interface}"
            own = network.listed(chosen.interface)
        elif coordinator:
            host, _ = parse_typed(coordinator)
            why = f"the route to {host}"
            own = [ipaddress.ip_interface(network.address_towards(host))]
        if own:
            transports.listen(_native.Endpoint(), own, chosen.ports)
    except (RuntimeError, ValueError) as error:
        findings.append(finding("error", WeftError(error).problem))
    findings += (finding("warning", problem) for problem in network.problems(own))
    first, *others = [_named(str(each.ip)) for each in own] or [_named(None)]
    return {**first, "why": why, "others": others}


def _named(address: str | None) -> dict[str, str | None]:
    names = (each["name"] for each in _interfaces() if address in each["addresses"])
    return {"name": next(names, None), "address": address}


def _shared_memory() -> dict[str, Any]:
    problem = None
    try:
        os.close(memfd.create("weft-probe"))
    except OSError as error:
        problem = f"memfd_create failed: {error.strerror}."
    return {
        "problem": problem,
        "machine": network.machine_id(),
        "dev_shm_bytes": shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
    }


def _open_rdma(chosen: settings.Settings, address: str) -> dict[str, str | None]:
    """As for the first process of this host."""
    endpoint = _native.Endpoint()
    try:
        choice = transports.open_rdma(endpoint, chosen, address, 0)
    except RuntimeError as error:
        return {"choice": None, "why": None, "problem": str(error)}
    return {"choice": choice, "why": endpoint.rdma_reason, "problem": None}


def _rdma(chosen: settings.Settings, address: str) -> dict[str, Any]:
    try:
        ports = _native.describe_rdma_ports(address)
    except RuntimeError as error:
        return {"ports": [], "choice": None, "why": None, "problem": str(error)}
    for port in ports:
        only = dataclasses.replace(chosen, rdma_device=f"{port['device']}:{port['port']}")
        port["problem"] = port["problem"] or _open_rdma(only, address)["problem"]
    return {"ports": ports, **_open_rdma(chosen, address)}


def _limits() -> dict[str, int | None]:
    soft = {name: resource.getrlimit(kind)[0] for name, kind in _LIMITS.items()}
    return {
        **{name: None if n == resource.RLIM_INFINITY else n for name, n in soft.items()},
        "open_files_raised": open_files.highest_limit(),
        "cores": len(os.sched_getaffinity(0)),
    }


def _proxies(findings: list[dict[str, str]]) -> dict[str, str]:
    found = {
        name: hide_credentials(value)
        for name, value in sorted(os.environ.items())
        if name.lower() in _PROXIES + _EXEMPTIONS and value
    }
    if any(name.lower() in _PROXIES for name in found):
        message = "weft never uses a proxy, but JAX's own coordinator connection may."
        fix = "If jax.distributed.initialize hangs, add the coordinator's host to no_proxy."
        findings.append(finding("warning", message, fix))
    return found


def _transports(
    chosen: settings.Settings, report: Report, findings: list[dict[str, str]]
) -> dict[str, dict[str, str | None]]:
    """What would carry collectives to a process on this host, and to one on another."""
    rdma, forced = report["rdma"], chosen.transport
    is_wanted = forced == "auto" and not chosen.tls
    no_memory = report["shared_memory"]["problem"]
    if no_memory and forced in ("auto", "shm"):
        findings.append(finding("error", no_memory, "Set WEFT_TRANSPORT=tcp."))
    if rdma["problem"] and forced == "rdma":
        findings.append(finding("error", f"WEFT_TRANSPORT=rdma, but {rdma['problem']}"))
    elif rdma["problem"] and is_wanted and (rdma["ports"] or chosen.rdma_device):
        findings.append(finding("warning", f"weft would use TCP, since {rdma['problem']}"))
    locked = report["limits"]["locked_memory"]
    if rdma["choice"] and locked is not None and locked < _AMPLE_LOCKED_MEMORY and os.geteuid():
        message = f"Only {size(locked)} of memory may be locked, so RDMA links get smaller rings."
        fix = "Run `ulimit -l unlimited`, or give Docker `--ulimit memlock=-1`."
        findings.append(finding("warning", message, fix))
    if forced != "auto":
        near = far = forced, f"WEFT_TRANSPORT={forced}"
        if forced == "shm":
            far = "none", "WEFT_TRANSPORT=shm allows no other hosts"
    else:
        near = "shm", "for processes of one user in one container; it doesn't fill /dev/shm"
        far = "tcp", rdma["problem"]
        if rdma["choice"]:
            far = "rdma", f"{rdma['choice']} ({rdma['why']}), or TCP to a host that it can't reach"
        if chosen.tls:
            far = "tcp", "WEFT_TLS=on, which RDMA can't carry"
    return {
        "this_host": {"transport": near[0], "why": near[1]},
        "other_hosts": {"transport": far[0], "why": far[1]},
    }
