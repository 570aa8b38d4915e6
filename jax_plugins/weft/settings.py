"""The `WEFT_*` environment variables. docs/settings.md describes each."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax_plugins.weft.drivers.options import OptionValue, parse_options
from jax_plugins.weft.errors import WeftError
from weft_coordinator import address
from weft_coordinator.environment import given, switch

MAX_LOCAL_DEVICES = 1024
MAX_CONNECTIONS = 16  # kMostConnections, in plugin/transport/tcp/striped.h.
MAX_TIMEOUT = 365 * 24 * 3600.0
LOG_LEVELS = ("debug", "info", "warning", "error")
# weft-run tells its processes their place through the first; the second is for test suites.
_OTHER_PREFIXES = ("WEFT_RUN_", "WEFT_TEST_")
_ABBREVIATIONS = {
    "WEFT_RDMA_TC": "WEFT_RDMA_TRAFFIC_CLASS",
    "WEFT_RDMA_SL": "WEFT_RDMA_SERVICE_LEVEL",
}


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _choice(*choices: str) -> Callable[[str], str]:
    return lambda text: choices[choices.index(text.lower())]


def _count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        _require(1 <= int(text) <= most)
        return int(text)

    return parse


def _seconds(text: str) -> float:
    _require(0 < float(text) <= MAX_TIMEOUT)
    return float(text)


def _ports(text: str) -> tuple[int, int]:
    first, dash, last = text.replace(":", "-").partition("-")
    ports = int(first), int(last if dash else first)
    _require(1 <= ports[0] <= ports[1] <= 65535)
    return ports


def _address(text: str) -> str:
    address.parse(text)
    return text


def _rdma_device(text: str) -> str:
    _require(re.fullmatch(r"[^\s:]+(:\d{1,3}){0,2}", text))
    return text


def _up_to(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        number = int(text, 16 if text.lower().startswith("0x") else 10)
        _require(0 <= number <= most)
        return number

    return parse


def _partition_key(text: str) -> int:
    key = _up_to(0xFFFF)(text)
    # Keys are written in hexadecimal, so a bare 8001 could be meant either way.
    _require(text.lower().startswith("0x") and key & 0x7FFF)
    return key


def variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError(f"{text!r} is not the name of a variable")
    return text


def _log_level(text: str) -> str:
    return _choice(*LOG_LEVELS)({"warn": "warning", "warnings": "warning"}.get(text.lower(), text))


def _setting(default: Any, parse: Callable[[str], Any], valid: str = "", **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "valid": valid}, **options)


@dataclasses.dataclass(frozen=True)
class Settings:
    """A field for each variable: `timeout` is WEFT_TIMEOUT, and so on."""

    platform: str = _setting("weft", _choice("weft", "driver"), "weft or driver")
    local_devices: int | None = _setting(
        None, _count(MAX_LOCAL_DEVICES), f"a whole number from 1 to {MAX_LOCAL_DEVICES}"
    )
    driver: str | None = _setting(None, str)
    driver_options: Mapping[str, OptionValue] | None = _setting(
        None, parse_options, "key=value,key=value, with lists of integers as [0,1]"
    )
    driver_threads: str = _setting("serial", _choice("one", "serial", "any"), "one, serial or any")
    driver_visible: str | None = _setting(
        None, variable_name, "the name of a variable, such as TT_VISIBLE_DEVICES, with no value"
    )
    transport: str = _setting(
        "auto", _choice("auto", "shm", "tcp", "rdma"), "auto, shm, tcp or rdma"
    )
    interface: str | None = _setting(None, str)
    connections: int | None = _setting(
        None, _count(MAX_CONNECTIONS), f"a whole number from 1 to {MAX_CONNECTIONS}"
    )
    ports: tuple[int, int] = _setting((0, 0), _ports, "a range of ports, such as 41000-41100")
    rdma_device: str = _setting("", _rdma_device, "name[:port[:gid]], such as mlx5_0:1:3")
    rdma_traffic_class: int = _setting(0, _up_to(255), "a whole number from 0 to 255")
    rdma_service_level: int = _setting(0, _up_to(15), "a whole number from 0 to 15")
    rdma_pkey: int | None = _setting(
        None, _partition_key, "a partition key with 0x in front, such as 0x8001"
    )
    checksum: bool = _setting(True, switch, "on or off")
    coordinator: str | None = _setting(None, _address, "host:port, or [IPv6 address]:port")
    token: str | None = _setting(None, str, repr=False)
    tls: bool = _setting(False, switch, "on or off")
    timeout: float = _setting(1800.0, _seconds, "a number of seconds, above 0 and up to a year")
    metrics: str | None = _setting(None, _address, "host:port, such as 0.0.0.0:9400")
    log: str = _setting("warning", _log_level, "debug, info, warning or error")
    dump: Path | None = _setting(None, lambda text: Path(os.path.expanduser(text)))


_FIELDS = {f"WEFT_{field.name.upper()}": field for field in dataclasses.fields(Settings)}
NAMES = tuple(_FIELDS)


def read(environment: Mapping[str, str] = os.environ) -> Settings:
    """Raises WeftError for a bad value."""
    values = {}
    for name, text in given(environment).items():
        if field := _FIELDS.get(name):
            try:
                values[field.name] = field.metadata["parse"](text)
            except ValueError:
                valid = field.metadata["valid"]
                raise WeftError(f"{name}={text!r} is not valid. It must be {valid}.") from None
    return Settings(**values)


def check_tls(chosen: Settings) -> None:
    """Raises WeftError if it is on, and the other settings or this build don't allow that."""
    if not chosen.tls:
        return
    from jax_plugins.weft import _native
    from weft_coordinator import tls

    if not chosen.token:
        raise WeftError(tls.NEEDS_TOKEN)
    if chosen.transport == "rdma":
        raise WeftError(
            "WEFT_TLS=on, but WEFT_TRANSPORT=rdma, and RDMA is not encrypted. Unset "
            "WEFT_TRANSPORT, and hosts will use TCP."
        )
    try:
        _native.load_tls()
    except RuntimeError as error:
        raise WeftError(f"WEFT_TLS=on, but {error}") from None


def is_set(name: str, environment: Mapping[str, str] = os.environ) -> bool:
    return name in given(environment)


def unknown_names(environment: Mapping[str, str] = os.environ) -> list[str]:
    """A message for each WEFT_* variable that is no setting."""
    messages = []
    for name in given(environment):
        if name not in _FIELDS and not name.startswith(_OTHER_PREFIXES):
            meant = _ABBREVIATIONS.get(name, name)
            close = difflib.get_close_matches(meant, NAMES, n=1, cutoff=0.75)
            hint = f" Did you mean {close[0]}?" if close else ""
            messages.append(f"{name} is not a setting.{hint} The settings are {', '.join(NAMES)}.")
    return messages


def local_place(environment: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """This process's index among those that weft-run started on this host, and their number."""
    return (
        int(environment.get("WEFT_RUN_LOCAL_INDEX") or 0),
        int(environment.get("WEFT_RUN_LOCAL_COUNT") or 1),
    )
