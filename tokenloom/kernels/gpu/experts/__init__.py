"""The fused mixture of experts: routing, grouping by expert, two matmuls and the weighted sum.

The host never reads the routing, so all of it can run in a CUDA graph. Expert weights are [experts
* outputs, inputs]. A *pair* is one of a token's top-k choices, numbered `token * ACTIVE + choice`.
A *tile* is up to TILE_ROWS pairs of one expert. Routing numbers the experts that this rank holds
from 0, and gives -1 to a pair whose expert is on another rank, which the later kernels skip.

Routing and grouping are bound by latency, and the sum by memory bandwidth. With few tokens for each
expert, the matmuls are bound by reading each chosen expert once; with a few hundred, by the tensor
cores. `floats.py` has the matmuls for 16-bit and FP8 values, and `packed.py` those for codes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom.kernels.data import ExpertWeights, Norm, PackedMatrix, ScaledMatrix
from tokenloom.kernels.gpu import tiling
from tokenloom.kernels.gpu.device import Gpu, await_inputs
from tokenloom.kernels.gpu.experts import floats, packed
from tokenloom.kernels.gpu.linear import linear
from tokenloom.kernels.gpu.linear.elementwise import normalize, quantize

_SUMMED_COLUMNS = 1024  # The columns that one program of `_combine` sums.
_TAKEN = tl.constexpr(-0x7FFFFFFF)  # Marks an expert that is already chosen; below every score.


def fused_moe(
    gpu: Gpu, hidden: Tensor, norm: Norm | None, weights: ExpertWeights, count: Tensor, add: bool
) -> None:
    """Implement `Kernels.fused_moe`."""
    fuses_norm = len(hidden) == 1 and norm is not None and norm.bias is None  # only an RMSNorm
    if fuses_norm and all(map(packed.has_vector_kernel, (weights.up, weights.down))):
        assert norm is not None
        _one_token(gpu, hidden, norm, weights, add)
    else:
        _many_tokens(gpu, hidden, norm, weights, count, add)


def _one_token(gpu: Gpu, hidden: Tensor, norm: Norm, weights: ExpertWeights, add: bool) -> None:
    """Run a single token's experts as matrix-vector products, which need no grouping."""
    logits = linear(gpu, hidden, weights.router.weight, norm=norm, dtype=torch.float32)
    topk_ids, topk_weights = _route(gpu, logits, weights, None, None)
    run = packed.one_token if isinstance(weights.down, PackedMatrix) else floats.one_token
    run(gpu, hidden, norm, weights, topk_ids, topk_weights, add)


def _many_tokens(
    gpu: Gpu, hidden: Tensor, norm: Norm | None, weights: ExpertWeights, count: Tensor, add: bool
) -> None:
    """Group the tokens by expert, run two grouped matmuls, and sum each token's outputs."""
    experts, width, pairs = len(weights.held), hidden.shape[1], len(hidden) * weights.router.active
    rows, up, down = choose_tiles(gpu, weights, pairs / weights.router.experts, hidden.itemsize)
    # Each expert may end in a tile of one pair, and has at most one pair of each token.
    max_tiles = min(
        pairs, (pairs + experts * (rows - 1)) // rows, experts * cdiv(len(hidden), rows)
    )
    max_tiles = cdiv(max_tiles, floats.BAND.value) * floats.BAND.value
    tiles = floats.Tiles(
        count.new_empty(1), count.new_empty(max_tiles), count.new_empty(max_tiles, rows)
    )

    x = hidden if norm is None else normalize(gpu, hidden, norm)
    logits = linear(gpu, x, weights.router.weight, dtype=torch.float32)
    topk_ids, topk_weights = _route(gpu, logits, weights, count, tiles.used)
    gpu.chain(
        _group_by_expert, (experts,), topk_ids, *tiles, pairs,
        TILE_ROWS=rows, STEP=32 * rows, num_warps=4 if rows < 64 else 8,
    )  # fmt: skip
    inner, outputs = x.new_empty(pairs, weights.inner_size), x.new_empty(pairs, width)
    for source, weight, out, tile in (
        (x, weights.up, inner, up),
        (inner, weights.down, outputs, down),
    ):
        if isinstance(weight, PackedMatrix):
            packed.grouped_matmul(gpu, source, weight, out, topk_ids, tiles, tile, out is inner)
        else:
            rounded = quantize(gpu, source, None) if isinstance(weight, ScaledMatrix) else source
            floats.grouped_matmul(gpu, rounded, weight, out, tiles, tile, out is inner)
    gpu.chain(
        _combine, (len(x), cdiv(width, _SUMMED_COLUMNS)),
        outputs, topk_ids if weights.partial else None, topk_weights, count, hidden,
        eager=True, WIDTH=width, ACTIVE=weights.router.active, ADD=add, TILE=_SUMMED_COLUMNS,
    )  # fmt: skip


