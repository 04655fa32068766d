"""Each group-scaled format gives the log-probabilities of its dequantized twin in transformers."""

import logging
import shutil
from unittest import mock

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, fp8, quantized
from tests.support.adapters import merged
from tests.support.fetch_models import SMOL
from tests.support.oracle import assert_greedy_matches, random_ids, reference
from tests.support.quantized import FORMATS, Format, write
from tests.support.record_layouts import NOT_RECORDED
from tests.support.thread_world import parallel_llm
from tokenloom import LLM, Config, ConfigError, RequestError
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.models.quantization import base

SMALL = {"kv_cache_tokens": 256, "max_batch_size": 8}
ON_CPU = SMALL | {"device": "cpu"}
GREEDY = {"max_tokens": 3, "temperature": 0, "logprobs": 2, "ignore_eos": True}
PROMPT, LAYER = random_ids(9, 0), "model.layers.0.mlp.down_proj"
_SIZES = {
    "vocab_size": checkpoints.VOCAB, "hidden_size": 256, "intermediate_size": 384, "head_dim": 64,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}  # fmt: skip
# At tp 2, the MLP's 384 inputs are cut inside a group of 128, and ranks hold whole experts.
SHAPES = {
    "dense": lambda: hf.Qwen3Config(**_SIZES),
    "mixture": lambda: hf.Qwen3MoeConfig(
        **_SIZES, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=256,
        mlp_only_layers=[0],
    ),
    "narrow-mixture": lambda: hf.MixtralConfig(
        **_SIZES | {"intermediate_size": 128, "num_hidden_layers": 1}, num_local_experts=3
    ),
    "fused": lambda: hf.Phi3Config(**_SIZES, pad_token_id=None, eos_token_id=1),
}  # fmt: skip


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with mock.patch.dict(checkpoints.FAMILIES, SHAPES):
        return {name: checkpoints.write(name, tmp_path_factory.mktemp(name)) for name in SHAPES}


def assert_runs_as(llm, twin):
    assert_greedy_matches(twin, llm.generate(PROMPT, **GREEDY))
    reference.cache_clear()


def weight_bytes(llm):
    return llm.stats()["memory"]["weight_bytes"]


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: one.clone() for name, one in tensors.items() if one is not None}
    save_file(kept, folder / "model.safetensors")


def config_only(model, folder, config):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    checkpoints.edit_json(folder / "config.json", quantization_config=config)
    return folder


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in NOT_RECORDED])
def test_the_test_checkpoints_are_packed_as_their_libraries_pack_them(name):
    recorded = load_file(quantized.RECORDED).items()
    theirs = {key.partition(".")[2]: one for key, one in recorded if key.startswith(f"{name}.")}
    ours = FORMATS[name].pack(quantized.sample_weight(), 0)
    outputs = theirs.pop("outputs")
    # compressed-tensors dequantizes FP4 in bfloat16.
    error = (ours.meant @ quantized.sample_inputs() - outputs).norm() / outputs.norm()
    assert error < (5e-3 if name == "nvfp4" else 1e-5)
    assert theirs.keys() == {kind for kind in ours.tensors if not kind.startswith("input_")}
    for kind, tensor in theirs.items():
        assert ours.tensors[kind].dtype == tensor.dtype, kind
        assert torch.equal(ours.tensors[kind].double(), tensor.double()), kind


