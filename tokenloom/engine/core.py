"""The engine core: the loop that drives the scheduler and the workers, and answers control calls.

It is the same in `LLM`'s thread, under torchrun and in the scheduler actor. The scheduler's side
of each feature (speculative decoding, beam search, LoRA slots, KV transfer) is wired in here.
"""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from tokenloom.engine.config import Config, speculation_of
from tokenloom.engine.errors import RequestError
from tokenloom.engine.kv_cache.manager import ImportPages
from tokenloom.engine.lora.scheduling import AdapterSlots
from tokenloom.engine.messages import (
    Cancel,
    Command,
    ControlAnswer,
    ControlRequest,
    EngineOutputs,
    EngineRequest,
    SchedulerOutput,
    StepOutput,
    WorkerInfo,
)
from tokenloom.engine.models.files.weight_files import FileRecord
from tokenloom.engine.pooling.scheduler import PoolingScheduler
from tokenloom.engine.results import State
from tokenloom.engine.sampling.beam_scheduling import beam_search_for
from tokenloom.engine.scheduler.kv_transfer import KVExports, KVImports
from tokenloom.engine.scheduler.scheduler import Scheduler
from tokenloom.engine.scheduler.sleep import SleepState
from tokenloom.engine.scheduler.weight_updates import WeightUpdates
from tokenloom.engine.spec_decode.scheduling import DraftScheduler

SlowCall = Generator[None, None, Any]  # a control call that yields to let steps run
_POLL_SECONDS = 0.005  # while sequences are held or parked, and nothing runs


class FrontendLink(Protocol):
    """The engine core's connection to the front end."""

    def receive(self, timeout: float | None) -> list[Command] | None:
        """Wait up to `timeout` for commands, and return them. Return None to end the loop."""

    def send(self, outputs: EngineOutputs, /) -> None: ...


class Executor(Protocol):
    """The engine core's connection to the workers. Steps end in the order of their launch."""

    def launch(self, step: SchedulerOutput) -> None: ...

    def collect(self) -> StepOutput | None:
        """Wait for the oldest step in flight. Return None if the workers are being replaced."""

    def call(self, name: str, *arguments: Any) -> list[Any]:
        """Return each rank's answer, after the steps launched so far. Raise if any refuses."""


def build_scheduler(info: WorkerInfo, config: Config) -> Scheduler:
    """Create a scheduler that has speculative decoding and beam search."""
    speculator_for = partial(DraftScheduler, info, speculation_of(config))
    return Scheduler(info, config, speculator_for, group_for=beam_search_for)


