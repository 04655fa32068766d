"""Which drafts are likely to save more time than they take. Times are in plain steps of one row."""

import numpy as np

from tokenloom.engine.frames import Ints, WorkerInfo
from tokenloom.engine.scheduling.slots import Slots

_MEMORY = 0.85  # what is left of a sequence's record after each step with drafts
_FLEET_MEMORY = 0.98  # and of the record of all, which a newcomer starts from
_NEWCOMER = 2.0  # drafts that the record of all counts as
_MARGIN = 1.03  # drafting has costs that are not modelled
_TRIAL_PERIOD = 17  # steps; a prime, so that each micro-batch of a pipeline gets its turn
_TRIAL_CHANCE = 0.9  # a trial is made if this chance would pay


class Thrift:
    def __init__(self, info: WorkerInfo) -> None:
        self._costs, self._steps = info.draft_costs, 0
        self._records = np.ones((info.max_batch_size, 2))  # accepted, and all that were judged
        self._fleet = np.array([0.7, 1.0])

    def seat(self, slot: int) -> None:
        self._records[slot] = self._fleet * (_NEWCOMER / self._fleet[1])

    def learn(self, slots: Slots, accepted: Ints, missed: np.ndarray) -> None:
        news = np.stack([accepted, accepted + missed], axis=1)
        self._records[slots] = self._records[slots] * _MEMORY + news
        self._fleet = self._fleet * _FLEET_MEMORY ** len(slots) + news.sum(0)

    def worth(self, slots: Slots, depths: Ints, widths: Ints, lengths: Ints, rows: int) -> Ints:
        """The depths, lowered. A sequence with a width gets all of its depth or none."""
        if not depths.any():
            return depths
        chances = self._records[slots, 0] / self._records[slots, 1]
        best = self._best(chances, depths, widths, lengths, rows)
        self._steps += 1
        if self._steps % _TRIAL_PERIOD:
            return best
        # Or a sequence that got no drafts could never show that they have become good.
        hoped = self._best(np.full_like(chances, _TRIAL_CHANCE), depths, widths, lengths, rows)
        tried = (best == 0) & (hoped > 0)
        self._records[slots[tried]] /= 2
        return np.where(tried, np.where(widths, depths, 1), best)

    def _best(
        self, chances: np.ndarray, depths: Ints, widths: Ints, lengths: Ints, rows: int
    ) -> Ints:
        costs, levels = self._costs, np.arange(1, depths.max() + 1)
        each = costs.row + costs.key * lengths  # of one more row
        plain = 1 + costs.row * (rows - len(each) - 1) + each.sum()
        # [sequences, levels]: the chance that a draft is accepted, and what it costs
        gains = chances[:, None] ** levels * (levels <= depths[:, None])
        prices = (each * np.where(widths, widths / np.maximum(depths, 1), 1))[:, None]
        surplus = gains - prices * (len(each) / plain)
        if widths.any():
            whole = (surplus * (gains > 0)).sum(1, keepdims=True) > 0
            wanted, first = whole & (gains > 0), len(levels) - 1
        else:
            wanted, first = surplus > 0, 0
        tokens = len(each) + (gains * wanted).sum(0).cumsum()
        rates = (tokens / (plain + (prices * wanted).sum(0).cumsum() + costs.level * levels))[
            first:
        ]
        pays = rates.max() > _MARGIN * len(each) / plain
        best: Ints = wanted[:, : (first + rates.argmax() + 1) * pays].sum(1, dtype=np.int32)
        return best
