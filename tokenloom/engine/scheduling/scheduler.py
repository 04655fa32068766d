"""Owns every sequence and every KV block, and decides each step.

There is no prefill phase and no decode phase: a sequence is owed the tokens that it has, or will
have once the steps in flight end, beyond those with KV. Each step hands out one budget of tokens.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.engine.cache.hashes import BlockHashes
from tokenloom.engine.cache.kv import Holding, KVCache, Reuse
from tokenloom.engine.frames import Ints, Job, Join, Step, StepResult, WorkerInfo
from tokenloom.engine.results import State
from tokenloom.engine.scheduling.batching import Batcher, MicroBatches, WholeBatch
from tokenloom.engine.scheduling.capacity import CapacityPolicy, MaxUtilization
from tokenloom.engine.scheduling.outbox import Outbox
from tokenloom.engine.scheduling.queue import AdmissionGate, WaitingQueue
from tokenloom.engine.scheduling.sequence import Sequence
from tokenloom.engine.scheduling.slots import Slots, SlotTable
from tokenloom.engine.scheduling.states import States


@dataclass(slots=True)
class _Flight:
    slots: Slots
    drawing: Slots  # the sequences that get a token
    departures: list[Sequence]  # those whose last step this is


class Scheduler:
    def __init__(
        self, info: WorkerInfo, prefix_cache: bool, gates: Iterable[AdmissionGate] = ()
    ) -> None:
        self.outbox = Outbox()
        self._info = info
        self._kv = KVCache(len(info.windows), info.blocks, info.block_size, prefix_cache)
        self._policy: CapacityPolicy = MaxUtilization(info.blocks)
        self._batcher: Batcher = (
            WholeBatch(info.max_num_tokens)
            if info.stages == 1
            else MicroBatches(info.max_num_tokens, info.stages)
        )
        self._table = SlotTable(info.max_batch_size, info.max_model_len, info.vocab_size)
        self._queue = WaitingQueue(gates)
        self._states = States()
        self._sequences: dict[int, Sequence] = {}
        self._flights: deque[_Flight] = deque()
        self._completed = 0  # steps
        self._leaves: list[int] = []

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    @property
    def has_sequences(self) -> bool:
        return bool(self._sequences)

    def add(self, job: Job) -> None:
        for key in range(job.key, job.key + job.samples):
            holding = Holding(BlockHashes(job.salt, self._info.block_size))
            parent = self._sequences.get(job.key)
            sequence = Sequence(key, job, holding, parent, job.prompt, sent=len(job.prompt))
            self._sequences[key] = sequence
            self._states.enter(sequence)
            self._queue.push(sequence)

    def cancel(self, key: int) -> None:
        sequence = self._sequences.get(key)
        if sequence is None or sequence.finish_reason is not None:
            return
        sequence.finish_reason = "cancelled"
        if sequence.slot is None:
            self._queue.remove(sequence)
            self._end(sequence)
        elif self._table.active[sequence.slot]:
            self._retire(sequence.slot)

    def schedule(self) -> Step | None:
        """The next step, if there is work and room in flight for it."""
        if len(self._flights) >= self._info.steps_in_flight:
            return None
        slots, number = self._table.order, self._completed + len(self._flights)
        counts, spare = self._batcher.share(self._table, number, self._admissible_tokens())
        blocks_suffice = self._reserve(slots, counts)
        if np.count_nonzero(counts) < len(counts):
            slots, counts = slots[counts > 0], counts[counts > 0]
        for index in (counts > 1).nonzero()[0].tolist():
            self._announce(slots[index], counts[index])
        joins: list[Join] = []
        if blocks_suffice and self._queue:
            joins, new_counts = self._admit(spare)
            slots = np.append(slots, np.array([join.slot for join in joins], np.intp))
            counts = np.append(counts, np.array(new_counts, np.int32))
        return self._launch(slots, counts, joins) if len(slots) else None

    def complete(self, result: StepResult) -> None:
        """Take the result of the oldest step in flight."""
        flight, table, updates = self._flights.popleft(), self._table, self.outbox.updates
        self._completed += 1
        table.steps[flight.slots] += table.active[flight.slots]
        slots, tokens = flight.drawing, result.tokens
        if np.count_nonzero(active := table.active[slots]) < len(slots):
            slots, tokens = slots[active], tokens[active]
        updates.extras += [
            (int(table.keys[slot]), name, value)
            for slot, name, value in result.extras
            if table.active[slot]
        ]
        known = table.known[slots]
        table.tokens[slots, known] = tokens
        table.known[slots] = known = known + 1
        notable = (known >= table.limit[slots]) | (table.watchers[tokens] > 0) | table.fresh[slots]
        if np.count_nonzero(plain := table.streamed[slots] > notable):
            streamed = slots[plain]
            table.sent[streamed] += 1
            updates.keys += table.keys[streamed].tolist()
            updates.tokens += tokens[plain].tolist()
        for slot in slots[notable].tolist():
            self._review(slot)
        for sequence in flight.departures:
            self._release(sequence)

    def stats(self) -> dict[str, Any]:
        counts, info = self._states.counts, self._info
        return {
            "iteration": self._completed,
            "waiting": counts[State.WAITING],
            "running": counts[State.RUNNING],
            "paused": counts[State.PAUSED],
            "kv": self._kv.stats(),
            "memory": dict(info.memory),
            "limits": {
                "max_model_len": info.max_model_len,
                "max_batch_size": info.max_batch_size,
                "max_num_tokens": info.max_num_tokens,
            },
            "start_seconds": dict(info.start_seconds),
        }

    def _admissible_tokens(self) -> int:
        """Roughly: those of the waiting prompts for which there are slots and blocks."""
        if not self._queue:
            return 0
        tokens = self._queue.tokens * min(self._table.free / len(self._queue), 1)
        return min(int(tokens), self._kv.free_blocks * self._kv.block_size)

    def _reserve(self, slots: Slots, counts: Ints) -> bool:
        """Give each the blocks for its tokens, or set its count to 0. False if any went short."""
        table, suffice = self._table, True
        lengths = table.computed[slots] + counts
        for index in (lengths > table.room[slots]).nonzero()[0].tolist():
            while counts[index] and not self._grow(int(slots[index]), int(lengths[index])):
                suffice = False
                if any(flight.departures for flight in self._flights):
                    counts[index] = 0  # blocks are about to come free
                elif (victim := self._policy.victim(table.running.values()).slot) is not None:
                    counts[slots == victim] = 0
                    self._retire(victim)
        return suffice

    def _grow(self, slot: int, length: int) -> bool:
        grown = self._kv.grow(self._table.running[slot].holding, slot, length)
        if grown:
            self._table.room[slot] = self._kv.blocks_for(length) * self._kv.block_size
        return grown

    def _announce(self, slot: int, count: int) -> None:
        table = self._table
        self._kv.announce(
            table.running[slot].holding, table.tokens[slot, : table.computed[slot] + count]
        )

    def _admit(self, budget: int) -> tuple[list[Join], list[int]]:
        """In order of arrival, until one does not fit or had better wait a step."""
        joins, counts = [], []
        self._queue.wake()
        while budget and self._table.free and (sequence := self._queue.first()):
            tokens, reuse = sequence.tokens, self._find_reuse(sequence)
            running = self._table.running.values()
            if not (
                reuse and self._policy.admits(self._kv.spare_after(reuse, len(tokens)), running)
            ):
                break
            count = min(len(tokens) - reuse.tokens, budget)
            joins.append(self._seat(sequence, reuse, count))
            counts.append(count)
            budget -= count
        return joins, counts

    def _find_reuse(self, sequence: Sequence) -> Reuse | None:
        parent, shared = sequence.parent, len(sequence.tokens) - 1
        if parent is None or parent.slot is None or parent.finish_reason == "error":
            return self._kv.find_prefix(sequence.holding, sequence.tokens)
        if self._table.computed[parent.slot] < shared:
            return None
        return self._kv.fork(parent.holding, shared)

    def _seat(self, sequence: Sequence, reuse: Reuse, count: int) -> Join:
        job = sequence.job
        self._queue.remove(sequence)
        self._states.move(sequence, State.RUNNING)
        if sequence.wait_time_us is None:
            sequence.wait_time_us, sequence.cached_tokens = sequence.age_us, reuse.tokens
            if sequence.parent is None:
                self._kv.count_lookup(reuse.tokens, len(job.prompt))
        sequence.parent = None
        slot = self._table.seat(sequence, reuse.tokens)
        self._kv.attach(sequence.holding, slot, reuse)
        self._grow(slot, reuse.tokens + count)
        self._announce(slot, count)
        sample = sequence.key - job.key
        return Join(slot, sequence.tokens, len(job.prompt), reuse.tokens, sample, job.sampling)

    def _launch(self, slots: Slots, counts: Ints, joins: list[Join]) -> Step:
        table = self._table
        table.computed[slots] = computed = table.computed[slots] + counts
        draws = computed == table.drawn[slots]
        drawing = slots[draws]
        table.drawn[drawing] += 1
        table.last_step[slots] = self._completed + len(self._flights)
        self._flights.append(_Flight(slots, drawing, []))
        self._batcher.launched(counts)
        self._kv.publish()
        leaves, self._leaves = self._leaves, []
        blocks, copies = self._kv.take_changes()
        return Step(
            leaves, joins, blocks, copies, slots.astype(np.int32), counts, draws.astype(np.int32)
        )

    def _review(self, slot: int) -> None:
        """Look at a sequence whose new token is its first, or may be its last."""
        table = self._table
        sequence, known = table.running[slot], int(table.known[slot])
        output = table.tokens[slot, len(sequence.job.prompt) : known]
        table.fresh[slot] = False
        if output[-1] < 0:
            table.known[slot] -= 1
            sequence.finish_reason = "error"
        else:
            sequence.first_token_time_us = sequence.first_token_time_us or sequence.age_us
            sequence.matched_stop = _matched_stop(output, sequence.job.stops)
            if sequence.matched_stop is not None:
                sequence.finish_reason = "stop"
            elif known >= sequence.job.max_length:
                sequence.finish_reason = "length"
        if sequence.finish_reason is not None:
            self._retire(slot)
        elif sequence.job.streamed:
            self.outbox.report(sequence, output[-1:], int(table.steps[slot]))
            table.sent[slot] = known

    def _retire(self, slot: int) -> None:
        """Take it out of the batch. It keeps its slot and blocks until its last step has ended."""
        sequence, ahead = self._table.running[slot], self._table.last_step[slot] - self._completed
        self._table.retire(slot)
        if ahead >= 0:
            self._flights[ahead].departures.append(sequence)
        else:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        slot = sequence.slot
        assert slot is not None
        self._table.vacate(sequence, slot)
        self._leaves.append(slot)
        computed = sequence.tokens[: self._table.computed[slot]]
        self._kv.release(sequence.holding, None if sequence.finish_reason == "error" else computed)
        if sequence.finish_reason is not None:
            self._end(sequence)
            return
        sequence.pauses += 1
        sequence.paused_tokens += len(computed)
        self._states.move(sequence, State.PAUSED)
        self._queue.push(sequence)

    def _end(self, sequence: Sequence) -> None:
        whole = sequence.finish_reason in ("stop", "length")
        self._states.move(sequence, State.FINISHED if whole else State.STOPPED)
        del self._sequences[sequence.key]
        self.outbox.report(sequence, sequence.tokens[sequence.sent :], sequence.steps)


def _matched_stop(output: Ints, stops: list[list[int]]) -> int | None:
    last = int(output[-1])
    for index, stop in enumerate(stops):
        if stop[-1] == last and output[-len(stop) :].tolist() == stop:
            return index
    return None
