"""Sampling on the GPU: Gumbel argmax, top-k, top-p and min-p, penalties, masks and beam search.

`logits` is float32 [sample rows, vocabulary]. `Kernels` describes each function's arguments.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from tokenloom.kernels.codes import EMPTY_SAMPLE, FAILED_SAMPLE
from tokenloom.kernels.data import (
    BEAM_FIELDS,
    DEAD_BEAM,
    MAX_BEAMS,
    MAX_END_TOKENS,
    BeamSearches,
    History,
    SampleRows,
)
from tokenloom.kernels.gpu.device import Gpu, arrives_last

_FAILED, _EMPTY = tl.constexpr(FAILED_SAMPLE), tl.constexpr(EMPTY_SAMPLE)
_LOWEST = tl.constexpr(-3.0e38)
_IN_PROMPT = tl.constexpr(1 << 30)
_TILE = 4096
_DEAD, _FIELDS = tl.constexpr(DEAD_BEAM), tl.constexpr(BEAM_FIELDS)


def sample(
    gpu: Gpu,
    logits: Tensor,
    sample_rows: SampleRows,
    history: History,
    settings: Tensor,
    seeds: Tensor,
    cutoffs: Tensor | None,
) -> Tensor:
    """Implement `Kernels.sample`."""
    rows, vocab_size = logits.shape
    tiles, out = triton.cdiv(vocab_size, _TILE), logits.new_empty(rows, dtype=torch.int32)
    assert rows * tiles * 2 <= gpu.scratch.numel()
    gpu.launch(
        _sample, (rows * tiles,),
        logits, sample_rows.slots, sample_rows.positions, history.tokens, history.lengths,
        settings, seeds, cutoffs, gpu.scratch, gpu.counters, out,
        VOCAB=vocab_size, HISTORY=history.tokens.stride(0), TILE=_TILE,
        TILE_WINNERS=triton.next_power_of_2(tiles), ON_GPU=not gpu.interpreted,
    )  # fmt: skip
    return out


@triton.jit
def _sample(
    logits, slots, positions, history, lengths, settings, seeds, cutoffs, winners, counters, out,
    VOCAB: tl.constexpr, HISTORY: tl.constexpr, TILE: tl.constexpr, TILE_WINNERS: tl.constexpr,
    ON_GPU: tl.constexpr,
):  # fmt: skip
    """Take the Gumbel argmax over one tile of a row. The row's last program picks the winner.

    Greedy rows are bound by reading the logits, and others by the hash and its two logarithms.
    """
    TILES: tl.constexpr = (VOCAB + TILE - 1) // TILE
    row, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    ids = tile * TILE + tl.arange(0, TILE)
    scores = tl.load(logits + row.to(tl.int64) * VOCAB + ids, ids < VOCAB, -float("inf"))
    scores = tl.where(scores == scores, scores, float("inf"))  # A NaN wins and fails the row.
    slot, position = tl.load(slots + row), tl.load(positions + row)
    temperature = tl.load(settings + slot * 4)
    if temperature > 0:
        if cutoffs is not None:
            scores = tl.where(scores < tl.load(cutoffs + row), -float("inf"), scores)
        scores += temperature * _gumbel(seeds + slot * 2, position, ids, ON_GPU)
    score, lane = tl.max(scores, 0, return_indices=True)
    winners += row * TILES * 2
    tl.store(winners + tile * 2, score)
    tl.store(winners + tile * 2 + 1, (tile * TILE + lane).to(tl.float32))  # Exact below 2**24.

    if arrives_last(counters + row, TILES):
        tiles = tl.arange(0, TILE_WINNERS)
        found = tl.load(winners + tiles * 2, tiles < TILES, -float("inf"), cache_modifier=".cg")
        best, at = tl.max(found, 0, return_indices=True)
        token = tl.load(winners + at * 2 + 1, cache_modifier=".cg").to(tl.int32)
        failure = tl.where(best < 0, _EMPTY, _FAILED)
        tl.store(out + row, tl.where(tl.abs(best) < float("inf"), token, failure))
        is_last = position == tl.load(lengths + slot)
        tl.store(history + slot.to(tl.int64) * HISTORY + position, token, is_last)


@triton.jit
def _gumbel(seed, position, ids, ON_GPU: tl.constexpr):
    """Return Gumbel noise that is a hash of the seed, the position and each token id."""
    low, high = tl.load(seed).to(tl.uint32), tl.load(seed + 1).to(tl.uint32)
    first = _hash(_hash(position.to(tl.uint32) + low) ^ high)
    bits = _hash(_hash(ids.to(tl.uint32) ^ first) + _hash(first + low))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners come from uniforms near zero, where 1 - u would round their digits away.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -_log(tl.where(uniform < 0.01, series, -_log(1 - uniform, ON_GPU)), ON_GPU)


@triton.jit
def _hash(bits):
    """Mix the bits with MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _log(x, ON_GPU: tl.constexpr):
    """Return log(x) from the GPU's fast instruction, which the interpreter lacks."""
    if ON_GPU:
        return libdevice.fast_logf(x)
    else:
        return tl.log(x)


