import numpy as np
import pytest
import torch
import transformers as hf

from tests.support.kernels.triton_kernels import DEVICE, ints, randn, triton_kernels
from tokenloom.kernels.codes import EMPTY_SAMPLE, FAILED_SAMPLE
from tokenloom.kernels.cpu import TorchKernels
from tokenloom.kernels.data import BeamSearches, History, SampleRows, Tokens

VOCAB = 9001


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    return TorchKernels() if request.param == "torch" else triton_kernels(VOCAB)


def rows_at(positions):
    rows = ints(range(len(positions)))
    return SampleRows(rows, rows, ints(positions))


def history_for(positions, width=1200):
    return History(ints(torch.randint(0, 300, (len(positions), width))), ints(positions))


def floats(rows):
    return torch.tensor(rows, dtype=torch.float32, device=DEVICE)


def test_gather_gives_each_sequence_its_next_tokens_and_logit_rows(kernels):
    history = history_for([5, 0, 9])
    tokens = Tokens(*ints([[0] * 604] * 3), ints([604]), ints([0] * 604))
    shifts, sample_rows = ints([3] + [0] * 602 + [-2]), SampleRows(*ints([[0] * 4] * 3))
    sequences = ints([[2, 0, 1, 0, 1], [1, 1, 600, 1, 0], [0, 601, 3, 1, 2], [0, 0, 0, 0, 0]])
    kernels.gather_tokens(sequences, shifts, history, tokens, sample_rows)
    stored = history.tokens.tolist()
    assert tokens.ids.tolist() == stored[2][9:10] + stored[1][:600] + stored[0][5:8]
    assert tokens.slots.tolist() == [2] + [1] * 600 + [0] * 3
    assert tokens.cache_positions.tolist() == [9, *range(600), 5, 6, 7]
    assert tokens.positions.tolist() == [12, *range(600), 5, 6, 5] and not shifts.any()
    assert history.lengths.tolist() == [8, 600, 10]
    assert [part[:3].tolist() for part in vars(sample_rows).values()] == [
        [0, 602, 603],
        [2, 0, 0],
        [10, 7, 8],
    ]


def test_penalties_follow_their_definitions(kernels):
    positions = [1100, 40, 40, 7] * 3  # more rows than the interpreter has programs
    settings = [(1.3, 0.5, 0.25, 500), (1, 0, 0, 10), (0.7, 0, 0, 40), (1, -1, 2, 3)] * 3
    history, logits = history_for(positions), randn(len(positions), VOCAB)
    expected = logits.cpu().clone()
    for row, (repetition, presence, frequency, prompt) in enumerate(settings):
        ids = history.tokens[row, : positions[row]].long().cpu()
        repeat = hf.RepetitionPenaltyLogitsProcessor(float(repetition))
        counts = torch.bincount(ids[prompt:], minlength=VOCAB)
        expected[row] = (
            repeat(ids[None], expected[row, None])[0] - frequency * counts - presence * (counts > 0)
        )
    kernels.apply_penalties(logits, rows_at(positions), history, floats(settings))
    torch.testing.assert_close(logits.cpu(), expected)


@pytest.mark.parametrize("spread", [0.5, 6.0])
def test_filters_keep_the_tokens_that_transformers_keeps(kernels, spread):
    settings = [
        (0.8, 50, 0.9, 0), (1, 1, 1, 0), (1.5, 0, 0.5, 0), (0.7, 0, 0.97, 0), (1, 3000, 1, 0),
        (1, 3000, 0.8, 0), (0.9, 0, 1, 0.2), (1, 40, 0.99, 0.3), (1, 0, 1e-6, 0), (1, 0, 1, 0),
    ]  # fmt: skip
    logits = randn(len(settings), VOCAB, scale=spread)
    logits[:, 100:200] = -torch.inf
    cutoffs = kernels.cutoffs(logits, rows_at([1] * len(settings)), floats(settings))
    for row, cutoff, (temperature, top_k, top_p, min_p) in zip(
        logits, cutoffs, settings, strict=True
    ):
        scores = hf.TopKLogitsWarper(top_k or VOCAB)(None, row[None].double() / temperature)
        scores = hf.MinPLogitsWarper(min_p)(None, hf.TopPLogitsWarper(top_p)(None, scores))
        assert torch.equal((row >= cutoff) & row.isfinite(), scores[0].isfinite())


