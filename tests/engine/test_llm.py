import asyncio
import itertools
import json
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tests.support.engine.gates import submit_paused
from tests.support.oracle import random_ids, reference, reference_logprobs
from tokenloom import LLM, Request, RequestError, State
from tokenloom.engine.executor.garbage import starting_an_engine
from tokenloom.engine.worker.worker import Worker

LONG = {"max_tokens": 500, "ignore_eos": True}


def tokens(result, index=0):
    return result.outputs[index].token_ids


@pytest.fixture
def held(monkeypatch):
    """Lets the engine take three steps, sets `.reached`, and holds it until this event is set."""
    go, collect, steps = threading.Event(), Worker.collect, itertools.count()
    go.reached = threading.Event()

    def gated(worker):
        if next(steps) >= 3:
            go.reached.set()
            go.wait()
        return collect(worker)

    monkeypatch.setattr(Worker, "collect", gated)
    yield go
    go.set()


def test_importing_the_package_loads_neither_torch_nor_ray():
    check = "import sys, tokenloom; print({'torch', 'ray', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


def test_every_form_of_request_gives_the_same_in_the_order_given(llm):
    expected = llm.generate("Hi", max_tokens=5, temperature=0)
    ids = expected.prompt_token_ids
    forms = [
        "Hi",
        ids,
        np.array(ids),
        torch.tensor(ids),
        {"prompt": "Hi"},
        Request("Hi", max_tokens=2),
    ]
    results = llm.generate(forms, max_tokens=5, temperature=0)
    assert [tokens(result) for result in results] == [tokens(expected)] * 5 + [tokens(expected)[:2]]
    assert tokens(llm.generate(ids, max_tokens=5, temperature=0)) == tokens(expected)
    assert llm.generate([]) == []


def test_a_result_counts_and_times_its_request_and_is_ready_for_json(llm):
    result = llm.generate(random_ids(9, 0), max_tokens=4, ignore_eos=True, logprobs=1, client_id=7)
    aux = result.aux
    assert (result.state, result.client_id, result.error) == (State.FINISHED, 7, None)
    assert (aux.input_tokens, aux.output_tokens, aux["new_tokens"], aux.steps) == (9, 4, 4, 4)
    assert 0 < aux.wait_time_us < aux.first_token_time_us < aux.total_time_us
    assert result.outputs[0].cum_logprob == pytest.approx(sum(result.outputs[0].logprobs))
    assert json.loads(json.dumps(result.to_dict()))["outputs"][0]["token_ids"] == tokens(result)


def test_a_stream_adds_up_to_the_whole_result(llm):
    request = Request("Hi", max_tokens=30, seed=1, n=2, logprobs=2)
    whole, deltas = llm.generate(request), list(llm.stream(request))
    for expected in whole.outputs:
        parts = [o for delta in deltas for o in delta.outputs if o.index == expected.index]
        assert "".join(part.text for part in parts) == expected.text
        assert [token for part in parts for token in part.token_ids] == expected.token_ids
        assert [p for part in parts for p in part.logprobs] == pytest.approx(
            expected.logprobs, abs=1e-4
        )
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [
            expected.finish_reason
        ]
    assert [delta.state for delta in deltas] == [State.RUNNING] * (len(deltas) - 1) + [
        State.FINISHED
    ]
    assert sum(delta.aux.new_tokens for delta in deltas) == whole.aux.output_tokens


def test_a_seed_gives_the_same_among_others_and_sample_i_uses_seed_plus_i(llm):
    fields = {"max_tokens": 20, "ignore_eos": True, "top_p": 0.95}
    alone = [tokens(llm.generate("A moth", seed=seed, **fields)) for seed in (-1, 0)]
    crowd = llm.generate([*["Other"] * 5, Request("A moth", seed=-1, n=2)], **fields)
    assert [tokens(crowd[-1], 0), tokens(crowd[-1], 1)] == alone
    assert len({tuple(tokens(result)) for result in crowd}) == 6


