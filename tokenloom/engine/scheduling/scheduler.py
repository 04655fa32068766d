"""Decides each step, and takes its result.

There is no prefill phase and no decode phase: a sequence is owed the tokens that it has, or will
have once the steps in flight end, beyond those with KV. Each step hands out one budget of tokens.
"""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from tokenloom.engine.cache.kv import KVCache
from tokenloom.engine.config import Config
from tokenloom.engine.errors import ALL_BANNED, NOT_FINITE
from tokenloom.engine.frames import Ints, Job, Join, Step, StepResult, WorkerInfo
from tokenloom.engine.results import State
from tokenloom.engine.scheduling.admission import Admission
from tokenloom.engine.scheduling.batching import Batcher, MicroBatches, WholeBatch, share_budget
from tokenloom.engine.scheduling.capacity import POLICIES
from tokenloom.engine.scheduling.chunking import Chunking, EqualShares, FirstComeFirstServed
from tokenloom.engine.scheduling.drafts import Drafts, Guesses
from tokenloom.engine.scheduling.flights import Flight
from tokenloom.engine.scheduling.ledger import Record
from tokenloom.engine.scheduling.limits import LiveLimits
from tokenloom.engine.scheduling.queue import AdmissionGate
from tokenloom.engine.scheduling.roster import Roster
from tokenloom.engine.scheduling.slots import Slots
from tokenloom.engine.scheduling.teams import Team
from tokenloom.kernels.codes import EMPTY_DRAW, FAILED_DRAW

_FAILED_DRAWS = {FAILED_DRAW: NOT_FINITE, EMPTY_DRAW: ALL_BANNED}


