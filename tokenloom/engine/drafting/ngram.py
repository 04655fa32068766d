"""Guesses that a sequence goes on as it did after its last tokens came before."""

from tokenloom.engine.drafting.drafter import Drafter, Round
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.kernels.data import Batch


class NgramDrafter(Drafter):
    def __init__(self, tools: Toolkit, ngram: int) -> None:
        self._tools, self._ngram = tools, ngram

    def propose(self, round_: Round, batch: Batch) -> None:
        tools, (slots, depths) = self._tools, round_.on_device
        tools.kernels.look_up(slots, depths, tools.history, self._ngram, tools.vocab_size)
