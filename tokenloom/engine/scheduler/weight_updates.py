"""The scheduler's side of weight updates: what the workers hold, and whether that is whole.

The weights are *whole* while every tensor comes from an update that was completed, or from the
start. Otherwise the scheduler is halted: its sequences wait, and new requests are refused.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenloom.engine.errors import NO_WEIGHTS, ConfigError, RequestError
from tokenloom.engine.messages import EngineRequest
from tokenloom.engine.models.files.weight_files import FileRecord, WeightFile, combine, hold, verify
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.scheduler.sequence import Sequence

_HALT = "weights"


class WeightUpdates:
    """Has all ranks replace their weights together, from files or from payloads of tensors.

    With `restorable`, it keeps what `restore_workers` needs: the last files, open and
    fingerprinted, and the numbers of the payloads since, which the front end keeps alive.
    """

    def __init__(
        self, scheduler: Scheduler, call_workers: Callable[..., list[Any]], restorable: bool
    ) -> None:
        self._state, self._halts = scheduler.state, scheduler.halts
        self._call_workers, self._restorable = call_workers, restorable
        self.missing: list[str] = []  # the tensors that keep the weights from being whole
        self.files: tuple[str, list[FileRecord]] | None = None  # a folder, and what was read there
        self.payloads: list[int] = []
        self._open_files: list[WeightFile] = []
        self._discarded = False  # No earlier version stands behind the missing tensors.
        self._waiting: list[Sequence] = []  # whose wait for whole weights has a limit

    @property
    def usable(self) -> bool:
        """Whether the weights are whole, and no update is replacing them."""
        return _HALT not in self._halts

    def halt(self) -> None:
        """Preempt every sequence, and launch no step until `resume`."""
        self._halts.add(_HALT)
        for sequence in list(self._state.table.running.values()):
            self._state.preempt(sequence)

    def resume(self) -> None:
        """Let the scheduler go on if the weights are whole, or else limit its sequences' wait."""
        deadlines = self._state.deadlines
        if self.missing:
            for sequence in self._state.sequences.values():
                if sequence.waits_until is None:
                    deadlines.set_waiting(sequence, True)
                    self._waiting.append(sequence)
            return
        self._halts.discard(_HALT)
        while self._waiting:
            if not (sequence := self._waiting.pop()).held:
                deadlines.set_waiting(sequence, False)

    def start_version(self, version: int | None) -> None:
        """Number the new weights, and drop all KV. No sequence may have a slot."""
        state = self._state
        state.weights_version = version or state.weights_version + 1
        state.drop_all_kv()
        for sequence in state.sequences.values():
            if sequence.wait_time_us is not None and not sequence.is_internal:
                ended = sequence.weights_version, sequence.output_length
                state.outbox.outputs.extras.append((sequence.key, "version_ended", ended))

    def refuse(self, request: EngineRequest) -> None:
        """Fail a request that has just been added, because tensors are missing."""
        for sequence in list(self._state.sequences_of(request)):
            self._state.finish(sequence, "error", (NO_WEIGHTS, self._what_is_missing()))

    def discard(self) -> None:
        """Count all weights as lost, until updates have replaced every one."""
        self._discarded = True
        self.halt()
        self.missing = _union(self._call_workers("discard_tensors"))
        self.resume()

    def load_files(self, path: str, known: list[FileRecord] | None) -> None:
        """Load weights on every rank, but only after all ranks have opened and checked them."""
        self._load_files(path, known)
        self.missing, self.payloads, self._discarded = [], [], False

    def check_tensors(self, payload: int, last: bool) -> None:
        if len(set(self._call_workers("check_tensors", payload, last))) > 1:
            message = "under torchrun, all ranks must give the same whole tensors in the same order"
            raise RequestError("invalid_value", "weights", message)

    def write_tensors(self, payloads: list[int], last: bool) -> bool:
        """Write updates, of which the final one goes on unless it is `last`.

        Return whether the final one has replaced every tensor.
        """
        replaced_all = False
        for payload in payloads:
            self._call_workers("write_tensors", payload)
            if last:
                replaced_all = self._end(completed=True)
        if self._restorable:
            self.payloads += payloads
        self._discarded &= bool(self.missing)
        return replaced_all

    def abandon(self) -> str | None:
        """End an update that has failed. If the weights are not whole now, describe that."""
        with suppress(RequestError):  # The workers are lost, and `restore_workers` will follow.
            self._end(completed=False)
        self.resume()
        return self._what_is_missing() if self.missing else None

    def restore_workers(self) -> None:
        """Give new workers the last completed version, unless the lost ones had discarded it."""
        if self._discarded:
            self.discard()
            return
        if self.files:
            self._load_files(*self.files)
        for payload in self.payloads:
            self._call_workers("write_tensors", payload)
            self._end(completed=True)
        self.missing = []
        self.resume()

    def _end(self, completed: bool) -> bool:
        missing, replaced_all = zip(*self._call_workers("end_tensors", completed), strict=True)
        self.missing = _union(missing)
        return all(replaced_all)

    def _load_files(self, path: str, known: list[FileRecord] | None) -> None:
        try:
            records = combine(self._call_workers("stage_weights", path, known, self._restorable))
            if known:
                verify(records, known)
        except (ConfigError, RequestError) as error:
            self._call_workers("discard_weights")
            if isinstance(error, RequestError):
                raise
            raise RequestError("invalid_value", "path", str(error)) from None
        files, records = hold(records)
        self._call_workers("load_weights")
        self._open_files, self.files = files, (path, records)

    def _what_is_missing(self) -> str:
        count, first = len(self.missing), ", ".join(self.missing[:3])
        more = f" and {count - 3} more tensors" if count > 3 else ""
        return f"nothing is served until update_weights has replaced {first}{more}"


def _union(by_rank: Any) -> list[str]:
    return sorted(set().union(*by_rank))
