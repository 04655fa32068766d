"""`AsyncLLM`: the engine as an event loop uses it, with the scheduler in another process.

All streams of a replica share one event loop. So short requests and results are handled on it, and
anything that could take long goes to a thread.
"""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from tokenloom.engine.errors import RequestError, invalid
from tokenloom.engine.frontend.client import LOOP_SLICE_SECONDS, SocketTransport
from tokenloom.engine.frontend.controls import Controls
from tokenloom.engine.frontend.input_processor import InputProcessor, ProcessedRequest
from tokenloom.engine.frontend.journal import Journal
from tokenloom.engine.frontend.output_processor import Listener, RequestState
from tokenloom.engine.frontend.request_log import held_entry
from tokenloom.engine.messages import Floats
from tokenloom.engine.multimodal.inputs import has_media
from tokenloom.engine.payloads import WorkerPayload
from tokenloom.engine.pooling.inputs import PoolingCall
from tokenloom.engine.request import SLOW, Request, checked_id, fields_with
from tokenloom.engine.results import Result, State
from tokenloom.engine.tenants import TENANT
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.engine.validation import json_size

WAKEUPS_PER_ITERATION = 16  # Fewer bring first tokens sooner, and lengthen the longest gaps.
_CONTROL_THREADS = 32
_INLINE_SIZE = 2048  # A request with more characters or token ids is processed on a thread.
_INLINE_MESSAGES = 16
# A result of more tokens is built on a thread. The second is for log-probabilities and arrays.
_INLINE_TOKENS, _INLINE_TOKENS_WITH_EXTRAS = 2048, 256
_SLOW_FIELDS = frozenset(fields_with(SLOW))

T = TypeVar("T")
SizeCheck = Callable[[int], None] | None  # It raises if an answer of so many bytes is too large.
TextReader = Callable[[str, str | None], Awaitable[None]]  # It takes text and reasoning.
Starter = Callable[[list[ProcessedRequest], Listener], list[RequestState]]
WAITED = ContextVar("waited", default=0.0)  # The seconds that this request has spent at a gateway.


class RefusalOfOne(RequestError):
    """The error that refuses one request of a list, with its `position` in that list."""

    position: int

    @classmethod
    def at(cls, position: int, error: RequestError) -> "RefusalOfOne":
        refusal = cls(*error.args)
        refusal.position = position
        return refusal


