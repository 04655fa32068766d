"""The recurrence for decoding: one fused kernel for a token and its drafts, and their commit.

A program owns some rows of one head's matrix, and holds them in registers. Both kernels are bound
by reading and writing the matrices, 4 MB a layer for each sequence of Qwen3.5-9B.

A draft leaves the state alone, and a *record* of what it would do: its key, its write u and its
decay, in float32. Its convolution inputs are kept beside that. A commit needs nothing else, so one
launch covers all layers.
"""

import triton
import triton.language as tl

from tokenloom.kernels import recurrent
from tokenloom.kernels.gpu.device import await_inputs

_L2_NORM_EPS = tl.constexpr(recurrent.L2_NORM_EPS)


@triton.jit
def recurrent_step(
    x, gates, out, matrices, inputs, conv, conv_bias, log_decays, step_biases, skips, min_step,
    max_step, norm, eps, positions, count, items, pending, records, draft_inputs,
    X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, MATRIX_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, DELTA: tl.constexpr,
    TILE_KEY: tl.constexpr, TILE_VALUE: tl.constexpr, TILE_SHARE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Run the convolution and the recurrence and, if `norm` is given, the gated norm too."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    RECORD: tl.constexpr = KEYS + HEADS * VALUE_DIM + HEADS
    head, rows, columns = owned_tile(VALUE_DIM, TILE_KEY, TILE_VALUE)
    is_row, is_column = rows < VALUE_DIM, columns < KEY_DIM
    cells, is_cell = matrix_cells(head, rows, columns, KEY_DIM, VALUE_DIM)
    outputs, queries = head * VALUE_DIM + rows, head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    # The values are convolved as a vector as long as the keys, so that each thread takes one. In a
    # shorter one, every thread would repeat the work for all the rows of which it holds a part.
    lanes = tl.arange(0, max(TILE_KEY, TILE_VALUE))
    first_row = tl.program_id(0) % tl.cdiv(VALUE_DIM, TILE_VALUE) * TILE_VALUE
    is_value = lanes < tl.minimum(VALUE_DIM - first_row, TILE_VALUE)
    keys, values = KEYS + queries, 2 * KEYS + head * VALUE_DIM + first_row + lanes

    # Addresses that were hoisted out of these loops would take more registers than the matrix.
    for item in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), disable_licm=True):
        slot, first = tl.load(items + item * 4).to(tl.int64), tl.load(items + item * 4 + 1)
        matrix = tl.load(matrices + slot * MATRIX_STRIDE + cells, is_cell, 0)
        start, ring = tl.load(positions + first), inputs + slot * INPUT_STRIDE
        matrix = tl.where(start > 0, matrix, 0)
        for offset in tl.range(tl.load(items + item * 4 + 2), disable_licm=True):
            position, token = start + offset, (first + offset).to(tl.int64)
            own, own_gates = x + token * X_STRIDE, gates + token * GATE_STRIDE + head
            q, k, v = 0.0, 0.0, 0.0
            for age in tl.static_range(WIDTH - 1, -1, -1):
                if age == 0:  # A sequence's first token of the step needs nothing of x until here.
                    rate, step_bias = decay_rate(log_decays, head), tl.load(step_biases + head)
                    await_inputs(CHAINED)
                earlier = ring + (position + WIDTH - age) % WIDTH * CHANNELS
                source = tl.where(age <= offset, own - age * X_STRIDE, earlier)
                tap, known = conv + (WIDTH - 1 - age), age <= position
                q += _weighted(source, tap, queries, is_column, known, WIDTH)
                k += _weighted(source, tap, keys, is_column, known, WIDTH)
                v += _weighted(source, tap, values, is_value, known, WIDTH)
            a = tl.load(own_gates)
            if DELTA:
                b = tl.load(own_gates + HEADS).to(tl.float32)
            if norm is not None:
                gain = tl.load(norm + rows, is_row, 0).to(tl.float32)
                gain *= silu(tl.load(own + CHANNELS + outputs, is_row, 0).to(tl.float32))
            q = activate(q, conv_bias, queries, is_column)
            k = activate(k, conv_bias, keys, is_column)
            v = tl.gather(activate(v, conv_bias, values, is_value), tl.arange(0, TILE_VALUE), 0)
            step = step_size(a, step_bias, min_step, max_step)
            decay = tl.exp(rate * step)
            matrix *= decay
            if DELTA:
                q *= inverse_length(q, 0) * KEY_DIM**-0.5
                k *= inverse_length(k, 0)
                write = tl.sigmoid(b) * (v - tl.sum(matrix * k[None, :], 1))
            else:
                write = step * v
            matrix += write[:, None] * k[None, :]

            if offset == 0:
                tl.store(matrices + slot * MATRIX_STRIDE + cells, matrix, is_cell)
                copy_share(own, ring + position % WIDTH * CHANNELS, CHANNELS, TILE_SHARE)
            else:
                first_record = tl.load(items + item * 4 + 3)
                tl.store(pending + slot * 2, first_record)
                tl.store(pending + slot * 2 + 1, start + 1)
                index = first_record + offset - 1
                tl.store(records + index * RECORD + queries, k, is_column)
                tl.store(records + index * RECORD + KEYS + outputs, write, is_row)
                tl.store(records + index * RECORD + KEYS + HEADS * VALUE_DIM + head, decay)
                copy_share(own, draft_inputs + index * CHANNELS, CHANNELS, TILE_SHARE)

            output = tl.sum(matrix * q[None, :], 1)
            if skips is not None:
                output += tl.load(skips + head).to(tl.float32) * v
            if norm is not None:
                output *= tl.rsqrt(tl.sum(output * output) / VALUE_DIM + eps) * gain
            tl.store(out + token * (HEADS * VALUE_DIM) + outputs, output, is_row)
    await_inputs(CHAINED)