class EngineCore:
    """Owns the scheduler, runs its steps on an executor, and answers control calls in between.

    With `restorable`, it keeps what `restore_workers` needs to give new workers the same weights.
    """

    def __init__(
        self, info: WorkerInfo, config: Config, executor: Executor, restorable: bool = False
    ) -> None:
        self.scheduler = scheduler = build_scheduler(info, config)
        self._info, self._state, self._executor = info, scheduler.state, executor
        self._adapters = AdapterSlots(scheduler.state, scheduler.admission)
        self._imports = KVImports(scheduler, executor.call)
        self._exports = KVExports(scheduler.state, executor.call)
        self._sleep = SleepState(executor.call, scheduler.halts)
        self._weights = WeightUpdates(scheduler, executor.call, restorable)
        self._slow_calls: deque[tuple[ControlRequest, SlowCall]] = deque()  # they run one by one
        # What new workers need, to take over from lost ones.
        self._prefixes: list[EngineRequest] = []
        self._lasting_calls: dict[str, tuple[Any, ...]] = {}

    @property
    def has_work(self) -> bool:
        """Whether any sequence or control call has yet to end."""
        return self.scheduler.has_sequences or bool(self._slow_calls)

    @property
    def needs_workers(self) -> bool:
        """Whether lost workers are to be replaced now. Asleep, the GPU's memory is another's."""
        return self._sleep.needs_workers

    def run(self, frontend: FrontendLink) -> None:
        """Take commands, run steps and send their outputs, until the front end closes."""
        scheduler, executor = self.scheduler, self._executor
        timeout: float | None = None
        while (commands := frontend.receive(timeout)) is not None:
            for command in commands:
                if isinstance(command, EngineRequest):
                    scheduler.add_request(command)
                    if self._weights.missing:
                        self._weights.refuse(command)
                elif isinstance(command, Cancel):
                    scheduler.cancel(command.key, command.stopped)
                else:
                    self.handle_control(command)
            self.advance_controls()
            while step := scheduler.schedule():
                executor.launch(step)
            if scheduler.busy:
                if output := executor.collect():
                    scheduler.update_from_output(output)
                timeout = 0
            else:
                timeout = _POLL_SECONDS if self.has_work else None
            if outputs := scheduler.outbox.take():
                frontend.send(outputs)
                timeout = 0 if scheduler.outbox.backlog else timeout

    def handle_control(self, call: ControlRequest) -> None:
        """Run the method that a control call names, and answer now or once it has finished."""
        self._state.expire()
        try:
            value = getattr(self, call.name)(*call.arguments)
        except RequestError as error:
            self._answer(call, None, error)
        else:
            if isinstance(value, Generator):
                self._slow_calls.append((call, value))
            elif isinstance(value, Future):
                value.add_done_callback(lambda done: self._answer(call, done.result()))
            else:
                self._answer(call, value)

    def advance_controls(self) -> None:
        """Continue the control calls that wait for steps or for pages."""
        self._imports.advance()
        self._exports.advance()
        while self._slow_calls:
            call, progress = self._slow_calls[0]
            try:
                return next(progress)
            except StopIteration as done:
                self._answer(call, done.value)
            except RequestError as error:
                self._answer(call, None, error)
            self._slow_calls.popleft()

    def on_workers_lost(self) -> None:
        """Preempt every sequence, and forget all KV."""
        self._state.on_workers_lost()
        self._imports.on_workers_lost()
        self._exports.on_workers_lost()
        self._sleep.on_workers_lost()

    def restore_workers(self) -> None:
        """Give new workers the weights, settings, adapter slots and prefixes of the lost ones."""
        self._weights.restore_workers()
        for name, arguments in self._lasting_calls.items():
            getattr(self, name)(*arguments)
        self._adapters.restart(self._executor.call)
        self._sleep.restore_workers()
        for index, request in enumerate(self._prefixes if self._can_compute else ()):
            if (key := -2 - index) not in self._state.sequences:
                self._state.add(replace(request, key=key))

    # The control calls. Each of these public methods answers the `ControlRequest` of its name.

    def lasting(self, name: str, *arguments: Any) -> Any:
        """Run a control call, and record it for `restore_workers` to repeat.

        An argument of None keeps the value that was recorded before.
        """
        answer = getattr(self, name)(*arguments)
        pairs = zip(arguments, self._lasting_calls.get(name, arguments), strict=True)
        self._lasting_calls[name] = tuple(old if new is None else new for new, old in pairs)
        return answer

    def stats(self) -> dict[str, Any]:
        state, counts = self._state, self._state.states.counts
        return {
            "iteration": state.stats.iteration,
            "waiting": counts[State.WAITING],
            "running": counts[State.RUNNING],
            "paused": counts[State.PAUSED],
            "kv": state.kv.stats(state.pins.tables),
            "adapters": {"device": self._adapters.stats()},
            **({"cross_kv": state.kv.cross.stats()} if self._info.max_encoder_len else {}),
            "kv_transfer": self._imports.stats()
            | {"sent": self._exports.sent, "remote_running": counts[State.REMOTE_RUNNING]},
            "memory": dict(self._info.memory),
            "limits": state.limits.stats(),
            "start_seconds": dict(self._info.start_seconds),
            "weights_version": state.weights_version,
            "missing_weights": len(self._weights.missing),
            "totals": state.stats.totals(),
        }

    def iteration_stats(self) -> list[dict[str, Any]]:
        return self._state.stats.take_records()

    def reset_stats(self) -> None:
        self._state.stats.take_records()
        self._state.kv.reset_counts()

    def request_stats(self) -> list[dict[str, Any]]:
        return self.scheduler.request_stats()

    def set_limits(self, batch: int | None, tokens: int | None) -> dict[str, Any]:
        self._state.limits.set(batch, tokens)
        return self._state.limits.stats()

    def requested_limits(self) -> dict[str, int]:
        return self._state.limits.requested._asdict()

    def hold(self, keys: list[int], held: bool) -> bool:
        """Pause or resume these sequences, and return whether any of them is still live."""
        sequences = [found for key in keys if (found := self._state.sequences.get(key))]
        for sequence in sequences:
            self._state.hold(sequence, held)
        return bool(sequences)

    def release_cache(self, request_id: str) -> bool:
        return self._state.pins.release(request_id)

    def reset_prefix_cache(self) -> None:
        self._state.pins.clear(prefixes_too=False)
        self._state.kv.reset_prefix_cache(but=self._state.pins.tables)

    def start_adapters(self) -> None:
        if self._sleep.is_sleeping:
            message = "the first adapter cannot be loaded during sleep; wake_up, or set max_loras"
            raise RequestError("sleeping", None, message)
        self._adapters.start(self._executor.call)

    def pin_prefixes(self, requests: list[EngineRequest]) -> SlowCall:
        """Compute and pin the KV of the configured prefixes, before any other request runs."""
        self._prefixes = requests
        yield from self._without_admission(self._compute_prefixes())

    def update_weights(
        self,
        path: str,
        known: list[FileRecord] | None = None,
        version: int | None = None,
        wait: bool = True,
    ) -> SlowCall:
        """Load new weights from files, and return their version.

        A replica that repeats another's update passes that one's files and version.
        """
        self._executor.call("check_weights", path, known)
        yield from self._without_admission(self._replace_from_files(path, known, version, wait))
        return self._state.weights_version

    def update_tensors(
        self, payloads: list[int], last: bool, wait: bool, version: int | None = None
    ) -> SlowCall:
        """Write these payloads' tensors. Return the version, and whether all were replaced.

        Unless this is the `last` piece of an update, nothing runs until another call follows.
        """
        return self._without_admission(self._replace_from_tensors(payloads, last, wait, version))

    def abandon_update(self) -> SlowCall:
        """End an update whose last piece will not come, after the pieces that have.

        Its caller does not wait for this, so the requests that follow it may get here first.
        """
        earlier = {sequence.request.key for sequence in self._state.sequences.values()}

        def abandon() -> SlowCall:
            yield
            if self._weights.abandon():
                for sequence in list(self._state.sequences.values()):
                    if sequence.request.key not in earlier and not sequence.is_internal:
                        self._weights.refuse(sequence.request)

        return abandon()

    def keep_payloads(self, payloads: list[int]) -> None:
        """Forget the updates from memory that later ones have replaced, which are all others."""
        self._weights.payloads = payloads

    def lose_weights(self, version: int) -> None:
        """Serve nothing, since the weights of this version are nowhere to be had."""
        self._state.weights_version = version
        self._weights.discard()

    def sleep(self, level: int) -> SlowCall:
        """Give the workers' memory back, once every request that is not paused has ended."""
        while not self._sleep.is_sleeping and self._has_unfinished_requests():
            yield
        yield from self._sleep.sleep(level)
        self._state.drop_all_kv()
        if level == 2:
            self._weights.discard()

    def wake_up(self, tags: list[str]) -> SlowCall:
        """Take this memory again, and return whether the engine still sleeps."""
        if self._sleep.is_sleeping:
            yield from self._sleep.wake_up(tags)
            yield from self._without_admission(self._compute_prefixes())
        return self._sleep.is_sleeping

    def is_sleeping(self) -> bool:
        return self._sleep.is_sleeping

    def released_tags(self) -> list[str]:
        return self._sleep.released

    def replace_workers(self) -> None:
        """Replace any workers that were lost during sleep, without waiting for `wake_up`."""
        self._sleep.call_for_workers()

    def set_weights_version(self, version: int) -> None:
        """Renumber the weights, on a replica that has missed an earlier update."""
        self._state.weights_version = version

    def updated_files(self) -> list[FileRecord] | None:
        """Return the files of the last `update_weights`, if there has been one."""
        return self._weights.files[1] if self._weights.files else None

    def set_logits_processors(self, payload: int | None, replicate: bool | None) -> None:
        """Change the workers' logits processors. An argument that is None keeps its value."""
        self._executor.call("set_processors", payload, replicate)

    def on_workers(self, name: str, *arguments: Any) -> list[Any]:
        """Call a method on every rank, and return their answers.

        Its first argument is the number of the next step, from which the call takes effect.
        """
        return self._executor.call(name, self._state.in_flight.next_number, *arguments)

    def reserve_import(self, key: int) -> "Future[ImportPages | None]":
        return self._imports.reserve(key)

    def end_import(self, key: int, arrived: list[int] | None, error: list[str] | None) -> None:
        self._imports.end(key, arrived, error)

    def await_export(self, key: int) -> Future[Any]:
        return self._exports.wait_until_computed(key)

    def end_export(self, key: int) -> bool:
        return self._exports.end(key)

    @property
    def _can_compute(self) -> bool:
        return self._weights.usable and not self._sleep.is_sleeping

    def _has_unfinished_requests(self) -> bool:
        state = self._state
        unfinished = self._can_compute and any(not one.held for one in state.sequences.values())
        return bool(unfinished or state.in_flight or self._imports.stats()["under_way"])

    def _drain(self) -> Iterator[None]:
        """Wait for the requests that have begun, unless they cannot run."""
        sequences = self._state.sequences.values()
        while self._state.in_flight or (
            self._can_compute and any(sequence.has_begun for sequence in sequences)
        ):
            yield

    def _without_admission(self, work: SlowCall) -> SlowCall:
        """Admit no new request while `work` lasts."""
        self.scheduler.admission.closed = True
        try:
            return (yield from work)
        finally:
            self.scheduler.admission.closed = False

    def _stop_for_update(self, wait: bool) -> Iterator[None]:
        """Bring the workers to rest, with their weights awake. Requests end first, or pause."""
        if wait:
            yield from self._drain()
        yield from self._sleep.wake(["weights"])
        self._weights.halt()
        while self._state.in_flight:
            yield
            self._weights.halt()  # New workers would have resumed.

    def _replace_from_files(
        self, path: str, known: list[FileRecord] | None, version: int | None, wait: bool
    ) -> SlowCall:
        try:
            yield from self._stop_for_update(wait)
            self._weights.load_files(path, known)
            self._weights.start_version(version)
        finally:
            self._weights.resume()
        yield from self._compute_prefixes()

    def _replace_from_tensors(
        self, payloads: list[int], last: bool, wait: bool, version: int | None
    ) -> SlowCall:
        try:
            for payload in payloads:
                self._weights.check_tensors(payload, last)
            yield from self._stop_for_update(wait)
            replaced_all = self._weights.write_tensors(payloads, last)
        except RequestError as error:
            if missing := self._weights.abandon():
                raise RequestError(error.code, error.field, f"{error}; {missing}") from None
            raise
        if last:
            self._weights.start_version(version)
            self._weights.resume()
            yield from self._compute_prefixes()
        return self._state.weights_version, replaced_all

    def _compute_prefixes(self) -> SlowCall:
        for request in self._prefixes if self._can_compute else ():
            (sequence,) = self._state.add(request)
            while request.key in self._state.sequences:
                yield
            if sequence.error is not None:
                code, message = sequence.error
                raise RequestError(code, "prefixes", f"a prefix could not be computed: {message}")

    def _answer(self, call: ControlRequest, value: Any, error: RequestError | None = None) -> None:
        answer = ControlAnswer(call.number, call.name, value, error.args if error else None)
        self.scheduler.outbox.outputs.answers.append(answer)


