"""The one path from an API's body to its response, for completions, chats, Responses and Messages.

A protocol has a `prepare` function. It translates a body to the engine's `Request`, and returns a
`ResponseWriter` that translates the results back. `GenerationResponse` runs the request between the
two. `tokenloom generate --input` uses the same functions and writers, without a connection.
"""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, TypeAlias, TypeVar

import msgpack
from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import REPLICA_FAULTS, RequestError
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.frontend.journal import Journal
from tokenloom.engine.frontend.request_log import add_to_log
from tokenloom.engine.request import Request
from tokenloom.engine.results import Aux, Result, State
from tokenloom.rayapp.http.bodies import json_fields, run_parser
from tokenloom.rayapp.http.directory import FrontEnd
from tokenloom.rayapp.http.errors import OPENAI_ERRORS, status_of
from tokenloom.rayapp.http.frames import JOURNAL, JOURNAL_HEADER, FrameKind, frame
from tokenloom.rayapp.http.serialization import (
    JSON,
    Json,
    check_json_size,
    event,
    events_in_slices,
    json_in_slices,
)
from tokenloom.rayapp.http.streaming import (
    LargeResponse,
    failure_of,
    json_response,
    open_stream,
    raise_failure,
    write,
)

INLINE_TOKENS = 8192  # A result with more tokens is encoded on a thread.

Writer = TypeVar("Writer", covariant=True)
# Takes a model's front end, a decoded body, which it may change, and the client's id.
Prepare: TypeAlias = Callable[[FrontEnd, Json, str | None], Writer]


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    """A parsed body: the engine's request, and what the client wants of the response."""

    request: Request
    stream: bool
    # The client's names for the engine's fields and their parts, such as `messages[2]`.
    names: Mapping[str, str] = field(default_factory=dict)

    def translate_error(self, error: RequestError) -> RequestError:
        """Reword an engine error so that it names the field that the client sent."""
        ours = path = error.field or ""
        while path and path not in self.names:
            path = path[: max(path.rfind("."), path.rfind("["), 0)]
        if not path:
            return error
        # A plain word, such as "messages", may be part of the sentence.
        message = error.message if ours.isalpha() else error.message.replace(ours, self.names[path])
        return RequestError(error.code, self.names[path], message)


class BodyWriter(Protocol):
    """What it takes to answer a body whole, whether that makes one request or several."""

    def requests(self) -> list[Request]:
        """Return the engine's requests."""

    def response_body(self, results: Sequence[Result]) -> Json:
        """Return the response, given a result for each request."""

    def translate_error(self, error: RequestError) -> RequestError:
        """Reword an engine error in the client's terms."""


class ResponseWriter(ABC):
    """Writes the response to one request in a protocol's form, whole or as events."""

    head: Json  # The response's id and time. To be resumed, it must hold nothing else random.
    errors = OPENAI_ERRORS
    names_events: ClassVar[bool] = False  # Whether an event's `type` is also its name.
    ending: ClassVar[bytes] = b""  # What follows the last event of a stream that did not fail.

    def __init__(self, call: ApiRequest, engine: FrontEnd) -> None:
        self.call, self.model = call, response_model(call.request, engine.model_name)

    @abstractmethod
    def whole(self, result: Result) -> Json:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def events(self, delta: Result) -> list[Json]:
        """Return a stream's events for what is new. The first and last result open and end it."""

    @abstractmethod
    def text_event(self, text: str, reasoning: str | None) -> bytes:
        """Encode more reasoning and text, in a stream that has begun. This is the quick path."""

    @property
    def takes_plain_text(self) -> bool:
        """Whether `text_event` can stand in for `events` when only text or reasoning is new."""
        return True

    def failure_events(self, error: RequestError) -> list[Json]:
        """Return the events that end a stream that has failed."""
        return [self.errors.body(error, status_of(error))]

    def encoded(self, events: list[Json]) -> bytes:
        return b"".join([event(body, self.names_events) for body in events])

    def is_long(self, result: Result) -> bool:
        """Return whether writing the result would hold up the event loop."""
        # A stream's last events may repeat the whole output.
        return result.state is not State.RUNNING and result.aux.output_tokens > INLINE_TOKENS

    def check_size(self, answer_bytes: int) -> None:
        """Refuse a request whose answer could be too large."""
        check_json_size(answer_bytes)

    def requests(self) -> list[Request]:
        return [self.call.request]

    def response_body(self, results: Sequence[Result]) -> Json:
        return self.whole(*results)

    def translate_error(self, error: RequestError) -> RequestError:
        return self.call.translate_error(error)


