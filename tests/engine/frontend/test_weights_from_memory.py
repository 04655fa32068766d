"""`update_weights` with tensors. The transformers model that they come from is the oracle."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.support import checkpoints
from tests.support.engine import ranks
from tests.support.engine.gates import Gate
from tests.support.models import quantized
from tests.support.models.fp8 import round_linears
from tests.support.oracle import assert_follows, random_ids, reference_logprobs, retrained
from tests.support.thread_world import parallel_llm
from tokenloom import LLM, RequestError, State

SMALL = {
    "dtype": "float32", "block_size": 16, "kv_cache_tokens": 512, "max_num_tokens": 48,
    "max_batch_size": 8, "max_model_len": 128,
}  # fmt: skip
GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}
PROMPT, PREFIX = random_ids(40, 0), random_ids(32, 1)
NORM, KEYS = "model.norm.weight", "model.layers.1.self_attn.k_proj.weight"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUICK_FAMILIES = ["llama-tied", "mixtral", "gpt2"]
ENCODER_DECODERS = ["t5", "flan-t5", "bart", "whisper"]
DECODERS = [
    n for n in checkpoints.FAMILIES if not n.startswith("wide") and n not in ENCODER_DECODERS
]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("tokenloom.engine.models.loading.weight_buckets.BUCKET_BYTES", 100_000)


@pytest.fixture(scope="module")
def models(tiny):
    return checkpoints.load(tiny("llama")), retrained(tiny("llama")).to(DEVICE)


@pytest.fixture(scope="module")
def engine(tiny):
    with LLM(tiny("llama"), prefixes={"p": PREFIX}, **SMALL) as llm:
        yield llm


@pytest.fixture
def llm(engine, models):
    """An engine that has the first of `models`, whatever the last test left."""
    engine.update_weights(models[0].state_dict())
    return engine


def assert_runs(llm, model):
    assert_follows(model, llm.generate(PROMPT, **GREEDY))


def assert_refuses_requests(llm):
    result = llm.generate(PROMPT, **GREEDY)
    assert (result.state, result.error.code) == (State.STOPPED, "weights_incomplete")
    assert llm.stats()["missing_weights"] and not result.outputs[0].token_ids


def failing_after(count, model):
    yield from islice(model.state_dict().items(), count)
    raise OSError("the trainer is gone")


def through_one_buffer(model):
    """As a trainer that gathers each tensor into the same memory."""
    buffer = torch.empty(max(map(torch.numel, model.parameters())), device=DEVICE)
    for name, tensor in model.state_dict().items():
        yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


@pytest.mark.parametrize(
    "given",
    [
        lambda model: model.state_dict(),
        lambda model: model.named_parameters(),
        lambda model: [(name, t.cpu().double().numpy()) for name, t in model.state_dict().items()],
        lambda model: {f"_orig_mod.module.{name}": t for name, t in model.state_dict().items()},
        through_one_buffer,
    ],
    ids=["mapping", "parameters", "numpy", "wrapped", "one buffer"],
)
def test_tensors_replace_the_weights_and_leave_no_old_kv(llm, models, given):
    llm.generate(PROMPT, max_tokens=1, keep_cache=True)
    version = llm.stats()["weights_version"] + 1
    assert llm.update_weights(given(models[1])) == version
    results = llm.generate([PROMPT, [*PREFIX, 7]], **GREEDY)
    for result, cached in zip(results, (0, 32), strict=True):
        assert_follows(models[1], result)
        assert (result.aux.cached_tokens, result.aux.weights_version) == (cached, version)


@pytest.mark.parametrize(
    "family",
    [pytest.param(n, marks=() if n in QUICK_FAMILIES else pytest.mark.slow) for n in DECODERS],
)
def test_a_familys_state_dict_is_all_that_it_needs(tiny, family):
    model = retrained(tiny(family))
    # In a longer context the engine would take LongRoPE's long factors, and transformers would not.
    with LLM(tiny(family), **SMALL | {"max_model_len": 64}) as llm:
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(iter(model.state_dict().items()))
        assert_runs(llm, model)


@pytest.mark.parametrize("family", ENCODER_DECODERS)
@pytest.mark.slow
def test_an_encoder_decoder_takes_its_state_dict(tiny, tmp_path, family):
    (model := retrained(tiny(family))).save_pretrained(tmp_path)
    request = GREEDY | {"encoder_input": PROMPT}
    if family == "whisper":
        shape = 2 * model.config.max_source_positions, model.config.num_mel_bins
        request = GREEDY | {"encoder_features": np.random.default_rng(0).normal(size=shape)}
    with LLM(tiny(family), dtype="float32", kv_cache_tokens=1024, max_batch_size=2) as llm:
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(iter(model.state_dict().items()))
        found = llm.generate(request).outputs[0].logprobs
        llm.update_weights(tmp_path)
        np.testing.assert_allclose(found, llm.generate(request).outputs[0].logprobs, atol=1e-5)


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_one_part_of_a_fused_matrix_can_be_replaced_alone(tiny, quantization):
    model = checkpoints.load(tiny("qwen3"))
    names = KEYS, "model.layers.0.mlp.up_proj.weight"
    changed = {name: 3 * model.state_dict()[name].flip(0) for name in names}
    model.load_state_dict(changed, strict=False)
    with LLM(tiny("qwen3"), quantization=quantization, device="cpu", **SMALL) as llm:
        llm.update_weights(changed)
        results = llm.generate([random_ids(5, seed) for seed in range(8)], **GREEDY)
    model, errors = round_linears(model) if quantization else model, []
    for result in results:
        (output,) = result.outputs
        expected = reference_logprobs(model, result.prompt_token_ids, output.token_ids)
        errors += [expected[range(4), output.token_ids] - torch.tensor(output.logprobs)]
    assert torch.cat(errors).abs().median() < 1e-4  # FP8 may round a tie the other way.


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_tensors_on_a_gpu_give_the_bits_that_files_give(tiny, tmp_path, quantization):
    (model := retrained(tiny("wide")).bfloat16()).save_pretrained(tmp_path)
    tensors, found = model.cuda().state_dict(), []
    keys = {name: tensors.pop(name) for name in list(tensors) if "k_proj" in name}
    with LLM(tiny("wide"), quantization=quantization, **SMALL | {"dtype": "bfloat16"}) as llm:
        for weights in iter(tensors.items()), keys, tmp_path:
            llm.update_weights(weights)
            found.append(llm.generate(PROMPT, **GREEDY).outputs[0].logprobs)
    assert found[0] != found[1] == found[2]


def test_every_rank_takes_its_own_share(tiny):
    model = retrained(tiny("deep"))
    with parallel_llm(tiny("deep"), 2, 2, **SMALL) as llm:
        with pytest.raises(OSError, match="trainer"):
            llm.update_weights(failing_after(9, model))
        assert_refuses_requests(llm)
        llm.update_weights(model.named_parameters())
        assert_runs(llm, model)


@pytest.mark.slow
@pytest.mark.parametrize("world", [(2, 1), (1, 2)])
def test_under_torchrun_all_ranks_take_an_update_or_all_refuse_it(tiny, world):
    model = retrained(tiny("deep"))
    first, second = ranks.torchrun(2, ranks.trained, tiny("deep"), world, SMALL, PROMPT)
    assert "another rank" in first["failed"] and "the trainer is gone" in second["failed"]
    for found in first, second:
        assert "the same whole tensors" in found["diverged"] and found["version"] == 1
        assert found["refused"] == "weights_incomplete"
        expected = reference_logprobs(model, PROMPT, found["tokens"])
        np.testing.assert_allclose(found["logprobs"], expected.amax(-1), atol=1e-3)


@pytest.mark.parametrize(
    ("tensors", "says"),
    [
        ({"model.nrom.weight": torch.ones(96)}, "no use for 'nrom.weight'"),
        ({KEYS: torch.ones(16, 96)}, r"the shape \[16, 96\], but config.json implies \[32, 96\]"),
        ({NORM: torch.full([96], torch.nan)}, "NaN or infinite in float32"),
        ({KEYS: torch.full([32, 96], torch.inf)}, f"'{KEYS}' has values"),
        ({NORM: torch.full([96], -1e39, dtype=torch.float64)}, "NaN or infinite in float32"),
        ({NORM: torch.ones(96, dtype=torch.int32)}, "int32.*give floats"),
        ({KEYS: torch.ones(32, 96).to(torch.float8_e4m3fn)}, "float8_e4m3fn.*give floats"),
        ({KEYS: torch.empty(0)}, "is empty.*gather it first"),
        ({f"base_model.model.{NORM}": torch.ones(96)}, "PEFT's; pass the state_dict"),
        ({KEYS.replace("weight", "lora_A.default.weight"): torch.ones(4, 96)}, "call load_lora"),
        ({NORM: torch.ones(96, device="meta")}, "not a meta"),
        ({NORM: [1.0] * 96}, "must be a torch tensor or a numpy array, not list"),
        ({5: torch.ones(96)}, "pairs of a name and a tensor"),
    ],
)
def test_a_mapping_with_one_bad_tensor_is_refused_and_changes_nothing(llm, models, tensors, says):
    version = llm.stats()["weights_version"]
    for given in (mapping := models[1].state_dict() | tensors), mapping.items():
        with pytest.raises(RequestError, match=says) as refusal:
            llm.update_weights(given)
        assert (refusal.value.field, llm.stats()["weights_version"]) == ("weights", version)
    assert_runs(llm, models[0])


def test_an_update_without_tensors_is_refused(llm, models):
    with pytest.raises(RequestError, match=r"a model's state_dict\(\)"):
        llm.update_weights(models[1])
    for nothing in {}, iter(()):
        with pytest.raises(RequestError, match="no tensor"):
            llm.update_weights(nothing)


def test_a_shard_of_stacked_experts_is_refused(tiny):
    name = "model.layers.0.mlp.experts.down_proj"
    shard = {name: checkpoints.load(tiny("mixtral")).state_dict()[name][2:]}
    with LLM(tiny("mixtral"), **SMALL) as llm, pytest.raises(RequestError, match="4 experts"):
        llm.update_weights(shard)


def test_a_calibrated_model_refuses_before_it_takes_the_first_bucket(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=checkpoints.VOCAB, num_hidden_layers=1, **sizes)
    monkeypatch.setitem(checkpoints.FAMILIES, "plain", lambda: config)
    plain = checkpoints.write("plain", tmp_path / "plain")
    folder, twin = quantized.write(plain, tmp_path / "int4", quantized.gptq(symmetric=False))
    with LLM(folder, device="cpu", **SMALL) as llm:
        with pytest.raises(RequestError, match="INT4, which takes calibration"):
            llm.update_weights(retrained(plain).named_parameters())
        assert_runs(llm, checkpoints.load(twin, dtype=torch.float32))


def test_a_tied_head_follows_the_embedding_even_if_the_checkpoint_stored_both(tiny, tmp_path):
    model = checkpoints.load(tiny("llama-tied"))
    model.save_pretrained(tmp_path)
    checkpoints.byte_tokenizer().save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    with LLM(tmp_path, **SMALL) as llm:
        llm.update_weights((model := retrained(tiny("llama-tied"))).named_parameters())
        assert_runs(llm, model)


def test_a_head_that_differs_from_its_tied_embedding_is_refused(tiny):
    tensors = checkpoints.load(tiny("llama-tied")).state_dict()
    tensors["lm_head.weight"] = 2 * tensors["lm_head.weight"] + 0.1
    with LLM(tiny("llama-tied"), **SMALL) as llm:
        for given in tensors, iter(tensors.items()):
            with pytest.raises(RequestError, match="differs from the embedding"):
                llm.update_weights(given)


@pytest.mark.parametrize("mend", ["tensors", "files"])
def test_after_half_an_update_nothing_is_served_until_it_is_made_good(llm, models, tiny, mend):
    gate, tensors = Gate(), models[0].state_dict()
    running = llm.submit([5], logits_processor=gate, **GREEDY | {"max_tokens": 20})
    with pytest.raises(OSError, match="the trainer is gone") as failure:
        gate.during(llm, lambda: llm.update_weights(failing_after(9, models[1]), wait=False))
    assert "nothing is served until" in failure.value.__notes__[0]
    assert_refuses_requests(llm)
    llm.update_weights({NORM: tensors[NORM]})  # The failed update never reached this one.
    assert_refuses_requests(llm)
    assert not running.done()
    llm.update_weights(tiny("llama") if mend == "files" else islice(tensors.items(), 9))
    assert_follows(models[0], running.result())
    behind = llm.generate([*PREFIX, 7], **GREEDY)
    assert_follows(models[0], behind)
    assert (behind.aux.cached_tokens, llm.stats()["missing_weights"]) == (32, 0)


def test_a_bad_tensor_in_a_later_bucket_says_that_the_weights_are_not_whole(llm, models):
    tensors = models[1].state_dict() | {NORM: torch.ones(5)}
    with pytest.raises(RequestError, match=r"has the shape \[5\].*nothing is served until"):
        llm.update_weights(iter(tensors.items()))
    assert_refuses_requests(llm)


def test_ctrl_c_in_an_update_leaves_an_engine_that_takes_the_next(llm, models):
    def interrupted():
        yield from islice(models[1].state_dict().items(), 9)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(interrupted())
    llm.update_weights({NORM: models[1].state_dict()[NORM]})
    assert_refuses_requests(llm)
    llm.update_weights(models[1].state_dict())
    assert_runs(llm, models[1])


def test_a_request_right_after_ctrl_c_in_an_update_is_refused_and_earlier_ones_wait(llm, models):
    earlier = []

    def interrupted():
        yield from islice(models[1].state_dict().items(), 9)
        earlier.append(llm.submit(PROMPT, **GREEDY))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(interrupted())
    assert llm.generate(PROMPT, n=2, timeout=10).error.code == "weights_incomplete"
    llm.update_weights(models[1].state_dict())
    assert_follows(models[1], earlier[0].result())


def test_an_update_that_ctrl_c_stops_while_it_waits_does_not_land_later(llm, models, monkeypatch):
    def interrupted(*call):
        llm._client.ask_threadsafe(*call)
        raise KeyboardInterrupt

    running = llm.submit([5], logits_processor=(gate := Gate()), **GREEDY)
    gate.reached.wait()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:
        patch.setattr(llm._client, "call", interrupted)
        llm.update_weights(models[1].state_dict())
    gate.opened.set()
    assert running.result() and kept.tb  # A notebook keeps the traceback too.
    assert_runs(llm, models[0])


@pytest.mark.parametrize("awake", [True, False])
def test_after_sleep_2_partial_updates_add_up_to_whole_weights(llm, models, awake):
    *most, last = models[1].state_dict().items()
    llm.sleep(2)
    if not awake:
        llm.update_weights(most)
    llm.wake_up()
    if awake:
        assert_refuses_requests(llm)
        llm.update_weights(most)
    assert "lm_head.weight" in llm.generate([5], max_tokens=1).error.message
    llm.update_weights([last])
    assert_runs(llm, models[1])


def test_a_request_that_comes_between_two_buckets_waits_for_the_last(llm, models):
    futures = []

    def tensors():
        for index, pair in enumerate(models[1].state_dict().items()):
            if index == 9:
                futures.append(llm.submit(PROMPT, **GREEDY))
                assert llm.stats()["waiting"] == 1
            yield pair

    llm.update_weights(tensors())
    assert_follows(models[1], futures[0].result())


def test_updates_from_two_threads_do_not_mix(llm, models):
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(llm.update_weights, [m.named_parameters() for m in models])
    assert abs(first - second) == 1
    assert_runs(llm, models[second > first])


@pytest.mark.parametrize("how", ["whole", "streamed", "files"])
def test_a_rollout_that_spans_an_update_says_which_tokens_came_from_which(
    llm, models, tmp_path, how
):
    old, gate = llm.stats()["weights_version"], Gate()
    if how == "files":
        models[1].save_pretrained(tmp_path)
    request = GREEDY | {"prompt": [5], "max_tokens": 12, "logits_processor": gate}
    running = llm.stream(request) if how == "streamed" else llm.submit(request)
    weights = tmp_path if how == "files" else models[1].state_dict()
    assert gate.during(llm, lambda: llm.update_weights(weights, wait=False)) == old + 1
    outputs = [one.outputs[0] for one in (running if how == "streamed" else [running.result()])]
    tokens = [token for output in outputs for token in output.token_ids]
    logprobs = [logprob for output in outputs for logprob in output.logprobs]
    first, second = spans = outputs[-1].weights_versions
    assert (first.version, second.version) == (old, old + 1)
    assert 0 == first.start < first.stop == second.start < second.stop == 12
    for model, span in zip(models, spans, strict=True):
        own = slice(span.start, span.stop)
        expected = reference_logprobs(model, [5], tokens).amax(-1)
        np.testing.assert_allclose(logprobs[own], expected[own], atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3.5", {}),
        pytest.param("llama", {"speculation": {"method": "ngram"}}, marks=pytest.mark.slow),
    ],
)
def test_samples_beams_and_recurrent_state_go_on_under_new_weights(tiny, family, settings):
    models, gate = [checkpoints.load(tiny(family)), retrained(tiny(family))], Gate()
    fields = {"max_tokens": 12, "logprobs": 0, "ignore_eos": True, "n": 2}
    with LLM(tiny(family), **SMALL, **settings) as llm, ThreadPoolExecutor(1) as thread:
        requests = [{"prompt": [5], "logits_processor": gate, "seed": 0}, {"prompt": [6] * 3}]
        requests.append({"prompt": [7], "beam_width": 2})
        running = thread.submit(llm.generate, requests, **fields)
        gate.during(llm, lambda: llm.update_weights(models[1].state_dict(), wait=False))
        results = running.result()
    for result in results:
        for output in result.outputs:
            tokens, spans = output.token_ids, output.weights_versions
            assert [span.version for span in spans] == [0, 1]
            for model, span in zip(models, spans, strict=True):
                rows = reference_logprobs(model, result.prompt_token_ids, tokens)
                own, expected = slice(span.start, span.stop), rows[range(12), tokens]
                np.testing.assert_allclose(output.logprobs[own], expected[own], atol=1e-3)


def test_by_default_a_rollout_ends_under_the_weights_that_it_began_with(llm, models):
    old, gate = llm.stats()["weights_version"], Gate()
    running = llm.submit([5], logits_processor=gate, **GREEDY | {"max_tokens": 12})
    gate.during(llm, lambda: llm.update_weights(models[1].named_parameters()))
    assert_follows(models[0], running.result())
    (span,) = running.result().outputs[0].weights_versions
    assert vars(span) == {"version": old, "start": 0, "stop": 12}
