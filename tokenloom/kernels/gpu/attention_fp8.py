"""How attention multiplies keys and values that are in FP8, and rounds nothing else as coarsely.

Widening FP8 to float16 takes one instruction for two values, but only in registers.
"""

import triton
import triton.language as tl

from tokenloom.kernels.gpu.elementwise import fp8_scale

# A register with two pairs, sorted into their first bytes and their second.
_SORT = "{.reg .b16 even, odd; .reg .b32 t; prmt.b32 t, $1, 0, 0x3120; mov.b32 {even, odd}, t; "
_EVEN = tl.constexpr(_SORT + "cvt.rn.f16x2.e4m3x2 $0, even;}")
_ODD = tl.constexpr(_SORT + "cvt.rn.f16x2.e4m3x2 $0, odd;}")


@triton.jit
def widened(tile):
    if tile.dtype.is_fp8():
        tile = tile.to(tl.float16)
    return tile


@triton.jit
def in_two_parts(queries):
    """Queries in FP8, what that rounded away in FP8 too, and the scale of both.

    For many queries the matrix units take keys from shared memory. Two products in FP8 cost what
    one in 16 bits does, and spare the keys the way through registers.
    """
    exact = queries.to(tl.float32)
    scale = fp8_scale(exact)
    exact *= 1 / scale
    coarse = exact.to(tl.float8e4nv)
    return (coarse, (exact - coarse.to(tl.float32)).to(tl.float8e4nv)), scale


@triton.jit
def widened_byte(pairs, BYTE: tl.constexpr, CHAINED: tl.constexpr):
    """The even or the odd dimensions of values that were loaded two at a time, as int16.

    Shared memory transposes 16-bit values as it is read; bytes would be fetched one by one.
    """
    if CHAINED:
        code: tl.constexpr = _ODD if BYTE else _EVEN
        half = tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, True, 2)
    else:
        half = (pairs >> 8 * BYTE).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return half
