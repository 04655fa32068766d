"""A small weight times up to a few hundred rows, with bias, activation and residual.

Bound by latency, so the tiles are as small as still makes one wave. Unlike cuBLAS, it starts while
the kernel before it ends, and has asked for its first weights by then.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenloom.kernels.data import Activation
from tokenloom.kernels.gpu.device import Gpu, await_inputs, prefetch
from tokenloom.kernels.gpu.elementwise import curve
from tokenloom.kernels.gpu.tiling import WaveTile


@triton.jit(do_not_specialize=["rows"])
def _wave_matmul(
    x, weight_tiles, weight, bias, out, rows,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ADD: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
    PREFETCH: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    RESULTS: tl.constexpr = TILE_OUT // 2 if GATED else TILE_OUT
    first_row, first_column = tl.program_id(0) * TILE_ROWS, tl.program_id(1) * RESULTS
    lanes = tl.arange(0, TILE_OUT)
    weight_rows = tl.minimum(first_column + lanes % RESULTS, WIDTH - 1) + lanes // RESULTS * WIDTH
    if CHAINED:  # the programs that share these weights each ask for other lines
        lines = tl.program_id(0) + tl.arange(0, PREFETCH) * tl.num_programs(0)
        prefetch(
            weight + weight_rows[:, None] * INPUTS + tl.minimum(lines * 64, INPUTS - 1)[None, :]
        )
    await_inputs(CHAINED)
    row = first_row + tl.arange(0, TILE_ROWS)[:, None]
    column = first_column + tl.arange(0, RESULTS)[None, :]
    cells, inside = out + row * WIDTH + column, (row < rows) & (column < WIDTH)
    if ADD:
        residual = tl.load(cells, inside)
    y = tl.zeros((TILE_ROWS, TILE_OUT), tl.float32)
    for start in range(0, INPUTS, TILE_IN):
        left = x.load([first_row, start])
        right = weight_tiles.load([0, first_column, start]).reshape(TILE_OUT, TILE_IN)
        y = tl.dot(left, tl.trans(right), y)
    if bias is not None:
        y += tl.load(bias + weight_rows)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(y, (TILE_ROWS, 2, RESULTS)), (0, 2, 1)))
        result = curve(gate, ACTIVATION) * up
    else:
        result = curve(y, ACTIVATION)
    if ADD:
        result += residual
    tl.store(cells, result, inside)


def wave_matmul(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    add: bool,
    out: Tensor,
    tile: WaveTile,
) -> Tensor:
    (rows, width), halves = out.shape, 1 + activation.gated
    box = [halves, tile.outputs // halves, tile.inputs]
    gpu.chain(
        _wave_matmul, (triton.cdiv(rows, tile.rows), triton.cdiv(width, box[1])),
        TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs]),
        TensorDescriptor.from_tensor(weight.view(halves, width, -1), box), weight, bias, out, rows,
        WIDTH=width, INPUTS=x.shape[1], ACTIVATION=activation.value, GATED=activation.gated,
        ADD=add, TILE_ROWS=tile.rows, TILE_OUT=tile.outputs, TILE_IN=tile.inputs,
        PREFETCH=tile.prefetch, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
