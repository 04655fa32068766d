"""The recurrence for prompts, as matmuls over chunks of tokens, and the gated norm.

Let d[i] be the decay from a chunk's start through its token i, and S the matrix at that start. With
a row for each token in Q, K and V, a chunk's writes U, its outputs O and its last matrix are:

    U = W (V - d * K S^T)        for the delta rule; for Mamba-2, U = V
    O = d * Q S^T + M U
    S = d[last] * S + (to_end * U)^T K

The *write matrix* W and the *mixing matrix* M, both [chunk, chunk], do not depend on S, so
`prepare_chunks` computes them for all chunks in parallel. Only `scan_chunks` goes through a
sequence in order, and it is bound by the latency of three dependent matmuls a chunk. The other
kernels are bound by memory.
"""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.device import await_inputs
from tokenloom.kernels.gpu.recurrence.step import (
    activate,
    copy_share,
    decay_rate,
    inverse_length,
    matrix_cells,
    owned_tile,
    silu,
    step_size,
)


@triton.jit(do_not_specialize=["rows"])
def convolve_tokens(
    x, qkv, inputs, conv, conv_bias, slots, positions, count, rows,
    X_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, DELTA: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_KEY: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Write some tokens' query or key for one head, or as many channels of their values."""
    block, lanes = tl.program_id(0), tl.arange(0, TILE_KEY)
    is_value = block >= 2 * KEY_HEADS
    first = block * KEY_DIM + tl.maximum(block - 2 * KEY_HEADS, 0) * (TILE_KEY - KEY_DIM)
    channels = first + lanes
    is_channel = channels < tl.where(is_value, CHANNELS, first + KEY_DIM)
    tokens = tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    # Loads are issued in two batches, since a program has little work to hide their latency in.
    is_token, is_row = tokens < tl.load(count), tokens < rows
    slot, position = tl.load(slots + tokens, is_row, 0), tl.load(positions + tokens, is_row, 0)
    ring, sources, taps = inputs + slot.to(tl.int64) * INPUT_STRIDE, (), ()
    for age in tl.static_range(WIDTH):
        taps += (tl.load(conv + channels * WIDTH + (WIDTH - 1 - age), is_channel, 0),)
        # An input is in this step if the token that far back belongs to the same sequence.
        in_step = tl.load(slots + tokens - age, is_row & (tokens >= age), -1) == slot
        earlier = ring + (position + WIDTH - age) % WIDTH * CHANNELS
        sources += (tl.where(in_step, x + (tokens - age).to(tl.int64) * X_STRIDE, earlier),)
    await_inputs(CHAINED)

    terms = ()
    for age in tl.static_range(WIDTH):
        known = (is_token & (position >= age))[:, None] & is_channel[None, :]
        terms += (tl.load(sources[age][:, None] + channels[None, :], known, 0),)
    total = tl.zeros((TILE_TOKENS, TILE_KEY), tl.float32)
    for age in tl.static_range(WIDTH):
        total += terms[age].to(tl.float32) * taps[age].to(tl.float32)[None, :]
    total = activate(total, conv_bias, channels[None, :], is_channel[None, :])
    if DELTA and not is_value:
        scale = tl.where(block < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        total *= (inverse_length(total, 1) * scale)[:, None]
    target = qkv + tokens.to(tl.int64)[:, None] * CHANNELS + channels[None, :]
    tl.store(target, total, is_token[:, None] & is_channel[None, :])


@triton.jit
def prepare_chunks(
    qkv, gates, mixes, writes, decays, log_decays, step_biases, skips, min_step, max_step, count,
    chunks, GATE_STRIDE: tl.constexpr, DECAY_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr, DELTA: tl.constexpr,
    CHUNK: tl.constexpr, TILE_KEY: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Write a head's M and W, [tokens, heads, chunk], and its d and to_end, [heads, 2, tokens]."""
    head, at, columns = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, TILE_KEY)
    queries = head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    rate, step_bias = decay_rate(tl.load(log_decays + head)), tl.load(step_biases + head)
    await_inputs(CHAINED)

    for chunk in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), disable_licm=True):
        tokens, is_token = tl.load(chunks + chunk * 4) + at, at < tl.load(chunks + chunk * 4 + 1)
        pointers = qkv + tokens.to(tl.int64)[:, None] * CHANNELS + queries[None, :]
        mask = is_token[:, None] & (columns < KEY_DIM)[None, :]
        q, k = tl.load(pointers, mask, 0), tl.load(pointers + KEY_HEADS * KEY_DIM, mask, 0)
        own_gates = gates + tokens.to(tl.int64) * GATE_STRIDE + head
        step = step_size(tl.load(own_gates, is_token, 0), step_bias, min_step, max_step)
        log_decay = tl.where(is_token, rate * step, 0)
        total = tl.cumsum(log_decay)
        to_end = tl.exp(tl.minimum(tl.sum(log_decay) - total, 0))
        between = tl.exp(tl.minimum(total[:, None] - total[None, :], 0))
        between = tl.where(at[:, None] >= at[None, :], between, 0)
        mix = _dot(q, k.T) * between
        cells = (tokens.to(tl.int64)[:, None] * HEADS + head) * CHUNK + at[None, :]
        if not DELTA:
            mix, to_end = mix * step[None, :], to_end * step
        if skips is not None:
            mix += tl.where(at[:, None] == at[None, :], tl.load(skips + head).to(tl.float32), 0)
        tl.store(mixes + cells, mix, is_token[:, None])
        tl.store(decays + 2 * head * DECAY_STRIDE + tokens, tl.exp(total), is_token)
        tl.store(decays + (2 * head + 1) * DECAY_STRIDE + tokens, to_end, is_token)
        if DELTA:
            gain = tl.sigmoid(tl.load(own_gates + HEADS, is_token, 0).to(tl.float32))
            inverse = _invert(_dot(k, k.T) * between * gain[:, None], k.dtype == tl.float32)
            tl.store(writes + cells, inverse * gain[None, :], is_token[:, None])


