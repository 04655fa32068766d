"""The worst request for each field of `Request`: at its limit, and times the largest `n`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tokenloom.engine import request as limits
from tokenloom.engine.config import DEFAULT_MAX_DRAFT_LEN
from tokenloom.engine.request import FIELDS
from tokenloom.engine.text.grammar.structured_output import MAX_GRAMMAR_CHARACTERS
from tokenloom.rayapp.http.serialization import JSON, MSGPACK, to_msgpack

VOCABULARY, CONTEXT, HIDDEN = 16384, 4096, 96  # of the benchmark's model
N = limits.MAX_SAMPLES
LONG = CONTEXT - 8  # tokens of the longest prompt that leaves room for an answer
BODY_BYTES = 60_000_000
TAG = "x" * limits.MAX_TAG_LENGTH
HI = [{"role": "user", "content": "Hi"}]
AMBIGUOUS = "start: x\nx: x x | x x x | /./"


@dataclass(frozen=True)
class Row:
    """One request to send. Its name is the field's, then optionally a colon and a variant."""

    name: str
    body: Callable[[], tuple[str, bytes]]  # the content type and the bytes; built only when needed
    route: str = "/generate"


def ids(*shape: int) -> list:
    return np.random.default_rng(shape).integers(3, VOCABULARY, shape).tolist()


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, np.float32)


def request(name: str, fields: Callable[[], dict]) -> Row:
    def body() -> tuple[str, bytes]:
        given = fields()
        prompt = {} if "messages" in given else {"prompt": "Hi"}
        return MSGPACK, to_msgpack(prompt | {"n": N, "max_tokens": 3} | given)

    return Row(name, body)


