"""The callers' side of the scheduler: sends it jobs, and hands its updates to their requests."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tokenloom.engine.errors import RequestError, quoted
from tokenloom.engine.frames import Cancel, Command, Query, Report, Updates, WorkerInfo
from tokenloom.engine.generation import Generation, Listener
from tokenloom.engine.intake import Ticket
from tokenloom.engine.sample import Sample
from tokenloom.engine.text.tokenizer import Tokenizer


class Frontend:
    """Not thread-safe: `LLM` guards it with a lock, and a replica keeps it on its event loop."""

    def __init__(
        self, tokenizer: Tokenizer, info: WorkerInfo, send: Callable[[list[Command]], None]
    ) -> None:
        self.failure: RequestError | None = None
        self._tokenizer, self._info, self._send = tokenizer, info, send
        self._samples: dict[int, Sample] = {}
        self._generations: dict[str, Generation] = {}
        self._answers: deque[Future[Any]] = deque()
        self._next_key = 0

    def start(self, tickets: list[Ticket], on_news: Listener) -> list[Generation]:
        """All of them, or none. `on_news` hears of each new token and each ending."""
        self._check_alive()
        for error in self.duplicates(dict(enumerate(tickets))).values():
            raise error
        generations = []
        for ticket in tickets:
            ticket.job.key = self._next_key
            self._next_key += ticket.job.samples
            generation = self._generations[ticket.request_id] = Generation(
                ticket, self._tokenizer, self._info, on_news
            )
            self._samples.update((sample.key, sample) for sample in generation.samples)
            generations.append(generation)
        self._send([ticket.job for ticket in tickets])
        return generations

    def duplicates(self, tickets: dict[int, Ticket]) -> dict[int, RequestError]:
        """An error for each whose id is live, or is that of one before it."""
        errors, seen = {}, set()
        for index, ticket in tickets.items():
            if ticket.request_id in seen or ticket.request_id in self._generations:
                message = f"a request with the id {quoted(ticket.request_id)} is still running"
                errors[index] = RequestError("duplicate_request_id", "request_id", message)
            seen.add(ticket.request_id)
        return errors

    def cancel(self, request_id: str) -> bool:
        generation = self._generations.get(request_id)
        return generation is not None and self.abandon(generation)

    def abandon(self, generation: Generation) -> bool:
        """False if it had already ended. This only sends, so it needs no lock."""
        if not generation.done:
            self._send([Cancel(sample.key) for sample in generation.samples])
        return not generation.done

    def ask(self, name: str, *arguments: Any) -> Future[Any]:
        self._check_alive()
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # answers are matched by order, so none may drop out
        self._answers.append(answer)
        self._send([Query(name, arguments)])
        return answer

    def dispatch(self, updates: Updates) -> None:
        for key, collector, value in updates.extras:
            self._samples[key].gather(collector, value)
        for key, token in zip(updates.keys, updates.tokens, strict=True):
            sample = self._samples[key]
            sample.report.steps += 1
            self._add(sample, [token])
        for report in updates.reports:
            self._report(report)
        for answer in updates.answers:
            self._answers.popleft().set_result(answer)
        if updates.failure is not None:
            self.fail(updates.failure)

    def fail(self, message: str) -> None:
        """The engine has gone: end every request, and refuse new ones."""
        self.failure = self.failure or RequestError("engine_stopped", None, message)
        while self._samples:
            _, sample = self._samples.popitem()
            sample.generation.error = self.failure
            self._end(sample, "error", [], None)
        while self._answers:
            self._answers.popleft().set_exception(self.failure)

    def _check_alive(self) -> None:
        if self.failure is not None:
            raise RequestError(*self.failure.args)

    def _add(self, sample: Sample, tokens: list[int]) -> None:
        if sample.finish_reason is None:
            sample.add(tokens)
            if sample.finish_reason is not None:  # by a stop string
                self._send([Cancel(sample.key)])
            sample.generation.on_news(sample.generation)

    def _report(self, report: Report) -> None:
        sample = self._samples[report.key]
        sample.report = report
        if report.finish_reason is None:
            self._add(sample, report.tokens)
            return
        del self._samples[report.key]
        self._end(sample, report.finish_reason, report.tokens, report.matched_stop)
        if sample.generation.error is not None:
            self.abandon(sample.generation)

    def _end(self, sample: Sample, reason: str, tokens: list[int], stop: int | None) -> None:
        generation = sample.generation
        generation.end(sample, reason, tokens, stop)
        if generation.done:
            del self._generations[generation.ticket.request_id]
        generation.on_news(generation)
