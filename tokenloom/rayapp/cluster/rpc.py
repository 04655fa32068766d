"""The caller's end of a replica's internal server (`replica/internal_server.py`)."""

import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import msgpack

from tokenloom.engine.errors import RequestError
from tokenloom.rayapp.cluster.registry import ReplicaInfo
from tokenloom.rayapp.http.serialization import from_msgpack
from tokenloom.rayapp.node_env import KEEPALIVE_PROBES, KEEPALIVE_SECONDS

SECRET_HEADER, WAITED_HEADER = "x-tokenloom-secret", "x-tokenloom-waited"
CALL_HEADER, TENANT_HEADER = "x-tokenloom-call", "x-tokenloom-tenant"
ELSEWHERE = 421  # This status says that nothing was done, and that another replica may be asked.
IDLE_SECONDS = 60  # The caller closes an idle connection. The server waits longer, to avoid a race.
_CONNECT_SECONDS = 10

CallHandler = Callable[[str, dict[str, Any]], Awaitable[Any]]  # It takes a name and arguments.


def new_session() -> aiohttp.ClientSession:
    """Return a pool of connections to internal servers."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=IDLE_SECONDS, socket_factory=_socket_with_keepalive
        ),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        skip_auto_headers=("accept", "content-type"),
    )


async def call(
    session: aiohttp.ClientSession, replica: ReplicaInfo, name: str, arguments: dict[str, Any]
) -> Any:
    """Make a call on one replica. Raise `ConnectionError` if it cannot be reached."""
    try:
        body = msgpack.packb(arguments, default=_as_list)
    except (TypeError, ValueError, OverflowError) as error:
        raise bad_arguments(name, error) from None
    try:
        headers = {SECRET_HEADER: replica.secret, CALL_HEADER: name}
        async with session.post(replica.url, data=body, headers=headers) as response:
            response.raise_for_status()
            reply = from_msgpack(await response.read(), keep_nulls=True)
    except aiohttp.ClientError as error:  # Its text may show the secret, so it is left out.
        raise ConnectionError(type(error).__name__) from None
    if "error" in reply:
        raise RequestError(*reply["error"])
    return reply["value"]


def bad_arguments(name: str, error: Exception) -> RequestError:
    """Return the error for a call whose arguments cannot be bound or sent."""
    return RequestError("invalid_value", None, f"{name}: {ascii(str(error))[1:-1][:200]}")


def _socket_with_keepalive(address_info: aiohttp.AddrInfoType) -> socket.socket:
    """Create a socket with TCP keepalive, so that a call to a node that is cut off ends."""
    sock = socket.socket(*address_info[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, KEEPALIVE_PROBES)
    return sock


def _as_list(value: Any) -> Any:
    """Convert numpy's numbers and arrays for msgpack."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"an argument cannot be {type(value).__name__}, or so large")
    return value.tolist()