@triton.jit
def _invert(lower, EXACT: tl.constexpr):
    """Return the inverse of the identity plus what `lower` has below its diagonal.

    Each round joins pairs of inverted diagonal blocks. Unlike the powers in a Neumann series, these
    inverses stay within about 1, so float16 holds them as well as TF32 would.
    """
    SIZE: tl.constexpr = lower.shape[0]
    DTYPE: tl.constexpr = tl.float32 if EXACT else tl.float16
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    # The highest bit of `apart` is the size of the blocks whose joining takes a cell in.
    apart = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -lower, 0))
    negated = (-lower).to(DTYPE)
    for level in tl.static_range(1, 7):
        if 1 << level < SIZE:
            blocks = inverse.to(DTYPE)
            joined = _dot(tl.where(apart >> level == 1, negated, 0), blocks)
            inverse = _dot(blocks, joined.to(DTYPE), inverse)
    return inverse


@triton.jit
def scan_chunks(
    x, qkv, out, mixes, writes, decays, matrices, inputs, positions, count, items,
    X_STRIDE: tl.constexpr, DECAY_STRIDE: tl.constexpr, MATRIX_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, DELTA: tl.constexpr,
    CHUNK: tl.constexpr, TILE_KEY: tl.constexpr, TILE_VALUE: tl.constexpr,
    TILE_SHARE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Take some rows of one head's matrix through a prompt's chunks, and write their outputs.

    U and O are transposed here. So whatever depends on S is the left operand of its matmul, which
    the tensor cores take from registers.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    head, rows, columns = owned_tile(VALUE_DIM, TILE_KEY, TILE_VALUE)
    cells, is_cell = matrix_cells(head, rows, columns, KEY_DIM, VALUE_DIM)
    outputs, queries = head * VALUE_DIM + rows, head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    at, own_decays = tl.arange(0, CHUNK), decays + 2 * head * DECAY_STRIDE
    await_inputs(CHAINED)

    for item in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), disable_licm=True):
        slot, first = tl.load(items + item * 4).to(tl.int64), tl.load(items + item * 4 + 1)
        end, start = first + tl.load(items + item * 4 + 2), tl.load(positions + first)
        matrix = tl.load(matrices + slot * MATRIX_STRIDE + cells, is_cell, 0)
        matrix = tl.where(start > 0, matrix, 0)
        for token in range(first, end, CHUNK):
            is_token, base = token + at < end, tl.cast(token, tl.int64)
            own = qkv + base * CHANNELS + at[:, None] * CHANNELS
            is_key = is_token[:, None] & (columns < KEY_DIM)[None, :]
            is_value = is_token[:, None] & (rows < VALUE_DIM)[None, :]
            square = base * (HEADS * CHUNK) + ((at[:, None] * HEADS + head) * CHUNK + at[None, :])
            k = tl.load(own + (KEYS + queries[None, :]), is_key, 0)
            q = tl.load(own + queries[None, :], is_key, 0)
            write = tl.load(own + (2 * KEYS + outputs[None, :]), is_value, 0).T
            mix = tl.load(mixes + square, is_token[:, None], 0)
            from_start = tl.load(own_decays + token + at, is_token, 0)[None, :]
            to_end = tl.load(own_decays + DECAY_STRIDE + token + at, is_token, 0)[None, :]
            whole = tl.load(own_decays + tl.minimum(token + CHUNK, end) - 1)

            rounded = matrix.to(DTYPE)
            if DELTA:
                solve = tl.load(writes + square, is_token[:, None], 0)
                write = _dot((write - from_start * _dot(rounded, k.T)).to(DTYPE), solve.T)
            output = _dot(write.to(DTYPE), mix.T, from_start * _dot(rounded, q.T))
            matrix = _dot((write * to_end).to(DTYPE), k, matrix * whole)
            target = out + base * (HEADS * VALUE_DIM) + at[:, None] * (HEADS * VALUE_DIM)
            tl.store(target + outputs[None, :], output.to(DTYPE).T, is_value)
        tl.store(matrices + slot * MATRIX_STRIDE + cells, matrix, is_cell)
        for token in range(tl.maximum(first, end - WIDTH), end):
            ring = inputs + slot * INPUT_STRIDE + (start + token - first) % WIDTH * CHANNELS
            copy_share(x + tl.cast(token, tl.int64) * X_STRIDE, ring, CHANNELS, TILE_SHARE)


@triton.jit
def _dot(a, b, accumulator=None):
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def gated_norm(
    out, z, norm, eps, count, Z_STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, SIZE: tl.constexpr,
    DELTA: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Normalize and gate `SIZE` neighbouring outputs of some tokens, in place."""
    lanes = tl.arange(0, TILE)[None, :]
    columns = tl.program_id(0) * SIZE + lanes
    tokens = (tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)[:, None]
    gain = tl.load(norm + (lanes if DELTA else columns), lanes < SIZE, 0).to(tl.float32)
    mask = (tokens < tl.load(count)) & (lanes < SIZE)
    await_inputs(CHAINED)

    output = tl.load(out + tokens * OUTPUTS + columns, mask, 0).to(tl.float32)
    gate = silu(tl.load(z + tokens * Z_STRIDE + columns, mask, 0).to(tl.float32))
    normalized = output if DELTA else output * gate
    scale = tl.rsqrt(tl.sum(normalized * normalized, 1, keep_dims=True) / SIZE + eps)
    tl.store(out + tokens * OUTPUTS + columns, output * gate * scale * gain, mask)
