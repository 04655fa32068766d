"""Kernels that apply the query and key norms and RoPE, and write K and V to the cache.

`qkv` is [tokens, (query heads + KV_PARTS * KV heads) * dim], with a gate GATE values after each
query unless GATE is 0. `RopeArgs` explains the other options. For a step of one token,
`single_token_attention` attends in the same kernel, and so does `draft_attention` for one token
with its drafts.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.data import Heads, LayerCache, RopeArgs, Tokens, hadamard_span
from tokenloom.kernels.gpu.attention.flash import (
    NO_SCORE,
    accumulate,
    cache_row,
    combine,
    merge,
    sink_scores,
    store_output,
)
from tokenloom.kernels.gpu.device import Gpu, arrives_last, await_inputs

_HEADS_PER_PROGRAM = 16
# Up to this many tokens, attention has few programs. They must spread evenly over the GPU, so this
# kernel is not launched eagerly.
_FEW_TOKENS = 8
_NEW_KEYS = tl.constexpr(16)  # The tile of a step's own keys: the least that a matmul takes.


def rope_and_store(
    gpu: Gpu, qkv: Tensor, heads: Heads, tokens: Tokens, cache: LayerCache, rope: RopeArgs
) -> Tensor:
    """Implement `Kernels.rope_and_store`. The result is a view of `qkv`."""
    tiles = triton.cdiv(heads.query + (2 * heads.kv if rope.kv_parts else 0), _HEADS_PER_PROGRAM)
    gpu.chain(
        _rope_and_store, (qkv.shape[0] * tiles,),
        qkv, tokens.slots, tokens.cache_positions, tokens.positions, tokens.count, cache.table,
        cache.keys,
        cache.values, cache.scales, rope.rotary, rope.query_scales, *rope.norm_arguments,
        eager=qkv.shape[0] > _FEW_TOKENS,
        QUERY_HEADS=heads.query, KV_HEADS=heads.kv, DIM=heads.dim, TABLE=cache.table.stride(0),
        PAIRS=rope.pairs(heads), BLOCK=cache.keys.shape[2], TILE_HEADS=_HEADS_PER_PROGRAM,
        TILE_HALF=triton.next_power_of_2(heads.dim // 2), SPAN=hadamard_span(heads, cache),
        PAGE_HEADS=cache.keys.shape[1], GATE=heads.gate_offset, KV_PARTS=rope.kv_parts,
        VALUE_NORM=rope.value_norm, ACROSS_HALVES=rope.across_halves,
    )  # fmt: skip
    return qkv[:, : heads.query_width]


@triton.jit
def _rope_and_store(
    qkv, slots, cache_positions, positions, count, table, keys, values, kv_scales, rotary,
    query_scales, q_norm, k_norm, eps,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TABLE: tl.constexpr,
    BLOCK: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_HALF: tl.constexpr, CHAINED: tl.constexpr,
    PAIRS: tl.constexpr, SPAN: tl.constexpr, PAGE_HEADS: tl.constexpr, GATE: tl.constexpr,
    KV_PARTS: tl.constexpr, VALUE_NORM: tl.constexpr, ACROSS_HALVES: tl.constexpr,
):  # fmt: skip
    """Process some heads of one token, leaving the queries in `qkv`. Bound by memory bandwidth."""
    HEADS: tl.constexpr = QUERY_HEADS + (2 * KV_HEADS if KV_PARTS else 0)
    HALF: tl.constexpr = DIM // 2
    tiles = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    token = tl.program_id(0) // tiles
    head = tl.program_id(0) % tiles * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    lanes = tl.arange(0, TILE_HALF)[None, :]
    real = token < tl.load(count)
    inside = (head < tl.where(real, HEADS, 0)) & (lanes < HALF)
    is_query, is_value = head < QUERY_HEADS, head >= QUERY_HEADS + KV_HEADS

    position, slot = tl.load(cache_positions + token), tl.load(slots + token)
    block = tl.load(table + slot * TABLE + position // BLOCK, real, 0).to(tl.int64)
    if rotary is not None:
        cos_sin = rotary + tl.load(positions + token) * 2 * PAIRS
        cos = tl.load(cos_sin + lanes, inside & ~is_value & (lanes < PAIRS), 1.0)
        sin = tl.load(cos_sin + PAIRS + lanes, inside & ~is_value & (lanes < PAIRS), 0.0)
    if query_scales is not None:
        query_scale = tl.where(is_query, tl.load(query_scales + tl.load(positions + token)), 1.0)
    gap = HALF  # The distance between the two dimensions that a lane handles.
    if PAIRS < HALF and not ACROSS_HALVES:  # The unrotated dimensions pair among themselves.
        gap = tl.where(lanes < PAIRS, PAIRS, HALF - PAIRS)
        lanes = tl.where(lanes < PAIRS, lanes, lanes + PAIRS)
    if q_norm is not None:
        norm_weights = tl.where(is_query, q_norm, k_norm) + lanes
        low_weight, high_weight = tl.load(norm_weights, inside), tl.load(norm_weights + gap, inside)
    if kv_scales is not None:
        inverse_scale = 1 / tl.load(kv_scales + is_value.to(tl.int32), ~is_query, 1.0)
    await_inputs(CHAINED)

    source = qkv + (token.to(tl.int64) * HEADS + head) * DIM + lanes
    if KV_PARTS == 1:  # A value is read where its key is, which is never overwritten.
        source -= (token.to(tl.int64) + is_value.to(tl.int32)) * (KV_HEADS * DIM)
    if GATE == DIM:  # Skip the gates of earlier tokens and of earlier heads.
        source += (token.to(tl.int64) * QUERY_HEADS + tl.minimum(head, QUERY_HEADS)) * DIM
    elif GATE:
        source += (token.to(tl.int64) + tl.where(is_query, 0, 1)) * GATE
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + gap, inside, 0.0).to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        low = tl.where(is_value, low * scale if VALUE_NORM else low, low * scale * low_weight)
        high = tl.where(is_value, high * scale if VALUE_NORM else high, high * scale * high_weight)
    if rotary is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    if query_scales is not None:
        low, high = low * query_scale, high * query_scale
    if SPAN:
        mixed_low, mixed_high = _hadamard(low, high, SPAN)
        low, high = tl.where(is_value, low, mixed_low), tl.where(is_value, high, mixed_high)

    kv_head = head - tl.where(is_value, QUERY_HEADS + KV_HEADS, QUERY_HEADS)
    cell = ((block * PAGE_HEADS + kv_head) * BLOCK + position % BLOCK) * DIM + lanes
    for half in tl.static_range(2):
        result = low if half == 0 else high
        if kv_scales is not None:
            result *= inverse_scale
        tl.store(source + half * gap, result, inside & is_query)
        tl.store(keys + cell + half * gap, result, inside & ~is_query & ~is_value)
        tl.store(values + cell + half * gap, result, inside & is_value)


@triton.jit
def _hadamard(low, high, SPAN: tl.constexpr):
    """Apply the transform of `cpu.fp8.hadamard` to the two halves of each head."""
    low, high = (low + high) * (2 * SPAN) ** -0.5, (low - high) * (2 * SPAN) ** -0.5
    for stage in tl.static_range(8):
        if 1 << stage < SPAN:
            low, high = _butterflies(low, 1 << stage), _butterflies(high, 1 << stage)
    return low, high


@triton.jit
def _butterflies(x, APART: tl.constexpr):
    """Replace each two values that lie APART columns apart by their sum and their difference."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * APART), 2, APART))
    second = tl.arange(0, 2)[None, None, :, None].to(tl.float32)
    return tl.reshape(tl.sum(pairs, 2, keep_dims=True) - 2 * second * pairs, x.shape)