def oversized(name: str, route: str, opening: str, item: str, closing: str) -> Row:
    def body() -> tuple[str, bytes]:
        return JSON, (opening + item * (BODY_BYTES // len(item)) + closing).encode()

    return Row(name, body, route)


def many_prompts() -> tuple[str, bytes]:
    return JSON, json.dumps({"prompt": ids(16, 4), "n": N, "max_tokens": 2}).encode()


def posted(name: str, route: str, fields: Callable[[], dict]) -> Row:
    return Row(name, lambda: (JSON, json.dumps({"max_tokens": 3} | fields()).encode()), route)


def wide_schema(properties: int) -> dict:
    texts = {f"k{at}": {"type": "string", "maxLength": 1 + at % 50} for at in range(properties)}
    return {"type": "object", "properties": texts, "additionalProperties": False}


def ambiguous_schema() -> dict:
    """Return a JSON schema whose alternatives all stay open at every level of nesting."""
    options = [{"type": "array", "items": {"$ref": "#"}, "maxItems": 2 + at} for at in range(12)]
    return {"anyOf": options}


def tools() -> list[dict]:
    functions = ({"name": f"f{at}", "parameters": wide_schema(8)} for at in range(512))
    return [{"type": "function", "function": function} for function in functions]


def named_tool() -> dict:
    return {"type": "function", "function": {"name": "f511"}}


def long_stops() -> dict:
    """Return stop sequences that every token could complete, but none does."""
    stops = [[5] * (limits.MAX_STOP_LENGTH - 2) + [6 + at, 5] for at in range(limits.MAX_STOPS)]
    return {"stop_token_ids": stops, "allowed_token_ids": [5], "max_tokens": 8}


def table() -> dict:
    rows = BODY_BYTES // (4 * HIDDEN)
    return {
        "prompt": list(range(VOCABULARY, VOCABULARY + LONG)),
        "prompt_table": floats(rows, HIDDEN),
    }


def drafts(**more: object) -> dict:
    return {
        "draft_tokens": ids(DEFAULT_MAX_DRAFT_LEN),
        "max_tokens": DEFAULT_MAX_DRAFT_LEN + 1,
        **more,
    }


def draft_logits(**more: object) -> dict:
    return drafts(draft_logits=floats(DEFAULT_MAX_DRAFT_LEN, VOCABULARY), max_tokens=4, **more)


def adapter() -> dict:
    config = np.array([[1, layer, 64] for layer in range(2)], np.int32)  # the queries, at rank 64
    return {"lora": {"id": 1, "weights": floats(2, 64 * 2 * HIDDEN) / 100, "config": config}}


def guided(kind: str, content: object, **more: object) -> dict:
    return {"structured_outputs": {kind: content}, **more}


def called(count: int) -> list[dict]:
    """Return a chat in which one turn has many calls."""
    function = {"name": "f", "arguments": "{}"}
    calls = [{"id": str(at), "function": function} for at in range(count)]
    return [*HI, {"role": "assistant", "tool_calls": calls}]


def namespace(name: str, count: int) -> dict:
    functions = [{"type": "function", "name": f"f{at}"} for at in range(count)]
    return {"input": "Hi", "tools": [{"type": "namespace", "name": name, "tools": functions}]}


def repeated_settings() -> dict:
    """Return a stream that fails at once, and repeats each of its settings three times."""
    large = {"a": [1] * 300_000}
    settings = dict.fromkeys(("metadata", "reasoning", "text"), large)
    fails = {"stream": True, "timeout": 0.001, "truncate_prompt_tokens": 64}
    return {"input": "Hi", "instructions": "é " * 1_000_000} | settings | fails


def blocks(block: dict, count: int) -> dict:
    return {"messages": [{"role": "user", "content": [block] * count}]}


BEAMS = {"beam_width": N}
# Their work does not grow with their value. Each is sent with what it needs.
SMALL = {
    "add_special_tokens": {"add_special_tokens": False},
    "add_generation_prompt": {"messages": HI, "add_generation_prompt": False},
    "continue_final_message": {"messages": HI, "continue_final_message": True},
    "enable_thinking": {"messages": HI, "enable_thinking": True},
    "reasoning_effort": {"messages": HI, "reasoning_effort": "max"},
    "verbosity": {"messages": HI, "verbosity": "high"},
    "thinking_token_budget": {"messages": HI, "thinking_token_budget": 1},
    "prefix_name": {"prefix_name": "rules"},
    "ignore_eos": {"ignore_eos": True},
    "include_stop_str_in_output": {"stop": "e", "include_stop_str_in_output": True},
    "skip_special_tokens": {"skip_special_tokens": False},
    "n": {},
    "seed": {"seed": (1 << 64) - 1},
    "temperature": {"temperature": 100},
    "top_k": {"top_k": VOCABULARY - 1},
    "top_p": {"top_p": 0.999},
    "min_p": {"min_p": 1e-9},
    "repetition_penalty": {"repetition_penalty": 100},
    "presence_penalty": {"presence_penalty": 2},
    "frequency_penalty": {"frequency_penalty": 2},
    "top_p_decay": {"top_p_decay": 0.99},
    "top_p_min": {"top_p_decay": 0.99, "top_p_min": 0.5},
    "top_p_reset_id": {"top_p_decay": 0.99, "top_p_reset_id": 5},
    "logits_processor": {"logits_processor": "count"},
    "batched_logits_processor": {"batched_logits_processor": True, "client_id": 5},
    "length_penalty": BEAMS | {"length_penalty": 10},
    "early_stopping": BEAMS | {"early_stopping": "never"},
    "beam_diversity_rate": BEAMS | {"beam_diversity_rate": 100},
    "lookahead": {"lookahead": [1024] * 3},
    "logprobs_mode": {"logprobs": limits.MAX_LOGPROBS, "logprobs_mode": "processed"},
    "pad_id": {"pad_id": -1},
    "priority": {"priority": -100},
    "timeout": {"timeout": 0.2, "max_tokens": 1000},
    "keep_cache": {"keep_cache": True},
    "warmup": {"warmup": True},
    "cache_salt": {"cache_salt": TAG},
    "request_id": {"request_id": TAG},
    "client_id": {"client_id": TAG},
    "encoder_output_length": {"encoder_output_length": (1 << 31) - 1},
}
LARGE: dict[str, Callable[[], dict]] = {
    "prompt": lambda: {"prompt": ids(LONG)},
    "messages": lambda: {"messages": HI * 16384, "truncate_prompt_tokens": 64},
    "messages: calls": lambda: {"messages": called(40_000), "truncate_prompt_tokens": 64},
    "chat_template_kwargs": lambda: {"messages": HI, "chat_template_kwargs": {"mood": ids(10**6)}},
    "truncate_prompt_tokens": lambda: {"prompt": "a" * BODY_BYTES, "truncate_prompt_tokens": 64},
    "position_ids": lambda: {"prompt": ids(LONG), "position_ids": list(range(LONG))[::-1]},
    "prompt_table": table,
    "prompt_extra_ids": lambda: table() | {"prompt_extra_ids": list(range(1, LONG + 1))},
    "media": lambda: {"media": [{"tensor": floats(2200, 2200, 3)}]},
    "media_features": lambda: {"media_features": [{"features": floats(150_000, HIDDEN)}]},
    "lora": adapter,
    "encoder_input": lambda: {"encoder_input": "a" * BODY_BYTES},
    "encoder_features": lambda: {"encoder_features": floats(150_000, HIDDEN)},
    "tools": lambda: {
        "messages": HI, "tools": tools(), "tool_choice": "required", "truncate_prompt_tokens": 64,
    },
    "tool_choice": lambda: LARGE["tools"]() | {"tool_choice": named_tool()},
    "parallel_tool_calls": lambda: LARGE["tools"]() | {"parallel_tool_calls": False},
    "structured_outputs: wide schema": lambda: guided("json", wide_schema(400), max_tokens=8),
    "structured_outputs: ambiguous schema": lambda: guided(
        "json", ambiguous_schema(), max_tokens=16, logit_bias={61: 100}  # the bias is on "["
    ),
    "structured_outputs: regex": lambda: guided("regex", "(.*a.{200}){1,50}", max_tokens=8),
    "structured_outputs: choice": lambda: guided(
        "choice", [f"{at:08}" for at in range(MAX_GRAMMAR_CHARACTERS // 8)], max_tokens=8
    ),
    "structured_outputs: ambiguous grammar": lambda: guided(
        "grammar", AMBIGUOUS, max_tokens=200, min_tokens=200, timeout=15
    ),
    "max_tokens": lambda: {"max_tokens": 1 << 62, "timeout": 2},
    "min_tokens": lambda: {"min_tokens": 3, "stop_token_ids": ids(256), "end_ids": ids(256)},
    "end_ids": lambda: {"end_ids": ids(limits.MAX_STOPS)},
    "stop": lambda: {
        "stop": [f"{at:0{limits.MAX_STOP_LENGTH}}" for at in range(limits.MAX_STOPS)],
    },
    "stop_token_ids": long_stops,
    "logit_bias": lambda: {"logit_bias": dict.fromkeys(range(VOCABULARY), 1.0)},
    "allowed_token_ids": lambda: {"allowed_token_ids": list(range(VOCABULARY))},
    "allowed_token_ids: repeated": lambda: {"allowed_token_ids": [5] * 10**6},
    "bad_words": lambda: {"bad_words": ids(limits.MAX_BAD_WORDS, limits.MAX_WORD_LENGTH)},
    "bad_words: text": lambda: {
        "bad_words": [f"{at:é>{limits.MAX_WORD_LENGTH}}" for at in range(limits.MAX_BAD_WORDS)],
    },
    "no_repeat_ngram_size": lambda: {
        "prompt": ids(LONG), "no_repeat_ngram_size": limits.MAX_WORD_LENGTH,
    },
    "beam_width": lambda: BEAMS | {"stop_token_ids": ids(256), "end_ids": ids(256)},
    "beam_width: logprobs": lambda: BEAMS | {"logprobs": limits.MAX_LOGPROBS, "max_tokens": 64},
    "beam_width: logits": lambda: BEAMS | {"returns": ["logits"], "max_tokens": 32},
    "draft_tokens": drafts,
    "draft_logits": draft_logits,
    "draft_threshold": partial(draft_logits, draft_threshold=0.5),
    "logprobs": lambda: {"logprobs": limits.MAX_LOGPROBS, "max_tokens": 16},
    "prompt_logprobs": lambda: {"prompt": ids(LONG), "prompt_logprobs": limits.MAX_LOGPROBS},
    "returns": lambda: {"returns": ["logits", "all_probs", "hidden_states", "token_probs"]},
    "returns: context_logits": lambda: {"prompt": ids(LONG), "returns": ["context_logits", "loss"]},
    "pooling": lambda: {"prompt": ids(LONG), "pooling": "mean", "max_tokens": None},
    "echo": lambda: {"prompt": ids(LONG), "echo": True, "logprobs": 5},
}  # fmt: skip
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_RESPONSES, _MESSAGES = "/v1/responses", "/v1/messages"
_RESULT = {"type": "tool_result", "tool_use_id": "a"}
_USER = '{"messages":[{"role":"user","content":"'
ROWS = [
    *(request(name, fields.copy) for name, fields in SMALL.items()),
    *(request(name, fields) for name, fields in LARGE.items()),
    Row("prompt: 16 of them", many_prompts, _COMPLETIONS),
    oversized("prompt: 60 MB of [1]", _COMPLETIONS, '{"prompt":[', "[1],", "[1]]}"),
    oversized("prompt: 60 MB of 1", _COMPLETIONS, '{"prompt":[', "1,", "1]}"),
    oversized("messages: 60 MB of special tokens", _CHAT, _USER, "</s>", '"}]}'),
    oversized(
        "chat_template_kwargs: 60 MB", _CHAT,
        _USER + 'Hi"}],"chat_template_kwargs":{"mood":[', "[1],", "[1]]}}",
    ),
    posted("responses: items", _RESPONSES, lambda: {"input": HI * 100_000}),
    posted("responses: namespace", _RESPONSES, lambda: namespace("a" * 500_000, 10_000)),
    posted("responses: repeated settings", _RESPONSES, repeated_settings),
    oversized("responses: 60 MB key", _RESPONSES, '{"input":"Hi","metadata":{"', "a", '":1}}'),
    posted("anthropic: results", _MESSAGES, lambda: blocks(_RESULT, 100_000)),
    posted(
        "anthropic: count_tokens", f"{_MESSAGES}/count_tokens",
        lambda: blocks({"type": "text", "text": "a word " * 4}, 30_000),
    ),
    oversized("anthropic: 60 MB of special tokens", _MESSAGES, _USER, "</s>", '"}]}'),
]  # fmt: skip


def fields_without_a_row() -> list[str]:
    return sorted(FIELDS - {row.name.partition(":")[0] for row in ROWS})
