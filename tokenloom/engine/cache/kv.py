"""Gives sequences KV blocks, in every layer group, and finds the prefixes they can reuse.

Steps run in the order of their launch. So a block may be reused as soon as the step that fills it
has been launched, and one behind a window is free as soon as the last step that reads it has.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.engine.cache.cross import CrossCache, Encoded
from tokenloom.engine.cache.group import BEHIND, ON_HOST, LayerGroup
from tokenloom.engine.cache.hashes import BlockHashes
from tokenloom.engine.frames import Ints, Step, WorkerInfo

Tables = list[list[int]]  # blocks, by layer group
Places = list[list[tuple[int, int]]]  # by layer group: (index in the table, block)


@dataclass(slots=True)
class Holding:
    """A sequence's blocks."""

    hashes: BlockHashes
    private: bool = False  # it neither finds blocks nor offers them
    tables: Tables = field(default_factory=list)
    # Counts of blocks from the start: those that it did not compute itself, those that have been
    # offered for reuse, and those that others have been told to wait for.
    borrowed: int = 0
    published: int = 0
    expected: int = 0
    encoded: Encoded | None = None


@dataclass(frozen=True, slots=True)
class Reuse:
    """KV that a sequence can start from. The last block may be partly its own, and is copied."""

    tokens: int
    tables: Tables


