"""The experts of a single token, as matrix-vector products on weights in any format.

The first kernel writes each choice's activations, times its routing weight. The second takes them
as one vector, and a row of every chosen expert as one row. The input is never rounded to FP8. Both
are bound by reading the weights, and by latency. Prefetching the second's weights from the first
was measured to be slower.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from tokenloom.kernels.data import ExpertWeights, Matrix, Norm, PackedMatrix
from tokenloom.kernels.gpu.device import Gpu, await_inputs
from tokenloom.kernels.gpu.experts import tiles
from tokenloom.kernels.gpu.experts.grouped import Stack, activate_columns, clamp_constants
from tokenloom.kernels.gpu.experts.routing import Routing
from tokenloom.kernels.gpu.linear.few_rows import tile_weight_rows
from tokenloom.kernels.gpu.linear.one_row import load_by_plane, multiply_words, prepare_inputs
from tokenloom.kernels.gpu.linear.unpack import BLOCK, planes

_RUN = tl.constexpr(8)  # The words that a thread loads at once. They must not span two groups.


def takes(weight: Matrix) -> bool:
    """Return whether these kernels can multiply by the weight."""
    if not isinstance(weight, PackedMatrix):
        return True
    return weight.order is None and Stack.of(weight).constants["GROUP"] % _RUN.value == 0


def run_experts(
    gpu: Gpu, hidden: Tensor, norm: Norm | None, weights: ExpertWeights, routing: Routing, add: bool
) -> None:
    """Run the experts that one token has chosen, with its RMSNorm if there is one."""
    width, inner_size, choices = hidden.shape[1], weights.inner_size, weights.choices
    up, down = Stack.of(weights.up), Stack.of(weights.down)
    up_tile, down_tile = tiles.for_one_token(weights.up)
    inner, gated = hidden.new_empty(choices, inner_size), weights.activation.gated
    gpu.chain(
        _vector_up, (cdiv(inner_size * (1 + gated), up_tile.outputs), choices),
        hidden, norm and norm.weight, *up.tensors, weights.up_bias, *routing, inner,
        norm.eps if norm else 0.0, **up.constants, **clamp_constants(weights.clamp),
        WIDTH=inner_size, ACTIVATION=weights.activation.value, GATED=gated,
        KNOWN=0 if weights.partial else weights.shared, SKIPS=weights.partial,
        TILE_OUT=up_tile.outputs, THREADS=32 * up_tile.warps, AHEAD=up_tile.ahead,
        num_warps=up_tile.warps,
    )  # fmt: skip
    gpu.chain(
        _vector_down, (cdiv(width, down_tile.outputs),),
        inner, *down.tensors, weights.down_bias, routing.ids,
        None if weights.down_bias is None else routing.weights, hidden,
        eager=True, **down.constants, WIDTH=width, CHOICES=choices, ADD=add, SKIPS=weights.partial,
        TILE_OUT=down_tile.outputs, THREADS=32 * down_tile.warps, AHEAD=down_tile.ahead,
        num_warps=down_tile.warps,
    )  # fmt: skip


@triton.jit
def _vector_up(
    x, norm_weight, words, scales, zeros, row_scales, bias, topk_ids, topk_weights, out, eps,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr, WORDS: tl.constexpr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    KNOWN: tl.constexpr, SKIPS: tl.constexpr, TILE_OUT: tl.constexpr, THREADS: tl.constexpr,
    AHEAD: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute some activations of one choice. The first KNOWN choices need not wait for routing."""
    ROWS: tl.constexpr = WIDTH * (1 + GATED)
    column, choice = tl.program_id(0), tl.program_id(1)
    expert = choice
    if choice >= KNOWN:
        await_inputs(CHAINED)
        expert = tl.load(topk_ids + choice)
    if SKIPS:
        if expert < 0:
            return
    rows = tile_weight_rows(column, WIDTH, TILE_OUT, ACTIVATION).to(tl.int32)
    if bias is not None:
        biases = tl.load(bias + expert * ROWS + rows[None, :])
    y, squares, factor = _multiply(
        x, norm_weight, words, scales, zeros, row_scales, (expert,), rows, topk_weights + choice,
        ROWS, INPUTS, GROUP, ENCODING, WORDS, False, THREADS, AHEAD, CHAINED,
    )  # fmt: skip
    y = tl.trans(tl.sum(y, 0))
    if norm_weight is not None:  # The norm's factor is a scalar, so it can follow the matmul.
        y *= tl.rsqrt(tl.sum(squares, 0) / INPUTS + eps)
    if bias is not None:
        y += biases
    y = activate_columns(y, ACTIVATION, GATED, LIMIT, ALPHA) * factor
    columns = column * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + choice * WIDTH + columns, y, columns < WIDTH)


