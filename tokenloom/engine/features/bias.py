"""Edits that are the same at every step: a bias, and a list of the only tokens allowed."""

import numpy as np
from torch import Tensor

from tokenloom.engine.features.by_slot import BySlot
from tokenloom.engine.features.protocols import Logits
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Bias, Ints, Join


class LogitBias(BySlot[Bias]):
    def state(self, join: Join) -> Bias | None:
        return join.sampling.bias

    def apply(self, logits: Logits) -> None:
        if not (rows := self.rows(logits)):
            return
        if rows.prepared is None:
            starts = rows.indices * logits.values.shape[1]
            cells = [start + bias.ids for start, bias in zip(starts, rows.states, strict=True)]
            values = np.concatenate([bias.values for bias in rows.states])
            rows.prepared = rows.upload(np.concatenate(cells)), rows.upload(values, np.float32)
        logits.values.view(-1).index_add_(0, *rows.prepared)


class AllowedTokens(BySlot[Ints]):
    def __init__(self, tools: Toolkit) -> None:
        super().__init__()
        self._kernels, self._words = tools.kernels, -(-tools.vocab_size // 32)

    def state(self, join: Join) -> Ints | None:
        if join.sampling.allowed is None:
            return None
        bits = np.zeros(self._words * 32, np.bool_)
        bits[join.sampling.allowed] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def apply(self, logits: Logits) -> None:
        if rows := self.rows(logits):
            masks: Tensor | None = rows.prepared
            if masks is None:
                masks = rows.prepared = rows.upload(rows.states, np.int32)
            self._kernels.keep_allowed(logits.values, rows.on_device, masks)