class AsyncLLM:
    """Runs requests and control calls for a replica's HTTP routes and handle.

    Create it on the event loop, and then connect `transport` to the scheduler's socket.
    """

    def __init__(
        self,
        model_name: str,
        tokenizer: Tokenizer,
        input_processor: InputProcessor,
        add_payload: Callable[[WorkerPayload], int],
        aliases: Sequence[str] = (),
    ) -> None:
        self.model_name, self.aliases = model_name, aliases
        self.max_model_len = input_processor.info.max_model_len
        self.tokenizer, self.input_processor = tokenizer, input_processor
        self._wakeups = Wakeups()
        self.transport = SocketTransport(
            tokenizer, input_processor, add_payload, self._wakeups.flush
        )
        self.client = self.transport.client
        self.start_requests: Starter = self.client.start  # Disaggregated prefill replaces this.
        self.open_requests = 0  # A request is open until its reader has left.
        self.has_workers = asyncio.Event()  # It is clear while the workers are being replaced.
        self.has_workers.set()
        self._controls = Controls(self.client)
        # Separate pools, so that neither results nor control calls wait behind new requests.
        self._input_threads = ThreadPoolExecutor(thread_name_prefix="input_processor")
        self._control_threads = ThreadPoolExecutor(_CONTROL_THREADS, "controls")
        self._used = False
        self._open_texts = 0  # of a pooling model's calls
        self._refusal: RequestError | None = None

    @property
    def failure(self) -> RequestError | None:
        """Why the engine takes no more requests, or None while it does."""
        return self.client.failure or self._refusal

    @asynccontextmanager
    async def run(
        self,
        request: Request,
        streamed: bool,
        check_size: SizeCheck = None,
        on_text: TextReader | None = None,
        from_handle: bool = False,
        journal: Journal | None = None,
    ) -> AsyncIterator[AsyncIterator[Result]]:
        """Run one request. Entering admits it or raises, and leaving ends it.

        The results are deltas if it is streamed, and otherwise one whole result. `check_size` may
        refuse it by the bytes that its answer's arrays could take. A stream's reader that needs
        only text and reasoning may give `on_text`, which spares a `Result` for each token. A
        stream with a `journal` goes on from where that ends.
        """
        request = journal.with_first_id(request) if journal else request
        arguments = request, streamed, time.monotonic() - WAITED.get(), check_size
        if _is_short(request):
            processed = self.process(*arguments)
        else:
            processed = await self._process_on_thread(request, self.process, *arguments)
        if not from_handle:
            self._check_priority(processed.engine_request.priority)
        updated, first = asyncio.Event(), True

        def on_update(state: RequestState) -> None:
            nonlocal first
            self._wakeups.add(updated, urgent=first or state.done)
            first = False

        if journal and journal.resumes:
            state = RequestState(processed, self.tokenizer, self.input_processor.info, on_update)
            await journal.replay(state)
            self.client.start([processed], on_update, state)
        else:
            (state,) = await self._start([processed], on_update)
        if journal:
            journal.follow(state)
        self.count_open(1)
        try:
            yield self._results(state, updated, streamed, on_text)
        finally:
            self.count_open(-1)
            self._leave(state)

    @asynccontextmanager
    async def run_all(
        self, requests: Sequence[Request], streamed: bool, check_size: SizeCheck = None
    ) -> AsyncIterator[AsyncIterator[tuple[int, Result]]]:
        """Run all of the requests or none. Each result comes with its request's position.

        An invalid request raises `RefusalOfOne`.
        """
        arguments = requests, streamed, time.monotonic() - WAITED.get(), check_size
        all_processed = await self._process_on_thread(requests[0], self._process_all, *arguments)
        for processed in all_processed:
            self._check_priority(processed.engine_request.priority)
        updated: asyncio.Queue[RequestState] = asyncio.Queue()
        queued: set[RequestState] = set()

        def on_update(state: RequestState) -> None:
            if (streamed or state.done) and state not in queued:
                queued.add(state)
                updated.put_nowait(state)

        async def results() -> AsyncIterator[tuple[int, Result]]:
            slice_began = time.monotonic()
            while live:
                queued.remove(state := await updated.get())
                if state not in live:  # The engine failed while its last result was built.
                    continue
                result = await self._take_result(state)
                position = live[state] if result.state is State.RUNNING else live.pop(state)
                if result.outputs or result.error:
                    yield position, result
                if time.monotonic() - slice_began > LOOP_SLICE_SECONDS:  # `get` may never wait.
                    await asyncio.sleep(0)
                    slice_began = time.monotonic()

        live = {state: at for at, state in enumerate(await self._start(all_processed, on_update))}
        self.count_open(len(all_processed))
        try:
            yield results()
        finally:
            self.count_open(-len(all_processed))
            for state in live:
                self._leave(state)

    async def pool(self, call: PoolingCall, from_handle: bool = False) -> Floats:
        """Run a pooling model's call, and return its answer.

        A thread tokenizes one chunk of texts at a time, so long calls take turns there too.
        """
        if self.failure:
            raise RequestError(*self.failure.args)
        if not from_handle:
            self._check_priority(call.priority)
        call.check_room(self._open_texts, self.client.max_live)
        on_thread = partial(asyncio.get_running_loop().run_in_executor, self._input_threads)
        pending: deque[Future[Any]] = deque()
        tenant, usage, charged = TENANT.get(), self.client.usage, 0
        name, weight = (tenant.name, tenant.weight) if tenant else ("", 1.0)
        self.count_open(1)
        self._open_texts += call.count
        entry = held_entry()
        try:
            async with asyncio.timeout(call.seconds_left):
                while call.has_chunks or pending:
                    while call.wants_chunk:
                        chunk = (
                            call.next_chunk() if call.is_short else await on_thread(call.next_chunk)
                        )
                        await usage.admit(call.tokens - charged)
                        charged = call.tokens
                        pending.append(self.client.ask("pool", *chunk, name, weight))
                    call.outputs.append(await asyncio.wrap_future(pending[0]))
                    pending.popleft()
            return call.result() if len(call.outputs) < 2 else await on_thread(call.result)
        except TimeoutError:
            raise call.timed_out() from None
        finally:
            self.count_open(-1)
            self._open_texts -= call.count
            if entry:
                entry.fields |= {"input_tokens": charged} | ({"tenant": name} if tenant else {})
                entry.release()
            if tenant and charged and not self.client.failure:  # Another replica may run it.
                usage.on_end(tenant, charged)
            if pending:
                with suppress(RequestError):
                    self.client.ask("drop_call", call.id, call.priority, name)

    def process(
        self, request: Request, streamed: bool, arrival: float, check_size: SizeCheck = None
    ) -> ProcessedRequest:
        """Validate and tokenize a request. Unless it is short and plain, call this on a thread."""
        if self._refusal:
            raise RequestError(*self._refusal.args)
        processed = self.input_processor.process(request, streamed, arrival)
        if processed.answer_bytes and check_size:
            check_size(processed.answer_bytes)
        return processed if processed.payload is None else self.client.send_payload(processed)

    async def run_on_input_thread(
        self, request: Request, work: Callable[..., T], *arguments: Any
    ) -> T:
        """Run `work` for a request on a thread, and return its result.

        Requests with media have their own threads, so text never waits behind a download.
        """
        media_threads = has_media(request) and self.input_processor.media.loader.threads
        threads = media_threads or self._input_threads
        loop = asyncio.get_running_loop()  # The context has the tenant, whose salt the caches use.
        return await loop.run_in_executor(threads, copy_context().run, partial(work, *arguments))

    async def control(self, name: str, /, **arguments: Any) -> Any:
        """Make a call from `CONTROL_CALLS` on this replica alone, and return its answer."""
        if name == "cancel":  # It never blocks, so it need not wait for a thread.
            return self.cancel(checked_id(arguments["request_id"]))
        if name == "stats":
            return await self.stats()
        method = partial(getattr(self._controls, name), **arguments)
        return await asyncio.get_running_loop().run_in_executor(self._control_threads, method)

    def cancel(self, request_id: str) -> bool:
        """End a request. Return False if no such request is live."""
        return self.client.cancel(request_id)

    async def stats(self) -> dict[str, Any]:
        """Return what the control call `stats` does, and each tenant's usage."""
        stats = self.input_processor.adapters.with_stats(await self.ask("stats"))
        return stats | self.client.usage.stats()

    async def ask(self, name: str, *arguments: Any) -> Any:
        """Send a control request to the scheduler, and return its answer."""
        return await asyncio.wrap_future(self.client.ask(name, *arguments))

    def count_open(self, change: int) -> None:
        """Add `change` to the number of open requests."""
        self.open_requests, self._used = self.open_requests + change, True

    def was_used(self) -> bool:
        """Return whether any request has been open since the last call."""
        used, self._used = self._used, False
        return used or self.open_requests > 0

    def refuse(self, message: str) -> None:
        """Refuse new requests with this message from now on. Running ones go on."""
        self._refusal = RequestError("engine_stopped", None, message)

    def stop(self, message: str) -> None:
        """End every request with this message, and stop the scheduler and the workers."""
        self.transport.close(message)

    async def _start(
        self, requests: list[ProcessedRequest], listener: Listener
    ) -> list[RequestState]:
        """Charge the requests' prompts to their tenant, and submit them."""
        tokens = sum(processed.engine_request.input_tokens for processed in requests)
        await self.client.usage.admit(tokens)
        try:
            return self.start_requests(requests, listener)
        except RequestError:
            self.client.usage.refund(TENANT.get(), tokens)
            raise

    def _check_priority(self, priority: int) -> None:
        if priority < 0 and not self.input_processor.allows_negative_priority:
            expected = "0 or more over HTTP, unless the server sets allow_negative_priority"
            raise invalid("priority", priority, expected)

    async def _process_on_thread(
        self, request: Request, work: Callable[..., T], *arguments: Any
    ) -> T:
        await self.has_workers.wait()  # Otherwise a payload would hold its thread until then.
        return await self.run_on_input_thread(request, work, *arguments)

    def _process_all(
        self, requests: Sequence[Request], streamed: bool, arrival: float, check_size: SizeCheck
    ) -> list[ProcessedRequest]:
        all_processed = []
        for position, request in enumerate(requests):
            try:
                all_processed.append(self.process(request, streamed, arrival))
            except RequestError as error:
                raise RefusalOfOne.at(position, error) from None
        if check_size:
            check_size(sum(processed.answer_bytes for processed in all_processed))
        return all_processed

    async def _results(
        self,
        state: RequestState,
        updated: asyncio.Event,
        streamed: bool,
        on_text: TextReader | None,
    ) -> AsyncIterator[Result]:
        """Yield a request's results. Tokens that come while the reader is busy merge into one."""
        done = False
        while not done:
            await updated.wait()
            updated.clear()
            if on_text and (texts := state.take_text(_INLINE_TOKENS)) is not None:
                await on_text(*texts)
            elif state.done or streamed:
                result = await self._take_result(state)
                done = result.state is not State.RUNNING
                if result.outputs or result.error:
                    yield result

    async def _take_result(self, state: RequestState) -> Result:
        """Build the next result.

        A large one is built on a thread, and the request's further outputs are held back meanwhile.
        """
        processed = state.processed
        has_extras = processed.answer_bytes or processed.request.logprobs is not None
        limit = _INLINE_TOKENS_WITH_EXTRAS if has_extras else _INLINE_TOKENS
        if state.pending_tokens() <= limit:
            return state.take()
        request = processed.engine_request
        self.transport.hold(keys := range(request.key, request.key + request.samples))
        building = asyncio.get_running_loop().run_in_executor(None, state.take)
        building.add_done_callback(lambda _: self.transport.release(keys))
        # A hang-up must not release the outputs while the thread still reads the request.
        return await asyncio.shield(building)

    def _leave(self, state: RequestState) -> None:
        self.client.abort(state)
        state.detach_reader()


