"""Writes responses and event streams to a connection. Every protocol uses these."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import CANCELLED, RequestError
from tokenloom.engine.results import Result
from tokenloom.rayapp.http.serialization import EVENTS, JSON, Json, listing_in_slices, to_json

DONE = b"data: [DONE]\n\n"
_INLINE_VALUES = 4096
_WRITE_BYTES = 1 << 20  # The server and its proxy copy each message on the event loop.


class LargeResponse(Response):
    """A response whose body may be long, and is therefore written in parts."""

    def __init__(self, body: bytes, media_type: str) -> None:
        super().__init__(body, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await write(send, bytes(self.body), more=False)


def json_response(body: Any) -> Response:
    return Response(to_json(body), media_type=JSON)


async def listing_response(head: Json, key: str, items: Iterator[Json], values: int) -> Response:
    """Answer with `head` and a list of items. If those hold many values, a thread encodes them."""
    if values <= _INLINE_VALUES:
        return Response(listing_in_slices(head, key, items), media_type=JSON)
    return LargeResponse(await asyncio.to_thread(listing_in_slices, head, key, items), JSON)


async def open_stream(
    send: Send, media_type: str = EVENTS, headers: Sequence[tuple[bytes, bytes]] = ()
) -> None:
    """Send the headers of a streamed response."""
    charset = "; charset=utf-8" if media_type == EVENTS else ""
    own = [(b"content-type", (media_type + charset).encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": [*own, *headers]})


async def write(send: Send, body: bytes, more: bool = True) -> None:
    """Send some of a response's body. Long data goes in parts, so that other streams can run."""
    at = 0
    while len(body) - at > _WRITE_BYTES:
        await write(send, body[at : (at := at + _WRITE_BYTES)])
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": body[at:], "more_body": more})


async def whole_results(results: AsyncIterator[tuple[int, Result]]) -> list[Result]:
    """Collect several requests' results in order, and raise the first failure."""
    whole = {}
    async for position, result in results:
        raise_failure(result)
        whole[position] = result
    return [whole[position] for position in sorted(whole)]


def failure_of(result: Result) -> RequestError | None:
    """Return a result's error. A cancellation counts, since OpenAI has no finish reason for it."""
    if result.error is None and any(
        output.finish_reason == "cancelled" for output in result.outputs
    ):
        return RequestError(*CANCELLED)
    return result.error


def raise_failure(result: Result) -> None:
    """Raise a result's error, if it has one."""
    if failure := failure_of(result):
        # Raise a copy. The error itself would form a cycle with its traceback and the result.
        raise RequestError(*failure.args)
