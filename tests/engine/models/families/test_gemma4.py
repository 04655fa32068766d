"""Gemma 4's text models against transformers: dense, with experts, small and Unified."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.models import test_against_transformers as every_family
from tests.support.checkpoints import edit_json
from tests.support.kernels.triton_kernels import triton_kernels
from tests.support.models import adapters, fp8, gemma, quantized
from tests.support.oracle import assert_greedy_matches, random_ids, reference, reference_logprobs
from tests.support.thread_world import parallel_llm
from tokenloom import LLM, Config, ConfigError
from tokenloom.engine.models.checkpoint import Checkpoint

GREEDY = {"temperature": 0, "logprobs": 3, "ignore_eos": True}
SMALL = {
    "dtype": "float32", "block_size": 16, "kv_cache_tokens": 192, "max_num_tokens": 48,
    "max_batch_size": 8, "max_model_len": 192,
}  # fmt: skip
PROMPT = random_ids(70, 0)  # longer than a step and a window


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda name: gemma.write(name, tmp_path_factory.mktemp(name)))


def checked(llm, prompts, max_tokens=6, model=None, **fields):
    results = llm.generate(prompts, max_tokens=max_tokens, **GREEDY, **fields)
    for result in results:
        assert_greedy_matches(model or llm.config.model, result)
    return results


@pytest.mark.parametrize("name", ["dense", "moe", "small", "unified"])
def test_alone_batched_chunked_forked_on_a_hit_and_preempted(folder, name):
    with LLM(folder(name), **SMALL) as llm:
        checked(llm, [PROMPT[:5]], 24)
        checked(llm, [random_ids(length, length) for length in (1, 2, 17, 50)])
        checked(llm, [PROMPT], n=2)
        (hit,) = checked(llm, [[*PROMPT[:66], 5, 6]])
        crowd = checked(llm, [random_ids(30, seed) for seed in range(10, 16)], 24)
    assert hit.aux.cached_tokens == 64 and any(result.aux.pauses for result in crowd)


@pytest.mark.parametrize(("name", "tp", "pp"), [("moe", 2, 2), ("small", 2, 1), ("dense", 4, 1)])
def test_shards_and_stages(folder, name, tp, pp):
    with parallel_llm(folder(name), tp, pp, **SMALL) as llm:
        checked(llm, [PROMPT, PROMPT[:3]])


@pytest.mark.parametrize("name", ["dense", "small"])
def test_an_adapter_of_all_linear_layers_matches_peft(folder, tmp_path, name):
    adapter = adapters.write(folder(name), tmp_path, "all", target_modules="all-linear")
    with parallel_llm(folder(name), 2, 1, loras={"a": str(adapter)}, **SMALL) as llm:
        result = llm.generate(PROMPT, lora="a", max_tokens=4, **GREEDY)
    adapters.assert_matches(folder(name), adapter, result)


@pytest.mark.parametrize(("name", "draft"), [("moe", "small"), ("small", "small")])
def test_with_a_draft_model(folder, name, draft):
    speculation = {"method": "draft_model", "model": str(folder(draft)), "adaptive": False}
    with LLM(folder(name), speculation=speculation, **SMALL) as llm:
        (result,) = checked(llm, [PROMPT], 12)
    assert result.aux.drafted_tokens > 0
    assert name != draft or result.aux.accepted_tokens == result.aux.drafted_tokens


def checked_beams(llm, prompt):
    """Each beam's log-probabilities are those of its own tokens, so each fork took the right KV."""
    result = llm.generate(prompt, beam_width=3, n=3, max_tokens=6, ignore_eos=True, logprobs=0)
    for output in result.outputs:
        expected = reference_logprobs(reference(llm.config.model), prompt, output.token_ids)
        assert output.logprobs == pytest.approx(expected[range(6), output.token_ids], abs=1e-3)
    return result


@pytest.mark.parametrize("name", ["moe", "small"])
def test_beams(folder, name):
    with LLM(folder(name), **SMALL | {"kv_cache_tokens": 512}) as llm:
        result = checked_beams(llm, PROMPT)
    options = {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": None}
    expected = reference(folder(name)).generate(torch.tensor([PROMPT]), max_new_tokens=6, **options)
    assert [output.token_ids for output in result.outputs] == expected[:, -6:].tolist()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="every test here runs them on the GPU")
@pytest.mark.parametrize("name", ["moe", "small"])
def test_on_the_triton_kernels_in_the_interpreter(folder, monkeypatch, name):
    monkeypatch.setattr(
        "tokenloom.engine.worker.worker.kernels_for", lambda _, vocab, *__: triton_kernels(vocab)
    )
    with LLM(folder(name), **SMALL) as llm:
        checked(llm, [PROMPT[:24], PROMPT[:3]], 2)
        checked(llm, [PROMPT[:1]], 2)
        checked_beams(llm, PROMPT[:6])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wide-moe", "wide-small"])
