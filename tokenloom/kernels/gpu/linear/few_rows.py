"""Matmul kernels for 1 to 64 rows, as in decode steps.

Weights are [outputs, inputs], and FP8 weights come with `scales`. These kernels are bound by
reading the weights once. The weights do not depend on the previous kernel, so each program starts
to load them before it waits for its input.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.data import Activation, Norm, ScaledMatrix, values_and_scales
from tokenloom.kernels.gpu.device import Gpu, arrives_last, await_inputs, prefetch
from tokenloom.kernels.gpu.linear.elementwise import GEGLU, SWIGLU, apply_activation
from tokenloom.kernels.gpu.tiling import SkinnyTile, SlicedTile, VectorTile


def vector_matmul(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor | ScaledMatrix,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation,
    add: bool,
    out: Tensor,
    tile: VectorTile,
) -> Tensor:
    """Multiply a single row by the weight, with its RMSNorm fused in too."""
    norm_weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    (weight, scales), width, inputs = values_and_scales(weight), out.shape[1], x.shape[1]
    gpu.chain(
        _vector_matmul, (triton.cdiv(width, tile.outputs),),
        x, weight, scales, bias, norm_weight, out, eps,
        eager=True, WIDTH=width, INPUTS=inputs, ACTIVATION=activation.value,
        GATED=activation.gated, ADD=add, TILE_OUT=tile.outputs, TILE_IN=tile.inputs,
        AHEAD=min(tile.ahead, triton.cdiv(inputs, tile.inputs)), num_warps=tile.warps,
    )  # fmt: skip
    return out


@triton.jit
def _vector_matmul(
    x, weight, scales, bias, norm_weight, out, eps,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ADD: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute TILE_OUT outputs, keeping the next AHEAD tiles of weights in registers."""
    TILES: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN
    columns = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)[:, None]
    rows = tl.minimum(columns, WIDTH - 1)
    weights = weight + rows.to(tl.int64) * INPUTS
    sums = tl.zeros((TILE_OUT, TILE_IN // 8), tl.float32)
    up_sums, squares = tl.zeros_like(sums), tl.zeros((1, TILE_IN // 8), tl.float32)
    weight_tiles, up_tiles, norm_weights = (), (), ()
    for step in tl.static_range(TILES + AHEAD):
        if step == AHEAD:
            await_inputs(CHAINED)
            if ADD:
                residual = tl.load(out + rows)
        if step < TILES:
            weight_tiles += (_load(weights, step * TILE_IN, INPUTS, TILE_IN, False),)
            if GATED:
                up_tiles += (
                    _load(weights + WIDTH * INPUTS, step * TILE_IN, INPUTS, TILE_IN, False),
                )
            if norm_weight is not None:
                norm_weights += (_load(norm_weight, step * TILE_IN, INPUTS, TILE_IN, True),)
        if step >= AHEAD:
            inputs = _load(x, (step - AHEAD) * TILE_IN, INPUTS, TILE_IN, True).to(tl.float32)
            if norm_weight is not None:
                squares += _sum_by_eight(inputs * inputs)
                inputs *= norm_weights[step - AHEAD]
            sums += _sum_by_eight(weight_tiles[step - AHEAD].to(tl.float32) * inputs)
            if GATED:
                up_sums += _sum_by_eight(up_tiles[step - AHEAD].to(tl.float32) * inputs)

    factor = 1.0
    if norm_weight is not None:  # The norm's factor is a scalar, so it can follow the matmul.
        factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / INPUTS + eps)
    y = apply_activation(_outputs(sums, factor, scales, bias, rows), ACTIVATION)
    if GATED:
        y *= _outputs(up_sums, factor, scales, bias, rows + WIDTH)
    if ADD:
        y += residual
    tl.store(out + columns, y, columns < WIDTH)


@triton.jit
def _load(rows, START: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, KEEP: tl.constexpr):
    """Load TILE columns of `rows` from START on. KEEP leaves them cached for other programs."""
    lanes = START + tl.arange(0, TILE)[None, :]
    # A thread takes 8 values even in FP8, so that weights and inputs have the same layout.
    cells = tl.max_contiguous(rows + lanes, [1, 8])
    if START + TILE <= INPUTS:
        tile = tl.load(cells, eviction_policy="" if KEEP else "evict_first")
    else:
        tile = tl.load(cells, lanes < INPUTS, 0.0)
    return tile


@triton.jit
def _sum_by_eight(x):
    """Sum each 8 neighbouring columns. One thread holds all 8, so this frees 7 registers."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@triton.jit
def _outputs(sums, factor, scales, bias, rows):
    """Reduce the partial sums, and apply the norm's factor, the FP8 scales and the bias."""
    y = tl.sum(sums, 1, keep_dims=True) * factor
    if scales is not None:
        y *= tl.load(scales + rows)
    if bias is not None:
        y += tl.load(bias + rows)
    return y


def split_inputs(
    gpu: Gpu, tile: SkinnyTile, tiles: int, inputs: int
) -> tuple[int, int, Tensor | None]:
    """Return the inputs in a split, the number of splits, and `finish_split`'s partial sums."""
    size = triton.cdiv(inputs, tile.splits * tile.inputs) * tile.inputs
    splits = triton.cdiv(inputs, size)
    if splits == 1:
        return size, splits, None
    assert tiles * splits * tile.rows * tile.outputs <= gpu.scratch.numel()
    return size, splits, gpu.scratch


def skinny_matmul(
    gpu: Gpu,
    x: Tensor | ScaledMatrix,
    weight: Tensor | ScaledMatrix,
    bias: Tensor | None,
    activation: Activation,
    add: bool,
    out: Tensor,
    tile: SkinnyTile,
) -> Tensor:
    """Multiply up to `tile.rows` rows by the weight. Both are in 16 bits, or both in FP8."""
    (x, x_scales), (weight, scales) = values_and_scales(x), values_and_scales(weight)
    outputs, inputs = weight.shape
    tiles = triton.cdiv(outputs, tile.outputs)
    split_size, splits, partials = split_inputs(gpu, tile, tiles, inputs)
    gpu.chain(
        _skinny_matmul, (tiles, splits),
        x, x_scales, weight, scales, bias, out, partials, gpu.counters,
        x.shape[0], out.shape[1], inputs, split_size, splits,
        ACTIVATION=activation.value, ADD=add, TILE_ROWS=tile.rows, TILE_OUT=tile.outputs,
        TILE_IN=tile.inputs, PREFETCH=tile.prefetch, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows", "splits"])
def _skinny_matmul(
    x, x_scales, weight, scales, bias, out, partials, counters,
    rows, width, inputs, split_size, splits,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr, PREFETCH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute one tile of outputs over one split of the inputs. The last split adds them up."""
    tile, split = tl.program_id(0), tl.program_id(1)
    first, end = split * split_size, tl.minimum((split + 1) * split_size, inputs)
    weight_rows = tile_weight_rows(tile, width, TILE_OUT, ACTIVATION)
    weights = weight + weight_rows[:, None] * inputs
    if CHAINED and PREFETCH > 0:
        line: tl.constexpr = 64 if scales is None else 128
        prefetch(weights + tl.minimum(first + tl.arange(0, PREFETCH) * line, end - 1)[None, :])
    if scales is not None:
        by_output = tl.load(scales + weight_rows)[:, None]
    await_inputs(CHAINED)
    # The weights go on the left: tensor cores need 64 rows there but only 8 on the right.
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
    finish_split(
        tl.trans(sums), tile, weight_rows, bias, out, partials, counters, rows, width, splits,
        ACTIVATION, ADD,
    )  # fmt: skip


@triton.jit
def finish_split(
    y, tile, weight_rows, bias, out, partials, counters, rows, width, splits,
    ACTIVATION: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    """Run the epilogue on the sum of `y` over the splits, in a grid of (tiles, splits)."""
    if partials is None:
        epilogue(y, tile, weight_rows, bias, out, rows, width, ACTIVATION, ADD)
    else:
        size: tl.constexpr = y.shape[0] * y.shape[1]
        index, split, row = tl.program_id(0), tl.program_id(1), tl.arange(0, y.shape[0])[:, None]
        cells = partials + index * splits * size + row * y.shape[1] + tl.arange(0, y.shape[1])
        tl.store(cells + split * size, y, row < rows)
        if arrives_last(counters + index, splits):
            total = tl.zeros_like(y)
            for batch in range(0, splits, 4):  # A fixed order keeps results reproducible.
                for part in tl.static_range(4):
                    present = row < tl.where(batch + part < splits, rows, 0)
                    source = cells + (batch + part) * size
                    total += tl.load(source, present, 0.0, cache_modifier=".cg")
            epilogue(total, tile, weight_rows, bias, out, rows, width, ACTIVATION, ADD)


def sliced_matmul(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    add: bool,
    out: Tensor,
    tile: SlicedTile,
) -> Tensor:
    """Multiply a few rows by a weight that is small enough to be in shared memory all at once."""
    gpu.chain(
        _sliced_matmul, (triton.cdiv(len(x), tile.rows), triton.cdiv(len(weight), tile.outputs)),
        x, weight, bias, out, len(x),
        eager=True, WIDTH=out.shape[1], INPUTS=x.shape[1], ACTIVATION=activation.value, ADD=add,
        TILE_ROWS=tile.rows, TILE_OUT=tile.outputs, SLICES=tile.warps, SLICE=tile.inputs,
        num_warps=tile.warps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _sliced_matmul(
    x, weight, bias, out, rows,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, SLICES: tl.constexpr, SLICE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute one tile. Each warp takes a slice of the inputs, so no program waits for another."""
    STEP: tl.constexpr = SLICES * SLICE
    first_row, tile = tl.program_id(0) * TILE_ROWS, tl.program_id(1)
    lanes = tl.arange(0, SLICES)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]
    weight_rows = tile_weight_rows(tile, WIDTH, TILE_OUT, ACTIVATION)
    weights = weight + weight_rows[None, :, None] * INPUTS + lanes
    lefts, rights = (), ()
    for start in tl.static_range(0, INPUTS, STEP):
        wanted = lanes < INPUTS - start
        lefts += (tl.load(weights + start, wanted, 0.0, eviction_policy="evict_first"),)
    await_inputs(CHAINED)
    row = first_row + tl.arange(0, TILE_ROWS)[None, :, None]
    for start in tl.static_range(0, INPUTS, STEP):
        wanted = (row < rows) & (lanes < INPUTS - start)
        rights += (tl.load(x + row * INPUTS + lanes + start, wanted, 0.0),)
    sums = tl.zeros((SLICES, TILE_OUT, TILE_ROWS), tl.float32)
    for step in tl.static_range(len(lefts)):
        sums = tl.dot(lefts[step], tl.permute(rights[step], (0, 2, 1)), sums)
    y, out = tl.trans(tl.sum(sums, 0)), out + first_row * WIDTH
    epilogue(y, tile, weight_rows, bias, out, rows - first_row, WIDTH, ACTIVATION, ADD)


@triton.jit
def tile_weight_rows(tile, width, TILE: tl.constexpr, ACTIVATION: tl.constexpr):
    """Return a tile's weight rows, alternating gate and up. Past the edge, the last row repeats."""
    lanes = tile * TILE + tl.arange(0, TILE)
    if ACTIVATION == SWIGLU or ACTIVATION == GEGLU:  # noqa: SIM109
        rows = tl.minimum(lanes // 2, width - 1) + lanes % 2 * width
    else:
        rows = tl.minimum(lanes, width - 1)
    return rows.to(tl.int64)


@triton.jit
def epilogue(
    y, tile, weight_rows, bias, out, rows, width, ACTIVATION: tl.constexpr, ADD: tl.constexpr
):
    """Apply bias, activation and residual to `y`, float32 [rows, weight rows], and store it."""
    if bias is not None:
        y += tl.load(bias + weight_rows)[None, :]
    if ACTIVATION == SWIGLU or ACTIVATION == GEGLU:  # noqa: SIM109
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        result = apply_activation(gate, ACTIVATION) * up
    else:
        result = apply_activation(y, ACTIVATION)
    row = tl.arange(0, result.shape[0])[:, None]
    column = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    inside = (row < rows) & (column < width)
    if ADD:
        result += tl.load(out + row * width + column, inside)
    tl.store(out + row * width + column, result, inside)
