"""The few fields that cannot go together. A test holds docs/requests.md to these tables."""

from collections.abc import Callable
from typing import Any

from tokenloom.engine.errors import RequestError
from tokenloom.engine.request import Request

_NO_SAMPLING = "beam search does not sample"
_NO_TEXT = "beams are chosen on the device, which knows no text"
_ONE_EACH = "it has an entry for each prompt token, so truncate both yourself"
_UNDRAFTED = ("beam_width", "top_p_decay", "logits_processor", "batched_logits_processor")
EXCLUSIONS = {
    ("beam_width", "temperature"): _NO_SAMPLING,
    ("beam_width", "top_k"): _NO_SAMPLING,
    ("beam_width", "top_p"): _NO_SAMPLING,
    ("beam_width", "min_p"): _NO_SAMPLING,
    ("beam_width", "top_p_decay"): _NO_SAMPLING,
    ("beam_width", "stop"): _NO_TEXT,
    ("beam_width", "structured_outputs"): _NO_TEXT,
    ("position_ids", "truncate_prompt_tokens"): _ONE_EACH,
    ("prompt_extra_ids", "truncate_prompt_tokens"): _ONE_EACH,
    ("pooling", "max_tokens"): "an embedding is of the prompt alone",
    ("pooling", "beam_width"): "an embedding is of the prompt alone",
    ("keep_cache", "warmup"): "a warm-up leaves nothing in the cache",
    ("pooling", "draft_tokens"): "an embedding is of the prompt alone",
    ("draft_tokens", "lookahead"): "a request with drafts of its own gets none from the server",
    **{
        (drafts, other): "it needs each token to be final before the next is drawn"
        for drafts in ("draft_tokens", "lookahead")
        for other in _UNDRAFTED
    },
}
NEEDS = {
    "length_penalty": "beam_width",
    "early_stopping": "beam_width",
    "beam_diversity_rate": "beam_width",
    "top_p_min": "top_p_decay",
    "top_p_reset_id": "top_p_decay",
    "prompt_extra_ids": "prompt_table",
    "draft_logits": "draft_tokens",
    "draft_threshold": "draft_logits",
}
_FIRSTS = {first for first, _ in EXCLUSIONS} | NEEDS.keys()
# Where a field's value may ask for nothing though it is not false.
_IN_USE: dict[str, Callable[[Any], bool]] = {
    "beam_width": lambda width: width > 1,
    "temperature": lambda temperature: temperature not in (0, 1),
    "top_k": lambda count: count > 0,
    "top_p": lambda share: share < 1,
    "top_p_decay": lambda factor: factor < 1,
    "length_penalty": lambda exponent: exponent != 1,
    **dict.fromkeys(
        ("top_p_reset_id", "prompt_table", "draft_logits", "draft_threshold"), lambda _: True
    ),
}


def check_conflicts(request: Request) -> None:
    given = vars(request)
    if _FIRSTS.isdisjoint(given):
        return
    named = {name for pair in (*EXCLUSIONS, *NEEDS.items()) for name in pair}
    used = {name for name in named & given.keys() if _IN_USE.get(name, bool)(given[name])}
    for (first, second), reason in EXCLUSIONS.items():
        if first in used and second in used:
            raise RequestError("conflict", second, f"{second} cannot go with {first}: {reason}")
    for field, needed in NEEDS.items():
        if field in used and needed not in used:
            raise RequestError("conflict", field, f"{field} has no effect without {needed}")
