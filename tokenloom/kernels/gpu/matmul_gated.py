"""SwiGLU's two projections and its activation, for many rows.

The weight is the gate's rows above the up projection's, and a tile takes the same rows of both.
Bound by the matrix units. It saves writing both projections out and reading them back.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenloom.kernels.gpu.device import Gpu, await_inputs
from tokenloom.kernels.gpu.elementwise import swiglu
from tokenloom.kernels.gpu.tiling import GatedTile


@triton.jit
def corner(tile, row_tiles, column_tiles):
    """Tiles go down bands of 16, so those that run together share their operands in L2."""
    band, within = tile // (16 * column_tiles), tile % (16 * column_tiles)
    height = tl.minimum(row_tiles - band * 16, 16)
    return band * 16 + within % height, within // height


@triton.jit(do_not_specialize=["rows"])
def _gated_matmul(
    x, weight, out, rows,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, PROGRAMS: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row_tiles, column_tiles = tl.cdiv(rows, TILE_ROWS), tl.cdiv(WIDTH, TILE_OUT)
    await_inputs(CHAINED)
    # The store counts tiles by itself, which lets the next tile's loads start before it.
    stored = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, PROGRAMS, flatten=True):
        row, column = corner(tile, row_tiles, column_tiles)
        sums = tl.zeros((TILE_ROWS, 2 * TILE_OUT), tl.float32)
        for step in range(tl.cdiv(INPUTS, TILE_IN)):
            left = x.load([row * TILE_ROWS, step * TILE_IN])
            right = weight.load([0, column * TILE_OUT, step * TILE_IN])
            sums = tl.dot(left, tl.trans(tl.reshape(right, (2 * TILE_OUT, TILE_IN))), sums)
        stored += PROGRAMS
        row, column = corner(stored, row_tiles, column_tiles)
        gate, up = tl.split(tl.permute(tl.reshape(sums, (TILE_ROWS, 2, TILE_OUT)), (0, 2, 1)))
        out.store([row * TILE_ROWS, column * TILE_OUT], swiglu(gate, up).to(out.dtype))


def gated_matmul(gpu: Gpu, x: Tensor, weight: Tensor, out: Tensor, tile: GatedTile) -> Tensor:
    (rows, width), programs = out.shape, gpu.hardware.multiprocessors
    gpu.chain(
        _gated_matmul, (programs,),
        TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs]),
        TensorDescriptor.from_tensor(weight.view(2, width, -1), [2, tile.outputs, tile.inputs]),
        TensorDescriptor.from_tensor(out, [tile.rows, tile.outputs]),
        rows,
        WIDTH=width, INPUTS=x.shape[1], PROGRAMS=programs, TILE_ROWS=tile.rows,
        TILE_OUT=tile.outputs, TILE_IN=tile.inputs, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