class KVCache:
    def __init__(self, info: WorkerInfo, prefix_cache: bool) -> None:
        self.total_blocks, self.block_size = info.blocks, info.block_size
        self._groups = [
            LayerGroup(window, info.blocks, info.host_blocks, info.block_size)
            for window in info.windows
        ]
        # The group that keeps the most runs short first, so room is counted in it.
        self._widest = info.windows.index(0 if 0 in info.windows else max(info.windows))
        self._prefix_cache, self._host_blocks = prefix_cache, info.host_blocks
        self.cross = CrossCache(self._groups[0].device, info, prefix_cache)
        self._coming: dict[bytes, Holding] = {}  # blocks that a running prompt has yet to fill
        self._counts: Counter[str] = Counter()
        self._new_blocks: list[int] = []
        self._copies: list[int] = []

    @property
    def free_blocks(self) -> int:
        return self._groups[self._widest].device.free

    def blocks_for(self, tokens: Any) -> Any:
        return -(-tokens // self.block_size)

    def room(self, holding: Holding) -> int:
        """In tokens."""
        return len(holding.tables[0]) * self.block_size

    def held(self, tables: Tables) -> int:
        table = tables[self._widest] if tables else []
        return len(table) - (table.count(BEHIND) if self._groups[self._widest].window else 0)

    def count_holders(self, tables: Tables, holders: int) -> int:
        """How many of the blocks have just so many."""
        pool = self._groups[self._widest].device
        return sum(block >= 0 and pool.holders(block) == holders for block in tables[self._widest])

    def find_prefix(self, holding: Holding, tokens: Ints, wait: bool = True) -> Reuse | None:
        """None if it is worth waiting: a running prompt is about to fill its next block."""
        groups = self._groups
        if len(groups) == 1 and not groups[0].window:  # as in most models, and quicker
            table, find = [], groups[0].find
            for index in range(self._findable(holding, tokens)):
                if (block := find(digest := holding.hashes.at(index, tokens))) is None:
                    if wait and digest in self._coming:
                        return None
                    break
                table.append(block)
            return Reuse(len(table) * self.block_size, [table])
        rows: list[list[int | None]] = []
        gaps, length = [-1] * len(groups), 0  # each group's last missing block
        for index in range(self._findable(holding, tokens)):
            digest = holding.hashes.at(index, tokens)
            rows.append(row := [group.find(digest) for group in groups])
            if None in row:
                if wait and digest in self._coming:
                    return None
                gaps = [
                    index if block is None else gap for block, gap in zip(row, gaps, strict=True)
                ]
                if any(
                    gap >= 0 and not group.window for gap, group in zip(gaps, groups, strict=True)
                ):
                    break
            end = (index + 1) * self.block_size
            if max(gaps) < 0 or all(
                g.first_needed(end) > gap for g, gap in zip(groups, gaps, strict=True)
            ):
                length = index + 1
        found: Any = [[row[at] for row in rows[:length]] for at in range(len(groups))]
        return self._within_windows(length * self.block_size, found)

    def fork(self, parent: Holding, tokens: int) -> Reuse | None:
        """None if the parent's window has moved on."""
        reuse = self._within_windows(tokens, [t[: self.blocks_for(tokens)] for t in parent.tables])
        needed = (
            t[g.first_needed(tokens) :] for g, t in zip(self._groups, reuse.tables, strict=True)
        )
        return None if any(BEHIND in table for table in needed) else reuse

    def cost(self, reuse: Reuse) -> int:
        """Free blocks that taking it uses up."""
        if not reuse.tokens:
            return 0
        full = [table[: reuse.tokens // self.block_size] for table in reuse.tables]
        partial = reuse.tokens % self.block_size > 0
        return self.count_holders(full, 0) + full[self._widest].count(ON_HOST) + partial

    def attach(self, holding: Holding, reuse: Reuse) -> None:
        full = reuse.tokens // self.block_size
        holding.tables = [table[:full] for table in reuse.tables]
        if not reuse.tokens:
            holding.borrowed = holding.published = 0
            return
        # Blocks from the host are offered again with those that it computes.
        loaded = (table.index(ON_HOST) for table in holding.tables if ON_HOST in table)
        holding.borrowed, holding.published = full, min(loaded, default=full)
        self._counts["host"] += holding.tables[self._widest].count(ON_HOST)
        for number, (group, table) in enumerate(zip(self._groups, holding.tables, strict=True)):
            group.take(table, holding.hashes.known)
            if reuse.tokens % self.block_size:
                table.append(group.device.allocate())
                self._copies += (number, reuse.tables[number][full], table[full])

    def reserve(self, holding: Holding, reuse: Reuse, tokens: int, promised: int) -> Places | None:
        """Hold what it reuses, and give the other blocks that the token after so many can see.

        None if they would leave fewer than the `promised` ones free.
        """
        have, need = len(reuse.tables[0]), self.blocks_for(tokens)
        firsts = [max(group.first_needed(tokens), have) for group in self._groups]
        for group, table in zip(self._groups, reuse.tables, strict=True):
            behind = min(group.first_needed(tokens), have)
            table[:behind] = [BEHIND] * behind
        if self.cost(reuse) + need - firsts[self._widest] + promised > self.free_blocks:
            return None
        self.attach(holding, reuse)
        places = []
        for group, table, first in zip(self._groups, holding.tables, firsts, strict=True):
            places.append([(index, group.device.allocate()) for index in range(first, need)])
            table += [BEHIND] * (first - have) + [block for _, block in places[-1]]
        return places

    def seat(self, holding: Holding, slot: int, tokens: Ints) -> None:
        """Tell the worker its blocks, and have others wait for those of these tokens."""
        for number, table in enumerate(holding.tables):
            for index, block in enumerate(table):
                if block >= 0:
                    self._new_blocks += (number, slot, index, block)
        holding.expected = self._findable(holding, tokens)
        for index in range(holding.published, holding.expected):
            self._coming.setdefault(holding.hashes.at(index, tokens), holding)

    def grow(self, holding: Holding, slot: int, length: int) -> bool:
        """Make room for `length` tokens, or change nothing."""
        have, need = len(holding.tables[0]), self.blocks_for(length)
        if any(need - have > group.device.free for group in self._groups):
            return False
        for number, (group, table) in enumerate(zip(self._groups, holding.tables, strict=True)):
            for index in range(have, need):
                table.append(group.device.allocate())
                self._new_blocks += (number, slot, index, table[-1])
        return True

    def publish(self, holding: Holding, tokens: Ints) -> None:
        """These tokens' KV is computed, or will be by the step being launched."""
        full = self._findable(holding, tokens)
        for index in range(holding.published, full):
            self._coming.pop(digest := holding.hashes.at(index, tokens), None)
            for group, table in zip(self._groups, holding.tables, strict=True):
                if table[index] >= 0:
                    group.device.publish(table[index], digest)
        holding.published = max(full, holding.published)

    def trim(self, holding: Holding, computed: Ints) -> int:
        """Free what lies behind the windows. Gives the length at which there is more to free."""
        self.publish(holding, computed)
        due = []
        for group, table in zip(self._groups, holding.tables, strict=True):
            if group.window:
                end = start = group.first_needed(len(computed))
                while start and table[start - 1] != BEHIND:
                    start -= 1
                group.let_go(table[start:end])
                table[start:end] = [BEHIND] * (end - start)
                due.append((end + 1) * self.block_size + group.window - 1)
        return min(due)

    def unseat(self, holding: Holding, computed: Ints | None) -> None:
        """`computed` are the tokens whose KV stays findable; None if any of it may be wrong."""
        digests = holding.hashes.known
        if holding.encoded:
            self.cross.release(holding.encoded, sound=computed is not None)
        if computed is not None:
            self.publish(holding, computed)
        for index in range(holding.borrowed, holding.published) if computed is None else ():
            for group, table in zip(self._groups, holding.tables, strict=True):
                group.disown(digests[index], table[index])
        for digest in digests[holding.published : holding.expected]:
            if self._coming.get(digest) is holding:
                del self._coming[digest]

    def shrink(self, holding: Holding, tokens: int) -> int:
        """Keep the blocks of so many tokens, or none if those are of no use. Gives how many."""
        keep = self.blocks_for(tokens)
        if keep and self.fork(holding, tokens) is None:
            keep = tokens = 0
        self.let_go([table[keep:] for table in holding.tables])
        holding.tables = [table[:keep] for table in holding.tables] if keep else []
        holding.published = min(holding.published, keep)
        return tokens

    def hold(self, holding: Holding, tokens: Ints) -> Tables:
        """Keep whichever blocks are on the device for these tokens, until `let_go`."""
        found = self.find_prefix(holding, tokens, wait=False)
        assert found is not None
        tables = [[block for block in table if block >= 0] for table in found.tables]
        tables[0] += self.cross.find(holding.encoded.names) if holding.encoded else ()
        for group, table in zip(self._groups, tables, strict=True):
            group.device.share(table)
        return tables

    def let_go(self, tables: Tables) -> None:
        for group, table in zip(self._groups, tables, strict=False):
            group.let_go(table)

    def forget(self, but: list[Tables]) -> None:
        """Make all unfindable, on the host too."""
        for number, group in enumerate(self._groups):
            group.device.erase_all(block for tables in but for block in tables[number])
            group.host.erase_all()

    def add_changes(self, step: Step) -> None:
        step.blocks, self._new_blocks = self._new_blocks, []
        step.copies, self._copies = self._copies, []
        if self._host_blocks:
            step.stores, step.loads = zip(*(g.take_moves() for g in self._groups), strict=True)

    def count_lookup(self, reused_tokens: int, prompt_length: int) -> None:
        self._counts["reused"] += reused_tokens // self.block_size
        self._counts["missed"] += self.blocks_for(prompt_length) - reused_tokens // self.block_size

    def reset_counts(self) -> None:
        self._counts.clear()
        self.cross.counts.clear()

    def stats(self, pinned: Iterable[Tables]) -> dict[str, Any]:
        group, counts = self._groups[self._widest], self._counts
        pins = Counter(block for tables in pinned for block in tables[self._widest])
        only_pinned = sum(group.device.holders(block) == count for block, count in pins.items())
        return {
            "total_blocks": self.total_blocks,
            "used_blocks": self.total_blocks - self.free_blocks - only_pinned,
            "pinned_blocks": len(pins),
            "free_blocks": self.free_blocks,
            "block_size": self.block_size,
            "reused_blocks": counts["reused"],
            "missed_blocks": counts["missed"],
            "hit_rate": counts["reused"] / max(counts["reused"] + counts["missed"], 1),
            "host_blocks": self._host_blocks,
            "host_used_blocks": group.host.findable,
            "host_reused_blocks": counts["host"],
        }

    def _within_windows(self, tokens: int, tables: Tables) -> Reuse:
        for group, table in zip(self._groups, tables, strict=True):
            first = group.first_needed(tokens)
            table[:first] = [BEHIND] * first
        return Reuse(tokens, tables)

    def _findable(self, holding: Holding, tokens: Ints) -> int:
        return len(tokens) // self.block_size if self._prefix_cache and not holding.private else 0
