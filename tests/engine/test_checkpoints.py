import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import ROPES, edit_json
from tests.support.oracle import assert_greedy_matches
from tokenloom import LLM, Config
from tokenloom.engine.checkpoint import Checkpoint


def opened(folder, **overrides):
    return Checkpoint.open(Config(folder, hf_overrides=overrides))


@pytest.mark.parametrize("in_file", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("in_override", ["rope_parameters", "rope_scaling"])
def test_overriding_the_rope_scaling_keeps_the_base_frequency(tiny, tmp_path, in_file, in_override):
    config = json.loads((tiny("rope-llama3") / "config.json").read_text())
    config[in_file] = config.pop("rope_parameters")
    (tmp_path / "config.json").write_text(json.dumps(config))
    yarn = {name: value for name, value in ROPES["yarn"].items() if name != "rope_theta"}
    assert opened(tmp_path, **{in_override: yarn}).spec.rope == opened(tiny("rope-yarn")).spec.rope


def test_overrides_of_the_base_frequency_and_the_end_token_apply(tiny):
    checkpoint = opened(tiny("rope-linear"), rope_theta=256, eos_token_id=7)
    assert checkpoint.spec.rope.frequencies == pytest.approx([2**-pair / 4 for pair in range(8)])
    assert checkpoint.generation["eos_token_id"] == 7


@pytest.mark.parametrize("stored", ["only the head", "two that differ"])
def test_tied_checkpoints_load_as_in_transformers(tiny, tmp_path, stored):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    weights = load_file(folder / "model.safetensors")
    if stored == "only the head":
        del weights["model.embed_tokens.weight"]
    save_file(weights, folder / "model.safetensors")
    with LLM(folder, dtype="float32", kv_cache_tokens=64) as llm:
        assert_greedy_matches(folder, llm.generate("Hi", max_tokens=4, temperature=0, logprobs=3))
