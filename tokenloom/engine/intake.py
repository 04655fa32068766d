"""Turns a request into a job for the scheduler, or refuses it. Every door comes through here."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.frames import Ints, Job, Sampling, WorkerInfo
from tokenloom.engine.request import Request
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.engine.validation import checked_fields, token_array

# Tokenizing takes about a second a megabyte, so text that cannot fit is refused unread.
MAX_CHARACTERS_A_TOKEN = 32
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_CHAT_FIELDS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Ticket:
    """A request that is sure to run."""

    request: Request
    request_id: str
    job: Job  # without its key yet


class Intake:
    """Holds no state, so any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, info: WorkerInfo) -> None:
        self._tokenizer, self._info = tokenizer, info
        generation = checkpoint.generation
        ends = generation["eos_token_id"]
        ends = tokenizer.end_id if ends is None else ends
        ends = ends if isinstance(ends, list) else [ends]
        self._end_ids = [end for end in ends if end in range(info.vocab_size)]
        self._defaults: dict[str, Any] = dict(_DEFAULTS)
        if checkpoint.config.model_sampling_defaults:
            try:
                given = Request(**{name: generation.get(name) for name in _DEFAULTS})
                self._defaults |= vars(checked_fields(given))
            except RequestError as error:
                raise ConfigError(
                    f"generation_config.json: {error}; or turn model_sampling_defaults off"
                ) from None

    def ticket(self, request: Request, streamed: bool, arrival: float | None = None) -> Ticket:
        arrival = time.monotonic() if arrival is None else arrival
        request = checked_fields(request)
        field = "prompt" if request.messages is None else "messages"
        ids = self._prompt_ids(request)
        max_length = self._max_length(field, len(ids), request.max_tokens)
        job = Job(
            key=-1,
            prompt=self._tokens(field, ids),
            samples=request.n,
            max_length=max_length,
            sampling=self._sampling(request),
            stops=self._stops(request),
            salt=request.cache_salt or "",
            streamed=streamed or bool(request.stop),
            arrival=arrival,
        )
        return Ticket(request, request.request_id or secrets.token_hex(16), job)

    def _tokens(self, field: str, ids: Any) -> Ints:
        return token_array(field, ids, self._info.vocab_size)

    def _prompt_ids(self, request: Request) -> Sequence[int]:
        prompt, messages = request.prompt, request.messages
        if (prompt is None) == (messages is None):
            raise RequestError("conflict", "prompt", "give either prompt or messages")
        if messages is not None:
            pieces = self._tokenizer.render_chat(request)
            self._check_size("messages", sum(map(len, pieces)))
            return self._tokenizer.encode(pieces, bool(request.add_special_tokens))
        for field in _CHAT_FIELDS:
            if getattr(request, field):
                raise RequestError("conflict", field, f"{field} applies to messages, not a prompt")
        if isinstance(prompt, str):
            self._check_size("prompt", len(prompt))
            return self._tokenizer.encode([prompt], request.add_special_tokens is not False)
        return prompt or []

    def _check_size(self, field: str, characters: int) -> None:
        context = self._info.max_model_len
        if characters > MAX_CHARACTERS_A_TOKEN * context:
            message = (
                f"the prompt has {characters} characters, and a context of {context} tokens "
                f"takes at most {MAX_CHARACTERS_A_TOKEN * context}"
            )
            raise RequestError("context_length_exceeded", field, message)

    def _max_length(self, field: str, prompt_length: int, max_tokens: int | None) -> int:
        context = self._info.max_model_len
        if not prompt_length:
            raise RequestError("invalid_value", field, "the prompt has no tokens")
        if prompt_length >= context:
            message = (
                f"the prompt has {prompt_length} tokens, which leaves no room in a context of "
                f"{context}; shorten it or raise max_model_len"
            )
            raise RequestError("context_length_exceeded", field, message)
        cache = self._info.blocks * self._info.block_size
        wanted = min(context, prompt_length + (max_tokens or 1))
        if wanted > cache + 1:  # the last token needs no KV
            message = (
                f"prompt and output come to {wanted} tokens, and the KV cache holds {cache}; "
                "ask for fewer, or start with a larger cache"
            )
            culprit = field if prompt_length > cache else "max_tokens"
            raise RequestError("kv_cache_exceeded", culprit, message)
        return wanted if max_tokens else min(context, cache + 1)

    def _stops(self, request: Request) -> list[list[int]]:
        """The request's own come first: a match beyond them is an end token."""
        stops = [self._tokens("stop_token_ids", stop).tolist() for stop in request.stop_token_ids]
        ends = self._end_ids
        if request.end_ids is not None:
            ends = self._tokens("end_ids", request.end_ids).tolist()
        return stops if request.ignore_eos else stops + [[end] for end in ends]

    def _sampling(self, request: Request) -> Sampling:
        chosen, vocab_size = self._defaults | vars(request), self._info.vocab_size
        greedy = chosen["temperature"] < _GREEDY_BELOW or chosen["top_p"] == 0
        return Sampling(
            seed=secrets.randbits(64) if request.seed is None else request.seed % (1 << 64),
            temperature=0.0 if greedy else chosen["temperature"],
            top_k=chosen["top_k"] if 0 < chosen["top_k"] < vocab_size else 0,
            top_p=chosen["top_p"],
            min_p=request.min_p,
            repetition_penalty=chosen["repetition_penalty"],
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logprobs=None if request.logprobs is None else min(request.logprobs, vocab_size),
        )
