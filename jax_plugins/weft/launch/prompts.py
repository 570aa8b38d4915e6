"""The launcher's side of `stdin`: shows a process's prompts, and its debugger even if it is hidden.

The process sends one of these words, and writes nothing until it has a reply. So each takes
effect at an exact place in its output.

    queued        it is in a debugger, and another process has the turn
    stopped       it is in a debugger, and has the turn
    resumed       it has given up the turn
    starved       its debugger has found the end of stdin
    asking        it waits for input
    answered      it has read some
    unanswered    it has stopped waiting
    background    it wants input, but the terminal is another job's
"""

import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from jax_plugins.weft.launch.pump import Pump


class Prompts:
    """Listens to what is sent to `inlet`, which the caller closes."""

    def __init__(
        self, process: int, pumps: Sequence[Pump], say: Callable[[str], None], *, is_shown: bool
    ) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.inlet = theirs.detach()
        self._who = f"process {process}"
        self._pumps = pumps
        self._say = say
        self._is_shown = is_shown
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with self._channel, suppress(OSError):
            while word := self._channel.recv(64):
                self._handle(word)
                self._channel.send(b"done")

    def _handle(self, word: bytes) -> None:
        match word:
            case b"queued":
                self._say(f"{self._who} has stopped in a debugger too, and waits for its turn")
            case b"stopped":
                for pump in self._pumps:
                    pump.show(True)
                self._say(f"{self._who} has stopped in a debugger, and gets what you type")
            case b"resumed":
                for pump in self._pumps:
                    pump.show(self._is_shown)
            case b"starved":
                for pump in self._pumps:
                    pump.show(True)
                self._say(
                    f"{self._who}'s debugger quits, since weft-run's stdin has no more input. Run"
                    " weft-run in a terminal, or set PYTHONBREAKPOINT=0 to skip breakpoint()."
                )
            case b"background":
                self._handle(b"unanswered")
                self._say(f"{self._who} wants input from the terminal, and waits for `fg`")
            case b"asking":
                for pump in self._pumps:
                    pump.ask()
            case b"answered" | b"unanswered":
                for pump in self._pumps:
                    pump.stop_asking(answered=word == b"answered")
