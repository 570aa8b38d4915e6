"""Where the other hosts find host 0. Either kind leads to a TCP connection to its launcher."""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import stat
import tempfile
from pathlib import Path

from jax_plugins.weft.launch import network
from jax_plugins.weft.launch.job import LaunchError
from weft_coordinator.address import HostPort, parse_url


@dataclasses.dataclass(frozen=True)
class LeaderInfo:
    """How to reach a leader."""

    endpoints: list[HostPort]
    job_id: str = ""
    """If known in advance, a leader that gives another id is the wrong one."""
    secret: str = dataclasses.field(default="", repr=False)
    """Joins WEFT_TOKEN to make the handshake's key."""


class TcpRendezvous:
    """Host 0 listens on an agreed port."""

    def __init__(self, endpoint: HostPort, secret: str = "") -> None:
        self._endpoint = endpoint
        self.secret = secret

    def __str__(self) -> str:
        return f"tcp://{self._endpoint}"

    def bind(self) -> socket.socket:
        # Not at the address that the name resolves to, which on host 0 itself may be 127.0.1.1.
        host, port = self._endpoint
        host = "127.0.0.1" if host == "localhost" else host
        return network.bind(host if network.is_loopback(host) else "", port)

    def read(self) -> LeaderInfo:
        return LeaderInfo([self._endpoint], secret=self.secret)

    def publish(self, job_id: str, port: int) -> None:
        """The URL already says it all."""

    def withdraw(self, job_id: str) -> None:
        """Nothing was published."""


class FileRendezvous:
    """Host 0 listens on any port, and writes its addresses and a new job id to a shared file.

    A file left by an earlier job is harmless, since no live leader answers to the id in it.
    """

    _MARK = "weft-run rendezvous"

    def __init__(self, path: Path) -> None:
        self._path = path
        self.secret = secrets.token_hex(16)

    def __str__(self) -> str:
        return f"file://{self._path}"

    def bind(self) -> socket.socket:
        return network.bind("", 0)

    def read(self) -> LeaderInfo:
        # Opening the folder makes an NFS client forget that the file wasn't there a moment ago.
        with contextlib.suppress(OSError):
            os.close(os.open(self._path.parent, os.O_RDONLY))
        try:
            if not stat.S_ISREG(self._path.stat().st_mode):
                raise ValueError
            with self._path.open("rb") as file:
                text = file.read(1 << 20)
            if not text:
                raise FileNotFoundError("the file is empty")
            entry = json.loads(text)[self._MARK]
            endpoints = [HostPort(str(host), int(entry["port"])) for host in entry["addresses"]]
            return LeaderInfo(endpoints, str(entry["job"]), str(entry["secret"]))
        except PermissionError:
            raise LaunchError(
                f"cannot read {self._path}. Run weft-run as the same user on every host, and"
                " name a file that no other user's job has."
            ) from None
        except (ValueError, LookupError, TypeError):
            raise LaunchError(
                f"{self._path} exists and is not a rendezvous file. Remove it or name another."
            ) from None

    def publish(self, job_id: str, port: int) -> None:
        addresses = network.own_addresses()
        entry = {"job": job_id, "secret": self.secret, "port": port, "addresses": addresses}
        try:
            # Only its owner can read it, and nobody sees it half written.
            fd, draft = tempfile.mkstemp(dir=self._path.parent, prefix=f".{self._path.name}.")
            try:
                with open(fd, "w") as file:
                    json.dump({self._MARK: entry}, file)
                os.replace(draft, self._path)
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            raise LaunchError(
                f"cannot write {self._path}: {network.describe(error)}. Name a file in a folder"
                " that every host can read and host 0 can write."
            ) from None

    def withdraw(self, job_id: str) -> None:
        with contextlib.suppress(OSError, LaunchError):
            if self.read().job_id == job_id:
                self._path.unlink()


Rendezvous = TcpRendezvous | FileRendezvous


def parse(url: str) -> Rendezvous:
    if url.startswith("file:///"):
        return FileRendezvous(Path(url.removeprefix("file://")))
    with contextlib.suppress(ValueError):
        return TcpRendezvous(parse_url(url, "tcp"))
    raise ValueError(f"{url!r} is not tcp://host:port, tcp://[ipv6]:port or file:///absolute/path")
