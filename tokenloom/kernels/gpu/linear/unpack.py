"""Device functions that load a tile of a `PackedMatrix` and dequantize it in registers.

Each plane of a block is decoded elementwise, and joining the planes only renames registers, so the
weights reach the tensor cores without changing threads. Triton arranges that only if they are
computed from constants and from loads of the same loop step: a `tl.arange` or a value from an
earlier step sends them through shared memory. `weight_rows` is a vector of int64.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from tokenloom.kernels.data import FP8, PACKED_BLOCK, Encoding, PackedMatrix

BLOCK = tl.constexpr(PACKED_BLOCK)
INT4, INT8 = tl.constexpr(Encoding.INT4.value), tl.constexpr(Encoding.INT8.value)
E2M1, E4M3 = tl.constexpr(Encoding.E2M1.value), tl.constexpr(Encoding.E4M3.value)
_SHRINK = tl.constexpr(64)  # See `_shrunken_mxfp4`.


def operands(matrix: PackedMatrix) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the words, scales and zero points. FP8 scales go as int8, since sm80 has no FP8."""
    scales = matrix.scales.view(torch.int8) if matrix.scales.dtype == FP8 else matrix.scales
    return matrix.words, scales, matrix.zeros


def layout(matrix: PackedMatrix) -> dict[str, Any]:
    """Return the compile-time constants that describe the matrix."""
    padded = matrix.inputs + -matrix.inputs % PACKED_BLOCK
    group = padded if matrix.group >= matrix.inputs else matrix.group
    return {"INPUTS": matrix.inputs, "GROUP": group, "ENCODING": matrix.encoding.value}


@triton.constexpr_function
def planes(encoding):
    """Return the number of codes in a word."""
    return 16 // Encoding(encoding).bits


@triton.constexpr_function
def row_words(inputs, encoding):
    """Return the number of words in a row."""
    return (inputs + -inputs % PACKED_BLOCK) // planes(encoding)


