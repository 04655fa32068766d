"""Times each kernel over a range of tiles, beside the tile that `tiling.py` picks.

    python benchmarks/kernels.py [--compile-only] [--json FILE] [linear gated decode prefill]

Each figure is microseconds a call inside a CUDA graph, on operands too large for the L2 cache.
--compile-only fills Triton's cache from several processes, which makes the timed run short.
"""

import argparse
import json
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from tokenloom.kernels.data import Activation, AttentionLimits, Batch, Heads, LayerCache, Tokens
from tokenloom.kernels.gpu import TritonKernels, tiling

Call = Callable[[int], object]  # takes the number of the call, to rotate among operands
Trial = tuple[str, dict[str, Any], Callable[[], Call]]  # case, what tiling returns, set-up

# (outputs, inputs, use) of an 8B and a 0.6B model.
LINEARS = [
    (6144, 4096, "plain"), (4096, 4096, "add"), (28672, 4096, "swiglu"), (4096, 14336, "add"),
    (4096, 1024, "plain"), (1024, 2048, "add"), (6144, 1024, "swiglu"), (1024, 3072, "add"),
    (128256, 4096, "plain"), (151936, 1024, "plain"),
]  # fmt: skip

_last_graph: list[torch.cuda.CUDAGraph] = []  # keeps one memory pool alive for all of them


@cache
def kernels() -> TritonKernels:
    return TritonKernels(torch.device("cuda", 0), 1)


@cache
def pool() -> torch.Tensor:
    return torch.empty(600 << 20, dtype=torch.bfloat16, device="cuda").normal_(0, 0.5)


