"""From OpenAI's request bodies to `Request`s. The engine validates the fields that it shares."""

import json
from dataclasses import dataclass
from typing import Any

from tokenloom.engine.errors import RequestError, invalid, quoted
from tokenloom.engine.request import Request, as_request
from tokenloom.engine.validation import MAX_LOGPROBS, boolean, integer

_COMPLETION_TOKENS = 16  # OpenAI's default
_NO_EFFECT = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "parallel_tool_calls",
)  # fmt: skip
# OpenAI's features that the engine lacks, with the values that ask for nothing.
_ONLY_IF_IDLE: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "reasoning_effort": (),
    "verbosity": (),
    "web_search_options": (),
}


@dataclass(frozen=True)
class Call:
    request: Request
    stream: bool
    include_usage: bool
    return_token_ids: bool


def parse_call(raw: bytes, chat: bool, model_name: str, client_id: str | None) -> Call:
    body = _json_object(raw)
    if (model := body.pop("model", model_name)) != model_name:
        message = f"the model {quoted(model)} is not served here, only {model_name!r}"
        raise RequestError("model_not_found", "model", message)
    _drop_idle_fields(body)
    (_adapt_chat if chat else _adapt_completion)(body)
    stream = boolean("stream", body.pop("stream", False))
    include_usage = _include_usage(body.pop("stream_options", {}))
    return_token_ids = boolean("return_token_ids", body.pop("return_token_ids", False))
    return Call(as_request(body, {"client_id": client_id}), stream, include_usage, return_token_ids)


def _json_object(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise RequestError("invalid_json", None, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("invalid_json", None, "the body must be a JSON object")
    return {name: value for name, value in body.items() if value is not None}


def _drop_idle_fields(body: dict[str, Any]) -> None:
    for name in _NO_EFFECT:
        body.pop(name, None)
    for name, idle in {**_ONLY_IF_IDLE, "best_of": (body.get("n", 1),)}.items():
        if name in body and (value := body.pop(name)) not in idle:
            raise RequestError("unsupported", name, f"{name} {quoted(value)} is not supported")


def _adapt_completion(body: dict[str, Any]) -> None:
    prompt = _required(body, "prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            message = "a list of several prompts is not supported: send a request for each"
            raise RequestError("unsupported", "prompt", message)
        body["prompt"] = prompt[0]
    body.setdefault("max_tokens", _COMPLETION_TOKENS)


def _adapt_chat(body: dict[str, Any]) -> None:
    _required(body, "messages")
    if (limit := body.pop("max_completion_tokens", None)) is not None:
        limit = integer(1, (1 << 63) - 1)("max_completion_tokens", limit)
        if body.setdefault("max_tokens", limit) != limit:
            message = "max_tokens and max_completion_tokens differ: give only one"
            raise RequestError("conflict", "max_tokens", message)
    alternatives = integer(0, MAX_LOGPROBS)("top_logprobs", body.pop("top_logprobs", 0))
    if boolean("logprobs", body.pop("logprobs", False)):
        body["logprobs"] = alternatives
    elif alternatives:
        raise RequestError("conflict", "top_logprobs", "top_logprobs needs logprobs to be true")


def _required(body: dict[str, Any], name: str) -> Any:
    if name not in body:
        raise RequestError("invalid_value", name, f"{name} is required")
    return body[name]


def _include_usage(options: Any) -> bool:
    if not isinstance(options, dict):
        raise invalid("stream_options", options, "an object")
    for name, value in options.items():
        if name != "include_usage" and value:
            message = f"stream_options {quoted(name)} is not supported"
            raise RequestError("unsupported", "stream_options", message)
    return boolean("stream_options.include_usage", options.get("include_usage") or False)
