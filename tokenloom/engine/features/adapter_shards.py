"""Cuts one rank's share out of an adapter."""

from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom.engine.adapters.adapter import Adapter, Pair
from tokenloom.kernels.adapters import ALIGNMENT, Shard, Site
from tokenloom.parallel.layers import Linear


class Sharder:
    """Holds nothing on the device, and any thread may call it."""

    def __init__(self, linears: list[Linear], dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self.sites: list[Site] = []
        self.parts = [(part, linear.inputs) for linear in linears for part in linear.parts]
        entry = 0
        for linear in linears:
            widths = tuple(len(part.share) for part in linear.parts)
            self.sites.append(Site(entry, len(linear.inputs), widths))
            entry += len(widths)

    def size(self, rank: int) -> int:
        """The values of a shard with that rank throughout."""
        sides = (len(side) for part, inputs in self.parts for side in (inputs, part.share))
        return sum(_aligned(rank * side) for side in sides)

    def __call__(self, adapter: Adapter) -> Shard:
        by_layer = defaultdict[str, list[Pair]](list)
        for pair in adapter.pairs:
            by_layer[pair.layer].append(pair)
        table, size = np.zeros((len(self.parts), 3), np.int64), 0
        matrices: dict[int, NDArray[Any]] = {}  # by start
        for entry, (part, inputs) in zip(table, self.parts, strict=True):
            for pair in by_layer[part.layer]:
                if 0 <= (first := part.share.start - pair.first) < pair.b.shape[1]:
                    a = matrices[size] = pair.a[:, inputs.start : inputs.stop]
                    middle = size + _aligned(a.size)
                    b = matrices[middle] = pair.b[:, first : first + len(part.share)]
                    entry[:], size = (len(a), size, middle), middle + _aligned(b.size)
        gpu = self._device.type == "cuda"
        with torch.cuda.device(self._device) if gpu else nullcontext():  # this thread has none yet
            values = torch.empty(max(size, ALIGNMENT), dtype=self._dtype, pin_memory=gpu)
        flat = values.view(torch.uint8).numpy().view(adapter.pairs[0].a.dtype)
        for start, matrix in matrices.items():
            flat[start : start + matrix.size].reshape(matrix.shape)[...] = matrix
        return Shard(values, table)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
