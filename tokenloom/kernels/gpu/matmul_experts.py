"""Products with the weights of experts that the device has chosen: [experts, outputs, inputs].

With few tokens an expert, reading each chosen expert once bounds the speed; with a few hundred,
the matrix units do. `expert_routing.py` says what pairs and tiles are.
"""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.device import await_inputs
from tokenloom.kernels.gpu.elementwise import swiglu

BAND = tl.constexpr(8)  # tiles that run side by side, and so share an expert's weights in L2


@triton.jit
def _weight_rows(expert, column, WIDTH: tl.constexpr, TILE: tl.constexpr, GATED: tl.constexpr):
    """Gate and up rows alternate, so a tile holds both. Past the edge the last row repeats."""
    lanes, first = column * TILE + tl.arange(0, TILE), expert.to(tl.int64) * WIDTH
    if GATED:
        rows = 2 * first + tl.minimum(lanes // 2, WIDTH - 1) + lanes % 2 * WIDTH
    else:
        rows = first + tl.minimum(lanes, WIDTH - 1)
    return rows


@triton.jit
def _gate(y):
    gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    return swiglu(gate, up)


@triton.jit
def grouped_matmul(
    x, weight, out, tile_count, tile_experts, tile_pairs,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, PAIRS_A_ROW: tl.constexpr, GATED: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """`out` has a row a pair. The grid has room for the most tiles that any routing can make."""
    program = tl.program_id(0)
    tile = program // (BAND * COLUMNS) * BAND + program % BAND
    column = program // BAND % COLUMNS
    await_inputs(CHAINED)
    expert = tl.load(tile_experts + tile)
    pairs = tl.load(tile_pairs + tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    if tile < tl.load(tile_count):
        lanes = tl.arange(0, TILE_IN)[None, :]
        rows = x + (pairs // PAIRS_A_ROW).to(tl.int64) * INPUTS + lanes
        weights = weight + _weight_rows(expert, column, WIDTH, TILE_OUT, GATED)[:, None] * INPUTS
        weights += lanes
        # The matrix unit wants 64 rows on the left but only 8 on the right.
        if TILE_ROWS < 64:
            sums = tl.zeros((TILE_OUT, TILE_ROWS), tl.float32)
        else:
            sums = tl.zeros((TILE_ROWS, TILE_OUT), tl.float32)
        for start in range(0, INPUTS, TILE_IN):
            # Padding is masked: if it read some real row, all programs would queue for that one.
            if INPUTS % TILE_IN == 0:
                given, held = tl.load(rows + start, pairs >= 0, 0.0), tl.load(weights + start)
            else:
                given = tl.load(rows + start, (pairs >= 0) & (lanes < INPUTS - start), 0.0)
                held = tl.load(weights + start, lanes < INPUTS - start, 0.0)
            if TILE_ROWS < 64:
                sums = tl.dot(held, tl.trans(given), sums, input_precision="ieee")
            else:
                sums = tl.dot(given, tl.trans(held), sums, input_precision="ieee")
        y = tl.trans(sums) if TILE_ROWS < 64 else sums
        result = _gate(y) if GATED else y
        columns = column * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        inside = (pairs >= 0) & (columns < WIDTH)
        tl.store(out + pairs.to(tl.int64) * WIDTH + columns, result, inside)


@triton.jit
def vector_gate_up(
    x, gain, weight, chosen, out, eps,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """One token, with its RMS norm on the way. `out` has a row for each of its choices."""
    column, choice, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE_IN)[None, :]
    await_inputs(CHAINED)
    rows = _weight_rows(tl.load(chosen + choice), column, WIDTH, TILE_OUT, True)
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
        inputs *= tl.load(gain + start + lanes, lanes < INPUTS - start, 0.0)
        sums += current.to(tl.float32) * inputs
    y = tl.sum(sums, 1)[None, :] * tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    columns = column * (TILE_OUT // 2) + tl.arange(0, TILE_OUT // 2)[None, :]
    tl.store(out + choice * WIDTH + columns, _gate(y), columns < WIDTH)


@triton.jit
def vector_down(
    x, weight, chosen, shares, out,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, ACTIVE: tl.constexpr, ADD: tl.constexpr,
    TILE_ACTIVE: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """One token: a program sums some outputs over all of its choices.

    The kernel before must be chained in turn. The routing is then complete before this one starts,
    so it can ask for its first weights without waiting.
    """
    choices, lanes = tl.arange(0, TILE_ACTIVE)[:, None, None], tl.arange(0, TILE_IN)[None, None, :]
    columns = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    experts = tl.load(chosen + choices, choices < ACTIVE, 0, cache_modifier=".cg").to(tl.int64)
    share = tl.load(shares + choices, choices < ACTIVE, 0.0, cache_modifier=".cg")
    rows = experts * WIDTH + tl.minimum(columns, WIDTH - 1)[None, :, None]
    weights, ends = weight + rows * INPUTS + lanes, tl.where(choices < ACTIVE, INPUTS, 0)
    ahead = tl.load(weights, lanes < ends, 0.0, eviction_policy="evict_first")
    await_inputs(CHAINED)
    sums = tl.zeros((TILE_ACTIVE, TILE_OUT, TILE_IN), tl.float32)
    for start in range(0, INPUTS, TILE_IN):
        current = ahead
        following = lanes < ends - start - TILE_IN
        ahead = tl.load(weights + start + TILE_IN, following, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + choices * INPUTS + start + lanes, lanes < ends - start, 0.0)
        sums += current.to(tl.float32) * (inputs.to(tl.float32) * share)
    y = tl.sum(tl.sum(sums, 2), 0)
    if ADD:
        y += tl.load(out + columns, columns < WIDTH)
    tl.store(out + columns, y, columns < WIDTH)