class GenerationResponse(Response):
    """Runs a request for as long as its connection lasts. No header is sent until it is valid."""

    def __init__(self, engine: AsyncLLM, writer: ResponseWriter) -> None:
        super().__init__()
        self._engine, self._writer = engine, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._run(scope, send)
        except RequestError as error:
            response = self._writer.errors.response(self._writer.translate_error(error))
        if response:
            await response(scope, receive, send)

    async def _run(self, scope: Scope, send: Send) -> Response | None:
        """Send the stream, or else return the whole response."""

        def send_text(text: str, reasoning: str | None) -> Awaitable[None]:
            body = writer.text_event(text, reasoning)
            return write(
                send, frame(FrameKind.MORE, journal.entry(None), body) if journal else body
            )

        writer, call = self._writer, self._writer.call
        # Behind a gateway, a stream goes in frames, so that another replica can resume it.
        journal = Journal(writer, scope[JOURNAL]) if call.stream and JOURNAL in scope else None
        # The quick path: between its first and last chunk, a plain text stream builds no `Result`.
        on_text = send_text if call.stream and writer.takes_plain_text else None
        async with self._engine.run(
            call.request, call.stream, writer.check_size, on_text, journal=journal
        ) as results:
            if journal:
                await self._stream_in_frames(results, send, journal)
                return None
            if call.stream:
                await self._stream(results, send)
                return None
            result = await anext(results)
        raise_failure(result)
        if writer.is_long(result):
            return await response_on_a_thread(lambda: writer.whole(result))
        return json_response(writer.whole(result))

    async def _stream(self, deltas: AsyncIterator[Result], send: Send) -> None:
        await open_stream(send)
        async for delta in deltas:
            await write(send, await self._encoded(delta), more=delta.state is State.RUNNING)

    async def _stream_in_frames(
        self, deltas: AsyncIterator[Result], send: Send, journal: Journal
    ) -> None:
        await open_stream(send, headers=[(JOURNAL_HEADER.encode(), b"")])
        try:
            async for delta in deltas:
                if delta.error and delta.error.code in REPLICA_FAULTS:
                    raise_failure(delta)
                entry, more = journal.entry(delta), delta.state is State.RUNNING
                body = await self._encoded(journal.with_first_usage(delta))
                kind = FrameKind.MORE if more else FrameKind.END
                await write(send, frame(kind, entry, body), more)
        except RequestError as error:
            await write(send, frame(FrameKind.ERROR, msgpack.packb(error.args)), more=False)

    async def _encoded(self, delta: Result) -> bytes:
        writer = self._writer
        if writer.is_long(delta):
            body = await asyncio.to_thread(self._events_in_slices, delta)
        else:
            body = writer.encoded(self._events(delta))
        return body if delta.state is State.RUNNING or failure_of(delta) else body + writer.ending

    def _events(self, delta: Result) -> list[Json]:
        writer = self._writer
        if failure := failure_of(delta):
            return writer.failure_events(writer.translate_error(failure))
        return writer.events(delta)

    def _events_in_slices(self, delta: Result) -> bytes:
        return events_in_slices(self._events(delta), self._writer.names_events)


async def prepared(prepare: Prepare[Writer], engine: AsyncLLM, http: HttpRequest) -> Writer:
    """Read a request's JSON body, and call a protocol's `prepare` on it."""
    raw, client_id = await http.body(), client_id_in(http.headers)
    return await run_parser(lambda: prepare(engine, json_fields(raw), client_id), len(raw))


def client_id_in(headers: Headers) -> str | None:
    """Return the `client_id` for a request whose body gives none."""
    return headers.get("x-request-id") or None


async def response_on_a_thread(body: Callable[[], Json]) -> Response:
    """Build and encode a large JSON response off the event loop."""
    return LargeResponse(await asyncio.to_thread(lambda: json_in_slices(body())), JSON)


def response_model(request: Request, model_name: str) -> str:
    """Return the name that a response gives as `model`: the adapter's, if there is one."""
    return request.lora if isinstance(request.lora, str) else model_name


def prompt_tokens(aux: Aux) -> int:
    """Count a prompt's tokens. A named prefix is among them, since `cached_tokens` includes it."""
    return aux.prefix_tokens + aux.input_tokens


def new_id(prefix: str) -> str:
    """Return an id for the response, which the request's log line gets too."""
    add_to_log(response_id=(response_id := prefix + secrets.token_hex(12)))
    return response_id
