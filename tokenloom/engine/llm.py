"""`LLM`: the engine inside the caller's process, without Ray."""

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, Self, overload

from tokenloom.engine.config import Config, checked_config, world_size
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.executor.garbage import deferred_full_collections, starting_an_engine
from tokenloom.engine.frontend.controls import Controls
from tokenloom.engine.python_values import builtin, listed_requests
from tokenloom.engine.request import Request, RequestLike, checked_fields, python_request
from tokenloom.engine.results import Aux, Result, State

if TYPE_CHECKING:
    from tokenloom.engine.executor.local import ThreadTransport
    from tokenloom.engine.frontend.input_processor import ProcessedRequest
    from tokenloom.engine.frontend.output_processor import RequestState
    from tokenloom.engine.messages import Floats
    from tokenloom.engine.pooling.inputs import PoolingCall


_LONG_LIST = 1000  # With more requests than this, `generate` defers full garbage collections.


class ResultFuture(Future[Result]):
    """The result of a request that is under way. It can also be awaited."""

    def __init__(self, request_id: str, abort: Callable[[], bool]) -> None:
        super().__init__()
        self.request_id = request_id
        self._abort = abort
        # A finished future must not keep the model alive.
        super().add_done_callback(lambda done: setattr(done, "_abort", lambda: False))

    def cancel(self) -> bool:
        """Stop the request. `result()` then returns it as STOPPED, with the tokens that it had."""
        return self._abort()

    def add_done_callback(self, fn: Callable[[Future[Result]], object]) -> None:
        """Call `fn` when done, on a thread of its own, so it may be slow or call the engine."""
        super().add_done_callback(lambda done: threading.Thread(target=fn, args=(done,)).start())

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()


