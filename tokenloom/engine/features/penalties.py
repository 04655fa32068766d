"""Repetition, presence and frequency penalties."""

import numpy as np

from tokenloom.engine.features.by_slot import BySlot
from tokenloom.engine.features.protocols import Logits
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Join
from tokenloom.kernels.transfer import SlotSettings

_NONE = (1, 0, 0)


class Penalties(BySlot[bool]):
    def __init__(self, tools: Toolkit) -> None:
        super().__init__()
        self._kernels, self._history = tools.kernels, tools.history
        self._settings = SlotSettings(len(tools.top_p), 4, np.float32, tools.top_p.device)

    def state(self, join: Join) -> bool | None:
        given = join.sampling
        penalties = (given.repetition_penalty, given.presence_penalty, given.frequency_penalty)
        self._settings[join.slot] = (*penalties, join.prompt_length)
        return penalties != _NONE or None

    def apply(self, logits: Logits) -> None:
        self._settings.flush()
        self._kernels.penalize(logits.values, logits.draws, self._history, self._settings.tensor)
