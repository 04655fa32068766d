"""Who runs in a step, and with how many tokens."""

from collections import deque
from typing import Protocol

import numpy as np

from tokenloom.engine.frames import Ints
from tokenloom.engine.scheduling.slots import Slots, SlotTable

_SMALLEST_CHUNK = 32  # prompt tokens
_SMALLEST_STEP = 256  # tokens: below about this, reading the weights takes as long as multiplying
_GROWTH = 1.0625  # from one step to the next
_ROUNDS = 4  # through the pipeline, over which the prompt tokens at hand are spread


class Batcher(Protocol):
    def share(self, table: SlotTable, step: int, waiting_tokens: int) -> tuple[Ints, int]:
        """Tokens for each of `table.order`, and what is left for newcomers."""

    def launched(self, counts: Ints) -> None: ...


class WholeBatch:
    """For one stage: everything runs in every step."""

    def __init__(self, budget: int) -> None:
        self._budget = budget

    def share(self, table: SlotTable, step: int, waiting_tokens: int) -> tuple[Ints, int]:
        return _share_budget(table.owed(table.order), self._budget)

    def launched(self, counts: Ints) -> None:
        pass


class MicroBatches:
    """For a pipeline, which idles whenever a step is smaller than one of those around it.

    So the decoding sequences take turns in equal groups, and prompt work changes only gradually.
    """

    def __init__(self, budget: int, stages: int) -> None:
        self._budget, self._stages = budget, stages
        self._recent = deque([0], maxlen=stages)  # the last steps' prompt tokens

    def share(self, table: SlotTable, step: int, waiting_tokens: int) -> tuple[Ints, int]:
        slots = table.order
        owed = table.owed(slots)
        decoding = np.flatnonzero(owed == 1)
        backlog = int(owed.sum()) - len(decoding) + waiting_tokens
        turn = decoding[self._turn(table, slots[decoding], step, bool(backlog))]
        owed[decoding] = 0
        owed[turn] = 1
        spread = -(-backlog // (_ROUNDS * self._stages))
        chunk = min(spread, int(max(self._recent) * _GROWTH))
        chunk = max(chunk, _SMALLEST_STEP - len(turn), _SMALLEST_CHUNK)
        return _share_budget(owed, min(self._budget, len(turn) + chunk))

    def launched(self, counts: Ints) -> None:
        self._recent.append(int(counts[counts > 1].sum()))

    def _turn(self, table: SlotTable, slots: Slots, step: int, other_work: bool) -> Slots:
        last, unread = table.last_step[slots], table.drawn[slots] - table.known[slots]
        # A token is back when as many steps as there are stages have followed its own.
        ready = np.flatnonzero((unread == 0) | (last <= step - self._stages))
        if not (len(ready) or other_work) and (unread == 1).any():
            # The first stage has nothing else to do, so it may as well wait for the next tokens.
            ready = np.flatnonzero((unread == 1) & (last == last[unread == 1].min()))
        share = max((len(slots) + step % self._stages) // self._stages, 1)  # a round's add up
        return table.with_teams(slots, ready[np.argsort(last[ready], kind="stable")[:share]])


def _share_budget(owed: Ints, budget: int) -> tuple[Ints, int]:
    """Single tokens go first, so that no stream waits; then each prompt takes all that it can."""
    if (total := int(owed.sum())) <= budget:
        return owed, budget - total
    long = np.where(owed > 1, owed, 0)
    left = budget - np.count_nonzero(owed == 1) - (np.cumsum(long) - long)
    return np.where(owed > 1, np.clip(left, 0, long), owed).astype(np.int32), 0