@triton.jit
def commit_drafts(
    matrices, inputs, sequences, lengths, pending, records, draft_inputs,
    MATRIX_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, MATRIX_LAYER: tl.constexpr,
    INPUT_LAYER: tl.constexpr, DRAFTS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE_KEY: tl.constexpr,
    TILE_VALUE: tl.constexpr, TILE_SHARE: tl.constexpr,
):  # fmt: skip
    """Replay the records of a sequence's accepted drafts, in one layer."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    RECORD: tl.constexpr = KEYS + HEADS * VALUE_DIM + HEADS
    layer, sequence = tl.program_id(1).to(tl.int64), sequences + tl.program_id(2) * 5
    slot, has_drafts = tl.load(sequence).to(tl.int64), tl.load(sequence + 4) > 1
    first_record, start = tl.load(pending + slot * 2), tl.load(pending + slot * 2 + 1)
    accepted = tl.load(lengths + slot) - start
    if has_drafts & (accepted > 0):
        head, rows, columns = owned_tile(VALUE_DIM, TILE_KEY, TILE_VALUE)
        cells, is_cell = matrix_cells(head, rows, columns, KEY_DIM, VALUE_DIM)
        own = matrices + slot * MATRIX_STRIDE + layer * MATRIX_LAYER + cells
        ring = inputs + slot * INPUT_STRIDE + layer * INPUT_LAYER
        keys = head // (HEADS // KEY_HEADS) * KEY_DIM + columns
        matrix = tl.load(own, is_cell, 0)
        for offset in range(accepted):
            index = layer * DRAFTS + first_record + offset
            record = records + index * RECORD
            k = tl.load(record + keys, columns < KEY_DIM, 0)
            write = tl.load(record + KEYS + head * VALUE_DIM + rows, rows < VALUE_DIM, 0)
            matrix *= tl.load(record + KEYS + HEADS * VALUE_DIM + head)
            matrix += write[:, None] * k[None, :]
            if offset >= accepted - WIDTH:
                target = ring + (start + offset) % WIDTH * CHANNELS
                copy_share(draft_inputs + index * CHANNELS, target, CHANNELS, TILE_SHARE)
        tl.store(own, matrix, is_cell)


@triton.jit
def fork_states(
    words, slots, sources, STRIDE: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """Copy one slot's whole row from its source's, unless that is the slot itself."""
    slot = tl.load(slots + tl.program_id(1)).to(tl.int64)
    source = tl.load(sources + tl.program_id(1)).to(tl.int64)
    if slot != source:
        for first in range(tl.program_id(0) * TILE, SIZE, tl.num_programs(0) * TILE):
            at = first + tl.arange(0, TILE)
            copied = tl.load(words + source * STRIDE + at, at < SIZE)
            tl.store(words + slot * STRIDE + at, copied, at < SIZE)


@triton.jit
def _weighted(source, tap, channels, is_channel, known, WIDTH: tl.constexpr):
    """Return one token's term of the convolution, which is 0 unless the token is `known`."""
    value = tl.where(known, tl.load(source + channels, is_channel, 0).to(tl.float32), 0)
    return value * tl.load(tap + channels * WIDTH, is_channel, 0).to(tl.float32)


# The chunked kernels use the rest too.


@triton.jit
def owned_tile(VALUE_DIM: tl.constexpr, TILE_KEY: tl.constexpr, TILE_VALUE: tl.constexpr):
    """Return this program's head, and its rows and columns of that head's matrix."""
    SPLITS: tl.constexpr = (VALUE_DIM + TILE_VALUE - 1) // TILE_VALUE
    head, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    return head, split * TILE_VALUE + tl.arange(0, TILE_VALUE), tl.arange(0, TILE_KEY)


@triton.jit
def matrix_cells(head, rows, columns, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """Return the offsets of a tile within a slot's matrices, and its mask."""
    cells = (head * VALUE_DIM + rows[:, None]) * KEY_DIM + columns[None, :]
    return cells, (rows < VALUE_DIM)[:, None] & (columns < KEY_DIM)[None, :]


@triton.jit
def copy_share(source, target, CHANNELS: tl.constexpr, TILE_SHARE: tl.constexpr):
    """Copy this program's share of one token's convolution inputs."""
    share = tl.program_id(0) * TILE_SHARE + tl.arange(0, TILE_SHARE)
    tl.store(target + share, tl.load(source + share, share < CHANNELS), share < CHANNELS)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def activate(convolved, conv_bias, channels, is_channel):
    """Add the convolution's bias, if it has one, and apply SiLU."""
    if conv_bias is not None:
        convolved += tl.load(conv_bias + channels, is_channel, 0).to(tl.float32)
    return silu(convolved)


@triton.jit
def inverse_length(x, AXIS: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, AXIS) + _L2_NORM_EPS)


@triton.jit
def decay_rate(log_decays, head):
    """Return the logarithm of a head's decay over a step of size 1."""
    return -tl.exp(tl.load(log_decays + head).to(tl.float32))


@triton.jit
def step_size(a, step_bias, min_step, max_step):
    x = a.to(tl.float32) + step_bias.to(tl.float32)
    softplus = tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return tl.where(
        softplus < min_step, min_step, tl.where(softplus > max_step, max_step, softplus)
    )
