"""Every live sequence: how it arrives, and how it leaves, for good or for a while."""

from collections.abc import Iterable

from tokenloom.engine.cache.hashes import BlockHashes
from tokenloom.engine.cache.kv import Holding, KVCache
from tokenloom.engine.cache.pins import Pins
from tokenloom.engine.frames import Job, WorkerInfo
from tokenloom.engine.results import State
from tokenloom.engine.scheduling.flights import Flights
from tokenloom.engine.scheduling.outbox import Outbox
from tokenloom.engine.scheduling.queue import AdmissionGate, WaitingQueue
from tokenloom.engine.scheduling.sequence import Sequence
from tokenloom.engine.scheduling.slots import SlotTable
from tokenloom.engine.scheduling.states import States
from tokenloom.engine.scheduling.teams import team_for


class Roster:
    def __init__(self, info: WorkerInfo, kv: KVCache, gates: Iterable[AdmissionGate]) -> None:
        self.kv, self.pins = kv, Pins(kv)
        self.table = SlotTable(info.max_batch_size, info.max_model_len + 1, info.vocab_size)
        self.queue, self.flights = WaitingQueue(gates), Flights()
        self.states, self.outbox = States(), Outbox()
        self.sequences: dict[int, Sequence] = {}
        self.leaves: list[int] = []  # slots freed since the last step

    def add(self, job: Job) -> None:
        team, use = team_for(job), job.cache_use
        for key in range(job.key, job.key + job.samples):
            hashes = BlockHashes(job.salt, self.kv.block_size, use.tags if use else None)
            holding = Holding(hashes, private=bool(use and use.private))
            parent = self.sequences.get(job.key)
            sequence = Sequence(key, job, holding, parent, team, job.prompt, sent=len(job.prompt))
            if team:
                team.members.append(sequence)
            self.sequences[key] = sequence
            self.states.enter(sequence)
            self.queue.push(sequence)

    def stop(self, sequence: Sequence, reason: str, error: tuple[str, str] | None = None) -> None:
        """End it, and its team."""
        if sequence.finish_reason is not None:
            return
        for member in sequence.with_team:
            member.finish_reason, member.error = reason, error
            if member.slot is None:
                self.queue.remove(member)
                self._settle(member)
                self._end(member)
        self.retire(sequence)

    def retire(self, sequence: Sequence) -> None:
        """Take it and its team out of the batch. Unless it has ended, that is a pause.

        They keep their slots and blocks until their last step has ended.
        """
        table = self.table
        slots = [m.slot for m in sequence.with_team if m.slot is not None and table.active[m.slot]]
        flight = self.flights.numbered(max((table.last_step[s] for s in slots), default=-1))
        for member in [table.retire(slot) for slot in slots]:
            if flight:
                flight.departures.append(member)
            else:
                self.release(member)

    def release(self, sequence: Sequence) -> None:
        slot, job = sequence.slot, sequence.job
        assert slot is not None
        self.table.vacate(sequence, slot)
        self.leaves.append(slot)
        self._settle(sequence)
        count = int(self.table.computed[slot])
        # The device has rearranged the later blocks of a team.
        findable = (job.prompt if sequence.team else sequence.tokens)[:count]
        self.kv.release(sequence.holding, None if sequence.error else findable)
        if sequence.finish_reason is None:
            sequence.pauses += 1
            sequence.paused_tokens += count
            self.states.move(sequence, State.PAUSED)
            self.queue.push(sequence)
            return
        if job.cache_use and job.cache_use.pin and sequence.finish_reason in ("stop", "length"):
            self.pins.pin(job.cache_use, sequence.holding, findable)
        self._end(sequence)

    def _settle(self, sequence: Sequence) -> None:
        if sequence.team:
            extras = sequence.team.settle(sequence)
            self.outbox.updates.extras += [(sequence.key, *extra) for extra in extras]

    def _end(self, sequence: Sequence) -> None:
        whole = sequence.finish_reason in ("stop", "length")
        self.states.move(sequence, State.FINISHED if whole else State.STOPPED)
        del self.sequences[sequence.key]
        self.outbox.report(sequence, sequence.tokens[sequence.sent :], sequence.steps)
