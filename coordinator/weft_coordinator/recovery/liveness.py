"""Decides when a process is gone.

Its heartbeats come from Python, so they stop while it holds the GIL, and a child that it has forked
keeps their connection open when it dies. Its own port does neither, so the coordinator
knocks there when it is in doubt.
"""

import contextlib
import dataclasses
import threading
import time

from weft_coordinator import coordinator_pb2 as pb
from weft_coordinator.job import Refusal
from weft_coordinator.recovery.knocking import Door
from weft_coordinator.recovery.ledger import Ledger
from weft_coordinator.recovery.roster import Roster

_BEATS_A_SECOND = 500
_SHORTEST_INTERVAL = 0.5
# Until it has a port, its heartbeats are all that there is, and imports can hold the GIL for long.
_LEAST_WHILE_STARTING = 30.0
# One whose connection has broken calls again about once a second.
_TO_RECONNECT = 10.0
# A longer gap between sweeps means that the coordinator was itself suspended.
_SUSPENDED = 1.0
_CLOSED = "closed its connection. It probably crashed: see its log."
_CLOSED_OR_CUT = "closed its connection, or the network did. See its log."


@dataclasses.dataclass
class _Contact:
    incarnation: int
    heard: float = dataclasses.field(default_factory=time.monotonic)
    streams: int = 0
    is_knocking: bool = False
    door: Door = dataclasses.field(default_factory=Door)


class Liveness:
    """Call it with the ledger held."""

    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self._ledger, self._roster = ledger, roster
        self._contacts = {
            index: _Contact(member.process.incarnation) for index, member in roster.live().items()
        }
        # Nobody is blamed for silence before this, since the fault may have been the coordinator's.
        self._resumed = self._swept = time.monotonic()

    @property
    def interval(self) -> float:
        """Between a process's heartbeats."""
        return max(_SHORTEST_INTERVAL, self._ledger.record.num_processes / _BEATS_A_SECOND)

    def _contact(self, member: pb.MemberRecord) -> _Contact:
        index, incarnation = member.process.index, member.process.incarnation
        contact = self._contacts.get(index)
        if contact is None or contact.incarnation != incarnation:
            contact = self._contacts[index] = _Contact(incarnation)
        return contact

    def heard(self, member: pb.MemberRecord) -> float:
        return self._contact(member).heard

    def hear(self, member: pb.MemberRecord) -> None:
        self._contact(member).heard = time.monotonic()

    def connect(self, member: pb.MemberRecord) -> None:
        self._contact(member).streams += 1

    def disconnect(self, member: pb.MemberRecord) -> None:
        if not member.live:
            return
        contact, now = self._contact(member), time.monotonic()
        contact.streams -= 1
        if contact.streams:
            return
        was_away = now - self._swept > _SUSPENDED or now - self._resumed < _SUSPENDED
        if member.reachable:
            self.knock(member)
        elif not was_away or not self._ledger.record.formed:
            self._roster.lose(member.process.index, _CLOSED_OR_CUT)

    def knock(self, member: pb.MemberRecord) -> None:
        contact = self._contact(member)
        if contact.is_knocking or not member.process.port:
            return

        def run(address: str, port: int) -> None:
            is_running = contact.door.knock(address, port)
            with contextlib.suppress(Refusal), self._ledger.held():
                contact.is_knocking = False
                if member.live and is_running:
                    self.hear(member)
                    if not member.reachable:
                        member.reachable = True
                        self._roster.members.save(member.process.index)
                elif member.live and member.reachable and is_running is not None:
                    self._roster.lose(member.process.index, _CLOSED)

        place = member.process.address, member.process.port
        with contextlib.suppress(RuntimeError):  # With no thread to be had, the next sweep tries.
            threading.Thread(target=run, args=place, name="weft-knock", daemon=True).start()
            contact.is_knocking = True

    def _quiet_for(self) -> float:
        """How long it is since any of those that make up the job was heard."""
        members = self._roster.admitted() or self._roster.live()
        return time.monotonic() - max(map(self.heard, members.values()), default=0)

    def is_in_touch(self) -> bool:
        return self._quiet_for() < 3 * self.interval

    def is_deserted(self) -> bool:
        """Whether all of them have been silent for too long."""
        limits = [self._limit(member) for member in self._roster.live().values()]
        return bool(limits) and self._quiet_for() > max(limits)

    def _limit(self, member: pb.MemberRecord) -> float:
        least = 4 * self.interval if member.process.port else _LEAST_WHILE_STARTING
        if not self._contact(member).streams:
            return _TO_RECONNECT
        return max(member.silence_seconds, least)

    def sweep(self) -> None:
        now = time.monotonic()
        if now - self._swept > _SUSPENDED or not self.is_in_touch():
            self._resumed = now
        self._swept = now
        for index, member in self._roster.live().items():
            contact = self._contact(member)
            if now - max(contact.heard, self._resumed) > (limit := self._limit(member)):
                cause = f"was silent for {limit:g} s: it was frozen, or cut off from the network."
                self._roster.lose(index, cause)
            elif (
                now - contact.heard > 2 * self.interval
                or not contact.streams
                or contact.door.is_due
            ):
                self.knock(member)

    def let_go(self) -> None:
        """Of the lifelines to processes that are out of the job."""
        live = {} if self._ledger.record.ending else self._roster.live()
        for index, contact in self._contacts.items():
            if index not in live and not contact.is_knocking:
                contact.door.close()
