"""`/v1/embeddings`: an embedder's vectors, or the pooled hidden states of a model that generates.

The latter runs a request with `pooling` for each input.
"""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from tokenloom.engine.errors import RequestError, invalid
from tokenloom.engine.frontend.async_llm import AsyncLLM, RefusalOfOne
from tokenloom.engine.frontend.input_processor import validate_request
from tokenloom.engine.frontend.model_defaults import EmbeddingDefaults
from tokenloom.engine.pooling.inputs import OPTIONS
from tokenloom.engine.request import Request, Trait, fields_with
from tokenloom.engine.results import Result
from tokenloom.engine.validation import boolean, checked_object, integer
from tokenloom.rayapp.http.bodies import json_body, required
from tokenloom.rayapp.http.directory import FrontEnd, check_model
from tokenloom.rayapp.http.generation import (
    client_id_in,
    prompt_tokens,
    response_model,
    response_on_a_thread,
)
from tokenloom.rayapp.http.protocols.openai.requests import check_no_request_id, check_repeated
from tokenloom.rayapp.http.protocols.scoring import PoolingUsage, check_count, options_of, usage
from tokenloom.rayapp.http.routing import ModelChoice, ModelRoutes, NoEffect, Prompts, Shape
from tokenloom.rayapp.http.serialization import Json
from tokenloom.rayapp.http.streaming import listing_response, whole_results

MAX_INPUTS = 2048  # the same as OpenAI's limit
Encoding = Literal["float", "base64"]
_EMBEDDERS_OWN = "prompt", "prompt_name", "truncation_side"
_NO_EFFECT_ON_EMBEDDERS = "user", "request_id", "client_id", "cache_salt"
routes = ModelRoutes()


class EmbeddingRequest(ModelChoice, kw_only=True):
    """Text or token ids to embed, or a list of up to 2,048 such inputs."""

    request_fields = fields_with(Trait.EMBEDDINGS)
    input: Prompts
    encoding_format: Encoding | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    truncation_side: Literal["left", "right"] | None = None
    user: NoEffect = None


class Embedding(Shape):
    """One input's vector: numbers, or little-endian float32 in base64."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Shape):
    """A vector for each input."""

    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: PoolingUsage


class EmbeddingWriter:
    """Holds a body's requests, and writes their vectors in the form that it asked for."""

    def __init__(
        self, requests: list[Request], model: str, dimensions: int, normalize: bool, encoding: str
    ) -> None:
        self._requests, self._model = requests, model
        self._dimensions, self._normalize, self._encoding = dimensions, normalize, encoding

    def requests(self) -> list[Request]:
        return self._requests

    def response_body(self, results: Sequence[Result]) -> Json:
        data = [
            {"object": "embedding", "index": at, "embedding": self._vector(result)}
            for at, result in enumerate(results)
        ]
        tokens = sum(prompt_tokens(result.aux) for result in results)
        return {"object": "list", "data": data, "model": self._model, "usage": usage(tokens)}

    def translate_error(self, error: RequestError) -> RequestError:
        field, message = error.field, error.message
        if isinstance(error, RefusalOfOne):
            message = f"input[{error.position}]: {message.removeprefix('prompt ')}"
        field = "input" if field in ("prompt", "messages") else field
        return RequestError(error.code, field, message)

    def _vector(self, result: Result) -> np.ndarray | str:
        assert result.embedding is not None
        vector = result.embedding[: self._dimensions].astype(np.float64)
        if self._normalize:
            vector /= np.linalg.norm(vector) or 1
        return as_base64(vector) if self._encoding == "base64" else vector.astype("<f4")


@routes.post("/v1/embeddings", EmbeddingRequest, Embeddings, example={"input": ["Moth", "Lamp"]})
async def create_embeddings(engine: AsyncLLM, http: HttpRequest) -> Response:
    """Embed one input or several."""
    body = await json_body(http)
    if engine.input_processor.pooling:
        return await _from_an_embedder(engine, body)
    writer = await asyncio.to_thread(prepare_embeddings, engine, body, client_id_in(http.headers))
    try:
        async with engine.run_all(writer.requests(), streamed=False) as results:
            whole = await whole_results(results)
    except RequestError as error:
        raise writer.translate_error(error) from None
    return await response_on_a_thread(lambda: writer.response_body(whole))


