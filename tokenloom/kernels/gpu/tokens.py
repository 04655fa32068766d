"""Kernels on the token history: a step's inputs, embeddings, forks and speculative drafts.

`history` is int32 [slots, HISTORY]. All but the fork are bound by latency.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.codes import UNUSED_SAMPLE
from tokenloom.kernels.data import History, SampleRows, Tokens
from tokenloom.kernels.gpu.device import Gpu

_UNUSED = tl.constexpr(UNUSED_SAMPLE)
_LANES = tl.constexpr(128)  # This exceeds the number of drafts that a sequence can have.
_MAX_POSITIONS = tl.constexpr(1 << 26)  # This exceeds the length of any sequence.


def gather_tokens(
    gpu: Gpu,
    sequences: Tensor,
    shifts: Tensor,
    history: History,
    tokens: Tokens,
    sample_rows: SampleRows,
) -> None:
    """Implement `Kernels.gather_tokens`."""
    gpu.launch(
        _gather_tokens, (sequences.shape[0],),
        sequences, shifts, history.tokens, history.lengths, tokens.ids, tokens.slots,
        tokens.cache_positions, tokens.positions,
        sample_rows.rows, sample_rows.slots, sample_rows.positions,
        HISTORY=history.tokens.stride(0), TILE=512,
    )  # fmt: skip


@triton.jit
def _gather_tokens(
    sequences, shifts, history, lengths, ids, slots, cache_positions, positions,
    sample_rows, sample_slots, sample_positions,
    HISTORY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Copy one sequence's next tokens from the history into the step's inputs."""
    sequence = sequences + tl.program_id(0) * 5
    slot, first, count = tl.load(sequence), tl.load(sequence + 1), tl.load(sequence + 2)
    first_sample, sample_count = tl.load(sequence + 3), tl.load(sequence + 4)
    length = tl.load(lengths + slot)
    for start in range(0, count, TILE):
        offsets = start + tl.arange(0, TILE)
        inside = offsets < count
        found = tl.load(history + slot.to(tl.int64) * HISTORY + length + offsets, inside)
        tl.store(ids + first + offsets, found, inside)
        tl.store(slots + first + offsets, slot, inside)
        tl.store(cache_positions + first + offsets, length + offsets, inside)
        shift = tl.load(shifts + first + offsets, inside)
        tl.store(positions + first + offsets, length + offsets + shift, inside)
        tl.store(shifts + first + offsets, 0, inside & (shift != 0))
        sample = offsets - (count - sample_count)
        sampled = inside & (sample >= 0)
        tl.store(sample_rows + first_sample + sample, first + offsets, sampled)
        tl.store(sample_slots + first_sample + sample, slot, sampled)
        tl.store(sample_positions + first_sample + sample, length + offsets + 1, sampled)
    tl.debug_barrier()
    tl.store(lengths + slot, length + count, count > 0)


def embed(gpu: Gpu, ids: Tensor, weight: Tensor, first: int, vocab_size: int, out: Tensor) -> None:
    """Implement `Kernels.embed`."""
    rows, width = weight.shape
    gpu.launch(
        _embed, (len(ids),), ids, weight, out,
        FIRST=first, ROWS=rows, VOCAB=vocab_size, WIDTH=width, TILE=triton.next_power_of_2(width),
    )  # fmt: skip


