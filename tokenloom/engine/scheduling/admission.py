"""Gives waiting sequences a slot and the KV that they can reuse, as the policy allows."""

from typing import Any

import numpy as np

from tokenloom.engine.cache.kv import Reuse
from tokenloom.engine.frames import Join, WorkerInfo
from tokenloom.engine.results import State
from tokenloom.engine.scheduling.capacity import Policy
from tokenloom.engine.scheduling.chunking import Chunking
from tokenloom.engine.scheduling.roster import Roster
from tokenloom.engine.scheduling.sequence import Sequence


class Admission:
    def __init__(
        self, info: WorkerInfo, roster: Roster, policy: Policy, chunking: Chunking
    ) -> None:
        self._info, self._roster, self._policy, self._chunking = info, roster, policy, chunking
        self._table, self._kv, self._queue = roster.table, roster.kv, roster.queue
        self.closed = False  # to all but those that have begun, and the scheduler's own
        self.weights_version = 0
        self.batch_rows = 0  # of a lock-step batch

    @property
    def tokens_at_hand(self) -> int:
        """Roughly: those of the waiting prompts for which there are slots and blocks."""
        if not self._queue:
            return 0
        tokens = self._queue.tokens * min(max(self._seats(), 0) / len(self._queue), 1)
        return min(int(tokens), self._kv.free_blocks * self._kv.block_size)

    def admit(self, budget: int) -> list[Join]:
        """By rank, until one does not fit, or the prompts before it use up the step's budget."""
        joins: list[Join] = []
        passed: list[Sequence] = []  # those that stay in the queue, and hold up nobody
        idle, waiting = self._table.empty, 0  # samples that wait for their prompt keep a place
        self.batch_rows *= not idle
        promised: int | None = None
        priority, left = None, 0
        self._queue.wake()
        while sequence := self._queue.first():
            if self.closed and sequence.key >= 0 and not sequence.has_begun:
                # Behind it may be others that the closing waits for; they are looked for last.
                if self._table.running or self._roster.flights:
                    break
                self._queue.discard(sequence)
                passed.append(sequence)
                continue
            if self._policy.lock_step and not (idle or self._parent(sequence)):
                break
            # A team wider than a lowered limit may still run alone.
            if self._seats() <= waiting and not (sequence.team and not self._others(sequence)):
                if waiting or not self._preempt(sequence):
                    break
                promised = None
                continue
            if sequence.job.priority != priority:
                priority, left = (
                    sequence.job.priority,
                    budget - self._claimed(sequence.job.priority),
                )
            if left <= 0 and not (self._policy.lock_step or self._parent(sequence)):
                break
            if not self._table.free:
                break
            promised = self._promised() if promised is None else promised
            if self._awaits_parent(sequence):
                shared = (len(sequence.job.prompt) - 1) // self._kv.block_size
                promised, waiting = promised + self._growth(sequence, shared, 0), waiting + 1
                self._queue.discard(sequence)
                passed.append(sequence)
                continue
            if (reuse := self._find_reuse(sequence)) is None:
                break
            growth = self._growth(sequence, len(reuse.tables[0]), self._kv.held(reuse.tables))
            need = promised + growth + (0 if sequence.kept else self._kv.cost(reuse))
            need += self._policy.headroom(self._others(sequence), self._kv.total_blocks)
            if need > self._kv.free_blocks:
                if waiting or not self._make_room(sequence, need):
                    break
                promised = None
                continue
            joins.append(self._seat(sequence, reuse))
            promised += growth
            left -= self._chunking.claim(len(sequence.tokens) - reuse.tokens)
        for sequence in passed:
            self._queue.push(sequence)
        return joins

    def _seats(self) -> int:
        return self._roster.limits.live.max_batch_size - self._table.taken

    def _claimed(self, priority: int) -> int:
        table, slots = self._table, self._table.order
        owed = table.owed(slots)
        return int(
            self._chunking.claim(owed[(owed > 1) & (table.priority[slots] <= priority)]).sum()
        )

    def _promised(self) -> int:
        """Blocks that the running sequences have been admitted to take, and have not yet."""
        table, slots = self._table, self._table.order
        lengths = table.limit[slots] - 1
        if not self._policy.reserves_all:
            lengths = np.minimum(lengths, table.drawn[slots])
        blocks = table.room[slots] // self._kv.block_size
        return int(
            self._still_needs(lengths, blocks, table.held[slots], table.team_size[slots]).sum()
        )

    def _growth(self, sequence: Sequence, blocks: int, held: int) -> int:
        length = sequence.job.max_length - 1 if self._policy.reserves_all else len(sequence.tokens)
        if not self._info.most_blocks_held:
            return int(max(self._kv.blocks_for(length) - blocks, 0))
        return int(self._still_needs(length, blocks, held, bool(sequence.team)))

    def _still_needs(self, lengths: Any, blocks: Any, held: Any, in_team: Any) -> Any:
        needs = self._kv.blocks_for(lengths) - blocks
        if most := self._info.most_blocks_held:
            needs = np.where(in_team, needs, np.minimum(needs, most - held))
        return np.maximum(needs, 0)

    def _others(self, sequence: Sequence) -> int:
        running = self._table.running
        return len(running) - sum(member.slot in running for member in sequence.with_team)

    def _make_room(self, sequence: Sequence, need: int) -> bool:
        """Free some blocks for it, if that can be done. More may come free in a later step."""
        roster, kv = self._roster, self._kv
        alone = not (self._others(sequence) or roster.flights)
        resting = [
            other.holding.tables for other in roster.resting.values() if other is not sequence
        ]
        if alone or kv.free_blocks + sum(kv.count_holders(own, 1) for own in resting) >= need:
            while kv.free_blocks < need and roster.reclaim(sparing=sequence):
                pass
            if kv.free_blocks >= need:
                return True
        if not alone:
            return self._preempt(sequence)
        if sequence.kept:  # it may find a pinned prefix that it could not before
            roster.give_up(sequence, 0)
            return True
        return roster.pins.yield_one()

    def _preempt(self, sequence: Sequence) -> bool:
        """Pause one that is less urgent, or a later team that waits for its members."""
        table, roster = self._table, self._roster
        if roster.flights.have_departures or not table.may_yield_to(sequence.job.priority):
            return False
        victim = table.least_urgent()
        outranked = victim.job.priority > sequence.job.priority and not self._policy.reserves_all
        stuck = victim.job is not sequence.job and any(m.slot is None for m in victim.with_team)
        if not (outranked or (stuck and victim.rank > sequence.rank)):
            return False
        roster.retire(victim)
        return True

    def _parent(self, sequence: Sequence) -> Sequence | None:
        """The sample that it can fork from."""
        parent = sequence.parent
        return parent if parent and parent.slot is not None and parent.error is None else None

    def _awaits_parent(self, sequence: Sequence) -> bool:
        if (parent := self._parent(sequence)) is None or parent.slot is None:
            return False
        if not self._table.active[parent.slot] and sequence.team:
            return True
        return bool(self._table.computed[parent.slot] < len(sequence.job.prompt) - 1)

    def _find_reuse(self, sequence: Sequence) -> Reuse | None:
        if sequence.kept:
            return Reuse(sequence.kept, sequence.holding.tables)
        parent, tokens = self._parent(sequence), sequence.tokens
        if parent and (reuse := self._kv.fork(parent.holding, len(sequence.job.prompt) - 1)):
            return reuse
        most = len(tokens) - 1  # the last token is always computed, for its logits
        if sequence.reusable is not None:
            most = min(most, sequence.reusable)
        return self._kv.find_prefix(sequence.holding, tokens[:most])

    def _seat(self, sequence: Sequence, reuse: Reuse) -> Join:
        job, team, sample, roster = sequence.job, sequence.team, sequence.sample, self._roster
        self._queue.discard(sequence)
        roster.states.move(sequence, State.RUNNING)
        sequence.weights_version = self.weights_version
        if sequence.wait_time_us is None:
            sequence.wait_time_us, sequence.cached_tokens = sequence.age_us, reuse.tokens
            roster.ledger.admitted(sequence)
            if not sample and job.counted:
                self._kv.count_lookup(reuse.tokens, len(job.prompt))
        if not team:
            sequence.parent = None
        if not roster.resting.pop(sequence.key, None):
            self._kv.attach(sequence.holding, reuse)
        sequence.kept = 0
        self.batch_rows += 1
        slot = self._table.seat(sequence, reuse.tokens, roster.flights.next_number)
        # Its last token may wait long, for its team or its turn, so nobody should wait for that.
        self._kv.seat(sequence.holding, slot, sequence.tokens[:-1])
        self._table.note_blocks(slot, self._kv)
        standing = team.standing(sample) if team else ()
        return Join(
            slot, sequence.tokens, len(job.prompt), reuse.tokens, sample, job.sampling, standing
        )
