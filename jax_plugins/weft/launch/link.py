"""A connection between a launcher and the leader: JSON objects, one to a line, inside TLS if
the job has that.

It opens with a handshake in which each side proves that it has the job's key without sending it:

    leader:  hello {protocol, job, nonce}
    host:    proof {mac, nonce}
    leader:  proof {mac}, or refused {reason}

After that, `receive` answers a `ping` with a `pong`. `server`, `leader` and `monitor` describe the
other messages.

If the connection is reset, the host opens another, and each side sends what the other lacks:

    host:    relink {link, received}
    leader:  relinked {received}
"""

import asyncio
import collections
import contextlib
import hmac
import json
import math
import secrets
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from jax_plugins.weft.launch.job import LaunchError
from jax_plugins.weft.launch.network import is_loopback, plain
from weft_coordinator import tls
from weft_coordinator.address import HostPort

PROTOCOL = "weft-run 4"

RELINK_SECONDS = 5
_KEPT_LINES = 4096
_RESETS = ConnectionResetError, ConnectionAbortedError, BrokenPipeError

Message = dict[str, Any]


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.job_id = ""
        """On a host's side, what the leader called itself."""
        self.id = ""
        self.mend: Callable[[], Awaitable[object]] | None = None
        """After a reset, it returns once `take_over` has been called, or raises OSError."""
        self.received = 0
        self._sent = 0
        self._kept: collections.deque[bytes] = collections.deque(maxlen=_KEPT_LINES)
        self._replaced = asyncio.Event()
        self._is_trusted = False
        self._stirred = asyncio.Event()
        ends = (writer.get_extra_info(end) or ("",) for end in ("sockname", "peername"))
        self.local_address, self.peer_address = (plain(end[0]) for end in ends)

    @classmethod
    async def connect(cls, endpoint: HostPort, context: ssl.SSLContext | None = None) -> "Link":
        name = tls.NAME if context else None
        return cls(*await asyncio.open_connection(*endpoint, ssl=context, server_hostname=name))

    @classmethod
    async def pair(cls) -> list["Link"]:
        return [cls(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]

    @property
    def same_machine(self) -> bool:
        return self.local_address == self.peer_address or is_loopback(self.peer_address)

    def send(self, kind: str, **fields: Any) -> None:
        """Never fails: a broken connection shows in `receive`."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        self._kept.append(line)
        self._sent += 1
        if not self._writer.is_closing():
            self._writer.write(line)

    async def receive(self) -> Message:
        """Raises OSError if the connection ends or carries anything but a message."""
        while True:
            try:
                message = await self._read_across_resets()
            finally:
                self._stirred.set()
            if not self._is_trusted or message["kind"] not in ("ping", "pong"):
                return message
            if message["kind"] == "ping":
                self.send("pong")

    @contextlib.contextmanager
    def reading_ahead(self) -> Iterator[Callable[[], Awaitable[Message]]]:
        """Gives a `receive` for a caller that may be busy, while pings are still answered."""
        inbox: asyncio.Queue[Message | OSError] = asyncio.Queue()

        async def read() -> None:
            try:
                while True:
                    inbox.put_nowait(await self.receive())
            except OSError as error:
                inbox.put_nowait(error)

        async def receive() -> Message:
            if isinstance(message := await inbox.get(), OSError):
                raise message
            return message

        reading = asyncio.create_task(read())
        try:
            yield receive
        finally:
            reading.cancel()

    async def ping(self, seconds: float) -> bool:
        """Whether the task that is receiving hears anything in time, if only the link's end."""
        self._stirred.clear()
        self.send("ping")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stirred.wait(), seconds)
        return self._stirred.is_set()

    async def _read_across_resets(self) -> Message:
        while True:
            reader = self._reader
            try:
                message = await self._read()
            except OSError as error:
                if reader is self._reader and not await self._is_mended(error):
                    raise
                continue
            if reader is self._reader:  # Otherwise it will come again.
                self.received += 1
                return message

    async def _is_mended(self, error: OSError) -> bool:
        if self.mend is None or not isinstance(error, _RESETS):
            return False
        self._replaced.clear()
        with contextlib.suppress(OSError):
            async with asyncio.timeout(RELINK_SECONDS):
                await self.mend()
        return self._replaced.is_set()

    async def await_relink(self) -> None:
        """The leader's way to `mend`."""
        await self._replaced.wait()

    def take_over(self, fresh: "Link", received: object) -> None:
        """Swaps connections with `fresh`, and sends all after the first `received` messages."""
        if not isinstance(received, int) or not 0 <= self._sent - received <= len(self._kept):
            raise ConnectionError("messages were lost when the connection was reset")
        self._reader, fresh._reader = fresh._reader, self._reader
        self._writer, fresh._writer = fresh._writer, self._writer
        self._writer.write(b"".join(list(self._kept)[len(self._kept) - (self._sent - received) :]))
        self._replaced.set()

    async def _read(self) -> Message:
        try:
            line = await self._reader.readline()
            if not line:
                raise ConnectionError("the connection closed")
            message = json.loads(line)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict) or "kind" not in message:
            raise ConnectionError("something other than weft-run answered")
        return message

    def give_up_after(self, seconds: float) -> None:
        """Has the kernel break the connection once the peer has been unreachable this long."""
        sock = self._writer.get_extra_info("socket")
        # A probe also shows this side a reset that only the other has seen, in time to relink.
        probe_interval = min(math.ceil(seconds / 6), RELINK_SECONDS // 2)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, math.ceil(seconds * 1000))

    async def accept_tls(self, context: ssl.SSLContext) -> None:
        """The leader's side. Reading must have been paused since the connection was made."""
        await self._writer.start_tls(context)

    def close(self) -> None:
        self.mend = None
        self._writer.close()

    async def challenge(self, job_id: str, key: str) -> bool:
        """The leader's side of the handshake. Returns whether the peer has the key."""
        self.id = nonce = secrets.token_hex(16)
        self.send("hello", protocol=PROTOCOL, job=job_id, nonce=nonce)
        proof = await self.receive()
        nonces = [nonce, proof.get("nonce")]
        if not _proves(proof, _mac(key, "host", nonces)):
            self.send("refused")
            return False
        self.send("proof", mac=_mac(key, "leader", nonces))
        self._is_trusted = True
        return True

    async def answer(self, hello: Message, key: str) -> None:
        """A host's side of the handshake, once it has the leader's `hello`."""
        if hello.get("protocol") != PROTOCOL:
            raise LaunchError(
                f"host 0 ({self.peer_address}) speaks {hello.get('protocol')!r} and this host"
                f" {PROTOCOL!r}. Install the same version of jax-weft on every host."
            )
        nonces = [hello.get("nonce"), secrets.token_hex(16)]
        self.send("proof", mac=_mac(key, "host", nonces), nonce=nonces[1])
        if not _proves(await self.receive(), _mac(key, "leader", nonces)):
            raise LaunchError(
                f"host 0 ({self.peer_address}) and this host have different values of WEFT_TOKEN."
                " Set the same one on every host, and check that --rendezvous is this job's."
            )
        self.job_id, self.id, self._is_trusted = str(hello.get("job")), str(nonces[0]), True


def _mac(key: str, role: str, nonces: list[Any]) -> str:
    secret = key.encode(errors="surrogateescape")
    return hmac.new(secret, json.dumps([role, *nonces]).encode(), "sha256").hexdigest()


def _proves(message: Message, expected: str) -> bool:
    mac = message.get("mac")
    return isinstance(mac, str) and mac.isascii() and hmac.compare_digest(mac, expected)
