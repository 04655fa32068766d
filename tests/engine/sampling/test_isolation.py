"""The largest and slowest requests get right answers, and hold up no other request."""

import re
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import generation as hf

from tests.support.oracle import random_ids, reference_logprobs
from tests.support.oracle import reference as reference_model
from tests.support.thread_world import parallel_llm
from tokenloom import LLM, Request, State
from tokenloom.engine.messages import CODEC, NewSequence, SchedulerOutput
from tokenloom.engine.sampling import grammar_masks as masks
from tokenloom.engine.sampling import logits_processors as bias
from tokenloom.engine.sampling.requests import GrammarPayload
from tokenloom.engine.scheduler import queue, slots
from tokenloom.engine.scheduler import state as outbox
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.scheduler.sequence import StopMatcher

PROMPT = random_ids(20, 5)
GUIDED = {
    "structured_outputs": {"grammar": "start: /(ab|c[d-f]){6}/"},
    "n": 3,
    "seed": 1,
    "logprobs": 0,
}
AMBIGUOUS = {"grammar": "start: x\nx: x x | x x x | /./"}


@contextmanager
def before_each_mask(action):
    advance = masks.Cursor.advance
    with mock.patch.object(masks.Cursor, "advance", lambda own: (action(own), advance(own))[1]):
        yield


@contextmanager
def every_other_mask_late():
    """No step waits, and the masks after every second token come too late for their step."""
    with (
        mock.patch.object(masks, "WAIT_SECONDS", 0.003),
        mock.patch.object(queue, "RETRY_SECONDS", 0.005),
        before_each_mask(lambda cursor: threading.Event().wait(len(cursor.output) % 2 * 0.02)),
    ):
        yield


def test_other_requests_finish_while_a_mask_is_stuck(engine):
    expected = engine.generate(PROMPT, **GUIDED)
    reached, released, stuck = threading.Event(), threading.Event(), []

    def stick(cursor):
        stuck.append(stuck[0] if stuck else cursor.grammar)
        if cursor.grammar is stuck[0]:
            reached.set()
            released.wait(60)

    with before_each_mask(stick):
        slow = engine.submit(PROMPT, **GUIDED)
        assert reached.wait(60)
        plain = engine.generate(PROMPT, max_tokens=8, ignore_eos=True)
        other = engine.generate(PROMPT, structured_outputs={"choice": ["moth"]})
        finished_early = slow.done()
        released.set()
        found = slow.result()
    assert not finished_early
    assert (len(plain.outputs[0].token_ids), other.outputs[0].text) == (8, "moth")
    assert [o.token_ids for o in found.outputs] == [o.token_ids for o in expected.outputs]


