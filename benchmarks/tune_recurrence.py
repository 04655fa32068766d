"""Microseconds of one recurrent layer under other tiles than those of `kernels/gpu/tiling.py`.

    python benchmarks/tune_recurrence.py [qwen3.5 | nemotron-h ...]

It times a graph of many layers, so that no state stays in L2. Each step's first line has the
present tile. For prompts, the next lines time each kernel alone.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
import torch
from roofline import BANDWIDTH
from tune_tiles import microseconds

from tokenloom.kernels.data import Batch, Norm, Shape, Tokens
from tokenloom.kernels.gpu import TritonKernels, tiling
from tokenloom.kernels.gpu.tiling import ScanTile, StepTile
from tokenloom.kernels.recurrent import (
    RecurrentHeads,
    RecurrentLimits,
    RecurrentStates,
    RecurrentWeights,
)

MODELS = {
    "qwen3.5": RecurrentHeads(16, 32, 128, 128, 4, delta_rule=True),
    "nemotron-h": RecurrentHeads(8, 64, 128, 64, 4, delta_rule=False),
}
LAYERS, SLOTS, DTYPE = 24, 256, torch.bfloat16
DECODES = 1, 8, 32, 256
PROMPTS = [128], [512] * 16, [2048] * 4, [8192], [2048] + [1] * 128
STEP_TILES = [(8, 1), (16, 1), (16, 2), (32, 2), (32, 4), (64, 4), (128, 4), (128, 8)]
SCAN_TILES = [(64, 64, 3, 4, 32), (64, 128, 3, 8, 8), (64, 128, 2, 8), (32, 64, 3, 4)]
PROMPT_KERNELS = "convolve_tokens", "prepare_chunks", "scan_chunks", "recurrent_step", "gated_norm"


class Layers:
    """A model's recurrent layers, with random weights and states."""

    def __init__(self, kernels: TritonKernels, heads: RecurrentHeads) -> None:
        randn = partial(torch.randn, dtype=DTYPE)
        self.kernels, self.heads = kernels, heads
        memory = torch.empty(SLOTS, LAYERS * heads.state_bytes(DTYPE), dtype=torch.uint8)
        self.states = RecurrentStates.view(memory, heads, LAYERS, DTYPE)
        self.states.matrices.normal_()
        self.states.inputs.normal_()
        mamba, by_head = not heads.delta_rule, torch.randn(heads.value)
        self.weights = RecurrentWeights(
            randn(heads.channels, heads.conv_width), randn(heads.channels) if mamba else None,
            by_head, by_head, by_head if mamba else None, Norm(randn(heads.widths[2]), None, 1e-6),
        )  # fmt: skip
        width = heads.channels + heads.widths[2]
        self.x, self.gates = randn(8192, width + 2 * heads.value).tensor_split([width], 1)

    def step(self, counts: list[int], tile: tuple | None, only: str) -> Callable[[int], None]:
        """Plan a step, and return a function that runs one of its layers."""
        gpu, sizes, total = self.kernels.gpu, np.array(counts, np.int32), sum(counts)
        limits = RecurrentLimits(self.heads, LAYERS, SLOTS, 8192, max_drafts=1)
        with mock.patch.object(
            tiling, "scan", (lambda *_: tile) if isinstance(tile, ScanTile) else tiling.scan
        ):
            recurrence = self.kernels.recurrence(limits, DTYPE)
        slots = np.arange(len(counts), dtype=np.int32)
        recurrence.plan(Batch(slots, sizes, sizes, sizes, False))
        positions = np.concatenate([np.arange(100, 100 + count) for count in counts])
        vectors = slots.repeat(sizes), slots.repeat(sizes), positions, [total], positions
        tokens = Tokens(*(torch.tensor(vector).to(gpu.device, torch.int32) for vector in vectors))
        shape, launch = Shape(total, prefill_items=int((sizes > 1).sum())), gpu.launch
        choose = (lambda *_: tile) if isinstance(tile, StepTile) else tiling.recurrent_step

        def launch_if_wanted(kernel, *arguments, **constants) -> None:
            if only in kernel.fn.__name__:
                launch(kernel, *arguments, **constants)

        def run(layer: int) -> None:
            x, gates, state = self.x[:total], self.gates[:total], self.states.layer(layer % LAYERS)
            with (
                mock.patch.object(gpu, "launch", launch_if_wanted),
                mock.patch.object(tiling, "recurrent_step", choose),
            ):
                recurrence(x, gates, self.weights, state, tokens, shape)

        return run


def cases(name: str, layers: Layers) -> Iterator[tuple[str, Callable[[int], None]]]:
    heads = layers.heads
    for count in DECODES:
        floor = 2 * count * heads.matrix_bytes / BANDWIDTH * 1e6
        for tile in None, *(StepTile(*one) for one in STEP_TILES if one[0] <= heads.value_dim):
            label = f"{name} {count} decodes, roofline {floor:.1f}, {tile or 'present'}"
            yield label, layers.step([1] * count, tile, "")
    for counts in PROMPTS:
        for tile in None, *(ScanTile(*one) for one in SCAN_TILES if one[1] <= heads.value_dim):
            for only in "", *PROMPT_KERNELS[: 3 if tile else None]:
                label = f"{name} {sum(counts)} tokens of {len(counts)}, {tile or 'present'} {only}"
                yield label, layers.step(counts, tile, only)


def main(names: list[str]) -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    kernels = TritonKernels(torch.device("cuda", 0), 1)
    with torch.device("cuda"):
        models = {name: Layers(kernels, MODELS[name]) for name in names}
    with kernels.compiling():
        for model in models.items():
            for _, run in cases(*model):
                run(0)
    for model in models.items():
        for label, run in cases(*model):
            print(f"{microseconds(run):8.1f} {label}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