def test_transformers_reads_the_block_fp8_checkpoint_as_its_twin(models, tmp_path):
    folder, twin = write(models["dense"], tmp_path, FORMATS["block-fp8"])
    config = FORMATS["block-fp8"].config | {"dequantize": True}
    checkpoints.edit_json(folder / "config.json", quantization_config=config)
    theirs = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
    for name, meant in load_file(twin / "model.safetensors").items():
        torch.testing.assert_close(theirs[name].float().cpu(), meant, rtol=8e-3, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_mixture_with_a_dense_layer_stays_packed_and_runs_as_its_twin(models, tmp_path, name):
    folder, twin = write(models["mixture"], tmp_path, FORMATS[name])
    # Each matrix takes several chunks, which start inside a word of packed outputs.
    with mock.patch.object(base, "_CONVERTED_AT_ONCE", 256 * 100), LLM(folder, **ON_CPU) as llm:
        assert_runs_as(llm, twin)
        assert weight_bytes(llm) < 1.1 * (folder / "model.safetensors").stat().st_size
    with parallel_llm(folder, 2, 1, **SMALL) as llm:
        assert_runs_as(llm, twin)


@pytest.mark.parametrize(
    ("shape", "name", "tp", "pp"),
    [
        ("narrow-mixture", "block-fp8", 2, 1),
        ("narrow-mixture", "awq", 3, 1),
        ("fused", "gptq-act-order", 1, 2),
        ("fused", "awq", 2, 2),
    ],
)
def test_whole_experts_fused_layers_and_stages(models, tmp_path, shape, name, tp, pp):
    folder, twin = write(models[shape], tmp_path, FORMATS[name])
    with parallel_llm(folder, tp, pp, **SMALL) as llm:
        assert_runs_as(llm, twin)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_a_gpu_is_as_close_to_the_twin_as_16_bits_allow(models, tmp_path, name):
    folder, twin = write(models["mixture"], tmp_path, FORMATS[name])
    prompts = [random_ids(length, length) for length in (300, *range(1, 20))]
    with LLM(folder, dtype="bfloat16", kv_cache_tokens=2048, max_batch_size=32) as llm:
        results = llm.generate(prompts, max_tokens=8, **fp8.GREEDY)
        results.append(llm.generate(PROMPT, max_tokens=30, **fp8.GREEDY))
    truth = fp8.scores(fp8.exact_model(twin), results)
    rounded = fp8.exact_model(twin)
    if name == "block-fp8":  # it asks for FP8 activations
        rounded = fp8.round_linears(rounded, dict(rounded.state_dict()))
    due = (fp8.scores(rounded.bfloat16(), results) - truth).abs().mean()
    assert (fp8.own_scores(results) - truth).abs().mean() < 2 * due


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "format",
    [
        quantized.gptq(group=64, act_order=True),
        quantized.awq(64),
        quantized.block_fp8(64),
        *(FORMATS[name] for name in ("w4a16", "nvfp4", "mxfp4", "modelopt-nvfp4")),
    ],
)
def test_a_real_model_runs_as_its_twin(tmp_path, format):
    folder, twin = write(Checkpoint.open(Config(SMOL)).weight_files()[0].parent, tmp_path, format)
    for tp in 1, 2:
        with parallel_llm(folder, tp, 1, **SMALL) as llm:
            assert_greedy_matches(twin, llm.generate("The capital of France is", **GREEDY))
    reference.cache_clear()
    shutil.rmtree(tmp_path)


def test_unquantized_layers_and_other_schemes_mix(models, tmp_path, caplog):
    rules = {"+:.*layers\\.1\\.mlp": {"bits": 8, "group_size": 32}, "-:.*0\\.self_attn\\.v": {}}
    format = Format(FORMATS["gptq"].config | {"dynamic": rules}, FORMATS["gptq"].pack)
    special = {"1.mlp": quantized.gptq(8, 32).pack, "0.self_attn.v": None, "0.mlp.down": None}
    folder, twin = write(models["dense"], tmp_path, format, special)
    edit_tensors(folder, {"model.layers.0.mlp.up_proj.bias": torch.zeros(384)})  # as AutoGPTQ adds
    with LLM(folder, **ON_CPU) as llm:
        assert llm.info()["model"]["quantization"] == "gptq"
        assert_runs_as(llm, twin)
    assert "not quantized alike" in caplog.text


def test_modelopt_mixes_fp8_attention_with_nvfp4_experts_and_head(models, tmp_path):
    """On a card without FP8, where the FP8 layers leave their inputs as they are."""
    layers = {
        "model.layers.0.self_attn": {"quant_algo": "FP8"},
        "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "lm_head": {"quant_algo": "NVFP4", "group_size": 16},
    }
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    nvfp4, by_channel = FORMATS["modelopt-nvfp4"].pack, FORMATS["weight-only-fp8"].pack
    special = {"0.self_attn": by_channel, "experts": nvfp4, "lm_head": nvfp4}
    folder, twin = write(models["mixture"], tmp_path, Format(config, None), special)
    without_fp8 = mock.patch("tokenloom.engine.models.loader._has_fp8", return_value=False)
    with without_fp8, LLM(folder, **ON_CPU) as llm:
        assert_runs_as(llm, twin)


