"""Turns a request into a job for the scheduler, or refuses it. Every door comes through here."""

import secrets
import time
from dataclasses import dataclass
from typing import Any

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.errors import ConfigError, RequestError, invalid
from tokenloom.engine.frames import Ints, Job, Sampling, WorkerInfo
from tokenloom.engine.request import Request
from tokenloom.engine.text.grammar import Grammars
from tokenloom.engine.text.layout import Layout, reply_layout
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.engine.text.tools import tool_use
from tokenloom.engine.validation import checked_fields, token_array

# Tokenizing takes about a second a megabyte, so text that cannot fit is refused unread.
MAX_CHARACTERS_A_TOKEN = 32
MAX_TOKENIZED = (
    1 << 20
)  # characters or ids in `tokenize` and `detokenize`, or what a prompt may have
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_CHAT_FIELDS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "tools")
_TOKENS_NEAR_A_CUT = 16
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Ticket:
    """A request that is sure to run."""

    request: Request
    request_id: str
    job: Job  # without its key yet
    layout: Layout | None = None  # None: the output is plain text


class Intake:
    """Holds nothing of any request, so any thread may call it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, info: WorkerInfo) -> None:
        self._tokenizer, self._info = tokenizer, info
        generation = checkpoint.generation
        ends = generation["eos_token_id"]
        ends = tokenizer.end_id if ends is None else ends
        ends = ends if isinstance(ends, list) else [ends]
        self.end_ids: list[int] = [end for end in ends if end in range(info.vocab_size)]
        self.max_model_len = info.max_model_len
        self._grammars = Grammars(tokenizer, info.vocab_size, self.end_ids)
        self._reasoning_parser = checkpoint.config.reasoning_parser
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
        pieces, layout = self._prompt(request)
        ids = self._prompt_tokens(field, request, pieces)
        max_length = self._max_length(field, len(ids), request.max_tokens)
        stops = self._stops(request)
        job = Job(
            key=-1,
            prompt=ids,
            samples=request.n,
            max_length=max_length,
            sampling=self._sampling(request, self._grammars.for_request(request, layout)),
            stops=stops,
            salt=request.cache_salt or "",
            streamed=streamed or bool(request.stop),
            arrival=arrival,
        )
        return Ticket(request, request.request_id or secrets.token_hex(16), job, layout)

    def tokenize(self, request: Request) -> list[int]:
        """The ids of its text or messages, whether or not they fit the context."""
        request = checked_fields(request)
        pieces, _ = self._prompt(request)
        if pieces is None:
            raise invalid("prompt", request.prompt, "text")
        field = "prompt" if request.messages is None else "messages"
        self._check_tokenized(field, sum(map(len, pieces)), "characters")
        return self._encode(request, pieces)

    def detokenize(self, tokens: Any) -> str:
        if not isinstance(tokens, list):
            raise invalid("tokens", tokens, "a list of token ids")
        self._check_tokenized("tokens", len(tokens), "ids")
        return self._tokenizer.decode_long(self._tokens("tokens", tokens).tolist())

    def _check_tokenized(self, field: str, size: int, unit: str) -> None:
        most = max(MAX_TOKENIZED, MAX_CHARACTERS_A_TOKEN * self.max_model_len)
        if size > most:
            message = f"{field} has {size} {unit}, and the limit is {most}; send it in parts"
            raise RequestError("invalid_value", field, message)

    def _tokens(self, field: str, ids: Any) -> Ints:
        return token_array(field, ids, self._info.vocab_size)

    def _prompt(self, request: Request) -> tuple[list[str] | None, Layout | None]:
        """The prompt's text in pieces, or None if it is token ids; and what the reply may hold."""
        prompt, template, tools = request.prompt, self._tokenizer.template, None
        if (prompt is None) == (request.messages is None):
            raise RequestError("conflict", "prompt", "give either prompt or messages")
        for field in _CHAT_FIELDS if prompt is not None else ():
            if getattr(request, field):
                raise RequestError("conflict", field, f"{field} applies to messages, not a prompt")
        if request.tools or request.tool_choice:
            tools = tool_use(request, template.tool_format)
        if prompt is not None:
            return [prompt] if isinstance(prompt, str) else None, None
        pieces = template.render(request, tools)
        return pieces, reply_layout(request, pieces[-1], self._reasoning_parser, tools)

    def _prompt_tokens(self, field: str, request: Request, pieces: list[str] | None) -> Ints:
        kept = request.truncate_prompt_tokens and self._kept(request)
        if pieces is None:
            ids = self._tokens(field, request.prompt)
        else:
            context, characters = self._info.max_model_len, sum(map(len, pieces))
            most = MAX_CHARACTERS_A_TOKEN * context
            if characters <= most:
                ids = self._tokens(field, self._encode(request, pieces))
            else:
                # The cut may change the tokens next to it, so those must be among the dropped.
                end = self._encode(request, _last_characters(pieces, most)) if kept else []
                if not kept or len(end) < kept + _TOKENS_NEAR_A_CUT:
                    message = (
                        f"the prompt has {characters} characters, and a context of {context} "
                        f"tokens takes at most {most}"
                    )
                    raise RequestError("context_length_exceeded", field, message)
                ids = self._tokens(field, end)
        return ids[-kept:].copy() if kept else ids

    def _kept(self, request: Request) -> int | None:
        kept, context = request.truncate_prompt_tokens, self._info.max_model_len
        if kept == -1:
            room = request.max_tokens or 1
            return context - (room if room < context else 1)
        if kept and kept > context:
            expected = f"at most the context of {context}, or -1 for as many as fit"
            raise invalid("truncate_prompt_tokens", kept, expected)
        return kept

    def _encode(self, request: Request, pieces: list[str]) -> list[int]:
        special = request.add_special_tokens
        return self._tokenizer.encode(
            pieces, request.messages is None if special is None else special
        )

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
        ends = self.end_ids
        if request.end_ids is not None:
            ends = self._tokens("end_ids", request.end_ids).tolist()
        return stops if request.ignore_eos else stops + [[end] for end in ends]

    def _sampling(self, request: Request, grammar: str | None) -> Sampling:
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
            grammar=grammar,
        )


def _last_characters(pieces: list[str], count: int) -> list[str]:
    end = []
    for piece in reversed(pieces):
        if count > 0:
            end.append(piece[-count:])
        count -= len(piece)
    return end[::-1]
