"""Chooses the experts' tiles, as `tiling.py` does for other kernels.

The sizes for Hopper come from `benchmarks/tune_experts.py`. `load` is the mean number of tokens for
each routed expert.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from tokenloom.kernels.gpu.device import Hardware


class ExpertTile(NamedTuple):
    """The tile of a grouped matmul."""

    outputs: int
    inputs: int
    stages: int
    warps: int
    prefetch: int = 0  # How many bytes of weights the whole kernel fetches before it waits.
    tail: int = 0  # A tile with at most this many pairs is multiplied as one of this size.
    registers: int | None = None  # A cap that lets one more program fit on a multiprocessor.
    in_place: bool = True
    bulk: bool = False


class VectorTile(NamedTuple):
    """The tile of one token's matrix-vector products."""

    outputs: int
    warps: int
    ahead: int  # How many steps of weights a program loads ahead of their use.


Plan = tuple[int, ExpertTile, ExpertTile]  # The pairs in a tile, then the tiles for up and down.


def for_floats(hardware: Hardware, load: float, itemsize: int) -> Plan:
    """Return the tiles for 16-bit or 32-bit weights."""
    rows = _rows(load)
    if not hardware.hopper or itemsize > 2:
        small = ExpertTile(64, 128 // itemsize, 3, 4)
        return min(rows, 64), small, small
    if rows == 128:
        return rows, ExpertTile(256, 64, 4, 8), ExpertTile(256, 64, 4, 8)
    down = ExpertTile(64, 128, 3, 4) if rows == 16 else ExpertTile(128, 64, 4, 4)
    return rows, ExpertTile(128, 128, 3, 4), down


def for_fp8(hardware: Hardware, load: float, by_block: bool) -> Plan:
    """Return the tiles for FP8 inputs and weights."""
    rows = _rows(load)
    if not hardware.hopper:
        return min(rows, 64), ExpertTile(64, 128, 3, 4), ExpertTile(64, 128, 3, 4)
    if rows <= 32:  # Memory is faster when a step reads 256 neighbouring bytes of each row.
        return rows, ExpertTile(64, 256, 3, 4), ExpertTile(64, 256, 3, 4)
    if rows == 64:
        return 64, ExpertTile(128, 128, 4, 4), ExpertTile(128, 128, 4 if by_block else 3, 4)
    return rows, ExpertTile(256, 128, 4, 8), ExpertTile(256, 128, 4, 8)


def for_codes(hardware: Hardware, load: float, itemsize: int) -> Plan:
    """Return the tiles for weights that are dequantized. Their inputs are one or two blocks."""
    rows = _rows(load)
    if itemsize > 2:
        return min(rows, 32), ExpertTile(64, 128, 2, 4), ExpertTile(64, 128, 2, 4)
    if not hardware.hopper:
        return min(rows, 64), ExpertTile(64, 128, 3, 4), ExpertTile(64, 128, 3, 4)
    tile = (
        ExpertTile(64, 256, 3, 4) if rows == 16 else ExpertTile(128, 128, 3, 4 if rows == 32 else 8)
    )
    return rows, tile, tile


def _rows(load: float) -> int:
    return 16 if load <= 8 else 32 if load <= 20 else 64 if load <= 48 else 128


def vectors(up_words: int, down_words: int) -> tuple[VectorTile, VectorTile]:
    """Return the tiles for one token, given the words in a row of up and in all rows of down."""
    up_warps, down_warps = (min(next_power_of_2(cdiv(n, 256)), 4) for n in (up_words, down_words))
    return VectorTile(8 if up_words <= 1024 else 4, up_warps, 2), VectorTile(4, down_warps, 3)
