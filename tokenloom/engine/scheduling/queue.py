"""The sequences that hold no KV: waiting, paused, or parked behind a gate."""

import heapq
from collections.abc import Iterable
from typing import Protocol

from tokenloom.engine.frames import Job
from tokenloom.engine.scheduling.sequence import Sequence


class AdmissionGate(Protocol):
    """Something outside the scheduler that a request may have to wait for."""

    def ready(self, job: Job) -> bool:
        """Asked before each admission, and then once a step until it is true."""


class WaitingQueue:
    """Oldest first. A parked sequence holds up nobody, and keeps its place."""

    def __init__(self, gates: Iterable[AdmissionGate]) -> None:
        self._gates = list(gates)
        self._heap: list[int] = []  # keys; those of removed sequences are skipped when they surface
        self._queued: dict[int, Sequence] = {}
        self._parked: dict[int, Sequence] = {}
        self.tokens = 0  # of all of them

    def __len__(self) -> int:
        return len(self._queued) + len(self._parked)

    def push(self, sequence: Sequence) -> None:
        self.tokens += len(sequence.tokens)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.tokens -= len(sequence.tokens)
        del (self._queued if sequence.key in self._queued else self._parked)[sequence.key]

    def wake(self) -> None:
        for sequence in [parked for parked in self._parked.values() if self._ready(parked)]:
            self._enqueue(self._parked.pop(sequence.key))

    def first(self) -> Sequence | None:
        while self._heap:
            if sequence := self._queued.get(self._heap[0]):
                if self._ready(sequence):
                    return sequence
                self._parked[sequence.key] = self._queued.pop(sequence.key)
            heapq.heappop(self._heap)
        return None

    def _enqueue(self, sequence: Sequence) -> None:
        self._queued[sequence.key] = sequence
        heapq.heappush(self._heap, sequence.key)

    def _ready(self, sequence: Sequence) -> bool:
        return all(gate.ready(sequence.job) for gate in self._gates)
