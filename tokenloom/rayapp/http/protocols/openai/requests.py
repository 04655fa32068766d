"""The bodies of completions and chats, and their translation to the engine's `Request`.

Only OpenAI's own fields are validated here. The engine validates the rest.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, defstruct

from tokenloom.engine.errors import RequestError, invalid, quoted
from tokenloom.engine.request import MAX_LOGPROBS, MAX_SAMPLES, Trait, as_request, fields_with
from tokenloom.engine.validation import INT64_MAX, boolean, checked_object, integer, json_size
from tokenloom.rayapp.http.bodies import required
from tokenloom.rayapp.http.generation import ApiRequest
from tokenloom.rayapp.http.routing import ModelChoice, NoEffect, Prompts, Shape
from tokenloom.rayapp.http.serialization import Json

MAX_CHOICES = 2048  # for a list of prompts: its length times n
# Each prompt of a list gets its own copy of the other fields. These bound all the copies together.
MAX_REPEATED_BYTES, MAX_REPEATED_TENSOR_BYTES = 16 << 20, 256 << 20
_TENSOR_FIELDS = frozenset(fields_with(Trait.TENSORS))
_COMPLETION_TOKENS = 16  # OpenAI's default
_NO_EFFECT = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options", "prediction",
)  # fmt: skip
# OpenAI's features that the engine lacks. Each passes only with a value that asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
}
# The engine's fields whose results have no place in OpenAI's responses. The same rule holds.
_NATIVE_ONLY: dict[str, tuple[Any, ...]] = {"returns": ([],), "pad_id": (), "pooling": ()}


_IgnoredFields: Any = defstruct(
    "_IgnoredFields",
    [(name, NoEffect, None) for name in _NO_EFFECT]
    + [
        (name, Annotated[Any, Meta(extra_json_schema={"enum": [*neutral, None]})], None)
        for name, neutral in (_UNSUPPORTED | _NATIVE_ONLY).items()
    ],
    bases=(ModelChoice,),
)


class ResponseFormat(Shape):
    """The format that the output must have."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None


class StreamOptions(Struct):
    """With `include_usage`, a stream ends with a chunk that has the usage.

    With `continuous_usage_stats` too, every chunk has the usage so far.
    """

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _SharedFields(_IgnoredFields):  # type: ignore[misc]
    """The fields that completions and chats share."""

    request_fields = fields_with(Trait.NONE)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    best_of: Annotated[int, Meta(description="Must equal n.")] | None = None


class CompletionRequest(_SharedFields, kw_only=True):  # type: ignore[call-arg]
    """A prompt as text or token ids, or a list of prompts."""

    prompt: Prompts


class ChatRequest(_SharedFields, kw_only=True):  # type: ignore[call-arg]
    """A chat to answer."""

    messages: Any  # `Request` describes it, and here it is required.
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    include_reasoning: bool | None = None
    echo: Annotated[Any, Meta(extra_json_schema={"enum": [False, None]})] = None


@dataclass(frozen=True, kw_only=True)
class OpenAIRequest(ApiRequest):
    """The parsed body of a completion or a chat."""

    include_usage: bool
    continuous_usage: bool
    include_reasoning: bool
    return_token_ids: bool
    tokens_as_ids: bool
    prompts: list[Any] | None  # Set if there are several. `request` has the first.

    @property
    def has_logprobs(self) -> bool:
        return self.request.logprobs is not None or self.request.prompt_logprobs is not None

    def translate_error(self, error: RequestError) -> RequestError:
        if error.code == "answer_too_large":
            culprit = "prompt_logprobs" if self.request.prompt_logprobs else "logprobs"
            return RequestError(error.code, culprit, error.message)
        return super().translate_error(error)


def parse_request(body: Json, chat: bool, client_id: str | None) -> OpenAIRequest:
    """Parse the body of a completion or a chat, without its `model`."""

    def flag(name: str, default: bool = False) -> bool:
        return boolean(name, body.pop(name, default))

    _drop_neutral_fields(body)
    prompts = None
    if chat:
        _adapt_chat(body)
    else:
        prompts = _adapt_completion(body)
    formatted = "response_format" in body and _adapt_response_format(body)
    include_usage, continuous_usage = _usage_options(body.pop("stream_options", {}))
    call = OpenAIRequest(
        stream=flag("stream"),
        include_usage=include_usage,
        continuous_usage=include_usage and continuous_usage,
        include_reasoning=not chat or flag("include_reasoning", True),
        return_token_ids=flag("return_token_ids"),
        tokens_as_ids=flag("return_tokens_as_token_ids"),
        prompts=prompts,
        names={"structured_outputs": "response_format"} if formatted else {},
        request=as_request(body, {"client_id": client_id}),
    )
    if prompts:
        check_repeated(vars(call.request), len(prompts), "prompts")
    return call


def check_no_request_id(body: Container[str], noun: str) -> None:
    """Refuse a `request_id` in a body that makes several requests."""
    if "request_id" in body:
        message = f"a request_id names one request; tag a list of {noun} with client_id"
        raise RequestError("conflict", "request_id", message)


