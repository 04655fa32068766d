"""Limits come before the work that they bound, and large work stays off the event loop."""

import asyncio
import json
import threading
import tracemalloc
from contextlib import contextmanager

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from tests.support.scripted import END, HI, in_a_loop, model, serving
from tests.support.serving.offline_gateway import offline_gateway, store_in_memory, until
from tokenloom import Request, RequestError
from tokenloom.engine.errors import quoted
from tokenloom.engine.frontend.output_processor import RequestState
from tokenloom.engine.text.chat_template import ChatTemplate
from tokenloom.engine.text.escaping import starts_of
from tokenloom.rayapp.http import bodies
from tokenloom.rayapp.http.protocols.openai.transcription_form import form_fields
from tokenloom.rayapp.http.serialization import JSON, MSGPACK, json_in_slices

MANY = 6_000_000
ROUTES = [
    "/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/generate", "/tokenize",
    "/detokenize", "/admin/set_limits",
]  # fmt: skip


def json_body(item):
    return b'{"prompt": [' + (item + b",") * MANY + b"1]}"


def msgpack_body(item):
    return b"\x81\xa6prompt\xdd" + MANY.to_bytes(4, "big") + item * MANY


@contextmanager
def memory_below(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def error_of(reply):
    error = reply.json()["error"]
    return reply.status_code, error["code"], error["param"]


def threads_of(monkeypatch, owner, name):
    """Return a list that records, for each call of the method, whether it ran on the loop."""
    on_loop, method = [], getattr(owner, name)

    def noted(*arguments):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return method(*arguments)

    monkeypatch.setattr(owner, name, noted)
    return on_loop


@pytest.mark.parametrize(
    ("path", "kind", "make", "item"),
    [
        *((path, JSON, json_body, b"[1]") for path in ROUTES),
        ("/v1/completions", JSON, json_body, b"1"),
        ("/generate", JSON, lambda item: json_body(item).decode().encode("utf-16"), b'"\\""'),
        ("/generate", JSON, lambda item: b'{"prompt": "' + item * 2 * MANY + b'"}', b"\\n"),
        ("/generate", MSGPACK, msgpack_body, b"\x91\x01"),
        ("/admin/set_limits", MSGPACK, msgpack_body, b"\x01"),
    ],
)
@in_a_loop
async def test_a_body_of_millions_of_values_is_refused_undecoded(path, kind, make, item):
    async with serving(model(), model().says("Hi")) as server:
        raw = make(item)
        with memory_below(2 * len(raw) + (8 << 20)):
            reply = await server.http.post(path, content=raw, headers={"content-type": kind})
        assert error_of(reply) == (413, "body_too_large", None)


@pytest.mark.parametrize(
    ("kind", "encode"),
    [
        (JSON, lambda body: json.dumps(body, ensure_ascii=False).encode()),
        (JSON, lambda body: json.dumps(body).encode()),
        (MSGPACK, msgpack.packb),
    ],
    ids=["raw", "escaped", "msgpack"],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: "a" * 20_000_000 + "😀",
        lambda: "€" + "a" * 34_000_000,
        lambda: ["a" * 100_000 + "😀"] * 200,
    ],
    ids=["emoji", "euro", "many"],
)
@in_a_loop
async def test_text_that_one_character_would_widen_is_refused_undecoded(kind, encode, make):
    async with serving(model(), model().says("Hi")) as server:
        raw = encode({"prompt": make()})
        with memory_below(len(raw) + (8 << 20)):
            reply = await server.http.post("/generate", content=raw, headers={"content-type": kind})
        assert error_of(reply) == (413, "body_too_large", None)


