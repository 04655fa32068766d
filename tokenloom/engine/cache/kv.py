"""Gives sequences KV blocks, in every layer group, and finds the prefixes they can reuse.

Steps run in the order of their launch, so a block may be reused as soon as the step that fills it
has been launched.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.engine.cache.hashes import BlockHashes
from tokenloom.engine.cache.pool import BlockPool
from tokenloom.engine.frames import Ints


@dataclass(slots=True)
class Holding:
    """A sequence's blocks."""

    hashes: BlockHashes
    tables: list[list[int]] = field(default_factory=list)  # one for each layer group
    published: int = 0  # blocks offered for reuse
    private: bool = False  # it neither finds blocks nor offers them


@dataclass(frozen=True, slots=True)
class Reuse:
    """KV that a sequence can start from. The last block may be partly its own, and is copied."""

    tokens: int
    tables: list[list[int]]


class KVCache:
    def __init__(self, groups: int, blocks: int, block_size: int, prefix_cache: bool) -> None:
        self.total_blocks, self.block_size = blocks, block_size
        self._pools = [BlockPool(blocks) for _ in range(groups)]
        self._prefix_cache = prefix_cache
        self._filling: dict[bytes, list[int]] = {}  # by the step being built: a block a group
        self._reused = self._missed = 0
        self._new_blocks: list[int] = []
        self._copies: list[int] = []

    @property
    def free_blocks(self) -> int:
        return min(pool.free for pool in self._pools)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def room(self, holding: Holding) -> int:
        """In tokens."""
        return len(holding.tables[0]) * self.block_size

    def find_prefix(self, holding: Holding, tokens: Ints) -> Reuse | None:
        """None if it is worth waiting: the step being built computes its next block."""
        tables: list[list[int]] = [[] for _ in self._pools]
        for index in range(self._findable(holding, tokens)):
            digest = holding.hashes.at(index, tokens)
            found = [block for pool in self._pools if (block := pool.find(digest)) is not None]
            if len(found) < len(tables):
                if digest in self._filling:
                    return None
                break
            for table, block in zip(tables, found, strict=True):
                table.append(block)
        return Reuse(len(tables[0]) * self.block_size, tables)

    def fork(self, parent: Holding, tokens: int) -> Reuse:
        return Reuse(tokens, [table[: self.blocks_for(tokens)] for table in parent.tables])

    def spare_after(self, reuse: Reuse, length: int) -> int:
        """Free blocks left if a sequence took this prefix and grew to `length` tokens."""
        full = reuse.tokens // self.block_size
        return min(
            pool.free - pool.count_idle(table) - (self.blocks_for(length) - full)
            for pool, table in zip(self._pools, reuse.tables, strict=True)
        )

    def attach(self, holding: Holding, slot: int, reuse: Reuse) -> None:
        full = reuse.tokens // self.block_size
        holding.tables, holding.published = [table[:full] for table in reuse.tables], full
        for group, (pool, table) in enumerate(zip(self._pools, holding.tables, strict=True)):
            pool.share(table)
            if reuse.tokens % self.block_size:
                table.append(pool.allocate())
                self._copies += (group, reuse.tables[group][full], table[full])
            for index, block in enumerate(table):
                self._new_blocks += (group, slot, index, block)

    def grow(self, holding: Holding, slot: int, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        have, need = len(holding.tables[0]), self.blocks_for(length)
        if need - have > self.free_blocks:
            return False
        for group, (pool, table) in enumerate(zip(self._pools, holding.tables, strict=True)):
            for index in range(have, need):
                table.append(pool.allocate())
                self._new_blocks += (group, slot, index, table[-1])
        return True

    def announce(self, holding: Holding, tokens: Ints) -> None:
        """These tokens' KV is computed, or will be by the step being built."""
        full = self._findable(holding, tokens)
        for index in range(holding.published, full):
            blocks = [table[index] for table in holding.tables]
            self._filling.setdefault(holding.hashes.at(index, tokens), blocks)
        holding.published = max(full, holding.published)

    def publish(self) -> None:
        """Offer the announced blocks for reuse."""
        for digest, blocks in self._filling.items():
            for pool, block in zip(self._pools, blocks, strict=True):
                pool.publish(block, digest)
        self._filling.clear()

    def release(self, holding: Holding, computed: Ints | None) -> None:
        """`computed` are the tokens whose KV stays findable; None if any of it may be wrong."""
        if computed is not None:
            self.announce(holding, computed)
            self.publish()
        for pool, table in zip(self._pools, holding.tables, strict=True):
            for block in table if computed is None else ():
                pool.forget(block)
            pool.release(table)
        holding.tables = []

    def hold(self, holding: Holding, tokens: Ints) -> list[list[int]]:
        """Keep whichever blocks are found for these tokens, until `let_go`."""
        found = self.find_prefix(holding, tokens)
        assert found is not None, "no step is being built"
        for pool, table in zip(self._pools, found.tables, strict=True):
            pool.share(table)
        return found.tables

    def let_go(self, tables: list[list[int]]) -> None:
        for pool, table in zip(self._pools, tables, strict=True):
            pool.release(table)

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The new table entries and the block copies, as a step carries them."""
        changes = self._new_blocks, self._copies
        self._new_blocks, self._copies = [], []
        return changes

    def count_lookup(self, reused_tokens: int, prompt_length: int) -> None:
        self._reused += reused_tokens // self.block_size
        self._missed += self.blocks_for(prompt_length) - reused_tokens // self.block_size

    def stats(self, held: Iterable[list[list[int]]]) -> dict[str, Any]:
        holds = Counter(block for tables in held for block in tables[0])
        only_held = sum(self._pools[0].holders(block) == count for block, count in holds.items())
        return {
            "total_blocks": self.total_blocks,
            "used_blocks": self.total_blocks - self.free_blocks - only_held,
            "pinned_blocks": len(holds),
            "free_blocks": self.free_blocks,
            "block_size": self.block_size,
            "reused_blocks": self._reused,
            "missed_blocks": self._missed,
            "hit_rate": self._reused / max(self._reused + self._missed, 1),
        }

    def _findable(self, holding: Holding, tokens: Ints) -> int:
        return len(tokens) // self.block_size if self._prefix_cache and not holding.private else 0
