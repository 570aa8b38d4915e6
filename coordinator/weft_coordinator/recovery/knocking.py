"""Finds out from its own port whether a process is running. Nothing is ever sent there.

A native thread hangs up at once on a caller that has nothing to say. A port that refuses has lost
its process, unless a firewall is answering for it. So a silent connection is also left open, as a
lifeline: a death closes that in good order, which no firewall does.
"""

import contextlib
import socket
import time

_KNOCK_SECONDS = 1.0
# A process drops a silent caller after 30 s.
_LIFELINE_SECONDS = 20.0


class Door:
    """One thread at a time may knock."""

    def __init__(self) -> None:
        self._lifeline: socket.socket | None = None
        self._is_cut = False
        self._renew_at = float("inf")

    @property
    def is_due(self) -> bool:
        """For a knock, which brings a new lifeline."""
        return time.monotonic() > self._renew_at

    def knock(self, address: str, port: int) -> bool | None:
        """Whether the process is running, or None if there is no telling."""
        try:
            with contextlib.ExitStack() as cleanup:
                # In this order, so that an answer shows that the first has been accepted.
                lifeline, connection = (
                    cleanup.enter_context(socket.create_connection((address, port), _KNOCK_SECONDS))
                    for _ in range(2)
                )
                connection.shutdown(socket.SHUT_WR)
                if connection.recv(1):
                    return None
                self.close()
                self._lifeline, self._is_cut = lifeline.dup(), False
                self._renew_at = time.monotonic() + _LIFELINE_SECONDS
                return True
        except ConnectionError:
            return False if self._has_died() else None
        except (OSError, OverflowError, UnicodeError):
            return None

    def _has_died(self) -> bool:
        if (lifeline := self._lifeline) is None:
            return True
        try:
            return not self._is_cut and lifeline.recv(1) == b""
        except ConnectionError:
            self._is_cut = True  # The kernel says so only once.
        except OSError:
            pass
        return False

    def close(self) -> None:
        lifeline, self._lifeline, self._renew_at = self._lifeline, None, float("inf")
        if lifeline:
            lifeline.close()

    __del__ = close
