"""The stage for Ray Data: called as Ray calls it, and in a real pipeline."""

import asyncio

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.support.oracle import random_ids, reference
from tokenloom import ConfigError, RequestError
from tokenloom.rayapp.data import generation_stage

SETTINGS = {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 4096, "max_batch_size": 16}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 4}


def expected(model, prompt, count):
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return reference(model).generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def built(model, **arguments):
    stage = generation_stage(model, **SETTINGS | arguments)
    return stage["fn"](*stage["fn_constructor_args"])


def run(stage, *batches):
    async def together():
        return await asyncio.gather(*(stage(pa.Table.from_pylist(rows)) for rows in batches))

    return asyncio.run(together())


@pytest.fixture(scope="module")
def stage(tiny):
    extract = {"states": lambda result: result.outputs[0].hidden_states}
    fields = GREEDY | {"returns": "hidden_states"}
    return built(tiny("llama"), fields=fields, extract=extract, max_queued=4)


def test_a_bad_row_gets_an_error_and_rows_past_a_full_queue_wait(stage, tiny):
    good = [
        {"id": at, "prompt": random_ids(5, at), "max_tokens": at % 3 or None} for at in range(30)
    ]
    bad = [{"id": 30, "prompt": None, "max_tokens": 1}, {"id": 31, "prompt": [5], "max_tokens": -1}]
    mixed, failed = run(stage, [bad[1], *good], bad)
    assert mixed.drop_columns("states").schema == failed.drop_columns("states").schema
    assert [error["field"] for error in failed["error"].to_pylist()] == ["prompt", "max_tokens"]
    first, *rows = mixed.to_pylist()
    assert first["error"]["code"] == "invalid_value" and first["generated_text"] is None
    assert [row["id"] for row in rows] == list(range(30)) and not any(r["error"] for r in rows)
    for row in rows[::7]:
        tokens = expected(tiny("llama"), row["prompt"], row["max_tokens"] or 4)
        assert row["outputs"][0]["token_ids"] == tokens and len(row["states"]) == len(tokens)


def test_chats_with_unlike_keys_read_as_they_were_written(stage):
    chats = [[{"role": "user", "content": "Hi"} | more] for more in ({"name": "Ann"}, {})]
    (together,) = run(stage, [{"messages": chat} for chat in chats])
    (alone,) = run(stage, [{"messages": chats[1]}])
    assert together["generated_text"][1] == alone["generated_text"][0] != pa.scalar(None, "string")


def test_all_rows_can_share_a_grammar_and_give_their_alternatives(tiny):
    fields = {"structured_outputs": {"regex": "moth"}, "logprobs": 2, "max_tokens": 8}
    extract = {"top": lambda result: result.outputs[0].top_logprobs, "aux": lambda r: r.aux}
    stage = built(tiny("llama"), fields=fields, extract=extract)
    (table,) = run(stage, [{"prompt": [5, 6], "request_id": "the same"}] * 3)
    best = reference(tiny("llama"))(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(0).max(0)
    for row in table.to_pylist():
        assert (row["generated_text"], row["aux"]["input_tokens"]) == ("moth", 2)
        assert row["top"][0][0] == {"key": best[1], "value": pytest.approx(best[0].item(), 1e-3)}


@pytest.mark.parametrize(
    "arguments",
    [
        {"fields": {"lora": "unknown"}},
        {"fields": {"structured_outputs": {"regex": "("}}},
        {"fields": {"request_id": "mine"}},
        {"columns": "question"},
        {"extract": {"extract": "loss"}},
        {"actors": (1, 4)},
    ],
)
def test_a_bad_argument_is_named_before_any_row_runs(tiny, arguments):
    (name,) = arguments.get("fields", arguments)
    with pytest.raises((RequestError, ConfigError)) as raised:
        built(tiny("llama"), **arguments)
    assert name in f"{raised.value!r}"


def test_columns_that_no_row_could_use_stop_the_job_but_later_such_rows_fail_alone(tiny):
    stage, chat = built(tiny("llama"), fields=GREEDY), [{"role": "user", "content": "Hi"}]
    wrong = {
        "both 'prompt' and 'messages'": {"prompt": "Hi", "messages": chat},
        "give columns={'messages': 'prompt'}": {"prompt": chat},
        "'tools' holds text": {"messages": chat, "tools": "[]"},
    }
    for says, row in wrong.items():
        with pytest.raises(ConfigError, match=says):
            run(stage, [row, row])
    (mixed,) = run(stage, [{"prompt": "Hi", "messages": chat}, {"messages": chat}])
    assert [bool(error) for error in mixed["error"].to_pylist()] == [True, False]
    assert all(run(stage, [row])[0]["error"][0].is_valid for row in wrong.values())


def test_what_is_wrong_with_every_row_stops_the_job(stage, tiny):
    for row in {"question": "Hi"}, {"question": "Hi", "seed": 1}:
        with pytest.raises(ConfigError, match="each field's column"):
            run(stage, [row])
    with pytest.raises(ConfigError, match="output_prefix"):
        run(stage, [{"prompt": "Hi", "error": ""}])
    with pytest.raises(ConfigError, match="one device"):
        generation_stage(tiny("llama"), tp=2)
    for arguments in {"fields": {"max_token": 1}}, {"columns": {"max_token": "limit"}}:
        with pytest.raises(RequestError, match="did you mean 'max_tokens'"):
            generation_stage(tiny("llama"), **arguments)
    stage._llm.close()
    with pytest.raises(RequestError, match="closed"):
        run(stage, [{"prompt": "Hi"}])


@pytest.mark.ray
@pytest.mark.slow
def test_a_pipeline_fills_the_batch_from_several_blocks(cluster, tiny, tmp_path):
    import ray

    def note_progress(request_id, logits, token_ids, client_id):
        if change := {5: 1, 204: -1}.get(len(token_ids[0])):  # at its first and its last token
            with (tmp_path / "changes").open("a") as file:
                print(change, file=file)

    rows = [{"id": at, "question": random_ids(5, at) if at != 9 else []} for at in range(48)]
    fields = GREEDY | {"max_tokens": 200, "logits_processor": note_progress}
    columns = {"prompt": "question"}
    stage = generation_stage(tiny("llama"), columns=columns, fields=fields, **SETTINGS)
    dataset = ray.data.from_items(rows, override_num_blocks=12)
    dataset.map_batches(**stage | {"batch_size": 2}).write_parquet(str(tmp_path / "out"))
    found = sorted(ray.data.read_parquet(str(tmp_path / "out")).take_all(), key=lambda r: r["id"])
    assert [row["id"] for row in found if row["error"]] == [9] and len(found) == 48
    for row in found[::23]:
        assert row["outputs"][0]["token_ids"][:8] == expected(tiny("llama"), row["question"], 8)
    assert np.loadtxt(tmp_path / "changes").cumsum().max() == 16  # A block has only 4 rows.
