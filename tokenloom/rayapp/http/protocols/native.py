"""The native routes: `/generate`, which takes a whole `Request`, and vLLM's tokenizer routes."""

import asyncio
from functools import partial

import numpy as np
from msgspec import Struct
from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.frontend.input_processor import validate_request
from tokenloom.engine.request import Request, Trait, as_request, fields_with
from tokenloom.engine.results import Result, plain
from tokenloom.engine.validation import boolean, checked_object
from tokenloom.rayapp.http.bodies import (
    json_body,
    json_fields,
    msgpack_fields,
    required,
    run_parser,
)
from tokenloom.rayapp.http.directory import check_model
from tokenloom.rayapp.http.errors import OPENAI_ERRORS
from tokenloom.rayapp.http.generation import client_id_in
from tokenloom.rayapp.http.routing import Body, ModelChoice, ModelRoutes, Shape
from tokenloom.rayapp.http.serialization import (
    EVENTS,
    JSON,
    MSGPACK,
    Json,
    check_json_size,
    is_msgpack,
    json_in_slices,
    msgpack_in_slices,
    to_json,
    to_msgpack,
    wants_msgpack,
)
from tokenloom.rayapp.http.streaming import DONE, LargeResponse, json_response, open_stream, write

_INLINE_TOKENS = 64  # A result with more, or with an array, is encoded on a thread.
routes = ModelRoutes()


class GenerateRequest(ModelChoice):
    """Every field of a request, with its own default."""

    request_fields = fields_with(Trait.NONE)
    stream: bool | None = None


@routes.post(
    "/generate",
    GenerateRequest,
    dict.fromkeys((JSON, MSGPACK, EVENTS), Result),
    accepts=(JSON, MSGPACK),
    example={"prompt": "Once upon", "max_tokens": 16},
)
async def generate(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Run a request, and return its whole result."""
    raw = await http.body()
    return await run_parser(partial(NativeResponse, engine, raw, http.headers), len(raw))


class NativeResponse(Response):
    """Runs a `/generate` request for as long as its connection lasts.

    A failure after validation is sent as a STOPPED result with its tokens, as `LLM` returns it.
    """

    def __init__(self, engine: AsyncLLM, raw: bytes, headers: Headers) -> None:
        super().__init__()
        sent_msgpack = is_msgpack(headers.get("content-type", ""))
        body = (msgpack_fields if sent_msgpack else json_fields)(raw)
        check_model(body, engine)
        self._engine = engine
        self._msgpack = wants_msgpack(headers.get("accept", ""), sent_msgpack)
        self._stream = boolean("stream", body.pop("stream", False))
        self._request = as_request(body, {"client_id": client_id_in(headers)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response
        check_size = None if self._msgpack else check_json_size
        try:
            async with self._engine.run(self._request, self._stream, check_size) as results:
                if self._stream:
                    await open_stream(send, MSGPACK if self._msgpack else EVENTS)
                    async for delta in results:
                        body = await self._encoded(delta)
                        if not self._msgpack:
                            body = b"".join((b"data: ", body, b"\n\n"))
                        await write(send, body)
                    await write(send, b"" if self._msgpack else DONE, more=False)
                    return
                result = await anext(results)
            media_type = MSGPACK if self._msgpack else JSON
            response = LargeResponse(await self._encoded(result), media_type)
        except RequestError as error:
            response = OPENAI_ERRORS.response(error)
        await response(scope, receive, send)

    async def _encoded(self, result: Result) -> bytes:
        if _is_small(result):
            return encode_result(result, self._msgpack, in_slices=False)
        return await asyncio.to_thread(encode_result, result, self._msgpack, in_slices=True)


def encode_result(result: Result, as_msgpack: bool, in_slices: bool) -> bytes:
    """Encode a result as JSON or msgpack. Use `in_slices` for a large one, on a thread."""
    # Token ids as keys become text, as in JSON, since msgpack's readers refuse others by default.
    body = plain(result, lambda array: array, str)
    if in_slices:
        return (msgpack_in_slices if as_msgpack else json_in_slices)(body)
    return to_msgpack(body) if as_msgpack else to_json(body).encode()


def _is_small(result: Result) -> bool:
    tokens = sum(len(output.token_ids) for output in result.outputs)  # with any echoed prompt
    if len(result.prompt_token_ids) + tokens > _INLINE_TOKENS or result.media_features:
        return False
    values = (value for part in (result, *result.outputs) for value in vars(part).values())
    return np.ndarray not in map(type, values)


class TokenizeRequest(ModelChoice):
    """A text or a chat, with the fields that decide its prompt."""

    request_fields = fields_with(Trait.PROMPT_TEXT)
    prompt: str | None = None
    return_token_strs: bool | None = None


class Tokens(Shape):
    """The tokens that a request with the same fields would get."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


@routes.post(
    "/tokenize",
    TokenizeRequest,
    Tokens,
    example={"messages": [{"role": "user", "content": "Name a moth."}]},
)
async def tokenize(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Turn a text or a chat into token ids."""
    body = await _tokenizer_body(engine, http, TokenizeRequest)
    with_strs = boolean("return_token_strs", body.pop("return_token_strs", False))
    request = as_request(body, {})

    def encoded_tokens() -> bytes:
        tokens = engine.input_processor.media.tokenize(validate_request(request))
        return json_in_slices(
            {
                "count": len(tokens),
                "max_model_len": engine.input_processor.info.max_model_len,
                "tokens": tokens,
                "token_strs": engine.tokenizer.spellings(tokens) if with_strs else None,
            }
        )

    return LargeResponse(await engine.run_on_input_thread(request, encoded_tokens), JSON)


class DetokenizeRequest(Body):
    """Token ids to decode."""

    tokens: list[int]
    model: str | None = None


class Text(Shape):
    """The decoded text, special tokens included."""

    prompt: str


@routes.post("/detokenize", DetokenizeRequest, Text, example={"tokens": [40, 41]})
async def detokenize(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Turn token ids into text."""
    tokens = required(await _tokenizer_body(engine, http, DetokenizeRequest), "tokens")
    decode = engine.input_processor.prompts.detokenize
    text = await engine.run_on_input_thread(Request(), decode, tokens)
    return LargeResponse(await asyncio.to_thread(json_in_slices, {"prompt": text}), JSON)


class TokenizerInfo(Struct):
    """The entries of tokenizer_config.json, with the chat template that is in use."""

    tokenizer_class: str
    chat_template: str | None


@routes.get("/tokenizer_info", TokenizerInfo, query=ModelChoice)
async def tokenizer_info(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Return the tokenizer's settings and chat template."""
    check_model(dict(http.query_params), engine)
    return json_response(await asyncio.to_thread(engine.tokenizer.description))


async def _tokenizer_body(engine: AsyncLLM, http: HttpRequest, kind: type[Body]) -> Json:
    """Read a JSON body, check its `model`, and refuse fields that `kind` does not declare."""
    body = await json_body(http)
    check_model(body, engine)
    body.pop("lora", None)  # An adapter uses its model's tokenizer.
    return checked_object("body", body, kind.field_names())
