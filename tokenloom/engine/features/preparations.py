"""What reaches a worker beside the frames, before its request is submitted: see `Preparation`."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from tokenloom.engine.adapters.adapter import Adapter
from tokenloom.engine.frames import Join
from tokenloom.engine.preparation import Preparation
from tokenloom.engine.text.vocabulary import build_vocabulary, new_matcher
from tokenloom.kernels.adapters import Shard

_GRAMMARS_KEPT = 64


@dataclass(frozen=True)
class Prepared:
    given: Preparation
    matcher: Any  # llguidance's, at its start; a sequence takes a copy
    shard: Shard | None  # all that is kept of an adapter


class Preparations:
    """Any thread may add and remove, while the step's thread reads."""

    sharder: Callable[[Adapter], Shard]

    def __init__(self, samples: bool) -> None:
        self._samples = samples
        self.preparers: list[Callable[[Preparation], None]] = []  # features' own slow work
        self.shards = WeakValueDictionary[bytes, Shard]()  # by digest
        self._held: dict[int, Prepared] = {}
        self._vocabulary: Any = None
        self._building = threading.Lock()
        self._matcher = lru_cache(_GRAMMARS_KEPT)(lambda text: new_matcher(self._vocabulary, text))

    def add(self, number: int, given: Preparation) -> None:
        matcher = shard = None
        if (adapter := given.adapter) is not None:
            shard = self.shards.get(adapter.digest) or self.sharder(adapter)
            self.shards[adapter.digest], given = shard, replace(given, adapter=None)
        for prepare in self.preparers:
            prepare(given)
        if given.grammar is not None and self._samples:
            with self._building:
                if self._vocabulary is None and given.vocabulary is not None:
                    self._vocabulary = build_vocabulary(*given.vocabulary)
            matcher = self._matcher(given.grammar)
        self._held[number] = Prepared(given, matcher, shard)

    def remove(self, number: int) -> None:
        self._held.pop(number, None)

    def __getitem__(self, number: int) -> Prepared:
        return self._held[number]

    def of(self, join: Join) -> Prepared | None:
        number = join.sampling.preparation
        return None if number is None else self._held[number]
