"""Unix sockets between a replica's processes, in a folder that only their user can enter."""

import socket

from tokenloom.engine.frames import CODEC
from tokenloom.parallel.channel import Channel

SHORT_TMP = "/tmp"  # whatever TMPDIR says: a socket's path may have only about 100 bytes


def listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(1)
    return listener


def accept(listener: socket.socket) -> Channel:
    """The one peer."""
    with listener:
        return Channel(listener.accept()[0], CODEC)


def connect(path: str) -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return Channel(connection, CODEC)