@triton.constexpr_function
def row_groups(inputs, group):
    """Return the number of scales in a row."""
    return -(-(inputs + -inputs % PACKED_BLOCK) // group)


@triton.constexpr_function
def widening_factor(encoding):
    """Return the power of two by which `_widen` makes a float code too small."""
    return 2.0**126 if encoding == Encoding.E2M1 else 2.0**120


@triton.constexpr_function
def fills_blocks(group):
    """Return whether all the inputs of a block are in one group."""
    return group % PACKED_BLOCK == 0


@triton.constexpr_function
def _gcd(first, second):
    return math.gcd(first, second)


@triton.constexpr_function
def _entries_per_load(inputs, group, tile, bits):
    """Return how many of a row's scales or zero points fit in one aligned load."""
    if PACKED_BLOCK % group:
        return 1
    return math.gcd(row_groups(inputs, group), tile // group, 64 // bits)


@triton.constexpr_function
def _unsigned(bits):
    return tl.dtype(f"uint{bits}")


@triton.jit
def scale_rows(weight_rows, SQUARE: tl.constexpr):
    """Return the rows at which to read scales. All rows of a square block read its first row's."""
    return weight_rows & -BLOCK if SQUARE else weight_rows


@triton.jit
def multiply_codes(
    x_rows, words, scales, zeros, weight_rows, table_rows, next_scales, first, end,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr, TILE_IN: tl.constexpr,
    STAGES: tl.constexpr = None,
):  # fmt: skip
    """Return the products of the inputs from `first` to `end`, as float32 [weights, tokens].

    `x_rows` points to each token's inputs. `first` is a multiple of TILE_IN, which is whole blocks.
    `table_rows` are the `scale_rows`, and `next_scales` their `load_block_scales` at `first`.
    """
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    # With few tokens there are no more sums than weights, so it is cheaper to scale the sums.
    SCALE_SUMS: tl.constexpr = fills_blocks(GROUP) and x_rows.shape[0] <= 64
    MXFP4: tl.constexpr = ENCODING == E2M1 and scales.dtype.element_ty == tl.uint8
    SHRUNK: tl.constexpr = MXFP4 and DTYPE == tl.bfloat16 and not SCALE_SUMS
    sums = tl.zeros((weight_rows.shape[0], x_rows.shape[0]), tl.float32)
    for step in tl.range((end - first + TILE_IN - 1) // TILE_IN, num_stages=STAGES):
        start = first + step * TILE_IN
        if SCALE_SUMS:  # Triton loads ahead only what goes into a dot.
            stored = next_scales
            following = start + TILE_IN
            next_scales = load_block_scales(scales, table_rows, following, INPUTS, GROUP, TILE_IN)
        else:
            await_dots()
            stored = load_block_scales(scales, table_rows, start, INPUTS, GROUP, TILE_IN)
        stored_zeros = load_block_scales(zeros, table_rows, start, INPUTS, GROUP, TILE_IN)
        for block in tl.static_range(TILE_IN // BLOCK):
            codes = load_block(words, weight_rows, start + block * BLOCK, INPUTS, ENCODING)
            own = block_entries(scales, stored, block, GROUP)
            own_zeros = block_entries(zeros, stored_zeros, block, GROUP)
            if SHRUNK:
                left = _shrunken_mxfp4(codes, own)
            else:
                own_scales = () if SCALE_SUMS else own
                left = dequantize_block(codes, own_scales, own_zeros, ENCODING, DTYPE)
            lanes = start + block * BLOCK + tl.arange(0, BLOCK)[None, :]
            cells = x_rows[:, None] + lanes
            right = tl.load(cells) if INPUTS % TILE_IN == 0 else tl.load(cells, lanes < INPUTS, 0.0)
            if SCALE_SUMS:
                part = tl.dot(left, tl.trans(right), input_precision="ieee")
                sums += part * decode_scales(own[0])
            else:
                sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    return sums * 2.0**_SHRINK if SHRUNK else sums


@triton.jit
def await_dots():
    """Begin a loop step whose dot takes its left operand from registers: wait for the last one's.

    On Hopper, Triton would let this step overwrite them while the tensor cores may still read.
    Waiting here, and not right after the dot, lets the step's copies be issued while it runs.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def load_block(words, weight_rows, first, INPUTS: tl.constexpr, ENCODING: tl.constexpr):
    """Load the words of the block that starts at input `first`. Past the edge, the last repeats.

    A wider load that is then split into blocks is slower: Triton would not swizzle its buffer.
    """
    WIDTH: tl.constexpr = BLOCK // planes(ENCODING)
    lanes = tl.minimum(first // BLOCK, (INPUTS - 1) // BLOCK) * WIDTH + tl.arange(0, WIDTH)
    cells = words + weight_rows[:, None] * row_words(INPUTS, ENCODING) + lanes[None, :]
    return tl.load(cells, eviction_policy="evict_first")


@triton.jit
def load_block_scales(
    table, weight_rows, start, INPUTS: tl.constexpr, GROUP: tl.constexpr, TILE_IN: tl.constexpr
):
    """Load a tile's scales or zero points, for `block_entries`. `table` may be None.

    Neighbouring entries are read as one integer, since a load costs the same for 1 byte or 8.
    """
    stored = ()
    if table is not None:
        BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
        COUNT: tl.constexpr = _entries_per_load(INPUTS, GROUP, TILE_IN, BITS)
        wide = table.to(tl.pointer_type(_unsigned(COUNT * BITS)))
        for offset in tl.static_range(0, TILE_IN, COUNT * _gcd(GROUP, BLOCK)):
            cells = _cells(wide, weight_rows[:, None], start + offset, INPUTS, COUNT * GROUP)
            stored += (tl.load(cells),)
    return stored


@triton.jit
def block_entries(table, stored, INDEX: tl.constexpr, GROUP: tl.constexpr):
    """Return the entries for equal parts of a tile's block, each [rows, 1] in the table's type."""
    entries = ()
    if table is not None:
        BITS: tl.constexpr = table.dtype.element_ty.primitive_bitwidth
        COUNT: tl.constexpr = stored[0].dtype.primitive_bitwidth // BITS
        PARTS: tl.constexpr = BLOCK // _gcd(GROUP, BLOCK)
        for part in tl.static_range(INDEX * PARTS, (INDEX + 1) * PARTS):
            bits = (stored[part // COUNT] >> part % COUNT * BITS).to(_unsigned(BITS))
            entries += (bits.to(table.dtype.element_ty, bitcast=True),)
    return entries


@triton.jit
def decode_scales(scale):
    """Convert scales from their stored type to float32."""
    if scale.dtype == tl.uint8:  # E8M0 is the exponent of a float32.
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scale.dtype == tl.int8:
        scale = _widen(scale, 0, E4M3) * widening_factor(E4M3)
    return scale.to(tl.float32)


@triton.jit
def load_groups(table, weight_rows, inputs, INPUTS: tl.constexpr, GROUP: tl.constexpr):
    """Load the entries for these rows and inputs from a table of scales or zero points."""
    return tl.load(_cells(table, weight_rows, inputs, INPUTS, GROUP))


@triton.jit
def _cells(table, weight_rows, inputs, INPUTS: tl.constexpr, GROUP: tl.constexpr):
    """Point to the entries for these rows and inputs. Past the edge, the last repeats."""
    GROUPS: tl.constexpr = row_groups(INPUTS, GROUP)
    return table + tl.minimum(inputs // GROUP, GROUPS - 1) + weight_rows * GROUPS


@triton.jit
def _widen(codes, PLANE: tl.constexpr, ENCODING: tl.constexpr):
    """Move a plane's float codes into the fields of a float32, without correcting the exponent."""
    top = codes.to(tl.int32) << (32 - 16 // planes(ENCODING) * (PLANE + 1))
    # The shift copies the sign, and the mask keeps its first copy, the exponent and the mantissa.
    fields = (top >> 6) & -0x7E400000 if ENCODING == E2M1 else (top >> 4) & -0x78100000
    return fields.to(tl.float32, bitcast=True)


@triton.jit
def decode_plane(codes, zero, PLANE: tl.constexpr, ENCODING: tl.constexpr):
    """Return the values of one plane's codes in float32. Only integers use the zero point."""
    BITS: tl.constexpr = 16 // planes(ENCODING)
    if ENCODING <= INT8:  # The code becomes the low mantissa bits of 2 ** 23.
        code = codes.to(tl.int32) >> BITS * PLANE & (1 << BITS) - 1
        values = (code | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)
    else:
        values = _widen(codes, PLANE, ENCODING) * widening_factor(ENCODING)
    return values


@triton.jit
def dequantize_block(codes, scales, zeros, ENCODING: tl.constexpr, DTYPE: tl.constexpr):
    """Return the weights of the block `codes`, given the `block_entries` of its two tables.

    Without scales, return the values of the codes.
    """
    WIDTH: tl.constexpr = codes.shape[1]
    BITS: tl.constexpr = 16 // planes(ENCODING)
    # An 8-bit integer does not fit in the mantissa of a bfloat16.
    IN_PAIRS: tl.constexpr = DTYPE != tl.float32 and ENCODING != INT8
    zero, result = tl.full((1, 1), 1 << BITS - 1, tl.float32), ()
    for plane in tl.static_range(planes(ENCODING)):
        if len(zeros) > 0:
            zero = _by_input(zeros, plane * WIDTH, WIDTH).to(tl.float32)
        if IN_PAIRS:
            values = _decode_pairs(codes, zero, plane, ENCODING, DTYPE)
        else:
            values = decode_plane(codes, zero, plane, ENCODING)
        if len(scales) > 0:
            scale = _by_input(scales, plane * WIDTH, WIDTH)
            if IN_PAIRS and (scale.dtype == DTYPE or scale.dtype.is_int()):
                values = _fma_pairs(values, decode_scales(scale).to(DTYPE), tl.zeros((1, 1), DTYPE))
            else:  # Rounding the scale would give a whole group the same error.
                values = values.to(tl.float32) * decode_scales(scale)
        result += (values.to(DTYPE),)
    return _join_planes(result)


@triton.jit
def _shrunken_mxfp4(codes, scales):
    """Return a block of MXFP4 in bfloat16, divided by 2 ** _SHRINK.

    One multiplication then both corrects a code's exponent and scales it. The weights are exact for
    scales from 2 ** -61 to 2 ** 65. Larger ones give infinities, which fail the request.
    """
    WIDTH: tl.constexpr = codes.shape[1]
    result = ()
    for plane in tl.static_range(4):
        exponent = _by_input(scales, plane * WIDTH, WIDTH).to(tl.int32) + (126 - _SHRINK)
        factor = (tl.minimum(exponent, 255) << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
        bits = tl.inline_asm_elementwise(
            decoding_ptx(plane, E2M1, True), "=r,r", [codes], tl.bfloat16, True, 2
        )
        result += (_fma_pairs(bits, factor, tl.zeros((1, 1), tl.bfloat16)),)
    return _join_planes(result)


@triton.jit
def _join_planes(by_plane):
    """Put a block's two or four planes side by side."""
    joined = tl.join(by_plane[0], by_plane[1])
    if len(by_plane) == 4:
        joined = tl.permute(tl.join(joined, tl.join(by_plane[2], by_plane[3])), (0, 3, 2, 1))
    else:
        joined = tl.permute(joined, (0, 2, 1))
    return tl.reshape(joined, (joined.shape[0], BLOCK))


@triton.jit
def _by_input(entries, FIRST: tl.constexpr, WIDTH: tl.constexpr):
    """Return a block's entries for WIDTH inputs from FIRST on. They broadcast to [rows, WIDTH]."""
    STEP: tl.constexpr = BLOCK // len(entries)
    if STEP >= WIDTH:
        chosen = entries[FIRST // STEP]
    else:
        low = _by_input(entries, FIRST, WIDTH // 2)
        both = tl.permute(
            tl.join(low, _by_input(entries, FIRST + WIDTH // 2, WIDTH // 2)), (0, 2, 1)
        )
        both = tl.broadcast_to(both, (low.shape[0], 2, WIDTH // 2))
        chosen = tl.reshape(both, (low.shape[0], WIDTH))
    return chosen


@triton.jit
def _decode_pairs(codes, zero, PLANE: tl.constexpr, ENCODING: tl.constexpr, DTYPE: tl.constexpr):
    """Return the exact values of a plane's codes in a 16-bit type, two for each instruction."""
    BF16: tl.constexpr = DTYPE == tl.bfloat16
    if ENCODING == INT4:
        factor: tl.constexpr = 1.0
        offset = (-(128.0 if BF16 else 1024.0) - zero).to(DTYPE)
    else:
        factor: tl.constexpr = widening_factor(ENCODING) / (1.0 if BF16 else 2.0**112)
        offset = tl.zeros((1, 1), DTYPE)
    bits = tl.inline_asm_elementwise(
        decoding_ptx(PLANE, ENCODING, BF16), "=r,r", [codes], offset.dtype, True, 2
    )
    return _fma_pairs(bits, tl.full((1, 1), factor, tl.float32).to(DTYPE), offset)


@triton.constexpr_function
def decoding_ptx(plane, encoding, bf16, target="$0"):
    """Return the PTX that moves one plane of the two words in $1 into two 16-bit floats' fields.

    A `lop3` with the table 0xEA computes a & b | c.
    """
    if encoding == Encoding.INT4:  # The code becomes the low mantissa bits of 128 or 1024.
        power = 0x43004300 if bf16 else 0x64006400
        code = f"shr.b32 t, $1, {4 * plane}; lop3.b32 {target}, t, 0xF000F, {power}, 0xEA;"
    elif encoding == Encoding.E4M3:  # Each byte's sign is copied into the byte above it.
        shift = 4 if bf16 else 7
        code = (
            f"prmt.b32 t, $1, 0, {0xA280 + 0x1111 * plane}; shl.b32 t, t, {shift};"
            f"and.b32 {target}, t, {0x80008000 | 0x7F007F << shift};"
        )
    elif bf16:  # One multiplication puts a copy of the code at the sign and one at the exponent.
        low = plane % 2 * 4
        code = (
            f"shr.b32 t, $1, {plane // 2 * 8}; and.b32 t, t, {0xF000F << low};"
            f"mul.lo.u32 t, t, {0x1040 >> low}; and.b32 {target}, t, 0x81C081C0;"
        )
    else:  # In float16 those copies would overlap. Two planes share all but the last instruction.
        move = "shr.b32 m, $1, 3;" if plane % 2 else "shl.b32 m, $1, 1;"
        code = f"shl.b32 t, $1, {4 - plane % 2 * 4}; {move} and.b32 m, m, 0x0E0E0E0E;"
        code += "lop3.b32 t, t, 0x80808080, m, 0xEA;"
        code += f"prmt.b32 {target}, t, 0, {0x2404 + plane // 2 * 0x1010};"
    return f"{{.reg .b32 t, m; {code}}}"


@triton.jit
def _fma_pairs(x, factor, offset):
    """Return x * factor + offset in a 16-bit type."""
    KIND: tl.constexpr = "bf16x2" if x.dtype == tl.bfloat16 else "f16x2"
    return tl.inline_asm_elementwise(
        "fma.rn." + KIND + " $0, $1, $2, $3;", "=r,r,r,r", [x, factor, offset], x.dtype, True, 2
    )
