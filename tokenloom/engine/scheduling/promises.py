"""The blocks that admitted sequences may yet take. A step takes them only when it needs them."""

import numpy as np

from tokenloom.engine.cache.kv import Reuse
from tokenloom.engine.frames import WorkerInfo
from tokenloom.engine.scheduling.capacity import Policy
from tokenloom.engine.scheduling.roster import Roster
from tokenloom.engine.scheduling.sequence import Sequence


class Promises:
    """If all layers have a window, a sequence needs no more than `most_blocks_held` to itself."""

    def __init__(self, info: WorkerInfo, roster: Roster, policy: Policy) -> None:
        self._most, self._table, self._kv = info.most_blocks_held, roster.table, roster.kv
        self._reserves_all = policy.reserves_all

    def to_running(self) -> int:
        table, slots = self._table, self._table.order
        lengths = table.limit[slots] - 1
        if not self._reserves_all:
            lengths = np.minimum(lengths, table.drawn[slots])
        needs = np.maximum(self._kv.blocks_for(lengths - table.room[slots]), 0)
        for index in np.flatnonzero(needs).tolist() if self._most else ():
            sequence = table.running[slots[index]]
            own = self._kv.count_holders(sequence.holding.tables, 1)
            needs[index] = self._capped(sequence, needs[index], own)
        return int(needs.sum())

    def to_newcomer(self, sequence: Sequence, reuse: Reuse) -> int:
        """With those that it takes at once."""
        needs = max(self._blocks(sequence) - len(reuse.tables[0]), 0)
        taken = 0 if sequence.kept else self._kv.cost(reuse)
        if sequence.job.encoder_input:
            taken += self._kv.cross.cost(sequence.job)
        if not self._most:
            return taken + needs
        singly_held = self._kv.count_holders(reuse.tables, 1)
        if sequence.kept:
            return self._capped(sequence, needs, singly_held)
        # A block that it comes to share no longer frees room for the one that held it alone.
        from_team = sequence.team and sequence.sample
        shared = singly_held if self._reserves_all and self._table.running and not from_team else 0
        return taken + self._capped(sequence, needs, taken) + shared

    def to_fork(self, sequence: Sequence) -> int:
        """To a sample that has yet to share its prompt."""
        return self._beyond(sequence, len(sequence.job.prompt) - 1)

    def to_queued(self, sequence: Sequence) -> int:
        """At most: it may yet find some of its tokens cached."""
        if sequence.parent and not sequence.kept:
            return self.to_fork(sequence)
        return self._beyond(sequence, sequence.kept)

    def _beyond(self, sequence: Sequence, tokens: int) -> int:
        return self._capped(sequence, self._blocks(sequence) - tokens // self._kv.block_size, 0)

    def _blocks(self, sequence: Sequence) -> int:
        length = sequence.job.max_length - 1 if self._reserves_all else len(sequence.tokens)
        return int(self._kv.blocks_for(length))

    def _capped(self, sequence: Sequence, needs: int, own: int) -> int:
        return max(min(needs, self._most - own), 0) if self._most and not sequence.team else needs
