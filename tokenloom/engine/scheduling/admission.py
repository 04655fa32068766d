"""Gives waiting sequences a slot, the KV that they can reuse, and their first tokens."""

from tokenloom.engine.cache.kv import Reuse
from tokenloom.engine.frames import Join
from tokenloom.engine.results import State
from tokenloom.engine.scheduling.capacity import CapacityPolicy
from tokenloom.engine.scheduling.roster import Roster
from tokenloom.engine.scheduling.sequence import Sequence


class Admission:
    def __init__(self, roster: Roster, policy: CapacityPolicy) -> None:
        self._roster, self._policy = roster, policy
        self._table, self._kv, self._queue = roster.table, roster.kv, roster.queue

    @property
    def tokens_at_hand(self) -> int:
        """Roughly: those of the waiting prompts for which there are slots and blocks."""
        if not self._queue:
            return 0
        tokens = self._queue.tokens * min(self._table.free / len(self._queue), 1)
        return min(int(tokens), self._kv.free_blocks * self._kv.block_size)

    def admit(self, budget: int) -> tuple[list[Join], list[int]]:
        """In order of arrival, until one does not fit or had better wait a step."""
        joins, counts = [], []
        self._queue.wake()
        while budget and self._table.free and (sequence := self._queue.first()):
            if not (reuse := self._find_reuse(sequence)):
                break
            length, others = len(sequence.tokens), self._others(sequence)
            if not self._policy.admits(self._kv.spare_after(reuse, length), others):
                if others or self._roster.flights or not self._roster.pins.yield_one():
                    break
                continue
            # A team's last tokens wait until all of its members have come so far.
            count = min(length - bool(sequence.team) - reuse.tokens, budget)
            joins.append(self._seat(sequence, reuse, count))
            counts.append(count)
            budget -= count
        return joins, counts

    def _others(self, sequence: Sequence) -> int:
        running = self._table.running
        return len(running) - sum(member.slot in running for member in sequence.with_team)

    def _find_reuse(self, sequence: Sequence) -> Reuse | None:
        parent, job, tokens = sequence.parent, sequence.job, sequence.tokens
        if parent is not None and parent.slot is not None and parent.error is None:
            shared = len(job.prompt) - 1
            leaving = sequence.team and not self._table.active[parent.slot]
            if leaving or self._table.computed[parent.slot] < shared:
                return None
            return self._kv.fork(parent.holding, shared)
        most = len(tokens) - 1  # the last token is always computed, for its logits
        reusable = job.cache_use.reusable if job.cache_use else None
        if reusable is not None and not sequence.sample and len(tokens) == len(job.prompt):
            most = min(most, reusable)
        return self._kv.find_prefix(sequence.holding, tokens[:most])

    def _seat(self, sequence: Sequence, reuse: Reuse, count: int) -> Join:
        job, team, sample = sequence.job, sequence.team, sequence.sample
        self._queue.remove(sequence)
        self._roster.states.move(sequence, State.RUNNING)
        if sequence.wait_time_us is None:
            sequence.wait_time_us, sequence.cached_tokens = sequence.age_us, reuse.tokens
            if not sample and job.counted:
                self._kv.count_lookup(reuse.tokens, len(job.prompt))
        if not team:
            sequence.parent = None
        slot = self._table.seat(sequence, reuse.tokens, self._roster.flights.next_number)
        self._kv.attach(sequence.holding, slot, reuse)
        self._kv.grow(sequence.holding, slot, reuse.tokens + count)
        self._table.room[slot] = self._kv.room(sequence.holding)
        self._kv.announce(sequence.holding, sequence.tokens[: reuse.tokens + count])
        standing = team.standing(sample) if team else ()
        return Join(
            slot, sequence.tokens, len(job.prompt), reuse.tokens, sample, job.sampling, standing
        )
