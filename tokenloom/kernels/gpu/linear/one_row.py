"""The product of a `PackedMatrix` and a single row, as in each step of a single stream.

Tensors are [threads, weight rows, a run of 8 words], and threads lie along the inputs. The kernel
is bound by reading the weights only while a 4-bit weight takes about two instructions in all. So a
thread holds its inputs in 16 bits with a scale of its own, and one instruction multiplies two of
them: by integer codes as int16, and by float codes as float16.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.data import Activation, Norm, PackedMatrix
from tokenloom.kernels.gpu.device import Gpu, await_inputs
from tokenloom.kernels.gpu.linear.elementwise import apply_activation
from tokenloom.kernels.gpu.linear.unpack import (
    BLOCK,
    INT4,
    INT8,
    decode_plane,
    decode_scales,
    decoding_ptx,
    fills_blocks,
    layout,
    load_groups,
    operands,
    planes,
    row_words,
    scale_rows,
    widening_factor,
)
from tokenloom.kernels.gpu.tiling import PackedVectorTile

_LARGEST_INT = tl.constexpr(32767)
_LARGEST_HALF = tl.constexpr(4096)  # Eight products with FP8 codes must not overflow float16.
_ROUNDER = tl.constexpr(1.5 * 2**23)  # Adding it leaves an integer in a float32's low bits.


def packed_vector_matmul(
    gpu: Gpu,
    x: Tensor,
    weight: PackedMatrix,
    bias: Tensor | None,
    norm: Norm | None,
    activation: Activation,
    add: bool,
    out: Tensor,
    tile: PackedVectorTile,
) -> Tensor:
    """Multiply a single row by the weight, with its RMSNorm fused in too."""
    norm_weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.eps)
    loads = triton.cdiv(weight.inputs, tile.inputs) * tile.repeats
    gpu.chain(
        _packed_vector_matmul, (triton.cdiv(weight.shape[0], tile.outputs * tile.repeats),),
        x, *operands(weight), weight.row_scales, bias, norm_weight, out, eps, **layout(weight),
        eager=True, SQUARE=weight.square_blocks, WIDTH=out.shape[1], ACTIVATION=activation.value,
        HALVES=1 + activation.gated, ADD=add, TILE_OUT=tile.outputs, TILE_IN=tile.inputs,
        REPEATS=tile.repeats, AHEAD=min(tile.ahead, loads), num_warps=tile.warps,
    )  # fmt: skip
    return out


@triton.jit
def _packed_vector_matmul(
    x, words, scales, zeros, row_scales, bias, norm_weight, out, eps,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr, SQUARE: tl.constexpr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, HALVES: tl.constexpr, ADD: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, REPEATS: tl.constexpr, AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute REPEATS tiles of weight rows, keeping the next AHEAD loads of words in registers.

    The tiles share the work of preparing the input. HALVES is 2 for a gated activation.
    """
    WORDS: tl.constexpr = row_words(INPUTS, ENCODING)
    LOADS: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN * REPEATS
    THREADS: tl.constexpr = TILE_IN // planes(ENCODING) // 8
    RUNS: tl.constexpr = BLOCK // planes(ENCODING) // 8  # The threads that share a block.
    ROWS: tl.constexpr = REPEATS * TILE_OUT
    threads = tl.arange(0, THREADS)[:, None, None]
    firsts = threads // RUNS * BLOCK + threads % RUNS * 8
    columns = tl.program_id(0) * (ROWS // HALVES) + tl.arange(0, ROWS // HALVES)
    squares, loaded, sums = tl.zeros((THREADS, 1, 1), tl.float32), (), ()
    for step in tl.static_range(-AHEAD, LOADS):
        if step == 0:
            await_inputs(CHAINED)
            residual = tl.load(out + columns, columns < WIDTH) if ADD else 0.0
        if step + AHEAD < LOADS:
            start = (step + AHEAD) // REPEATS * TILE_IN
            rows = _weight_rows((step + AHEAD) % REPEATS * TILE_OUT, TILE_OUT, ROWS, WIDTH, HALVES)
            # The load has two dimensions, so that every version of Triton lays threads along a row.
            lanes = tl.arange(0, THREADS * 8)[None, :]
            at = tl.minimum((step + AHEAD) // REPEATS * THREADS + lanes // 8, WORDS // 8 - 1) * 8
            cells = words + at + lanes % 8 + rows[:, None] * WORDS
            codes = tl.load(cells, eviction_policy="evict_first")
            codes = tl.permute(tl.reshape(codes, (TILE_OUT, THREADS, 8)), (1, 0, 2))
            rows = scale_rows(rows, SQUARE)[None, :, None]
            loaded += ((
                codes, load_by_plane(scales, rows, start + firsts, INPUTS, GROUP, ENCODING),
                load_by_plane(zeros, rows, start + firsts, INPUTS, GROUP, ENCODING),
            ),)  # fmt: skip
        if step >= 0:
            if step % REPEATS == 0:
                inputs, squares = prepare_inputs(
                    x, norm_weight, step // REPEATS * TILE_IN + firsts, squares,
                    INPUTS, ENCODING, TILE_IN,
                )  # fmt: skip
            part = multiply_words(loaded[step], inputs, ENCODING)
            if step >= REPEATS:
                part += sums[step - REPEATS]
            sums += (part,)

    y = sum_rows(
        _concatenate(sums, LOADS - REPEATS, REPEATS), squares, eps, INPUTS, norm_weight is not None
    )
    weight_rows = _weight_rows(0, ROWS, ROWS, WIDTH, HALVES)
    if row_scales is not None:
        y *= tl.load(row_scales + weight_rows)
    if bias is not None:
        y += tl.load(bias + weight_rows)
    if HALVES == 2:
        gate, up = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        result = apply_activation(gate, ACTIVATION) * up
    else:
        result = apply_activation(y, ACTIVATION)
    tl.store(out + columns, result + residual, columns < WIDTH)


@triton.jit
def _weight_rows(
    FIRST: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
    HALVES: tl.constexpr,
):  # fmt: skip
    """Return COUNT of the program's ROWS weight rows, from FIRST on, alternating gate and up.

    Unless one can be past the edge, they differ by constants, which a load adds at no cost.
    """
    lanes = FIRST + tl.arange(0, COUNT)
    columns = tl.program_id(0).to(tl.int64) * (ROWS // HALVES) + lanes // HALVES
    if WIDTH % (ROWS // HALVES) != 0:
        columns = tl.minimum(columns, WIDTH - 1)
    return columns + lanes % HALVES * WIDTH


@triton.jit
def load_by_plane(
    table, rows, firsts, INPUTS: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr
):
    """Return the stored scales or zero points: one for each plane, or one that they all share."""
    STEP: tl.constexpr = BLOCK if fills_blocks(GROUP) else BLOCK // planes(ENCODING)
    entries = ()
    if table is not None:
        for offset in tl.static_range(0, BLOCK, STEP):
            entries += (load_groups(table, rows, firsts + offset, INPUTS, GROUP),)
    return entries


@triton.jit
def prepare_inputs(
    x, norm_weight, firsts, squares,
    INPUTS: tl.constexpr, ENCODING: tl.constexpr, TILE_IN: tl.constexpr,
):  # fmt: skip
    """Load each thread's inputs, from `firsts` on, for `multiply_words`. Add to their `squares`.

    Inputs past the edge are 0. They are masked only if TILE_IN does not divide INPUTS.
    """
    PLANES: tl.constexpr = planes(ENCODING)
    by_plane = ()
    for plane in tl.static_range(PLANES):
        lanes = firsts + plane * (BLOCK // PLANES) + tl.arange(0, 8)[None, None, :]
        inputs = _load_inputs(x, lanes, INPUTS, TILE_IN)
        if norm_weight is not None:
            squares += tl.sum(inputs * inputs, 2, keep_dims=True)
            inputs *= _load_inputs(norm_weight, lanes, INPUTS, TILE_IN)
        by_plane += (inputs,)
    if x.dtype.element_ty == tl.float32:
        prepared = (by_plane,)
    else:
        prepared = _round_inputs(by_plane, ENCODING)
    return prepared, squares


@triton.jit
def _load_inputs(vector, lanes, INPUTS: tl.constexpr, TILE_IN: tl.constexpr):
    if INPUTS % TILE_IN == 0:
        values = tl.load(vector + lanes)
    else:
        values = tl.load(vector + lanes, lanes < INPUTS, 0.0)
    return values.to(tl.float32)


@triton.jit
def _round_inputs(by_plane, ENCODING: tl.constexpr):
    """Return each plane's inputs as 16-bit pairs, their sums if they are integers, and the scale.

    A NaN or an infinity shows in the scale, and so in the output.
    """
    largest = tl.abs(by_plane[0])
    for plane in tl.static_range(1, len(by_plane)):
        largest = tl.maximum(largest, tl.abs(by_plane[plane]), tl.PropagateNan.ALL)
    # Compared as integers, a NaN is the largest of all.
    ordered = tl.max(largest.to(tl.int32, bitcast=True), 2, keep_dims=True)
    largest = tl.maximum(ordered.to(tl.float32, bitcast=True), 1e-30, tl.PropagateNan.ALL)
    scale = largest * (1 / (_LARGEST_INT if ENCODING <= INT8 else _LARGEST_HALF))
    inverse, pairs, totals = 1 / scale, (), ()
    for plane in tl.static_range(len(by_plane)):
        if ENCODING <= INT8:
            bits = tl.fma(by_plane[plane], inverse, _ROUNDER).to(tl.int32, bitcast=True)
            pairs += (_in_pairs(bits.to(tl.int16)),)
            totals += (tl.sum(bits - 0x4B400000, 2, keep_dims=True),)
        else:
            pairs += (_in_pairs((by_plane[plane] * inverse).to(tl.float16)),)
    if ENCODING > INT8:  # Float codes are read as float16 without correcting their exponents.
        scale *= widening_factor(ENCODING) / 2.0**112
    return pairs, totals, scale


@triton.jit
def multiply_words(loaded, inputs, ENCODING: tl.constexpr):
    """Return each thread's products, summed for each row. `loaded` is words, scales and zeros."""
    codes, scales, zeros = loaded
    SHARED: tl.constexpr = planes(ENCODING) // len(scales)  # The planes that share a scale.
    for group in tl.static_range(len(scales)):
        zero = 1 << 16 // planes(ENCODING) - 1 if len(zeros) == 0 else zeros[group].to(tl.int32)
        if len(inputs) == 1:
            part = _multiply_floats(codes, zero, inputs[0], group * SHARED, SHARED, ENCODING)
        elif ENCODING <= INT8:
            part = _multiply_integers(codes, zero, inputs, group * SHARED, SHARED, ENCODING)
        else:
            part = _multiply_halves(codes, inputs[0], group * SHARED, SHARED, ENCODING)
        if group == 0:
            sums = part * decode_scales(scales[group])
        else:
            sums += part * decode_scales(scales[group])
    return sums if len(inputs) == 1 else sums * inputs[2]


@triton.jit
def _multiply_floats(
    codes, zero, by_plane, FIRST: tl.constexpr, COUNT: tl.constexpr, ENCODING: tl.constexpr
):
    """Return the sums over COUNT planes from FIRST on, all in float32."""
    products = tl.zeros(codes.shape, tl.float32)
    for plane in tl.static_range(FIRST, FIRST + COUNT):
        products += decode_plane(codes, zero, plane, ENCODING) * by_plane[plane]
    return tl.sum(products, 2, keep_dims=True)


@triton.jit
def _multiply_integers(
    codes, zero, inputs, FIRST: tl.constexpr, COUNT: tl.constexpr, ENCODING: tl.constexpr
):
    """Return the exact sums over COUNT planes. The sum of the inputs makes up for the zero point.

    A code in the high half of a byte is masked where it lies, so its sums are 16 times too large.
    """
    words, pairs, totals = _in_pairs(codes), inputs[0], inputs[1]
    total = totals[FIRST]
    for plane in tl.static_range(FIRST + 1, FIRST + COUNT):
        total += totals[plane]
    low, high = -total * zero, 0
    for plane in tl.static_range(FIRST, FIRST + COUNT):
        if ENCODING == INT4 and plane % 2 == 1:
            high = _accumulate(high, words, pairs[plane], plane, ENCODING)
        else:
            low = _accumulate(low, words, pairs[plane], plane, ENCODING)
    return (low + (high >> 4)).to(tl.float32)


@triton.jit
def _multiply_halves(
    codes, pairs, FIRST: tl.constexpr, COUNT: tl.constexpr, ENCODING: tl.constexpr
):
    """Return the sums over COUNT planes. Even and odd inputs each add up in float16 first."""
    words, both = _in_pairs(codes), tl.zeros((), tl.int32)
    for plane in tl.static_range(FIRST, FIRST + COUNT):
        both = _accumulate(both, words, pairs[plane], plane, ENCODING)
    even = both.to(tl.int16).to(tl.float16, bitcast=True)
    odd = (both >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return even.to(tl.float32) + odd.to(tl.float32)


@triton.jit
def _accumulate(total, words, pairs, PLANE: tl.constexpr, ENCODING: tl.constexpr):
    """Add the products of one plane's codes and inputs to the register `total`."""
    for at in tl.static_range(len(words)):
        total = tl.inline_asm_elementwise(
            _accumulating_ptx(PLANE, ENCODING), "=r,r,r,r", [words[at], pairs[at], total],
            tl.int32, True, 1,
        )  # fmt: skip
    return total


@triton.constexpr_function
def _accumulating_ptx(plane, encoding):
    """Return the PTX for $3 plus the products of a plane of the words $1 and the inputs $2.

    `dp2a` multiplies two int16 by two neighbouring bytes, so the words' bytes are regrouped first.
    """
    if encoding > INT8.value:
        decode = decoding_ptx(plane, encoding, False, "w")
        return f"{{.reg .b32 w; {decode} fma.rn.f16x2 $0, w, $2, $3;}}"
    half = "lo" if plane < planes(encoding) // 2 else "hi"
    mask = 0x0F0F0F0F << plane % 2 * 4 if encoding == INT4.value else 0xFFFFFFFF
    return (
        f"{{.reg .b32 w; prmt.b32 w, $1, 0, 0x3120; and.b32 w, w, {mask};"
        f"dp2a.{half}.s32.u32 $0, $2, w, $3;}}"
    )


@triton.jit
def _in_pairs(values):
    """Return the four registers that hold a run of 16-bit values, as int32 [threads, rows, 1]."""
    twice = tl.inline_asm_elementwise(
        "mov.b32 $0, $2; mov.b32 $1, $2;", "=r,=r,r", [values], tl.int32, True, 2
    )
    pairs, _ = tl.split(tl.reshape(twice, (values.shape[0], values.shape[1], 1, 2, 2, 2)))
    even, odd = tl.split(pairs)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _concatenate(tiles, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Concatenate COUNT tensors of [threads, rows, 1] along their rows."""
    if COUNT == 1:
        result = tiles[FIRST]
    else:
        low = _concatenate(tiles, FIRST, COUNT // 2)
        both = tl.join(low, _concatenate(tiles, FIRST + COUNT // 2, COUNT // 2))
        result = tl.reshape(tl.permute(both, (0, 3, 1, 2)), (low.shape[0], 2 * low.shape[1], 1))
    return result


@triton.jit
def sum_rows(sums, squares, eps, INPUTS: tl.constexpr, NORM: tl.constexpr):
    """Sum [threads, up to 32 rows, 1] over the threads. With NORM, apply the RMSNorm's factor.

    At each step a lane hands half of its rows to another. That takes one shuffle for each row where
    `tl.sum` takes five, and leaves each lane only one row to finish.
    """
    WARPS: tl.constexpr = sums.shape[0] // 32
    ROWS: tl.constexpr = sums.shape[1]
    sums, lanes = tl.reshape(sums, (WARPS, 32, ROWS)), tl.arange(0, 32)[None, :, None]
    for step in tl.static_range(5):
        if 1 << step < ROWS:
            even, odd = tl.split(tl.reshape(sums, (WARPS, 32, ROWS >> step + 1, 2)))
            keeps_odd = (lanes >> step & 1) == 1
            partners = tl.broadcast_to(lanes ^ 1 << step, even.shape)
            given = tl.gather(tl.where(keeps_odd, even, odd), partners, 1)
            sums = tl.where(keeps_odd, odd, even) + given
    by_warp = tl.sum(tl.reshape(sums, (WARPS, 32 // ROWS, ROWS)), 1)
    if NORM:  # One pass through shared memory serves both sums.
        squares = tl.sum(tl.reshape(squares, (WARPS, 32)), 1, keep_dims=True)
        y, total = tl.split(tl.sum(tl.join(by_warp, tl.broadcast_to(squares, by_warp.shape)), 0))
        y *= tl.rsqrt(total / INPUTS + eps)
    else:
        y = tl.sum(by_warp, 0)
    return y
