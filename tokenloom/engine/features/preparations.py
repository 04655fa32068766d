"""What reaches a worker beside the frames, before its request is submitted: see `Preparation`."""

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tokenloom.engine.frames import Join
from tokenloom.engine.preparation import Preparation
from tokenloom.engine.text.vocabulary import build_vocabulary, new_matcher

_GRAMMARS_KEPT = 64


@dataclass(frozen=True)
class Prepared:
    given: Preparation
    matcher: Any  # llguidance's, at its start; a sequence takes a copy


class Preparations:
    """Any thread may add and remove, while the step's thread reads."""

    def __init__(self, samples: bool) -> None:
        self._samples = samples
        self._held: dict[int, Prepared] = {}
        self._vocabulary: Any = None
        self._building = threading.Lock()
        self._matcher = lru_cache(_GRAMMARS_KEPT)(lambda text: new_matcher(self._vocabulary, text))

    def add(self, number: int, given: Preparation) -> None:
        matcher = None
        if given.grammar is not None and self._samples:
            with self._building:
                if self._vocabulary is None and given.vocabulary is not None:
                    self._vocabulary = build_vocabulary(*given.vocabulary)
            matcher = self._matcher(given.grammar)
        self._held[number] = Prepared(given, matcher)

    def remove(self, number: int) -> None:
        self._held.pop(number, None)

    def __getitem__(self, number: int) -> Prepared:
        return self._held[number]

    def of(self, join: Join) -> Prepared | None:
        number = join.sampling.preparation
        return None if number is None else self._held[number]
