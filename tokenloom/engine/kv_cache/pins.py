"""KV that stays cached while no sequence uses it: the `prefixes` setting, and `keep_cache`."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from tokenloom.engine.kv_cache.manager import BlockTable, KVCacheManager
from tokenloom.engine.kv_cache.prefix_cache import Tables
from tokenloom.engine.messages import CacheOptions, Ints, WorkerInfo

# The limits of `keep_cache`.
KEPT_SHARE = 0.25  # of the cache's blocks
KEPT_SECONDS = 600
MAX_KEPT_REQUESTS = 65536


def max_kept_blocks(info: WorkerInfo) -> int:
    """Return the most blocks of one sequence that `keep_cache` can pin.

    A recurrent state needs room for its snapshots at the end of the prompt and of the answer.
    """
    return max(int(info.blocks * KEPT_SHARE) - 2 * info.snapshot_blocks, 0)


@dataclass(slots=True)
class _KeptRequest:
    """The pages that `keep_cache` has pinned under one name."""

    until: float
    samples: list[Tables] = field(default_factory=list)


class Pins:
    """Protects cached pages from eviction. Prefixes stay for good, and requests' pins expire."""

    def __init__(self, kv: KVCacheManager, info: WorkerInfo) -> None:
        self._kv, self._max_blocks = kv, int(info.blocks * KEPT_SHARE)
        self._max_tokens = max_kept_blocks(info) * info.block_size  # of one sequence
        self._prefixes: list[Tables] = []
        self._kept: OrderedDict[str, _KeptRequest] = OrderedDict()  # oldest first
        self._pin_counts: dict[int, int] = {}  # by page, without the prefixes

    @property
    def tables(self) -> Iterator[Tables]:
        """All pinned pages."""
        yield from self._prefixes
        for kept in self._kept.values():
            yield from kept.samples

    def pin(self, options: CacheOptions, own: BlockTable, tokens: Ints) -> None:
        """Pin the KV of a sequence that has just freed its pages. Samples may share a name."""
        assert options.pin is not None
        if options.forever:
            self._prefixes.append(self._kv.pin(own, tokens))
            return
        tables = self._kv.pin(own, tokens[: self._max_tokens])
        kept = self._kept.pop(options.pin, None) or _KeptRequest(0)
        kept.until, self._kept[options.pin] = time.monotonic() + KEPT_SECONDS, kept
        kept.samples.append(tables)
        self._count(tables, 1)
        max_pages = self._max_blocks * len(self._kv.groups)
        while len(self._pin_counts) > max_pages or len(self._kept) > MAX_KEPT_REQUESTS:
            if len(self._kept) > 1:
                self.release_oldest()
            else:
                self._unpin(kept.samples.pop())

    def release(self, name: str) -> bool:
        """Unpin what is kept under this name, and return whether there was anything."""
        kept = self._kept.pop(name, None)
        for tables in kept.samples if kept else ():
            self._unpin(tables)
        return kept is not None

    def release_oldest(self) -> bool:
        """Unpin the request that has been kept longest, and return whether there was one."""
        return bool(self._kept) and self.release(next(iter(self._kept)))

    def clear(self, prefixes_too: bool) -> None:
        while self.release_oldest():
            pass
        while prefixes_too and self._prefixes:
            self._kv.release(self._prefixes.pop())

    def expire(self) -> None:
        while self._kept and next(iter(self._kept.values())).until <= time.monotonic():
            self.release_oldest()

    def _unpin(self, tables: Tables) -> None:
        self._count(tables, -1)
        self._kv.release(tables)

    def _count(self, tables: Tables, change: int) -> None:
        for page in chain.from_iterable(tables):
            if count := self._pin_counts.pop(page, 0) + change:
                self._pin_counts[page] = count
