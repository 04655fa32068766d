"""`/v1/audio/transcriptions`: OpenAI's form in, and its formats of a transcript out."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import RequestError, invalid, quoted
from tokenloom.engine.media.fields import Given, Preprocess
from tokenloom.engine.request import FIELDS, as_request, unknown_field
from tokenloom.engine.validation import boolean, checked_fields
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.parsing import check_model, required
from tokenloom.rayapp.http.responses import (
    DONE,
    error_event,
    error_response,
    json_response,
    open_stream,
    write,
)
from tokenloom.rayapp.http.subtitles import segments_of, subtitles
from tokenloom.rayapp.http.transcriber import Part, Transcriber, parts_of
from tokenloom.rayapp.http.wire import Json, event

ROUTE = "/v1/audio/transcriptions"
FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
# Of a request's fields, those that mean the same for each part of a recording.
REQUEST_FIELDS = (
    "temperature", "seed", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty", "no_repeat_ngram_size", "max_tokens", "beam_width", "length_penalty",
    "early_stopping", "priority", "timeout", "cache_salt", "client_id",
)  # fmt: skip
_TEXTS = ("model", "language", "prompt", "response_format", "cache_salt", "client_id")
# OpenAI's, with the values that ask for nothing more than is done anyway.
_ONLY_IF_IDLE: dict[str, tuple[str, ...]] = {
    "timestamp_granularities": ("segment",),
    "chunking_strategy": ("auto",),
    **dict.fromkeys(
        ("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()
    ),
}
_SLICE = 1 << 18  # of the form, parsed in one turn of the event loop


@dataclass(frozen=True)
class _Call:
    audio: Given
    language: str | None
    hint: str
    format: str
    stream: bool
    return_token_ids: bool
    fields: dict[str, Any]

    @property
    def timed(self) -> bool:
        return self.format not in ("json", "text")


class TranscriptionResponse(Response):
    """No header leaves before the request is known to be valid."""

    def __init__(self, engine: EngineClient, raw: bytes, headers: Headers) -> None:
        super().__init__()
        self._engine, self._raw, self._sent_headers = engine, raw, headers
        self._reader = engine.intake.media.reader
        if self._reader.speech is None:
            message = f"the model {engine.model_name!r} does not take audio"
            raise RequestError("unsupported", "model", message)
        self._speech = self._reader.speech

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(send)
        except RequestError as error:
            response = error_response(error)
        if response is not None:
            await response(scope, receive, send)

    async def _answer(self, send: Send) -> Response | None:
        speech, run = self._speech, asyncio.get_running_loop().run_in_executor
        client_id = self._sent_headers.get("x-request-id") or None
        form = await form_fields(self._raw, self._sent_headers)
        call = _parse(form, self._engine.model_name, client_id)
        language = speech.language(call.language) if call.language else None
        samples = await run(self._reader.threads, self._reader.samples, call.audio)
        whole = Part(0, len(samples))
        parts = await run(
            self._reader.threads, parts_of, samples, whole, speech.rate, speech.window
        )
        fields = call.fields | ({"logprobs": 0} if call.format == "verbose_json" else {})
        transcriber = Transcriber(self._engine, speech, samples, fields)
        language = await transcriber.language(parts) if language is None else language
        opening = speech.opening(
            language, call.hint, call.timed, self._engine.intake.info.max_model_len
        )
        if call.stream:
            await _stream(transcriber, parts, opening, send)
            return None
        if call.timed:
            rules = {"logits_processor": speech.timestamp_rules(len(opening))}
            transcriber = Transcriber(self._engine, speech, samples, fields | rules)
        parts, seconds = await transcriber.whole(parts, opening), len(samples) / speech.rate
        body: Json = {"text": "".join(part.text for part in parts).strip()}
        if call.format == "text":
            return PlainTextResponse(body["text"] + "\n")
        if call.timed:
            silences = await transcriber.silences(parts) if "logprobs" in fields else None
            segments = await run(
                self._reader.threads, segments_of, parts, silences, fields["temperature"], speech
            )
            if call.format != "verbose_json":
                return PlainTextResponse(subtitles(segments, call.format))
            body["text"] = "".join(segment["text"] for segment in segments).strip()
            body |= {"task": "transcribe", "language": speech.languages[language][1]}
            body |= {"duration": seconds, "segments": segments}
        if call.return_token_ids:
            body["token_ids"] = [token for part in parts for token in part.tokens]
        return json_response(body | {"usage": {"type": "duration", "seconds": seconds}})


async def _stream(
    transcriber: Transcriber, parts: list[Part], opening: list[int], send: Send
) -> None:
    text, opened = "", False
    try:
        async with aclosing(transcriber.deltas(parts, opening)) as deltas:
            async for delta in deltas:
                if not opened:
                    await open_stream(send)
                    opened = True
                if delta := delta if text else delta.lstrip():
                    text += delta
                    await write(send, event({"type": "transcript.text.delta", "delta": delta}))
        if any(map(transcriber.overflowed, parts)):
            message = "the text of a part overflowed the context; without stream, it is cut again"
            raise RequestError("context_length_exceeded", "stream", message)
        ending = event({"type": "transcript.text.done", "text": text}) + DONE
    except RequestError as error:
        if not opened:
            raise
        ending = error_event(error)
    if not opened:
        await open_stream(send)
    await write(send, ending, more=False)


async def _form(raw: bytes, headers: Headers) -> list[tuple[str, str | bytes]]:
    async def slices() -> AsyncIterator[bytes]:
        for at in range(0, len(raw), _SLICE):
            yield raw[at : at + _SLICE]
            await asyncio.sleep(0)

    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        message = "the body must be multipart/form-data, with the recording as file"
        raise RequestError("unsupported_media_type", None, message)
    parser = MultiPartParser(headers, slices(), max_files=1, max_fields=64)  # type: ignore[arg-type]
    parser.spool_max_size = len(raw)  # it is in memory already
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise RequestError(
            "invalid_value", None, f"the form is malformed: {quoted(str(error))}"
        ) from None
    return [
        (name, await value.read() if isinstance(value, UploadFile) else value)
        for name, value in form.multi_items()
    ]


async def form_fields(raw: bytes, headers: Headers) -> Json:
    """With numbers and flags as JSON would have them."""
    body: Json = {}
    for key, value in await _form(raw, headers):
        name = key.partition("[")[0]
        if isinstance(value, bytes) != (name == "file"):
            expected = "an uploaded file" if name == "file" else "text"
            raise RequestError("invalid_value", name[:100], f"{quoted(name)} must be {expected}")
        if name in _ONLY_IF_IDLE and value not in _ONLY_IF_IDLE[name]:
            raise RequestError("unsupported", name, f"{name} {quoted(value)} is not supported")
        if name in body and name not in _ONLY_IF_IDLE:
            raise RequestError("conflict", name[:100], f"{quoted(name)} is given twice")
        if value != "":  # a form's way to leave it out
            body[name] = value
        if isinstance(value, str) and name not in _TEXTS:
            with suppress(ValueError, RecursionError):
                body[name] = json.loads(value.lower())
    return body


def _parse(body: Json, model_name: str, client_id: str | None) -> _Call:
    check_model(body, model_name)
    audio = Given("file", "audio", required(body, "file"), Preprocess(), None)
    given = {name: body.pop(name) for name in REQUEST_FIELDS if name in body}
    fields = vars(checked_fields(as_request(given, {"temperature": 0, "client_id": client_id})))
    call = _Call(
        audio, body.pop("language", None), body.pop("prompt", ""),
        body.pop("response_format", "json"), boolean("stream", body.pop("stream", False)),
        boolean("return_token_ids", body.pop("return_token_ids", False)), dict(fields),
    )  # fmt: skip
    for name in body.keys() - {"file", *_ONLY_IF_IDLE}:
        if name not in FIELDS:
            raise unknown_field(name)
        raise RequestError("unsupported", name, f"{name} does not apply to a transcription")
    if call.format not in FORMATS:
        raise invalid("response_format", call.format, " or ".join(map(repr, FORMATS)))
    for name, formats, asked in (
        ("stream", ("json", "text"), call.stream),
        ("timestamp_granularities", ("verbose_json",), "timestamp_granularities" in body),
        ("return_token_ids", ("json", "verbose_json"), call.return_token_ids),
    ):
        if asked and call.format not in formats:
            message = f"{name} needs the response_format {' or '.join(formats)}"
            raise RequestError("conflict", name, message)
    if call.stream and call.return_token_ids:
        raise RequestError("conflict", "return_token_ids", "a stream's events hold only text")
    return call