def operand(index: int, *shape: int) -> torch.Tensor:
    size = int(np.prod(shape))
    return pool()[index % (len(pool()) // size) * size :][:size].view(shape)


def linear_call(rows: int, outputs: int, inputs: int, use: str) -> Call:
    x = operand(1, rows, inputs) * 0.05
    residual = x.new_zeros(rows, outputs) if use == "add" else None
    activation = Activation.SWIGLU if use == "swiglu" else Activation.NONE
    run = partial(kernels().linear, activation=activation, residual=residual)
    return lambda index: run(x, operand(index, outputs, inputs))


def attention_call(heads: Heads, block_size: int, lengths: list[int], count: int) -> Call:
    ends, width = np.array(lengths, np.int32), max(lengths) // block_size + 2
    used = np.arange(width) * block_size < ends[:, None]
    table = np.zeros(used.shape, np.int32)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    slots, counts = np.arange(len(ends), dtype=np.int32), np.full_like(ends, count)
    limits = AttentionLimits(heads, block_size, 1024, 8192, 512, False)
    attention = kernels().attention(limits, torch.bfloat16)
    shape = attention.plan(Batch(slots, counts, ends, table, False))
    places = torch.from_numpy((ends[:, None] + np.arange(-count, 0)).ravel()).int().cuda()
    tokens, tables = Tokens(places, places, places, places), torch.from_numpy(table).cuda()
    query = operand(0, len(places), heads.query * heads.dim)
    size = (2, int(used.sum()), heads.kv, block_size, heads.dim)
    return lambda index: attention(
        query, LayerCache(*operand(index, *size), tables, 0), tokens, shape
    )


def linear() -> Iterator[Trial]:
    vectors = [
        tiling.VectorTile(*tile)
        for tile in product((2, 4, 8, 16), (512, 1024, 2048, 4096), (4, 8))
        if 8 <= tile[0] * tile[1] // (32 * tile[2]) <= 64
    ]
    skinny = [
        (64, 128, 4, 8), (64, 128, 4, 0), (64, 128, 4, 32), (64, 128, 3, 8), (64, 64, 5, 8),
        (64, 256, 3, 16), (64, 128, 6, 16), (128, 64, 4, 8), (32, 128, 5, 16), (32, 256, 4, 32),
        (16, 256, 4, 32),
    ]  # fmt: skip
    for rows, (outputs, inputs, use) in product((1, 16, 32, 64, 128), LINEARS):
        case = f"linear {rows} x {outputs} x {inputs} {use}"
        call = partial(linear_call, rows, outputs, inputs, use)
        yield case, {}, call
        if rows == 1:
            yield from ((case, {"vector": v}, call) for v in vectors if v.inputs < 2 * inputs)
            continue
        yield case, {"skinny": None}, call
        for (tall, wide, stages, prefetch), splits in product(skinny, (1, 2, 4, 8)):
            programs = outputs // tall * splits
            if programs >= 60 and (splits == 1 or programs <= 400):
                tile = tiling.SkinnyTile(rows, tall, wide, splits, stages, prefetch)
                yield case, {"skinny": tile}, call


def gated() -> Iterator[Trial]:
    tiles = [(128, 128, 64, 4, 8), (128, 128, 64, 3, 8), (128, 64, 64, 5, 8), (128, 64, 64, 5, 4)]
    for rows, shape in product((128, 256, 512, 1024, 4096, 8192), (LINEARS[2], LINEARS[6])):
        for tile in [None, *(tiling.GatedTile(*tile) for tile in tiles)]:
            choice = {"gated": tile, "skinny": None}
            yield f"gated {rows} x {shape[0]}", choice, partial(linear_call, rows, *shape)


def decode() -> Iterator[Trial]:
    ragged = np.random.default_rng(0).integers(150, 1600, 256).tolist()
    scenes = {
        "1 x 256": [256], "1 x 4096": [4096], "32 x 640": [640] * 32, "1024 x 192": [192] * 1024,
        "256 ragged": ragged, "48 ragged": ragged[:48], "4 x 16384": [16400] * 4,
    }  # fmt: skip
    for name, lengths in scenes.items():
        case = f"decode {name} ({sum(lengths) * 4096 / 3e6:.1f} us at 3 TB/s)"
        call = partial(attention_call, Heads(32, 8, 128), 128, lengths, 1)
        yield case, {}, call
        for keys, stages, warps in product((16, 32, 64, 128), (2, 3, 4), (1, 2, 4)):
            for programs in (264, 528, 1056) if 8 <= keys // warps <= 32 else ():
                tile = tiling.AttentionTile(16, keys, stages, warps)
                yield case, {"decode": tile, "decode_programs": programs}, call


def prefill() -> Iterator[Trial]:
    tiles = [
        (128, 64, 3, 8), (128, 64, 2, 8, 128), (128, 128, 2, 8), (128, 128, 3, 8), (128, 64, 2, 4),
        (64, 64, 2, 4), (64, 64, 3, 4), (64, 128, 2, 4), (256, 64, 3, 8), (256, 64, 3, 16),
        (128, 32, 4, 8, 128), (64, 32, 3, 4),
    ]  # fmt: skip
    for sequences, length, count in (
        (64, 128, 128),
        (16, 512, 512),
        (4, 2048, 2048),
        (1, 16384, 8192),
    ):
        flop = sequences * count * (length - count / 2) * 4 * 32 * 128
        case = f"prefill {sequences} x {count} of {length} ({flop / 6e8:.0f} us at 600 TFLOP/s)"
        call = partial(attention_call, Heads(32, 8, 128), 128, [length] * sequences, count)
        yield case, {}, call
        yield from ((case, {"prefill": tiling.AttentionTile(*tile)}, call) for tile in tiles)


def microseconds(call: Call) -> float:
    def timed(run: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000

    calls = int(np.clip(4000 / timed(lambda: call(0)), 3, 40))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(*(kept.pool() for kept in _last_graph))
    for index in range(calls):
        call(index)
    graph.capture_end()
    _last_graph[:] = [graph]
    return float(np.median([timed(graph.replay) for _ in range(3)])) / calls


def run_trials(groups: list[str], timed: bool, part: int = 0, parts: int = 1) -> dict[str, Any]:
    torch.cuda.set_stream(torch.cuda.Stream())
    found = defaultdict(list)
    trials = (trial for group in groups for trial in GROUPS[group]())
    for case, choice, set_up in islice(trials, part, None, parts):
        fixed = {name: lambda *_, value=value: value for name, value in choice.items()}
        with patch.dict(vars(tiling), fixed):
            try:
                call = set_up()
                call(0)
            except (OutOfResources, AssertionError):  # the tile does not fit
                continue
            found[case].append(
                (round(microseconds(call), 2) if timed else 0, list(choice.values()))
            )
    return found


GROUPS = {group.__name__: group for group in (linear, gated, decode, prefill)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.compile_only:
        count = max((os.cpu_count() or 1) // 2, 1)
        with multiprocessing.get_context("spawn").Pool(count) as workers:
            workers.starmap(run_trials, [(options.groups, False, i, count) for i in range(count)])
    else:
        results = run_trials(options.groups, timed=True)
        for title, rows in results.items():
            best = min(rows, key=lambda row: row[0])
            print(f"{title}: now {rows[0][0]}, best {best[0]} {json.dumps(best[1])}")
        if options.json:
            options.json.write_text(json.dumps(results))
