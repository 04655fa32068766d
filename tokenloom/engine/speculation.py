"""The `speculation` setting: how the server drafts, and how much."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenloom.engine.errors import ConfigError, quoted, unknown_name

DEFAULT_MAX_DRAFT_LEN = 16
MOST_DRAFTED = 256  # tokens of one step
_COMMON = {"method": str, "adaptive": bool, "max_batch_size": range(1, MOST_DRAFTED + 1)}
_LENGTH = range(1, 65)
_KEYS: dict[str, dict[str, Any]] = {
    "ngram": {"draft_len": _LENGTH, "ngram": range(1, 17)},
    "draft_model": {"draft_len": _LENGTH, "model": str, "revision": str},
    "lookahead": {"window": range(1, 17), "ngram": range(2, 9), "candidates": range(1, 17)},
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ngram": {"draft_len": 7, "ngram": 4},
    "draft_model": {"draft_len": 4},
    "lookahead": {"window": 4, "ngram": 3, "candidates": 4},
}
_VLLM_NAMES = {"num_speculative_tokens": "draft_len", "prompt_lookup_max": "ngram"}


class Lookahead(NamedTuple):
    window: int
    ngram: int
    candidates: int

    @property
    def depth(self) -> int:
        return self.ngram - 1

    @property
    def tokens(self) -> int:
        """Of a pass, beside the real one."""
        return (self.window + self.candidates) * self.depth


@dataclass(frozen=True)
class Speculation:
    method: str
    adaptive: bool = True
    max_batch_size: int = 64  # a larger batch gets no drafts
    draft_len: int = 0
    ngram: int = 0
    model: str = ""
    revision: str | None = None
    window: int = 0
    candidates: int = 0

    @property
    def lookahead(self) -> Lookahead | None:
        return Lookahead(self.window, self.ngram, self.candidates) if self.window else None

    @property
    def depth(self) -> int:
        """The most tokens that a step can accept of a sequence's drafts."""
        return self.lookahead.depth if self.lookahead else self.draft_len

    @property
    def tokens(self) -> int:
        """The most that they add to it."""
        return self.lookahead.tokens if self.lookahead else self.draft_len


def read_speculation(given: Mapping[str, Any], max_draft_len: int | None) -> Speculation:
    """`max_draft_len` is the default of `draft_len`."""
    if not isinstance(method := given.get("method"), str) or method not in _KEYS:
        raise ConfigError(f"speculation needs a method: {' or '.join(_KEYS)}, not {quoted(method)}")
    allowed, settings = _COMMON | _KEYS[method], dict(_DEFAULTS[method])
    if max_draft_len and "draft_len" in settings:
        settings["draft_len"] = max_draft_len
    for key, value in given.items():
        if (name := _VLLM_NAMES.get(key, key)) not in allowed:
            raise ConfigError(unknown_name(f"key of {method} speculation:", key, allowed))
        if name != key and name in given:
            raise ConfigError(f"speculation: {key} and {name} are the same: give only one")
        kind, value = allowed[name], os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(kind, range) and (type(value) is not int or value not in kind):
            expected = f"an integer from {kind.start} to {kind[-1]}"
        elif isinstance(kind, type) and type(value) is not kind:
            expected = f"of type {kind.__name__}"
        else:
            settings[name] = value
            continue
        raise ConfigError(f"speculation: {key} must be {expected}, not {quoted(value)}")
    if method == "draft_model" and not settings.get("model"):
        raise ConfigError("draft_model speculation needs a model: a Hugging Face name or a folder")
    return Speculation(**settings)
