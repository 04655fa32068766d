"""`/v1/audio/transcriptions`: runs a transcription, and writes it in OpenAI's formats."""

import asyncio
import html
import math
import secrets
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import CANCELLED, RequestError
from tokenloom.engine.frontend.async_llm import WAITED, AsyncLLM
from tokenloom.engine.frontend.input_processor import RequestGroups
from tokenloom.engine.multimodal.whisper import TICK_SECONDS, WhisperProcessor
from tokenloom.rayapp.http.directory import check_model
from tokenloom.rayapp.http.errors import OPENAI_ERRORS
from tokenloom.rayapp.http.generation import client_id_in
from tokenloom.rayapp.http.protocols.openai.completion_writers import token_entry
from tokenloom.rayapp.http.protocols.openai.transcriber import Part, Transcriber
from tokenloom.rayapp.http.protocols.openai.transcription_form import (
    Transcription,
    TranscriptionRequest,
    form_fields,
    parse_transcription,
)
from tokenloom.rayapp.http.routing import ModelRoutes
from tokenloom.rayapp.http.serialization import (
    EVENTS,
    FORM,
    JSON,
    Json,
    event,
    events_in_slices,
    json_in_slices,
)
from tokenloom.rayapp.http.streaming import DONE, LargeResponse, open_stream, write

T = TypeVar("T")
routes = ModelRoutes()


class Transcript(Struct):
    """The text of a recording, or in a stream the next `delta` of it."""

    text: str | UnsetType = UNSET
    delta: str | UnsetType = UNSET