class PoolingCore:
    """The engine core of a pooling model. Its only commands are control requests."""

    def __init__(self, info: WorkerInfo, executor: Executor) -> None:
        self._scheduler, self._executor = PoolingScheduler(info), executor
        self._sleep = SleepState(executor.call, set())

    def run(self, frontend: FrontendLink) -> None:
        """Take commands, run steps and send their answers, until the front end closes."""
        scheduler = self._scheduler
        while (commands := frontend.receive(0 if self._has_work else None)) is not None:
            for command in commands:
                assert isinstance(command, ControlRequest)
                if command.name in ("sleep", "wake_up", "is_sleeping", "released_tags"):
                    frontend.send(EngineOutputs([], [], [], [], [self._answer(command)]))
                else:
                    scheduler.handle(command)
            if self._has_work:
                self._step()
            if answers := scheduler.take_answers():
                frontend.send(EngineOutputs([], [], [], [], answers))

    def sleep(self, level: int) -> None:
        if level == 2:
            message = "level 2 drops the weights, and a pooling model takes no new ones; use 1"
            raise RequestError("unsupported", "level", message)
        while self._has_work:
            self._step()
        deque(self._sleep.sleep(level))

    def wake_up(self, tags: list[str]) -> bool:
        deque(self._sleep.wake_up(tags))
        return self._sleep.is_sleeping

    def is_sleeping(self) -> bool:
        return self._sleep.is_sleeping

    def released_tags(self) -> list[str]:
        return self._sleep.released

    @property
    def _has_work(self) -> bool:
        return self._scheduler.has_texts and not self._sleep.is_sleeping

    def _step(self) -> None:
        while step := self._scheduler.schedule():
            self._executor.launch(step)
        if output := self._executor.collect():
            self._scheduler.update_from_output(output)

    def _answer(self, call: ControlRequest) -> ControlAnswer:
        try:
            return ControlAnswer(call.number, call.name, getattr(self, call.name)(*call.arguments))
        except RequestError as error:
            return ControlAnswer(call.number, call.name, None, error.args)
