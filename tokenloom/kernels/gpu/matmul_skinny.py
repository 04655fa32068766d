"""Matrix products of one or a few rows, with bias, activation and residual in the same pass.

Weights are [outputs, inputs]. Reading them once bounds the speed, and they do not depend on the
kernel before, so both kernels ask for their first weights before waiting for their input. Weights
in FP8 come with `scales`. One row meets them as it is; several must be in FP8 too.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.data import Activation, Norm, Scaled
from tokenloom.kernels.gpu.device import Gpu, arrives_last, await_inputs, prefetch
from tokenloom.kernels.gpu.elementwise import GEGLU, SWIGLU, curve
from tokenloom.kernels.gpu.tiling import SkinnyTile, VectorTile


@triton.jit
def _weight_rows(tile, width, TILE: tl.constexpr, ACTIVATION: tl.constexpr):
    """Gate and up rows alternate, so a tile holds both. Past the edge the last row repeats."""
    lanes = tile * TILE + tl.arange(0, TILE)
    if ACTIVATION == SWIGLU or ACTIVATION == GEGLU:  # noqa: SIM109
        rows = tl.minimum(lanes // 2, width - 1) + lanes % 2 * width
    else:
        rows = tl.minimum(lanes, width - 1)
    return rows.to(tl.int64)


@triton.jit
def _finish(
    y, tile, weight_rows, bias, out, rows, width, ACTIVATION: tl.constexpr, ADD: tl.constexpr
):
    """`y` is float32 [rows, the tile's weight rows]."""
    if bias is not None:
        y += tl.load(bias + weight_rows)[None, :]
    if ACTIVATION == SWIGLU or ACTIVATION == GEGLU:  # noqa: SIM109
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = curve(gate, ACTIVATION) * up
    else:
        result = curve(y, ACTIVATION)
    row = tl.arange(0, result.shape[0])[:, None]
    column = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    inside = (row < rows) & (column < width)
    if ADD:
        result += tl.load(out + row * width + column, inside)
    tl.store(out + row * width + column, result, inside)


@triton.jit
def _vector_matmul(
    x, weight, scales, bias, gain, out, eps, width,
    INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    # Unrolled for FP8, whose bytes a loop would carry in a register each.
    UNROLL: tl.constexpr = None if scales is None else (INPUTS + TILE_IN - 1) // TILE_IN
    tile = tl.program_id(0)
    weight_rows = _weight_rows(tile, width, TILE_OUT, ACTIVATION)
    lanes = tl.arange(0, TILE_IN)[None, :]
    weights = weight + weight_rows[:, None] * INPUTS + lanes
    ahead = tl.load(weights, lanes < INPUTS, 0.0, eviction_policy="evict_first")
    if scales is not None:
        by_output = tl.load(scales + weight_rows)[None, :]
    await_inputs(CHAINED)
    sums = tl.zeros((TILE_OUT, TILE_IN), tl.float32)
    squares = tl.zeros((1, TILE_IN), tl.float32)
    for start in tl.range(0, INPUTS, TILE_IN, loop_unroll_factor=UNROLL):
        current = ahead
        following = lanes < INPUTS - start - TILE_IN
        ahead = tl.load(weights + start + TILE_IN, following, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + start + lanes, lanes < INPUTS - start, 0.0).to(tl.float32)
        if gain is not None:
            squares += inputs * inputs
            inputs *= tl.load(gain + start + lanes, lanes < INPUTS - start, 0.0)
        sums += current.to(tl.float32) * inputs
    y = tl.sum(sums, 1)[None, :]
    if scales is not None:
        y *= by_output
    if gain is not None:  # the norm's scale is one number, so it can follow the product
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    _finish(y, tile, weight_rows, bias, out, 1, width, ACTIVATION, ADD)


@triton.jit(do_not_specialize=["rows", "splits"])
def _skinny_matmul(
    x, x_scales, weight, scales, bias, out, partials, counters, rows, width, inputs, share, splits,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr, PREFETCH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0), tl.program_id(1)
    first, end = split * share, tl.minimum((split + 1) * share, inputs)
    weight_rows = _weight_rows(tile, width, TILE_OUT, ACTIVATION)
    weights = weight + weight_rows[:, None] * inputs
    if CHAINED and PREFETCH > 0:
        line: tl.constexpr = 64 if scales is None else 128
        prefetch(weights + tl.minimum(first + tl.arange(0, PREFETCH) * line, end - 1)[None, :])
    if scales is not None:
        by_output = tl.load(scales + weight_rows)[:, None]
    await_inputs(CHAINED)
    # The weights go on the left: the matrix unit wants 64 rows there but only 8 on the right.
    row = tl.arange(0, TILE_ROWS)
    if scales is not None:
        by_row = tl.load(x_scales + row, row < rows, 0.0)[None, :]
    sums = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
    for start in range(first, end, TILE_IN):
        lanes = start + tl.arange(0, TILE_IN)[None, :]
        left = tl.load(weights + lanes, lanes < end, 0.0, eviction_policy="evict_first")
        right = tl.load(
            x + row[:, None] * inputs + lanes, (row[:, None] < rows) & (lanes < end), 0.0
        )
        sums = tl.dot(left, tl.trans(right), sums)
    if scales is not None:
        sums *= by_output * by_row
    y = tl.trans(sums)
    if partials is None:
        _finish(y, tile, weight_rows, bias, out, rows, width, ACTIVATION, ADD)
    else:
        size: tl.constexpr = TILE_ROWS * TILE_OUT
        cells = partials + tile * splits * size + row[:, None] * TILE_OUT + tl.arange(0, TILE_OUT)
        tl.store(cells + split * size, y, row[:, None] < rows)
        if arrives_last(counters + tile, splits):
            total = tl.zeros((TILE_ROWS, TILE_OUT), tl.float32)
            for batch in range(0, splits, 4):  # in a fixed order, so results repeat
                for part in tl.static_range(4):
                    present = row[:, None] < tl.where(batch + part < splits, rows, 0)
                    source = cells + (batch + part) * size
                    total += tl.load(source, present, 0.0, cache_modifier=".cg")
            _finish(total, tile, weight_rows, bias, out, rows, width, ACTIVATION, ADD)


def _parts(matrix: Tensor | Scaled) -> tuple[Tensor, Tensor | None]:
    return (matrix.values, matrix.scales) if isinstance(matrix, Scaled) else (matrix, None)


def vector_matmul(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor | Scaled,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation,
    add: bool,
    out: Tensor,
    tile: VectorTile,
) -> Tensor:
    """One row; an RMS norm is applied on the way."""
    gain, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    weight, scales = _parts(weight)
    gpu.chain(
        _vector_matmul, (triton.cdiv(weight.shape[0], tile.outputs),),
        x, weight, scales, bias, gain, out, eps, out.shape[1],
        eager=True, INPUTS=weight.shape[1], ACTIVATION=activation.value, ADD=add,
        TILE_OUT=tile.outputs, TILE_IN=tile.inputs, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    return out


def skinny_matmul(
    gpu: Gpu,
    x: Tensor | Scaled,
    weight: Tensor | Scaled,
    bias: Tensor | None,
    activation: Activation,
    add: bool,
    out: Tensor,
    tile: SkinnyTile,
) -> Tensor:
    """Up to `tile.rows` rows of a 16-bit type, or of FP8."""
    (x, x_scales), (weight, scales) = _parts(x), _parts(weight)
    outputs, inputs = weight.shape
    share = triton.cdiv(inputs, tile.splits * tile.inputs) * tile.inputs
    tiles, splits = triton.cdiv(outputs, tile.outputs), triton.cdiv(inputs, share)
    assert splits == 1 or tiles * splits * tile.rows * tile.outputs <= gpu.scratch.numel()
    gpu.chain(
        _skinny_matmul, (tiles, splits),
        x, x_scales, weight, scales, bias, out, gpu.scratch if splits > 1 else None, gpu.counters,
        x.shape[0], out.shape[1], inputs, share, splits,
        ACTIVATION=activation.value, ADD=add, TILE_ROWS=tile.rows, TILE_OUT=tile.outputs,
        TILE_IN=tile.inputs, PREFETCH=tile.prefetch, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
