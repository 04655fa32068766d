"""What passes between pipeline stages: activations go down, and drawn tokens come back up.

Each transfer is posted with the step that it belongs to, and depends on no later step. So whatever
makes a rank wait for its whole device, it waits only for steps that all ranks have been sent.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.frames import Ints
from tokenloom.kernels.data import History
from tokenloom.kernels.transfer import upload
from tokenloom.parallel.collectives import Transfer
from tokenloom.parallel.meeting import Groups


@dataclass(slots=True)
class _Expected:
    slots: Ints
    tokens: Tensor
    transfer: Transfer


class Stages:
    """With one stage, nothing passes."""

    def __init__(self, groups: Groups, history: History) -> None:
        self._tensor, self._down, self._up = groups.tensor, groups.downstream, groups.upstream
        self._history = history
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

    def send_tokens(self, tokens: Tensor) -> None:
        if self._last:
            tokens = tokens.clone()  # a graph's output lasts only until its next replay
            self._keep(tokens, self._up.broadcast(tokens, self._last))

    def expect_tokens(self, slots: Ints) -> None:
        tokens = self._history.lengths.new_empty(len(slots))
        self._expected.append(_Expected(slots, tokens, self._up.broadcast(tokens, self._last)))

    def receive_tokens(self, slots: Ints) -> None:
        """Put into the history those that these sequences go on from, and any that are overdue."""
        expected = self._expected
        while expected and (
            len(expected) > self._down.size
            or any(np.isin(waiting.slots, slots, kind="table").any() for waiting in expected)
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
        history, slots = self._history, upload(expected.slots, expected.tokens.device)
        # A failed draw is negative. Its sequence may run again before the scheduler hears of it.
        history.tokens[slots, history.lengths[slots]] = torch.relu(expected.tokens)

    def _keep(self, tensor: Tensor, transfer: Transfer) -> None:
        """Until its step is sure to have ended, so that the wait costs nothing."""
        self._sent.append((tensor, transfer))
        if len(self._sent) > self._down.size + 1:
            self._sent.popleft()[1].wait()

    def _new_part(self, hidden: Tensor, tokens: int) -> Tensor:
        return hidden.new_empty(-(-tokens // self._tensor.size), hidden.shape[1])