def test_tokens_that_tie_with_the_kth_stay(kernels):
    logits = torch.zeros(1, VOCAB, device=DEVICE)
    logits[0, [5, 6, 7000]] = 2.0
    assert kernels.cutoffs(logits, rows_at([1]), floats([(1, 2, 1, 0)])).item() == 2


def test_both_samplers_make_the_same_noise():
    positions, logits = list(range(1, 25)), randn(24, VOCAB)
    settings = floats([(row % 3 * 0.6, 0, 1, 0) for row in range(24)])
    seeds, cutoffs = ints(torch.randint(-(2**31), 2**31, (24, 2))), floats([-9, 1.5] * 12)
    sampled = []
    for kernels in TorchKernels(), triton_kernels(VOCAB):
        history = history_for(positions)
        history.lengths[0] += 1  # row 0 is not its sequence's last
        history.tokens.fill_(-5)
        sampled.append(
            kernels.sample(logits, rows_at(positions), history, settings, seeds, cutoffs)
        )
        assert history.tokens[range(24), positions].tolist() == [-5, *sampled[-1][1:].tolist()]
    assert torch.equal(*sampled)
    assert torch.equal(sampled[0][::3], logits[::3].argmax(1).int())
    assert (logits[range(24), sampled[0]] >= cutoffs).all()
    assert (sampled[0] != logits.argmax(1)).sum() > 8


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_fail_only_their_own_row(kernels, temperature):
    logits, history = randn(5, VOCAB), history_for([1] * 5)
    logits[0, 8000], logits[1, 3], logits[2], logits[3] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.nan,
    )
    logits[4, 77] = 100
    settings, sample_rows = floats([(temperature, 5, 0.9, 0.1)] * 5), rows_at([1] * 5)
    cutoffs = kernels.cutoffs(logits, sample_rows, settings)
    sampled = kernels.sample(logits, sample_rows, history, settings, ints([[0, 0]] * 5), cutoffs)
    assert sampled.tolist() == [FAILED_SAMPLE, FAILED_SAMPLE, EMPTY_SAMPLE, FAILED_SAMPLE, 77]
    assert ((history.tokens >= 0) & (history.tokens < VOCAB)).all()  # the next step embeds them


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_softmax(varied):
    count, logits = 40000, randn(1, 12)
    steps, zeros = ints(range(count)), ints([0] * count)
    seeds = torch.stack([steps if varied == "seed" else zeros, zeros], 1)
    sample_rows = SampleRows(steps, steps, steps if varied == "position" else zeros)
    history = History(ints([[0]] * count), zeros - 1)
    settings = floats([(0.7, 0, 1, 0)] * count)
    sampled = TorchKernels().sample(
        logits.expand(count, -1), sample_rows, history, settings, seeds, None
    )
    expected = (logits[0] / 0.7).softmax(0) * count
    chi_square = ((torch.bincount(sampled, minlength=12) - expected) ** 2 / expected).sum()
    assert chi_square < 31.3  # the 0.999 quantile with 11 degrees of freedom


@pytest.mark.parametrize("first", [0, 64])
def test_embed_gives_held_rows_and_zeros_and_keeps_given_ones_on_the_first_rank(kernels, first):
    weight, out = torch.randn(64, 24, device=DEVICE), torch.full((5, 24), 7.0, device=DEVICE)
    kernels.embed(ints([3, 63, 64, 99, 100]), weight, first, 100, out)
    zeros = torch.zeros_like(weight[0])
    rows = [zeros, zeros, weight[0], weight[35], zeros]
    rows = rows if first else [weight[3], weight[63], zeros, zeros, zeros + 7]
    assert torch.equal(out, torch.stack(rows))


