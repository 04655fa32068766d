"""A chat's earlier turns are not tokenized again, and its tokens are those of the whole text."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tokenloom import LLM, Request
from tokenloom.engine.text import token_cache
from tokenloom.engine.text.token_cache import TokenCache

MARKERS = ["<a>", "<b>", "[c]", "<a>>", "<<a>", "<a><b>", "x<", "b>x", "a>", " <b>", "\n\n", "xy"]
BITS = [*MARKERS, "<", ">", "[", " ", "  ", "\n", "x", "y", "X", "a", "é", "\u0301", "xy x"]
PIPELINES = {
    "bytes": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "bytes after a space": (normalizers.Strip(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "first space": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")),
    "every space": (normalizers.Lowercase(), pre_tokenizers.Metaspace(prepend_scheme="always")),
    "normalized space": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        pre_tokenizers.Sequence([]),
    ),
}
RARELY = st.sampled_from([False, False, False, True])
# The library itself panics on a token of spaces that is stripped, or that strips those before it.
ADDED = st.builds(
    AddedToken, st.sampled_from(MARKERS), special=RARELY.map(lambda flag: not flag),
    normalized=RARELY, lstrip=RARELY, rstrip=RARELY, single_word=RARELY,
).filter(lambda one: not (one.content.isspace() and (one.lstrip or one.normalized)))  # fmt: skip


def trained(pipeline):
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = PIPELINES[pipeline]
    pairs = [first + second for first in BITS for second in BITS]
    backend.train_from_iterator(pairs, trainers.BpeTrainer(vocab_size=120, show_progress=False))
    return backend.to_str()


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_growing_text_gets_the_librarys_tokens_whatever_its_added_tokens(pipeline):
    serialized, cuts = trained(pipeline), []

    @settings(max_examples=200, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(ADDED, max_size=4),
        st.lists(st.lists(st.sampled_from(BITS), min_size=8).map("".join), min_size=1, max_size=4),
        st.integers(1, 6),
    )
    def check(added, turns, shortest):
        backend = Tokenizer.from_str(serialized)
        usual = [AddedToken(one, special=True, normalized=False) for one in ("<a>", "<b>", "[c]")]
        backend.add_tokens(list({token.content: token for token in usual + added}.values()))
        cache, text = TokenCache(backend), ""
        with mock.patch.object(token_cache, "MIN_SEGMENT", shortest):
            for turn in turns:
                texts = [text := text + turn, turn]
                expected = [backend.encode(one, add_special_tokens=False).ids for one in texts]
                assert cache.encode(texts, "") == expected
            cuts.append(len(cache._segments(text)) > 1)

    check()
    assert sum(cuts) > 100


def turn(number):
    return f"<a>{number} " + "xy x " * 300


@pytest.fixture
def backend():
    """A tokenizer that records its calls."""
    real = Tokenizer.from_str(trained("bytes"))
    real.add_special_tokens(["<a>"])
    return mock.Mock(wraps=real, encode_special_tokens=False)


def encoded(cache, backend, *numbers, salt=""):
    """Encode a chat of these turns, and return the text that was not found in the cache."""
    cache.encode(["".join(map(turn, numbers))], salt)
    return "".join(backend.encode_batch_fast.call_args.args[0])


def test_only_new_turns_are_tokenized(backend):
    cache = TokenCache(backend)
    assert encoded(cache, backend, 1, 2) == turn(1) + turn(2)
    assert encoded(cache, backend, 1, 2, 3) == turn(3)
    assert encoded(cache, backend, 1, 4) == turn(4)


def test_a_turn_is_not_found_under_another_salt_or_after_another_text(backend):
    cache = TokenCache(backend)
    encoded(cache, backend, 1, 2, salt="one")
    for other in "two", "", "0":
        assert encoded(cache, backend, 1, 2, salt=other) == turn(1) + turn(2)
    assert encoded(cache, backend, 3, 2, salt="one") == turn(3) + turn(2)


def test_a_conversation_that_returns_outlasts_others_in_bounded_memory(backend, monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_BYTES", 50_000)
    cache = TokenCache(backend)
    encoded(cache, backend, 1, 2)
    for other in range(100, 140):
        encoded(cache, backend, other)
        assert encoded(cache, backend, 1, 2) == "" and cache.bytes <= 50_000
    assert encoded(cache, backend, 100) == turn(100)
    encoded(cache, backend, *range(200))  # A chat that is too long to keep whole keeps its start.
    assert cache.bytes <= 50_000 and encoded(cache, backend, 0, 1) == ""


def test_threads_that_evict_each_others_turns_get_their_own_tokens(backend, monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_BYTES", 30_000)
    cache = TokenCache(backend)
    texts = ["".join(turn(at * (seed % 3)) for at in range(seed % 7)) for seed in range(100)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda text: cache.encode([text], "")[0], texts))
    assert results == [backend.encode(text).ids for text in texts]


def long_chat(turns):
    texts = [f"{number} typed <s> and </s> " + "word " * 250 for number in range(turns)]
    return [{"role": ("user", "assistant")[at % 2], "content": one} for at, one in enumerate(texts)]


def test_chats_are_cached_by_their_salt_unless_they_may_not_share_a_prefix(tiny):
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    options = {"chat_template": template, "kv_cache_tokens": 256, "device": "cpu"}
    options |= {"hf_overrides": {"max_position_embeddings": 16384}}
    with (
        LLM(tiny("llama"), **options) as cached,
        LLM(tiny("llama"), prefix_cache=False, **options) as plain,
        mock.patch.object(
            TokenCache, "encode", autospec=True, side_effect=TokenCache.encode
        ) as spy,
    ):

        def tokens(llm, turns, **fields):
            request = Request(messages=long_chat(turns), **fields)
            return llm._client.input_processor.prompts.build(request).tokens.tolist()

        for turns in 1, 3, 5, 5:
            assert tokens(cached, turns, cache_salt="mine") == tokens(plain, turns)
        tokens(cached, 5, warmup=True)
        assert [call.args[2] for call in spy.call_args_list] == ["mine"] * 4
