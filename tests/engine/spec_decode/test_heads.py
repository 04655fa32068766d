"""The drafts of MTP and EAGLE-3 heads, as the engine makes them, equal those of a reference.

Equal output cannot show that, since wrong drafts are only rejected.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, load
from tests.support.models import quantized, vision
from tests.support.models.draft_heads import (
    eagle3_reference,
    mtp_reference,
    write_eagle3,
    write_mtp,
)
from tests.support.oracle import random_ids
from tests.support.thread_world import parallel_llm
from tokenloom import LLM, Config, ConfigError, Request
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.models.draft_head import DraftHead

SETTINGS = {
    "dtype": "float32", "block_size": 16, "kv_cache_tokens": 1024, "max_num_tokens": 32,
    "max_batch_size": 4, "max_model_len": 128,
}  # fmt: skip
MTP = {"method": "mtp", "adaptive": False}
PROMPT = random_ids(41, 0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def eagle3(folder):
    return {"method": "eagle3", "model": folder, "draft_len": 3, "adaptive": False}


def engine(model, speculation, tp=1, pp=1, **settings):
    settings |= SETTINGS | {"speculation": speculation}
    return parallel_llm(model, tp, pp, **settings) if tp * pp > 1 else LLM(model, **settings)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = write_mtp(family, tmp_path_factory.mktemp("mtp"))
        return folders[family]

    return folder


@pytest.fixture
def assert_drafts_match(drafts, monkeypatch):
    """Checks greedy drafts after a chunked prompt and a prefix hit, and logits after acceptance."""
    rows, compute = [], DraftHead.logits

    def logits(self, hidden):
        rows.append(compute(self, hidden))
        return rows[-1]

    def check(llm, reference, target_ids=None):
        fields = {"max_tokens": 11, "ignore_eos": True, "temperature": 0}
        drafts.clear()
        llm.generate(PROMPT, **fields)
        _, hit = llm.generate([[7, 8], [*PROMPT, 9, 10]], **fields)
        assert hit.aux.cached_tokens and len(drafts) > 6
        for sequence, own in filter(all, drafts):
            best = reference(sequence, own).argmax(-1)
            assert own == (best if target_ids is None else target_ids[best]).tolist()
        if llm.info()["world"]["device"] != "CPU":  # CUDA graphs do not show their logits
            return
        # At this temperature, the noise that drafts share with the target makes many of them right.
        drafts.clear()
        hot = [Request(PROMPT[:length], temperature=6, seed=length) for length in (5, 30)]
        results = llm.generate(hot, max_tokens=14, ignore_eos=True)
        assert sum(one.aux.accepted_tokens for one in results) > 3
        expected = torch.cat([reference(*chain) for chain in filter(all, drafts)])
        assert torch.cdist(expected, torch.cat(rows), torch.inf).amin(1).max() < 1e-3

    monkeypatch.setattr(DraftHead, "logits", logits)
    return check


@pytest.mark.parametrize(
    "family",
    [
        "qwen3.5", "nemotron-h-moe", "deepseek-v3", slow("qwen3.5-moe"), slow("qwen3-next"),
        slow("glm4-moe"), slow("glm4-moe-lite"),
    ],
)  # fmt: skip
def test_mtp_drafts_are_the_references(assert_drafts_match, with_mtp, family):
    with engine(with_mtp(family), MTP) as llm:
        assert_drafts_match(llm, mtp_reference(with_mtp(family)))


@pytest.mark.parametrize(
    ("family", "tp", "pp"),
    [
        ("glm4-moe", 2, 2), slow("qwen3.5-moe", 2, 2), slow("glm4-moe-lite", 3, 1),
        slow("nemotron-h-moe", 1, 3),
    ],
)  # fmt: skip
def test_mtp_drafts_are_the_same_on_several_ranks(assert_drafts_match, with_mtp, family, tp, pp):
    with engine(with_mtp(family), MTP, tp, pp) as llm:
        assert_drafts_match(llm, mtp_reference(with_mtp(family)))


@pytest.mark.slow
def test_qwen3_5_drafts_with_its_tower_and_its_heads_experts_stacked(assert_drafts_match, tmp_path):
    model = write_mtp("qwen3.5-moe", tmp_path, write=vision.write)
    reference, tensors = mtp_reference(model), load_file(model / "model.safetensors")
    experts = "mtp.layers.0.mlp.experts."
    tensors = {name: one for name, one in tensors.items() if not name.startswith(experts)}
    for name, stack in load(model / "donor").state_dict().items():
        if ".layers.3.mlp.experts." in name:
            tensors[experts + name.rpartition(".")[2]] = stack
    save_file(tensors, model / "model.safetensors")
    with engine(model, MTP) as llm:
        assert_drafts_match(llm, reference)


@pytest.mark.parametrize("head_is_quantized", [False, slow(True)])
def test_a_quantized_checkpoint_drafts_as_its_twin(
    assert_drafts_match, with_mtp, tmp_path, head_is_quantized
):
    special = {} if head_is_quantized else {"layers.3.": None}
    format = quantized.compressed_integers(group=32)
    folder, twin = quantized.write(with_mtp("glm4-moe"), tmp_path, format, special)
    with engine(folder, MTP) as llm:
        assert_drafts_match(llm, mtp_reference(twin))


def test_an_update_replaces_the_mtp_head_or_keeps_it_if_it_has_none(
    assert_drafts_match, with_mtp, tiny, tmp_path
):
    new = write_mtp("glm4-moe", tmp_path, seed=1)
    with engine(with_mtp("glm4-moe"), MTP) as llm:
        llm.update_weights(tiny("glm4-moe"))  # the same model, as transformers saves it
        assert_drafts_match(llm, mtp_reference(with_mtp("glm4-moe")))
        llm.update_weights(new)
        assert_drafts_match(llm, mtp_reference(new))
        for file in with_mtp("glm4-moe").glob("*.safetensors"):
            llm.update_weights(load_file(file))
        assert_drafts_match(llm, mtp_reference(with_mtp("glm4-moe")))


@pytest.mark.slow
def test_a_head_outlasts_a_sleep_that_drops_the_weights(assert_drafts_match, with_mtp, tiny):
    with engine(with_mtp("glm4-moe"), MTP) as llm:
        llm.sleep(level=2)
        llm.wake_up(["weights"])
        llm.update_weights(tiny("glm4-moe"))
        llm.wake_up()
        assert_drafts_match(llm, mtp_reference(with_mtp("glm4-moe")))


def test_start_up_names_a_head_only_if_it_is_stored_and_unused(with_mtp, tiny, caplog):
    cases = (tiny("qwen3.5"), None), (with_mtp("qwen3.5"), MTP), (with_mtp("qwen3.5"), None)
    for (model, speculation), notices in zip(cases, (0, 0, 1), strict=True):
        with engine(model, speculation):
            assert caplog.text.count("multi-token prediction that is not in use") == notices


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("llama", "config.json describes none"),
        ("nemotron-h", "config.json describes none"),
        ("qwen3.5", r"needs the tensors mtp\.\*, which the checkpoint lacks"),
    ],
)
def test_mtp_is_refused_for_a_checkpoint_without_a_head(tiny, family, message):
    with pytest.raises(ConfigError, match=message):
        engine(tiny(family), MTP)


_SPECULATORS = {"layout": "speculators", "tables": ("embed_tokens", "lm_head")}
_TWO_LAYERS = {
    "model_type": "qwen3", "num_hidden_layers": 2, "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
}  # fmt: skip
_OUTPUTS = {"eagle_aux_hidden_state_layer_ids": [0, 2, 3]}


@pytest.mark.parametrize(
    ("options", "read_layers", "ranks"),
    [
        ({"eagle_config": _OUTPUTS}, [1, 3, 4], (1, 1)),
        (_SPECULATORS | {"norm_before_residual": True, "norm_before_fc": True}, [0, 1, 5], (2, 3)),
        (
            _SPECULATORS | {"layer": _TWO_LAYERS, "fc_norm": True, "norm_output": True},
            [0, 1, 5],
            (1, 1),
        ),
        slow({"tables": (), "eagle_config": _OUTPUTS}, [1, 3, 4], (1, 2)),
        slow(
            _SPECULATORS | {"layer": {"hidden_size": 64}, "target_hidden_size": 96},
            [0, 1, 5],
            (1, 1),
        ),
    ],
)
def test_eagle3_drafts_are_the_references(
    assert_drafts_match, tiny, tmp_path, options, read_layers, ranks
):
    head = write_eagle3(tiny("deep"), tmp_path, **options)
    with engine(tiny("deep"), eagle3(head), *ranks) as llm:
        assert_drafts_match(llm, *eagle3_reference(tiny("deep"), head, read_layers))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "layers"), [("qwen3.5", 4), ("deepseek-v3", 3), ("gpt-oss", 3)])
def test_eagle3_drafts_for_other_kinds_of_layers_in_a_pipeline(
    assert_drafts_match, tiny, tmp_path, family, layers
):
    head = write_eagle3(tiny(family), tmp_path)
    with engine(tiny(family), eagle3(head), pp=2) as llm:
        assert_drafts_match(llm, *eagle3_reference(tiny(family), head, [0, 1, layers]))


@pytest.mark.parametrize(
    ("entries", "read_layers"),
    [
        ({}, (2, 16, 29)),  # as in EAGLE's own code
        ({"eagle_aux_hidden_state_layer_ids": [30, 3, 9]}, (3, 9, 30)),
        ({"spec_config": {"target_layer_ids": [1, 11, 21]}}, (2, 12, 22)),
    ],
)
def test_each_tools_config_says_which_layers_a_head_reads(tiny, tmp_path, entries, read_layers):
    target = shutil.copytree(tiny("llama"), tmp_path / "target")
    edit_json(target / "config.json", num_hidden_layers=32)
    head = write_eagle3(target, tmp_path / "head", **entries)
    spec = Checkpoint.open(Config(target, speculation=eagle3(head))).spec
    assert spec.draft_head.target_layers == read_layers


def edit_tensors(**changes):
    def edit(path):
        tensors = load_file(path) | changes
        save_file({name: one for name, one in tensors.items() if one is not None}, path)

    return edit


def pickle_code(path):
    path.unlink()
    torch.save({"fc.weight": Path("no tensor")}, path.with_name("pytorch_model.bin"))


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({"layer": {"hidden_size": 64}}, None, "hidden_size is 64, but the model's is 96"),
        ({"layer": {"vocab_size": 300}}, None, "vocab_size is 300, but the model's is 259"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, None, "but the model has 5"),
        ({"speculators_model_type": "dflash"}, None, "'dflash' is not supported"),
        ({}, edit_tensors(d2t=None), "so it needs d2t"),
        ({}, edit_tensors(d2t=torch.full([200], 60)), "d2t does not select among"),
        ({}, edit_tensors(**{"fc.weight": torch.ones(96, 192)}), "fc.weight has the shape"),
        ({}, Path.unlink, "has neither model.safetensors nor pytorch_model.bin"),
        ({}, pickle_code, "hold more than tensors"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tiny, tmp_path, options, edit, message):
    head = write_eagle3(tiny("deep"), tmp_path, "speculators", **options)
    if edit:
        edit(head / "model.safetensors")
    with pytest.raises(ConfigError, match=f"the EAGLE-3 head '{head}': .*{message}"):
        engine(tiny("deep"), eagle3(head))


def test_a_head_that_is_given_as_a_draft_model_is_refused_with_its_method(tiny, tmp_path):
    head = write_eagle3(tiny("deep"), tmp_path)
    with pytest.raises(ConfigError, match="use the method eagle3"):
        engine(tiny("deep"), {"method": "draft_model", "model": head})


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_dummy_weights_include_the_head(tiny, tmp_path, method):
    model = tiny("qwen3.5")
    speculation = MTP if method == "mtp" else eagle3(write_eagle3(model, tmp_path))
    with engine(model, speculation, load_format="dummy") as llm:
        assert llm.generate(PROMPT, max_tokens=6, ignore_eos=True).aux.drafted_tokens


@pytest.mark.slow
@pytest.mark.hub
def test_the_engine_accepts_as_many_drafts_as_the_heads_trainer(tmp_path, capsys):
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[3] / "benchmarks"), *sys.path]):
        import train_eagle3
    sizes = "--prompts", "24", "--held-out", "2", "--tokens", "20", "--steps", "60"
    train_eagle3.main(train_eagle3.parse([str(tmp_path), *sizes]))
    _, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert all(row["accepted_by_engine"] == row["accepted_by_trainer"] for row in rows)
    assert sum(row["accepted_by_engine"] for row in rows)