def test_paused_streams_give_what_a_roomy_cache_gives(llm, tiny):
    fields = {"max_tokens": 100, "ignore_eos": True, "frequency_penalty": 0.5, "logprobs": 0}
    requests = [Request(random_ids(20, seed), seed=seed, **fields) for seed in range(4)]
    with LLM(tiny("llama"), dtype="float32", block_size=16, kv_cache_tokens=12 * 16) as tight:
        results = tight.generate(requests, stop="never seen")  # a stop string streams inside
    assert sum(result.aux.pauses for result in results) > 0
    for got, expected in zip(results, llm.generate(requests), strict=True):
        assert tokens(got) == tokens(expected)
        assert got.outputs[0].logprobs == pytest.approx(expected.outputs[0].logprobs, abs=1e-4)


def test_penalties_steer_the_draw_but_leave_logprobs_raw(llm):
    penalties = {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": -0.6}
    prompt = random_ids(40, 1)
    result = llm.generate(
        prompt, max_tokens=30, temperature=0, ignore_eos=True, logprobs=0, **penalties
    )
    model, output = reference(llm.config.model), tokens(result)
    with torch.no_grad():
        rows = model(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
    for step, row in enumerate(rows):
        assert result.outputs[0].logprobs[step] == pytest.approx(
            row.log_softmax(0)[output[step]].item(), abs=1e-3
        )
        seen = list({*prompt, *output[:step]})
        row[seen] = torch.where(row[seen] < 0, row[seen] * 1.4, row[seen] / 1.4)
        counts = torch.bincount(torch.tensor(output[:step], dtype=torch.long), minlength=len(row))
        assert output[step] == (row + 0.6 * counts - 0.3 * (counts > 0)).argmax()


def test_samples_follow_the_filtered_distribution(llm):
    requests = [Request([7, 8], max_tokens=1, n=100, seed=100 * batch) for batch in range(20)]
    results = llm.generate(requests, temperature=0.8, top_k=6)
    sampled = torch.tensor([output.token_ids[0] for result in results for output in result.outputs])
    top = reference_logprobs(reference(llm.config.model), [7, 8], [0])[0].topk(6)
    counts, expected = (
        torch.bincount(sampled, minlength=259)[top.indices],
        (top.values / 0.8).softmax(0) * 2000,
    )
    assert counts.sum() == 2000
    assert (
        (counts - expected) ** 2 / expected
    ).sum() < 20.5  # 0.999 quantile, 5 degrees of freedom


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-30}]
)
def test_the_narrowest_filters_are_greedy_with_finite_logprobs(llm, narrow):
    result = llm.generate("Hi", max_tokens=8, logprobs=5, **narrow)
    assert tokens(result) == tokens(llm.generate("Hi", max_tokens=8, temperature=0))
    assert np.isfinite([list(top.values()) for top in result.outputs[0].top_logprobs]).all()


def test_end_ids_and_stop_ids_stay_in_the_tokens_but_not_in_the_text(llm):
    def run(**fields):
        return llm.generate("Hi", **{"max_tokens": 12, "seed": 3} | fields).outputs[0]

    ids = run(ignore_eos=True).token_ids
    assert len(set(ids[:6])) == 6
    for fields, reason, shown in (
        ({"end_ids": [ids[5]]}, None, 5),
        ({"stop_token_ids": [ids[5]]}, ids[5], 5),
        ({"stop_token_ids": [[ids[0], ids[5]], ids[3:6]], "ignore_eos": True}, ids[3:6], 3),
        ({"stop_token_ids": [ids[3:6]], "include_stop_str_in_output": True}, ids[3:6], 6),
    ):
        output = run(**fields)
        assert (output.token_ids, output.finish_reason, output.stop_reason) == (
            ids[:6],
            "stop",
            reason,
        )
        assert output.text == run(max_tokens=shown).text
        deltas = llm.stream("Hi", max_tokens=12, seed=3, **fields)
        assert "".join(o.text for delta in deltas for o in delta.outputs) == output.text
    assert run(end_ids=[ids[5]], ignore_eos=True).token_ids == ids


