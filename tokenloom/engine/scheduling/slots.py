"""The running sequences' state, as arrays by slot: a steady step loops over none of them."""

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.frames import Ints
from tokenloom.engine.scheduling.sequence import Sequence

Slots = NDArray[np.intp]


class SlotTable:
    def __init__(self, size: int, max_length: int, vocab_size: int) -> None:
        self.tokens = np.zeros((size, max_length), np.int32)
        self.known = np.zeros(size, np.int32)  # tokens that the host has seen
        self.drawn = np.zeros(size, np.int32)  # those, and the ones in flight
        self.computed = np.zeros(size, np.int32)  # tokens with KV, once the steps in flight end
        self.room = np.zeros(size, np.int32)  # tokens that its blocks hold
        self.limit = np.zeros(size, np.int32)
        self.sent = np.zeros(size, np.int32)
        self.steps = np.zeros(size, np.int32)
        self.keys = np.zeros(size, np.int64)
        self.last_step = np.zeros(size, np.int64)
        self.active = np.zeros(size, np.bool_)  # false once it only waits for its steps to end
        self.streamed = np.zeros(size, np.bool_)
        self.fresh = np.zeros(size, np.bool_)  # no token yet since it was admitted
        # How many sequences could end at each token. The extra entry catches failed draws, at -1.
        self.watchers = np.zeros(vocab_size + 1, np.int32)
        self.watchers[-1] = 1
        self.running: dict[int, Sequence] = {}  # the active ones, in order of admission
        self._free = list(reversed(range(size)))
        self._order: Slots | None = None

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def order(self) -> Slots:
        if self._order is None:
            self._order = np.fromiter(self.running, np.intp, len(self.running))
        return self._order

    def owed(self, slots: Slots) -> Ints:
        """Tokens that each could compute now."""
        drawn = self.drawn[slots]
        owed: Ints = (drawn - self.computed[slots]) * (drawn < self.limit[slots])
        return owed

    def seat(self, sequence: Sequence, computed: int) -> int:
        slot = sequence.slot = self._free.pop()
        self.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        self.known[slot] = self.drawn[slot] = len(sequence.tokens)
        self.computed[slot], self.limit[slot] = computed, sequence.job.max_length
        self.sent[slot], self.steps[slot] = sequence.sent, sequence.steps
        self.keys[slot], self.streamed[slot] = sequence.key, sequence.job.streamed
        self.active[slot] = self.fresh[slot] = True
        self._watch(sequence, 1)
        self.running[slot], self._order = sequence, None
        return slot

    def retire(self, slot: int) -> None:
        """No later step takes it, and what the steps in flight give it is dropped."""
        self._watch(self.running.pop(slot), -1)
        self.active[slot], self._order = False, None

    def vacate(self, sequence: Sequence, slot: int) -> None:
        sequence.tokens = self.tokens[slot, : self.known[slot]].copy()
        sequence.sent, sequence.steps = int(self.sent[slot]), int(self.steps[slot])
        sequence.slot = None
        self._free.append(slot)

    def _watch(self, sequence: Sequence, change: int) -> None:
        for stop in sequence.job.stops:
            self.watchers[stop[-1]] += change