@triton.jit
def _vector_down(
    x, words, scales, zeros, row_scales, bias, topk_ids, topk_weights, out,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr, WORDS: tl.constexpr,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, ADD: tl.constexpr, SKIPS: tl.constexpr,
    TILE_OUT: tl.constexpr, THREADS: tl.constexpr, AHEAD: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Compute some outputs, summed over the chosen experts.

    The previous kernel must not be launched eagerly. The routing and `out` are then complete before
    this kernel starts, so it can load them, and its first weights, without waiting.
    """
    experts = ()
    for choice in tl.static_range(CHOICES):
        experts += (tl.load(topk_ids + choice, cache_modifier=".cg"),)
    columns = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    cells, inside = out + columns[:, None], columns[:, None] < WIDTH
    residual = tl.load(cells, inside, cache_modifier=".cg") if ADD else 0.0
    if bias is not None:
        for choice in tl.static_range(CHOICES):
            own = bias + experts[choice] * WIDTH + columns[:, None]
            weight = tl.load(topk_weights + choice, cache_modifier=".cg")
            held = columns[:, None] < tl.where(experts[choice] < 0, 0, WIDTH)
            residual += weight * tl.load(own, held, 0.0)
    y, _, _ = _multiply(
        x, None, words, scales, zeros, row_scales, experts, tl.minimum(columns, WIDTH - 1), None,
        WIDTH, INPUTS, GROUP, ENCODING, WORDS, SKIPS, THREADS, AHEAD, CHAINED,
    )  # fmt: skip
    tl.store(cells, tl.sum(y, 0) + residual, inside)


@triton.jit
def _multiply(
    x, norm_weight, words, scales, zeros, row_scales, experts, rows, weight,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, ENCODING: tl.constexpr,
    WORDS: tl.constexpr, SKIPS: tl.constexpr, THREADS: tl.constexpr, AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Multiply `rows` of each of the `experts` by its row of `x`, and sum over the experts.

    Tensors are [threads, rows, a run of words]. Return each thread's sums, the squares of its
    inputs, and the scalar at `weight`. It waits for the previous kernel after AHEAD steps' loads.
    """
    RUNS: tl.constexpr = (WORDS + _RUN - 1) // _RUN  # in one expert's row
    STEPS: tl.constexpr = (len(experts) * RUNS + THREADS - 1) // THREADS
    TILE: tl.constexpr = rows.shape[0]
    threads, lanes = tl.arange(0, THREADS)[:, None, None], tl.arange(0, THREADS * _RUN)[None, :]
    sums, squares = tl.zeros((THREADS, TILE, 1), tl.float32), tl.zeros((THREADS, 1, 1), tl.float32)
    loaded, factor = (), 1.0
    for step in tl.static_range(-AHEAD, STEPS):
        if step == 0:
            await_inputs(CHAINED)
            if weight is not None:
                factor = tl.load(weight)
        if step + AHEAD < STEPS:
            # The load has two dimensions, so that every version of Triton lays threads along a row.
            runs = lanes // _RUN
            expert, _, run, live = _locate(experts, runs, step + AHEAD, THREADS, RUNS, SKIPS)
            cells = words + (expert * ROWS + rows[:, None]) * WORDS + run * _RUN + lanes % _RUN
            if WORDS < RUNS * _RUN:
                live &= run * _RUN + lanes % _RUN < WORDS
            codes = tl.load(cells, live, 0.0, eviction_policy="evict_first")
            codes = tl.permute(tl.reshape(codes, (TILE, THREADS, _RUN)), (1, 0, 2))
            expert, _, run, _ = _locate(experts, threads, step + AHEAD, THREADS, RUNS, SKIPS)
            own_rows = expert * ROWS + rows[None, :, None]
            by_row = 1.0 if row_scales is None else tl.load(row_scales + own_rows)
            if ENCODING is None:
                loaded += ((codes, (), (), by_row),)
            else:
                firsts = _first_input(run, ENCODING)
                loaded += ((
                    codes, load_by_plane(scales, own_rows, firsts, INPUTS, GROUP, ENCODING),
                    load_by_plane(zeros, own_rows, firsts, INPUTS, GROUP, ENCODING), by_row,
                ),)  # fmt: skip
        if step >= 0:
            _, choice, run, live = _locate(experts, threads, step, THREADS, RUNS, SKIPS)
            if ENCODING is None:
                at = run * _RUN + tl.arange(0, _RUN)[None, None, :]
                inputs = tl.load(x + choice * INPUTS + at, at < INPUTS, 0.0).to(tl.float32)
                own_squares = tl.sum(inputs * inputs, 2, keep_dims=True)
                if norm_weight is not None:
                    inputs *= tl.load(norm_weight + at, at < INPUTS, 0.0)
                part = tl.sum(loaded[step][0].to(tl.float32) * inputs, 2, keep_dims=True)
            else:
                inputs, own_squares = prepare_inputs(
                    x + choice * INPUTS, norm_weight, _first_input(run, ENCODING),
                    tl.zeros_like(squares), INPUTS, ENCODING, BLOCK.value,
                )  # fmt: skip
                part = multiply_words(loaded[step][:3], inputs, ENCODING)
            sums += tl.where(live, part * loaded[step][3], 0.0)
            squares += tl.where(live, own_squares, 0.0)
    return sums, squares, factor


@triton.jit
def _locate(
    experts, threads, STEP: tl.constexpr, THREADS: tl.constexpr, RUNS: tl.constexpr,
    SKIPS: tl.constexpr,
):  # fmt: skip
    """Return the expert, choice and run that threads take in a step, and whether they have one.

    Those that have none get a place that is safe to read.
    """
    FIRST: tl.constexpr = STEP * THREADS // RUNS
    LAST: tl.constexpr = min((STEP * THREADS + THREADS - 1) // RUNS, len(experts) - 1)
    index = STEP * THREADS + threads
    expert, choice = tl.zeros_like(index) + experts[FIRST], tl.zeros_like(index) + FIRST
    for later in tl.static_range(FIRST + 1, LAST + 1):
        expert = tl.where(index >= later * RUNS, experts[later], expert)
        choice = tl.where(index >= later * RUNS, later, choice)
    live = index < len(experts) * RUNS
    if SKIPS:
        expert, live = tl.maximum(expert, 0), live & (expert >= 0)
    return expert.to(tl.int64), choice, tl.minimum(index - choice * RUNS, RUNS - 1), live


@triton.jit
def _first_input(run, ENCODING: tl.constexpr):
    """Return the input that a run's first code multiplies."""
    RUNS: tl.constexpr = BLOCK // planes(ENCODING) // _RUN  # in a block
    return run // RUNS * BLOCK + run % RUNS * _RUN
