"""Tile sizes, from shape and device alone: nothing is tuned at run time.

Hopper's come from `benchmarks/kernels.py`. Other GPUs, and float32, get tiles that fit in 99 KB
of shared memory.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from tokenloom.kernels.gpu.device import Hardware


class VectorTile(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    prefetch: int = 0


class SkinnyTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    splits: int  # programs that share one output tile's inputs
    stages: int
    prefetch: int  # 128-byte lines of each weight row asked for before the input is ready
    warps: int = 4


class GatedTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int
    prefetch: int = 0  # tiles of keys asked for before the queries are ready
    registers: int | None = None  # a cap, where it lets one more program share a multiprocessor


def vector(hardware: Hardware, rows: int, outputs: int, inputs: int) -> VectorTile:
    return VectorTile(4, min(next_power_of_2(inputs), 1024), 4)


def skinny(hardware: Hardware, rows: int, outputs: int, inputs: int) -> SkinnyTile | None:
    """None where cuBLAS is faster."""
    if not hardware.hopper or rows > 64:
        return None
    tiles = cdiv(outputs, 64)
    splits = max(1, min(hardware.multiprocessors // tiles, inputs // 512))
    return SkinnyTile(max(16, next_power_of_2(rows)), 64, 128, splits, 4, 8)


def gated(hardware: Hardware, rows: int, outputs: int, inputs: int) -> GatedTile | None:
    """None where cuBLAS and a separate activation are faster."""
    return GatedTile(128, 128, 64, 4, 8) if hardware.hopper and rows >= 512 else None


def prefill(hardware: Hardware, head_bytes: int, block_size: int) -> AttentionTile:
    if hardware.hopper and head_bytes <= 256:
        return AttentionTile(128, min(block_size, 64), 3, 8)
    return AttentionTile(64, min(block_size, 32), 2, 4)


def decode(head_bytes: int, block_size: int) -> AttentionTile:
    return AttentionTile(16, min(block_size, 64 if head_bytes <= 256 else 32), 3, 4)


def decode_programs(hardware: Hardware) -> int:
    """How many decode attention programs it takes to use the memory's whole bandwidth."""
    return 2 * hardware.multiprocessors


SHORTEST_SPLIT = 128  # keys: below this, merging the parts costs more than sharing the work saves
