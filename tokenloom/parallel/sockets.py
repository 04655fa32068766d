"""Connects the two ends of a channel: by a unix socket on one node, and by TCP between nodes."""

import hmac
import secrets
import selectors
import socket
from dataclasses import dataclass, field

_SECRET_LENGTH = 64
_MOST_STRANGERS = 64  # connections that have not shown the secret yet; the oldest makes way


@dataclass(frozen=True)
class Address:
    """A path in a folder that only its user can enter; or a host, a port and their secret."""

    place: str
    port: int = 0
    secret: str = field(default="", repr=False)

    def connect(self) -> socket.socket:
        if not self.port:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(self.place)
            return connection
        connection = _without_delay(socket.create_connection((self.place, self.port), timeout=30))
        connection.settimeout(None)
        connection.sendall(self.secret.encode())
        return connection


class Listener:
    """Waits for one peer."""

    def __init__(self, listening: socket.socket, address: Address) -> None:
        self._socket, self.address = listening, address

    @classmethod
    def at_path(cls, path: str) -> "Listener":
        return cls(socket.create_server(path, family=socket.AF_UNIX), Address(path))

    @classmethod
    def at_host(cls, host: str) -> "Listener":
        listening, secret = listen_on(host), secrets.token_hex(_SECRET_LENGTH // 2)
        return cls(listening, Address(host, listening.getsockname()[1], secret))

    def accept(self) -> socket.socket:
        with self._socket:
            return self._accept_secret() if self.address.port else self._socket.accept()[0]

    def _accept_secret(self) -> socket.socket:
        """Whatever else connects, a health probe say, is never decoded and holds up nobody."""
        shown: dict[socket.socket, bytes] = {}
        with selectors.DefaultSelector() as selector:

            def forget(connection: socket.socket) -> bytes:
                selector.unregister(connection)
                return shown.pop(connection)

            selector.register(self._socket, selectors.EVENT_READ, self._socket)
            while True:
                if len(shown) > _MOST_STRANGERS:
                    forget(oldest := next(iter(shown)))
                    oldest.close()
                connection = selector.select()[0][0].data
                if connection is self._socket:
                    connection = self._socket.accept()[0]
                    shown[connection] = b""
                    selector.register(connection, selectors.EVENT_READ, connection)
                    continue
                shown[connection] += (more := _read(connection, len(shown[connection])))
                if more and len(shown[connection]) < _SECRET_LENGTH:
                    continue
                if hmac.compare_digest(forget(connection), self.address.secret.encode()):
                    for stranger in shown:
                        stranger.close()
                    return _without_delay(connection)
                connection.close()


def listen_on(host: str) -> socket.socket:
    """On a free port, and on that address alone."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family)


def _read(connection: socket.socket, have: int) -> bytes:
    try:
        return connection.recv(_SECRET_LENGTH - have)
    except OSError:
        return b""


def _without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection
