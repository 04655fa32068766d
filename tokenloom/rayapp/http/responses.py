"""Writes OpenAI's replies, event streams and errors to the connection."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import RequestError
from tokenloom.engine.results import Aux, Result
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.parsing import Call
from tokenloom.rayapp.http.replies import PromptListReply, Reply
from tokenloom.rayapp.http.wire import EVENTS, JSON, Json, event, to_json, to_json_in_slices

DONE = b"data: [DONE]\n\n"
_STATUS = {
    "model_not_found": 404,
    "duplicate_request_id": 409,
    "body_too_large": 413,
    "non_finite_logits": 500,
    "all_tokens_banned": 500,
    "callback_failed": 500,
    "grammar_failed": 500,
    "cancelled": 503,
    "engine_stopped": 503,
}


def json_response(body: Any, status: int = 200) -> Response:
    return Response(to_json(body), status, media_type=JSON)


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or _STATUS.get(error.code, 400)
    return json_response(_error_body(error, status), status)


async def open_stream(send: Send, media_type: str = EVENTS) -> None:
    charset = "; charset=utf-8" if media_type == EVENTS else ""
    headers = [(b"content-type", (media_type + charset).encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def write(send: Send, body: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": body, "more_body": more})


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
            response = error_response(self._call.in_its_words(error))
        await response(scope, receive, send)

    async def _stream(self, deltas: AsyncIterator[Result], send: Send) -> None:
        await open_stream(send)
        async for delta in deltas:
            if failure := _failure(delta):
                ending = event(_error_body(failure, 500))
                break
            body = b"".join(map(event, self._reply.chunks(delta)))
            await send({"type": "http.response.body", "body": body, "more_body": True})
        else:
            usage = event(self._reply.usage_chunk(delta.aux)) if self._call.include_usage else b""
            ending = usage + DONE
        await write(send, ending, more=False)


class PromptListResponse(Response):
    """As `GenerationResponse`, for several prompts: all run or none, and one failure ends all."""

    def __init__(self, engine: EngineClient, call: Call) -> None:
        super().__init__()
        self._engine, self._call, self._reply = engine, call, PromptListReply(call, engine)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        whole: dict[int, Result] = {}
        try:
            async with self._engine.run_all(self._call.requests(), self._call.stream) as results:
                if self._call.stream:
                    await self._stream(results, send)
                    return
                async for position, result in results:
                    if failure := _failure(result):
                        raise failure
                    whole[position] = result
            body = await asyncio.to_thread(lambda: to_json_in_slices(self._reply.whole(whole)))
            response = Response(body, media_type=JSON)
        except RequestError as error:
            response = error_response(self._call.in_its_words(error))
        await response(scope, receive, send)

    async def _stream(self, deltas: AsyncIterator[tuple[int, Result]], send: Send) -> None:
        await open_stream(send)
        counts: dict[int, Aux] = {}
        async for position, delta in deltas:
            if failure := _failure(delta):
                ending = event(_error_body(failure, 500))
                break
            counts[position] = delta.aux
            await write(send, b"".join(map(event, self._reply.chunks(position, delta))))
        else:
            usage = self._reply.usage_chunk(counts.values())
            ending = (event(usage) if self._call.include_usage else b"") + DONE
        await write(send, ending, more=False)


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
