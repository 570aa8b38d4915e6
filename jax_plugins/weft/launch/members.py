"""The launchers in a job that has started, as the leader sees them."""

import asyncio
import dataclasses
from typing import Any

from jax_plugins.weft.launch.attempt import Attempt
from jax_plugins.weft.launch.job import Outcome
from jax_plugins.weft.launch.link import Link, Message


@dataclasses.dataclass(frozen=True)
class Member:
    name: str
    link: Link
    next_attempt: int = 0
    """Above 0 if it has been in the job before, under this leader or another."""
    running: Attempt | None = None
    """The attempt whose processes it kept running while it had no leader."""


class Ended(Exception):
    """A host has ended the job or, with no outcome, host 0 is leaving it to the others."""

    def __init__(self, outcome: Outcome | None) -> None:
        self.outcome = outcome


class Members:
    """`present` changes only in `receive`, so it agrees with the messages seen so far."""

    def __init__(self) -> None:
        self.present: dict[int, Member] = {}
        self._inbox: asyncio.Queue[tuple[int, Message, Member | None]] = asyncio.Queue()

    @property
    def has_mail(self) -> bool:
        return not self._inbox.empty()

    def post(self, index: int, message: Message) -> None:
        self._inbox.put_nowait((index, message, None))

    def post_arrival(self, index: int, member: Member) -> None:
        self._inbox.put_nowait((index, {"kind": "arrived"}, member))

    async def receive(self) -> tuple[int, Message]:
        """The next message from a host, or `arrived` or `gone {outcome}` about one."""
        index, message, newcomer = await self._inbox.get()
        if newcomer:
            self.present[index] = newcomer
        elif message["kind"] == "end":
            raise Ended(Outcome(**message["outcome"]))
        elif message["kind"] == "gone":
            del self.present[index]
            if index == 0:
                raise Ended(None)
        return index, message

    def send(self, index: int, kind: str, /, **fields: Any) -> None:
        if member := self.present.get(index):
            member.link.send(kind, **fields)

    def broadcast(self, kind: str, **fields: Any) -> None:
        for member in self.present.values():
            member.link.send(kind, **fields)
