"""A small streaming client for an OpenAI-compatible server."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from tokenloom.engine.errors import RequestError


class Server:
    """The client side of one server. Failures are raised as `RequestError`."""

    def __init__(self, url: str) -> None:
        url = url if "://" in url else f"http://{url}"
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"

    @asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        """Open an HTTP session that sends the key in TOKENLOOM_API_KEY, if that is set."""
        connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=30)
        key = os.environ.get("TOKENLOOM_API_KEY", "").strip()
        try:
            async with aiohttp.ClientSession(connector=connector, timeout=patience) as http:
                http.headers.update({"Authorization": f"Bearer {key}"} if key else {})
                yield http
        except aiohttp.ClientError as error:
            raise _failed(f"no answer from {self._base}; is a server running? ({error})") from None

    async def first_model(self) -> str:
        """Return the id of the first model that the server lists."""
        async with self.session() as http, http.get(f"{self._base}/models") as reply:
            await _check(reply)
            try:
                return str((await reply.json(content_type=None))["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise _failed(f"{self._base}/models lists no model that this key may use") from None

    async def chunks(
        self, http: aiohttp.ClientSession, route: str, body: dict[str, Any]
    ) -> AsyncIterator[dict[str, Any]]:
        """Post a streaming request to `/v1/{route}`, and yield each event's JSON."""
        body = {name: value for name, value in body.items() if value is not None}
        async with http.post(f"{self._base}/{route}", json={**body, "stream": True}) as reply:
            await _check(reply)
            async for line in reply.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    chunk = json.loads(data)
                    if "error" in chunk:
                        raise _failed(f"the stream failed: {chunk['error']}")
                    yield chunk


async def _check(reply: aiohttp.ClientResponse) -> None:
    """Raise the server's error message if the reply is not a success."""
    if not reply.ok:
        text = await reply.text(errors="replace")
        try:
            text = json.loads(text)["error"]["message"]
        except (ValueError, LookupError, TypeError):
            text = repr(text[:200])
        raise _failed(f"the server answered {reply.status}: {text}")


def _failed(message: str) -> RequestError:
    return RequestError("server_error", None, message)
