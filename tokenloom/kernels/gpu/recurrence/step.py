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
    max_step, positions, count, items, pending, records, draft_inputs,
    X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, MATRIX_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, WIDTH: tl.constexpr, DELTA: tl.constexpr,
    TILE_KEY: tl.constexpr, TILE_VALUE: tl.constexpr, TILE_SHARE: tl.constexpr,
    LANES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Run the convolution and the recurrence, and write the outputs as they are before the norm."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    RECORD: tl.constexpr = KEYS + HEADS * VALUE_DIM + HEADS
    head, rows, columns = owned_tile(VALUE_DIM, TILE_KEY, TILE_VALUE)
    is_row, is_column = rows < VALUE_DIM, columns < KEY_DIM
    cells, is_cell = matrix_cells(head, rows, columns, KEY_DIM, VALUE_DIM)
    outputs, queries = head * VALUE_DIM + rows, head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    # The values are convolved in a vector with a lane for each thread. In a shorter one, every
    # thread would repeat the work for all the rows of which it holds a part.
    lanes = tl.arange(0, LANES)
    first_row = tl.program_id(0) % tl.cdiv(VALUE_DIM, TILE_VALUE) * TILE_VALUE
    is_value = lanes < tl.minimum(VALUE_DIM - first_row, TILE_VALUE)
    keys, values = KEYS + queries, 2 * KEYS + head * VALUE_DIM + first_row + lanes
    share, is_share = owned_share(CHANNELS, TILE_SHARE)

    # A program lives for a few round trips to memory, so all loads are issued before any is used.
    # Addresses that were hoisted out of these loops would take more registers than the matrix.
    for item in tl.range(tl.program_id(1), tl.load(count), tl.num_programs(1), disable_licm=True):
        slot, first = tl.load(items + item * 4).to(tl.int64), tl.load(items + item * 4 + 1)
        tokens, first_record = tl.load(items + item * 4 + 2), tl.load(items + item * 4 + 3)
        start, ring = tl.load(positions + first), inputs + slot * INPUT_STRIDE
        matrix = tl.load(matrices + slot * MATRIX_STRIDE + cells, is_cell, 0)
        for offset in tl.range(tokens, disable_licm=True):
            position, token = start + offset, (first + offset).to(tl.int64)
            own, own_gates = x + token * X_STRIDE, gates + token * GATE_STRIDE + head
            log_decay, step_bias = tl.load(log_decays + head), tl.load(step_biases + head)
            q_terms, k_terms, v_terms = (), (), ()
            for age in tl.static_range(WIDTH - 1, -1, -1):
                if age == 0:  # A sequence's first token of the step needs nothing of x until here.
                    await_inputs(CHAINED)
                earlier = ring + (position + WIDTH - age) % WIDTH * CHANNELS
                source = tl.where(age <= offset, own - age * X_STRIDE, earlier)
                tap = conv + (WIDTH - 1 - age)
                q_terms += _input_and_tap(source, tap, queries, is_column, WIDTH)
                k_terms += _input_and_tap(source, tap, keys, is_column, WIDTH)
                v_terms += _input_and_tap(source, tap, values, is_value, WIDTH)
            a, kept = tl.load(own_gates), tl.load(own + share, is_share)
            if DELTA:
                b = tl.load(own_gates + HEADS).to(tl.float32)

            q = activate(_convolve(q_terms, position, WIDTH), conv_bias, queries, is_column)
            k = activate(_convolve(k_terms, position, WIDTH), conv_bias, keys, is_column)
            v = activate(_convolve(v_terms, position, WIDTH), conv_bias, values, is_value)
            v = tl.gather(v, tl.arange(0, TILE_VALUE), 0)
            step = step_size(a, step_bias, min_step, max_step)
            decay = tl.exp(decay_rate(log_decay) * step)
            matrix = tl.where(position > 0, matrix * decay, 0)
            if DELTA:
                q *= inverse_length(q, 0) * KEY_DIM**-0.5
                k *= inverse_length(k, 0)
                write = tl.sigmoid(b) * (v - tl.sum(matrix * k[None, :], 1))
            else:
                write = step * v
            matrix += write[:, None] * k[None, :]

            if offset == 0:
                tl.store(matrices + slot * MATRIX_STRIDE + cells, matrix, is_cell)
                tl.store(ring + position % WIDTH * CHANNELS + share, kept, is_share)
            else:
                tl.store(pending + slot * 2, first_record)
                tl.store(pending + slot * 2 + 1, start + 1)
                index = first_record + offset - 1
                tl.store(records + index * RECORD + queries, k, is_column)
                tl.store(records + index * RECORD + KEYS + outputs, write, is_row)
                tl.store(records + index * RECORD + KEYS + HEADS * VALUE_DIM + head, decay)
                tl.store(draft_inputs + index * CHANNELS + share, kept, is_share)

            output = tl.sum(matrix * q[None, :], 1)
            if skips is not None:
                output += tl.load(skips + head).to(tl.float32) * v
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
def _input_and_tap(source, tap, channels, is_channel, WIDTH: tl.constexpr):
    return tl.load(source + channels, is_channel, 0), tl.load(tap + channels * WIDTH, is_channel, 0)


@triton.jit
def _convolve(terms, position, WIDTH: tl.constexpr):
    """Sum the products of inputs and taps, which alternate in `terms` from the oldest on."""
    total = 0.0
    for index in tl.static_range(WIDTH):
        known = tl.where(WIDTH - 1 - index <= position, terms[2 * index].to(tl.float32), 0)
        total += known * terms[2 * index + 1].to(tl.float32)
    return total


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
def owned_share(CHANNELS: tl.constexpr, TILE_SHARE: tl.constexpr):
    """Return the channels whose convolution inputs this program keeps, and their mask."""
    share = tl.program_id(0) * TILE_SHARE + tl.arange(0, TILE_SHARE)
    return share, share < CHANNELS


@triton.jit
def copy_share(source, target, CHANNELS: tl.constexpr, TILE_SHARE: tl.constexpr):
    share, is_share = owned_share(CHANNELS, TILE_SHARE)
    tl.store(target + share, tl.load(source + share, is_share), is_share)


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
def decay_rate(log_decay):
    """Return the logarithm of a head's decay over a step of size 1."""
    return -tl.exp(log_decay.to(tl.float32))


@triton.jit
def step_size(a, step_bias, min_step, max_step):
    x = a.to(tl.float32) + step_bias.to(tl.float32)
    softplus = tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x)))
    return tl.where(
        softplus < min_step, min_step, tl.where(softplus > max_step, max_step, softplus)
    )
