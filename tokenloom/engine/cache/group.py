"""The blocks of the layers that keep the same tokens: on the device, and behind it on the host."""

from tokenloom.engine.cache.pool import BlockPool

# In a table, in place of a block.
BEHIND, ON_HOST = -1, -2  # behind the window, so not needed; and found, but yet to be loaded
DEVICE_ONLY = b"device only:"  # before the name of a block that is not worth keeping on the host


class LayerGroup:
    def __init__(self, window: int, blocks: int, host_blocks: int, block_size: int) -> None:
        self.window, self._block_size = window, block_size
        self.device = BlockPool(blocks, self._store if host_blocks else None)
        self.host = BlockPool(host_blocks)
        self.stores: list[tuple[int, int]] = []  # for the next step: (block, host block)
        self.loads: list[tuple[int, int]] = []  # and after those, the other way round
        self._loading: list[int] = []  # host blocks that no store may take before then

    def first_needed(self, computed: int) -> int:
        """The first block that the token after so many can see."""
        return max(computed - self.window + 1, 0) // self._block_size if self.window else 0

    def find(self, digest: bytes) -> int | None:
        block = self.device.find(digest)
        return ON_HOST if block is None and self.host.find(digest) is not None else block

    def take(self, table: list[int], digests: list[bytes]) -> None:
        """Hold the table's blocks, and give those that are on the host one to be loaded into."""
        self.device.share(block for block in table if block >= 0)
        if ON_HOST not in table:
            return
        indices = [index for index, block in enumerate(table) if block == ON_HOST]
        sources = [block for at in indices if (block := self.host.find(digests[at])) is not None]
        self.host.share(sources)
        self._loading += sources
        for index, source in zip(indices, sources, strict=True):
            table[index] = self.device.allocate()
            self.loads.append((table[index], source))

    def let_go(self, table: list[int]) -> None:
        self.device.release([block for block in table if block >= 0] if self.window else table)

    def disown(self, digest: bytes, block: int) -> None:
        """The block may be wrong. Another of that name stays, if somebody holds it."""
        found = self.device.find(digest)
        if found is None or found == block or not self.device.holders(found):
            self.device.erase(digest)
            self.host.erase(digest)

    def take_moves(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        moves, self.stores, self.loads = (self.stores, self.loads), [], []
        self.host.release(self._loading)
        self._loading = []
        return moves

    def _store(self, digest: bytes, block: int) -> None:
        host = self.host
        if digest.startswith(DEVICE_ONLY):
            return
        if (known := host.find(digest)) is not None:
            host.share([known])  # it only becomes the most recently used
            host.release([known])
        elif host.free:
            host.publish(target := host.allocate(), digest)
            host.release([target])
            self.stores.append((block, target))
