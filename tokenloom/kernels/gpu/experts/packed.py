"""The experts' matmuls on a `PackedMatrix`, whose codes they dequantize in registers.

With few tokens they are bound by reading and decoding the codes, and with many by the tensor cores.
Where its inputs may be rounded, block-scaled FP8 goes to the tensor cores as it is stored.
For act-order, a stack's `order` is [experts, inputs], or [inputs] if all experts share it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom.kernels.data import (
    FP8,
    FP8_MAX,
    MIN_ABSMAX,
    PACKED_BLOCK,
    Encoding,
    ExpertWeights,
    Matrix,
    Norm,
    PackedMatrix,
)
from tokenloom.kernels.gpu import tiling
from tokenloom.kernels.gpu.device import Gpu, await_inputs, prefetch
from tokenloom.kernels.gpu.experts import floats
from tokenloom.kernels.gpu.experts.floats import (
    apply_gate,
    store_pairs,
    tile_and_column,
    weight_rows,
)
from tokenloom.kernels.gpu.linear.unpack import (
    BLOCK,
    decode_plane,
    fills_blocks,
    layout,
    load_block_scales,
    load_groups,
    load_scales,
    multiply_tile,
    operands,
    planes,
    row_words,
)

_FP8_MAX, _MIN_ABSMAX = tl.constexpr(FP8_MAX), tl.constexpr(MIN_ABSMAX)
_RUN = tl.constexpr(8)  # The words that a thread loads at once. They must not span two groups.


def rounds_inputs(gpu: Gpu, weight: PackedMatrix) -> bool:
    """Return whether the grouped matmul runs on FP8 tensor cores, with its input in FP8."""
    by_block = weight.encoding is Encoding.E4M3 and weight.group == PACKED_BLOCK
    plain = weight.scales.itemsize > 1 and weight.row_scales is None and weight.order is None
    return gpu.hardware.hopper and weight.fp8_inputs and by_block and plain


def has_vector_kernel(weight: Matrix) -> bool:
    """Return whether one token can run without the grouped matmul."""
    if not isinstance(weight, PackedMatrix):
        return True
    return weight.order is None and layout(weight)["GROUP"] % _RUN.value == 0


def one_token(
    gpu: Gpu,
    hidden: Tensor,
    norm: Norm,
    weights: ExpertWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    add: bool,
) -> None:
    """Run the experts that one token has chosen. Its input is never rounded to FP8."""
    assert isinstance(weights.up, PackedMatrix)
    assert isinstance(weights.down, PackedMatrix)
    width, inner_size, active = hidden.shape[1], weights.inner_size, weights.router.active
    inner = hidden.new_empty(active, inner_size)
    up, down = tiling.packed_expert_vectors(width, inner_size, active)
    gpu.chain(
        _packed_vector_gate_up, (cdiv(2 * inner_size, up.outputs), active),
        hidden, norm.weight, *operands(weights.up), weights.up.row_scales,
        topk_ids, inner, norm.eps,
        WIDTH=inner_size, **layout(weights.up), TILE_OUT=up.outputs,
        TILE_IN=up.inputs, num_warps=up.warps, num_stages=1,
    )  # fmt: skip
    gpu.chain(
        _packed_vector_down, (cdiv(width, down.outputs),),
        inner, *operands(weights.down), weights.down.row_scales, topk_ids, topk_weights, hidden,
        eager=True, WIDTH=width, **layout(weights.down), ACTIVE=active, ADD=add,
        TILE_ACTIVE=next_power_of_2(active), TILE_OUT=down.outputs, TILE_IN=down.inputs,
        num_warps=down.warps, num_stages=1,
    )  # fmt: skip


def grouped_matmul(
    gpu: Gpu,
    x: Tensor,
    weight: PackedMatrix,
    out: Tensor,
    topk_ids: Tensor,
    tiles: floats.Tiles,
    tile: tiling.ExpertTile,
    gated: bool,
) -> None:
    """Multiply each pair by its expert. `x` has one row for each token, or one for each pair."""
    (max_tiles, rows), columns = tiles.pairs.shape, cdiv(out.shape[1] * (1 + gated), tile.outputs)
    # A step takes a number of blocks that divides a row's, so that none multiplies only padding.
    blocks = cdiv(weight.inputs, PACKED_BLOCK)
    step = max(n for n in range(1, tile.inputs // PACKED_BLOCK + 1) if blocks % n == 0)
    if rounds_inputs(gpu, weight):
        gpu.chain(
            _block_fp8_matmul, (max_tiles * columns,),
            *_in_fp8_blocks(gpu, x), weight.words.view(FP8), weight.scales, out, *tiles,
            WIDTH=out.shape[1], BLOCKS=blocks, PAIRS_PER_ROW=len(out) // len(x), GATED=gated,
            COLUMNS=columns, TILE_ROWS=rows, TILE_OUT=tile.outputs, TILE_IN=step * PACKED_BLOCK,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return
    if weight.order is not None:
        x = _in_stored_order(gpu, x, weight.order, topk_ids)
    gpu.chain(
        _packed_grouped_matmul, (max_tiles * columns,),
        x, *operands(weight), weight.row_scales, out, *tiles,
        WIDTH=out.shape[1], **layout(weight), PAIRS_PER_ROW=len(out) // len(x),
        GATED=gated,
        COLUMNS=columns, TILE_ROWS=rows, TILE_OUT=tile.outputs, TILE_IN=step * PACKED_BLOCK,
        STAGES=tile.stages, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _in_fp8_blocks(gpu: Gpu, x: Tensor) -> tuple[Tensor, Tensor]:
    """Round `x` to FP8 with a scale for each block, padded and ordered as the weights are."""
    blocks = cdiv(x.shape[1], PACKED_BLOCK)
    values = x.new_empty(len(x), blocks * PACKED_BLOCK, dtype=FP8)
    scales = x.new_empty(len(x), blocks, dtype=torch.float32)
    gpu.chain(
        _round_blocks, (len(x), cdiv(blocks, 16)), x, values, scales,
        eager=True, INPUTS=x.shape[1], BLOCKS=blocks, TILE=16,
    )  # fmt: skip
    return values, scales


def _in_stored_order(gpu: Gpu, x: Tensor, order: Tensor, topk_ids: Tensor) -> Tensor:
    """Return a row for each pair, with its inputs in the order of its expert's codes."""
    out = x.new_empty(topk_ids.numel(), x.shape[1])
    gpu.chain(
        _reorder_inputs, (len(out), cdiv(x.shape[1], 1024)), x, order, topk_ids, out,
        eager=True, INPUTS=x.shape[1], PAIRS_PER_ROW=len(out) // len(x),
        BY_EXPERT=order.dim() == 2, TILE=1024,
    )  # fmt: skip
    return out