@pytest.mark.parametrize(
    ("tp", "pp", "speculation"), [(1, 1, None), (2, 2, {"method": "ngram", "adaptive": False})]
)
def test_late_masks_change_no_token_on_any_rank(engine, tp, pp, speculation):
    requests = [Request(PROMPT, **GUIDED), Request(PROMPT, draft_tokens=[67, 68, 69], **GUIDED)]
    expected = engine.generate(requests[0])
    settings = {"dtype": "float32", "kv_cache_tokens": 1024, "speculation": speculation}
    with parallel_llm(engine.config.model, tp, pp, **settings) as llm, every_other_mask_late():
        results = llm.generate(requests)
    for found in results:
        assert found.aux.pauses > 0
        for ours, theirs in zip(found.outputs, expected.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_a_schema_that_turns_slow_leaves_the_steps_thread_after_one_mask(engine):
    fields = GUIDED | {"structured_outputs": {"regex": "(ab|c[d-g]){6}"}}
    expected, consume, slow_masks = engine.generate(PROMPT, **fields), masks.Cursor.consume, []

    def slowly(cursor):  # only the step's thread calls it
        slow_masks.append(threading.Event().wait(2 * masks.SLOW_SECONDS))
        return consume(cursor)

    engine._transport._payloads._prepare[GrammarPayload].__self__.cache.cache_clear()
    with mock.patch.object(masks.Cursor, "consume", slowly):
        found = engine.generate(PROMPT, **fields)
    assert len(slow_masks) == 1
    assert [o.token_ids for o in found.outputs] == [o.token_ids for o in expected.outputs]


def test_a_deferred_sequence_consumes_no_token_twice(engine):
    new_tokens = []
    count = before_each_mask(lambda cursor: new_tokens.append(len(cursor.output)))
    with every_other_mask_late(), count:
        result = engine.generate(PROMPT, **GUIDED | {"n": 1})
    assert result.aux.pauses and new_tokens[:12] == list(range(1, 13))


def test_a_grammar_past_its_budget_fails_only_its_own_request(engine):
    with mock.patch.multiple(masks, SLOW_SECONDS=0.002, BUDGET_SECONDS=0.02):
        slow = engine.submit(
            PROMPT, structured_outputs=AMBIGUOUS, n=8, min_tokens=200, max_tokens=200, seed=0
        )
        plain = engine.generate(PROMPT, max_tokens=8, ignore_eos=True)
        failed = slow.result()
    assert (failed.state, failed.error.code) == (State.STOPPED, "grammar_failed")
    assert "less ambiguous" in failed.error.message and plain.state is State.FINISHED
    again = engine.generate(PROMPT, structured_outputs=AMBIGUOUS, min_tokens=3, max_tokens=3)
    assert again.state is State.FINISHED


def test_a_lexer_that_one_request_exhausts_is_not_given_to_the_next(engine):
    import llguidance

    limits = llguidance.LLParserLimits(max_lexer_states=400, precompute_large_lexemes=False)
    fields = {"structured_outputs": {"regex": "[ab]*a[ab]{40}"}, "temperature": 100, "seed": 0}
    with mock.patch.object(llguidance, "LLParserLimits", lambda **_: limits):
        long = engine.generate(PROMPT, n=4, min_tokens=200, max_tokens=200, **fields)
        short = engine.generate(PROMPT, max_tokens=4, **fields)
    assert "lexer error" in long.error.message and short.state is State.FINISHED


def test_the_longest_list_of_bad_words_bans_what_transformers_does(engine):
    prompt = random_ids(130, 1)
    words = np.random.default_rng(0).integers(3, 259, (4096, 128)).tolist()
    words[:40] = [[*prompt[-length:], 3 + length] for length in range(88, 128)]
    words[40:80] = [[7, *prompt[-length:], 140 + length] for length in range(1, 41)]  # near misses
    words[80:83] = [[250], [251], [250, 252]]
    fields = {"max_tokens": 1, "returns": "all_probs", "temperature": 100}
    requests = [Request(prompt, bad_words=own, n=3, **fields) for own in (words, words[30:90])]
    for request, result in zip(requests, engine.generate(requests), strict=True):
        ban = hf.NoBadWordsLogitsProcessor(request.bad_words)
        expected = ban(torch.tensor([prompt]), torch.zeros(1, 259))[0].isinf().tolist()
        assert 10 < sum(expected) < 100
        assert all((output.all_probs[0] == 0).tolist() == expected for output in result.outputs)


def test_ngrams_of_every_size_are_banned_in_one_batch(engine):
    period = random_ids(70, 2)
    prompt = [*period, 9, *period[20:], 8, *period, 9, *period[20:60]]
    sizes = [1, 2, 40, 41, 42, 64, 112, 113, 128]
    fields = {"max_tokens": 1, "returns": "all_probs", "temperature": 100}
    results = engine.generate([Request(prompt, no_repeat_ngram_size=k, **fields) for k in sizes])
    for size, result in zip(sizes, results, strict=True):
        ban = hf.NoRepeatNGramLogitsProcessor(size)
        expected = ban(torch.tensor([prompt]), torch.zeros(1, 259))[0].isinf().tolist()
        assert (result.outputs[0].all_probs[0] == 0).tolist() == expected
        assert any(expected) == (size <= 112)


def test_a_large_bias_is_added_to_each_sample_beside_small_ones(engine):
    dense = np.random.default_rng(0).normal(size=259).astype(np.float32)
    sparse = np.where(np.arange(259) < 5, dense, 0)
    fields = {"max_tokens": 1, "returns": "all_probs", "n": 3}
    with mock.patch.object(bias, "_MAX_MERGED_BIASES", 16):
        results = engine.generate(
            [Request(PROMPT, logit_bias=b, **fields) for b in (dense, sparse)]
        )
    raw = reference_logprobs(reference_model(engine.config.model), PROMPT, [5])[0]
    for added, result in zip((dense, sparse), results, strict=True):
        expected = (torch.as_tensor(raw) + torch.tensor(added)).softmax(0).numpy()
        for output in result.outputs:
            np.testing.assert_allclose(output.all_probs[0], expected, atol=1e-5)


def test_a_step_carries_a_request_s_large_fields_once_for_all_its_samples(engine):
    request = Request(
        random_ids(200, 3), bad_words=[[5] * 128] * 4096, allowed_token_ids=[5, 6] * 100_000,
        logit_bias=np.ones(259), position_ids=range(200),
    )  # fmt: skip
    sent = engine._input_processor.process(request, False).engine_request
    assert sent.sampling.allowed.tolist() == [5, 6]

    def frame(samples):
        step = SchedulerOutput.empty()
        step.new_sequences = [
            NewSequence(at, sent.prompt, 200, 0, at, sent.sampling) for at in range(samples)
        ]
        return CODEC.frame(step)

    assert len(frame(1)) < 150_000 and len(frame(128)) - len(frame(1)) < 128 * 2000
    first, *others = CODEC.take_frames(bytearray(frame(128)))[0].new_sequences
    assert (first.sampling.bans == sent.sampling.bans).all()
    assert (others[-1].sampling.bias.ids == sent.sampling.bias.ids).all()
    assert all(new.sampling.bans is first.sampling.bans for new in others)


def test_the_first_of_many_long_stops_that_matches_is_found():
    output = np.array([4, 256, *[7] * 1023], np.int32)
    stops = [[token, *[7] * 1023] for token in range(1, 257)] + [[7], [4, *output.tolist()]]
    assert StopMatcher(stops).match(output) == 255
    assert StopMatcher(stops).match(output[2:]) == 256
    assert StopMatcher(stops).match(output[:2]) is None


def test_prompts_logits_cross_the_scheduler_in_bounded_frames(engine):
    prompts, rows, take = (
        [random_ids(40, seed) for seed in range(3)],
        [],
        Scheduler.update_from_output,
    )

    def counting(scheduler, result):
        rows.append(sum(part.size for _, _, part in result.prompt_extras))
        take(scheduler, result)

    with (
        mock.patch.object(slots, "MAX_GATHERED_BYTES", 7 * 4 * 259),
        mock.patch.object(Scheduler, "update_from_output", counting),
    ):
        results = engine.generate(prompts, returns="context_logits", max_tokens=2, n=2)
    assert 7 <= max(rows) <= 7 + len(prompts)  # a prompt's last token never waits
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_model(engine.config.model)(torch.tensor([prompt])).logits[0]
        np.testing.assert_allclose(result.context_logits, expected.detach().numpy(), atol=1e-3)


def test_the_results_of_a_beam_search_leave_the_scheduler_in_bounded_frames(engine):
    fields = {"beam_width": 4, "n": 4, "max_tokens": 12, "returns": "logits", "ignore_eos": True}
    sizes, take = [], outbox.Outbox.take

    def counting(own):
        if updates := take(own):
            sizes.append(len(updates.extras))
        return updates

    with (
        mock.patch.object(outbox, "BACKLOG_BYTES", 5 * 4 * 259),
        mock.patch.object(outbox.Outbox, "take", counting),
    ):
        result = engine.generate(PROMPT, **fields)
    assert max(sizes) == 5 and len(result.outputs) == 4
    for output in result.outputs:
        expected = reference_logprobs(
            reference_model(engine.config.model), PROMPT, output.token_ids
        )
        np.testing.assert_allclose(torch.tensor(output.logits).log_softmax(1), expected, atol=1e-3)


def test_samples_take_turns_when_their_logits_would_overfill_a_frame(engine):
    rows, take = [], Scheduler.update_from_output

    def counting(scheduler, result):
        rows.append(sorted(slot for slot, _, _ in result.extras))
        take(scheduler, result)

    with (
        mock.patch.object(slots, "MAX_RETURNED_BYTES", 2 * 4 * 259),
        mock.patch.object(Scheduler, "update_from_output", counting),
    ):
        result = engine.generate(PROMPT, n=6, max_tokens=8, returns="logits", ignore_eos=True)
    assert max(map(len, rows)) == 2 and len({slot for row in rows[:6] for slot in row}) == 6
    for output in result.outputs:
        model = reference_model(engine.config.model)
        expected = reference_logprobs(model, PROMPT, output.token_ids)
        np.testing.assert_allclose(torch.tensor(output.logits).log_softmax(1), expected, atol=1e-3)


def test_samples_of_different_grammars_in_one_batch_each_get_their_own_masks(engine):
    patterns = ["[a-c]{9}", "[d-f]{6}x", "[0-9]{7}"]
    requests = [
        Request(PROMPT, structured_outputs={"regex": pattern}, n=n, seed=0)
        for n, pattern in enumerate(patterns, 2)
    ]
    for pattern, result in zip(patterns, engine.generate(requests), strict=True):
        assert all(re.fullmatch(pattern, output.text) for output in result.outputs)


def test_once_grammars_are_prepared_the_first_one_indexes_no_vocabulary(tiny, monkeypatch):
    monkeypatch.setattr("tokenloom.engine.frontend.client._LARGE_VOCABULARY", 100)
    with LLM(tiny("llama"), kv_cache_tokens=256) as llm:
        llm._client.prepare_grammars()
        monkeypatch.setattr("llguidance.LLTokenizer", None)
        result = llm.generate(PROMPT, structured_outputs={"choice": ["yes", "no"]})
    assert result.outputs[0].text in ("yes", "no")


def test_many_requests_under_one_schema_get_copies_of_its_grammar_and_the_same_tokens(engine):
    fields = {"structured_outputs": {"regex": "(x[a-k]|y[0-9]{2}){4}"}}
    requests = [Request(PROMPT, seed=seed, **fields) for seed in range(12)]
    expected = [engine.generate(request).outputs[0].token_ids for request in requests]
    compiler, grammars = engine._transport._payloads._prepare[GrammarPayload].__self__, set()
    compiler.cache.cache_clear()
    consume = masks.Cursor.consume
    with (
        mock.patch("os.cpu_count", lambda: 8),
        mock.patch.object(
            masks.Cursor, "consume", lambda own: (grammars.add(own.grammar), consume(own))[1]
        ),
    ):
        results = engine.generate(requests)
    assert [result.outputs[0].token_ids for result in results] == expected
    assert len(grammars) == 3
