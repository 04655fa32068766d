"""Guided decoding: only the tokens that a grammar allows next."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokenloom.engine.features.by_slot import BySlot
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
        matchers = [(progress.matcher, index) for index, progress in enumerate(rows.states)]
        fill_next_token_bitmask_par(self._threads, matchers, masks)
        for slot, (matcher, _) in zip(rows.slots, matchers, strict=True):
            if matcher.is_error():
                reason = matcher.get_error().partition("\n")[0][:200]
                logits.faults.append((slot, "grammar_failed", f"the grammar gave up: {reason}"))
        self._kernels.keep_allowed(logits.values, rows.on_device, rows.upload(masks, np.int32))