async def _from_an_embedder(engine: AsyncLLM, body: Json) -> Response:
    check_model(body, engine)
    inputs = engine.input_processor.pooling_for("embed")
    names = "input", "encoding_format", *OPTIONS["embed"], *_NO_EFFECT_ON_EMBEDDERS
    if body.get("pooling") == "+".join(inputs.spec.modes).removesuffix("token"):
        del body["pooling"]  # It asks for what happens anyway.
    for name in sorted(body.keys() & set(EmbeddingRequest.request_fields) - set(names)):
        message = f"{name} applies only to a model that generates: start it with task='generate'"
        raise RequestError("unsupported", name, message)
    body = checked_object("body", body, names)
    encode: Any = as_base64 if _encoding(body) == "base64" else np.ndarray.tolist
    if (given := required(body, "input")) == []:
        raise invalid("input", given, "text or token ids, and not empty")
    call = inputs.embed(given, options_of("embed", body), "input")
    check_count("input", call.count, call.width, MAX_INPUTS)
    rows = np.atleast_2d(await engine.pool(call))
    head = {"object": "list", "model": engine.model_name, "usage": usage(call.tokens)}
    data = (
        {"object": "embedding", "index": at, "embedding": encode(row)}
        for at, row in enumerate(rows)
    )
    return await listing_response(head, "data", data, rows.size)


def _encoding(body: Json) -> str:
    if (encoding := body.get("encoding_format", "float")) not in get_args(Encoding):
        raise invalid("encoding_format", encoding, "'float' or 'base64'")
    return str(encoding)


def as_base64(vector: np.ndarray) -> str:
    """Encode a vector as little-endian float32."""
    return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()


def prepare_embeddings(engine: FrontEnd, body: Json, client_id: str | None) -> EmbeddingWriter:
    """Validate a body, and apply the checkpoint's sentence-transformers settings to it."""
    processor = engine.input_processor
    width, context = processor.info.hidden_size, processor.info.max_model_len
    check_model(body, engine)
    body = checked_object("body", body, EmbeddingRequest.field_names())
    encoding = _encoding(body)
    for name in sorted(body.keys() & _EMBEDDERS_OWN):
        message = f"{name} applies only to an embedder: start the model with task='embed'"
        raise RequestError("unsupported", name, message)
    # A body that names its pooling asks for plain hidden states, whatever the checkpoint says.
    defaults = EmbeddingDefaults() if "pooling" in body else processor.embedding_defaults
    if defaults.refusal:
        message = f"{defaults.refusal}; for plain hidden states, give pooling as 'last' or 'mean'"
        raise RequestError("unsupported", "pooling", message)
    default_dimensions = min(defaults.dimensions or width, width)
    dimensions = integer(1, width)("dimensions", body.get("dimensions", default_dimensions))
    normalize = boolean("normalize", body.get("normalize", defaults.normalize))
    given = {name: body[name] for name in EmbeddingRequest.request_fields if name in body}
    implied = {"pooling": defaults.pooling, "client_id": client_id}
    fields = vars(validate_request(Request(**implied | given)))
    # The context is the limit unless the checkpoint has a lower one.
    max_length = defaults.max_length if (defaults.max_length or context) < context else None
    if max_length and fields.get("truncate_prompt_tokens") == -1:
        fields["truncate_prompt_tokens"] = max_length
    inputs = _inputs(required(body, "input"), dimensions)
    requests = [Request(**defaults.input_fields(one), **fields) for one in inputs]
    if len(requests) > 1:
        check_no_request_id(given, "inputs")
        check_repeated(given, len(requests), "inputs")
    if max_length and fields.get("truncate_prompt_tokens", max_length + 1) > max_length:
        _check_lengths(engine, requests, max_length)
    model = response_model(requests[0], engine.model_name)
    return EmbeddingWriter(requests, model, dimensions, normalize, encoding)


def _check_lengths(engine: FrontEnd, requests: list[Request], max_length: int) -> None:
    """Refuse an input past the checkpoint's limit, whose end sentence-transformers would drop."""
    tokenize = engine.input_processor.prompts.tokenize
    for position, request in enumerate(requests):
        prompt = request.prompt
        try:
            count = len(prompt if isinstance(prompt, list) else tokenize(validate_request(request)))
        except RequestError as error:
            raise RequestError(error.code, "input", f"input[{position}]: {error}") from None
        if count > max_length:
            message = (
                f"input[{position}] has {count} tokens, and the model's maximum context length "
                f"for embeddings is {max_length} tokens; split it, or give truncate_prompt_tokens"
            )
            raise RequestError("context_length_exceeded", "input", message)


def _inputs(given: Any, dimensions: int) -> list[Any]:
    """Return the inputs as a list, whether the body has one or several."""
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    inputs: list[Any] = given if several else [given]
    check_count("input", len(inputs), dimensions, MAX_INPUTS)
    for position, one in enumerate(inputs):
        if not (isinstance(one, str | list) and one):
            name = f"input[{position}]" if several else "input"
            message = invalid(name, one, "text or token ids, and not empty").message
            raise RequestError("invalid_value", "input", message)
    return inputs