@triton.jit
def single_token_attention(
    qkv, keys, values, out, table, slots, cache_positions, positions, count, rotary, query_scales,
    q_norm, k_norm, eps, counters, sinks, partials, partial_lses, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TABLE: tl.constexpr,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr, TILE_DIM: tl.constexpr, PAIRS: tl.constexpr,
    PARTS: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_GROUP: tl.constexpr, PAGE_HEADS: tl.constexpr, GATE: tl.constexpr,
    VALUE_NORM: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Apply norms and RoPE to one token, cache its KV and attend. Bound by latency.

    A program takes one part of one KV head's keys, and the first part starts with the token's own
    key. All other keys come from earlier steps, so a program loads its first tile of them before
    `qkv` is ready.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_head, part = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    real = tl.load(count) > 0
    position, blocks = tl.load(cache_positions, real, 0), table + tl.load(slots, real, 0) * TABLE
    oldest = tl.maximum(position + 1 - WINDOW, 0) if WINDOW > 0 else 0
    begin, end, parts = _split_keys(oldest, position, part, PARTS, TILE_KEYS)
    if part >= parts:  # The first part always runs, and calls `await_inputs`.
        return

    lanes, dims = tl.arange(0, TILE_QUERIES)[:, None], tl.arange(0, TILE_DIM)[None, :]
    key_positions = begin + tl.arange(0, TILE_KEYS)
    row = cache_row(blocks, begin, kv_head, PAGE_HEADS, BLOCK)
    ahead = _load_kv(
        keys, values, row, (key_positions >= oldest) & (key_positions < end), dims, DIM
    )
    row = cache_row(blocks, tl.minimum(begin + TILE_KEYS, position), kv_head, PAGE_HEADS, BLOCK)
    own_cells = cache_row(blocks, position, kv_head, PAGE_HEADS, BLOCK).to(tl.int64) * DIM + dims
    others = dims + tl.where(dims < PAIRS, PAIRS, tl.where(dims < 2 * PAIRS, -PAIRS, 0))
    if rotary is not None:
        rotary += tl.load(positions, real, 0) * 2 * PAIRS
    inside = (lanes < GROUP) & (dims < DIM)
    query_factors = _rope_factors(rotary, q_norm, dims, others, inside, PAIRS)
    key_factors = _rope_factors(rotary, k_norm, dims, others, inside, PAIRS)
    if query_scales is not None:
        scale *= tl.load(query_scales + tl.load(positions, real, 0))
    if sinks is not None:
        group = tl.arange(0, TILE_QUERIES)
        sink = sink_scores(sinks + kv_head * GROUP + group, group < tl.where(part == 0, GROUP, 0))
    await_inputs(CHAINED)

    # Each lane has its own copy of the token's key and value, which avoids a layout change.
    HEAD_STRIDE: tl.constexpr = 2 * DIM if GATE == DIM else DIM
    own = qkv + (HEADS * (2 * DIM if GATE else DIM) + kv_head * DIM) + lanes * 0
    value = tl.load(own + KV_HEADS * DIM + dims, inside, 0.0)
    if VALUE_NORM:
        exact = value.to(tl.float32)
        exact *= tl.rsqrt(tl.sum(exact * exact, 1, keep_dims=True) / DIM + eps)
        value = exact.to(value.dtype)
    key = _rotated(own, dims, others, inside, key_factors, eps, DIM)
    heads = qkv + (kv_head * GROUP + lanes) * HEAD_STRIDE
    queries = _rotated(heads, dims, others, inside, query_factors, eps, DIM)
    stores = inside & (lanes < tl.where(real, 1 - part, 0))
    tl.store(keys + own_cells + lanes * 0, key, stores)
    tl.store(values + own_cells + lanes * 0, value, stores)

    row_max = tl.where(part == 0, tl.sum(queries.to(tl.float32) * key, 1) * scale, NO_SCORE)
    row_sum = tl.zeros((TILE_QUERIES,), tl.float32) + tl.where(part == 0, 1.0, 0.0)
    acc = tl.where(part == 0, value.to(tl.float32), 0.0)
    if sinks is not None:
        own_score, row_max = row_max, tl.maximum(row_max, sink)
        own_weight = tl.exp2(own_score - row_max)
        row_sum, acc = row_sum * (own_weight + tl.exp2(sink - row_max)), acc * own_weight[:, None]
    for start in tl.range(begin, end, TILE_KEYS, num_stages=1):
        key_tile, value_tile = ahead
        ahead = _load_kv(keys, values, row, key_positions + TILE_KEYS < end, dims, DIM)
        next_start = tl.minimum(start + 2 * TILE_KEYS, position)
        row = cache_row(blocks, next_start, kv_head, PAGE_HEADS, BLOCK)
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
        visible = (key_positions >= oldest) & (key_positions < end)
        scores = tl.where(visible[None, :], scores, -float("inf"))
        row_max, row_sum, acc = accumulate(scores, value_tile, row_max, row_sum, acc, scale)
        key_positions += TILE_KEYS

    acc /= row_sum[:, None]
    target, first_cell = out + kv_head * GROUP * DIM, kv_head * GROUP
    if parts == 1:
        store_output(target + lanes * DIM + dims, acc, heads + dims, inside, GATE)
    else:
        cell = first_cell + part * HEADS + lanes
        tl.store(partials + cell * DIM + dims, acc, inside)
        tl.store(partial_lses + cell, (row_max + tl.log2(row_sum))[:, None], lanes < GROUP)
        if arrives_last(counters + kv_head, parts):
            merge(
                partials, partial_lses, qkv + first_cell * HEAD_STRIDE, target, first_cell, parts,
                HEADS, GROUP, DIM, TILE_GROUP, TILE_DIM, 8 if TILE_GROUP <= 8 else 2, GATE,
            )  # fmt: skip


@triton.jit
def _split_keys(oldest, position, part, PARTS: tl.constexpr, TILE_KEYS: tl.constexpr):
    """Split the keys before `position` by tiles. Return a part's range, and the number of parts."""
    first = oldest // TILE_KEYS * TILE_KEYS
    tiles = tl.maximum(tl.cdiv(position - first, TILE_KEYS), 1)
    share = tl.cdiv(tiles, PARTS)
    begin = first + part * share * TILE_KEYS
    return begin, tl.minimum(begin + share * TILE_KEYS, position), tl.cdiv(tiles, share)


@triton.jit
def _rope_factors(cos_sin, norm_weight, dims, others, inside, PAIRS: tl.constexpr):
    """Return the factors of each dimension and of its RoPE partner, with the norm's weight."""
    own, other = tl.full(inside.shape, 1.0, tl.float32), tl.zeros(inside.shape, tl.float32)
    if cos_sin is not None:
        own = tl.load(cos_sin + dims % PAIRS, inside & (dims < 2 * PAIRS), 1.0)
        other = tl.load(cos_sin + PAIRS + dims % PAIRS, inside & (dims < 2 * PAIRS), 0.0)
        other = tl.where(dims < PAIRS, -other, other)
    if norm_weight is not None:
        own *= tl.load(norm_weight + dims, inside, 0.0)
        other *= tl.load(norm_weight + others, inside, 0.0)
    return own, other


@triton.jit
def _rotated(heads, dims, others, inside, factors, eps, DIM: tl.constexpr):
    """Load heads, and apply their RMSNorm and RoPE with the factors from `_rope_factors`."""
    x = tl.load(heads + dims, inside, 0.0).to(tl.float32)
    y = x * factors[0] + tl.load(heads + others, inside, 0.0).to(tl.float32) * factors[1]
    if eps is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    return y.to(heads.dtype.element_ty)


@triton.jit
def _load_kv(keys, values, row, visible, dims, DIM: tl.constexpr):
    """Load one tile of keys and one of values, with zeros where `visible` is false."""
    cells = row.to(tl.int64) * DIM + (tl.arange(0, visible.shape[0])[:, None] * DIM + dims)
    wanted = visible[:, None] & (dims < DIM)
    return tl.load(keys + cells, wanted, 0.0), tl.load(values + cells, wanted, 0.0)


@triton.jit
def draft_attention(
    qkv, keys, values, out, table, slots, cache_positions, positions, count, rotary, query_scales,
    q_norm, k_norm, eps, counters, sinks, partials, partial_lses, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, TABLE: tl.constexpr,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr, TILE_DIM: tl.constexpr, PAIRS: tl.constexpr,
    PARTS: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr,
    TILE_GROUP: tl.constexpr, PAGE_HEADS: tl.constexpr, GATE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Do as `single_token_attention` does, for one sequence's token and its drafts.

    A tile of queries has a group of heads for each token, so the sequence's keys are read once. The
    first part also takes the step's own keys, as one more tile.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    QUERIES: tl.constexpr = HEADS * (2 * DIM if GATE else DIM)
    STRIDE: tl.constexpr = QUERIES + 2 * KV_HEADS * DIM
    kv_head, part = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    total = tl.load(count)
    root = tl.load(cache_positions, total > 0, 0)
    blocks = table + tl.load(slots, total > 0, 0) * TABLE
    oldest = tl.maximum(root + 1 - WINDOW, 0) if WINDOW > 0 else 0
    begin, end, parts = _split_keys(oldest, root, part, PARTS, TILE_KEYS)
    if part >= parts:  # The first part always runs, and calls `await_inputs`.
        return

    lanes, dims = tl.arange(0, TILE_QUERIES), tl.arange(0, TILE_DIM)[None, :]
    token, head = lanes // TILE_GROUP, kv_head * GROUP + lanes % TILE_GROUP
    member = tl.where(token < total, lanes % TILE_GROUP, GROUP)  # It is GROUP or more for padding.
    real = member < GROUP
    key_positions = begin + tl.arange(0, TILE_KEYS)
    row = cache_row(blocks, begin, kv_head, PAGE_HEADS, BLOCK)
    ahead = _load_kv(
        keys, values, row, (key_positions >= oldest) & (key_positions < end), dims, DIM
    )
    row = cache_row(blocks, tl.minimum(begin + TILE_KEYS, root), kv_head, PAGE_HEADS, BLOCK)
    new = tl.arange(0, _NEW_KEYS)
    is_new = new < tl.where(part == 0, total, 0)
    new_rows = cache_row(blocks, root + tl.where(is_new, new, 0), kv_head, PAGE_HEADS, BLOCK)
    others = dims + tl.where(dims < PAIRS, PAIRS, tl.where(dims < 2 * PAIRS, -PAIRS, 0))
    inside, new_inside = real[:, None] & (dims < DIM), is_new[:, None] & (dims < DIM)
    query_at, key_at = tl.load(positions + token, real, 0), tl.load(positions + new, is_new, 0)
    query_rotary, key_rotary = rotary, rotary
    if rotary is not None:
        query_rotary = rotary + query_at[:, None] * (2 * PAIRS)
        key_rotary = rotary + key_at[:, None] * (2 * PAIRS)
    query_factors = _rope_factors(query_rotary, q_norm, dims, others, inside, PAIRS)
    key_factors = _rope_factors(key_rotary, k_norm, dims, others, new_inside, PAIRS)
    if query_scales is not None:
        factor = tl.load(query_scales + query_at)[:, None]
        query_factors = query_factors[0] * factor, query_factors[1] * factor
    row_max = tl.full((TILE_QUERIES,), NO_SCORE, tl.float32)
    row_sum = tl.zeros((TILE_QUERIES,), tl.float32)
    acc = tl.zeros((TILE_QUERIES, TILE_DIM), tl.float32)
    if sinks is not None:
        sunk = member < tl.where(part == 0, GROUP, 0)
        row_max, row_sum = sink_scores(sinks + head, sunk), sunk.to(tl.float32)
    await_inputs(CHAINED)

    heads = qkv + (token * STRIDE + head * (2 * DIM if GATE == DIM else DIM))[:, None]
    own = qkv + (new * STRIDE + (QUERIES + kv_head * DIM))[:, None]
    new_values = tl.load(own + KV_HEADS * DIM + dims, new_inside, 0.0)
    new_keys = _rotated(own, dims, others, new_inside, key_factors, eps, DIM)
    queries = _rotated(heads, dims, others, inside, query_factors, eps, DIM)
    if part == 0:
        new_cells = new_rows.to(tl.int64)[:, None] * DIM + dims
        tl.store(keys + new_cells, new_keys, new_inside)
        tl.store(values + new_cells, new_values, new_inside)
        new_scores = tl.dot(queries, tl.trans(new_keys), input_precision="ieee")
        seen = new[None, :] <= token[:, None]
        if WINDOW > 0:
            seen &= token[:, None] - new[None, :] < WINDOW
        new_scores = tl.where(seen, new_scores, -float("inf"))
        row_max, row_sum, acc = accumulate(new_scores, new_values, row_max, row_sum, acc, scale)
    for start in tl.range(begin, end, TILE_KEYS, num_stages=1):
        key_tile, value_tile = ahead
        ahead = _load_kv(keys, values, row, key_positions + TILE_KEYS < end, dims, DIM)
        row = cache_row(blocks, tl.minimum(start + 2 * TILE_KEYS, root), kv_head, PAGE_HEADS, BLOCK)
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
        visible = (key_positions < end)[None, :]
        if WINDOW > 0:
            visible = visible & ((root + token)[:, None] - key_positions[None, :] < WINDOW)
        scores = tl.where(visible, scores, -float("inf"))
        row_max, row_sum, acc = accumulate(scores, value_tile, row_max, row_sum, acc, scale)
        key_positions += TILE_KEYS

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # A part may lie behind a draft's window.
    acc /= row_sum[:, None]
    cell = token * HEADS + head
    target = out + cell[:, None] * DIM + dims
    if parts == 1:
        store_output(target, acc, heads + dims, inside, GATE)
    else:
        own_cell = cell + part * total * HEADS
        tl.store(partials + own_cell[:, None] * DIM + dims, acc, inside)
        tl.store(partial_lses + own_cell, row_max + tl.log2(row_sum), real)
        if arrives_last(counters + kv_head, parts):
            merged = combine(
                partials, partial_lses, cell[:, None], member[:, None], parts, total * HEADS,
                GROUP, DIM, TILE_DIM, 4 if TILE_QUERIES * TILE_DIM <= 4096 else 2,
            )  # fmt: skip
            store_output(target, merged, heads + dims, inside, GATE)
