"""`/v1/completions` and `/v1/chat/completions`.

`requests.py` turns the body into the engine's `Request`, and `completion_writers.py` turns its
results into OpenAI's objects.
"""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.results import Aux, Result
from tokenloom.rayapp.http.directory import FrontEnd, check_model
from tokenloom.rayapp.http.errors import OPENAI_ERRORS
from tokenloom.rayapp.http.generation import GenerationResponse, prepared, response_on_a_thread
from tokenloom.rayapp.http.openai.completion_types import ChatChunk, ChatCompletion, Completion
from tokenloom.rayapp.http.openai.completion_writers import (
    ChatWriter,
    CompletionWriter,
    PromptListWriter,
)
from tokenloom.rayapp.http.openai.requests import ChatRequest, CompletionRequest, parse_request
from tokenloom.rayapp.http.routing import ModelRoutes
from tokenloom.rayapp.http.serialization import EVENTS, JSON, Json, event, events_in_slices
from tokenloom.rayapp.http.streaming import DONE, failure_of, open_stream, whole_results, write

routes = ModelRoutes()


@routes.post(
    "/v1/completions",
    CompletionRequest,
    {JSON: Completion, EVENTS: Completion},
    example={"prompt": "Once upon"},
)
async def create_completion(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Complete one prompt or several."""
    writer = await prepared(prepare_completion, engine, http)
    if isinstance(writer, PromptListWriter):
        return PromptListResponse(engine, writer)
    return GenerationResponse(engine, writer)


@routes.post(
    "/v1/chat/completions",
    ChatRequest,
    {JSON: ChatCompletion, EVENTS: ChatChunk},
    example={
        "messages": [{"role": "user", "content": "Name a moth."}],
        "max_completion_tokens": 16,
    },
)
async def create_chat_completion(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Answer a chat."""
    return GenerationResponse(engine, await prepared(prepare_chat, engine, http))


def prepare_completion(
    engine: FrontEnd, body: Json, client_id: str | None
) -> CompletionWriter | PromptListWriter:
    check_model(body, engine)
    call = parse_request(body, chat=False, client_id=client_id)
    return PromptListWriter(call, engine) if call.prompts else CompletionWriter(call, engine)


def prepare_chat(engine: FrontEnd, body: Json, client_id: str | None) -> ChatWriter:
    check_model(body, engine)
    return ChatWriter(parse_request(body, chat=True, client_id=client_id), engine)


class PromptListResponse(Response):
    """Runs a completion of several prompts. All start or none does, and one failure ends all."""

    def __init__(self, engine: AsyncLLM, writer: PromptListWriter) -> None:
        super().__init__()
        self._engine, self._writer = engine, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, stream = self._writer, self._writer.call.stream
        try:
            async with self._engine.run_all(
                writer.requests(), stream, writer.check_size
            ) as results:
                if stream:
                    await self._stream(results, send)
                    return
                whole = await whole_results(results)
            response = await response_on_a_thread(lambda: writer.response_body(whole))
        except RequestError as error:
            response = OPENAI_ERRORS.response(writer.translate_error(error))
        await response(scope, receive, send)

    async def _stream(self, deltas: AsyncIterator[tuple[int, Result]], send: Send) -> None:
        await open_stream(send)
        writer, counts = self._writer, dict[int, Aux]()
        async for position, delta in deltas:
            if failure := failure_of(delta):
                ending = OPENAI_ERRORS.event(writer.translate_error(failure))
                break
            counts[position] = delta.aux
            if writer.is_long(delta):
                body = await asyncio.to_thread(self._chunks_in_slices, position, delta)
            else:
                body = b"".join(map(event, writer.chunks(position, delta)))
            await write(send, body)
        else:
            usage = writer.usage_chunk(counts.values())
            ending = (event(usage) if writer.call.include_usage else b"") + DONE
        await write(send, ending, more=False)

    def _chunks_in_slices(self, position: int, delta: Result) -> bytes:
        return events_in_slices(self._writer.chunks(position, delta))
