"""Bad requests and bad settings get an error that names the cause."""

import dataclasses
import json
import pickle
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import VOCAB, edit_json
from tokenloom import LLM, Config, ConfigError, Request, RequestError, State
from tokenloom.engine.models.checkpoint import Checkpoint

HI = [{"role": "user", "content": "Hi"}]
NAN = float("nan")


@pytest.mark.parametrize(
    ("fields", "code", "field", "says"),
    [
        ({"prompt": None}, "conflict", "prompt", "either prompt or messages"),
        ({"messages": HI}, "conflict", "prompt", "either prompt or messages"),
        ({"prompt": []}, "invalid_value", "prompt", "no tokens"),
        ({"prompt": [VOCAB]}, "invalid_value", "prompt", "0 to 258, not 259"),
        ({"prompt": [-1]}, "invalid_value", "prompt", "not -1"),
        ({"prompt": [2**64]}, "invalid_value", "prompt", "token ids"),
        ({"prompt": [1.0]}, "invalid_value", "prompt", "token ids"),
        ({"prompt": [True]}, "invalid_value", "prompt", "token ids"),
        ({"prompt": b"Hi"}, "invalid_value", "prompt", "text or a list"),
        ({"prompt": "a\ud800"}, "invalid_value", "prompt", "surrogate at character 1"),
        ({"prompt": [5] * 512}, "context_length_exceeded", "prompt", "512 tokens.*context of 512"),
        ({"prompt": "a" * 10**7}, "context_length_exceeded", "prompt", "10000000 characters"),
        ({"max_token": 3}, "unknown_field", "max_token", "did you mean 'max_tokens'"),
        ({"max_tokens": -1}, "invalid_value", "max_tokens", "not -1"),
        ({"max_tokens": "3"}, "invalid_value", "max_tokens", "an integer"),
        ({"temperature": NAN}, "invalid_value", "temperature", "not nan"),
        ({"top_p": 1.5}, "invalid_value", "top_p", "from 0 to 1"),
        ({"repetition_penalty": 0}, "invalid_value", "repetition_penalty", "not 0"),
        ({"seed": 2**64}, "invalid_value", "seed", "18446744073709551615"),
        ({"seed": 10**5000}, "invalid_value", "seed", "a huge number"),
        ({"n": 129}, "invalid_value", "n", "1 to 128"),
        ({"stop": [""]}, "invalid_value", "stop", "1 to 1024 characters"),
        ({"stop_token_ids": [[]]}, "invalid_value", "stop_token_ids", "at least one"),
        ({"stop_token_ids": [VOCAB]}, "invalid_value", "stop_token_ids", "not 259"),
        ({"ignore_eos": "false"}, "invalid_value", "ignore_eos", "true or false"),
        ({"cache_salt": "\udfff"}, "invalid_value", "cache_salt", "surrogate"),
        ({"continue_final_message": True}, "conflict", "continue_final_message", "messages"),
    ],
    ids=lambda value: str(list(value) if isinstance(value, dict) else value),
)
def test_a_bad_request(llm, fields, code, field, says):
    with pytest.raises(RequestError, match=says) as caught:
        llm.generate({"prompt": "Hi"} | fields)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.field) == (code, field)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"messages": []}, "a list of 1 to"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ({"messages": [HI[0] | {"tool_calls": [{}]}]}, "'tool_calls'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable 'chat_template'"),
        ({"chat_template_kwargs": {"musing": False}}, "no variable 'musing'"),
        ({"chat_template_kwargs": {"mood": "\ud800"}}, "surrogate"),
        ({"chat_template_kwargs": {"mood": "a" * 10**6}}, "characters"),
    ],
)
def test_a_bad_chat(llm, fields, says):
    with pytest.raises(RequestError, match=says):
        llm.generate({"messages": HI} | fields)


ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(codec=None), max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content"]), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from([field.name for field in dataclasses.fields(Request)]), ANY_JSON)
def test_any_value_in_any_field_is_served_or_refused(llm, name, value):
    request = {"prompt": None if name == "messages" else [5] * 509, "max_tokens": 1, name: value}
    result = llm.generate(request, return_errors=True)
    assert result.state is State.FINISHED or result.error.code not in (
        "engine_stopped",
        "non_finite_logits",
    )
    assert json.dumps(result.to_dict(), allow_nan=False, ensure_ascii=False).encode()


def test_one_bad_request_in_a_list(llm):
    twice = Request("a", request_id="x")
    requests = [twice, Request("b", n=0, client_id="mine"), twice, "c"]
    steps = llm.stats()["iteration"]
    with pytest.raises(RequestError):
        llm.generate(requests)
    assert llm.stats()["iteration"] == steps
    results = llm.generate(requests, max_tokens=1, return_errors=True)
    assert [r.error and r.error.code for r in results] == [
        None,
        "invalid_value",
        "duplicate_request_id",
        None,
    ]
    assert (results[1].state, results[1].client_id) == (State.STOPPED, "mine")


