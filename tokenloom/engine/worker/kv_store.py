"""The KV cache's memory and block tables. Layers that keep the same tokens form a group."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.frames import Step
from tokenloom.engine.worker.limits import Limits
from tokenloom.kernels.data import FP8, Heads, LayerCache
from tokenloom.kernels.transfer import SlotSettings, upload


class KVStore:
    def __init__(
        self, windows: list[int], layer_windows: list[int], heads: Heads, limits: Limits
    ) -> None:
        # FP8 is kept as bytes, which all of torch's indexing can move.
        self._dtype = torch.uint8 if limits.fp8_kv else limits.dtype
        self._scales: list[Tensor | None] = [None] * len(layer_windows)
        self.windows = windows  # one for each group of the model; a stage may have no layer of one
        self._layer_windows, self._limits = layer_windows, limits
        self._block_shape = (heads.kv, limits.block_size, heads.dim)
        self.block_bytes = (  # over all layers
            2 * len(layer_windows) * int(np.prod(self._block_shape)) * self._dtype.itemsize
        )
        # Attention looks up one block past a sequence's end, and never reads it.
        width = limits.max_model_len // limits.block_size + 2
        self.host_tables = np.zeros((len(self.windows), limits.max_batch_size, width), np.int32)
        self.tables = upload(self.host_tables, limits.device)
        # By slot, the blocks that hold the keys and values of an encoder's output, and how many.
        width = limits.max_encoder_len and limits.max_encoder_len // limits.block_size + 2
        self.cross_table = SlotSettings(limits.max_batch_size, width, np.int32, limits.device)
        self.cross_lengths = SlotSettings(limits.max_batch_size, 1, np.int32, limits.device)
        self.tiers: list[Callable[[Step], None]] = []  # move a step's blocks out and in
        self.allocate(1)

    def scale(self, scales: Tensor | None) -> None:
        """Take a checkpoint's scales for FP8, [layers, (keys, values)], before any KV is stored."""
        if scales is not None:
            self._scales = [layer.to(self._limits.device, copy=True) for layer in scales]
            self.allocate(1)

    def allocate(self, blocks: int) -> None:
        """Replace the memory. It is not cleared: attention reads only what was written."""
        self.groups = [  # [layers, keys and values, blocks, kv heads, block size, head dim]
            torch.empty(
                (self._layer_windows.count(window), 2, blocks, *self._block_shape),
                dtype=self._dtype,
                device=self._limits.device,
            )
            for window in self.windows
        ]
        unused = [iter(group.view(FP8) if self._limits.fp8_kv else group) for group in self.groups]
        self.layers: list[LayerCache] = []
        for window, scales in zip(self._layer_windows, self._scales, strict=True):
            group = self.windows.index(window)
            keys, values = next(unused[group])
            layer = LayerCache(keys, values, self.tables[group], window, scales=scales)
            if self._limits.max_encoder_len:
                cross = LayerCache(
                    keys, values, self.cross_table.tensor, 0, self.cross_lengths.tensor[:, 0]
                )
                layer = replace(layer, cross=cross)
            self.layers.append(layer)

    def follow(self, step: Step) -> None:
        if step.blocks:
            self._assign(step.blocks)
        for move in self.tiers:  # a copy may read what they bring, or overwrite what they save
            move(step)
        if step.copies:
            self._copy(step.copies)

    def _assign(self, entries: list[int]) -> None:
        *where, blocks = np.array(entries).reshape(-1, 4).T
        cells, host = np.ravel_multi_index(where, self.host_tables.shape), self.host_tables.ravel()
        host[cells] = blocks
        # Read back, so that two entries for one cell agree: the device writes them in any order.
        changes = upload(np.stack([cells, host[cells]]), self._limits.device)
        self.tables.view(-1).index_copy_(0, changes[0], changes[1].int())

    def _copy(self, copies: list[int]) -> None:
        for group, source, target in np.array(copies).reshape(-1, 3).tolist():
            self.groups[group][:, :, target] = self.groups[group][:, :, source]
