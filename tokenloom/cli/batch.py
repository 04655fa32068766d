"""`tokenloom generate --input`: runs a file of requests, and writes a file of results."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import Any, Protocol

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tokenloom.cli.batch_files import Line, RequestFile, ResultFile, Row
from tokenloom.cli.provenance import Provenance
from tokenloom.cli.terminal import note
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.frontend.async_llm import RefusalOfOne
from tokenloom.engine.llm import LLM, refused
from tokenloom.engine.results import Result, State

SOME_FAILED = 3  # Status 1 is a run that could not continue, and 2 is a usage error.
INTERRUPTED = 130
# One batch runs, and the others keep the engine busy while rows are written and lines are read.
BATCHES_IN_FLIGHT = 4
_OPENAI_KEYS = ("custom_id", "url")  # No request has a field of either name.


def run_batch(
    load: Callable[[], LLM],
    provenance: Provenance,
    source: str,
    target: str,
    defaults: Mapping[str, Any],
    resume: bool,
) -> int:
    """Run every line of `source` that has no result yet, and return the exit status.

    The model is loaded only if both files are usable and some line is left to run.
    """
    started = time.monotonic()
    with (
        closing(RequestFile(source)) as requests,
        closing(ResultFile(target, requests, defaults, resume, provenance)) as results,
    ):
        visible = sys.stderr.isatty() and not results.is_terminal
        total = requests.count() if visible else None
        lines = results.remaining_lines() if resume else requests.lines()
        if first := next(lines, None):
            provenance.start()
            with load() as llm:
                try:
                    with _progress(results, total, visible) as write:
                        BatchRunner(llm, defaults, write).run(itertools.chain([first], lines))
                except KeyboardInterrupt:
                    note(_summary("Interrupted", results, started, unfinished=True))
                    return INTERRUPTED
                except (ConfigError, RequestError):
                    note(_summary("Stopped", results, started, unfinished=True))
                    raise
        elif not results.kept:
            raise ConfigError(f"{requests.name} has no requests")
    note(_summary("Done", results, started))
    return SOME_FAILED if results.states[State.STOPPED] else 0


@contextmanager
def _progress(
    results: ResultFile, total: int | None, visible: bool
) -> Iterator[Callable[[Line, Row], None]]:
    """Yield a function that writes a result and, if `visible`, advances a progress bar."""
    if not visible:
        yield results.write
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("Generating", total=total, completed=results.kept)

        def write(line: Line, row: Row) -> None:
            results.write(line, row)
            bar.advance(task)

        yield write


def _summary(outcome: str, results: ResultFile, started: float, unfinished: bool = False) -> str:
    """Return the one-line summary of a run."""
    counts = f"{results.states[State.FINISHED]} finished, {results.states[State.STOPPED]} failed"
    kept = f" ({results.kept} of these from before)" if results.kept else ""
    advice = " Go on with --resume." if unfinished and results.resumable else ""
    seconds = time.monotonic() - started
    return f"{outcome} after {seconds:.1f} s: {counts}{kept}, in {results.name}.{advice}"


class ParsedLine(Protocol):
    """A line in one of the two formats. Its row is in the same format."""

    defaults: Mapping[str, Any]  # for the fields that its requests leave open

    def requests(self) -> list[dict[str, Any]]:
        """Return the fields of each request that the line makes, or raise a `RequestError`."""

    def row(self, results: Sequence[Result]) -> Row:
        """Return the row, given a result for each request."""

    def refusal(self, error: RequestError) -> Row:
        """Return the row of a line that did not run."""


class NativeLine:
    """A line of request fields, whose row has the fields of its result."""

    def __init__(self, fields: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        self._fields, self.defaults = fields, defaults

    def requests(self) -> list[dict[str, Any]]:
        return [self._fields]

    def row(self, results: Sequence[Result]) -> Row:
        (result,) = results
        ran = result.outputs or result.state is State.FINISHED
        return Row(result.to_dict(), result.state, self._fields if ran else {})

    def refusal(self, error: RequestError) -> Row:
        return self.row([refused(self._fields, error)])


_Ended = tuple[Line, ParsedLine, RequestError | list[Future[Result]]]


class BatchRunner:
    """Passes any number of requests through the engine, with a bounded number in flight.

    The caller's thread reads and submits, and a second thread writes. So an input pipe that stalls
    delays no result, and Ctrl-C never interrupts the writing of a row.
    """

    def __init__(
        self, llm: LLM, defaults: Mapping[str, Any], write: Callable[[Line, Row], None]
    ) -> None:
        self._llm, self._defaults, self._write = llm, defaults, write
        self._size = BATCHES_IN_FLIGHT * llm.stats()["limits"]["max_batch_size"]
        self._ended: SimpleQueue[_Ended | None] = SimpleQueue()
        self._in_openai_format: bool | None = None  # It is None until a line has been JSON.
        self._changed = threading.Condition()  # Guards the next two fields.
        self._unwritten: dict[int, object] = {}  # Each line in flight, with any request_id.
        self._failure: Exception | None = None

    def run(self, lines: Iterable[Line]) -> None:
        """Run all lines. A request that Ctrl-C or an engine failure cuts short gets no row."""
        writer = threading.Thread(target=self._write_results, name="tokenloom-writer", daemon=True)
        writer.start()
        try:
            for line in lines:
                self._start(line)
                self._wait_until(lambda: len(self._unwritten) < self._size)
            self._wait_until(lambda: not self._unwritten)
        finally:
            self._ended.put(None)
            writer.join()

    def _start(self, line: Line) -> None:
        """Submit a line, or queue an error row for it if it is refused."""
        parsed = None
        try:
            parsed = self._parsed(line, line.fields())
            requests = parsed.requests()
            self._register(line, requests[0].get("request_id"))
            futures = self._submit_all(requests, parsed.defaults)
        except RequestError as error:
            self._register(line, None)
            self._ended.put((line, parsed or self._parsed(line, None), error))
            return
        ended, count = (line, parsed, futures), itertools.count(1)

        def on_done(_: object) -> None:
            if next(count) == len(futures):
                self._ended.put(ended)

        for future in futures:
            # ResultFuture's own method would start a thread, which this callback does not need.
            Future.add_done_callback(future, on_done)

    def _parsed(self, line: Line, fields: dict[str, Any] | None) -> ParsedLine:
        """Tell a line's format. One that is not JSON has the format of the line before it."""
        if fields is not None:
            self._in_openai_format = not fields.keys().isdisjoint(_OPENAI_KEYS)
        if self._in_openai_format or (self._in_openai_format is None and "custom_id" in line.text):
            from tokenloom.cli.openai_batch import OpenAILine  # It imports the web stack.

            return OpenAILine(self._llm, fields or {}, self._defaults)
        return NativeLine(fields or {}, self._defaults)

    def _submit_all(
        self, requests: list[dict[str, Any]], defaults: Mapping[str, Any]
    ) -> list[Future[Result]]:
        """Submit a line's requests. If one is refused, end those before it."""
        futures: list[Future[Result]] = []
        try:
            for fields in requests:
                futures.append(self._submit(fields, defaults, futures))
        except RequestError as error:
            for future in futures:
                future.cancel()
            raise RefusalOfOne.at(len(futures), error) if len(requests) > 1 else error from None
        return futures

    def _submit(
        self, fields: dict[str, Any], defaults: Mapping[str, Any], own: list[Future[Result]]
    ) -> Future[Result]:
        """Submit a request. If the queue or adapter cache is full, wait for a result and retry.

        The error is passed on only if nothing is in flight. `own` are the line's earlier requests.
        """
        while True:
            count = len(self._unwritten)  # This line is included.
            running = next((future for future in reversed(own) if not future.done()), None)
            try:
                return self._llm.submit(fields, **defaults)
            except RequestError as error:
                if error.code != "overloaded" or (count == 1 and not running):
                    raise
            if running:
                wait([running])
            else:
                self._wait_until(lambda: len(self._unwritten) < count)  # noqa: B023

    def _register(self, line: Line, request_id: object) -> None:
        """Mark a line as in flight, after waiting for any line with the same `request_id`."""
        if request_id is not None:  # The engine refuses an id in use. Timing must not decide that.
            self._wait_until(lambda: request_id not in self._unwritten.values())
        with self._changed:
            self._unwritten[line.number] = request_id

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Block until `condition` holds. If the writer thread fails, raise its error."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure is not None or condition())
            if self._failure is not None:
                raise self._failure

    def _write_results(self) -> None:
        """Write each result as it arrives. This is the writer thread."""
        try:
            for line, parsed, outcome in iter(self._ended.get, None):
                if isinstance(outcome, RequestError):
                    _raise_if_stopped(outcome)
                    self._write(line, parsed.refusal(outcome))
                else:
                    results = [future.result() for future in outcome]
                    _raise_if_stopped(*(result.error for result in results))
                    self._write(line, parsed.row(results))
                with self._changed:
                    del self._unwritten[line.number]
                    self._changed.notify()
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify()


def _raise_if_stopped(*errors: RequestError | None) -> None:
    """End the run if the engine has stopped. The line gets no row, so `--resume` runs it again."""
    for error in errors:
        if error is not None and error.code == "engine_stopped":
            raise error
