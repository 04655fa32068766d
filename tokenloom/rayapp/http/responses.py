"""Writes replies, event streams and errors to the connection."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import RequestError
from tokenloom.engine.results import Result
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.parsing import Call
from tokenloom.rayapp.http.replies import Json, Reply

_STATUS = {
    "model_not_found": 404,
    "duplicate_request_id": 409,
    "body_too_large": 413,
    "non_finite_logits": 500,
    "cancelled": 503,
    "engine_stopped": 503,
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
# ASCII only: some clients split lines at Unicode's separators too.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or _STATUS.get(error.code, 400)
    return json_response(_error_body(error, status), status)


class GenerationResponse(Response):
    """Runs the request for as long as the connection lasts. No header leaves before it is valid."""

    def __init__(self, engine: EngineClient, call: Call, reply: Reply) -> None:
        super().__init__()
        self._engine, self._call, self._reply = engine, call, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._engine.run(self._call.request, self._call.stream) as results:
                if self._call.stream:
                    await self._stream(results, send)
                    return
                result = await anext(results)
            if failure := _failure(result):
                raise failure
            if self._call.request.logprobs is None:
                response = json_response(self._reply.whole(result))
            else:  # naming every alternative of a long output takes long enough to stall streams
                response = json_response(await asyncio.to_thread(self._reply.whole, result))
        except RequestError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, deltas: AsyncIterator[Result], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        async for delta in deltas:
            if failure := _failure(delta):
                ending = _event(_error_body(failure, 500))
                break
            body = b"".join(map(_event, self._reply.chunks(delta)))
            await send({"type": "http.response.body", "body": body, "more_body": True})
        else:
            usage = _event(self._reply.usage_chunk(delta.aux)) if self._call.include_usage else b""
            ending = usage + b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": ending, "more_body": False})


def _event(body: Json) -> bytes:
    return f"data: {_encode(body)}\n\n".encode()


def _failure(result: Result) -> RequestError | None:
    """OpenAI has no finish reason for an answer that was cut short, so that is an error."""
    if result.error is None and any(
        output.finish_reason == "cancelled" for output in result.outputs
    ):
        return RequestError("cancelled", None, "the request was cancelled")
    return result.error


def _error_body(error: RequestError, status: int) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    }
