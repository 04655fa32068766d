"""The scheduler: continuous batching, with chunked prefill, prefix caching and preemption.

There is no prefill phase and no decode phase. A sequence's *pending* tokens are those without KV,
counting the tokens that the steps in flight will give it. Each step spends one budget of tokens on
them. Chunked prefill, a prefix cache hit and recomputing after preemption all only move the count
of computed tokens.
"""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tokenloom.engine.config import Config
from tokenloom.engine.errors import ALL_BANNED, NOT_FINITE
from tokenloom.engine.messages import (
    DEFERRED,
    EngineRequest,
    Ints,
    NewSequence,
    SchedulerOutput,
    StepOutput,
    WorkerInfo,
)
from tokenloom.engine.results import State
from tokenloom.engine.scheduler.admission import POLICIES, Admission
from tokenloom.engine.scheduler.batching import (
    ChunkedPrefill,
    EqualChunks,
    FirstComeFirstServed,
    WholeSpans,
    batcher_for,
    chunk_prefills,
)
from tokenloom.engine.scheduler.pacing import Pacer
from tokenloom.engine.scheduler.queue import Deferrals
from tokenloom.engine.scheduler.sequence import Sequence, SequenceGroup
from tokenloom.engine.scheduler.slots import Slots
from tokenloom.engine.scheduler.state import GroupFactory, InFlightStep, SchedulerState
from tokenloom.engine.scheduler.stats import StepRecord
from tokenloom.kernels.codes import EMPTY_SAMPLE, FAILED_SAMPLE

_SAMPLING_ERRORS = {FAILED_SAMPLE: NOT_FINITE, EMPTY_SAMPLE: ALL_BANNED}


class Speculator(Protocol):
    """Adds draft tokens to steps. For each step, its methods are called in this order."""

    def plan(self, new_sequences: list[NewSequence], pending: Ints, budget: int) -> int:
        """Decide on the step's drafts, and return the part of the budget that they take.

        It may lower `pending`, to keep a sequence from sampling before its drafts have room.
        """

    def add_drafts(self, slots: Slots, counts: Ints) -> Ints:
        """Return `counts` plus the drafts of the sequences that reach their last token."""

    def without_drafts(self, slots: Slots, counts: Ints) -> Ints:
        """Return `counts` minus the drafts that `add_drafts` added."""

    def on_launch(self, output: SchedulerOutput, step: InFlightStep) -> None:
        """Add the drafts to a step that the slot table has counted without them."""

    def accept(self, step: InFlightStep, tokens: Ints, check_stop: Callable[[int], bool]) -> Ints:
        """Append the accepted drafts up to a stop, and return each sampling slot's last token."""


