"""What most features need: a state for each sequence that uses them, and its place in a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tokenloom.engine.features.protocols import Logits
from tokenloom.engine.frames import Ints, Join
from tokenloom.kernels.data import Batch
from tokenloom.kernels.transfer import upload

State = TypeVar("State")


class Chunk(NamedTuple):
    """A sequence's tokens in a step."""

    slot: int
    first: int  # index among the step's tokens
    start: int  # place in its sequence
    size: int


@dataclass
class Rows(Generic[State]):
    """A feature's users among the rows of logits. It lasts while the batch stays the same."""

    indices: NDArray[np.intp]
    slots: list[int]
    states: list[State]
    device: torch.device
    prepared: Any = None  # whatever the feature derives from the rest

    def __len__(self) -> int:
        return len(self.slots)

    @cached_property
    def on_device(self) -> Tensor:
        return self.upload(self.indices)

    def upload(self, values: ArrayLike, dtype: type = np.int64) -> Tensor:
        return upload(np.asarray(values, dtype), self.device)


class BySlot(ABC, Generic[State]):
    def __init__(self) -> None:
        self.users: dict[int, State] = {}
        self._rows: tuple[Ints, Rows[State]] | None = None

    @abstractmethod
    def state(self, join: Join) -> State | None:
        """None if the sequence does not use this feature."""

    def join(self, joins: list[Join]) -> None:
        for join in joins:
            if (state := self.state(join)) is not None:
                self.users[join.slot] = state

    def leave(self, slots: list[int]) -> None:
        for slot in slots:
            self.users.pop(slot, None)
        self._rows = None

    def rows(self, logits: Logits) -> Rows[State]:
        if self._rows is None or self._rows[0] is not logits.slots:
            indices = self._among(logits.slots)
            slots = logits.slots[indices].tolist()
            states = [self.users[slot] for slot in slots]
            self._rows = logits.slots, Rows(indices, slots, states, logits.values.device)
        return self._rows[1]

    def chunks(self, batch: Batch) -> Iterator[tuple[Chunk, State]]:
        columns = batch.slots, batch.counts.cumsum() - batch.counts, batch.lengths - batch.counts
        for row in np.stack([*columns, batch.counts], axis=1)[self._among(batch.slots)].tolist():
            yield Chunk(*row), self.users[row[0]]

    def _among(self, slots: Ints) -> NDArray[np.intp]:
        return np.flatnonzero([slot in self.users for slot in slots.tolist()])
