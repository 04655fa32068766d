from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.triton_kernels import DEVICE, HALF, assert_near, ints, randn, triton_kernels
from tokenloom.kernels.cpu import TorchKernels
from tokenloom.kernels.data import AttentionLimits, Batch, Heads, LayerCache, Norm, Tokens
from tokenloom.kernels.gpu.shared_prefixes import find_shared_prefixes


class Scene:
    """Sequences of (length, new tokens) in shuffled blocks. All unwritten memory is NaN."""

    def __init__(self, sequences, heads, block_size, dtype, window=0, shared=()):
        lengths, counts = np.array(sequences, np.int32).T
        width = lengths.max() // block_size + 2
        table = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width)
        for members, blocks in shared:
            table[members, :blocks] = table[members[0], :blocks]
        store = torch.full((2, table.size, heads.kv, block_size, heads.dim), torch.nan)
        for row, length in zip(table, lengths, strict=True):
            places = np.arange(length)
            written = torch.randn(length, 2, heads.kv, heads.dim)
            store[:, row[places // block_size], :, places % block_size] = written
        slots = np.arange(len(lengths), dtype=np.int32)
        places = np.concatenate([np.arange(end - count, end) for end, count in sequences])
        self.cache = LayerCache(*store.to(DEVICE, dtype), ints(table), window)
        self.batch = Batch(slots, counts, lengths, table.astype(np.int32), repeats=False)
        self.tokens = Tokens(
            ints(places),
            ints(slots.repeat(counts)),
            ints(places),
            ints([len(places)]),
            ints(places),
        )
        self.query = randn(len(places), heads.query * heads.dim, dtype=dtype, scale=2)
        self.limits = AttentionLimits(heads, block_size, 64, 1024, 512, bool(window))

    def attend(self, kernels):
        attention = kernels.attention(self.limits, self.query.dtype)
        self.shape = attention.plan(self.batch)
        first = attention(self.query, self.cache, self.tokens, self.shape)
        assert torch.equal(first, attention(self.query, self.cache, self.tokens, self.shape))
        return first

    def textbook(self):
        heads, cache, rows = self.limits.heads, self.cache, []
        where = zip(self.tokens.slots.tolist(), self.tokens.places.tolist(), strict=True)
        for row, (query, (slot, place)) in enumerate(zip(self.query.double(), where, strict=True)):
            blind = range(0) if self.tokens.blinds is None else range(*self.tokens.blinds[row])
            ages = range(min(cache.window or place + 1, place + 1))
            seen = [place - age for age in ages if age not in blind]
            if cache.lengths is not None:
                seen = list(range(cache.lengths[slot]))
            keys, values = (
                part[cache.table[slot]].transpose(0, 1).flatten(1, 2)[:, seen].double()
                for part in (cache.keys, cache.values)
            )
            scores = query.view(heads.kv, heads.group, -1) @ keys.mT
            if cache.bias is not None:
                reach = cache.bias.shape[1] // 2
                columns = [reach + max(-reach, min(key - place, reach)) for key in seen]
                scores += cache.bias[:, columns].view(scores.shape)
            scores /= heads.dim**0.5 if heads.scaled else 1
            rows.append((scores.softmax(-1) @ values).flatten())
        return torch.stack(rows)


MIXED = [(1, 1), (64, 1), (65, 1), (700, 1), (150, 150), (333, 70), (2, 2), (128, 64)]


@pytest.mark.parametrize(
    ("heads", "block_size", "dtype", "window", "hopper"),
    [
        (Heads(8, 2, 128), 64, HALF, 0, True),
        (Heads(8, 2, 128), 128, HALF, 200, True),
        (Heads(3, 1, 64), 16, torch.float32, 0, True),
        (Heads(2, 2, 80), 32, HALF, 50, False),
        (Heads(20, 1, 16), 256, torch.float32, 7, True),
        (Heads(2, 1, 256), 64, HALF, 0, True),
    ],
)
def test_attention_matches_the_textbook_formula(heads, block_size, dtype, window, hopper):
    scene = Scene(MIXED, heads, block_size, dtype, window)
    expected = scene.textbook()
    assert_near(scene.attend(TorchKernels()), expected, dtype)
    assert_near(scene.attend(triton_kernels(hopper=hopper)), expected, dtype)


def test_a_long_context_is_split_and_merged():
    scene = Scene([(5000, 1)], Heads(4, 1, 64), 64, HALF)
    assert_near(scene.attend(triton_kernels()), scene.textbook(), HALF)


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_shared_prefixes_are_attended_once_and_merged(dtype):
    sequences = [(513 + 7 * index, 1) for index in range(46)] + [(900, 30)]
    shared = [(list(range(1, 37)), 8), (list(range(38, 44)), 5)]
    scene = Scene(sequences, Heads(8, 2, 32), 64, dtype, shared=shared)
    assert_near(scene.attend(triton_kernels()), scene.textbook(), dtype)
    assert scene.shape.shared_items


def test_drafts_see_their_own_branches_and_share_only_settled_blocks():
    scene = Scene([(1030, 10), (40, 1), (90, 30), (6, 4)], Heads(4, 2, 32), 64, torch.float32)
    drafts, blinds = np.array([9, 0, 0, 3], np.int32), np.zeros((45, 2))
    blinds[5:10], blinds[44] = [(1, 5), (2, 6), (1, 7), (2, 8), (3, 7)], (1, 3)
    lengths, settled = scene.batch.lengths + 70, scene.batch.lengths - scene.batch.counts
    scene.batch = replace(scene.batch, lengths=lengths, drafts=drafts, settled=settled)
    scene.tokens = replace(scene.tokens, blinds=ints(blinds))
    for kernels in TorchKernels(), triton_kernels():
        assert_near(scene.attend(kernels), scene.textbook(), torch.float32)
    assert scene.shape.shared_items


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("heads", "dtype"), [(Heads(2, 2, 64, scaled=False), HALF), (Heads(3, 1, 16), torch.float32)]
)
def test_a_bias_by_distance(heads, dtype, causal):
    scene = Scene([(1, 1), (260, 1), (70, 70), (150, 9)], heads, 64, dtype)
    lengths = None if causal else ints(scene.batch.lengths)
    scene.cache = replace(scene.cache, lengths=lengths, bias=randn(heads.query, 41, scale=3))
    scene.query /= 1 if heads.scaled else 8
    for kernels in TorchKernels(), triton_kernels():
        assert_near(scene.attend(kernels), scene.textbook(), dtype)


def test_tokens_see_all_the_keys_of_another_sequence_wherever_they_stand():
    sequences = [(1500, 1)] * 8 + [(3, 1), (64, 1), (128, 5), (33, 30)]
    scene = Scene(sequences, Heads(1, 1, 32), 64, torch.float32, shared=[(list(range(8)), 24)])
    places, blinds = ints(np.arange(45) + 10), ints([(0, 2)] * 45)
    scene.tokens = replace(scene.tokens, places=places, blinds=blinds)
    scene.cache = replace(scene.cache, lengths=ints(scene.batch.lengths), bias=randn(1, 41))
    for kernels in TorchKernels(), triton_kernels():
        assert_near(scene.attend(kernels), scene.textbook(), torch.float32)
    assert scene.shape.shared_items


def test_a_plan_made_from_upper_bounds_still_fits_the_true_lengths():
    scene = Scene([(3, 1), (130, 1)], Heads(2, 1, 32), 16, torch.float32)
    scene.batch = replace(scene.batch, lengths=scene.batch.lengths + 900)
    assert_near(scene.attend(triton_kernels()), scene.textbook(), torch.float32)


def test_long_prefixes_win_over_the_short_one_that_they_share():
    table = np.arange(20 * 40, dtype=np.int32).reshape(20, 40)
    table[:, :2] = table[0, :2]
    table[:10, :30], table[10:19, :20] = table[0, :30], table[10, :20]
    found = find_shared_prefixes(table, np.arange(20), np.full(20, 39 * 64), 64)
    assert [(p.members.tolist(), p.blocks) for p in found] == [
        (list(range(10)), 30),
        (list(range(10, 19)), 20),
    ]


@pytest.mark.parametrize("heads", [Heads(16, 2, 128), Heads(3, 3, 80)])
@pytest.mark.parametrize(("rotate", "normalize"), [(1, True), (1, False), (0.75, True), (0, False)])
def test_rope_and_store_matches_its_reference_and_skips_padding(heads, rotate, normalize):
    qkv = randn(7, (heads.query + 2 * heads.kv) * heads.dim, dtype=HALF)
    slots, places = ints([0, 0, 0, 1, 1, 0, 0]), ints([15, 16, 17, 3, 40, 0, 1])
    rotary = randn(41, int(heads.dim * rotate)) if rotate else None
    gains = randn(2, heads.dim, dtype=HALF)

    def run(kernels, rows, dtype):
        store = torch.zeros(2, 6, heads.kv, 16, heads.dim, dtype=dtype, device=DEVICE)
        cache = LayerCache(*store, ints([[4, 2, 0], [1, 3, 5]]), 0)
        tokens = Tokens(
            slots[:rows], slots[:rows], places[:rows], ints([5]), places.flip(0)[:rows].clone()
        )
        norms = tuple(Norm(gain.to(dtype), None, 1e-6) for gain in gains) if normalize else None
        query = kernels.rope_and_store(
            qkv[:rows].to(dtype, copy=True), heads, tokens, cache, rotary, norms
        )
        return query[:5], store

    for got, expected in zip(
        run(triton_kernels(), 7, HALF), run(TorchKernels(), 5, torch.float64), strict=True
    ):
        assert_near(got, expected, HALF)


@pytest.mark.parametrize(("max_sequences", "window"), [(2, 0), (8, 4096)])
def test_padding_stays_inside_the_plan_when_few_sequences_may_run(max_sequences, window):
    scene = Scene([(700, 1), (100, 100)], Heads(4, 1, 32), 64, torch.float32, window)
    scene.limits = replace(scene.limits, max_sequences=max_sequences, max_tokens=128)
    assert_near(scene.attend(triton_kernels()), scene.textbook(), torch.float32)