def test_a_request_that_the_cache_could_never_hold(tiny):
    with LLM(tiny("llama"), kv_cache_tokens=64, block_size=16) as llm:
        with pytest.raises(RequestError, match=r"66 tokens.*holds 64"):
            llm.generate([5] * 60, max_tokens=6)
        assert llm.generate([5] * 60, ignore_eos=True, n=2).aux.output_tokens == 2 * 5


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"max_modle_len": 8}, "did you mean 'max_model_len'"),
        ({"max_model_len": "8"}, "max_model_len must be of type int"),
        ({"max_model_len": 513}, "above the model's 512"),
        ({"block_size": 24}, "16 or 32"),
        ({"gpu_memory_utilization": NAN}, "at most 1"),
        ({"tensor_parallel_size": 0}, "tp must be above 0"),
        ({"max_num_seqs": 2, "max_batch_size": 2}, "same setting"),
        ({"kv_cache_tokens": 64, "kv_cache_bytes": 9999}, "only one"),
        ({"kv_cache_bytes": 9}, "less than one block"),
        ({"kv_cache_bytes": 1 << 50}, "does not fit"),
        ({"revision": "main"}, "is a folder"),
        ({"chat_template": "template.jinja"}, "neither a file nor"),
        ({"chat_template": "{{ oops }"}, "chat_template, line 1"),
        (
            {"hf_overrides": {"architectures": ["MambaForCausalLM"]}},
            "'MambaForCausalLM' is not supported",
        ),
        ({"hf_overrides": {"rope_parameters": {"rope_type": "spiral"}}}, "'spiral' is not one of"),
        ({"hf_overrides": {"rope_scaling": {"type": "linear"}}}, "lacks factor"),
        ({"hf_overrides": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hf_overrides": {"rope_thetta": 1}}, "'rope_thetta' in hf_overrides has no effect"),
        ({"hf_overrides": {"hidden_act": "relu"}}, "'relu' is not supported"),
        ({"hf_overrides": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"hf_overrides": {"num_hidden_layers": 3}}, r"lacks 'layers\.2\."),
        ({"hf_overrides": {"num_hidden_layers": 1}}, r"no use for 'layers\.1\."),
        ({"hf_overrides": {"intermediate_size": 8}}, r"shape \[160, 96\], but .* \[8, 96\]"),
    ],
)
def test_a_bad_setting(tiny, given, says):
    # Some are found only once the worker has started, which must not fill a GPU that tests share.
    sized = any(name.startswith(("kv_cache", "gpu_memory")) for name in given)
    with pytest.raises(ConfigError, match=says):
        LLM(tiny("llama"), **given, **{} if sized else {"kv_cache_tokens": 256})


def without_head(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (without_head, "lacks 'lm_head.weight'"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "cannot read"),
        (lambda f: (f / "model.safetensors").unlink(), "no .safetensors files"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer files"),
        (lambda f: (f / "config.json").write_text("{,}"), "config.json.*line 1"),
        (
            lambda f: edit_json(f / "generation_config.json", top_p=7),
            "generation_config.json: top_p",
        ),
        (
            lambda f: edit_json(f / "generation_config.json", suppress_tokens=[-5]),
            "suppress_tokens",
        ),
        (lambda f: edit_json(f / "generation_config.json", eos_token_id=["1"]), "eos_token_id"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_damaged_folder(tiny, tmp_path, damage, says):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    damage(folder)
    with pytest.raises(ConfigError, match=says):
        LLM(folder, kv_cache_tokens=64)


def test_conflicts_are_listed_and_can_be_fixed():
    config = Config(
        "m", max_num_seqs=9, max_num_tokens=4, kv_cache_tokens=8, kv_cache_bytes=8, dtype=torch.half
    )
    assert len(config.problems()) == 2
    assert config.fixed() == Config(
        "m", max_batch_size=4, max_num_tokens=4, kv_cache_tokens=8, dtype="float16"
    )


def test_the_settings_bound_beams_and_priorities_and_info_tells_of_them(tiny):
    limits = {"max_beam_width": 2, "max_draft_len": 3, "max_model_len": 40, "max_batch_size": 4}
    template = "{{ messages[0].content }}!"
    more = {"max_priority": 5, "chat_template": template, "kv_cache_tokens": 256}
    with LLM(tiny("llama"), **limits, **more) as llm:
        info = llm.info()
        assert {name: info[name] for name in limits} == limits
        assert (info["hidden_size"], info["policy"]) == (96, "max_utilization")
        result = llm.generate(
            [5] * info["max_input_len"], beam_width=2, priority=-5, returns="logits"
        )
        assert result.outputs[0].logits.dtype == info["logits_dtype"]
        assert len(llm.generate(messages=HI, max_tokens=1).prompt_token_ids) == len("Hi!")
        for name, value in {
            "beam_width": 3, "priority": -6, "draft_tokens": [5] * 4,
            "prompt": [5] * (info["max_input_len"] + 1),
        }.items():  # fmt: skip
            with pytest.raises(RequestError) as caught:
                llm.generate(**{"prompt": "Hi", name: value})
            assert caught.value.field == name


def test_a_revision_reaches_the_hub_for_the_small_files_and_the_weights(tiny):
    with mock.patch("huggingface_hub.snapshot_download", return_value=tiny("llama")) as download:
        Checkpoint.open(Config("someone/model", revision="v2")).weight_files()
    assert [call.kwargs["revision"] for call in download.call_args_list] == ["v2", "v2"]