def check_repeated(fields: Mapping[str, Any], count: int, noun: str) -> None:
    """Refuse a body whose fields are too large to be prepared once for each of `count` prompts."""
    tensors = fields.keys() & _TENSOR_FIELDS
    others = fields.keys() - tensors - {"prompt"}
    for names, limit in (others, MAX_REPEATED_BYTES), (tensors, MAX_REPEATED_TENSOR_BYTES):
        sizes = {name: json_size(fields[name], limit // count) for name in sorted(names)}
        if sum(sizes.values()) * count > limit:
            name = max(sizes, key=sizes.__getitem__)
            message = (
                f"{name} applies to each of {count} {noun}, and its copies would pass the "
                f"limit of {limit >> 20} MiB; shorten it, or send fewer {noun} at a time"
            )
            raise RequestError("invalid_value", name, message)


def _drop_neutral_fields(body: dict[str, Any]) -> None:
    """Remove the fields that cannot change the output, and refuse those that we cannot apply."""
    for name in _NO_EFFECT:
        body.pop(name, None)
    if body.get("stop") in ("", [""]):  # Some clients send an empty text box as it is.
        del body["stop"]
    for name, neutral in {**_UNSUPPORTED, "best_of": (body.get("n", 1),)}.items():
        if name in body and (value := body.pop(name)) not in neutral:
            raise RequestError("unsupported", name, f"{name} {quoted(value)} is not supported")
    for name, neutral in _NATIVE_ONLY.items():
        if name in body and (value := body.pop(name)) not in neutral:
            other = " or /v1/embeddings" if name == "pooling" else ""
            message = f"this route's reply has no place for {name} {quoted(value)}; use /generate"
            raise RequestError("unsupported", name, message + other)


def _adapt_completion(body: dict[str, Any]) -> list[Any] | None:
    """Rewrite a completion's fields as the engine's. Return the prompts if there are several."""
    prompts = required(body, "prompt")
    body.setdefault("max_tokens", _COMPLETION_TOKENS)
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        return None
    body["prompt"] = prompts[0]
    if len(prompts) == 1:
        return None
    n = body["n"] = integer(1, MAX_SAMPLES)("n", body.get("n", 1))
    if len(prompts) * n > MAX_CHOICES:
        message = (
            f"{len(prompts)} prompts with n {n} make {len(prompts) * n} choices, and the limit is "
            f"{MAX_CHOICES}; send them in several requests"
        )
        raise RequestError("invalid_value", "prompt", message)
    if None in prompts:
        raise invalid("prompt", prompts, "a list of texts or of lists of token ids")
    check_no_request_id(body, "prompts")
    return prompts


def structured_outputs_for(field: str, kind: Any, details: Json) -> Json | None:
    """Translate one of OpenAI's output formats. `details` has the keys of a `json_schema`."""
    if kind not in ("text", "json_object", "json_schema"):
        raise invalid(f"{field}.type", kind, "'text', 'json_object' or 'json_schema'")
    if kind == "json_schema" and "schema" in details:
        strict = boolean(f"{field}.strict", details.get("strict", False))
        return {"json": details["schema"], "strict": strict}
    return None if kind == "text" else {"json_object": True}


def _adapt_response_format(body: dict[str, Any]) -> bool:
    """Rewrite `response_format` as `structured_outputs`. Return False if it asks for text."""
    field = "response_format"
    given = checked_object(field, body.pop(field), ("type", "json_schema"))
    kind, details = given.get("type"), {}
    if kind == "json_schema":
        keys = "name", "description", "schema", "strict"
        details = checked_object(f"{field}.{kind}", given.get(kind), keys)
    outputs = structured_outputs_for(field, kind, details)
    if kind != "json_schema" and "json_schema" in given:
        message = f"{field} has a json_schema, so its type must be 'json_schema', not {kind!r}"
        raise RequestError("conflict", field, message)
    if outputs is None:
        return False
    if "structured_outputs" in body:
        message = "response_format and structured_outputs each shape the output: give only one"
        raise RequestError("conflict", field, message)
    body["structured_outputs"] = outputs
    return True


def _adapt_chat(body: dict[str, Any]) -> None:
    """Rewrite a chat's fields as the engine's."""
    required(body, "messages")
    if boolean("echo", body.pop("echo", False)):
        message = (
            "echo true would put the rendered chat into the assistant's message; use "
            "prompt_logprobs to score it, or echo on /v1/completions or /generate"
        )
        raise RequestError("unsupported", "echo", message)
    if (limit := body.pop("max_completion_tokens", None)) is not None:
        limit = integer(1, INT64_MAX)("max_completion_tokens", limit)
        if body.setdefault("max_tokens", limit) != limit:
            message = "max_tokens and max_completion_tokens differ: give only one"
            raise RequestError("conflict", "max_tokens", message)
    alternatives = integer(0, MAX_LOGPROBS)("top_logprobs", body.pop("top_logprobs", 0))
    if boolean("logprobs", body.pop("logprobs", False)):
        body["logprobs"] = alternatives
    elif alternatives:
        raise RequestError("conflict", "top_logprobs", "top_logprobs needs logprobs to be true")


def _usage_options(options: Any) -> list[bool]:
    """Check `stream_options`, and return the value of each field of `StreamOptions`."""
    if not isinstance(options, dict):
        raise invalid("stream_options", options, "an object")
    names = StreamOptions.__struct_fields__
    for name, value in options.items():
        if name not in (*names, "include_obfuscation") and value:
            message = f"stream_options {quoted(name)} is not supported"
            raise RequestError("unsupported", "stream_options", message)
    return [boolean(f"stream_options.{name}", options.get(name) or False) for name in names]
