"""Checks the calls `embed`, `score` and `classify`, and turns the head's outputs into answers."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from tokenloom.engine.errors import RequestError, invalid, unknown_name
from tokenloom.engine.messages import Floats, WorkerInfo
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.pooling.scheduler import PackedTexts
from tokenloom.engine.pooling.tokenizing import CHUNK_CHARACTERS, TextOptions, TextPacker
from tokenloom.engine.python_values import builtin
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.engine.validation import boolean, checked_object, checked_text, integer, number

# A call tokenizes only so far ahead of its outputs. That must cover the two steps in flight and the
# next, or the device would wait: a full chunk has at least about 6,000 tokens, or a step's texts.
_MIN_CHUNKS_AHEAD, _STEP_TOKENS_PER_CHUNK_AHEAD = 8, 1500
_MAX_ANSWER_VALUES = 1 << 28  # 1 GiB
_COMMON = (
    "prompt", "prompt_name", "truncate_prompt_tokens", "truncation_side", "priority", "timeout",
)  # fmt: skip
OPTIONS = {
    "embed": (*_COMMON, "add_special_tokens", "dimensions", "normalize"),
    "score": (*_COMMON, "use_activation", "max_tokens_per_query", "max_tokens_per_doc"),
    "classify": (*_COMMON, "add_special_tokens", "use_activation"),
}
_INLINE_CHARACTERS = 2048


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "Softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, axis=1, keepdims=True)),
}


@dataclass
class PoolingCall:
    """A valid call. Its texts are checked and tokenized only as `next_chunk` reaches them."""

    count: int  # of texts or pairs that the model runs
    width: int  # of the head's output
    is_short: bool  # whether it is quick enough to tokenize on an event loop
    priority: int
    timeout: float | None
    _chunks_ahead: int
    _chunks: Iterator[PackedTexts]
    _finish: Callable[[Floats], Floats]
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    tokens: int = 0  # in the chunks so far
    outputs: list[Floats] = field(default_factory=list)  # of those chunks, in order
    _sent: int = 0  # texts
    _chunks_sent: int = 0
    _arrival: float = field(default_factory=time.monotonic)

    @property
    def has_chunks(self) -> bool:
        return self._sent < self.count

    @property
    def wants_chunk(self) -> bool:
        """Whether to tokenize more now, and not to wait for outputs first."""
        return self.has_chunks and self._chunks_sent - len(self.outputs) < self._chunks_ahead

    @property
    def seconds_left(self) -> float | None:
        return None if self.timeout is None else self._arrival + self.timeout - time.monotonic()

    def check_room(self, open_texts: int, most: int | None) -> None:
        """Refuse a call for which a server has no room in its queue, or in an answer."""
        limit = min(most or self.count, _MAX_ANSWER_VALUES // self.width)
        if self.count > limit:
            message = f"the call has {self.count} texts, and the limit is {limit}; send it in parts"
            raise RequestError("invalid_value", None, message)
        if most and open_texts + self.count > most:
            message = (
                f"{open_texts} texts are running or queued, and max_batch_size and max_queued "
                f"allow {most}; try again later"
            )
            raise RequestError("overloaded", None, message)

    def next_chunk(self) -> tuple[Any, ...]:
        """Tokenize more texts, and return the arguments of their control request `pool`."""
        texts = next(self._chunks)
        self.tokens, self._sent = self.tokens + len(texts.ids), self._sent + len(texts.lengths)
        self._chunks_sent += 1
        return self.id, self.priority, list(texts)

    def result(self) -> Floats:
        """Return the answer, once `outputs` is complete."""
        return self._finish(np.concatenate([np.zeros((0, self.width), np.float32), *self.outputs]))

    def timed_out(self) -> RequestError:
        return RequestError("timeout", "timeout", f"the call took over {self.timeout:g} s")


class PoolingInputs:
    """Prepares the calls of one pooling model. `name` is the caller's word for the texts."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, info: WorkerInfo) -> None:
        assert checkpoint.pooling is not None
        self.spec, self._config, self._info = checkpoint.pooling, checkpoint.config, info
        self.width = self.spec.output_size(info.hidden_size)
        self._packer = TextPacker(self.spec, tokenizer, info)

    def described(self) -> dict[str, Any]:
        """Return the entry `pooling` of the control call `info`."""
        spec = self.spec
        return {
            "calls": ["score", "classify"] if spec.labels else ["embed", "score"],
            "modes": list(spec.modes),
            "dimensions": None if spec.labels else min(self.width, spec.dimensions or self.width),
            "normalize": spec.normalize,
            "labels": list(spec.labels),
            "prompts": dict(spec.text.prompts),
        }

    def refusal(self, asked: str) -> RequestError:
        """Return the error for something that this model does not do."""
        kind = "a reranker or classifier" if self.spec.labels else "an embedder"
        calls = " and ".join(self.described()["calls"])
        message = f"the model is {kind}, which cannot {asked}: it takes {calls}, and their routes"
        return RequestError("unsupported", "model", message)

    def embed(self, texts: Any, options: Mapping[str, Any], name: str = "texts") -> PoolingCall:
        """Prepare a call that gives [texts, dimensions], or [dimensions] for a lone text."""
        if self.spec.labels:
            raise self.refusal("embed")
        given = _checked_options("embed", options)
        normalize = boolean("normalize", given.get("normalize", self.spec.normalize))
        asked = integer(1, self.width)("dimensions", given.get("dimensions", self.width))

        def finish(rows: Floats) -> Floats:
            rows = _unit(rows[:, :asked]) if normalize else rows[:, :asked]
            # As in sentence-transformers, a checkpoint's own `truncate_dim` comes last.
            return rows if "dimensions" in given else rows[:, : self.spec.dimensions]

        return self._texts_call(texts, given, name, finish)

    def classify(self, texts: Any, options: Mapping[str, Any], name: str = "texts") -> PoolingCall:
        """Prepare a call that gives [texts, labels], or [labels] for a lone text."""
        if not self.spec.labels:
            raise self.refusal("classify")
        given = _checked_options("classify", options)
        return self._texts_call(texts, given, name, _activation(self.spec.class_activation, given))

    def score(
        self, query: Any, documents: Any, options: Mapping[str, Any], name: str = "documents"
    ) -> PoolingCall:
        """Prepare a call that gives a score for each document, or a row if there are more labels.

        There is one query for all documents, or one for each. An embedder gives the cosine.
        """
        given = _checked_options("score", options)
        (queries, _), (texts, _) = _listed("query", query), _listed(name, documents)
        if len(queries) not in (1, len(texts)):
            message = f"give one query, or one for each of the {len(texts)} {name}"
            raise RequestError("invalid_value", "query", f"{message}, not {len(queries)}")
        text_options = self._text_options(given, name)
        activate = _activation(self.spec.score_activation, given)
        if self.spec.labels:
            chunks = self._packer.chunks(texts, text_options, queries)
            column = 0 if len(self.spec.labels) == 1 else slice(None)
            return self._call(len(texts), given, chunks, lambda rows: activate(rows)[:, column])

        def side(items: Sequence[Any], name: str, most: int | None, *prompts: str) -> Any:
            own = replace(text_options, field=name)
            named = [text for one in prompts if (text := self.spec.text.prompts.get(one))]
            if name != "query" or not given.keys() & {"prompt", "prompt_name"}:
                own = replace(own, prompt=named[0] if named else self.spec.text.default_prompt)
            if most:
                own = replace(own, limit=min(most, own.limit), truncates=True)
            return self._packer.chunks(items, own)

        def cosines(rows: Floats) -> Floats:
            rows = _unit(rows[:, : self.spec.dimensions])
            products: Floats = (rows[: len(queries)] * rows[len(queries) :]).sum(1)
            return products

        both = chain(
            side(queries, "query", text_options.max_tokens_per_query, "query"),
            side(texts, name, text_options.max_tokens_per_doc, "document", "passage", "corpus"),
        )
        return self._call(len(queries) + len(texts), given, both, cosines)

    def _texts_call(
        self, texts: Any, given: dict[str, Any], name: str, finish: Callable[[Floats], Floats]
    ) -> PoolingCall:
        (items, lone), options = _listed(name, texts), self._text_options(given, name)
        chunks = self._packer.chunks(items, options)
        call = self._call(len(items), given, chunks, (lambda x: finish(x)[0]) if lone else finish)
        if len(items) == 1 and isinstance(text := items[0], str):
            call.is_short = len(text) + len(options.prompt) <= _INLINE_CHARACTERS
        return call

    def _call(
        self,
        count: int,
        given: dict[str, Any],
        chunks: Iterator[PackedTexts],
        finish: Callable[[Floats], Floats],
    ) -> PoolingCall:
        most = self._config.max_priority
        priority = integer(-most, most)("priority", given.get("priority", 0))
        timeout = number(0, 30 * 86400)("timeout", given["timeout"]) if "timeout" in given else None
        ahead = max(_MIN_CHUNKS_AHEAD, self._info.max_num_tokens // _STEP_TOKENS_PER_CHUNK_AHEAD)
        return PoolingCall(count, self.width, False, priority, timeout, ahead, chunks, finish)

    def _text_options(self, given: dict[str, Any], name: str) -> TextOptions:
        longest = self._info.max_model_len
        kept = given.get("truncate_prompt_tokens", -1)
        kept = integer(-1, 1 << 30)("truncate_prompt_tokens", kept)
        if kept == 0:
            raise invalid("truncate_prompt_tokens", kept, "-1 or above 0")
        side = given.get("truncation_side", "left" if self._packer.cuts_left else "right")
        if not isinstance(side, str) or side not in ("left", "right"):
            raise invalid("truncation_side", side, "'left' or 'right'")
        parts = {
            part: integer(1, 1 << 30)(part, given[part])
            for part in ("max_tokens_per_query", "max_tokens_per_doc")
            if part in given
        }
        asked = "truncate_prompt_tokens" in given or bool(parts)
        return TextOptions(
            name,
            self._prompt(given),
            longest if kept < 0 else min(kept, longest),
            asked or self._config.truncate_inputs,
            side == "left",
            boolean("add_special_tokens", given.get("add_special_tokens", True)),
            **parts,
        )

    def _prompt(self, given: dict[str, Any]) -> str:
        prompts = self.spec.text.prompts
        if "prompt" in given and "prompt_name" in given:
            raise RequestError("conflict", "prompt", "give prompt or prompt_name, and not both")
        if "prompt_name" in given:
            if (name := checked_text("prompt_name", given["prompt_name"])) not in prompts:
                message = f"{unknown_name('prompt', name, prompts)}; the model has {[*prompts]}"
                raise RequestError("invalid_value", "prompt_name", message)
            return prompts[name]
        prompt = checked_text("prompt", given.get("prompt", self.spec.text.default_prompt))
        if len(prompt) > CHUNK_CHARACTERS:
            raise invalid("prompt", prompt, f"at most {CHUNK_CHARACTERS} characters")
        return prompt


def _checked_options(call: str, options: Mapping[str, Any]) -> dict[str, Any]:
    given = checked_object(call, options, OPTIONS[call])
    return {name: builtin(value) for name, value in given.items()}


def _listed(name: str, given: Any) -> tuple[Sequence[Any], bool]:
    """Return the inputs as a list, and whether a lone text or list of token ids was given."""
    items = given.tolist() if hasattr(given, "tolist") else given
    items = list(items) if isinstance(items, Iterator) else items
    if isinstance(items, str):
        return [items], True
    if not isinstance(items, list | tuple):
        raise invalid(name, given, "a text or a list of texts")
    lone = bool(items) and isinstance(items[0], int | np.integer)
    return [items] if lone else items, lone


def _activation(name: str, given: dict[str, Any]) -> Callable[[Floats], Floats]:
    used = boolean("use_activation", given.get("use_activation", True))
    return _ACTIVATIONS[name if used else "Identity"]


def _unit(rows: Floats) -> Floats:
    scaled: Floats = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return scaled
