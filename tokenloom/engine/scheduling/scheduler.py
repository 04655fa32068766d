"""Decides each step, and takes its result.

There is no prefill phase and no decode phase: a sequence is owed the tokens that it has, or will
have once the steps in flight end, beyond those with KV. Each step hands out one budget of tokens.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tokenloom.engine.cache.kv import KVCache
from tokenloom.engine.errors import ALL_BANNED, NOT_FINITE
from tokenloom.engine.frames import Ints, Job, Join, Query, Step, StepResult, WorkerInfo
from tokenloom.engine.results import State
from tokenloom.engine.scheduling.admission import Admission
from tokenloom.engine.scheduling.batching import Batcher, MicroBatches, WholeBatch
from tokenloom.engine.scheduling.capacity import CapacityPolicy, MaxUtilization
from tokenloom.engine.scheduling.flights import Flight
from tokenloom.engine.scheduling.queue import AdmissionGate
from tokenloom.engine.scheduling.roster import Roster
from tokenloom.engine.scheduling.slots import Slots
from tokenloom.engine.scheduling.teams import Team

_FAILED_DRAWS = {-1: NOT_FINITE, -2: ALL_BANNED}


class Scheduler:
    def __init__(
        self, info: WorkerInfo, prefix_cache: bool, gates: Iterable[AdmissionGate] = ()
    ) -> None:
        self._info = info
        self._kv = KVCache(len(info.windows), info.blocks, info.block_size, prefix_cache)
        self._roster = roster = Roster(info, self._kv, gates)
        self._table, self._flights, self.outbox = roster.table, roster.flights, roster.outbox
        self._policy: CapacityPolicy = MaxUtilization(info.blocks)
        self._admission = Admission(roster, self._policy)
        self._batcher: Batcher = (
            WholeBatch(info.max_num_tokens)
            if info.stages == 1
            else MicroBatches(info.max_num_tokens, info.stages)
        )
        self._iteration = 0

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    @property
    def has_sequences(self) -> bool:
        return bool(self._roster.sequences)

    def add(self, job: Job) -> None:
        self._roster.add(job)

    def cancel(self, key: int) -> None:
        if sequence := self._roster.sequences.get(key):
            self._roster.stop(sequence, "cancelled")

    def answer(self, query: Query) -> Any:
        self._roster.pins.expire()
        calls: dict[str, Any] = {"stats": self.stats, "release_cache": self._roster.pins.release}
        return calls[query.name](*query.arguments)

    def schedule(self) -> Step | None:
        """The next step, if there is work and room in flight for it."""
        if len(self._flights) >= self._info.steps_in_flight:
            return None
        table, slots = self._table, self._table.order
        self._roster.pins.expire()
        number, waiting = self._flights.next_number, self._admission.tokens_at_hand
        counts, spare = self._batcher.share(table, number, waiting)
        if not (blocks_suffice := self._reserve(slots, counts)):
            counts = table.whole_teams(slots, counts)
        for index in (counts > 1).nonzero()[0].tolist():
            slot = slots[index]
            known = table.tokens[slot, : table.computed[slot] + counts[index]]
            self._kv.announce(table.running[slot].holding, known)
        joins: list[Join] = []
        if blocks_suffice and self._roster.queue:
            joins, new_counts = self._admission.admit(spare)
            slots = np.append(slots, np.array([join.slot for join in joins], np.intp))
            counts = np.append(counts, np.array(new_counts, np.int32))
        if np.count_nonzero(counts) < len(counts):
            slots, counts = slots[counts > 0], counts[counts > 0]
        return self._launch(slots, counts, joins) if len(slots) or joins else None

    def complete(self, result: StepResult) -> None:
        """Take the result of the oldest step in flight."""
        flight, table, updates = self._flights.land(), self._table, self.outbox.updates
        self._iteration += flight.counted
        table.steps[flight.slots] += table.active[flight.slots]
        if result.extras or result.of_prompts or result.faults:
            self._pass_on(result)
        slots, tokens = flight.drawing, result.tokens
        if np.count_nonzero(active := table.active[slots]) < len(slots):
            slots, tokens = slots[active], tokens[active]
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
            self._roster.release(sequence)

    def stats(self) -> dict[str, Any]:
        counts, info = self._roster.states.counts, self._info
        return {
            "iteration": self._iteration,
            "waiting": counts[State.WAITING],
            "running": counts[State.RUNNING],
            "paused": counts[State.PAUSED],
            "kv": self._kv.stats(self._roster.pins.tables),
            "memory": dict(info.memory),
            "limits": {
                "max_model_len": info.max_model_len,
                "max_batch_size": info.max_batch_size,
                "max_num_tokens": info.max_num_tokens,
            },
            "start_seconds": dict(info.start_seconds),
        }

    def _reserve(self, slots: Slots, counts: Ints) -> bool:
        """Give each the blocks for its tokens, or set its count to 0. False if any went short."""
        table, suffice = self._table, True
        lengths = table.computed[slots] + counts
        for index in (lengths > table.room[slots]).nonzero()[0].tolist():
            while counts[index] and not self._grow(int(slots[index]), int(lengths[index])):
                suffice = False
                if any(flight.departures for flight in self._flights):
                    counts[index] = 0  # blocks are about to come free
                    continue
                victim = self._policy.victim(table.running.values())
                alone = len(table.running) <= len(victim.with_team)
                if not (alone and self._roster.pins.yield_one()):
                    self._roster.retire(victim)
                    counts *= table.active[slots]
        return suffice

    def _grow(self, slot: int, length: int) -> bool:
        holding = self._table.running[slot].holding
        grown = self._kv.grow(holding, slot, length)
        self._table.room[slot] = self._kv.room(holding)
        return grown

    def _launch(self, slots: Slots, counts: Ints, joins: list[Join]) -> Step:
        table, roster = self._table, self._roster
        table.computed[slots] = computed = table.computed[slots] + counts
        draws = computed == table.drawn[slots]
        drawing = slots[draws]
        table.drawn[drawing] += 1
        table.last_step[slots] = self._flights.next_number
        self._flights.append(Flight(slots, drawing, [], table.any_counted(slots)))
        self._batcher.launched(counts)
        self._kv.publish()
        leaves, roster.leaves = roster.leaves, []
        blocks, copies = self._kv.take_changes()
        return Step(
            leaves, joins, blocks, copies, slots.astype(np.int32), counts, draws.astype(np.int32)
        )

    def _pass_on(self, result: StepResult) -> None:
        """What the features gathered goes to the front end, or to the sequence's team."""
        running, extras = self._table.running, self.outbox.updates.extras
        for slot, code, message in result.faults:
            if slot in running:
                self._roster.stop(running[slot], "error", (code, message))
        extras += [(running[s].key, *rest) for s, *rest in result.of_prompts if s in running]  # type: ignore[misc]
        heard: dict[Team, list[tuple[int, str, Any]]] = {}
        for slot, name, value in result.extras:
            if (sequence := running.get(slot)) is None:
                continue
            if sequence.team:
                heard.setdefault(sequence.team, []).append((sequence.sample, name, value))
            else:
                extras.append((sequence.key, name, value))
        for team, news in heard.items():
            first = team.members[0]
            first.first_token_time_us = first.first_token_time_us or first.age_us
            if team.hear(news):
                self._roster.stop(first, "stop")

    def _review(self, slot: int) -> None:
        """Look at a sequence whose new token is its first, or may be its last."""
        table = self._table
        sequence, known = table.running[slot], int(table.known[slot])
        job, table.fresh[slot] = sequence.job, False
        if sequence.team:
            return
        output = table.tokens[slot, len(job.prompt) : known]
        if output[-1] < 0:
            table.known[slot] -= 1
            self._roster.stop(sequence, "error", _FAILED_DRAWS[output[-1]])
            return
        sequence.first_token_time_us = sequence.first_token_time_us or sequence.age_us
        sequence.matched_stop = _matched_stop(output, job.stops) if known > job.min_length else None
        if sequence.matched_stop is not None:
            self._roster.stop(sequence, "stop")
        elif known >= job.max_length:
            self._roster.stop(sequence, "length")
        elif job.streamed:
            self.outbox.report(sequence, output[-1:], int(table.steps[slot]))
            table.sent[slot] = known


def _matched_stop(output: Ints, stops: list[list[int]]) -> int | None:
    last = int(output[-1])
    for index, stop in enumerate(stops):
        if stop[-1] == last and output[-len(stop) :].tolist() == stop:
            return index
    return None