def test_a_mask_bans_exactly_the_tokens_without_a_bit(kernels):
    logits, allowed = torch.randn(3, 4200, device=DEVICE), np.random.rand(2, 4224) < 0.5
    expected = logits.clone()
    expected[[2, 0]] += torch.tensor(np.where(allowed[:, :4200], 0, -np.inf)).to(logits)
    masks = ints(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    kernels.apply_token_bitmask(logits, ints([2, 0]).long(), masks)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("layer", [(4, 16, 8), (2, 16, 16), (8, 16, 4)])  # heads, block, dim
@pytest.mark.parametrize("length", [32, 39])
def test_a_sequence_takes_over_the_tokens_and_kv_of_its_source(kernels, length, layer):
    history, table = history_for([length] * 4, 50), ints(np.random.permutation(12).reshape(4, 3))
    kv, tails = torch.randn(2, 2, 12, 4, 16, 8, device=DEVICE), table[:, 2].clone()

    def pasts():
        by_position = (
            kv.view(2, 2, 12, *layer)[:, :, table].permute(2, 3, 5, 0, 1, 4, 6).flatten(1, 2)
        )
        return history.tokens[:, :length].clone(), by_position[:, :length]

    before = pasts()
    kernels.fork_sequences(ints([3, 1, 0]), ints([1, 1, 1]), history, kv, table, layer[2] == 8)
    for found, old in zip(pasts(), before, strict=True):
        assert torch.equal(found, old[[1, 1, 2, 1]])
    assert torch.equal(table[:, 2], tails)  # each still writes to a block of its own


def test_beams_go_on_as_a_plain_sort_says_and_no_source_is_overwritten(kernels):
    widths, ends, rates, depth = [2, 5, 3], [[-1, -1], [0, 1], [2, -1]], [0, 0, 0.3], 7
    members = [[0, 1, 0, 0, 0], [2, 3, 4, 5, 6], [7, 8, 9, 7, 7]]
    values = torch.randn(10, depth, device=DEVICE).sort(descending=True).values
    ids = torch.rand(10, depth, device=DEVICE).argsort()
    beam_state = floats([[-0.1 * beam, beam % 3] for beam in range(10)])
    beam_state[1, 0] = -torch.inf
    before, own = beam_state.tolist(), ints(members).long()
    tokens, sources = ints([-1] * 10), ints([-1] * 10)
    searches = BeamSearches(
        own, 9 - own, own, ints(widths).long(), ints(ends).long(), floats(rates)
    )
    found = kernels.select_beams(values, ids, searches, beam_state, tokens, sources).tolist()
    for (best, alive), beams, width, stops, rate in zip(
        found, members, widths, ends, rates, strict=True
    ):
        candidates = [
            (
                value + before[beam][0] + rate * before[beam][1],
                value + before[beam][0],
                parent,
                token,
            )
            for parent, beam in enumerate(beams[:width])
            for value, token in zip(values[beam].tolist(), ids[beam].tolist(), strict=True)
        ]
        ranked = [candidate[1:] for candidate in sorted(candidates, reverse=True)]
        going_on = [candidate for candidate in ranked if candidate[2] not in stops]
        for got, expected in (best, ranked), (alive, going_on):
            np.testing.assert_allclose(
                [row[:3] for row in got[:width]], expected[:width], atol=1e-5
            )
        assert sorted(row[3] for row in alive[:width]) == list(range(width))
        for rank, (total, parent, token, index) in enumerate(alive[:width]):
            beam, source = beams[int(index)], beams[int(parent)]
            assert (tokens[9 - beam], sources[9 - beam], sources[9 - source]) == (
                token,
                source,
                source,
            )
            assert beam_state[beam].tolist() == [total, rank]
