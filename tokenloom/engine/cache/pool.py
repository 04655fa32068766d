"""One layer group's KV blocks: who holds them, and which can be found again."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self._holders = [0] * size
        self._hashes: list[bytes | None] = [None] * size
        self._by_hash: dict[bytes, int] = {}
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but findable, oldest first

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            self.forget(block)
        self._holders[block] = 1
        return block

    def find(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def count_idle(self, blocks: list[int]) -> int:
        return sum(not self._holders[block] for block in blocks)

    def share(self, blocks: list[int]) -> None:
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
        if self._by_hash.setdefault(digest, block) == block:
            self._hashes[block] = digest

    def forget(self, block: int) -> None:
        """Make a block that is not idle unfindable."""
        if (digest := self._hashes[block]) is not None:
            del self._by_hash[digest]
            self._hashes[block] = None
