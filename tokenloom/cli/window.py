"""Passes any number of requests through the engine, a bounded number at a time."""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from tokenloom.cli.request_file import Line
from tokenloom.engine.errors import RequestError
from tokenloom.engine.llm import LLM, refused
from tokenloom.engine.results import Result

# One batch runs, and the rest take its places while rows are written and more lines are read.
BATCHES_IN_FLIGHT = 4


class Window:
    """The caller's thread reads and submits, and another writes.

    So a pipe that falls silent holds no result back, and Ctrl-C never lands inside a row.
    """

    def __init__(
        self, llm: LLM, defaults: Mapping[str, Any], write: Callable[[Line, Result], None]
    ) -> None:
        self._llm, self._defaults, self._write = llm, defaults, write
        self._size = BATCHES_IN_FLIGHT * llm.stats()["limits"]["max_batch_size"]
        self._ended: SimpleQueue[tuple[Line, Result | Future[Result]] | None] = SimpleQueue()
        self._changed = threading.Condition()  # guards the two below
        self._unwritten: dict[int, object] = {}  # the request_id that each line gave, if any
        self._failure: Exception | None = None

    def run(self, lines: Iterable[Line]) -> None:
        """A request that an interruption or the engine's end cuts short is not written."""
        writer = threading.Thread(target=self._write_ended, name="tokenloom-writer", daemon=True)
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
        fields: dict[str, Any] = {}
        try:
            fields = line.fields()
            self._enter(line, fields.get("request_id"))
            future = self._submit(fields)
        except RequestError as error:
            self._enter(line, None)
            self._ended.put((line, refused(fields, error)))
        else:
            # ResultFuture's own method would start a thread for each, and this cannot block.
            Future.add_done_callback(future, lambda done: self._ended.put((line, done)))

    def _submit(self, fields: dict[str, Any]) -> Future[Result]:
        """A full queue or adapter cache is no fault of this line, unless it is alone."""
        while True:
            count = len(self._unwritten)  # with this line
            try:
                return self._llm.submit(fields, **self._defaults)
            except RequestError as error:
                if error.code != "overloaded" or count == 1:
                    raise
            self._wait_until(lambda: len(self._unwritten) < count)  # noqa: B023

    def _enter(self, line: Line, request_id: object) -> None:
        if request_id is not None:  # the engine refuses a live id, and luck must not decide a row
            self._wait_until(lambda: request_id not in self._unwritten.values())
        with self._changed:
            self._unwritten[line.number] = request_id

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure is not None or condition())
            if self._failure is not None:
                raise self._failure

    def _write_ended(self) -> None:
        try:
            for line, ended in iter(self._ended.get, None):
                result = ended.result() if isinstance(ended, Future) else ended  # it may raise
                if result.error is not None and result.error.code == "engine_stopped":
                    raise result.error
                self._write(line, result)
                with self._changed:
                    del self._unwritten[line.number]
                    self._changed.notify()
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify()
