"""Builds a request's results from the scheduler's updates: one path for whole and streamed."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frames import Report
from tokenloom.engine.intake import Ticket
from tokenloom.engine.results import Aux, Output, Result, State
from tokenloom.engine.text.output import OutputText
from tokenloom.engine.text.reply_parser import ReplyParser
from tokenloom.engine.text.tokenizer import Tokenizer

_NOT_FINITE = "the model's logits were not finite; float16 overflows where bfloat16 may not"


class Sample:
    """One sequence of a request."""

    def __init__(self, generation: "Generation", index: int) -> None:
        self.generation, self.index = generation, index
        self.key = generation.ticket.job.key + index
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.report = Report(self.key, [], None, None, None, None, 0, 0, 0, 0)
        self.extras: dict[str, list[Any]] = {}  # by collector, an entry a token
        self._request = generation.ticket.request
        self._stop_reason: str | int | list[int] | None = None
        self._taken = 0
        self._ended = self._told_end = False
        self._cum_logprob = 0.0

    @cached_property
    def _text(self) -> OutputText:
        """Made with the first token: a long queue must give the garbage collector little to do."""
        return OutputText(self.generation.tokenizer, self.generation.ticket)

    @cached_property
    def _parser(self) -> ReplyParser:
        layout = self.generation.ticket.layout
        assert layout is not None
        return ReplyParser(layout)

    def add(self, tokens: list[int]) -> None:
        """A stop string sets `finish_reason` here, before the scheduler knows of it."""
        if self.finish_reason is None:
            self.tokens += tokens[: self._text.add(tokens)]
            if self._text.stop is not None:
                self.finish_reason, self._stop_reason = "stop", self._text.stop

    def finish(self, reason: str, tokens: list[int], matched_stop: int | None) -> None:
        self._ended = True
        if self.finish_reason is not None:
            return
        hidden, stop_reason = 0, None
        if matched_stop is not None and matched_stop < len(self._request.stop_token_ids):
            stop = self.generation.ticket.job.stops[matched_stop]
            stop_reason = stop if len(stop) > 1 else stop[0]
            hidden = 0 if self._request.include_stop_str_in_output else len(stop)
        elif matched_stop is not None:
            hidden = 1  # an end token
        self.tokens += tokens[: self._text.finish(tokens, hidden)]
        if self._text.stop is None:
            self.finish_reason, self._stop_reason = reason, stop_reason
        else:
            self.finish_reason, self._stop_reason = "stop", self._text.stop

    def take(self) -> Output | None:
        """What is new, if anything. The reasons wait for the scheduler's last report."""
        start, end = self._taken, len(self.tokens)
        if self._told_end or (start == end and not self._ended):
            return None
        self._taken, self._told_end = end, self._ended
        reasons = (self.finish_reason, self._stop_reason) if self._ended else (None, None)
        common = (self.index, self._text.take(), self.tokens[start:], *reasons)
        if self._request.logprobs is None:
            output = Output(*common)
        else:
            output = Output(*common, *self._logprobs(start, end))
        return output if self.generation.ticket.layout is None else self._parsed(output)

    def _logprobs(self, start: int, end: int) -> tuple[list[float], list[dict[int, float]], float]:
        found = self.extras.get("logprobs", [])[start:end]
        logprobs = [logprob for logprob, _, _ in found]
        top = [dict(zip(ids, values, strict=True)) for _, ids, values in found]
        self._cum_logprob = sum(logprobs, self._cum_logprob)
        return logprobs, top, self._cum_logprob

    def _parsed(self, output: Output) -> Output:
        text, reasoning, calls = self._parser.feed(output.text, self._ended)
        reason = output.finish_reason
        if reason == "stop" and self._parser.made_calls:
            reason = "tool_calls"
        return replace(
            output, text=text, reasoning=reasoning, tool_calls=calls, finish_reason=reason
        )


class Generation:
    """A request from admission to its last result."""

    def __init__(self, ticket: Ticket, tokenizer: Tokenizer, on_news: "Listener") -> None:
        self.ticket, self.tokenizer, self.on_news = ticket, tokenizer, on_news
        self.samples = [Sample(self, index) for index in range(ticket.job.samples)]
        self.live_samples = len(self.samples)
        self.error: RequestError | None = None
        self._prompt = ticket.job.prompt  # only the first result carries it

    @property
    def done(self) -> bool:
        return not self.live_samples

    def end(self, sample: Sample, reason: str, tokens: list[int], matched_stop: int | None) -> None:
        self.live_samples -= 1
        sample.finish(reason, tokens, matched_stop)
        if sample.finish_reason == "error" and self.error is None:
            self.error = RequestError("non_finite_logits", None, _NOT_FINITE)

    def take(self) -> Result:
        """What is new since the last call. Called once, at the end, that is everything."""
        outputs = [output for sample in self.samples if (output := sample.take())]
        state = State.RUNNING
        if self.done:
            whole = all(sample.finish_reason in ("stop", "length") for sample in self.samples)
            state = State.FINISHED if whole else State.STOPPED
        prompt, self._prompt = self._prompt.tolist(), self._prompt[:0]
        ticket, error = self.ticket, self.error if self.done else None
        aux = self._aux(sum(len(output.token_ids) for output in outputs))
        if self.done:
            self.samples = []  # they refer back to this, and a cycle would wait for the collector
        return Result(
            ticket.request_id, ticket.request.client_id, state, error, prompt, outputs, aux
        )

    def _aux(self, new_tokens: int) -> Aux:
        arrival, first = self.ticket.job.arrival, self.samples[0].report
        steps = tokens = pauses = paused_tokens = 0
        for sample in self.samples:
            steps = max(steps, sample.report.steps)
            tokens += len(sample.tokens)
            pauses += sample.report.pauses
            paused_tokens += sample.report.paused_tokens
        return Aux(
            total_time_us=round((time.monotonic() - arrival) * 1e6),
            first_token_time_us=first.first_token_time_us,
            wait_time_us=first.wait_time_us,
            steps=steps,
            input_tokens=len(self.ticket.job.prompt),
            cached_tokens=first.cached_tokens,
            output_tokens=tokens,
            new_tokens=new_tokens,
            pauses=pauses,
            paused_tokens=paused_tokens,
        )


Listener = Callable[[Generation], object]