def test_output_is_capped_by_the_context(llm):
    for max_tokens in None, 10**12:
        result = llm.generate(random_ids(505, 0), max_tokens=max_tokens, ignore_eos=True)
        assert (len(tokens(result)), result.outputs[0].finish_reason) == (7, "length")


def test_cancel_keeps_the_tokens_and_frees_the_blocks_and_the_id(llm, held):
    future = llm.submit("Hi", request_id="mine", **LONG)
    with pytest.raises(RequestError, match="'mine' is still running"):
        llm.submit("Hi", request_id="mine")
    held.reached.wait()
    assert future.request_id == "mine" and future.cancel()
    held.set()
    result = future.result()
    assert (result.state, result.outputs[0].finish_reason) == (State.STOPPED, "cancelled")
    assert len(tokens(result)) == 4  # the step that was held still counts
    assert not future.cancel() and not llm.cancel("mine")
    assert llm.generate("Hi", request_id="mine", max_tokens=2).state is State.FINISHED
    assert (llm.stats()["running"], llm.stats()["kv"]["used_blocks"]) == (0, 0)


def test_futures_can_be_awaited_and_threads_can_share_the_engine(llm):
    async def awaited(seed):
        return await llm.submit("Hi", max_tokens=10, seed=seed)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda seed: asyncio.run(awaited(seed)), range(24)))
    expected = llm.generate([Request("Hi", max_tokens=10, seed=seed) for seed in range(24)])
    assert list(map(tokens, results)) == list(map(tokens, expected))


def test_a_futures_callback_may_call_the_engine(llm, held):
    answered = threading.Event()
    future = llm.submit("Hi", max_tokens=8, ignore_eos=True)
    future.add_done_callback(lambda _: llm.generate("Hi", max_tokens=1) and answered.set())
    held.set()
    assert answered.wait(60)


def test_non_finite_logits_fail_only_their_own_request(tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][2] = torch.nan
    save_file(weights, folder / "model.safetensors")
    fields = {"max_tokens": 5, "temperature": 0, "logprobs": 1}
    with LLM(folder, dtype="float32", kv_cache_tokens=256, block_size=16) as llm:
        expected = llm.generate([5, 6], **fields)
        bad, good = llm.generate([Request([2] * 200, n=2), [5, 6]], **fields)
        assert (bad.state, bad.error.code) == (State.STOPPED, "non_finite_logits")
        assert (tokens(bad), bad.outputs[0].logprobs) == ([], [])
        for result in good, *llm.generate([[5, 6]] * 16, **fields):  # these get the NaN blocks
            assert tokens(result) == tokens(expected)


def test_a_crash_ends_every_request_with_an_error_and_later_ones_are_refused(tiny, monkeypatch):
    with LLM(tiny("llama"), kv_cache_tokens=1024) as llm:
        monkeypatch.setattr(Worker, "launch", lambda *_: 1 / 0)
        error = llm.generate("Hi").error
        assert error.code == "engine_stopped" and "ZeroDivisionError" in error.message
        with pytest.raises(RequestError, match="ZeroDivisionError"):
            llm.stats()


def test_closing_ends_what_is_left(tiny):
    with LLM(tiny("llama"), kv_cache_tokens=512) as llm:
        futures = [llm.submit("Hi", **LONG) for _ in range(50)]
        futures.append(submit_paused(llm, "Hi"))
    assert all(future.done() for future in futures)
    assert futures[-1].result().error.code == "engine_stopped"
    with pytest.raises(RequestError, match="closed"):
        llm.generate("Hi")


def test_a_cancel_just_before_the_close_still_counts(tiny, held):
    with LLM(tiny("llama"), kv_cache_tokens=512) as llm:
        future = llm.submit("Hi", **LONG)
        held.reached.wait()
        assert future.cancel()
        llm._transport._inbox.put(None)  # as `close` does, before it waits
        held.set()
    assert future.result().outputs[0].finish_reason == "cancelled"


