"""Inputs that a request gives in place of the usual: positions, and rows of embeddings."""

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.features.by_slot import BySlot
from tokenloom.engine.features.preparations import Preparations
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Ints, Join
from tokenloom.kernels.data import Batch
from tokenloom.kernels.transfer import upload, upload_into


class Positions(BySlot[Ints]):
    def __init__(self, tools: Toolkit) -> None:
        super().__init__()
        self._shifts = tools.shifts

    def state(self, join: Join) -> Ints | None:
        return join.sampling.shifts

    def provide(self, batch: Batch) -> None:
        shifts = np.zeros(batch.counts.sum(), np.int32)
        for (_, first, start, size), own in self.chunks(batch):
            shifts[first : first + size] = own.take(range(start, start + size), mode="clip")
        upload_into(self._shifts[: len(shifts)], shifts)


class PromptTable(BySlot[tuple[Ints, NDArray[np.float32]]]):
    """The embedding leaves alone the rows of ids past the vocabulary, which are filled here."""

    def __init__(self, tools: Toolkit, preparations: Preparations) -> None:
        super().__init__()
        self._hidden, self._vocab_size = tools.hidden, tools.vocab_size
        self._preparations = preparations

    def state(self, join: Join) -> tuple[Ints, NDArray[np.float32]] | None:
        prepared = self._preparations.of(join)
        if prepared is None or prepared.given.table is None:
            return None
        return join.tokens[: join.prompt_length] - self._vocab_size, prepared.given.table

    def provide(self, batch: Batch) -> None:
        hidden = self._hidden
        for (slot, first, start, size), (rows, table) in self.chunks(batch):
            own = rows[start : start + size]
            if len(at := np.flatnonzero(own >= 0)):
                values = upload(table[own[at]], hidden.device).to(hidden.dtype)
                hidden.index_copy_(0, upload(first + at, hidden.device), values)
            if start + size >= len(rows):
                self.leave([slot])
