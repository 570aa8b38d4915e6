"""The toy with a collective library of its own: the `weft.drivers` entry point `toy-ccl`.

The library stands in for one such as NCCL. It can only add, and only within one machine.
"""

import secrets
import socket
from multiprocessing.connection import Client, Listener
from typing import Any

import numpy as np

import toy_device
from jax_plugins.weft import Communicator, Group


class ToyCommunicator(Communicator):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        hosts = group.exchange(socket.gethostname().encode())
        self.reaches_everyone = len(set(hosts)) == 1
        if not self.reaches_everyone:
            return
        # As with NCCL's unique id, rank 0 makes up a name, and weft takes it to the others.
        name = "\0toy-ccl-" + group.exchange(secrets.token_hex(16).encode())[0].decode()
        key = group.exchange(secrets.token_bytes(32))[0]
        count = len(group.devices)
        listener = Listener(name, backlog=count, authkey=key) if group.rank == 0 else None
        group.exchange(b"")  # Rank 0 now listens.
        if listener is None:
            self.peers = [Client(name, authkey=key)]
            self.peers[0].send(group.rank)
        else:
            with listener:
                callers = [listener.accept() for _ in range(count - 1)]
            self.peers = sorted(callers, key=lambda caller: caller.recv())

    def all_reduce(self, array: Any, reducer: str) -> Any:
        if reducer != "sum" or not self.reaches_everyone:
            return NotImplemented
        # A real library would use array.unsafe_buffer_pointer(), and leave the data on the device.
        total = np.asarray(array)
        if self.group.rank == 0:
            total = sum((peer.recv() for peer in self.peers), total)
            for peer in self.peers:
                peer.send(total)
        else:
            self.peers[0].send(total)
            total = self.peers[0].recv()
        return self.group.put(total)


library_path = toy_device.library_path
communicator = ToyCommunicator