class Scheduler:
    """Decides each step with `schedule`, and takes its result with `update_from_output`."""

    def __init__(
        self,
        info: WorkerInfo,
        config: Config,
        speculator_for: Callable[[SchedulerState], Speculator],
        group_for: GroupFactory,
    ) -> None:
        self.info, self._policy = info, POLICIES[config.policy]
        self.state = state = SchedulerState(info, config, group_for)
        self._table, self._kv, self._in_flight = state.table, state.kv, state.in_flight
        self.outbox = state.outbox
        chunking: ChunkedPrefill = (
            EqualChunks(info.block_size) if config.chunking == "equal" else FirstComeFirstServed()
        )
        # A pipeline sizes its own steps, and a static batch decodes beside no prompt.
        is_paced = info.stages == 1 and not self._policy.lock_step
        self._pacer = Pacer(chunking, config.step_time_budget if is_paced else 0, info.graph_sizes)
        self._batcher = batcher_for(info.stages, self._policy.lock_step)
        self.admission = Admission(info, state, self._policy, self._pacer)
        self._tenants = self.admission.tenants
        self._spans = WholeSpans(state.table)
        self._speculator = speculator_for(state)
        self._deferrals = Deferrals()
        state.queue.add_gate(self._deferrals)
        self.halts: set[str] = set()  # the reasons, if any, for which no step may run

    @property
    def halted(self) -> bool:
        """Whether no step may run, such as while there are no workers."""
        return bool(self.halts)

    @property
    def busy(self) -> bool:
        """Whether any step is in flight."""
        return bool(self._in_flight)

    @property
    def has_sequences(self) -> bool:
        return bool(self.state.sequences)

    def add_request(self, request: EngineRequest) -> None:
        if request.tenant:
            self._tenants.on_arrival(request)
        self.state.add(request)

    def cancel(self, key: int, stopped: bool = False) -> None:
        """End a sequence. With `stopped`, it has reached a stop string and finishes normally."""
        if sequence := self.state.sequences.get(key):
            finished = stopped and sequence.state is State.RUNNING
            self.state.finish(sequence, "stop" if finished else "cancelled")

    def schedule(self) -> SchedulerOutput | None:
        """Return the next step, or None if there is no work or enough steps are in flight."""
        if len(self._in_flight) >= self.info.steps_in_flight:
            return None
        state, table, batcher = self.state, self._table, self._batcher
        state.expire()
        if self.halts:
            return None
        if not self._kv.keeps_all_blocks:
            self._free_unneeded_pages()

        # Set the step's token budget, and admit waiting sequences into what decoding leaves of it.
        limit = state.limits.live.max_num_tokens
        budget = batcher.token_budget(table, limit, self.admission.admissible_tokens)
        room = self._pacer.plan(table, budget, self._tenants.in_use)
        admits = bool(state.queue)
        new = self.admission.admit(room - batcher.decode_tokens(table)) if admits else []

        # Spend the budget on decodes, then on drafts, then on chunks of prompts.
        slots, pending = table.order, batcher.select(table, self._in_flight.next_number)
        budget -= (drafts := self._speculator.plan(new, pending, budget))
        budget = self._pacer.token_budget(table, pending, budget)
        if (counts := pending).sum() > budget:
            if self._tenants.in_use and not admits:
                self._tenants.update(self._in_flight.next_number, waiting=())
            counts = chunk_prefills(table, pending, budget, self._pacer)
        if new:
            self._spans.add(new)
        if self._spans.by_slot:
            counts = self._spans.fit(counts, self.info.max_num_tokens - drafts)

        # Find pages for those tokens, which may preempt sequences.
        counts = self._allocate_or_preempt(slots, self._speculator.add_drafts(slots, counts))
        if np.count_nonzero(counts) < len(counts):
            slots, counts = slots[runs := counts > 0], counts[runs]
        return self._launch(slots, counts, new) if len(slots) or new else None

    def update_from_output(self, output: StepOutput) -> None:
        """Take the output of the oldest step in flight."""
        self._pacer.on_step_end(len(self._in_flight))
        step, table = self._in_flight.pop_oldest(), self._table
        table.steps[step.slots] += table.active[step.slots]
        if output.extras or output.prompt_extras or output.faults:
            self._handle_faults(output)
            self._forward_extras(output)

        # Sequences that were preempted or have ended since the launch lose their token.
        slots = step.sampling
        tokens = self._speculator.accept(step, output.tokens, self._check_stop)
        if np.count_nonzero(active := table.active[slots]) < len(slots):
            slots, tokens = slots[active], tokens[active]
        counted = slots[table.counted[slots]] if table.uncounted else slots
        for slot in self._append_tokens(slots, tokens):
            self._check_stop(slot)

        for sequence in step.leaving:
            self.state.free_slot(sequence)
        if step.record:
            self.state.stats.on_step_end(step.record, counted)

    def request_stats(self) -> list[dict[str, Any]]:
        """Describe every live sequence that counts in the stats."""
        return [self._describe(one) for one in self.state.sequences.values() if one.request.counted]

    # The parts of `schedule`.

    def _free_unneeded_pages(self) -> None:
        """Free the pages that have fallen behind a sliding window."""
        table, slots = self._table, self._table.order
        # A token that is in flight may yet be dropped, so it does not move the window.
        lengths = np.minimum(table.computed[slots], table.known[slots] - 1)
        for index in (lengths >= table.trim_at[slots]).nonzero()[0].tolist():
            slot = slots[index]
            computed = table.tokens[slot, : lengths[index]]
            table.trim_at[slot] = self._kv.trim(table.running[slot].block_table, computed)

    def _allocate_or_preempt(self, slots: Slots, counts: Ints) -> Ints:
        """Allocate the pages for `counts`, and return it with 0 for those that cannot run.

        When pages run out, they are taken from preempted sequences first, and then by preemption.
        """
        table, state, kv, enough = self._table, self.state, self._kv, True
        lengths = table.computed[slots] + counts
        for index in (lengths > table.capacity[slots]).nonzero()[0].tolist():
            slot, length = int(slots[index]), int(lengths[index])
            while counts[index] and not kv.allocate(table.running[slot].block_table, slot, length):
                if state.reclaim_pages():
                    continue
                enough, victim = False, self.admission.preemption_victim()
                if self._in_flight.will_free_slots or state.is_joining(victim):
                    counts[index] = 0  # it waits a step, after which pages may have come free
                elif len(table.running) > len(victim.members) or not state.pins.release_oldest():
                    state.preempt(victim)
                    counts *= table.active[slots]
            if counts[index]:
                table.capacity[slot] = kv.token_capacity(table.running[slot].block_table)
        return counts if enough else table.align_groups(slots, counts)

    def _launch(self, slots: Slots, counts: Ints, new: list[NewSequence]) -> SchedulerOutput:
        """Count a step as in flight, and build its message for the workers."""
        table, state = self._table, self.state
        real = self._speculator.without_drafts(slots, counts)
        table.computed[slots] = computed = table.computed[slots] + real
        is_prefill = computed <= table.prefill_length[slots]
        for slot in (prompts := slots[is_prefill].tolist()):
            tokens = table.tokens[slot, : table.computed[slot]]
            self._kv.publish(table.running[slot].block_table, tokens)
        samples = computed == table.sampled[slots]
        step = InFlightStep(slots, slots[samples], [], self._record(slots, counts, is_prefill))
        table.sampled[step.sampling] += 1
        table.last_step[slots] = self._in_flight.next_number
        self._in_flight.append(step)
        self._batcher.on_launch(real)
        self._pacer.on_launch(int(real[is_prefill].sum()) if prompts else 0)
        if new:
            state.stats.on_slots_taken([one.slot for one in new])
        output = SchedulerOutput(
            [], new, [], [], slots.astype(np.int32), counts, samples.astype(np.int32)
        )
        self._speculator.on_launch(output, step)
        state.flush_changes(output)
        return output

    def _record(self, slots: Slots, counts: Ints, is_prefill: Any) -> StepRecord | None:
        """Start the stats record of a step, unless none of its sequences counts."""
        table, state, empty_rows = self._table, self.state, 0
        if table.uncounted:
            counted = table.counted[slots]
            slots, counts, is_prefill = slots[counted], counts[counted], is_prefill[counted]
        if not len(slots):
            return None
        if self._policy.lock_step and not is_prefill.any():
            unfinished = table.sampled[table.order] < table.max_length[table.order]
            empty_rows = self.admission.batch_rows - int(np.count_nonzero(unfinished))
        return StepRecord(
            self._in_flight.next_number, time.monotonic(), table.request_ids[slots], counts,
            is_prefill, state.states.counts[State.WAITING], empty_rows, state.stats.take_events(),
        )  # fmt: skip

    # The parts of `update_from_output`.

    def _handle_faults(self, output: StepOutput) -> None:
        """Fail the sequences for which a worker reports an error, and preempt the deferred ones."""
        for slot, code, message in output.faults:
            if (sequence := self._table.running.get(slot)) is None:
                continue
            if code == DEFERRED:
                self._deferrals.defer(sequence.request, again=bool(self._table.needs_check[slot]))
                self.state.preempt(sequence)
            else:
                self.state.finish(sequence, "error", (code, message))

    def _forward_extras(self, output: StepOutput) -> None:
        """Pass log-probabilities and the like to the front end, or to the sequence's group."""
        running, extras = self._table.running, self.outbox.outputs.extras
        for slot, name, value in output.prompt_extras:
            if sequence := running.get(slot):
                extras.append((sequence.key, name, value))
        by_group: dict[SequenceGroup, list[tuple[int, str, Any]]] = {}
        for slot, name, value in output.extras:
            if (sequence := running.get(slot)) is None:
                continue
            if sequence.group:
                by_group.setdefault(sequence.group, []).append((sequence.sample, name, value))
            else:
                extras.append((sequence.key, name, value))
        for group, own in by_group.items():
            first = group.members[0]
            first.first_token_time_us = first.first_token_time_us or first.age_us
            if group.update(own):
                self.state.finish(first, "stop")

    def _append_tokens(self, slots: Slots, tokens: Ints) -> list[int]:
        """Append a token to each slot, and stream it. Return the slots that need `_check_stop`."""
        table, outputs = self._table, self.outbox.outputs
        known = table.known[slots]
        table.tokens[slots, known] = tokens
        table.known[slots] = known = known + 1
        to_check = (known >= table.max_length[slots]) | (table.stop_counts[tokens] > 0)
        to_check |= table.needs_check[slots]
        if np.count_nonzero(plain := table.streamed[slots] > to_check):
            streamed = slots[plain]
            table.sent[streamed] += 1
            outputs.keys += table.keys[streamed].tolist()
            outputs.tokens += tokens[plain].tolist()
        checked: list[int] = slots[to_check].tolist()
        return checked

    def _check_stop(self, slot: int) -> bool:
        """Finish a sequence that has reached its end, or else stream a full update of it.

        Return whether it has finished.
        """
        table, state = self._table, self.state
        sequence, known = table.running[slot], int(table.known[slot])
        request, table.needs_check[slot] = sequence.request, False
        if sequence.group:  # the group decides when it ends
            return False
        output = table.tokens[slot, len(request.prompt) : known]
        if output[-1] < 0:
            table.known[slot] -= 1
            state.finish(sequence, "error", _SAMPLING_ERRORS[output[-1]])
            return True
        sequence.first_token_time_us = sequence.first_token_time_us or sequence.age_us
        stops = table.stops[request.key]
        sequence.matched_stop = stops.match(output) if known > request.min_length else None
        if sequence.matched_stop is not None:
            state.finish(sequence, "stop")
        elif known >= request.max_length:
            state.finish(sequence, "length")
        elif request.streamed:
            unsent = table.tokens[slot, table.sent[slot] : known]
            self.outbox.report(sequence, unsent, int(table.steps[slot]))
            table.sent[slot] = known
        return sequence.finish_reason is not None

    def _describe(self, sequence: Sequence) -> dict[str, Any]:
        table, kv, slot = self._table, self._kv, sequence.slot
        prompt, inputs = len(sequence.request.prompt), sequence.request.input_tokens
        computed = sequence.kept_tokens if slot is None else int(table.computed[slot])
        length = self.state.length(sequence)
        stage = "generation" if length > prompt else "context"
        stage = "queued" if sequence.wait_time_us is None else stage
        return {
            "request_id": sequence.request.request_id,
            "index": sequence.sample,
            "state": sequence.state.value,
            "stage": "encoder" if self.admission.encoder.is_encoding(sequence) else stage,
            "priority": sequence.request.priority,
            "prompt_tokens": prompt,
            "prefill_position": min(computed, prompt),
            "output_tokens": length - prompt,
            "scheduled": slot in table.running,
            "paused": sequence.state is State.PAUSED,
            "held": sequence.held,
            "blocks": kv.count_blocks(sequence.block_table),
            "kv_transfer_bytes": sequence.transfer[0],
            "kv_transfer_time_us": sequence.transfer[1],
            "hit_rate": sequence.cached_tokens // kv.block_size / kv.blocks_for(inputs),
        }
