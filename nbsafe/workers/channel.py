"""The line between the kernel and one worker. It carries messages, and with them descriptors or handles.

Each side holds one end of a socket pair or an anonymous duplex pipe, so there is nothing to connect to.
"""

from __future__ import annotations

import errno
import os
import pickle
import socket
import sys
import time
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

_DESCRIPTORS_AT_ONCE = 64
_SECONDS_FOR_ROOM = 300
_NO_ROOM = (errno.EMSGSIZE, errno.ENOBUFS, errno.ETOOMANYREFS)
# In a worker: those that came with the latest message.
received: list[int] = []


class Passed:
    """Stands for a descriptor in a job's pickle, as multiprocessing's `DupFd` does."""

    def __init__(self, position: int) -> None:
        self._position = position

    def detach(self) -> int:
        return received[self._position]


def send(line: Any, message: object, descriptors: Sequence[int] = ()) -> None:
    line.send_bytes(pickle.dumps((message, len(descriptors))))
    if sys.platform != "win32" and descriptors:
        with _as_socket(line) as carrier:
            for start in range(0, len(descriptors), _DESCRIPTORS_AT_ONCE):
                _send_descriptors(carrier, descriptors[start : start + _DESCRIPTORS_AT_ONCE])


if sys.platform != "win32":

    def _send_descriptors(carrier: socket.socket, descriptors: Sequence[int]) -> None:
        """Send descriptors, and try again while the socket's buffer is full, where macOS fails and Linux waits."""
        deadline = time.monotonic() + _SECONDS_FOR_ROOM
        while True:
            try:
                socket.send_fds(carrier, [b"."], descriptors)
                return
            except OSError as error:
                if error.errno not in _NO_ROOM or time.monotonic() > deadline:
                    raise
            time.sleep(0.005)


def read(line: Any) -> Any:
    """Return the next message, and the number of descriptors that follow it."""
    return pickle.loads(line.recv_bytes())


def receive(line: Any) -> Any:
    """Return a worker's next message, and leave its descriptors in `received`."""
    message, count = read(line)
    received.clear()
    if sys.platform != "win32" and count:
        with _as_socket(line) as carrier:
            for _ in range(0, count, _DESCRIPTORS_AT_ONCE):
                received.extend(socket.recv_fds(carrier, 1, _DESCRIPTORS_AT_ONCE)[1])
        for descriptor in received:
            os.set_inheritable(descriptor, False)
    return message


def open_end(handle: int) -> Any:
    """Open the end that a worker has inherited."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, False)
        return connection.PipeConnection(handle)
    os.set_inheritable(handle, False)
    return connection.Connection(handle)


def _as_socket(line: Any) -> socket.socket:
    carrier = socket.socket(fileno=os.dup(line.fileno()))
    # A default timeout would make the shared description non-blocking.
    carrier.setblocking(True)
    return carrier