def choose_tiles(
    gpu: Gpu, weights: ExpertWeights, load: float, itemsize: int
) -> tuple[int, tiling.ExpertTile, tiling.ExpertTile]:
    """Return the rows of a tile and the tiles of both matmuls, for the kernel that will run."""
    if isinstance(weights.down, Tensor):
        return tiling.experts(gpu.hardware, load, itemsize)
    if isinstance(weights.down, ScaledMatrix):
        return tiling.fp8_experts(gpu.hardware, load, by_block=False)
    if packed.rounds_inputs(gpu, weights.down):
        return tiling.fp8_experts(gpu.hardware, load, by_block=True)
    return tiling.packed_experts(gpu.hardware, load, itemsize)


def _route(
    gpu: Gpu,
    logits: Tensor,
    weights: ExpertWeights,
    count: Tensor | None,
    tile_count: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return each token's top-k expert ids, best first, and their routing weights."""
    tokens, experts = logits.shape
    topk_weights = logits.new_empty(tokens, weights.router.active)
    topk_ids = torch.empty_like(topk_weights, dtype=torch.int32)
    gpu.chain(
        _route_kernel, (tokens,), logits, count, topk_ids, topk_weights, tile_count,
        eager=True, EXPERTS=experts, ACTIVE=weights.router.active,
        RENORMALIZED=weights.router.renormalized,
        FIRST=weights.held.start, HELD=len(weights.held), TILE=next_power_of_2(experts),
        num_warps=1,
    )  # fmt: skip
    return topk_ids, topk_weights


@triton.jit
def _route_kernel(
    logits, count, topk_ids, topk_weights, tile_count,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, RENORMALIZED: tl.constexpr, FIRST: tl.constexpr,
    HELD: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Pick one token's top-k experts. Padding tokens get -1, so that they read no weights."""
    token, expert = tl.program_id(0), tl.arange(0, TILE)
    await_inputs(CHAINED)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    # Map scores to ordered integers: a warp reduces those in one step, and NaN gets a rank too.
    keys = scores.to(tl.int32, bitcast=True)
    keys = tl.maximum(tl.where(keys < 0, keys ^ 0x7FFFFFFF, keys), _TAKEN + 1)
    keys, choice = tl.where(expert < EXPERTS, keys, _TAKEN), tl.full((TILE,), ACTIVE, tl.int32)
    for rank in tl.static_range(ACTIVE):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, TILE))
        keys, choice = tl.where(best, _TAKEN, keys), tl.where(best, rank, choice)
    probabilities = tl.exp(scores - tl.max(scores))
    if RENORMALIZED:
        probabilities = tl.where(choice < ACTIVE, probabilities, 0.0)
    tl.store(
        topk_weights + token * ACTIVE + choice,
        probabilities / tl.sum(probabilities),
        choice < ACTIVE,
    )
    if HELD < EXPERTS:
        expert = tl.where((expert >= FIRST) & (expert < FIRST + HELD), expert - FIRST, -1)
    if count is not None:
        expert = tl.where(token < tl.load(count), expert, -1)
        tl.store(tile_count, 0, token == 0)
    tl.store(topk_ids + token * ACTIVE + choice, expert, choice < ACTIVE)


@triton.jit(do_not_specialize=["pairs"])
def _group_by_expert(
    topk_ids, tile_count, tile_experts, tile_pairs, pairs,
    TILE_ROWS: tl.constexpr, STEP: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Collect one expert's pairs into the next free tiles, and pad the last tile with -1."""
    expert, lanes = tl.program_id(0), tl.arange(0, STEP)
    await_inputs(CHAINED)
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, pairs, STEP):
        found += (tl.load(topk_ids + start + lanes, start + lanes < pairs, -1) == expert).to(
            tl.int32
        )
    tiles = tl.cdiv(tl.sum(found), TILE_ROWS)
    if tiles > 0:
        first = tl.atomic_add(tile_count, tiles, sem="relaxed")
        at = first * TILE_ROWS
        for start in range(0, pairs, STEP):
            own = tl.load(topk_ids + start + lanes, start + lanes < pairs, -1) == expert
            tl.store(tile_pairs + at + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, own)
            at += tl.sum(own.to(tl.int32))
        spare = at + tl.arange(0, TILE_ROWS)
        tl.store(tile_pairs + spare, -1, spare < (first + tiles) * TILE_ROWS)
        for start in range(0, tiles, STEP):
            tl.store(tile_experts + first + start + lanes, expert, start + lanes < tiles)


@triton.jit
def _combine(
    outputs, topk_ids, topk_weights, count, hidden,
    WIDTH: tl.constexpr, ACTIVE: tl.constexpr, ADD: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Sum a token's expert outputs in top-k order, so the result does not depend on the tiling."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < tl.where(token < tl.load(count), WIDTH, 0)
    await_inputs(CHAINED)
    total = tl.zeros((TILE,), tl.float32)
    for choice in tl.static_range(ACTIVE):
        pair, computed = token * ACTIVE + choice, inside
        if topk_ids is not None:
            computed = columns < tl.where(tl.load(topk_ids + pair) < 0, 0, WIDTH)
        total += tl.load(topk_weights + pair) * tl.load(
            outputs + pair * WIDTH + columns, computed, 0.0
        )
    if ADD:
        total += tl.load(hidden + token * WIDTH + columns, inside, 0.0)
    tl.store(hidden + token * WIDTH + columns, total, columns < WIDTH)
