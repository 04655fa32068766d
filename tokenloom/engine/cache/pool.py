"""One layer group's KV blocks: who holds them, and which can be found again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    def __init__(self, size: int, on_eviction: Callable[[bytes, int], None] | None = None) -> None:
        self._holders = [0] * size
        self._hashes: list[bytes | None] = [None] * size
        self._by_hash: dict[bytes, int] = {}
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but findable, oldest first
        self._on_eviction = on_eviction

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def findable(self) -> int:
        return len(self._by_hash)

    def allocate(self) -> int:
        if not self._blank:
            block = next(iter(self._idle))
            digest = self._hashes[block]
            assert digest is not None
            self.erase(digest)
            if self._on_eviction:
                self._on_eviction(digest, block)
        self._holders[block := self._blank.pop()] = 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if not self._holders[block]:
                del self._idle[block]
            self._holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a tail is no use without its head, so it goes first
            if not self._holders[block]:
                raise RuntimeError(f"block {block} was released twice")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if self._hashes[block] is None:
                self._blank.append(block)
            else:
                self._idle[block] = None

    def publish(self, block: int, digest: bytes) -> None:
        if self._hashes[block] is None and self._by_hash.setdefault(digest, block) == block:
            self._hashes[block] = digest

    def erase(self, digest: bytes) -> None:
        """Make it unfindable, if it is here."""
        if (block := self._by_hash.pop(digest, None)) is not None:
            self._hashes[block] = None
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def erase_all(self, but: Iterable[int] = ()) -> None:
        kept = set(but)
        for digest in [digest for digest, block in self._by_hash.items() if block not in kept]:
            self.erase(digest)
