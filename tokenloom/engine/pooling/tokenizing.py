"""Tokenizes a pooling model's texts or pairs of texts, and packs them in chunks.

A chunk is tokenized in one call, which holds no GIL. Texts are encoded without special tokens, so
that a query is encoded once for all its documents, and a text can be cut between its special
tokens. Those are then added as the tokenizer's own template places them.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tokenloom.engine.errors import ConfigError, RequestError, invalid
from tokenloom.engine.messages import WorkerInfo
from tokenloom.engine.models.specs.pooling import PoolingSpec, TokenScoreSpec
from tokenloom.engine.pooling.scheduler import PackedTexts
from tokenloom.engine.text.escaping import starts_of
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.engine.validation import checked_list, checked_text, token_array

CHUNK_TEXTS, CHUNK_CHARACTERS = 512, 1 << 16
# A text is read only up to this many characters for each token of the context, and at least a
# chunk's. That bounds the time for which one text can occupy the tokenizer.
CHARACTERS_PER_TOKEN = 64

Ids = list[int]
Row = tuple[Ids, int]  # an input's tokens, and how many of them have the first type


@dataclass(frozen=True)
class TextOptions:
    """What a call asks for in preparing its texts."""

    field: str  # the caller's name for the texts
    prompt: str
    limit: int  # in tokens
    truncates: bool
    cuts_left: bool
    add_special_tokens: bool = True
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None


@dataclass(frozen=True)
class _Layout:
    """The special tokens around one text or two."""

    before: Ids
    between: Ids
    after: Ids
    second_type_from: int | None = None  # the index in `between` at which the type changes

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class TextPacker:
    """Turns a call's inputs into `PackedTexts`. Any thread may use it."""

    def __init__(self, pooling: PoolingSpec, tokenizer: Tokenizer, info: WorkerInfo) -> None:
        self._format, self._tokenizer, self._vocab_size = pooling.text, tokenizer, info.vocab_size
        self._hf = hf = tokenizer.hf_tokenizer
        self._backend, self.cuts_left = hf.backend_tokenizer, hf.truncation_side == "left"
        self._max_characters = max(CHUNK_CHARACTERS, CHARACTERS_PER_TOKEN * info.max_model_len)
        has_types = pooling.tables is not None and pooling.tables.types > 1
        self._single = self._layout(["a"], False)
        self._pair = self._layout(
            ["a", "a"], has_types and "token_type_ids" in hf.model_input_names
        )
        added = self._backend.get_added_tokens_decoder()
        self._special = {id_: token.content for id_, token in added.items() if token.special}
        self._special_starts = starts_of(self._special.values())
        self._sentinel, template = secrets.token_hex(16), tokenizer.template.source or ""
        knows_pairs = all(
            re.search(f"[\"']{role}[\"']", template) for role in ("query", "document")
        )
        as_chat = pooling.text.as_chat
        self._texts_as_chat = bool(as_chat)
        self._pairs_as_chat = knows_pairs if as_chat is None else as_chat
        asks_a_question = any(isinstance(layer, TokenScoreSpec) for layer in pooling.head)
        if (as_chat and not template) or (as_chat is None and asks_a_question and not knows_pairs):
            raise ConfigError(
                "the model needs a chat template that writes its input, which for a reranker has "
                "the roles 'query' and 'document': set chat_template, as docs/pooling.md shows"
            )

    def chunks(
        self, texts: Sequence[Any], options: TextOptions, queries: Sequence[Any] = ()
    ) -> Iterator[PackedTexts]:
        """Yield the texts in chunks. With `queries`, one or one for each, they are pairs."""
        skipped, start = self._skipped(options), 0
        while start < len(texts):
            own, asked, size = [], [], 0
            for at in range(start, min(start + CHUNK_TEXTS, len(texts))):
                own.append(
                    self._checked(texts[at], options, f"{options.field}[{at}]", bool(queries))
                )
                if queries:
                    asked.append(self._checked(queries[at % len(queries)], options, "query", True))
                size += len(own[-1]) + len(options.prompt) + (len(asked[-1]) if asked else 0)
                if size >= CHUNK_CHARACTERS:
                    break
            rows = self._pairs(asked, own, options) if queries else self._texts(own, options)
            yield self._packed(rows, options, start, skipped)
            start += len(own)

    def _checked(self, given: Any, options: TextOptions, name: str, paired: bool) -> str | Ids:
        """Return a text, or token ids, which get no prompt and no special tokens."""
        field = name.partition("[")[0]
        try:
            if not isinstance(given, str) and not paired:
                if not isinstance(given, list | tuple | np.ndarray):
                    raise invalid(name, given, "text or token ids")
                ids: Ids = token_array(name, checked_list(name, given), self._vocab_size).tolist()
                return ids
            if isinstance(given, str) and len(given) > (most := self._max_characters):
                if not options.truncates:
                    raise _too_long(name, f"{len(given)} characters", f"{most} characters")
                given = given[-most:] if options.cuts_left else given[:most]
            text = checked_text(name, given)
        except RequestError as error:
            raise RequestError(error.code, field, error.message) from None
        return text.lower() if self._format.lower_case else text

    def _texts(self, texts: list[str | Ids], options: TextOptions) -> list[Row]:
        layout = self._single if options.add_special_tokens else _Layout([], [], [])
        room, rows = options.limit - layout.size, []
        prompt, strings = self._prompt(options), [one for one in texts if isinstance(one, str)]
        encoded = iter([] if self._texts_as_chat else self._encode([prompt + s for s in strings]))
        for text in texts:
            if not isinstance(text, str):
                ids = _cut(text, options.limit, options) if options.truncates else text
            elif self._texts_as_chat:
                ids = self._chat({"user": text}, options)
            else:
                ids = next(encoded)
                ids = _cut(ids, room, options) if options.truncates else ids
                ids = layout.before + ids + layout.after
            rows.append((ids, len(ids)))
        return rows

    def _pairs(self, queries: list[Any], documents: list[Any], options: TextOptions) -> list[Row]:
        limits = options.max_tokens_per_query, options.max_tokens_per_doc
        if self._pairs_as_chat:
            pairs = zip(*map(self._shortened, (queries, documents), limits), strict=True)
            chats = (self._chat({"query": q, "document": d}, options) for q, d in pairs)
            return [(ids, len(ids)) for ids in chats]
        layout, prompt, distinct, rows = self._pair, self._prompt(options), list(set(queries)), []
        by_query = dict(zip(distinct, self._encode([prompt + q for q in distinct]), strict=True))
        for query, second in zip(queries, self._encode(documents), strict=True):
            first, second = by_query[query][: limits[0]], second[: limits[1]]
            if options.truncates:
                sizes = _longest_first(len(first), len(second), options.limit - layout.size)
                first, second = _cut(first, sizes[0], options), _cut(second, sizes[1], options)
            ids = layout.before + first + layout.between + second + layout.after
            if layout.second_type_from is None:
                rows.append((ids, len(ids)))
            else:
                rows.append((ids, len(layout.before) + len(first) + layout.second_type_from))
        return rows

    def _chat(self, turns: dict[str, str], options: TextOptions) -> Ids:
        """Write an input with the chat template. A cut keeps what that puts after the last text."""
        turns = ({"system": self._prompt(options)} if options.prompt else {}) | turns
        # A special token in a text is split, so that a document cannot end its own turn.
        escaped = {
            role: self._special_starts.sub(lambda found: found[0] + self._sentinel, text)
            for role, text in turns.items()
        }
        ids = self._tokenizer.encode(self._render(escaped).split(self._sentinel), False)
        if not options.truncates or len(ids) <= options.limit:
            return ids
        ending = self._render(dict.fromkeys(turns, self._sentinel)).rpartition(self._sentinel)[2]
        if options.cuts_left:
            return ids[-options.limit :]
        (after,) = self._encode([ending])
        return ids[: max(options.limit - len(after), 0)] + after

    def _render(self, turns: dict[str, str]) -> str:
        try:
            text: str = self._hf.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns.items()],
                chat_template=self._tokenizer.template.source,
                add_generation_prompt=self._format.add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template may raise anything.
            message = f"the chat template cannot write this input: {ascii(error)[:200]}"
            raise RequestError("invalid_value", None, message) from None
        return text

    def _shortened(self, texts: list[str], limit: int | None) -> list[str]:
        """Cut each text after its first `limit` tokens."""
        if limit is None:
            return texts
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [
            text[: one.token_to_chars(limit)[0]] if len(one) > limit else text
            for text, one in zip(texts, encodings, strict=True)
        ]

    def _packed(
        self, rows: list[Row], options: TextOptions, start: int, skipped: int
    ) -> PackedTexts:
        if (pad_id := self._format.trailing_pad_id) is not None:
            for ids, _ in rows:
                while len(ids) > 1 and ids[-1] == pad_id:
                    ids.pop()
        lengths = np.array([len(ids) for ids, _ in rows], np.int32)
        for at in np.flatnonzero((lengths > options.limit) | (lengths == 0)):
            name = f"{options.field}[{start + at}]"
            if not lengths[at]:
                raise RequestError("invalid_value", options.field, f"{name} has no tokens")
            raise _too_long(name, f"{lengths[at]} tokens", f"{options.limit} tokens")
        flat = np.fromiter(chain.from_iterable(ids for ids, _ in rows), np.int32, lengths.sum())
        if flat.max() >= self._vocab_size:
            message = f"{options.field} has the token {flat.max()}, which the model lacks"
            raise RequestError("invalid_value", options.field, message)
        first_lengths = np.array([first for _, first in rows], np.int32)
        return PackedTexts(flat, lengths, first_lengths, np.minimum(lengths - 1, skipped))

    def _skipped(self, options: TextOptions) -> int:
        """Count the tokens at a text's start that the pooling leaves out."""
        if self._format.pools_prompt or self._texts_as_chat or not options.prompt:
            return 0
        ids = self._tokenizer.encode([self._prompt(options)], options.add_special_tokens)
        return len(ids) - bool(ids and ids[-1] in self._special)

    def _prompt(self, options: TextOptions) -> str:
        return options.prompt.lower() if self._format.lower_case else options.prompt

    def _encode(self, texts: list[str]) -> list[Ids]:
        return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _layout(self, texts: list[str], has_types: bool) -> _Layout:
        """Find where the tokenizer puts its special tokens, by encoding one text or a pair."""
        encoding = self._backend.encode(*texts)
        ids, own = encoding.ids, np.flatnonzero(np.equal(encoding.special_tokens_mask, 0))
        first_end, second = own[len(own) // len(texts) - 1] + 1, own[-len(own) // len(texts)]
        types = encoding.type_ids[first_end : second + 1]
        changes = types.index(1) if has_types and 1 in types else None
        return _Layout(ids[: own[0]], ids[first_end:second], ids[own[-1] + 1 :], changes)


def _cut(ids: Ids, count: int, options: TextOptions) -> Ids:
    count = max(count, 0)
    return ids[max(len(ids) - count, 0) :] if options.cuts_left else ids[:count]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Return how many tokens each text of a pair keeps. The longer one loses tokens first."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _too_long(name: str, size: str, limit: str) -> RequestError:
    message = (
        f"{name} takes {size}, and the model's maximum context length is {limit}; split it, give "
        "truncate_prompt_tokens=-1, or start the model with truncate_inputs"
    )
    return RequestError("context_length_exceeded", name.partition("[")[0], message)
