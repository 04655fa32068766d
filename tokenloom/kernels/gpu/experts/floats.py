"""The experts' matmuls on weights that the tensor cores take as they are: 16-bit, and FP8.

FP8 weights have a scale for each row. The grouped matmul then takes its input in FP8 too, with a
scale for each token. The package's docstring has the layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom.kernels.data import (
    ExpertWeights,
    Norm,
    PackedMatrix,
    ScaledMatrix,
    values_and_scales,
)
from tokenloom.kernels.gpu import tiling
from tokenloom.kernels.gpu.device import Gpu, await_inputs
from tokenloom.kernels.gpu.linear.elementwise import swiglu

BAND = tl.constexpr(8)  # This many tiles run together, and so share an expert's weights in L2.


class Tiles(NamedTuple):
    """A step's pairs, grouped by expert. All are int32, with room for any routing."""

    used: Tensor  # [1]: the number of tiles that this routing makes
    experts: Tensor  # [tiles]
    pairs: Tensor  # [tiles, rows], padded with -1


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
    assert not isinstance(weights.up, PackedMatrix)
    assert not isinstance(weights.down, PackedMatrix)
    width, inner_size, active = hidden.shape[1], weights.inner_size, weights.router.active
    inner = hidden.new_empty(active, inner_size)
    up, down = tiling.expert_vectors(width, inner_size, active)
    gpu.chain(
        _vector_gate_up, (cdiv(2 * inner_size, up.outputs), active),
        hidden, norm.weight, *values_and_scales(weights.up), topk_ids, inner, norm.eps,
        WIDTH=inner_size, INPUTS=width, TILE_OUT=up.outputs, TILE_IN=up.inputs,
        SKIPS=weights.partial, num_warps=up.warps, num_stages=1,
    )  # fmt: skip
    gpu.chain(
        _vector_down, (cdiv(width, down.outputs),),
        inner, *values_and_scales(weights.down), topk_ids, topk_weights, hidden,
        eager=True, WIDTH=width, INPUTS=inner_size, ACTIVE=active, ADD=add,
        TILE_ACTIVE=next_power_of_2(active), TILE_OUT=down.outputs, TILE_IN=down.inputs,
        SKIPS=weights.partial, num_warps=down.warps, num_stages=1,
    )  # fmt: skip


