"""The sequences that want a slot: waiting, paused, or parked behind a gate."""

import heapq
from collections.abc import Callable, Iterable
from typing import Protocol

from tokenloom.engine.frames import Job
from tokenloom.engine.scheduling.sequence import Sequence


class AdmissionGate(Protocol):
    """Something outside the scheduler that a request may have to wait for."""

    def ready(self, job: Job) -> bool:
        """Asked before each admission, and then once a step until it is true."""


class WaitingQueue:
    """By priority, then oldest first. A parked sequence holds up nobody, and keeps its place."""

    def __init__(
        self, gates: Iterable[AdmissionGate], on_parking: Callable[[Sequence, bool], None]
    ) -> None:
        self.gates, self._on_parking = list(gates), on_parking
        self._heap: list[tuple[int, int]] = []  # ranks; those removed are skipped when they surface
        self._queued: dict[int, Sequence] = {}
        self.parked: dict[int, Sequence] = {}
        self.only: Job | None = None  # all others are parked, but for the scheduler's own
        self.tokens = 0  # of all of them

    def __len__(self) -> int:
        return len(self._queued) + len(self.parked)

    def push(self, sequence: Sequence) -> None:
        self.tokens += len(sequence.tokens)
        self._enqueue(sequence)

    def discard(self, sequence: Sequence) -> None:
        if self._queued.pop(sequence.key, None) or self.parked.pop(sequence.key, None):
            self.tokens -= len(sequence.tokens)

    def wake(self) -> None:
        for sequence in [parked for parked in self.parked.values() if self._ready(parked)]:
            self._on_parking(sequence, False)
            self._enqueue(self.parked.pop(sequence.key))

    def sum_before(self, rank: tuple[int, int], size: Callable[[Sequence], int], most: int) -> int:
        """Without the parked. It looks at none from that rank on, nor once it is past `most`."""
        total, counted = 0, set()
        while total <= most and self._heap and self._heap[0] < rank:
            earlier = heapq.heappop(self._heap)
            if earlier not in counted and (sequence := self._queued.get(earlier[1])):
                counted.add(earlier)
                total += size(sequence)
        for earlier in counted:
            heapq.heappush(self._heap, earlier)
        return total

    def any_before(self, rank: tuple[int, int]) -> bool:
        return self.sum_before(rank, lambda _: 1, most=0) > 0

    def first(self) -> Sequence | None:
        while self._heap:
            if sequence := self._queued.get(self._heap[0][1]):
                if self._ready(sequence):
                    return sequence
                self.parked[sequence.key] = self._queued.pop(sequence.key)
                self._on_parking(sequence, True)
            heapq.heappop(self._heap)
        return None

    def _enqueue(self, sequence: Sequence) -> None:
        self._queued[sequence.key] = sequence
        heapq.heappush(self._heap, sequence.rank)

    def _ready(self, sequence: Sequence) -> bool:
        if self.only is not None and sequence.job is not self.only and sequence.key >= 0:
            return False
        return not self.gates or all(gate.ready(sequence.job) for gate in self.gates)