class Scheduler:
    def __init__(
        self, info: WorkerInfo, config: Config, gates: Iterable[AdmissionGate] = ()
    ) -> None:
        self.info, self._policy = info, POLICIES[config.policy]
        self._kv = KVCache(info, config.prefix_cache)
        self.roster = roster = Roster(info, self._kv, LiveLimits(info, config.auto_tune), gates)
        self._table, self._flights, self.outbox = roster.table, roster.flights, roster.outbox
        self._chunking: Chunking = (
            EqualShares(info.block_size) if config.chunking == "equal" else FirstComeFirstServed()
        )
        self._batcher: Batcher = WholeBatch() if info.stages == 1 else MicroBatches(info.stages)
        self.admission = Admission(info, roster, self._policy, self._chunking)
        self._drafts = Drafts(info, config.drafting, self._table, self._kv)
        self.halted = False  # there are no workers
        self._windowed = any(info.windows)

    @property
    def busy(self) -> bool:
        return bool(self._flights)

    @property
    def has_sequences(self) -> bool:
        return bool(self.roster.sequences)

    def add(self, job: Job) -> None:
        self.roster.add(job)

    def cancel(self, key: int, stopped: bool = False) -> None:
        if sequence := self.roster.sequences.get(key):
            finished = stopped and sequence.state is State.RUNNING
            self.roster.stop(sequence, "stop" if finished else "cancelled")

    def schedule(self) -> Step | None:
        """The next step, if there is work and room in flight for it."""
        if len(self._flights) >= self.info.steps_in_flight:
            return None
        table, roster, batcher = self._table, self.roster, self._batcher
        roster.expire()
        if self.halted:
            return None
        if self._windowed:
            self._trim()
        limit = roster.limits.live.max_num_tokens
        budget = batcher.budget(table, limit, self.admission.tokens_at_hand)
        joins = self.admission.admit(budget - batcher.decodes(table)) if roster.queue else []
        slots, owed = table.order, batcher.turn(table, self._flights.next_number)
        if self._policy.lock_step and (owed > 1).any():
            owed *= table.computed[slots] < table.context[slots]
        self._drafts.seat(joins)
        if guesses := self._drafts.wanted(owed, budget):
            counts = share_budget(table, owed, budget - guesses.tokens.sum(), self._chunking)
            guesses = guesses.where(table.computed[slots] + counts == table.drawn[slots])
            counts += guesses.tokens
        else:
            counts = share_budget(table, owed, budget, self._chunking)
        if not self._reserve(slots, counts):
            counts = table.whole_teams(slots, counts)
        if np.count_nonzero(counts) < len(counts):
            slots, counts, guesses = (
                slots[runs := counts > 0],
                counts[runs],
                guesses and guesses[runs],
            )
        return self._launch(slots, counts, joins, guesses) if len(slots) or joins else None

    def complete(self, result: StepResult) -> None:
        """Take the result of the oldest step in flight."""
        flight, table, updates = self._flights.land(), self._table, self.outbox.updates
        table.steps[flight.slots] += table.active[flight.slots]
        if result.extras or result.of_prompts or result.faults:
            self._pass_on(result)
        slots, tokens = flight.drawing, result.tokens
        if flight.draws is not None:
            tokens = self._take_drafts(flight, flight.draws, tokens)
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
        counted = slots[table.counted[slots]] if table.uncounted else slots
        for slot in slots[notable].tolist():
            self._review(slot)
        for sequence in flight.departures:
            self.roster.release(sequence)
        if flight.record:
            self.roster.ledger.landed(flight.record, counted)

    def _take_drafts(self, flight: Flight, draws: Ints, tokens: Ints) -> Ints:
        """Add those that were accepted, up to a stop. Gives each sequence's last token."""
        table, slots = self._table, flight.drawing
        firsts, accepted = self._drafts.land(slots, draws, tokens)
        for at in np.flatnonzero((draws > 1) & table.active[slots]).tolist():
            sequence, drafted = table.running[slot := int(slots[at])], int(draws[at]) - 1
            sequence.drafted_tokens, before = sequence.drafted_tokens + drafted, table.known[slot]
            for token in tokens[firsts[at] :][: accepted[at]].tolist():
                table.tokens[slot, table.known[slot]] = token
                table.known[slot] += 1
                sequence.accepted_tokens += 1
                if table.watchers[token] and self._review(slot):
                    break
            table.fresh[slot] = True
            if flight.record and sequence.job.counted:
                self.roster.ledger.verified(flight.record, drafted, int(table.known[slot] - before))
        last: Ints = tokens[firsts + accepted]
        return last

    def _trim(self) -> None:
        """A token that is in flight may yet be dropped, so it does not move the window."""
        table, slots = self._table, self._table.order
        lengths = np.minimum(table.computed[slots], table.known[slots] - 1)
        for index in (lengths >= table.trim_at[slots]).nonzero()[0].tolist():
            slot = slots[index]
            holding, tokens = table.running[slot].holding, table.tokens[slot, : lengths[index]]
            table.trim_at[slot] = self._kv.trim(holding, tokens)

    def _reserve(self, slots: Slots, counts: Ints) -> bool:
        """Give each the blocks for its tokens, or set its count to 0. False if any went short."""
        table, roster, suffice = self._table, self.roster, True
        lengths = table.computed[slots] + counts
        for index in (lengths > table.room[slots]).nonzero()[0].tolist():
            slot, length = int(slots[index]), int(lengths[index])
            while counts[index] and not self._kv.grow(table.running[slot].holding, slot, length):
                if roster.reclaim():
                    continue
                suffice, victim = False, table.least_urgent()
                # Blocks are about to come free, or the victim is only now joining.
                if self._flights.have_departures or self._flights.is_unlaunched(
                    table.last_step[victim.slot]
                ):
                    counts[index] = 0
                elif len(table.running) > len(victim.with_team) or not roster.pins.yield_one():
                    roster.retire(victim)
                    counts *= table.active[slots]
            if counts[index]:
                table.room[slot] = self._kv.room(table.running[slot].holding)
        return suffice

    def _launch(
        self, slots: Slots, counts: Ints, joins: list[Join], guesses: Guesses | None
    ) -> Step:
        table, roster = self._table, self.roster
        real = counts - guesses.tokens if guesses else counts
        table.computed[slots] = computed = table.computed[slots] + real
        in_context = computed <= table.context[slots]
        for slot in slots[in_context].tolist():
            self._kv.publish(
                table.running[slot].holding, table.tokens[slot, : table.computed[slot]]
            )
        draws = computed == table.drawn[slots]
        flight = Flight(slots, slots[draws], [], self._record(slots, counts, in_context))
        table.drawn[flight.drawing] += 1
        table.last_step[slots] = self._flights.next_number
        self._flights.append(flight)
        self._batcher.launched(real)
        if joins:
            roster.ledger.seated([join.slot for join in joins])
        step = Step(
            roster.leaves, joins, [], [], slots.astype(np.int32), counts, draws.astype(np.int32)
        )
        self._drafts.launch(step, flight, guesses)
        roster.leaves, step.calls, roster.calls = [], roster.calls, []
        self._kv.add_changes(step)
        return step

    def _record(self, slots: Slots, counts: Ints, in_context: Any) -> Record | None:
        table, roster, empty_rows = self._table, self.roster, 0
        if table.uncounted:
            counted = table.counted[slots]
            slots, counts, in_context = slots[counted], counts[counted], in_context[counted]
        if not len(slots):
            return None
        if self._policy.lock_step and not in_context.any():
            unfinished = table.drawn[table.order] < table.limit[table.order]
            empty_rows = self.admission.batch_rows - int(np.count_nonzero(unfinished))
        return Record(
            self._flights.next_number, time.monotonic(), table.ids[slots], counts, in_context,
            roster.states.counts[State.WAITING], empty_rows, roster.ledger.take_events(),
        )  # fmt: skip

    def _pass_on(self, result: StepResult) -> None:
        """What the features gathered goes to the front end, or to the sequence's team."""
        running, extras = self._table.running, self.outbox.updates.extras
        for slot, code, message in result.faults:
            if slot in running:
                self.roster.stop(running[slot], "error", (code, message))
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
                self.roster.stop(first, "stop")

    def _review(self, slot: int) -> bool:
        """Look at a sequence that has news beyond one token, or may have ended. True if it has."""
        table = self._table
        sequence, known = table.running[slot], int(table.known[slot])
        job, table.fresh[slot] = sequence.job, False
        if sequence.team:
            return False
        output = table.tokens[slot, len(job.prompt) : known]
        if output[-1] < 0:
            table.known[slot] -= 1
            self.roster.stop(sequence, "error", _FAILED_DRAWS[output[-1]])
            return True
        sequence.first_token_time_us = sequence.first_token_time_us or sequence.age_us
        sequence.matched_stop = _matched_stop(output, job.stops) if known > job.min_length else None
        if sequence.matched_stop is not None:
            self.roster.stop(sequence, "stop")
        elif known >= job.max_length:
            self.roster.stop(sequence, "length")
        elif job.streamed:
            unsent = table.tokens[slot, table.sent[slot] : known]
            self.outbox.report(sequence, unsent, int(table.steps[slot]))
            table.sent[slot] = known
        return sequence.finish_reason is not None


def _matched_stop(output: Ints, stops: list[list[int]]) -> int | None:
    last = int(output[-1])
    for index, stop in enumerate(stops):
        if stop[-1] == last and output[-len(stop) :].tolist() == stop:
            return index
    return None
