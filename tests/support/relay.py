"""A relay in front of each process's own port, where it can watch and change what passes."""

import collections
import contextlib
import json
import socket
import threading

# Goes before a job's source. Each process then gives the others its relay's port for its own.
PRELUDE = """
    from jax_plugins.weft.job.applicant import Applicant

    def listen_behind_relay(self, *args, listen=Applicant.listen):
        endpoint = listen(self, *args)
        write_note(f"port-{RANK}", self.process.port)
        self.process.port = int(os.environ["WEFT_TEST_RELAY"])
        return endpoint

    Applicant.listen = listen_behind_relay
"""


class Relay:
    """A flow is a connection's number, from 0, and whether the bytes are its caller's."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.env = {"WEFT_TEST_RELAY": self._listener.getsockname()[1]}
        self.seen = collections.defaultdict(bytearray)
        self._flips = {}

    def serve(self, job, rank):
        threading.Thread(target=self._accept, args=[job, rank], daemon=True).start()

    def flip(self, flow, offset, bit):
        """Of the byte that comes so long after those that have passed."""
        self._flips[flow] = len(self.seen[flow]) + offset, bit

    def _accept(self, job, rank):
        with contextlib.suppress(OSError):
            for number in range(1 << 20):
                caller, _ = self._listener.accept()
                port = json.loads((job.folder / f"port-{rank}.note").read_text())
                try:
                    called = socket.create_connection(("127.0.0.1", port))
                except OSError:
                    caller.close()
                    continue
                threading.Thread(target=self._join, args=[number, caller, called]).start()

    def _join(self, number, caller, called):
        with caller, called:
            back = threading.Thread(target=self._pass, args=[(number, False), called, caller])
            back.start()
            self._pass((number, True), caller, called)
            back.join()

    def _pass(self, flow, source, sink):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                start = len(self.seen[flow])
                self.seen[flow] += data
                place, bit = self._flips.get(flow, (-1, 0))
                if 0 <= place - start < len(data):
                    data[place - start] ^= 1 << bit
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
