"""Guided decoding: only the tokens that a grammar allows next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokenloom.engine.features.by_slot import BySlot, Rows
from tokenloom.engine.features.host_tokens import HostTokens
from tokenloom.engine.features.preparations import Preparations
from tokenloom.engine.features.protocols import Logits
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Join


@dataclass(slots=True)
class _Progress:
    matcher: Any
    consumed: int  # of prompt and output


class Guided(BySlot[_Progress]):
    def __init__(self, tools: Toolkit, preparations: Preparations, tokens: HostTokens) -> None:
        super().__init__()
        self._kernels, self._words = tools.kernels, -(-tools.vocab_size // 32)
        self._preparations, self._tokens = preparations, tokens
        self._history = tools.history

    @cached_property
    def _threads(self) -> Any:
        from llguidance import LLExecutor

        return LLExecutor()

    def state(self, join: Join) -> _Progress | None:
        prepared = self._preparations.of(join)
        if prepared is None or prepared.matcher is None:
            return None
        return _Progress(prepared.matcher.deep_copy(), join.prompt_length)

    def apply(self, logits: Logits) -> None:
        if not (rows := self.rows(logits)):
            return
        from llguidance.numpy import fill_next_token_bitmask_par

        for progress, tokens in zip(rows.states, self._tokens.of(rows.slots), strict=True):
            progress.matcher.consume_tokens(tokens[progress.consumed :])
            progress.consumed = len(tokens)
        masks = np.zeros((len(rows), self._words), np.int32)
        matchers = self._by_row(logits, rows)
        fill_next_token_bitmask_par(self._threads, matchers, masks)
        for matcher, index in matchers:
            if matcher.is_error() and matcher is rows.states[index].matcher:
                reason = matcher.get_error().partition("\n")[0][:200]
                message = f"the grammar gave up: {reason}"
                logits.faults.append((rows.slots[index], "grammar_failed", message))
            elif matcher.is_error():  # it fails the request only if this row is reached
                masks[index] = 0
        self._kernels.keep_allowed(logits.values, rows.on_device, rows.upload(masks, np.int32))

    def _by_row(self, logits: Logits, rows: Rows[_Progress]) -> list[tuple[Any, int]]:
        """A row after a draft gets a copy that has taken it. After a draft that the grammar forbids
        it gets none, and is never reached. Reading the drafts waits for the model.
        """
        if len(set(rows.slots)) == len(rows):
            return [(progress.matcher, index) for index, progress in enumerate(rows.states)]
        slots, places = logits.draws.slots[rows.on_device], logits.draws.places[rows.on_device]
        matchers, matcher = [], None
        for index, token in enumerate(self._history.tokens[slots, places - 1].tolist()):
            if not index or rows.slots[index] != rows.slots[index - 1]:
                matcher = rows.states[index].matcher
            elif matcher is not None:
                matcher = matcher.deep_copy()
                matcher = matcher if matcher.try_consume_tokens([token]) else None
            if matcher is not None:
                matchers.append((matcher, index))
        return matchers