class Wakeups:
    """Wakes the readers of streams a few at a time.

    uvloop accepts one connection in each iteration, so an iteration that serves every stream makes
    new clients wait. A stream loses nothing by waiting here: its tokens merge into its next result.
    """

    def __init__(self) -> None:
        self._urgent: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._others: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._scheduled = False

    def add(self, event: asyncio.Event, urgent: bool) -> None:
        """Queue an event to be set. One that is already queued keeps its place."""
        if urgent:
            self._others.pop(event, None)
            self._urgent[event] = None
        elif event not in self._urgent:
            self._others[event] = None

    def flush(self) -> None:
        """Set the first few events at once, and the rest in the iterations that follow."""
        if not self._scheduled:
            self._wake()

    def _wake(self) -> None:
        urgent, others = self._urgent, self._others
        # The others always keep a place, so that no run of short requests can starve them.
        count = min(len(urgent), WAKEUPS_PER_ITERATION - bool(others))
        for _ in range(count):
            urgent.popitem(last=False)[0].set()
        for _ in range(min(len(others), WAKEUPS_PER_ITERATION - count)):
            others.popitem(last=False)[0].set()
        self._scheduled = bool(urgent or others)
        if self._scheduled:
            asyncio.get_running_loop().call_soon(self._wake)


def _is_short(request: Request) -> bool:
    """Return whether a request, which is not validated yet, may be processed on the event loop."""
    if not _SLOW_FIELDS.isdisjoint(fields := vars(request)):
        return False
    left = _INLINE_SIZE
    for name, value in fields.items():
        if name == "prompt":
            left -= len(value) if isinstance(value, str | list) else _INLINE_SIZE + 1
        elif name == "messages":
            if not (isinstance(value, list) and len(value) <= _INLINE_MESSAGES):
                return False
            for message in value:  # One with more than a role and text may hold calls or media.
                plain = isinstance(message, dict) and len(message) <= 2
                text = message.get("content") if plain else None
                left -= len(text) if isinstance(text, str) else _INLINE_SIZE + 1
        elif type(value) not in (int, float, bool):
            left -= json_size(value, left)
    return left >= 0 and isinstance(request.tool_choice, str | None)
