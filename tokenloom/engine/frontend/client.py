"""`EngineClient`, which sends requests to the scheduler and hands its outputs back to them.

The client reaches the scheduler through a `Transport`. A Serve replica uses `SocketTransport`,
below. `LLM` uses `ThreadTransport`, in `executor/local.py`.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar, cast

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.input_processor import InputProcessor, ProcessedRequest, duplicate
from tokenloom.engine.frontend.output_processor import (
    AnswerBudget,
    Listener,
    OutputState,
    RequestState,
)
from tokenloom.engine.messages import (
    CODEC,
    Cancel,
    Command,
    ControlRequest,
    EngineOutputs,
    SequenceUpdate,
)
from tokenloom.engine.payloads import WorkerPayload
from tokenloom.engine.request import Request
from tokenloom.engine.tenants import TenantUsage, scoped_id
from tokenloom.engine.text.tokenizer import Tokenizer

DEFAULT_MAX_QUEUED = 1 << 16  # for a server: four samples for each request that HTTP keeps open
LOOP_SLICE_SECONDS = 0.01  # of work for one caller, before the event loop serves the others
# llguidance holds the GIL while it indexes a vocabulary: about 30 ms for this many tokens.
_LARGE_VOCABULARY = 1 << 13

T = TypeVar("T")


class Transport(Protocol):
    """Carries commands to the scheduler, and passes its outputs to `EngineClient.dispatch`."""

    def submit(self, commands: list[Command]) -> None:
        """Send commands to the scheduler in order, without waiting."""

    def add_payload(self, payload: WorkerPayload) -> int:
        """Give a payload to every worker, wait until they have it, and return its number."""

    def run_exclusively(self, work: Callable[[], T]) -> T:
        """Run `work` while nothing else uses the client. Never call this on an event loop."""


class EngineClient:
    """Tracks the requests and control requests that the scheduler has not finished yet.

    It has no lock of its own. `process`, `ask_threadsafe` and `call` may run on any thread. All
    else needs exclusive use: the thread transport's lock, or the socket transport's event loop.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        input_processor: InputProcessor,
        transport: Transport,
        serving: bool = False,
    ) -> None:
        """With `serving`, each call gets its own share of the batch, and the queue has a limit."""
        self.tokenizer, self.input_processor = tokenizer, input_processor
        self.transport, self.serving = transport, serving
        self.failure: RequestError | None = None
        self.usage = TenantUsage()
        # Under torchrun this replaces `live`, so that all ranks refuse the same requests.
        self.agreed_live: int | None = None
        self._info, self._submit = input_processor.info, transport.submit
        self._samples: dict[int, OutputState] = {}  # by sequence key
        self._requests: dict[str, RequestState] = {}  # by request id
        self._answers: dict[int, Future[Any]] = {}  # by the number of their control request
        self._control_numbers = itertools.count()
        self._groups = input_processor.groups
        self.max_live = input_processor.most_live  # the most sequences that may run or wait
        if serving and self.max_live is None:
            self.max_live = input_processor.info.max_batch_size + DEFAULT_MAX_QUEUED
        self._next_key = 0
        self._first_grammar: ProcessedRequest | None = None

    @property
    def live(self) -> int:
        """The number of sequences that are running or waiting."""
        return len(self._samples)

    def process(self, request: Request, streamed: bool) -> ProcessedRequest:
        """Validate and tokenize a request on this thread, and give the workers its payload."""
        return self.send_payload(self.input_processor.process(request, streamed))

    def send_payload(self, processed: ProcessedRequest) -> ProcessedRequest:
        """Wait until the workers have the request's payload, if it has one."""
        return processed.delivered(self.transport.add_payload, self.ask_threadsafe)

    def open_adapters(self, mirrored: bool = False) -> None:
        """Load the LoRA adapters that the settings name. `mirrored` is for ranks under torchrun."""
        self.input_processor.adapters.open(
            self.transport.add_payload, self.ask_threadsafe, mirrored
        )

    def prepare_grammars(self) -> None:
        """Index a large vocabulary now, so that the first grammar does not stall other streams.

        The request is kept and never run, so that new workers get its payload when they start.
        """
        if self._info.vocab_size > _LARGE_VOCABULARY:
            request = Request([0], max_tokens=1, structured_outputs={"regex": "a"})
            with suppress(RequestError):  # Requests with a grammar will get this error themselves.
                self._first_grammar = self.process(request, streamed=False)

    def start(
        self,
        requests: list[ProcessedRequest],
        listener: Listener,
        replayed: RequestState | None = None,
    ) -> list[RequestState]:
        """Submit all of the requests, or raise and submit none.

        `listener` is called with a request's state at each new token, and when it ends. A single
        request that resumes a stream comes with the state that its journal has `replayed`.
        """
        self._check_alive()
        if len(requests) > 1 and (error := self._never_fits("prompt", requests)):
            raise error
        for error in self.refusals(dict(enumerate(requests))).values():
            raise error
        # Offline, single requests have one share between them, and so run in the order given.
        share = f"call {self._next_key}" if self.serving or len(requests) > 1 else scoped_id("")
        # A server sends a call's results as one answer, so they share the limit on its size.
        budget = AnswerBudget(requests) if self.serving and len(requests) > 1 else None
        states = []
        for processed in requests:
            processed.engine_request.key, processed.engine_request.share = self._next_key, share
            self._next_key += processed.engine_request.samples
            state = replayed or RequestState(
                processed, self.tokenizer, self._info, listener, budget
            )
            state.hold_log_entry()
            self._requests[processed.scoped_id] = state
            self._samples.update((sample.key, sample) for sample in state.samples)
            states.append(state)
        ended = (
            [Cancel(one.key) for one in replayed.samples if one.finish_reason] if replayed else []
        )
        self._submit([*(processed.engine_request for processed in requests), *ended])
        return states

    def refusals(self, requests: dict[int, ProcessedRequest]) -> dict[int, RequestError]:
        """Return an error for each request whose id is taken, or for which the queue is full."""
        errors, seen, live = {}, set(), self.live if self.agreed_live is None else self.agreed_live
        for index, processed in requests.items():
            request = processed.engine_request
            own_id, callers_id = processed.scoped_id, request.request_id
            if own_id in seen or own_id in self._groups.cancels or callers_id in self._requests:
                errors[index] = duplicate(callers_id)
            elif self.max_live is not None and live + request.samples > self.max_live:
                message = (
                    f"{live} sequences are running or queued, and max_batch_size and max_queued "
                    f"allow {self.max_live}; try again later"
                )
                field = "beam_width" if request.sampling.beams else "n"
                busy = RequestError("overloaded", None, message)
                errors[index] = self._never_fits(field, [processed]) or busy
            else:
                seen.add(own_id)
                live += request.samples
        return errors

    def keys(self, request_id: str) -> list[int]:
        """Return the keys of the sequences of a live request, or of a group of requests."""
        if request_id in self._groups.cancels:
            return [
                key
                for key, sample in self._samples.items()
                if sample.parent.processed.engine_request.request_id == request_id
            ]
        state = self._requests.get(request_id)
        return [sample.key for sample in state.samples] if state else []

    def cancel(self, request_id: str) -> bool:
        """Cancel a request by its id. Return False if no such request is live."""
        if cancel_group := self._groups.cancels.get(request_id):
            cancel_group()
            return True
        state = self._requests.get(request_id)
        return state is not None and self.abort(state)

    def abort(self, state: RequestState) -> bool:
        """Cancel a request, or return False if it has ended. Any thread may call this."""
        if not state.done:
            self._submit([Cancel(sample.key) for sample in state.samples])
        return not state.done

    def ask(self, name: str, *arguments: Any) -> Future[Any]:
        """Send a control request to the scheduler, and return a future for its answer."""
        self._check_alive()
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # A control request that is sent cannot be cancelled.
        self._answers[number := next(self._control_numbers)] = answer
        self._submit([ControlRequest(name, arguments, number)])
        return answer

    def ask_threadsafe(self, name: str, *arguments: Any) -> Future[Any]:
        """Do as `ask` does, from a thread that does not have exclusive use of the client."""
        return self.transport.run_exclusively(lambda: self.ask(name, *arguments))

    def call(self, name: str, *arguments: Any) -> Any:
        """Send a control request to the scheduler from any thread, and wait for its answer."""
        return self.ask_threadsafe(name, *arguments).result()

    def dispatch(self, outputs: EngineOutputs) -> None:
        """Hand the scheduler's outputs to the requests and control requests that they belong to."""
        for key, collector, value in outputs.extras:
            if self._samples[key].gather(collector, value):
                self.abort(self._samples[key].parent)
        for key, token in zip(outputs.keys, outputs.tokens, strict=True):
            sample = self._samples[key]
            sample.update.steps += 1
            self._add_tokens(sample, [token])
        for update in outputs.sequence_updates:
            self._apply_update(update)
        for answer in outputs.answers:
            if answer.error is None:
                self._answers.pop(answer.number).set_result(answer.value)
            else:
                self._answers.pop(answer.number).set_exception(RequestError(*answer.error))
        if outputs.failure is not None:
            self.fail(outputs.failure)

    def fail(self, message: str) -> None:
        """End all that is pending because the engine has stopped, and refuse anything new."""
        self.failure = self.failure or RequestError("engine_stopped", None, message)
        while self._samples:
            _, sample = self._samples.popitem()
            sample.parent.error = self.failure
            self._finish(sample, "error", [], None)
        while self._answers:
            self._answers.popitem()[1].set_exception(self.failure)

    def _never_fits(self, field: str, requests: list[ProcessedRequest]) -> RequestError | None:
        """Return the error for a call that even an idle engine has no room for, or None."""
        count = sum(processed.engine_request.samples for processed in requests)
        if self.max_live is None or count <= self.max_live:
            return None
        asks = f"{len(requests)} prompts ask" if len(requests) > 1 else f"{field} asks"
        message = (
            f"{asks} for {count} sequences at once, and max_batch_size and max_queued allow "
            f"{self.max_live}; ask for fewer in one call, or raise max_queued"
        )
        return RequestError("invalid_value", field, message)

    def _check_alive(self) -> None:
        if self.failure is not None:
            raise RequestError(*self.failure.args)

    def _add_tokens(self, sample: OutputState, tokens: list[int]) -> None:
        if sample.finish_reason is None:
            sample.add(tokens)
            if sample.finish_reason is not None:  # A stop string has ended it.
                self._submit([Cancel(sample.key, stopped=True)])
            sample.parent.listener(sample.parent)

    def _apply_update(self, update: SequenceUpdate) -> None:
        sample = self._samples[update.key]
        sample.update = update
        if update.finish_reason is None:
            self._add_tokens(sample, update.tokens)
            return
        del self._samples[update.key]
        self._finish(sample, update.finish_reason, update.tokens, update.matched_stop)
        if sample.parent.error is not None:
            self.abort(sample.parent)

    def _finish(
        self, sample: OutputState, reason: str, tokens: list[int], stop: int | None
    ) -> None:
        state = sample.parent
        state.finish_sample(sample, reason, tokens, stop)
        if state.done:
            del self._requests[state.processed.scoped_id]
            if tenant := state.charged_tenant:
                self.usage.on_end(tenant, *state.used_tokens())
            elif state.is_refunded:
                self.usage.refund(state.processed.tenant, state.used_tokens()[0])
            state.log()
            if state.processed.lease:
                state.processed.lease.release()
        state.notify_finished()