@triton.jit
def _round_blocks(
    x, values, scales,
    INPUTS: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Quantize TILE blocks of one row, and interleave the two planes of each."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    lanes = blocks * BLOCK + tl.arange(0, BLOCK // 2)[None, :]
    await_inputs(CHAINED)
    low = tl.load(x + row * INPUTS + lanes, lanes < INPUTS, 0.0)
    high = tl.load(x + row * INPUTS + lanes + BLOCK // 2, lanes + BLOCK // 2 < INPUTS, 0.0)
    block = tl.interleave(low, high).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(block), 1, keep_dims=True), _MIN_ABSMAX) / _FP8_MAX
    at = row * BLOCKS + blocks
    tl.store(scales + at, scale, blocks < BLOCKS)
    cells = values + at * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(cells, block * (1 / scale), blocks < BLOCKS)


@triton.jit
def _reorder_inputs(
    x, order, topk_ids, out,
    INPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, BY_EXPERT: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Gather TILE inputs of one pair."""
    pair, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(CHAINED)
    if BY_EXPERT:
        order += tl.maximum(tl.load(topk_ids + pair), 0) * INPUTS
    sources = tl.load(order + lanes, lanes < INPUTS, 0)
    inputs = tl.load(x + pair // PAIRS_PER_ROW * INPUTS + sources)
    tl.store(out + pair * INPUTS + lanes, inputs, lanes < INPUTS)


@triton.jit
def _block_fp8_matmul(
    x, x_scales, weight, scales, out, tile_count, tile_experts, tile_pairs,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Multiply one tile of pairs in FP8, and scale each block's sums in float32."""
    STEP: tl.constexpr = TILE_IN // BLOCK
    tile, column = tile_and_column(COLUMNS)
    await_inputs(CHAINED)
    expert = tl.load(tile_experts + tile)
    pairs = tl.load(tile_pairs + tile * TILE_ROWS + tl.arange(0, TILE_ROWS))
    if tile < tl.load(tile_count):
        rows, lanes = weight_rows(expert, column, WIDTH, TILE_OUT, GATED), tl.arange(0, BLOCK)
        if CHAINED:  # Otherwise, every few steps would wait for scales from memory.
            for line in tl.static_range(0, BLOCKS, 32):
                prefetch(scales + rows * BLOCKS + line)
        sources = (tl.maximum(pairs, 0) // PAIRS_PER_ROW).to(tl.int64)
        inputs = x + sources[:, None] * (BLOCKS * BLOCK) + lanes[None, :]
        weights = weight + rows[:, None] * (BLOCKS * BLOCK) + lanes[None, :]
        sums = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
        for step in range(BLOCKS // STEP):
            for offset in tl.static_range(STEP):
                block = step * STEP + offset
                by_output = tl.load(scales + rows * BLOCKS + block)
                by_token = tl.load(x_scales + sources * BLOCKS + block)
                x_tile = tl.load(inputs + block * BLOCK, pairs[:, None] >= 0, 0.0)
                products = tl.dot(tl.load(weights + block * BLOCK), tl.trans(x_tile))
                sums += products * by_output[:, None] * by_token[None, :]
        store_pairs(out, tl.trans(sums), pairs[:, None], column, WIDTH, GATED)


@triton.jit
def _packed_grouped_matmul(
    x, words, scales, zeros, row_scales, out, tile_count, tile_experts, tile_pairs,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ENCODING: tl.constexpr,
    GROUP: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
    STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Multiply one tile of pairs by some of its expert's weight rows."""
    tile, column = tile_and_column(COLUMNS)
    await_inputs(CHAINED)
    if tile < tl.load(tile_count):
        # Padding reads a row of this tile: if all read one row, all programs would queue for it.
        pairs = tl.load(tile_pairs + tile * TILE_ROWS + tl.arange(0, TILE_ROWS))
        sources = tl.where(pairs < 0, tl.load(tile_pairs + tile * TILE_ROWS), pairs)
        x_rows = x + (sources // PAIRS_PER_ROW).to(tl.int64) * INPUTS
        rows = weight_rows(tl.load(tile_experts + tile), column, WIDTH, TILE_OUT, GATED)
        sums = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
        ahead = load_block_scales(scales, rows, 0, INPUTS, GROUP, TILE_IN)
        for step in tl.range((INPUTS + TILE_IN - 1) // TILE_IN, num_stages=STAGES):
            start, own_scales = step * TILE_IN, ahead
            ahead = load_block_scales(scales, rows, start + TILE_IN, INPUTS, GROUP, TILE_IN)
            sums = multiply_tile(
                sums, x_rows, words, scales, zeros, rows, start,
                INPUTS, GROUP, ENCODING, TILE_IN, own_scales,
            )  # fmt: skip
        if row_scales is not None:
            sums *= tl.load(row_scales + rows)[:, None]
        store_pairs(out, tl.trans(sums), pairs[:, None], column, WIDTH, GATED)


@triton.jit
def _packed_vector_gate_up(
    x, norm_weight, words, scales, zeros, row_scales, topk_ids, out, eps,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ENCODING: tl.constexpr,
    GROUP: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Apply one token's RMSNorm, gate, up and SwiGLU. `out` has a row for each chosen expert."""
    column, choice = tl.program_id(0), tl.program_id(1)
    await_inputs(CHAINED)
    expert = tl.load(topk_ids + choice)
    if expert >= 0:
        rows = weight_rows(expert, column, WIDTH, TILE_OUT, True)
        sums, squares = _multiply_vectors(
            x, norm_weight, words, scales, zeros, rows[None, :, None], None,
            INPUTS, ENCODING, GROUP, TILE_IN, 0,
        )  # fmt: skip
        y = sums * tl.rsqrt(squares / INPUTS + eps)
        if row_scales is not None:
            y *= tl.load(row_scales + rows)[None, :]
        columns = column * (TILE_OUT // 2) + tl.arange(0, TILE_OUT // 2)[None, :]
        tl.store(out + choice * WIDTH + columns, apply_gate(y), columns < WIDTH)


@triton.jit
def _packed_vector_down(
    x, words, scales, zeros, row_scales, topk_ids, topk_weights, out,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ENCODING: tl.constexpr,
    GROUP: tl.constexpr, ACTIVE: tl.constexpr, ADD: tl.constexpr, TILE_ACTIVE: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute some outputs of one token's down projection, summed over its chosen experts.

    The previous kernel must not be launched eagerly. The routing is then complete before this
    kernel starts, so it can load its first weights without waiting.
    """
    choices = tl.arange(0, TILE_ACTIVE)[:, None]
    columns = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    experts = tl.load(topk_ids + choices, choices < ACTIVE, -1, cache_modifier=".cg").to(tl.int64)
    factors = tl.load(topk_weights + choices, choices < ACTIVE, 0.0, cache_modifier=".cg")
    rows = tl.maximum(experts, 0) * WIDTH + tl.minimum(columns, WIDTH - 1)[None, :]
    if row_scales is not None:
        factors *= tl.load(row_scales + rows)
    sums, _ = _multiply_vectors(
        x + choices[:, :, None] * INPUTS, None, words, scales, zeros, rows[:, :, None],
        experts[:, :, None] >= 0, INPUTS, ENCODING, GROUP, TILE_IN, CHAINED,
    )  # fmt: skip
    y = tl.sum(sums * factors, 0)
    if ADD:
        y += tl.load(out + columns, columns < WIDTH)
    tl.store(out + columns, y, columns < WIDTH)


@triton.jit
def _multiply_vectors(
    x, norm_weight, words, scales, zeros, rows, held,
    INPUTS: tl.constexpr, ENCODING: tl.constexpr, GROUP: tl.constexpr,
    TILE_IN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Return each expert's rows times its vector, as [experts, rows], and the sum of the squares.

    Tensors are [experts, rows, words]. Experts that are not `held` give 0. It waits
    for the previous kernel once its first weights are on their way.
    """
    PLANE: tl.constexpr = BLOCK // planes(ENCODING)
    WORDS: tl.constexpr = row_words(INPUTS, ENCODING)
    STEP: tl.constexpr = TILE_IN // planes(ENCODING)
    MIDDLE: tl.constexpr = 1 << 16 // planes(ENCODING) - 1  # the default zero point
    lanes = tl.arange(0, STEP)[None, None, :]
    runs = tl.arange(0, STEP // _RUN)[None, None, :] * _RUN
    word_end, input_end = WORDS, INPUTS
    if held is not None:
        word_end, input_end = tl.where(held, WORDS, 0), tl.where(held, INPUTS, 0)
    words += rows * WORDS + lanes
    ahead = tl.load(words, lanes < word_end, 0, eviction_policy="evict_first")
    await_inputs(CHAINED)
    sums = tl.zeros((rows.shape[0], rows.shape[1], STEP // _RUN), tl.float32)
    squares = tl.zeros((1, 1, STEP), tl.float32)
    for step in range((WORDS + STEP - 1) // STEP):
        stored, following = ahead, (step + 1) * STEP
        inside = lanes < word_end - following
        ahead = tl.load(words + following, inside, 0, eviction_policy="evict_first")
        for plane in tl.static_range(planes(ENCODING)):
            start = step * TILE_IN + plane * PLANE
            if not fills_blocks(GROUP) or plane == 0:
                firsts = start + runs // PLANE * BLOCK + runs % PLANE
                scale = load_scales(scales, rows, firsts, INPUTS, GROUP)
                if zeros is not None:
                    zero = load_groups(zeros, rows, firsts, INPUTS, GROUP).to(tl.float32)
            at = start + lanes // PLANE * BLOCK + lanes % PLANE
            at = tl.max_contiguous(tl.multiple_of(at, [1, 1, PLANE]), [1, 1, PLANE])
            inputs = tl.load(x + at, at < input_end, 0.0).to(tl.float32)
            if norm_weight is not None:
                squares += inputs * inputs
                inputs *= tl.load(norm_weight + at, at < input_end, 0.0)
            products = _sum_runs(decode_plane(stored, MIDDLE, plane, ENCODING) * inputs)
            if zeros is not None:
                products += (MIDDLE - zero) * _sum_runs(inputs)
            sums += products * scale
    return tl.sum(sums, 2), tl.sum(squares)


@triton.jit
def _sum_runs(x):
    """Sum each run of the last axis, which one thread holds."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // _RUN, _RUN)), 3)