def test_fused_layers_with_different_act_orders_still_run_as_their_twin(models, tmp_path):
    format = FORMATS["gptq-act-order"]
    other = {"k_proj": lambda weight, seed: format.pack(weight, 1)}
    folder, twin = write(models["dense"], tmp_path, format, other)
    with LLM(folder, **ON_CPU) as llm:
        assert_runs_as(llm, twin)


def test_block_fp8_experts_load_as_transformers_stacks_them(models, tmp_path):
    folder, twin = write(models["mixture"], tmp_path, FORMATS["block-fp8"])
    tensors, experts = load_file(folder / "model.safetensors"), "model.layers.1.mlp.experts"
    for suffix in "", "_scale_inv":
        for stack, names in ("gate_up_proj", ("gate", "up")), ("down_proj", ("down",)):
            keys = [f"{experts}.{n}.{name}_proj.weight{suffix}" for n in range(3) for name in names]
            rows = torch.cat([tensors.pop(key) for key in keys])
            tensors[f"{experts}.{stack}{suffix}"] = rows.unflatten(0, (3, -1))
    save_file({name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors")
    with LLM(folder, **ON_CPU) as llm:
        assert_runs_as(llm, twin)


@pytest.mark.parametrize(
    ("name", "kind", "tensor", "says"),
    [
        ("block-fp8", "weight_scale_inv", torch.ones(3, 2), r"has the shape \[3, 2\].*\[2, 3\]"),
        ("awq", "scales", torch.ones(6, 256), r"has the shape \[6, 256\].*\[3, 256\]"),
        ("gptq", "qzeros", torch.zeros(3, 32).int(), "does not hold the zero points"),
        ("gptq", "g_idx", torch.zeros(384).int(), "must put 128 inputs in each group"),
        ("gptq-act-order", "g_idx", None, "is missing"),
        ("nvfp4", "weight_global_scale", None, "is missing"),
        ("mxfp4", "weight_scale", torch.ones(256, 12), "is stored as F32"),
        ("w4a16", "weight_zero_point", torch.ones(32, 12).int(), "$"),
    ],
)
def test_a_wrong_tensor_stops_start_up_by_its_name(models, tmp_path, name, kind, tensor, says):
    folder, _ = write(models["dense"], tmp_path, FORMATS[name])
    edit_tensors(folder, {f"{LAYER}.{kind}": tensor})
    with pytest.raises(ConfigError, match=f"layers.0.mlp.down_proj.{kind} ?{says}"):
        LLM(folder, **ON_CPU)


def test_the_fp8_setting_is_refused_for_a_checkpoint_in_another_format(models, tmp_path):
    folder = config_only(models["dense"], tmp_path / "model", FORMATS["awq"].config)
    with pytest.raises(ConfigError, match=r"awq checkpoint.*leave quantization out"):
        Checkpoint.open(Config(folder, quantization="fp8"))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dummy_weights_take_the_memory_of_real_ones_and_say_so(
    models, tmp_path, caplog, name, device
):
    real, _ = write(models["mixture"], tmp_path, FORMATS[name], {"0.self_attn": None})
    config = FORMATS[name].config | {"modules_to_not_convert": ["model.layers.0.self_attn*"]}
    folder = config_only(models["mixture"], tmp_path / "dummy", config)
    settings = SMALL | {"device": device, "dtype": "bfloat16"}
    with LLM(folder, load_format="dummy", **settings) as llm, LLM(real, **settings) as stored:
        assert weight_bytes(llm) == weight_bytes(stored)
        assert torch.tensor(llm.generate(PROMPT, **GREEDY).outputs[0].logprobs).isfinite().all()
    warnings = [one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING]
    assert any("ARE RANDOM" in message for message in warnings)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_dummy_ranks_route_alike_and_by_the_token_id(models, tmp_path, quantization):
    folder = config_only(models["mixture"], tmp_path / "dummy", None)
    settings = SMALL | {"load_format": "dummy", "quantization": quantization}
    with parallel_llm(folder, 2, 1, **settings) as llm:
        assert torch.tensor(llm.generate(PROMPT, **GREEDY).outputs[0].logprobs).isfinite().all()
        first, second = (
            {part.name: weight for part, weight, _ in worker._updater._weights.parameters}
            for worker in llm.workers
        )
    router, embedding = first["layers.1.mlp.gate.weight"], first["embed_tokens.weight"]
    assert torch.equal(router, second["layers.1.mlp.gate.weight"])
    assert embedding.std() > 50
    assert (embedding @ router.T).argmax(1).bincount().min() > len(embedding) / 3 * 0.7


@pytest.mark.parametrize("name", ["gptq-act-order", "block-fp8"])
def test_an_adapter_applies_to_a_quantized_base(models, tmp_path, name):
    folder, twin = write(models["dense"], tmp_path, FORMATS[name])
    merged(twin, tmp_path / "r8", 8).save_pretrained(tmp_path / "merged")
    with LLM(folder, loras={"r8": tmp_path / "r8"}, **ON_CPU) as llm:
        assert_greedy_matches(tmp_path / "merged", llm.generate(PROMPT, lora="r8", **GREEDY))
        assert_runs_as(llm, twin)


@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft_model"])
def test_speculation_leaves_a_quantized_models_output_as_it_is(models, tmp_path, method):
    folder, twin = write(models["dense"], tmp_path, FORMATS["awq"])
    drafts = {"method": method, "adaptive": False}
    if method == "draft_model":
        drafts["model"] = folder
    with LLM(folder, speculation=drafts, **ON_CPU) as llm:
        result = llm.generate(PROMPT * 3, **GREEDY | {"max_tokens": 40})
    assert_greedy_matches(twin, result)
    assert result.aux.drafted_tokens > 0
    assert method != "draft_model" or result.aux.accepted_tokens == result.aux.drafted_tokens


def retrained(model, folder):
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    edit_tensors(folder, {name: weight.flip(0) for name, weight in weights.items()})
    return folder


@pytest.mark.parametrize("name", ["gptq-act-order", "block-fp8", "nvfp4"])
def test_new_weights_in_the_same_format_replace_the_old(models, tmp_path, name):
    folder, _ = write(models["mixture"], tmp_path / "old", FORMATS[name])
    trained = retrained(models["mixture"], tmp_path / "trained")
    new, twin = write(trained, tmp_path / "new", FORMATS[name], seed="another order")
    with parallel_llm(folder, 2, 1, **SMALL) as llm:
        llm.update_weights(new)
        assert_runs_as(llm, twin)


def test_new_float_weights_are_rounded_to_the_running_fp8_blocks(models, tmp_path):
    folder, _ = write(models["dense"], tmp_path / "old", FORMATS["block-fp8"])
    trained = retrained(models["dense"], tmp_path / "trained")
    _, twin = write(trained, tmp_path / "new", FORMATS["block-fp8"])
    with LLM(folder, **ON_CPU) as llm:
        llm.update_weights(trained)
        assert_runs_as(llm, twin)


def test_an_update_that_cannot_be_held_exactly_is_refused_and_changes_nothing(models, tmp_path):
    folder, twin = write(models["dense"], tmp_path / "old", quantized.gptq(symmetric=False))
    trained = retrained(models["dense"], tmp_path / "trained")
    version_2, _ = write(trained, tmp_path / "v2", quantized.gptq(symmetric=False, version=2))
    broken, _ = write(trained, tmp_path / "nan", quantized.gptq(symmetric=False))
    edit_tensors(broken, {f"{LAYER}.scales": torch.full((3, 256), torch.nan).half()})
    refusals = {trained: "holds .* in INT4", version_2: "not the running model's", broken: "NaN"}
    with LLM(folder, **ON_CPU) as llm:
        for path, says in refusals.items():
            with pytest.raises(RequestError, match=says):
                llm.update_weights(path)
        assert_runs_as(llm, twin)
