"""Kimi's vocabulary, which is published without a tokenizer.json."""

import base64
import codecs
import json
import shutil

import pytest

from tests.support.checkpoints import edit_json
from tokenloom import LLM, ConfigError

MERGED = ["aB", "ab", "a中", "中", "中文", "12", "123", "34"]
NAMED = {"[BOS]": True, "[EOS]": True, "<think>": False}  # whether each is special


@pytest.fixture
def folder(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").unlink()
    tokens = [bytes([byte]) for byte in range(256)] + ["中".encode()[:2], *map(str.encode, MERGED)]
    lines = (b"%s %d\r\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_bytes(codecs.BOM_UTF8 + b"".join(lines))
    added = zip((265, 266, 270), NAMED.items(), strict=True)
    config = {
        "tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {at: {"content": x, "special": flag} for at, (x, flag) in added},
    }  # fmt: skip
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def start(folder):
    return LLM(folder, load_format="dummy", hf_overrides={"vocab_size": 521}, kv_cache_tokens=512)


def test_words_end_at_capitals_and_at_han_characters_and_named_tokens_keep_their_ids(folder):
    rank = {text: 257 + index for index, text in enumerate(MERGED)}
    expected = {
        "aB": [ord("a"), ord("B")],
        "ab": [rank["ab"]],
        "a中文": [ord("a"), rank["中文"]],
        "1234": [rank["123"], ord("4")],
        "[BOS]<think><|reserved_token_267|>": [265, 270, 267],
    }
    with start(folder) as llm:
        results = llm.generate(list(expected), max_tokens=1)
    assert [result.prompt_token_ids for result in results] == list(expected.values())
    assert not (folder / "tokenizer.json").exists()


def test_another_models_ranks_are_refused_since_their_pattern_is_unknown(folder):
    edit_json(folder / "tokenizer_config.json", drop=["auto_map"])
    with pytest.raises(ConfigError, match="only Kimi's is known"):
        start(folder)
