"""What passes between pipeline stages: activations go down, and drawn tokens come back up.

Each transfer is posted with the step that it belongs to, and depends on no later step. So whatever
makes a rank wait for its whole device, it waits only for steps that all ranks have been sent.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.frames import Ints, Step
from tokenloom.engine.worker.kv_store import KVStore
from tokenloom.kernels.data import History
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import upload
from tokenloom.parallel.collectives import Transfer
from tokenloom.parallel.meeting import Groups


@dataclass(slots=True)
class _Expected:
    slots: Ints
    drawn: Tensor  # [1, rows] of tokens; with a second row, of sources
    transfer: Transfer


class Stages:
    """With one stage, nothing passes."""

    def __init__(self, groups: Groups, kernels: Kernels, history: History, kv: KVStore) -> None:
        self._tensor, self._down, self._up = groups.tensor, groups.downstream, groups.upstream
        self._kernels, self._history, self._kv = kernels, history, kv
        self._last = self._down.size - 1
        self.is_last = self._down.rank == self._last
        self._sent: deque[tuple[Tensor, Transfer]] = deque()
        self._expected: deque[_Expected] = deque()

    def receive_hidden(self, hidden: Tensor, tokens: int) -> None:
        if self._down.rank:
            part = self._new_part(hidden, tokens)
            self._down.receive(part, self._down.rank - 1).wait()
            hidden[:tokens] = self._tensor.all_gather(part).flatten(0, 1)[:tokens]

    def send_hidden(self, hidden: Tensor, tokens: int) -> None:
        """A tensor group sends it once, each rank a part: the link may be between nodes."""
        if not self.is_last:
            part = self._new_part(hidden, tokens)
            own = hidden[self._tensor.rank * len(part) : tokens][: len(part)]
            part[: len(own)] = own
            self._keep(part, self._down.send(part, self._down.rank + 1))

    def share_tokens(self, slots: Tensor | None, tokens: Tensor, sources: Tensor | None) -> None:
        """`slots` is given if the other stages expect sources."""
        if slots is not None and sources is not None:
            self._commit(slots, tokens, sources)
        if self._last:  # a copy, as a graph's output lasts only until its next replay
            rows = [tokens] if slots is None else [tokens, slots if sources is None else sources]
            self._keep(drawn := torch.stack(rows), self._up.broadcast(drawn, self._last))

    def expect_tokens(self, slots: Ints, with_sources: bool) -> None:
        drawn = self._history.lengths.new_empty(1 + with_sources, len(slots))
        self._expected.append(_Expected(slots, drawn, self._up.broadcast(drawn, self._last)))

    def receive_tokens(self, step: Step) -> None:
        """Those that the step goes on from, those of slots that it frees, and any overdue."""
        if not (expected := self._expected):
            return
        slots = np.append(step.slots, np.array(step.leaves, np.int32))
        while len(expected) > self._down.size or any(
            np.isin(waiting.slots, slots).any() for waiting in expected
        ):
            self._store(expected.popleft())

    def finish(self) -> None:
        """Wait for all that is under way."""
        while self._expected:
            self._store(self._expected.popleft())
        while self._sent:
            self._sent.popleft()[1].wait()

    def _store(self, expected: _Expected) -> None:
        expected.transfer.wait()
        self._commit(upload(expected.slots, expected.drawn.device), *expected.drawn)

    def _commit(self, slots: Tensor, tokens: Tensor, sources: Tensor | None = None) -> None:
        history = self._history
        if sources is not None:
            for kv, table in zip(self._kv.groups, self._kv.tables, strict=True):
                self._kernels.take_over(slots, sources, history, kv, table)
        # A failed draw is negative. Its sequence may run again before the scheduler hears of it.
        history.tokens[slots, history.lengths[slots]] = torch.relu(tokens)

    def _keep(self, tensor: Tensor, transfer: Transfer) -> None:
        """Until its step is sure to have ended, so that the wait costs nothing."""
        self._sent.append((tensor, transfer))
        if len(self._sent) > self._down.size + 1:
            self._sent.popleft()[1].wait()

    def _new_part(self, hidden: Tensor, tokens: int) -> Tensor:
        return hidden.new_empty(-(-tokens // self._tensor.size), hidden.shape[1])
