"""The kernels that cache a step's latents and attend to them directly. See `kernels/latent.py`.

All heads share their keys, so a tile's *rows* are the heads of an item's tokens, one token after
another. Vectors are handled in the two halves that the cache has: HALF dimensions of the latent,
and PAIRS of the RoPE key. Work items are those of `attention/plan.py`, and scores are in base 2.
"""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.attention.flash import ITEM, NO_SCORE, cache_row
from tokenloom.kernels.gpu.device import await_inputs

PREFILL, SHARED, DECODE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # kinds of items


@triton.jit
def store_latents(
    compressed, query, rotated, keys, values, table, slots, cache_positions, positions, count,
    rotary, norm, eps,
    STRIDE: tl.constexpr, DIM: tl.constexpr, TABLE: tl.constexpr, BLOCK: tl.constexpr,
    PAGE_HEADS: tl.constexpr, INTERLEAVED: tl.constexpr, TILE_HEADS: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, TILE_HALF: tl.constexpr,
    TILE_PAIRS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Cache one token's latent and RoPE key, after their norm and RoPE. Bound by latency.

    It also writes the RoPE parts of the token's queries to `rotated`, [tokens, heads, 2, PAIRS].
    """
    token = tl.program_id(0).to(tl.int64)
    real = token < tl.load(count)
    dims, pairs = tl.arange(0, TILE_HALF), tl.arange(0, TILE_PAIRS)[None, :]
    in_half, in_pairs = dims < tl.where(real, HALF, 0), pairs < tl.where(real, PAIRS, 0)
    position = tl.load(cache_positions + token, real, 0)
    blocks = table + tl.load(slots + token, real, 0) * TABLE
    cell = cache_row(blocks, position, 0, PAGE_HEADS, BLOCK).to(tl.int64) * (HALF + PAIRS)
    cos_sin = rotary + tl.load(positions + token, real, 0) * 2 * PAIRS + pairs
    cos, sin = tl.load(cos_sin, in_pairs, 0.0), tl.load(cos_sin + PAIRS, in_pairs, 0.0)
    low_weight, high_weight = tl.load(norm + dims, in_half), tl.load(norm + HALF + dims, in_half)
    await_inputs(CHAINED)

    source, head = compressed + token * STRIDE, tl.arange(0, TILE_HEADS)[:, None]
    inside, row = (head < HEADS) & in_pairs, token * HEADS + head
    low = tl.load(source + dims, in_half, 0.0).to(tl.float32)
    high = tl.load(source + HALF + dims, in_half, 0.0).to(tl.float32)
    key = _rotated(source + 2 * HALF, pairs, in_pairs, cos, sin, PAIRS, INTERLEAVED)
    own = query + (row + 1) * DIM - 2 * PAIRS
    queries = _rotated(own, pairs, inside, cos, sin, PAIRS, INTERLEAVED)
    scale = tl.rsqrt(tl.sum(low * low + high * high) / (2 * HALF) + eps)
    tl.store(keys + cell + dims, low * scale * low_weight, in_half)
    tl.store(values + cell + dims, high * scale * high_weight, in_half)
    tl.store(keys + cell + HALF + pairs, key[0], in_pairs)
    tl.store(values + cell + HALF + pairs, key[1], in_pairs)
    tl.store(rotated + row * 2 * PAIRS + pairs, queries[0], inside)
    tl.store(rotated + (row * 2 + 1) * PAIRS + pairs, queries[1], inside)


@triton.jit
def _rotated(source, pairs, inside, cos, sin, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Load RoPE's dimensions, and return the first and the second of each pair after RoPE."""
    source += pairs * 2 if INTERLEAVED else pairs
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + (1 if INTERLEAVED else PAIRS), inside, 0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit(do_not_specialize=["tokens"])
def head_matmul(
    x, weight, out, tokens,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, X_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr, WEIGHT_INPUT: tl.constexpr, WEIGHT_OUTPUT: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_INPUTS: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Multiply one head of some tokens by that head's matrix. Bound by latency when decoding.

    X_HEAD and the WEIGHT constants are strides. The weights are loaded before `x` is ready.
    """
    TILES: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    program = tl.program_id(0)
    head, inputs = program // TILES % HEADS, tl.arange(0, TILE_INPUTS)
    outputs = program % TILES * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    cells = weight + head * WEIGHT_HEAD + inputs[:, None] * WEIGHT_INPUT + outputs * WEIGHT_OUTPUT
    matrix = tl.load(cells, (inputs[:, None] < INPUTS) & (outputs < OUTPUTS), 0.0)
    await_inputs(CHAINED)
    token = program // (TILES * HEADS) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    row, real = token.to(tl.int64) * HEADS + head, token < tokens
    rows = tl.load(x + row * X_HEAD + inputs[None, :], real & (inputs[None, :] < INPUTS), 0.0)
    result = tl.dot(rows, matrix, input_precision="ieee")
    tl.store(out + row * OUTPUTS + outputs, result, real & (outputs < OUTPUTS))


@triton.jit
def absorbed_attention(
    absorbed, rotated, keys, values, table, positions, tree_mask, items, members, partials,
    partial_lses, scale,
    KIND: tl.constexpr, TILES: tl.constexpr, TABLE: tl.constexpr, BLOCK: tl.constexpr,
    PAGE_HEADS: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr, TILE_HALF: tl.constexpr,
    TILE_PAIRS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Attend one of an item's TILES tiles of rows. Each latent is read once, as key and as value.

    Decoding is bound by reading the cache, and the other kinds by the tensor cores. A prefill item
    replaces its queries in `absorbed` by their outputs, and the others leave partials.
    """
    item = items + tl.program_id(0) // TILES * ITEM
    count, first, blocks = tl.load(item), tl.load(item + 1), table + tl.load(item + 2) * TABLE
    lanes = tl.program_id(0) % TILES * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    if KIND == DECODE:
        length, oldest = tl.load(positions + first) + 1, tl.load(item + 4)
        share = tl.cdiv(tl.cdiv(length - oldest, TILE_KEYS), tl.maximum(count, 1)) * TILE_KEYS
        begin = oldest + tl.load(item + 3) * share
        end, count = tl.minimum(begin + share, length), tl.minimum(count, 1)
    inside, row = lanes < count * HEADS, first * HEADS + lanes
    if KIND == SHARED:
        member = members + (first + lanes // HEADS) * 2
        begin, end = tl.load(item + 3), tl.load(item + 4)
        row = tl.load(member, inside, 0) * HEADS + lanes % HEADS
    if KIND == PREFILL:
        position = tl.load(positions + first)
        begin, end, newest = 0, position + count, position + lanes // HEADS
    if tree_mask is not None:
        nearest, beyond = tl.load(tree_mask + first * 2), tl.load(tree_mask + first * 2 + 1)
    # Each row of the cache is looked up one iteration early, so that no load waits for another.
    key_row = cache_row(blocks, tl.where(begin < end, begin, 0), 0, PAGE_HEADS, BLOCK)
    await_inputs(CHAINED)
    if count == 0:
        return

    dims, pairs = tl.arange(0, TILE_HALF)[None, :], tl.arange(0, TILE_PAIRS)[None, :]
    row, inside = row.to(tl.int64)[:, None], inside[:, None]
    own, own_rope = absorbed + row * 2 * HALF + dims, rotated + row * 2 * PAIRS + pairs
    in_half, in_pairs = inside & (dims < HALF), inside & (pairs < PAIRS)
    queries = (
        tl.load(own, in_half, 0.0), tl.load(own + HALF, in_half, 0.0),
        tl.load(own_rope, in_pairs, 0.0), tl.load(own_rope + PAIRS, in_pairs, 0.0),
    )  # fmt: skip
    row_max = tl.full((TILE_QUERIES,), NO_SCORE, tl.float32)
    row_sum = tl.zeros((TILE_QUERIES,), tl.float32)
    low, key_lanes = tl.zeros((TILE_QUERIES, TILE_HALF), tl.float32), tl.arange(0, TILE_KEYS)
    high = tl.zeros_like(low)
    for start in range(begin, end, TILE_KEYS):
        # What lies past the sequence's end may be NaN, which a weight of 0 would not remove.
        present, cell = key_lanes[:, None] < end - start, key_row.to(tl.int64) * (HALF + PAIRS)
        offsets = key_lanes[:, None] * (HALF + PAIRS)
        tiles = (
            tl.load(keys + cell + (offsets + dims), present & (dims < HALF), 0.0),
            tl.load(values + cell + (offsets + dims), present & (dims < HALF), 0.0),
            tl.load(keys + cell + (offsets + HALF + pairs), present & (pairs < PAIRS), 0.0),
            tl.load(values + cell + (offsets + HALF + pairs), present & (pairs < PAIRS), 0.0),
        )
        scores = tl.zeros((TILE_QUERIES, TILE_KEYS), tl.float32)
        for part in tl.static_range(4):
            scores = tl.dot(queries[part], tl.trans(tiles[part]), scores, input_precision="ieee")
        limit = newest[:, None] + 1 if KIND == PREFILL else end
        visible = key_lanes[None, :] < limit - start
        if tree_mask is not None:
            distances = length - 1 - start - key_lanes[None, :]
            visible &= (distances < nearest) | (distances >= beyond)
        scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        weights = weights.to(tiles[0].dtype)
        low = tl.dot(weights, tiles[0], low * decay[:, None], input_precision="ieee")
        high = tl.dot(weights, tiles[1], high * decay[:, None], input_precision="ieee")
        key_row = cache_row(blocks, start + TILE_KEYS, 0, PAGE_HEADS, BLOCK)

    # The item is read again, since registers are too few to hold it through the loop.
    inside = lanes < tl.load(item) * HEADS if KIND != DECODE else lanes < HEADS
    in_half = inside[:, None] & (dims < HALF)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # A part may have no keys.
    if KIND == PREFILL:
        out, first_cell, own_cells = absorbed, first * HEADS, lanes
    else:
        out, first_cell, own_cells = partials, tl.load(item + 5) * HEADS, lanes
        if KIND == DECODE:
            first_cell += (tl.load(item + 6) + tl.load(item + 3)) * HEADS
        else:
            own_cells = tl.load(member + 1, inside, 0) * HEADS + lanes % HEADS
        lses = row_max + tl.log2(row_sum)
        tl.store(partial_lses + first_cell + own_cells, lses, inside)
    out = out + first_cell.to(tl.int64) * 2 * HALF + (own_cells[:, None] * 2 * HALF + dims)
    tl.store(out, low * (1 / row_sum)[:, None], in_half)
    tl.store(out + HALF, high * (1 / row_sum)[:, None], in_half)


@triton.jit
def merge_latents(
    partials, partial_lses, merges, up_values, out,
    HEADS: tl.constexpr, LATENT: tl.constexpr, OUTPUTS: tl.constexpr, WEIGHT_HEAD: tl.constexpr,
    TILE_LATENT: tl.constexpr, TILE_OUTPUTS: tl.constexpr, AT_ONCE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Combine one head's partials for one decoding token. Bound by latency.

    A row of `merges` is (partials, token, first partial). With `up_values`, the program also
    computes a tile of the head's output, which saves a step of few tokens one kernel.
    """
    TILES: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    program = tl.program_id(0)
    head, merge = program // TILES % HEADS, merges + program // (TILES * HEADS) * 3
    count, token, first = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    outputs = program % TILES * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    dims = tl.arange(0, TILE_LATENT)[None, :]
    if up_values is not None:
        cells = up_values + head * WEIGHT_HEAD + outputs[:, None] * LATENT + dims
        matrix = tl.load(cells, (outputs[:, None] < OUTPUTS) & (dims < LATENT), 0.0)
    await_inputs(CHAINED)
    if count == 0:
        return

    # Each lane merges its own share of the partials, so that threads exchange values only once.
    lanes = tl.arange(0, AT_ONCE)[:, None]
    lane_max = tl.full((AT_ONCE, 1), NO_SCORE, tl.float32)
    lane_sum, acc = tl.zeros_like(lane_max), tl.zeros((AT_ONCE, TILE_LATENT), tl.float32)
    for start in range(0, count, AT_ONCE):
        cell, present = (first + start + lanes).to(tl.int64) * HEADS + head, start + lanes < count
        lse = tl.load(partial_lses + cell, present, -float("inf"))
        part = tl.load(partials + cell * LATENT + dims, present & (dims < LATENT), 0.0)
        new_max = tl.maximum(lane_max, lse)
        decay, weight = tl.exp2(lane_max - new_max), tl.exp2(lse - new_max)
        lane_max, lane_sum, acc = new_max, lane_sum * decay + weight, acc * decay + weight * part
    weight = tl.exp2(lane_max - tl.max(lane_max))
    result = tl.sum(acc * weight, 0) / tl.sum(lane_sum * weight)
    if up_values is not None:
        result = tl.sum(matrix.to(tl.float32) * result[None, :], 1)
    tl.store(
        out + (token.to(tl.int64) * HEADS + head) * OUTPUTS + outputs, result, outputs < OUTPUTS
    )
