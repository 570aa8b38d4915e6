"""Records the TCP traffic of a host of netns.py. As a script, it is what runs there."""

import collections
import contextlib
import pickle
import select
import socket
import struct
import subprocess
import sys

_ALL_PROTOCOLS, _IPV4, _RCVBUFFORCE = 3, b"\x08\x00", 33


@contextlib.contextmanager
def sniffing(host, interface):
    """Yields a dict that afterwards has the bytes of each (source port, destination port)."""
    flows, pipes = {}, {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*host.prefix, sys.executable, __file__, interface], **pipes) as sniffer:
        assert sniffer.stdout.read(1)
        yield flows
        sniffer.stdin.close()
        flows.update(pickle.load(sniffer.stdout))


def _record(interface):
    flows = collections.defaultdict(bytes)
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.setsockopt(socket.SOL_SOCKET, _RCVBUFFORCE, 64 << 20)
        tap.bind((interface, _ALL_PROTOCOLS))
        print(flush=True)
        while tap in select.select([tap, sys.stdin], [], [])[0]:
            frame = tap.recv(1 << 20)
            if frame[12:14] == _IPV4 and (packet := frame[14:])[9] == socket.IPPROTO_TCP:
                segment = packet[4 * (packet[0] & 15) :]
                if data := segment[4 * (segment[12] >> 4) :]:
                    flows[struct.unpack("!HH", segment[:4])] += data
    pickle.dump(dict(flows), sys.stdout.buffer)


if __name__ == "__main__":
    _record(sys.argv[1])