@routes.post(
    "/v1/audio/transcriptions",
    TranscriptionRequest,
    {JSON: Transcript, EVENTS: Transcript, "text/plain": str},
    accepts=(FORM,),
)
async def create_transcription(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Transcribe a recording."""
    raw, headers = await http.body(), http.headers
    arrival = time.monotonic() - WAITED.get()
    if (speech := engine.input_processor.media.loader.speech) is None:
        check_model({}, engine)  # A tenant that may not use the model is not told its name.
        message = f"the model {engine.model_name!r} does not take audio"
        raise RequestError("unsupported", "model", message)
    fields = await form_fields(raw, headers)
    call = await asyncio.to_thread(parse_transcription, fields, engine, client_id_in(headers))
    return _TranscriptionResponse(engine, speech, call, arrival)


class _TranscriptionResponse(Response):
    """Runs a transcription while its connection lasts. No header is sent until it is valid."""

    def __init__(
        self, engine: AsyncLLM, speech: WhisperProcessor, call: Transcription, arrival: float
    ) -> None:
        super().__init__()
        self._engine, self._speech, self._call, self._arrival = engine, speech, call, arrival
        self._id = call.request.request_id or secrets.token_hex(16)
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine, call = self._engine, self._call
        try:
            async with _as_one_request(
                engine.input_processor.groups, self._id, call.request.timeout, self._arrival
            ) as new_id:
                samples = await self._on_a_thread(
                    engine.input_processor.media.loader.samples, call.audio
                )
                transcriber = Transcriber(engine, self._speech, samples, call, new_id)
                parts = await self._on_a_thread(transcriber.split)
                await transcriber.prepare(parts)
                if call.stream:
                    ending = await self._stream(transcriber, parts, send)
                else:
                    response = await self._whole(transcriber, parts)
        except RequestError as error:
            if not self._streaming:
                return await OPENAI_ERRORS.response(error)(scope, receive, send)
            ending = OPENAI_ERRORS.event(error)
        if call.stream:
            await self._write(send, ending, more=False)
        else:
            await response(scope, receive, send)

    async def _whole(self, transcriber: Transcriber, parts: list[Part]) -> Response:
        call, seconds = self._call, transcriber.seconds
        parts = await transcriber.whole(parts)
        body: Json = {"text": "".join(part.text for part in parts).strip()}
        if call.format == "text":
            return PlainTextResponse(body["text"] + "\n")
        if call.timed:
            no_speech = (
                await transcriber.no_speech_logprobs(parts)
                if call.format == "verbose_json"
                else None
            )
            segments = await self._on_a_thread(
                segments_of, parts, no_speech, call.request.temperature, self._speech
            )
            if call.format != "verbose_json":
                return PlainTextResponse(subtitles(segments, call.format))
            body["text"] = "".join(segment["text"] for segment in segments).strip()
            body |= {"task": "transcribe", "language": transcriber.language}
            body |= {"duration": seconds, "segments": segments}
        body |= await self._on_a_thread(self._optional_fields, parts)
        body["usage"] = {"type": "duration", "seconds": seconds}
        return LargeResponse(await self._on_a_thread(json_in_slices, body), JSON)

    async def _stream(self, transcriber: Transcriber, parts: list[Part], send: Send) -> bytes:
        """Stream the text, and return the final events for the caller to write."""
        text = ""
        async with aclosing(transcriber.deltas(parts)) as deltas:
            async for delta in deltas:
                text += (delta := delta if text else delta.lstrip())
                chunk = {"type": "transcript.text.delta", "delta": delta}
                await self._write(send, event(chunk) if delta else b"")
        if any(map(transcriber.overflowed, parts)):
            message = "the text of a part overflowed the context; without stream, it is cut again"
            raise RequestError("context_length_exceeded", "stream", message)
        done = {"type": "transcript.text.done", "text": text}
        done |= await self._on_a_thread(self._optional_fields, parts)
        return await self._on_a_thread(events_in_slices, [done]) + DONE

    def _optional_fields(self, parts: list[Part]) -> Json:
        """Return the fields that only some requests ask for, such as logprobs."""
        request, spell, body = self._call.request, self._engine.tokenizer.token_bytes, Json()
        if self._call.return_token_ids:
            body["token_ids"] = [token for part in parts for token in part.tokens]
        if request.logprobs is not None:
            body["logprobs"] = (  # Each entry is freed as soon as it is encoded.
                token_entry(spell(token), logprob)
                | {"top_logprobs": [token_entry(spell(id_), value) for id_, value in top.items()]}
                for part in parts
                # A part whose end was run again has more logprobs than tokens.
                for token, logprob, top in zip(part.tokens, part.logprobs, part.tops, strict=False)
            )
        if request.keep_cache:  # The client needs the id to release the cache.
            body["request_id"] = self._id
        return body

    async def _write(self, send: Send, body: bytes, more: bool = True) -> None:
        if not self._streaming:
            await open_stream(send)
            self._streaming = True
        if body:
            await write(send, body, more)

    async def _on_a_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        threads = self._engine.input_processor.media.loader.threads
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)


@asynccontextmanager
async def _as_one_request(
    groups: RequestGroups, request_id: str, timeout: float | None, arrival: float
) -> AsyncIterator[Callable[[], str]]:
    """Let one request id and one timeout cover all of the engine requests in the block.

    It yields a function that makes their ids. A cancel or the timeout ends the block wherever it
    waits.
    """
    left = None if timeout is None else arrival + timeout - time.monotonic()
    deadline, cancelled = asyncio.timeout(left), False

    def cancel() -> None:
        nonlocal cancelled
        if not deadline.expired():
            cancelled = True
            deadline.reschedule(0)

    try:
        async with deadline:
            with groups.opened(request_id, cancel) as new_id:
                yield new_id
    except TimeoutError:
        if not deadline.expired():
            raise
    if cancelled:
        raise RequestError(*CANCELLED)
    if deadline.expired():
        raise RequestError(
            "timeout", "timeout", f"the request's timeout of {timeout:g} s has passed"
        )


def segments_of(
    parts: list[Part], no_speech: list[float] | None, temperature: float, speech: WhisperProcessor
) -> list[Json]:
    """Return the timed segments, as `verbose_json` has them.

    As in Whisper's own code, a segment's confidence figures are those of its whole part.
    """
    segments: list[Json] = []
    for index, part in enumerate(parts):
        offset, text = part.start / speech.rate, part.text.encode()
        figures = {
            "temperature": temperature,
            "avg_logprob": sum(part.logprobs) / max(len(part.logprobs), 1),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": math.exp(no_speech[index]) if no_speech else 0.0,
        }
        for start, end, tokens in _spans(part, speech):
            if (words := speech.text(tokens)).strip():
                times = {"start": round(offset + start, 3), "end": round(offset + end, 3)}
                place = {"id": len(segments), "seek": round(offset * 100), **times}
                segments.append(place | {"text": words, "tokens": tokens} | figures)
    return segments


def subtitles(segments: list[Json], kind: str) -> str:
    """Format segments as subtitles. `kind` is `srt` or `vtt`."""
    cues = ["WEBVTT\n\n"] if kind == "vtt" else []
    for number, segment in enumerate(segments, 1):
        times = f"{_clock(segment['start'])} --> {_clock(segment['end'])}"
        # An arrow or a blank line in the text would end the cue.
        text = " ".join(segment["text"].replace("-->", "->").split())
        if kind == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times.replace('.', ',')}\n{text}\n\n")
    return "".join(cues)


def _spans(part: Part, speech: WhisperProcessor) -> Iterator[tuple[float, float, list[int]]]:
    """Yield the start, end and tokens between each pair of timestamps.

    Times are seconds from the part's start. Text that no timestamp closes lasts to the part's end.
    """
    end_token, zero = speech.token("endoftext"), speech.first_timestamp
    start, length, tokens = 0.0, part.size / speech.rate, list[int]()
    for token in part.tokens:
        if token >= zero:
            time = min((token - zero) * TICK_SECONDS, length)
            yield start, time, tokens
            start, tokens = time, []
        elif token < end_token:
            tokens.append(token)
    yield start, length, tokens


def _clock(seconds: float) -> str:
    """Format seconds as HH:MM:SS.mmm."""
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}.{thousandths:03}"