class SocketTransport(asyncio.Protocol):
    """The `Transport` to a scheduler in another process. It belongs to one event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        input_processor: InputProcessor,
        add_payload: Callable[[WorkerPayload], int],
        after_outputs: Callable[[], None],
    ) -> None:
        """`after_outputs` is called whenever the client has taken all the outputs that came."""
        self._add_payload, self._after_outputs = add_payload, after_outputs
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self._unsent: deque[Command] = deque()
        self._held: dict[range, list[EngineOutputs]] = {}  # by the keys of one request
        self.client = EngineClient(tokenizer, input_processor, self, serving=True)

    def submit(self, commands: list[Command]) -> None:
        was_idle = not self._unsent
        self._unsent += commands
        if was_idle:
            self._write_unsent()

    def add_payload(self, payload: WorkerPayload) -> int:
        return self._add_payload(payload)

    def run_exclusively(self, work: Callable[[], T]) -> T:
        async def on_loop() -> T:
            return work()

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result()

    def hold(self, keys: range) -> None:
        """Hold back the outputs of these sequences, so that a thread may read their request."""
        self._held[keys] = []

    def release(self, keys: range) -> None:
        """Pass on the outputs that `hold` has held back."""
        for outputs in self._held.pop(keys):
            if self.client.failure is None:  # A failure has already ended the request.
                self.client.dispatch(outputs)
        self._after_outputs()

    def close(self, message: str) -> None:
        """End every request with this error, and close the socket, which stops the scheduler."""
        self.client.fail(message)
        self._after_outputs()
        self._socket.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        for outputs in CODEC.take_frames(self._buffer):
            for keys, held in self._held.items():
                own, outputs = split_outputs(outputs, keys)
                held.append(own)
            self.client.dispatch(outputs)
        self._after_outputs()

    def connection_lost(self, exc: Exception | None) -> None:
        self.client.fail("the replica's scheduler or worker has stopped")
        self._after_outputs()

    def _write_unsent(self) -> None:
        """Write commands in order. Many large ones take several iterations of the event loop."""
        frames, deadline = [], time.monotonic() + LOOP_SLICE_SECONDS
        try:
            while self._unsent:
                frames.append(CODEC.frame(self._unsent.popleft()))
                if time.monotonic() > deadline:
                    break
        finally:
            if self._unsent:
                self._loop.call_soon(self._write_unsent)
            if not self._socket.is_closing():
                self._socket.write(b"".join(frames))


def split_outputs(outputs: EngineOutputs, keys: range) -> tuple[EngineOutputs, EngineOutputs]:
    """Return the outputs of the sequences with these keys, and then everything else."""

    def part(own: bool) -> EngineOutputs:
        places = [at for at, key in enumerate(outputs.keys) if (key in keys) == own]
        return replace(
            EngineOutputs([], [], [], [], []) if own else outputs,
            keys=[outputs.keys[at] for at in places],
            tokens=[outputs.tokens[at] for at in places],
            extras=[extra for extra in outputs.extras if (extra[0] in keys) == own],
            sequence_updates=[
                update for update in outputs.sequence_updates if (update.key in keys) == own
            ],
        )

    return part(True), part(False)