def cutoffs(
    gpu: Gpu, candidates: Tensor, logits: Tensor, sample_rows: SampleRows, settings: Tensor
) -> Tensor:
    """Implement `Kernels.cutoffs`. `candidates` is scratch, float32 [programs, vocabulary]."""
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows)
    gpu.launch(
        _cutoffs, (min(rows, candidates.shape[0]),),
        logits, sample_rows.slots, settings, candidates, out, rows,
        VOCAB=vocab_size, LANES=1024, DEPTH=4, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _cutoffs(
    logits, slots, settings, candidates, out, rows,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Find the cutoff of each of this program's rows. Bound by two passes over the logits."""
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        setting = settings + tl.load(slots + row) * 4
        temperature, top_k = tl.load(setting), tl.load(setting + 1)
        top_p, min_p = tl.load(setting + 2), tl.load(setting + 3)
        cutoff = tl.full((), -float("inf"), tl.float32)
        if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
            cutoff = _row_cutoff(
                logits + tl.cast(row, tl.int64) * VOCAB, candidates + tl.program_id(0) * VOCAB,
                temperature, top_k, top_p, min_p, VOCAB, LANES, DEPTH,
            )  # fmt: skip
        tl.store(out + row, cutoff)


@triton.jit
def _row_cutoff(
    logits, candidates, temperature, top_k, top_p, min_p,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Reduce top-k, top-p and min-p to one cutoff, found by bisection rather than by sorting.

    The first pass keeps each lane's largest logit. A cutoff found among those can only be too low.
    The second pass copies the logits above it, usually a few more than will remain, to
    `candidates`, and the exact cutoff is found among those.
    """
    scale = 1 / temperature
    cells = tl.arange(0, LANES)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    maxima = tl.full((LANES,), _LOWEST, tl.float32)
    masses = tl.zeros((LANES,), tl.float32)
    for start in tl.range(0, VOCAB, LANES * DEPTH, num_stages=3):
        tile = tl.load(logits + start + cells, start + cells < VOCAB, -float("inf"))
        new_maxima = tl.maximum(maxima, tl.max(tile, 1))
        masses *= tl.exp((maxima - new_maxima) * scale)
        masses += tl.sum(tl.exp((tile - new_maxima[:, None]) * scale), 1)
        maxima = new_maxima
    best = tl.max(maxima)
    total = tl.sum(masses * tl.exp((maxima - best) * scale))

    cutoff = tl.full((), _LOWEST, tl.float32)
    if (top_k > 0) | (top_p < 1):
        first_scale = tl.where(top_k > 0, 0.0, scale)
        goal = tl.where(top_k > 0, top_k, top_p * total)
        floor = _highest_cutoff(maxima, candidates, 0, cutoff, best, first_scale, goal)
        count = 0
        for start in tl.range(0, VOCAB, LANES * DEPTH, num_stages=3):
            tile = tl.load(logits + start + cells, start + cells < VOCAB, -float("inf"))
            kept = (tile >= floor).to(tl.int32)
            in_lane = tl.sum(kept, 1)
            at = count + (tl.cumsum(in_lane) - in_lane)[:, None] + tl.cumsum(kept, 1) - 1
            tl.store(candidates + at, tile, kept != 0)
            count += tl.sum(in_lane)
        tl.debug_barrier()
        lanes = tl.arange(0, LANES)
        held = tl.load(candidates + lanes, lanes < count, -float("inf"))
        cutoff = _highest_cutoff(held, candidates, count, floor, best, first_scale, goal)
        if (top_k > 0) & (top_p < 1):
            goal = top_p * _mass(held, candidates, count, cutoff, best, scale)
            cutoff = _highest_cutoff(held, candidates, count, cutoff, best, scale, goal)
        tl.debug_barrier()
    if min_p > 0:
        cutoff = tl.maximum(cutoff, best + temperature * tl.log(min_p))
    return cutoff


@triton.jit
def _highest_cutoff(held, rest, count, floor, best, scale, goal):
    """Bisect for the highest cutoff that keeps a mass of `goal`, but not below `floor`."""
    low = _flip(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = _flip(best.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        cutoff = _flip(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        enough = _mass(held, rest, count, cutoff, best, scale) >= goal
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _flip(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _mass(held, rest, count, cutoff, best, scale):
    """Sum the mass at or above `cutoff` over `count` logits: first `held`, then from `rest`."""
    mass = _mass_above(held, cutoff, best, scale)
    for start in range(held.shape[0], count, held.shape[0]):
        at = start + tl.arange(0, held.shape[0])
        mass += _mass_above(tl.load(rest + at, at < count, -float("inf")), cutoff, best, scale)
    return tl.sum(mass)


@triton.jit
def _mass_above(logits, cutoff, best, scale):
    """Return unnormalized probabilities, or 0 below the cutoff. With a scale of 0 they are 1."""
    return tl.where(logits >= cutoff, tl.exp((tl.maximum(logits, cutoff) - best) * scale), 0.0)


@triton.jit
def _flip(bits):
    """Convert between a float32's bits and an int32 that sorts in the same order as the floats."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def apply_penalties(
    gpu: Gpu,
    counts: Tensor,
    logits: Tensor,
    sample_rows: SampleRows,
    history: History,
    settings: Tensor,
) -> None:
    """Implement `Kernels.apply_penalties`. `counts` is int32 [programs, vocabulary], all zero."""
    rows, vocab_size = logits.shape
    gpu.launch(
        _apply_penalties, (min(rows, counts.shape[0]),),
        logits, sample_rows.slots, sample_rows.positions, history.tokens, settings, counts, rows,
        VOCAB=vocab_size, HISTORY=history.tokens.stride(0), TILE=512, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _apply_penalties(
    logits, slots, positions, history, settings, counts, rows,
    VOCAB: tl.constexpr, HISTORY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Apply the penalties straight from the token history. Bound by atomics.

    A program counts a row's tokens in its own line of `counts`, then swaps each count back out. The
    lane that gets a count applies the penalty, and the line ends up zero again. So the work grows
    with the sequence's length, not the vocabulary's, and no state outlives a step.
    """
    line = counts + tl.program_id(0) * VOCAB
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        slot, length = tl.load(slots + row), tl.load(positions + row)
        repetition, presence = tl.load(settings + slot * 4), tl.load(settings + slot * 4 + 1)
        frequency, prompt = tl.load(settings + slot * 4 + 2), tl.load(settings + slot * 4 + 3)
        if (repetition != 1) | (presence != 0) | (frequency != 0):
            tokens = history + slot.to(tl.int64) * HISTORY
            for start in range(0, length, TILE):
                at = start + tl.arange(0, TILE)
                # The ids of a prompt table are also past the vocabulary, and are skipped.
                ids = tl.load(tokens + at, at < length, VOCAB)
                tl.atomic_or(line + ids, _IN_PROMPT, (ids < VOCAB) & (at < prompt), sem="relaxed")
                tl.atomic_add(line + ids, 1, (ids < VOCAB) & (at >= prompt), sem="relaxed")
            tl.debug_barrier()
            for start in range(0, length, TILE):
                at = start + tl.arange(0, TILE)
                ids = tl.load(tokens + at, at < length, VOCAB)
                found = tl.atomic_xchg(line + ids, 0, ids < VOCAB, sem="relaxed")
                mine, count = (ids < VOCAB) & (found != 0), found & (_IN_PROMPT - 1)
                cells = logits + tl.cast(row, tl.int64) * VOCAB + ids
                logit = tl.load(cells, mine, 0.0)
                logit = tl.where(logit < 0, logit * repetition, logit / repetition)
                tl.store(
                    cells, logit - frequency * count - tl.where(count > 0, presence, 0.0), mine
                )
            tl.debug_barrier()


def apply_token_bitmask(gpu: Gpu, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """Implement `Kernels.apply_token_bitmask`."""
    vocab_size = logits.shape[1]
    gpu.launch(
        _apply_token_bitmask, (len(rows), triton.cdiv(vocab_size, _TILE)), logits, rows, masks,
        VOCAB=vocab_size, WORDS=masks.shape[1], TILE=_TILE,
    )  # fmt: skip


@triton.jit
def _apply_token_bitmask(
    logits, rows, masks, VOCAB: tl.constexpr, WORDS: tl.constexpr, TILE: tl.constexpr
):
    """Mask one tile of a row. It reads no logits, so it is bound by its stores."""
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    words = tl.load(masks + tl.program_id(0) * WORDS + ids // 32, ids < VOCAB, -1)
    banned = (words >> (ids % 32)) & 1 == 0
    tl.store(logits + tl.load(rows + tl.program_id(0)) * VOCAB + ids, -float("inf"), banned)


def select_beams(
    gpu: Gpu,
    values: Tensor,
    ids: Tensor,
    searches: BeamSearches,
    beam_state: Tensor,
    tokens: Tensor,
    sources: Tensor,
) -> Tensor:
    """Implement `Kernels.select_beams`."""
    count, max_width = searches.members.shape
    found = values.new_zeros(count, 2, max_width, BEAM_FIELDS)
    gpu.launch(
        _select_beams, (count,),
        values, ids, *searches, beam_state, tokens, sources, found,
        max_width, values.shape[1], searches.ends.shape[1],
        LANES=MAX_BEAMS, ENDS=MAX_END_TOKENS, num_warps=1,
    )  # fmt: skip
    return found


@triton.jit(do_not_specialize=["max_width", "depth", "max_ends"])
def _select_beams(
    values, ids, members, rows, slots, widths, ends, diversity, beam_state, tokens, sources, found,
    max_width, depth, max_ends, LANES: tl.constexpr, ENDS: tl.constexpr,
):  # fmt: skip
    """Advance one beam search. Bound by latency.

    Each beam's candidates are already sorted, so merging those lists gives the best overall.
    """
    search, lanes = tl.program_id(0), tl.arange(0, LANES)
    width, cells = tl.load(widths + search), search * max_width + lanes
    real = lanes < width
    firsts, own_slots = tl.load(members + cells, real, 0) * depth, tl.load(slots + cells, real, 0)
    sums = tl.load(beam_state + own_slots * 2, real, 0.0)
    bonus = tl.load(beam_state + own_slots * 2 + 1, real, 0.0) * tl.load(diversity + search)
    end_lanes = tl.arange(0, ENDS)
    own_ends = tl.load(ends + search * max_ends + end_lanes, end_lanes < max_ends, -1)
    best = found + search * 2 * max_width * _FIELDS
    alive = best + max_width * _FIELDS

    heads, seen, kept = tl.zeros((LANES,), tl.int32), 0, 0
    scores = tl.full((LANES,), -float("inf"), tl.float32)  # Of the continuing beams, by rank.
    parents, chosen = lanes, tl.zeros((LANES,), tl.int32)
    while (kept < width) & (seen < width * depth):
        left = real & (heads < depth)
        totals = sums + tl.load(values + firsts + heads, left, 0.0)
        keys = tl.where(totals == totals, tl.maximum(totals, _DEAD) + bonus, float("inf"))
        parent = tl.argmax(tl.where(left, keys, -float("inf")), 0).to(tl.int32)
        total = _at(totals, lanes, parent)
        token = tl.load(ids + _at(firsts + heads, lanes, parent)).to(tl.int32)
        if seen < width:
            tl.store(best + seen * _FIELDS, total)
            tl.store(best + seen * _FIELDS + 1, parent.to(tl.float32))
            tl.store(best + seen * _FIELDS + 2, token.to(tl.float32))
        continues = tl.sum((own_ends == token).to(tl.int32)) == 0
        target = lanes == tl.where(continues, kept, -1)
        scores, chosen = tl.where(target, total, scores), tl.where(target, token, chosen)
        parents = tl.where(target, parent, parents)
        heads, seen, kept = heads + (lanes == parent), seen + 1, kept + continues.to(tl.int32)

    # A parent's best child keeps its slot, and the other children take those of childless beams.
    free, stays = real, lanes < 0
    for rank in range(width):
        parent_lane = lanes == _at(parents, lanes, rank)
        stays |= lanes == tl.where(tl.sum((parent_lane & free).to(tl.int32)) > 0, rank, -1)
        free &= ~parent_lane
    columns = parents
    for rank in range(width):
        moves = _at(stays.to(tl.int32), lanes, rank) == 0
        vacant = tl.where(moves, tl.min(tl.where(free, lanes, LANES)), -1)
        columns = tl.where(lanes == tl.where(moves, rank, -1), vacant, columns)
        free &= lanes != vacant

    tl.debug_barrier()
    row = tl.load(rows + search * max_width + columns, real, 0)
    slot = tl.load(slots + search * max_width + columns, real, 0)
    tl.store(tokens + row, chosen, real)
    tl.store(sources + row, tl.load(slots + search * max_width + parents, real, 0), real)
    tl.store(beam_state + slot * 2, scores, real)
    tl.store(beam_state + slot * 2 + 1, lanes.to(tl.float32), real)
    tl.store(alive + lanes * _FIELDS, scores, real)
    tl.store(alive + lanes * _FIELDS + 1, parents.to(tl.float32), real)
    tl.store(alive + lanes * _FIELDS + 2, chosen.to(tl.float32), real)
    tl.store(alive + lanes * _FIELDS + 3, columns.to(tl.float32), real)


@triton.jit
def _at(vector, lanes, index):
    """Return element `index` of a vector that is held in registers."""
    return tl.sum(tl.where(lanes == index, vector, 0))