def test_bfloat16_at_the_real_width_is_within_twice_transformers_own_error(folder, name):
    compare = every_family.test_16_bit_logprobs_are_within_twice_transformers_own_error
    compare(folder, name, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "format", "special"),
    [
        ("moe", "modelopt-nvfp4", {"self_attn": None}),
        ("moe", "w4a16", {}),
        ("small", "weight-only-fp8", {"projection.w": quantized.FORMATS["weight-only-fp8"].pack}),
    ],
)
def test_a_quantized_checkpoint_runs_as_its_twin(folder, tmp_path, name, format, special):
    """Quantizers store each expert apart, which transformers reads only stacked."""
    apart = shutil.copytree(folder(name), tmp_path / "apart")
    tensors = load_file(folder(name) / "model.safetensors")
    stacks = {key: tensors.pop(key) for key in [*tensors] if ".experts." in key}
    parts = {key: [*_expert_matrices(key, len(stack))] for key, stack in stacks.items()}
    for key, stack in stacks.items():
        tensors |= zip(parts[key], stack.flatten(0, 1).chunk(len(parts[key])), strict=True)
    save_file({key: one.clone() for key, one in tensors.items()}, apart / "model.safetensors")
    path, twin = quantized.write(apart, tmp_path, quantized.FORMATS[format], special)
    meant = load_file(twin / "model.safetensors")
    for key, stack in stacks.items():
        meant[key] = torch.cat([meant.pop(part) for part in parts[key]]).view(stack.shape)
    save_file(meant, twin / "stacked")
    (twin / "stacked").replace(twin / "model.safetensors")
    with parallel_llm(path, 2, 1, **SMALL) as llm:
        checked(llm, [PROMPT], 3, model=twin)


def _expert_matrices(stack, experts):
    layer, _, kinds = stack.removesuffix("_proj").rpartition(".")
    return (f"{layer}.{n}.{kind}_proj.weight" for n in range(experts) for kind in kinds.split("_"))


def test_fp8_weights_and_kv_round_just_as_the_reference_does(folder):
    with LLM(folder("small"), **SMALL | fp8.FP8 | {"device": "cpu"}) as llm:
        results = llm.generate([PROMPT[:n] for n in (1, 2, 3, 5)], max_tokens=2, **fp8.GREEDY)
    with fp8.rounded_kv():
        expected = fp8.scores(fp8.round_linears(fp8.exact_model(folder("small")).cpu()), results)
    assert (fp8.own_scores(results) - expected).abs().median() < 1e-4


def test_the_kv_of_both_kinds_of_heads_moves_between_worlds(folder):
    with (
        parallel_llm(folder("dense"), 2, 2, **SMALL) as there,
        parallel_llm(folder("dense"), 1, 1, **SMALL) as here,
    ):
        pages, (worker,) = [], here.workers
        for llm in there, here:
            llm.generate(PROMPT[:16], max_tokens=1)
            pages.append(llm.workers[0].runner.kv.host_tables.max((1, 2)).tolist())
        kv, port = worker.runner.kv, worker.kv_connector
        pairs = [[(page, kv.pages - 1 - group)] for group, page in enumerate(pages[0])]
        kv.memory[:, :, -len(pairs) :] = torch.nan
        for rank, theirs, ours in port.pieces(2, 2, pairs):
            port.write(ours, there.workers[rank].kv_connector.read(theirs))
        for layer, group, heads in zip(kv.layers, kv.groups.of_layers, [3, 1] * 2, strict=True):
            for part in layer.keys[:, :heads], layer.values[:, :heads]:
                torch.testing.assert_close(
                    part[-1 - group], part[pages[1][group]], atol=1e-4, rtol=0
                )


def test_dummy_weights_keep_sequences_apart_so_that_they_spread_over_the_experts(folder):
    with LLM(folder("moe"), load_format="dummy", **SMALL) as llm:
        results = llm.generate([[token] for token in range(9, 17)], max_tokens=8, **GREEDY)
    assert len({result.outputs[0].token_ids[-1] for result in results}) == 8


def test_the_published_spelling_of_the_global_heads_gives_the_same_model(folder, tmp_path):
    config = json.loads((folder("dense") / "config.json").read_text())
    config.pop("per_layer_config", None)
    config |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    published, saved = (Checkpoint.open(Config(one)).spec for one in (tmp_path, folder("dense")))
    assert published == saved
    assert [(one.kv_heads, one.head_dim) for one in saved.attentions] == [(3, 16), (1, 32)] * 2


def test_projections_that_layers_with_shared_kv_never_use_may_be_stored(folder, tmp_path):
    shutil.copytree(folder("small"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(folder("small") / "model.safetensors")
    for part in "k_proj", "v_proj", "k_norm":
        name = f"model.layers.{{}}.self_attn.{part}.weight"
        tensors[name.format(4)] = -tensors[name.format(3)]
    save_file(tensors, tmp_path / "model.safetensors")
    with LLM(tmp_path, **SMALL) as llm:
        checked(llm, [PROMPT], model=folder("small"))


@pytest.mark.parametrize(
    ("entries", "settings", "says"),
    [
        ({}, {"pp": 2}, "pp 2 cannot go with per-layer embeddings"),
        ({}, {"dtype": "float16"}, "overflow float16"),
        ({"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention 'all'"),
        ({"num_kv_shared_layers": 4}, {}, "leaves layer 2 no earlier layer"),
        ({"per_layer_config": {"2": {"sliding_window": 9}}}, {}, "not 'sliding_window'"),
        ({"vocab_size_per_layer_input": 100}, {}, "vocab_size_per_layer_input 100"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(folder, tmp_path, entries, settings, says):
    shutil.copy(folder("small") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **entries)
    with pytest.raises(ConfigError, match=says):
        Checkpoint.open(Config(tmp_path, **settings))


def test_lookahead_refuses_layers_that_differ_in_head_size(folder, tmp_path):
    shutil.copytree(folder("dense"), tmp_path, dirs_exist_ok=True)
    layers = {"layer_types": ["full_attention"] * 4, "per_layer_config": {"1": {"head_dim": 32}}}
    edit_json(tmp_path / "config.json", **layers)
    with pytest.raises(ConfigError, match="lookahead needs one head size"):
        LLM(tmp_path, load_format="dummy", speculation={"method": "lookahead"}, **SMALL)
