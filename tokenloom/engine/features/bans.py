"""Tokens that may not come next, given those before. All is read from the device's history."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.engine.features.by_slot import BySlot, Rows
from tokenloom.engine.features.protocols import Logits
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Join

# [words, (last token, the place from which it is free again)], and
# [tokens before the last, (word, how far back, token)]
Words = tuple[NDArray[np.int64], NDArray[np.int64]]


class BannedWords(BySlot[Words]):
    """A word's last token is banned where the rest precede it. `min_tokens` is such a ban too."""

    def __init__(self, tools: Toolkit) -> None:
        super().__init__()
        self._history = tools.history

    def state(self, join: Join) -> Words | None:
        if not (bans := join.sampling.bans):
            return None
        before = [
            (index, back, token)
            for index, (_, word) in enumerate(bans)
            for back, token in enumerate(reversed(word[:-1]), 1)
        ]
        lasts = [(word[-1], until) for until, word in bans]
        return np.array(lasts, np.int64), np.array(before, np.int64).reshape(-1, 3)

    def apply(self, logits: Logits) -> None:
        if not (rows := self.rows(logits)):
            return
        if rows.prepared is None:
            rows.prepared = _of_all_rows(rows)
        (row, last, until), (word, back, token) = rows.prepared
        slots, places = logits.draws.slots[row], logits.draws.places[row]
        misses = (places >= until).int()
        if len(word):
            at = places[word] - back
            found = self._history.tokens[slots[word], at.clamp(min=0)]
            misses.index_add_(0, word, ((found != token) | (at < 0)).int())
        _ban(logits, row, last, misses == 0)


class RepeatedNgrams(BySlot[int]):
    def __init__(self, tools: Toolkit) -> None:
        super().__init__()
        self._history = tools.history

    def state(self, join: Join) -> int | None:
        return join.sampling.no_repeat_ngram_size or None

    def apply(self, logits: Logits) -> None:
        rows = self.rows(logits)
        if rows.prepared is None:
            sizes = np.array(rows.states)
            rows.prepared = {n: rows.upload(rows.indices[sizes == n]) for n in set(rows.states)}
        for size, row in rows.prepared.items():
            if (starts := logits.longest - size + 1) <= 0:
                continue
            tokens = self._history.tokens[:, : logits.longest][logits.draws.slots[row]]
            newest = logits.draws.places[row, None].long() - size + 1  # where the next would start
            repeats = torch.arange(starts, device=row.device) < newest
            for offset in range(size - 1):
                own = tokens.gather(1, (newest + offset).clamp(min=0))
                repeats &= tokens[:, offset : offset + starts] == own
            _ban(logits, row[:, None], tokens[:, size - 1 :], repeats)


def _of_all_rows(rows: Rows[Words]) -> tuple[Tensor, Tensor]:
    counts = [len(lasts) for lasts, _ in rows.states]
    lasts = np.concatenate([lasts for lasts, _ in rows.states])
    firsts = np.cumsum(counts) - counts
    before = [part + [first, 0, 0] for first, (_, part) in zip(firsts, rows.states, strict=True)]  # noqa: RUF005
    return (
        rows.upload([rows.indices.repeat(counts), *lasts.T]),
        rows.upload(np.concatenate(before).T),
    )


def _ban(logits: Logits, rows: Tensor, ids: Tensor, where: Tensor) -> None:
    """A cell may be named more than once. Ids of a prompt table, past the vocabulary, have none."""
    vocab_size = logits.values.shape[1]
    cells = rows * vocab_size + ids.clamp(0, vocab_size - 1)
    ceilings = torch.where(where & (ids < vocab_size), -torch.inf, torch.inf)
    logits.values.view(-1).scatter_reduce_(0, cells.flatten(), ceilings.flatten(), "amin")
