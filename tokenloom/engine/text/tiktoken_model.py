"""Converts Kimi's `tiktoken.model` into a `tokenizer.json`.

The file holds only the ranks of the tokens. How text is split before they are merged is in the
checkpoint's code, which is never run, and transformers would take GPT-4's pattern in its place.
"""

import base64
from pathlib import Path

from tokenizers import AddedToken

from tokenloom.engine.models.hf_config import read_json

_UPPER, _LOWER = (
    rf"[{one}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for one in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{{L}}\p{{N}}]?{}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PIECES = (
    r"\p{Han}+",
    _WORD.format(f"{_UPPER}*{_LOWER}+"),
    _WORD.format(f"{_UPPER}+{_LOWER}*"),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_RESERVED_TOKENS = 256  # They follow the ranks, and tokenizer_config.json names some of them.


def write_tokenizer_json(folder: Path) -> None:
    """Add a `tokenizer.json` to a folder that has Kimi's tokenizer files."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    config = read_json(folder / "tokenizer_config.json")
    if "tokenization_kimi." not in str(config.get("auto_map")):
        raise ValueError(
            "of tiktoken.model files, only Kimi's is known; name a folder that has a "
            "tokenizer.json with the tokenizer setting"
        )
    lines = (folder / "tiktoken.model").read_text("utf-8-sig").splitlines()
    pairs = (line.split() for line in lines if line.strip())
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}

    converter = TikTokenConverter(pattern="|".join(_KIMI_PIECES))
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own needs tiktoken, which caches by path.
    tokenizer = converter.converted()
    named = {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    ids = range(len(ranks), max(len(ranks) + _RESERVED_TOKENS, max(named, default=0) + 1))
    tokens = (named.get(id_, {"content": f"<|reserved_token_{id_}|>"}) for id_ in ids)
    tokenizer.add_tokens(
        [
            AddedToken(one["content"], normalized=False, special=one.get("special", True))
            for one in tokens
        ]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
