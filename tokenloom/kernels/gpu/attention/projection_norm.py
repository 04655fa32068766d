"""RMS norms over all of a token's queries and all of its keys, which ranks hold in parts.

One kernel sums the squares, the ranks add their sums, and a second kernel scales. A program takes
one token's queries or its keys. Both kernels are bound by latency when decoding.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.data import ShardedNorm
from tokenloom.kernels.gpu.device import Gpu, await_inputs


def normalize_projections(
    gpu: Gpu,
    qkv: Tensor,
    norms: tuple[ShardedNorm, ShardedNorm],
    all_reduce: Callable[[Tensor], None],
) -> None:
    """Implement `Kernels.normalize_projections`."""
    (query, key), grid = norms, (2 * len(qkv),)
    means = gpu.scratch.new_empty(len(qkv), 2)
    sizes = {"QUERIES": len(query.weight), "KEYS": len(key.weight), "STRIDE": qkv.shape[1]}
    sizes["TILE"] = triton.next_power_of_2(len(query.weight))
    gpu.chain(_mean_squares, grid, qkv, means, query.share, key.share, eager=True, **sizes)
    all_reduce(means)
    gpu.chain(_scale, grid, qkv, means, query.weight, key.weight, query.eps, eager=True, **sizes)


@triton.jit
def _mean_squares(
    qkv, means, query_share, key_share,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    cells, inside, is_key = _own_values(qkv, QUERIES, KEYS, STRIDE, TILE)
    await_inputs(CHAINED)
    x = tl.load(cells, inside, 0.0).to(tl.float32)
    tl.store(means + tl.program_id(0), tl.sum(x * x) * tl.where(is_key, key_share, query_share))


@triton.jit
def _scale(
    qkv, means, query_weight, key_weight, eps,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    cells, inside, is_key = _own_values(qkv, QUERIES, KEYS, STRIDE, TILE)
    weight = tl.load(tl.where(is_key, key_weight, query_weight) + tl.arange(0, TILE), inside)
    await_inputs(CHAINED)
    scale = tl.rsqrt(tl.load(means + tl.program_id(0)) + eps)
    tl.store(cells, tl.load(cells, inside).to(tl.float32) * scale * weight, inside)


@triton.jit
def _own_values(
    qkv, QUERIES: tl.constexpr, KEYS: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr
):
    """Return the program's cells, which of them exist, and whether they are keys."""
    token, is_key, columns = tl.program_id(0) // 2, tl.program_id(0) % 2 == 1, tl.arange(0, TILE)
    cells = qkv + token.to(tl.int64) * STRIDE + tl.where(is_key, QUERIES, 0) + columns
    return cells, columns < tl.where(is_key, KEYS, QUERIES), is_key
