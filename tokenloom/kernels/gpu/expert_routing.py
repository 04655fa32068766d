"""Chooses each token's experts, groups the choices by expert, and sums what the experts give.

A *pair* is one choice of one token, numbered `token * ACTIVE + choice`. A *tile* is up to TILE_ROWS
pairs of one expert. Routing and grouping are bound by latency, the sum by memory bandwidth.
"""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.device import await_inputs

_TAKEN = tl.constexpr(-0x7FFFFFFF)  # below every score


@triton.jit
def route(
    logits, count, chosen, shares, tile_count,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, RENORMALIZED: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """A program a token. One that pads a graph chooses -1, so that no weights are read for it."""
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    await_inputs(CHAINED)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    # As integers in the same order: a warp finds their maximum at once, and NaN has a place too.
    keys = scores.to(tl.int32, bitcast=True)
    keys = tl.maximum(tl.where(keys < 0, keys ^ 0x7FFFFFFF, keys), _TAKEN + 1)
    keys, choice = tl.where(expert < EXPERTS, keys, _TAKEN), tl.full((TILE,), ACTIVE, tl.int32)
    for turn in tl.static_range(ACTIVE):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, TILE))
        keys, choice = tl.where(best, _TAKEN, keys), tl.where(best, turn, choice)
    odds = tl.exp(scores - tl.max(scores))
    if RENORMALIZED:
        odds = tl.where(choice < ACTIVE, odds, 0.0)
    tl.store(shares + token * ACTIVE + choice, odds / tl.sum(odds), choice < ACTIVE)
    if count is not None:
        expert = tl.where(token < tl.load(count), expert, -1)
        tl.store(tile_count, 0, token == 0)
    tl.store(chosen + token * ACTIVE + choice, expert, choice < ACTIVE)


@triton.jit(do_not_specialize=["pairs"])
def group(
    chosen, tile_count, tile_experts, tile_pairs, pairs,
    TILE_ROWS: tl.constexpr, STEP: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """A program an expert. It takes the next free tiles, and pads the last of them with -1."""
    expert, lanes = tl.program_id(0), tl.arange(0, STEP)
    await_inputs(CHAINED)
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, pairs, STEP):
        found += (tl.load(chosen + start + lanes, start + lanes < pairs, -1) == expert).to(tl.int32)
    tiles = tl.cdiv(tl.sum(found), TILE_ROWS)
    if tiles > 0:
        first = tl.atomic_add(tile_count, tiles, sem="relaxed")
        at = first * TILE_ROWS
        for start in range(0, pairs, STEP):
            own = tl.load(chosen + start + lanes, start + lanes < pairs, -1) == expert
            tl.store(tile_pairs + at + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, own)
            at += tl.sum(own.to(tl.int32))
        spare = at + tl.arange(0, TILE_ROWS)
        tl.store(tile_pairs + spare, -1, spare < (first + tiles) * TILE_ROWS)
        for start in range(0, tiles, STEP):
            tl.store(tile_experts + first + start + lanes, expert, start + lanes < tiles)


@triton.jit
def combine(
    outputs, shares, count, hidden,
    WIDTH: tl.constexpr, ACTIVE: tl.constexpr, ADD: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """In the order of a token's choices, so that results repeat wherever its tiles fell."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < tl.where(token < tl.load(count), WIDTH, 0)
    await_inputs(CHAINED)
    total = tl.zeros((TILE,), tl.float32)
    for choice in tl.static_range(ACTIVE):
        pair = token * ACTIVE + choice
        total += tl.load(shares + pair) * tl.load(outputs + pair * WIDTH + columns, inside, 0.0)
    if ADD:
        total += tl.load(hidden + token * WIDTH + columns, inside, 0.0)
    tl.store(hidden + token * WIDTH + columns, total, columns < WIDTH)
