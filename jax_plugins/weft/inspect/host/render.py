"""Prints a host's report."""

from typing import Any

from rich.table import Table

from jax_plugins.weft.inspect import display
from jax_plugins.weft.inspect.display import size
from jax_plugins.weft.inspect.host.report import Report


def render(report: Report) -> None:
    console = display.console()
    for table in (_host, _environment, _interfaces, _rdma, _choices):
        if (built := table(report)).row_count:
            console.print(built, "")
    display.print_findings(console, report["findings"])


def _host(report: Report) -> Table:
    limits, memory = report["limits"], report["shared_memory"]
    locked, shm = limits["locked_memory"], memory["dev_shm_bytes"]
    files, raised = limits["open_files"], limits["open_files_raised"]
    rows = [
        ("versions", ", ".join(f"{name} {each}" for name, each in report["versions"].items())),
        ("cores", limits["cores"]),
        ("open files", files if files == raised else f"{files}, which weft raises to {raised}"),
        ("threads", limits["threads"] or "unlimited"),
        ("locked memory", "unlimited" if locked is None else size(locked)),
        ("shared memory", memory["problem"] or "works"),
        ("/dev/shm", "absent" if shm is None else size(shm)),
    ]
    return display.table(f"Host {report['host']}", ["", ""], rows)


def _environment(report: Report) -> Table:
    rows = (report["settings"] | report["proxies"]).items()
    return display.table("Settings and proxies", ["", ""], rows)


def _interfaces(report: Report) -> Table:
    rows = [
        (
            each["name"],
            "up" if each["up"] else "down",
            "\n".join(each["addresses"]) or "none",
            each["mtu"] or "",
            f"{each['megabits']} Mbit/s" if each["megabits"] else "",
        )
        for each in report["interfaces"]
    ]
    return display.table("Interfaces", ["name", "state", "addresses", "MTU", "speed"], rows)


def _rdma(report: Report) -> Table:
    def row(port: dict[str, Any]) -> list[Any]:
        gids = [f"{each['index']}: {each['gid']} ({each['type']})" for each in port["gids"]]
        node = "" if port["numa_node"] is None else f", NUMA node {port['numa_node']}"
        partitions = ", ".join(port["partition_keys"]) or "none"
        return [
            f"{port['device']}:{port['port']}",
            port["state"],
            f"{port['link_layer']}, MTU {port['mtu']}{node}\npartitions {partitions}",
            "\n".join(gids) or "none",
            f"no: {port['problem']}" if port["problem"] else "yes",
        ]

    headers = ["port", "state", "link", "GIDs", "usable"]
    return display.table("RDMA", headers, map(row, report["rdma"]["ports"]))


def _choices(report: Report) -> Table:
    interface, transports = report["interface"], report["transports"]
    name = "\n".join(
        " ".join(filter(None, (each["name"], each["address"]))) or "unknown"
        for each in (interface, *interface["others"])
    )
    rows = [
        ("interface", name, interface["why"]),
        ("to this host", *transports["this_host"].values()),
        ("to other hosts", *transports["other_hosts"].values()),
    ]
    return display.table("What weft would choose", ["", "choice", "why"], rows)