@triton.jit
def _embed(
    ids, weight, out, FIRST: tl.constexpr, ROWS: tl.constexpr, VOCAB: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Copy one token's embedding."""
    token = tl.program_id(0).to(tl.int64)
    row, columns = tl.load(ids + token).to(tl.int64) - FIRST, tl.arange(0, TILE)
    held = (row >= 0) & (row < ROWS) & (row < VOCAB - FIRST)
    found = tl.load(weight + row * WIDTH + columns, columns < tl.where(held, WIDTH, 0), 0.0)
    if FIRST > 0 or row < VOCAB:
        tl.store(out + token * WIDTH + columns, found, columns < WIDTH)


def fork_sequences(
    gpu: Gpu,
    slots: Tensor,
    sources: Tensor,
    history: History,
    kv: Tensor,
    table: Tensor,
    uniform: bool,
) -> None:
    """Implement `Kernels.fork_sequences`."""
    layers, _, blocks, heads, block_size, dim = kv.shape
    gpu.launch(
        _fork_sequences, (len(slots), 1 + 2 * layers),
        slots, sources, history.tokens, history.lengths, kv, table, blocks,
        HISTORY=history.tokens.stride(0), TABLE=table.stride(0), HEADS=heads, BLOCK=block_size,
        DIM=dim, UNIFORM=uniform, TILE=4096,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["blocks"], do_not_specialize_on_alignment=["slots", "sources", "table"]
)
def _fork_sequences(
    slots, sources, history, lengths, kv, table, blocks,
    HISTORY: tl.constexpr, TABLE: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
    DIM: tl.constexpr, UNIFORM: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Fork one sequence. Bound by copying its last, partly filled KV block.

    Plane 0 of the grid copies the tokens and the block table. Each other plane copies one layer's
    keys or values.
    """
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    source = tl.load(sources + tl.program_id(0)).to(tl.int64)
    if slot == source:
        return
    length, plane = tl.load(lengths + slot), tl.program_id(1)
    if plane == 0:
        _copy(history + slot * HISTORY, history + source * HISTORY, length, TILE)
        _copy(table + slot * TABLE, table + source * TABLE, length // BLOCK, TILE)
    else:
        first = (plane - 1).to(tl.int64) * blocks
        target_block = first + tl.load(table + slot * TABLE + length // BLOCK)
        source_block = first + tl.load(table + source * TABLE + length // BLOCK)
        tokens = length % BLOCK if UNIFORM else tl.where(length % BLOCK > 0, BLOCK, 0)
        for head in range(HEADS):
            cells = kv + head * (BLOCK * DIM)
            size: tl.constexpr = HEADS * BLOCK * DIM
            _copy(cells + target_block * size, cells + source_block * size, tokens * DIM, TILE)


@triton.jit
def _copy(target, source, count, TILE: tl.constexpr):
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


def propose_ngrams(
    gpu: Gpu, slots: Tensor, depths: Tensor, history: History, ngram: int, vocab_size: int
) -> None:
    """Implement `Kernels.propose_ngrams`."""
    gpu.launch(
        _propose_ngrams, (len(slots),), slots, depths, history.tokens, history.lengths,
        HISTORY=history.tokens.stride(0), NGRAM=ngram, VOCAB=vocab_size, TILE=4096, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["slots", "depths"])
def _propose_ngrams(
    slots, depths, history, lengths,
    HISTORY: tl.constexpr, NGRAM: tl.constexpr, VOCAB: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Scan one sequence for the best match of its last tokens, and copy what followed it."""
    slot, depth = tl.load(slots + tl.program_id(0)), tl.load(depths + tl.program_id(0))
    past, root = history + slot.to(tl.int64) * HISTORY, tl.load(lengths + slot)
    best = tl.zeros((TILE,), tl.int32)
    for start in range(0, root, TILE):
        positions = start + tl.arange(0, TILE)
        matching, scores = positions < root, positions
        for back in tl.static_range(NGRAM):
            own = tl.load(past + tl.maximum(root - back, 0))
            matching &= (
                tl.load(past + positions - back, (positions >= back) & (positions < root), -1)
                == own
            )
            scores += tl.where(matching, _MAX_POSITIONS, 0)
        best = tl.maximum(best, tl.where(positions < root, scores, 0))
    found, ahead = tl.max(best) % _MAX_POSITIONS, tl.arange(0, _LANES)
    drafts = tl.load(past + found + 1 + ahead % tl.maximum(root - found, 1), ahead < depth)
    tl.store(past + root + 1 + ahead, tl.minimum(drafts, VOCAB - 1), ahead < depth)


def start_drafts(
    gpu: Gpu, plan: Tensor, history: History, cache_positions: Tensor, states: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor]:
    """Implement `Kernels.start_drafts`."""
    count, width = plan.shape[1], states.shape[1]
    gathered, out = states.new_empty(count, width), plan.new_empty(1 + 2 * len(ends), _row(count))
    gpu.launch(
        _start_drafts, (count,),
        plan, history.tokens, history.lengths, cache_positions, states, ends, gathered, out,
        len(ends), out.stride(0), PLAN=plan.stride(0), HISTORY=history.tokens.stride(0),
        ENDS=ends.stride(0), WIDTH=width, TILE=triton.next_power_of_2(width),
    )  # fmt: skip
    return gathered, out[:, :count]


def _row(count: int) -> int:
    """Round a number of int32 values up to whole 16 bytes, so each row needs the same kernels."""
    return count + -count % 4


@triton.jit(do_not_specialize=["levels", "stride"])
def _start_drafts(
    plan, history, lengths, cache_positions, states, ends, gathered, out, levels, stride,
    PLAN: tl.constexpr, HISTORY: tl.constexpr, ENDS: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """Gather one sequence's inputs."""
    sequence, level, columns = tl.program_id(0), tl.arange(0, _LANES), tl.arange(0, TILE)
    slot, first = tl.load(plan + sequence), tl.load(plan + PLAN + sequence)
    depth = tl.load(plan + 2 * PLAN + sequence)
    root = tl.load(lengths + slot, depth > 0, 1)
    row = first + root - 1 - tl.load(cache_positions + first, depth > 0, 0)
    state = tl.load(states + row.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(gathered + sequence * WIDTH + columns, state, columns < WIDTH)
    tl.store(out + sequence, tl.load(history + slot.to(tl.int64) * HISTORY + root))
    cells, target = out + (1 + level) * stride + sequence, root + 1 + level
    tl.store(cells, root - 1 + tl.minimum(level, depth), level < levels)
    tl.store(cells + levels * stride, tl.where(level < depth, target, -1), level < levels)
    tl.store(ends + level * ENDS + slot, target, level < tl.minimum(depth, levels))


def accept_drafts(gpu: Gpu, sequences: Tensor, tokens: Tensor, history: History) -> None:
    """Implement `Kernels.accept_drafts`."""
    gpu.launch(
        _accept_drafts, (len(sequences),), sequences, tokens, history.tokens, history.lengths,
        HISTORY=history.tokens.stride(0), num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _accept_drafts(sequences, tokens, history, lengths, HISTORY: tl.constexpr):
    """Find one sequence's first rejected draft, and cut its history back to there."""
    sequence = sequences + tl.program_id(0) * 5
    slot, own, sample_count = (
        tl.load(sequence),
        tokens + tl.load(sequence + 3),
        tl.load(sequence + 4),
    )
    if sample_count > 0:
        start, lanes = tl.load(lengths + slot) - sample_count + 1, tl.arange(0, _LANES)
        drafts = history + slot.to(tl.int64) * HISTORY + start
        sampled = tl.load(own + lanes, lanes < sample_count)
        matches = (sampled == tl.load(drafts + lanes, lanes < sample_count - 1)) & (
            lanes < sample_count - 1
        )
        accepted = tl.min(tl.where(matches, _LANES, lanes))
        tl.store(drafts + lanes, tl.maximum(sampled, 0), lanes == accepted)
        tl.store(own + lanes, _UNUSED, (lanes > accepted) & (lanes < sample_count))
        tl.store(lengths + slot, start + accepted)