@in_a_loop
async def test_a_form_is_refused_as_soon_as_its_wide_text_passes_the_limit(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_WIDE_BYTES", 1 << 20)
    value = b'--b\r\nContent-Disposition: form-data; name="stop[]"\r\n\r\n' + b"a" * 100_000
    raw = (value + "😀\r\n".encode()) * 50 + b"--b--\r\n"
    with memory_below(len(raw)), pytest.raises(RequestError, match="beyond Latin-1"):
        await form_fields(raw, Headers({"content-type": "multipart/form-data; boundary=b"}))


def test_an_emoji_beside_a_large_image_does_not_widen_the_image():
    body = {"text": "What is this? 😀", "image": "a" * 20_000_000}
    raw = json.dumps(body, ensure_ascii=False).encode()
    with memory_below(2 * len(raw) + (8 << 20)):
        assert bodies.json_fields(raw) == body


@given(st.text('a\\u"é€😀'), st.integers(1, 9))
def test_text_in_slices_decodes_as_it_would_whole_or_is_refused_alike(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SLICE", size)
        patch.setattr(bodies, "_LARGE_BYTES", 0)
        for document in json.dumps({"a": text}, ensure_ascii=False), f'{{"a": "{text}"}}':
            try:
                expected = json.loads(document)
            except ValueError:
                with pytest.raises(RequestError, match="not JSON"):
                    bodies.json_fields(document.encode())
            else:
                assert bodies.json_fields(document.encode()) == expected


@in_a_loop
async def test_a_gateway_refuses_such_a_body_itself_in_every_format(monkeypatch):
    store_in_memory(monkeypatch)
    form = {f"field{at}": "[" + "[1]," * 200_000 + "1]" for at in range(20)}
    async with offline_gateway("a") as gateway:
        post = gateway.http.post
        replies = [
            await post("/v1/completions", content=json_body(b"1")),
            await post("/generate", content=msgpack_body(b"\1"), headers={"content-type": MSGPACK}),
            await post("/v1/audio/transcriptions", data=form, files={"file": b"RIFF"}),
        ]
    assert [error_of(reply) for reply in replies] == [(413, "body_too_large", None)] * 3


def objects_in(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(objects_in, value.values()))
    return 1 + sum(map(objects_in, value)) if isinstance(value, list) else isinstance(value, str)


TEXT = st.text('\\"[{,é\n')
VALUES = st.recursive(
    TEXT | st.integers(-(1 << 40), 1 << 40) | st.none() | st.floats(),
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
)


@given(VALUES, st.integers(1, 9))
def test_objects_are_counted_exactly_wherever_the_slices_end(value, size):
    value = [value] * 2
    text, count = json.dumps(value), objects_in(value)
    slices = [text[at : at + size] for at in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        for add, content in ("add_json", slices), ("add_msgpack", msgpack.packb(value)):
            patch.setattr(bodies, "MAX_OBJECTS", count)
            getattr(bodies.ValueCounter(), add)(content)
            patch.setattr(bodies, "MAX_OBJECTS", count - 1)
            with pytest.raises(RequestError, match="strings, lists and objects"):
                getattr(bodies.ValueCounter(), add)(content)


def test_a_large_body_within_the_limits_is_decoded_as_any_other():
    body = {"text": '[{,"\\' * 600_000, "numbers": [1, -0.5, 1e30, float("-inf")] * 50_000}
    assert bodies.json_fields(json.dumps(body).encode("utf-8-sig")) == body
    assert bodies.msgpack_fields(msgpack.packb(body)) == body
    assert json.loads(json_in_slices(body | {"lazy": iter([{}, 2])})) == body | {"lazy": [{}, 2]}


def test_msgpack_lists_get_no_memory_for_lengths_that_they_only_claim():
    raw = b"\xdc\xff\xff" * 500 + b"\1" * 65536
    with memory_below(4 << 20), pytest.raises(RequestError, match="not msgpack"):
        bodies.msgpack_fields(raw)


CALL = {"function": {"name": "now", "arguments": '{"a": [' + "[]," * 300_000 + "1]}"}}


@pytest.mark.parametrize(
    ("field", "make"),
    [
        ("messages", lambda: [{"role": "user", "content": "<|turn|>" * 1_000_000}]),
        ("messages", lambda: [{"role": "assistant", "tool_calls": [CALL] * 60}]),
        ("chat_template_kwargs", lambda: {"opening": ["a" * 1000] * 20_000}),
        ("tools", lambda: [{"type": "function", "function": ["a" * 1000] * 20_000}]),
        ("stop", lambda: np.zeros((1 << 24, 0))),
        ("allowed_token_ids", lambda: np.zeros(1 << 23, np.uint8)),
        ("logit_bias", lambda: ["a" * 10_000, *[""] * 1000]),
        ("draft_logits", lambda: [["a" * 10_000, *[0.5] * 1000]]),
        ("media", lambda: [0] * 200_000),
    ],
)
def test_a_field_past_its_limit_is_refused_before_it_is_copied(field, make):
    hermes, fields = model("hermes"), {field: make()}
    with memory_below(4 << 20), pytest.raises(RequestError) as refusal:
        hermes.process(**fields)
    assert refusal.value.field == field


def test_a_chat_of_special_tokens_is_refused_or_truncated_without_tokenizing_it_all(monkeypatch):
    tiny, chat = model(), [{"role": "user", "content": "</s>" * 10_000}]
    encode, pieces_seen = tiny.tokenizer.encode, []

    def noted(pieces, special):
        pieces_seen.append(len(pieces))
        return encode(pieces, special)

    monkeypatch.setattr(tiny.tokenizer, "encode", noted)
    with pytest.raises(RequestError) as refusal:
        tiny.process(messages=chat)
    assert refusal.value.code == "context_length_exceeded" and not pieces_seen
    short = tiny.request(messages=[{"role": "user", "content": "</s>" * 100}]).prompt
    kept = tiny.request(messages=chat, truncate_prompt_tokens=200).prompt
    assert kept.tolist() == short[-200:].tolist() and max(pieces_seen) < 3000


@given(st.lists(st.text("<|a(", min_size=2, max_size=5)), st.text("<|a("))
def test_the_prefix_tree_finds_the_start_of_every_special_token(tokens, text):
    starts = [at for at in range(len(text)) if text.startswith(tuple(tokens), at)]
    assert [found.start() for found in starts_of(tokens).finditer(text)] == starts


def test_an_error_quotes_little_of_a_large_value():
    nested = "a" * 100
    for _ in range(6):
        nested = [nested] * 6
    values = nested, bytes(1 << 22), np.zeros([6] * 7), dict.fromkeys(range(1 << 18))
    with memory_below(1 << 18):
        assert all(len(quoted(value)) < 2000 for value in values)


@in_a_loop
async def test_fields_count_once_for_each_prompt_of_a_list():
    async with serving(model(), model().says("Hi")) as server:
        words = {"bad_words": [[100] * 128] * 64}
        reply = await server.http.post("/v1/completions", json={"prompt": ["a"] * 2048, **words})
        assert error_of(reply) == (400, "invalid_value", "bad_words")
        table = {"prompt_table": [[0.5] * 8] * 8192}
        reply = await server.http.post("/v1/embeddings", json={"input": ["a"] * 2048, **table})
        assert error_of(reply) == (400, "invalid_value", "prompt_table")
        assert not server.jobs
        reply = await server.http.post("/v1/completions", json={"prompt": ["a"] * 2, **words})
        assert reply.status_code == 200


@in_a_loop
async def test_an_echo_counts_in_the_answer_once_for_each_sample():
    async with serving(model(), model().says("Hi")) as server:
        body = {"prompt": "a" * 2000, "echo": True, "logprobs": 100, "n": 128}
        reply = await server.http.post("/generate", json=body, headers={"accept": MSGPACK})
        assert error_of(reply)[:2] == (400, "answer_too_large")


@in_a_loop
async def test_large_template_variables_are_rendered_off_the_event_loop(monkeypatch):
    async with serving(model("hermes"), model().says("Hi")) as server:
        on_loop = threads_of(monkeypatch, ChatTemplate, "render")
        for opening in "a", ["a"] * 2000:
            body = {"messages": HI, "chat_template_kwargs": {"opening": opening}}
            await server.http.post("/v1/chat/completions", json=body)
    assert on_loop == [True, False]


@in_a_loop
async def test_text_is_tokenized_while_every_media_thread_waits():
    threads, downloaded = model().input_processor.media.loader.threads, threading.Event()
    downloads = [threads.submit(downloaded.wait, 60) for _ in range(threads._max_workers)]
    try:
        async with serving(model(), model().says("Hi")) as server:
            reply = await server.http.post("/tokenize", json={"prompt": "Hi"})
        assert reply.json()["tokens"][-2:] == model().ids("Hi")
        assert not any(download.done() for download in downloads)
    finally:
        downloaded.set()


@in_a_loop
async def test_a_large_answer_is_built_off_the_event_loop(monkeypatch):
    on_loop = threads_of(monkeypatch, RequestState, "take")
    async with serving(model(), model().says("Hi")) as server:
        for n in 1, 4:
            body = {"prompt": "a" * 1000, "echo": True, "n": n}
            choices = (await server.http.post("/v1/completions", json=body)).json()["choices"]
            assert [choice["text"] for choice in choices] == ["a" * 1000 + "Hi"] * n
    assert on_loop == [True, False]


@pytest.mark.parametrize("fails", [False, True])
@in_a_loop
async def test_updates_wait_for_a_result_on_a_thread_and_none_is_lost(monkeypatch, fails):
    building, may_finish, take = threading.Event(), threading.Event(), RequestState.take

    def slow_take(generation):
        if threading.current_thread() is not threading.main_thread():
            building.set()
            may_finish.wait(60)
        return take(generation)

    monkeypatch.setattr(RequestState, "take", slow_take)
    async with serving(model(), lambda job: [*model().ids("Hello there"), END]) as server:

        async def read(request):
            async with server.engine.run(request, True) as results:
                return [result async for result in results]

        large = asyncio.create_task(read(Request("a" * 1500, echo=True, n=4)))
        await until(building.is_set)
        other = await read(Request("b"))
        assert "".join(delta.outputs[0].text for delta in other) == "Hello there"
        if fails:
            server.engine.transport.connection_lost(None)
        may_finish.set()
        deltas = await large
    assert deltas[-1].state == ("STOPPED" if fails else "FINISHED")
    for index in range(0 if fails else 4):
        text = "".join(o.text for delta in deltas for o in delta.outputs if o.index == index)
        assert text == "a" * 1500 + "Hello there"
