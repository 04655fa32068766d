"""Repetition, presence and frequency penalties."""

import numpy as np

from tokenloom.engine.features.protocols import Logits
from tokenloom.engine.frames import Join
from tokenloom.kernels.data import History
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import SlotSettings


class Penalties:
    def __init__(self, kernels: Kernels, history: History) -> None:
        self._kernels, self._history = kernels, history
        self._settings = SlotSettings(len(history.lengths), 4, np.float32, history.lengths.device)

    def join(self, joins: list[Join]) -> list[int]:
        users = []
        for join in joins:
            given = join.sampling
            penalties = (given.repetition_penalty, given.presence_penalty, given.frequency_penalty)
            self._settings[join.slot] = (*penalties, join.prompt_length)
            if penalties != (1, 0, 0):
                users.append(join.slot)
        self._settings.flush()
        return users

    def apply(self, logits: Logits) -> None:
        self._kernels.penalize(logits.values, logits.draws, self._history, self._settings.tensor)
