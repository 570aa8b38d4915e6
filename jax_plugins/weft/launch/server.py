"""Where host 0 admits the other hosts.

After the handshake a host sends `join {index, name, terms, next_attempt, running}`. It gets
`waiting {missing}` whenever the roll changes, and then `admitted` or `refused {reason, taken}`. The
job starts when every host has come, or as soon as one comes that is already running it. After that
a launcher is admitted at once, if its index is free or is held by one that doesn't answer.
"""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from typing import cast

from jax_plugins.weft.launch import joining, tls
from jax_plugins.weft.launch.attempt import Attempt
from jax_plugins.weft.launch.console import Console
from jax_plugins.weft.launch.job import JobSpec, LaunchError, Outcome, lost_host
from jax_plugins.weft.launch.link import Link, Message
from jax_plugins.weft.launch.members import Member, Members
from jax_plugins.weft.launch.network import describe
from jax_plugins.weft.launch.rendezvous import Rendezvous

_HANDSHAKE_SECONDS = 10
_MAX_HANDSHAKES = 256
_PING_SECONDS = 3
_REPUBLISH_SECONDS = 2


class RendezvousServer:
    """Fills `members` when the job starts, and posts to it all that happens afterwards."""

    def __init__(
        self,
        job: JobSpec,
        rendezvous: Rendezvous | None,
        console: Console,
        own: Member,
        members: Members,
    ) -> None:
        self._job = job
        self._rendezvous = rendezvous
        self._console = console
        self._members = members
        self._holders: dict[int, Member] = {}
        self._job_id = secrets.token_hex(16)
        self._started = asyncio.Event()
        self._listener: asyncio.Server | None = None
        self._port = 0
        self._republishing: asyncio.Task[None] | None = None
        self._handshakes: list[Link] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._attend(0, own))

    async def gather(self) -> None:
        """Returns once the job can start."""
        if (rendezvous := self._rendezvous) is None:
            await self._started.wait()
            return
        self._port = await self._listen(rendezvous)
        advertising = asyncio.create_task(self._advertise(rendezvous))
        started = asyncio.create_task(self._started.wait())
        try:
            first = asyncio.FIRST_COMPLETED
            await asyncio.wait([advertising, started], timeout=self._job.timeout, return_when=first)
            if advertising.done():
                advertising.result()
            if not self._started.is_set():
                raise joining.never_came(
                    self._job, rendezvous, self._missing(), joining.MISSING_ADVICE
                )
        except LaunchError as error:
            self._tell_others("refused", reason=str(error))
            raise
        finally:
            advertising.cancel()
            started.cancel()

    def close(self) -> None:
        if self._rendezvous:
            self._rendezvous.withdraw(self._job_id)
        if self._listener:
            self._listener.close()
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _tell_others(self, kind: str, **fields: object) -> None:
        for index, member in self._holders.items():
            if index:
                member.link.send(kind, **fields)

    async def _listen(self, rendezvous: Rendezvous) -> int:
        def on_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if self._job.tls:  # The greeting that is on its way is for TLS to read.
                cast(asyncio.Transport, writer.transport).pause_reading()
            link = Link(reader, writer)
            task = self._spawn(self._greet(link, self._job.token + rendezvous.secret))
            task.add_done_callback(lambda _: link.close())

        try:
            sock = rendezvous.bind()
            self._listener = await asyncio.start_server(on_connection, sock=sock)
        except OSError as error:
            raise LaunchError(
                f"host 0 cannot listen for {rendezvous}: {describe(error)}. Check that no other"
                " host has --host-index 0 and no other job uses that port."
            ) from None
        return int(sock.getsockname()[1])

    async def _advertise(self, rendezvous: Rendezvous) -> None:
        """Keeps the rendezvous leading here, and raises if it leads to another live leader."""
        while True:
            try:
                info = rendezvous.read()
                if info.job_id != self._job_id:
                    link, hello = await joining.find_leader(info, self._job)
                    link.close()
                    if hello.get("job") != self._job_id:
                        raise LaunchError(
                            f"{rendezvous} already has a host 0, at {link.peer_address}. Give each"
                            " host its own --host-index, and each job its own --rendezvous."
                        )
            except OSError:
                rendezvous.publish(self._job_id, self._port)
            await asyncio.sleep(1)

    async def _republish(self, rendezvous: Rendezvous) -> None:
        """A host that was cut off takes this one for dead, and withdraws it on its way out."""
        while self._missing():
            with suppress(LaunchError):
                try:
                    rendezvous.read()
                except OSError:
                    rendezvous.publish(self._job_id, self._port)
            await asyncio.sleep(_REPUBLISH_SECONDS)

    async def _greet(self, link: Link, key: str) -> None:
        # Silent connections can neither use up our files nor keep a real host out.
        self._handshakes.append(link)
        if len(self._handshakes) > _MAX_HANDSHAKES:
            self._handshakes[-_MAX_HANDSHAKES - 1].close()
        request = None
        with suppress(OSError):
            link.give_up_after(self._job.max_silence)
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                if self._job.tls:
                    await link.accept_tls(tls.context(self._job.token, server=True))
                if await link.challenge(self._job_id, key):
                    request = await link.receive()
        self._handshakes.remove(link)
        if request is None:
            return
        if request["kind"] == "relink":
            self._relink(link, request)
        else:
            link.mend = link.await_relink
            await self._consider(link, request)

    def _relink(self, fresh: Link, request: Message) -> None:
        for index, member in self._holders.items():
            if index and member.link.id == request.get("link"):
                fresh.send("relinked", received=member.link.received)
                with suppress(OSError):
                    member.link.take_over(fresh, request.get("received"))
                return
        fresh.send("refused")

    async def _consider(self, link: Link, request: Message) -> None:
        name = f"host {request.get('index')} ({request.get('name')}, {link.peer_address})"
        try:
            index, terms = request["index"], dict(request["terms"])
            running = Attempt(**request["running"]) if request["running"] else None
            member = Member(name, link, int(request["next_attempt"]), running)
            objection = self._objection(index, terms)
        except (LookupError, TypeError, ValueError):
            objection = "its request is malformed."
        holder = None if objection else await self._live_holder(index, name)
        if holder:
            objection = f"{holder.name} has that index. Give each its own --host-index."
        if objection:
            link.send("refused", reason=f"{name} was refused: {objection}", taken=bool(holder))
            self._console.say(f"{name} was refused: {objection}")
        else:
            await self._attend(index, member)

    def _objection(self, index: object, terms: dict[str, int]) -> str | None:
        for option, value in self._job.terms.items():
            if terms.get(option) != value:
                return (
                    f"it has {option} {terms.get(option)} and host 0 has {option} {value}."
                    " Give every host the same value."
                )
        if not isinstance(index, int) or not 0 <= index < self._job.hosts:
            return "its --host-index is out of range."
        return None

    async def _live_holder(self, index: int, claimant: str) -> Member | None:
        """Frees the index if its holder is frozen, or is gone and its link doesn't show it yet."""
        while holder := self._holders.get(index):
            answered = index == 0 or await holder.link.ping(_PING_SECONDS)
            if self._holders.get(index) is not holder:
                continue
            if answered:
                return holder
            reason = f"this host did not answer for {_PING_SECONDS} s, so {claimant} took its place"
            if self._started.is_set():
                holder.link.send("end", outcome=Outcome(1, reason).encode())
            else:
                holder.link.send("refused", reason=reason, taken=True)
            self._drop(index, holder, lost_host(holder.name, "it does not answer"))
        return None

    async def _attend(self, index: int, member: Member) -> None:
        self._holders[index] = member
        if self._started.is_set():
            member.link.send("admitted")
            self._members.post_arrival(index, member)
        elif self._missing() and not member.running:
            self._tell_others("waiting", missing=self._missing())
        else:
            self._tell_others("admitted")
            self._members.present.update(self._holders)
            self._started.set()
        try:
            while (message := await member.link.receive())["kind"] != "gone":
                if self._holders.get(index) is member:
                    self._members.post(index, message)
            self._drop(index, member, Outcome(**message["outcome"]))
        except OSError as error:
            self._drop(index, member, lost_host(member.name, describe(error)))
        finally:
            member.link.close()

    def _drop(self, index: int, member: Member, outcome: Outcome) -> None:
        if self._holders.get(index) is not member:
            return
        del self._holders[index]
        member.link.close()
        if not self._started.is_set():
            self._tell_others("waiting", missing=self._missing())
            return
        self._members.post(index, {"kind": "gone", "outcome": outcome.encode()})
        if self._rendezvous and (not self._republishing or self._republishing.done()):
            self._republishing = self._spawn(self._republish(self._rendezvous))

    def _missing(self) -> list[int]:
        return [index for index in range(self._job.hosts) if index not in self._holders]
