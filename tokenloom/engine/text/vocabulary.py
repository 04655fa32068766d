"""The vocabulary as llguidance sees it. Intake and worker both build theirs here, so they agree."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


def build_vocabulary(tokenizer_json: str, vocab_size: int, end_ids: Sequence[int]) -> "LLTokenizer":
    """A finished grammar allows any of `end_ids`. Slow for a large vocabulary: keep the result.

    Raises ValueError for a tokenizer that llguidance cannot read, or one above `vocab_size`.
    """
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=list(end_ids))
    except ValueError:  # the small Gemma 3 models have no row for their tokenizer's last token
        content = json.loads(tokenizer_json)
        content["added_tokens"] = [t for t in content["added_tokens"] if t["id"] < vocab_size]
        return LLTokenizer(json.dumps(content), n_vocab=vocab_size, eos_token=list(end_ids))


def new_matcher(vocabulary: "LLTokenizer", grammar: str) -> "LLMatcher":
    """With its first mask computed, which does much of the work and finds some of the errors."""
    from llguidance import LLMatcher, LLParserLimits

    matcher = LLMatcher(
        vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
    )
    matcher.compute_bitmask()
    return matcher