def grouped_matmul(
    gpu: Gpu,
    x: Tensor | ScaledMatrix,
    weight: Tensor | ScaledMatrix,
    out: Tensor,
    tiles: Tiles,
    tile: tiling.ExpertTile,
    gated: bool,
) -> None:
    """Multiply each pair by its expert. `x` has one row for each token, or one for each pair."""
    (x, x_scales), (weight, scales) = values_and_scales(x), values_and_scales(weight)
    (max_tiles, rows), columns = tiles.pairs.shape, cdiv(out.shape[1] * (1 + gated), tile.outputs)
    gpu.chain(
        _grouped_matmul, (max_tiles * columns,), x, x_scales, weight, scales, out, *tiles,
        WIDTH=out.shape[1], INPUTS=x.shape[1], PAIRS_PER_ROW=len(out) // len(x), GATED=gated,
        COLUMNS=columns, TILE_ROWS=rows, TILE_OUT=tile.outputs, TILE_IN=tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _grouped_matmul(
    x, x_scales, weight, scales, out, tile_count, tile_experts, tile_pairs,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Multiply one tile of pairs by some of its expert's weight rows.

    `out` has one row for each pair. The grid covers the most tiles that any routing can produce.
    """
    tile, column = tile_and_column(COLUMNS)
    await_inputs(CHAINED)
    expert = tl.load(tile_experts + tile)
    pairs = tl.load(tile_pairs + tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    if tile < tl.load(tile_count):
        lanes = tl.arange(0, TILE_IN)[None, :]
        rows = x + (pairs // PAIRS_PER_ROW).to(tl.int64) * INPUTS + lanes
        outputs = weight_rows(expert, column, WIDTH, TILE_OUT, GATED)
        weights = weight + outputs[:, None] * INPUTS + lanes
        # Tensor cores need 64 rows on the left but only 8 on the right.
        if TILE_ROWS < 64:
            sums = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
        else:
            sums = tl.zeros((TILE_ROWS, TILE_OUT), tl.float32)
        for start in range(0, INPUTS, TILE_IN):
            # Padding is masked: if it read some real row, all programs would queue for that one.
            if INPUTS % TILE_IN == 0:
                x_tile, weight_tile = (
                    tl.load(rows + start, pairs >= 0, 0.0),
                    tl.load(weights + start),
                )
            else:
                x_tile = tl.load(rows + start, (pairs >= 0) & (lanes < INPUTS - start), 0.0)
                weight_tile = tl.load(weights + start, lanes < INPUTS - start, 0.0)
            if TILE_ROWS < 64:
                sums = tl.dot(weight_tile, tl.trans(x_tile), sums, input_precision="ieee")
            else:
                sums = tl.dot(x_tile, tl.trans(weight_tile), sums, input_precision="ieee")
        y = tl.trans(sums) if TILE_ROWS < 64 else sums
        if scales is not None:
            y *= tl.load(x_scales + pairs // PAIRS_PER_ROW, pairs >= 0)
            y *= tl.load(scales + outputs)[None, :]
        store_pairs(out, y, pairs, column, WIDTH, GATED)


@triton.jit
def _vector_gate_up(
    x, norm_weight, weight, scales, topk_ids, out, eps,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
    SKIPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Apply one token's RMSNorm, gate, up and SwiGLU. `out` has a row for each chosen expert."""
    column, choice, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE_IN)[None, :]
    await_inputs(CHAINED)
    expert = tl.load(topk_ids + choice)
    if SKIPS:
        if expert < 0:
            return
    rows = weight_rows(expert, column, WIDTH, TILE_OUT, True)
    weights = weight + rows[:, None] * INPUTS + lanes
    ahead = tl.load(weights, lanes < INPUTS, 0.0, eviction_policy="evict_first")
    sums = tl.zeros((TILE_OUT, TILE_IN), tl.float32)
    squares = tl.zeros((1, TILE_IN), tl.float32)
    for start in range(0, INPUTS, TILE_IN):
        current = ahead
        following = lanes < INPUTS - start - TILE_IN
        ahead = tl.load(weights + start + TILE_IN, following, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + start + lanes, lanes < INPUTS - start, 0.0).to(tl.float32)
        squares += inputs * inputs
        inputs *= tl.load(norm_weight + start + lanes, lanes < INPUTS - start, 0.0)
        sums += current.to(tl.float32) * inputs
    y = tl.sum(sums, 1)[None, :] * tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if scales is not None:
        y *= tl.load(scales + rows)[None, :]
    columns = column * (TILE_OUT // 2) + tl.arange(0, TILE_OUT // 2)[None, :]
    tl.store(out + choice * WIDTH + columns, apply_gate(y), columns < WIDTH)


@triton.jit
def _vector_down(
    x, weight, scales, topk_ids, topk_weights, out,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ACTIVE: tl.constexpr, ADD: tl.constexpr,
    TILE_ACTIVE: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, SKIPS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute some outputs of one token's down projection, summed over its chosen experts.

    The previous kernel must not be launched eagerly. The routing is then complete before this
    kernel starts, so it can load its first weights without waiting.
    """
    choices, lanes = tl.arange(0, TILE_ACTIVE)[:, None, None], tl.arange(0, TILE_IN)[None, None, :]
    columns = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    experts = tl.load(topk_ids + choices, choices < ACTIVE, 0, cache_modifier=".cg").to(tl.int64)
    topk_weight = tl.load(topk_weights + choices, choices < ACTIVE, 0.0, cache_modifier=".cg")
    rows = experts * WIDTH + tl.minimum(columns, WIDTH - 1)[None, :, None]
    weights, ends = weight + rows * INPUTS + lanes, tl.where(choices < ACTIVE, INPUTS, 0)
    if SKIPS:
        ends = tl.where(experts < 0, 0, ends)
    ahead = tl.load(weights, lanes < ends, 0.0, eviction_policy="evict_first")
    if scales is not None:
        topk_weight *= tl.load(scales + rows, ends > 0, 0.0)
    await_inputs(CHAINED)
    sums = tl.zeros((TILE_ACTIVE, TILE_OUT, TILE_IN), tl.float32)
    for start in range(0, INPUTS, TILE_IN):
        current = ahead
        following = lanes < ends - start - TILE_IN
        ahead = tl.load(weights + start + TILE_IN, following, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + choices * INPUTS + start + lanes, lanes < ends - start, 0.0)
        sums += current.to(tl.float32) * (inputs.to(tl.float32) * topk_weight)
    y = tl.sum(tl.sum(sums, 2), 0)
    if ADD:
        y += tl.load(out + columns, columns < WIDTH)
    tl.store(out + columns, y, columns < WIDTH)


@triton.jit
def tile_and_column(COLUMNS: tl.constexpr):
    """Return this program's tile of pairs, and which of the COLUMNS tiles of weights it takes."""
    program = tl.program_id(0)
    return program // (BAND * COLUMNS) * BAND + program % BAND, program // BAND % COLUMNS


@triton.jit
def store_pairs(out, y, pairs, column, WIDTH: tl.constexpr, GATED: tl.constexpr):
    """Write a tile's sums to the rows of its pairs, after SwiGLU if they are gate and up."""
    result = apply_gate(y) if GATED else y
    columns = column * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    inside = (pairs >= 0) & (columns < WIDTH)
    tl.store(out + pairs.to(tl.int64) * WIDTH + columns, result, inside)


@triton.jit
def weight_rows(expert, column, WIDTH: tl.constexpr, TILE: tl.constexpr, GATED: tl.constexpr):
    """Return a tile's weight rows, alternating gate and up. Past the edge, the last row repeats."""
    lanes, first = column * TILE + tl.arange(0, TILE), expert.to(tl.int64) * WIDTH
    if GATED:
        rows = 2 * first + tl.minimum(lanes // 2, WIDTH - 1) + lanes % 2 * WIDTH
    else:
        rows = first + tl.minimum(lanes, WIDTH - 1)
    return rows


@triton.jit
def apply_gate(y):
    """Apply SwiGLU to columns that alternate between gate and up."""
    gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    return swiglu(gate, up)