class LLM(Controls):
    """Loads a model and runs it. Any number of threads may call it at once."""

    def __init__(self, model: str | os.PathLike[str] | Config, **settings: Any) -> None:
        self.config = checked_config(model, **settings)
        with starting_an_engine():
            self._transport = _start_engine(self.config)
        self._finalizer = weakref.finalize(self, self._transport.close)
        super().__init__(self._transport.client)
        try:
            if prefixes := self._input_processor.prefix_requests():
                self._client.call("pin_prefixes", prefixes)
        except BaseException as error:
            self.__exit__(type(error))
            raise ConfigError(str(error)) if isinstance(error, RequestError) else error from None

    @overload
    def generate(
        self, requests: RequestLike | None = None, /, *, return_errors: bool = False, **fields: Any
    ) -> Result: ...

    @overload
    def generate(
        self, requests: Sequence[RequestLike], /, *, return_errors: bool = False, **fields: Any
    ) -> list[Result]: ...

    def generate(
        self, requests: Any = None, /, *, return_errors: bool = False, **fields: Any
    ) -> Result | list[Result]:
        """Run one request or a list of them, and return the results in the order given.

        `fields` fill in what a request leaves open. An invalid request raises before any runs or,
        with `return_errors`, gets a STOPPED result.
        """
        requests = list(requests) if isinstance(requests, Iterator) else requests
        listed = listed_requests(requests)
        given = [requests] if listed is None else listed
        with deferred_full_collections() if len(given) > _LONG_LIST else nullcontext():
            results = self._run_all(given, fields, return_errors)
        return results[0] if listed is None else results

    def submit(self, request: RequestLike | None = None, /, **fields: Any) -> ResultFuture:
        """Start a request, and return a future for its result."""
        processed = self._client.process(python_request(request, fields), False)
        # It cancels through `self`, so that a request under way keeps its LLM alive.
        future = ResultFuture(processed.request_id, lambda: self.cancel(processed.request_id))

        def on_update(state: "RequestState") -> None:
            if state.done:
                try:
                    result = state.take()
                except Exception as error:  # There may be no memory for its arrays.
                    future.set_exception(error)
                else:
                    future.set_result(result)

        with self._transport.admitting() as client:
            client.start([processed], on_update)
        return future

    def stream(self, request: RequestLike | None = None, /, **fields: Any) -> Iterator[Result]:
        """Yield results that hold only what is new. Dropping the iterator ends the request."""
        processed = self._client.process(python_request(request, fields), True)
        updated = threading.Event()
        with self._transport.admitting() as client:
            (state,) = client.start([processed], lambda _: updated.set())

        def deltas() -> Iterator[Any]:
            try:
                yield  # This is taken below, so that dropping the iterator always runs `finally`.
                done = False
                while not done and updated.wait():
                    with self._transport.lock:  # Through `self`, a stream keeps its LLM alive.
                        updated.clear()
                        done, delta = state.done, state.take()
                    if delta.outputs:
                        yield delta
            finally:
                client.abort(state)

        next(results := deltas())
        return results

    def embed(self, texts: Any, /, **options: Any) -> "Floats":
        """Return an embedder's vector for a text, or a row for each of several."""
        return self._pool(self._input_processor.pooling_for("embed").embed(texts, options))

    def score(self, query: Any, documents: Any, /, **options: Any) -> "Floats":
        """Return each document's relevance to the query, or to its own if `query` is a list."""
        inputs = self._input_processor.pooling_for("score")
        return self._pool(inputs.score(query, documents, options))

    def classify(self, texts: Any, /, **options: Any) -> "Floats":
        """Return the probability of each label for a text, or a row for each of several."""
        return self._pool(self._input_processor.pooling_for("classify").classify(texts, options))

    def close(self) -> None:
        """End the requests that are left, and free the model's memory."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and self._finalizer.detach():
            self._transport.close(failing=True)
        self.close()

    def _pool(self, call: "PoolingCall") -> "Floats":
        """Run a call's texts, and tokenize the next ones meanwhile."""
        pending: deque[Future[Any]] = deque()
        try:
            while call.has_chunks or pending:
                while call.wants_chunk:
                    pending.append(self._client.ask_threadsafe("pool", *call.next_chunk()))
                call.outputs.append(pending[0].result(call.seconds_left))
                pending.popleft()
        except TimeoutError:
            raise call.timed_out() from None
        finally:  # Neither a refused text nor Ctrl-C may leave the others running.
            if pending:
                with suppress(RequestError):
                    self._client.ask_threadsafe("drop_call", call.id, call.priority)
        return call.result()

    def _run_all(
        self, requests: Sequence[RequestLike | None], fields: dict[str, Any], return_errors: bool
    ) -> list[Result]:
        results, processed = {}, {}
        for index, request in enumerate(requests):
            try:
                processed[index] = self._client.process(python_request(request, fields), False)
            except RequestError as error:
                if not return_errors:
                    raise
                results[index] = refused(request, error)
        results |= self._run_processed(processed, return_errors)
        return [results[index] for index in range(len(requests))]

    def _run_processed(
        self, processed: "dict[int, ProcessedRequest]", return_errors: bool
    ) -> dict[int, Result]:
        """Run requests with one listener. A future for each would tax the garbage collector."""
        results = {}
        live: dict[RequestState, int] = {}
        all_done, errors = threading.Event(), list[Exception]()

        def on_update(state: "RequestState") -> None:
            if state.done and state in live:
                try:
                    results[live.pop(state)] = state.take()
                except Exception as error:
                    errors.append(error)
                if errors or not live:
                    all_done.set()

        try:
            with self._transport.admitting() as client:
                refusals = client.refusals(processed) if return_errors else {}
                for index, refusal in refusals.items():
                    results[index] = refused(processed.pop(index).request, refusal)
                started = client.start(list(processed.values()), on_update)
                live.update(zip(started, processed, strict=True))
                del started  # Each state is then freed when its request ends.
            if processed:
                all_done.wait()
        finally:  # Ctrl-C must not leave them running.
            with self._transport.lock:
                for state in live:
                    self._client.abort(state)
        for error in errors:
            raise error
        return results


def _start_engine(config: Config) -> "ThreadTransport":
    """Start the engine's thread. torch is imported only here, once the settings have passed."""
    from tokenloom.engine.models.checkpoint import Checkpoint

    size, launched = world_size(config), os.environ.get("WORLD_SIZE")
    if size == 1 and config.step_timeout is not None:
        raise ConfigError("step_timeout needs build_app, or several ranks: this one runs the steps")
    if size > 1 and (launched != str(size) or not {"RANK", "MASTER_ADDR"} <= os.environ.keys()):
        raise ConfigError(
            f"tp={config.tp} and pp={config.pp} need {size} processes, and there "
            f"{f'are {launched}' if launched else 'is one'}: start this script with `torchrun "
            f"--nproc-per-node {size}`, or serve the model with tokenloom.rayapp.build_app"
        )
    if size > 1:
        from tokenloom.engine.executor.torchrun import start_rank

        return start_rank(config)
    checkpoint = Checkpoint.open(config)  # A wrong name fails before torch has loaded.
    from tokenloom.engine.executor.local import ThreadTransport

    return ThreadTransport(checkpoint)


def refused(request: RequestLike | None, error: RequestError) -> Result:
    """Return the result of a refused request, with whichever of its two ids are valid."""
    given = vars(request) if isinstance(request, Request) else request
    tags: dict[str, Any] = {"request_id": "", "client_id": None}
    for name in tags:
        with suppress(RequestError):
            if isinstance(given, Mapping):
                tags |= vars(checked_fields(Request(**{name: builtin(given.get(name))})))
    request_id, client_id = tags.values()
    return Result(request_id, client_id, State.STOPPED, error, [], [], Aux())