def test_fresh_engines_differ_and_leave_the_callers_random_state_alone(tiny):
    folder, outputs = tiny("llama"), []
    before = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    for _ in range(2):
        with LLM(folder, kv_cache_tokens=512) as llm:
            outputs.append(tokens(llm.generate("Hi", max_tokens=32, ignore_eos=True)))
    assert outputs[0] != outputs[1]
    assert before == (
        random.getstate(),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
    )


@pytest.mark.parametrize("use_them", [True, False])
def test_the_models_sampling_defaults(llm, tiny, tmp_path, use_them):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    edit_json(folder / "generation_config.json", temperature=0.3, top_k=4, repetition_penalty=2)
    spelled_out = {"temperature": 0.3, "top_k": 4, "repetition_penalty": 2} if use_them else {}
    with LLM(
        folder, dtype="float32", kv_cache_tokens=512, model_sampling_defaults=use_them
    ) as other:
        got = other.generate("Hi", seed=0, max_tokens=20)
    assert tokens(got) == tokens(llm.generate("Hi", seed=0, max_tokens=20, **spelled_out))


@pytest.mark.gpu
def test_nothing_is_compiled_while_serving(tiny, monkeypatch):
    from triton import knobs

    compiled = []
    with LLM(tiny("wide"), kv_cache_tokens=1 << 16, max_model_len=4000) as llm:
        monkeypatch.setattr(
            knobs.runtime, "jit_post_compile_hook", lambda **kw: compiled.append(kw["repr"])
        )
        shared = random_ids(700, 0)
        for count in 1, 2, 16, 17, 33, 65, 129, 300:
            for fields in {"temperature": 0}, {"top_k": 5, "presence_penalty": 1, "logprobs": 1}:
                llm.generate(
                    [shared + random_ids(i % 40, i) for i in range(count)], max_tokens=3, **fields
                )
        for fields in (
            {"beam_width": 2}, {"beam_width": 16, "ignore_eos": True}, {"n": 3, "min_p": 0.1},
            {"structured_outputs": {"regex": "[a-z]+"}}, {"prompt_logprobs": 2, "seed": 1},
            {"logit_bias": {5: 1.0}, "min_tokens": 2, "top_p": 0.5},
        ):  # fmt: skip
            for count in 1, 3:
                llm.generate([shared[:50]] * count, max_tokens=3, **fields)
    assert compiled == []


def test_a_dropped_engine_ends_without_being_closed(tiny, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.llm.starting_an_engine", starting_an_engine)

    def engines():
        return sum(thread.name == "tokenloom-engine" for thread in threading.enumerate())

    before = engines()
    llm = LLM(tiny("llama"), kv_cache_tokens=64)
    future = llm.submit("Hi", max_tokens=2)
    assert future.result() and llm.stats() and engines() == before + 1
    del llm
    assert engines() == before

    owner = [LLM(tiny("llama"), kv_cache_tokens=64)]
    owner.append(owner)
    del owner
    with LLM(tiny("llama"), kv_cache_tokens=64):
        assert engines() == before + 1


def test_a_stream_runs_before_it_is_read_and_ends_if_it_never_is(llm, held):
    stream, unread = llm.stream("Hi", request_id="read", **LONG), llm.stream("Hi", **LONG)
    assert llm.cancel("read")
    del unread
    held.set()
    assert list(stream)[-1].outputs[0].finish_reason == "cancelled"
    assert llm.generate("Hi", max_tokens=4).aux.output_tokens and llm.stats()["running"] == 0


def test_none_leaves_a_field_open_and_numpy_ids_come_back_plain(llm):
    request = {"prompt": list(np.array([5, 6])), "max_tokens": None}
    result = llm.generate(request, max_tokens=2.0, ignore_eos=True)
    assert len(tokens(result)) == 2 and json.dumps(result.prompt_token_ids) == "[5, 6]"
    with pytest.raises(RequestError, match="given twice"):
        llm.generate("a", prompt="b")
