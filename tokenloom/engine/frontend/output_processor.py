"""Turns the scheduler's tokens into a request's results, whole or streamed.

`RequestState` is one live request. It has an `OutputState` for each sample, which detokenizes
through `OutputText`, and a `PromptOutputs` for what was asked of the prompt. The client adds tokens
as they come, and the reader calls `take` for a `Result` with all that is new.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tokenloom.engine.errors import ALL_BANNED, NO_WEIGHTS, REPLICA_FAULTS, RequestError
from tokenloom.engine.frontend.input_processor import ProcessedRequest
from tokenloom.engine.frontend.limits import ALTERNATIVE_BYTES, MAX_ANSWER_BYTES, check_answer
from tokenloom.engine.frontend.request_log import COUNTS, TIMES, LogEntry, held_entry
from tokenloom.engine.messages import (
    LOWEST_LOGPROB,
    NORMAL_FINISH_REASONS,
    OUTPUT_EXPERTS,
    PROMPT_EXPERTS,
    KVTransferRole,
    PromptChunkOutput,
    SequenceUpdate,
    WorkerInfo,
)
from tokenloom.engine.multimodal.whisper import TimestampRules
from tokenloom.engine.request import BANS, fields_with, scores_only
from tokenloom.engine.results import Aux, Output, Result, State, ToolCall, VersionSpan
from tokenloom.engine.tenants import Tenant
from tokenloom.engine.text.detokenizer import IncrementalDetokenizer, StopMatcher, as_characters
from tokenloom.engine.text.grammar.structured_output import has_grammar
from tokenloom.engine.text.parsing.output_parser import OutputParser
from tokenloom.engine.text.tokenizer import Tokenizer

Listener = Callable[["RequestState"], object]
# When a long partial stop fails to match, each token releases at most this many more characters or
# tokens than it brings. Searching all of it at once, in every sample, would stall the event loop.
_STOP_TRIES = 64
# The field that an error blames, by the error's code.
_FIELD_OF_ERROR = {
    "callback_failed": "logits_processor",
    "grammar_failed": "structured_outputs",
    "timeout": "timeout",
}


class AnswerBudget:
    """The bytes that the logprobs of one call's outputs may still take.

    Unlike an answer's other parts, they are counted as they come: a request without `max_tokens`
    could fill the context with them, but seldom does. A stream gives back what it has read.
    """

    def __init__(self, requests: Sequence[ProcessedRequest]) -> None:
        """Raise if what the requests are known to need is already over the limit."""
        known = sum(processed.answer_bytes + processed.echo_bytes for processed in requests)
        check_answer(known)
        self.left = MAX_ANSWER_BYTES - known


class RequestState:
    """One request, from its submission to its last result."""

    def __init__(
        self,
        processed: ProcessedRequest,
        tokenizer: Tokenizer,
        info: WorkerInfo,
        listener: Listener,
        budget: AnswerBudget | None = None,
    ) -> None:
        """`budget` is for the requests of one call, which share it. Others get their own."""
        self.processed, self.tokenizer, self.info = processed, tokenizer, info
        self.listener = listener
        count = processed.engine_request.samples
        self.samples = [OutputState(self, index) for index in range(count)]
        self.live_samples = count
        self.error: RequestError | None = None
        self._budget = budget
        self._too_large = False
        self._sent_prompt = False  # Only the first result has the prompt's fields.
        self._sent_tokens = 0
        self._has_reader = True
        self._log_entry: LogEntry | None = None

    @property
    def done(self) -> bool:
        """Whether all of its samples have ended."""
        return not self.live_samples

    @cached_property
    def prompt_outputs(self) -> "PromptOutputs":
        """What the worker has computed of the prompt so far."""
        return PromptOutputs(self.processed, self.info.vocab_size)

    @cached_property
    def stops(self) -> tuple[StopMatcher | None, StopMatcher | None]:
        """The matchers for stop strings and for multi-token stops, shared by all samples."""
        strings, token_stops = self.processed.request.stop, self.processed.engine_request.stops
        sequences = [as_characters(stop) for stop in token_stops if len(stop) > 1]
        in_text = StopMatcher(strings) if strings else None
        return in_text, StopMatcher(sequences) if sequences else None

    def count_logprobs(self, tokens: int) -> bool:
        """Charge some tokens' logprobs to the budget, or give them back if `tokens` is negative.

        Return True the first time that this exceeds the budget. The request has then failed.
        """
        if (alternatives := self.processed.request.logprobs) is None:
            return False
        budget = self._budget = self._budget or AnswerBudget([self.processed])
        budget.left -= tokens * max(alternatives, 1) * ALTERNATIVE_BYTES
        if budget.left >= 0 or tokens < 0 or self.error is not None:
            return False
        message = (
            f"with logprobs {alternatives}, the answer has passed the limit of "
            f"{MAX_ANSWER_BYTES >> 20} MiB; lower logprobs, n or max_tokens, or read it as a stream"
        )
        self.error, self._too_large = RequestError("answer_too_large", "logprobs", message), True
        return True

    def finish_sample(
        self, sample: "OutputState", reason: str, tokens: list[int], matched_stop: int | None
    ) -> None:
        """End one sample with its last tokens. The first sample that fails gives the error."""
        self.live_samples -= 1
        sample.finish("error" if self._too_large else reason, tokens, matched_stop)
        failed = sample.finish_reason in ("error", "timeout")
        if failed and self.error is None and sample.update.error:
            code, message = sample.update.error
            if code == ALL_BANNED[0]:
                self.error = _all_banned_error(self.processed)
            else:
                self.error = RequestError(code, _FIELD_OF_ERROR.get(code), message)

    def notify_finished(self) -> None:
        """Tell the listener that a sample has ended."""
        self.listener(self)
        self._break_cycles()

    def detach_reader(self) -> None:
        """Record that nobody will take the last result."""
        self._has_reader = False
        self._break_cycles()

    def pending_tokens(self) -> int:
        """Estimate the work of the next `take`, as new tokens plus prompt tokens to be copied."""
        request, count = self.processed.request, -self._sent_tokens
        for sample in self.samples:
            count += len(sample.tokens)
            if request.echo and sample.awaits_echo:
                count += self.processed.engine_request.input_tokens
        if not self._sent_prompt and self.processed.answer_bytes:
            count += self.processed.engine_request.input_tokens
        return count

    def take(self) -> Result:
        """Return what is new since the last call. A single call at the end returns everything."""
        processed, done, state = self.processed, self.done, State.RUNNING
        request, sampling = processed.request, processed.engine_request.sampling
        samples = [s for s in self.samples if s.shown] if sampling.beams else self.samples
        # Beams wait until they are final, and other outputs until the prompt's fields are ready.
        early = sampling.beams or (sampling.scoring and not self.prompt_outputs.complete)
        if "encoder_output" in request.returns and not self._sent_prompt:
            early = early or "encoder_output" not in samples[0].extras
        outputs = [] if early and not done else [new for s in samples if (new := s.take())]
        if done:
            state = self._final_state(samples)
        prompt, fields = [], {}
        if outputs and not self._sent_prompt:
            self._sent_prompt, prompt = True, processed.prompt_token_ids
            fields = self._prompt_fields()
        if request.pad_id is not None:
            fields["padded_token_ids"] = _padded(outputs, request.pad_id)
        aux, error = self._aux(samples, bool(outputs)), self.error if done else None
        if done:
            self.samples = []  # They refer back to this, and a cycle would wait for the collector.
        elif request.logprobs is not None:
            self.count_logprobs(-aux.new_tokens)
        return Result(
            processed.request_id, request.client_id, state, error, prompt, outputs, aux, **fields
        )

    def take_text(self, most_tokens: int) -> tuple[str, str | None] | None:
        """Return only the new text and reasoning of a single sample. This is cheaper than `take`.

        Return None if the reader needs `take`: for the first and the last result, for over
        `most_tokens` new tokens, or if the reply may have calls.
        """
        if not self._sent_prompt or self.done or len(self.samples) > 1:
            return None
        (sample,), form = self.samples, self.processed.output_format
        if len(sample.tokens) - self._sent_tokens > most_tokens or (form and form.tools):
            return None
        self._sent_tokens = len(sample.tokens)
        return sample.take_text()

    @property
    def _is_export(self) -> bool:
        """Whether this is a prefill replica's part of a request that another replica answers."""
        return self.processed.engine_request.kv_transfer == KVTransferRole.EXPORT

    @property
    def charged_tenant(self) -> Tenant | None:
        """The tenant whose usage an ended request adds to, unless another replica counts it.

        That is the decode replica for a prefill replica's work, and the next one after a fault.
        """
        faulted = self.error is not None and self.error.code in REPLICA_FAULTS
        return None if self._is_export or faulted else self.processed.tenant

    @property
    def is_refunded(self) -> bool:
        """Whether an ended request never ran for lack of weights, after its input was charged."""
        return self.error is not None and self.error.code == NO_WEIGHTS and not self._is_export

    def used_tokens(self) -> tuple[int, int, int]:
        """Count an ended request's prompt tokens, the cached ones among them, and its output."""
        first, output = self.samples[0].update, sum(len(sample.tokens) for sample in self.samples)
        return self.processed.engine_request.input_tokens, first.cached_tokens, output

    def hold_log_entry(self) -> None:
        """Make the call's line wait for `log`. Call this only once the request is admitted."""
        logged = self.processed.engine_request.counted or self.processed.tenant  # It is usage.
        self._log_entry = held_entry() if logged else None

    def log(self) -> None:
        """Add the ended request to its line of the request log.

        Call this before the last `take`, which drops the samples.
        """
        processed, entry = self.processed, self._log_entry
        if entry is None:
            return
        samples = [sample for sample in self.samples if sample.shown]
        aux = self._aux(samples, has_outputs=False)
        line = {
            "request_id": processed.engine_request.request_id,
            "client_id": processed.request.client_id,
            "state": self._final_state(samples),
            "finish_reasons": [sample.finish_reason for sample in samples],
            "error_code": self.error and self.error.code,
        }
        if (tenant := processed.tenant) and not self._is_export:
            own_id = processed.engine_request.request_id.removeprefix(f"{tenant.name}/")
            line |= {"request_id": own_id, "tenant": tenant.name}
        entry.add_request(processed.request, line | {name: aux[name] for name in COUNTS + TIMES})
        entry.release()

    def _final_state(self, samples: list["OutputState"]) -> State:
        normal = all(sample.finish_reason in NORMAL_FINISH_REASONS for sample in samples)
        return State.FINISHED if normal and not self._too_large else State.STOPPED

    def _break_cycles(self) -> None:
        """Let an ended request be freed at once, and with it its payload on the workers."""
        if self.done and not self._has_reader:
            self.samples, self.listener = [], lambda _: None
            # After a disconnect, Serve keeps a traceback that refers to this in a cycle.
            if self.processed.payload:
                self.processed = replace(self.processed, payload=None)

    def _prompt_fields(self) -> dict[str, Any]:
        """Return the `Result` fields that describe the prompt, such as `prompt_logprobs`."""
        processed, extras = self.processed, self.samples[0].extras
        fields = self.prompt_outputs.fields() if processed.engine_request.sampling.scoring else {}
        if processed.media_features is not None:
            fields["media_features"] = processed.media_features
        if processed.request.pooling == "last":
            for state in extras.get("hidden_states", ()):
                fields["embedding"] = np.array(state)
        for output in extras.pop("encoder_output", ()):
            fields["encoder_output"] = np.array(output)
        return fields

    def _aux(self, samples: list["OutputState"], has_outputs: bool) -> Aux:
        processed, first = self.processed, samples[0].update
        steps = tokens = preemptions = preempted_tokens = drafted = accepted = reasoning = 0
        for sample in samples:
            steps = max(steps, sample.update.steps)
            tokens += len(sample.tokens)
            preemptions += sample.update.pauses
            preempted_tokens += sample.update.paused_tokens
            drafted += sample.update.drafted_tokens
            accepted += sample.update.accepted_tokens
            reasoning += sample.reasoning_tokens
        new_tokens = tokens - self._sent_tokens if has_outputs else 0
        self._sent_tokens += new_tokens
        return Aux(
            total_time_us=round((time.monotonic() - processed.engine_request.arrival) * 1e6),
            first_token_time_us=first.first_token_time_us,
            wait_time_us=first.wait_time_us,
            steps=steps,
            input_tokens=processed.engine_request.input_tokens - processed.start,
            cached_tokens=first.cached_tokens,
            output_tokens=tokens,
            new_tokens=new_tokens,
            pauses=preemptions,
            paused_tokens=preempted_tokens,
            prefix_tokens=processed.start,
            weights_version=first.weights_version,
            drafted_tokens=drafted,
            accepted_tokens=accepted,
            remote_prefill=first.remote_prefill,
            reasoning_tokens=reasoning,
        )


class OutputState:
    """One sample of a request, on its way from tokens to `Output`s."""

    def __init__(self, parent: RequestState, index: int) -> None:
        self.parent, self.index = parent, index
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.reasoning_tokens = 0  # Of those that have been taken.
        self.update = SequenceUpdate(self.key, [], None, None, None, None, 0, 0, 0, 0)
        # By the worker's name for them, such as "logprobs": an entry for each token not taken yet.
        self.extras: dict[str, list[Any]] = {}
        # For each update of the weights that it has outlived: the old version, and its length then.
        self.earlier_versions: tuple[Sequence[int], ...] = ()
        self._request = parent.processed.request
        self._stop_reason: str | int | list[int] | None = None
        self.taken = 0  # how many of the tokens the reader has
        self._ended = self._sent_end = self._counted_reasoning = False
        self._cum_logprob = 0.0

    @property
    def key(self) -> int:
        """The key of its sequence, once the request has been submitted."""
        return self.parent.processed.engine_request.key + self.index

    @cached_property
    def _text(self) -> "OutputText":
        """The sample's text. It is made late, so that a long queue holds few objects."""
        parent = self.parent
        return OutputText(parent.tokenizer, parent.processed, *parent.stops)

    @cached_property
    def _parser(self) -> OutputParser:
        output_format = self.parent.processed.output_format
        assert output_format is not None
        return OutputParser(output_format)

    @property
    def shown(self) -> bool:
        """Whether this sample is returned to the caller.

        Of a beam search, only the best `n` beams are, or fewer if bans have left fewer.
        """
        if self._request.beam_width == 1 or not self.index:
            return True
        return self.index < self._request.n and "score" in self.extras

    @property
    def awaits_echo(self) -> bool:
        """Whether the sample has had no output yet, so that `echo` has yet to add the prompt."""
        return not (self.taken or self._sent_end)

    def gather(self, collector: str, value: Any) -> bool:
        """Keep an extra value from the worker. Return True if the request must now be aborted."""
        if collector == "prompt":
            self.parent.prompt_outputs.add(value)
            return False
        if collector == PROMPT_EXPERTS:
            self.parent.prompt_outputs.add_experts(*value)
            return False
        if collector == "version_ended":
            self.earlier_versions += (value,)
            return False
        if collector == "logprobs":
            # A long answer keeps millions. The garbage collector skips tuples of numbers.
            value = value[0], tuple(value[1]), tuple(value[2])
        self.extras.setdefault(collector, []).append(value)
        return collector == "logprobs" and self.parent.count_logprobs(1)

    def add(self, tokens: list[int]) -> None:
        """Add new tokens. A stop string sets `finish_reason`, before the scheduler knows of it."""
        if self.finish_reason is None:
            self.tokens += tokens[: self._text.add(tokens)]
            if self._text.stop is not None:
                self.finish_reason, self._stop_reason = "stop", self._text.stop

    def finish(self, reason: str, tokens: list[int], matched_stop: int | None) -> None:
        """Add the last tokens. `matched_stop` is an index into the engine request's stops."""
        self._ended = True
        if self.finish_reason is not None:
            return
        if scores_only(self._request):
            reason, tokens, matched_stop = "length" if reason == "stop" else reason, [], None
        hidden, stop_reason = 0, None
        if matched_stop is not None and matched_stop < len(self._request.stop_token_ids):
            stop = self.parent.processed.engine_request.stops[matched_stop]
            stop_reason = stop if len(stop) > 1 else stop[0]
            hidden = 0 if self._request.include_stop_str_in_output else len(stop)
        elif matched_stop is not None:
            hidden, engine_request = 1, self.parent.processed.engine_request  # An end token.
            position = len(engine_request.prompt) + len(self.tokens) + len(tokens) - 1
            reason = "length" if position in (engine_request.sampling.forced or ()) else reason
        self.tokens += tokens[: self._text.finish(tokens, hidden)]
        if self._text.stop is None:
            self.finish_reason, self._stop_reason = reason, stop_reason
        else:
            self.finish_reason, self._stop_reason = "stop", self._text.stop

    def take(self) -> Output | None:
        """Return the sample's new output, or None if nothing is new.

        Its finish and stop reasons are included only after the scheduler's last update.
        """
        start, end, request = self.taken, len(self.tokens), self._request
        if self._sent_end or (start == end and not self._ended):
            return None
        self.taken, self._sent_end = end, self._ended
        reasons = (self.finish_reason, self._stop_reason) if self._ended else (None, None)
        common = (self.index, self._text.take(), self.tokens[start:], *reasons)
        if self.extras or request.logprobs is not None or request.returns:
            output = Output(*common, **self._take_extras(end - start))
        else:
            output = Output(*common)
        if self._ended and self.update.weights_version:
            output = replace(output, weights_versions=self._version_spans())
        if self.parent.processed.output_format is not None:
            output = self._parsed(output)
        return self._echoed(output) if request.echo and not start else output

    def take_text(self) -> tuple[str, str | None] | None:
        """Return the new text and reasoning, or None if no token is new."""
        start, self.taken = self.taken, len(self.tokens)
        if start == self.taken:
            return None
        if self.parent.processed.output_format is None or self._parser.is_plain:
            return self._text.take(), None
        return self._parse(self._text.take(), self.tokens[start:])[:2]

    def _take_extras(self, count: int) -> dict[str, Any]:
        """Take the next `count` tokens' logprobs and arrays, as fields of an `Output`."""
        request, fields = self._request, dict[str, Any]()
        # A beam's token is not the one that its parent's row sampled, so it has its own logprob.
        chosen = np.maximum(self._pop_extras("chosen", count), LOWEST_LOGPROB).tolist()
        if request.logprobs is not None:
            found, mode = self._pop_extras("logprobs", count), request.logprobs_mode == "processed"
            logprobs = [both[mode] for both in chosen] or [logprob for logprob, _, _ in found]
            tops = [dict(zip(ids, values, strict=True)) for _, ids, values in found]
            self._cum_logprob = sum(logprobs, self._cum_logprob)
            fields = {"logprobs": logprobs, "top_logprobs": tops, "cum_logprob": self._cum_logprob}
        for score, total in self.extras.get("score", ()):
            fields |= {"score": score, "cum_logprob": fields.get("cum_logprob", total)}
        if "token_probs" in request.returns:
            found = chosen or self._pop_extras("token_probs", count)
            fields["token_probs"] = np.array([math.exp(raw) for raw, *_ in found], np.float32)
        info = self.parent.info
        for name in {"logits", "all_probs", "hidden_states"}.intersection(request.returns):
            width = info.hidden_size if name == "hidden_states" else info.vocab_size
            fields[name] = np.array(self._pop_extras(name, count), np.float32).reshape(count, width)
        if OUTPUT_EXPERTS in request.returns:
            routes = np.array(self._pop_extras(OUTPUT_EXPERTS, count), np.int16)
            fields[OUTPUT_EXPERTS] = routes.reshape(count, *info.routing)
        return fields

    def _version_spans(self) -> list[VersionSpan]:
        """Divide its tokens by the weights that chose them. A stop may have cut the last ones."""
        spans, start, length = list[VersionSpan](), 0, len(self.tokens)
        stops = {version: min(stop, length) for version, stop in self.earlier_versions}
        for version, stop in (stops | {self.update.weights_version: length}).items():
            if stop > start:
                spans.append(VersionSpan(version, start, stop))
                start = stop
        return spans

    def _pop_extras(self, collector: str, count: int) -> list[Any]:
        entries = self.extras.get(collector, [])
        taken, entries[:count] = entries[:count], []
        return taken

    def _parsed(self, output: Output) -> Output:
        """Move reasoning and tool calls out of the output's text."""
        text, reasoning, calls = self._parse(output.text, output.token_ids)
        reason = output.finish_reason
        if reason == "stop" and self._parser.made_calls:
            reason = "tool_calls"
        return replace(
            output, text=text, reasoning=reasoning, tool_calls=calls, finish_reason=reason
        )

    def _parse(self, text: str, new: list[int]) -> tuple[str, str | None, list[ToolCall] | None]:
        """Parse the text of the newest tokens, which are `new`."""
        parsed = self._parser.feed(text, self._ended)
        if self._parser.reasoned and not self._counted_reasoning:
            self._count_reasoning(text, new, parsed[0])
        return parsed

    def _count_reasoning(self, text: str, new: list[int], content: str) -> None:
        """Count the tokens up to the marker that ends the reasoning, which may be among `new`."""
        form = self.parent.processed.output_format
        assert form is not None and form.reasoning is not None
        marker = self.parent.tokenizer.added_id(form.reasoning.end_marker)
        later = 0
        if marker in new:
            later = len(new) - new.index(marker) - 1
        elif marker is None and content:  # The model spells it out, so this is an estimate.
            later = len(new) * len(content) // max(len(text), len(content))
        self.reasoning_tokens = len(self.tokens) - later
        self._counted_reasoning = marker in new or bool(content)

    def _echoed(self, output: Output) -> Output:
        """Put the prompt's text, tokens and logprobs before the output's."""
        parent, request = self.parent, self._request
        ids = parent.processed.prompt_token_ids
        text = request.prompt
        if not isinstance(text, str) or request.truncate_prompt_tokens:
            text = parent.tokenizer.decode(ids, request.skip_special_tokens)
        output = replace(output, text=text + output.text, token_ids=ids + output.token_ids)
        if request.logprobs is None:
            return output
        own, tops = parent.prompt_outputs.logprobs(request.logprobs)
        own, tops = own + (output.logprobs or []), tops + (output.top_logprobs or [])
        return replace(output, logprobs=own, top_logprobs=tops)


class OutputText:
    """Detokenizes one sample and finds its stop strings. It holds back what may become a stop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        processed: ProcessedRequest,
        stops: StopMatcher | None,
        token_stops: StopMatcher | None,
    ) -> None:
        request = processed.request
        self.stop: str | None = None  # The stop string that ended the output.
        decode = partial(tokenizer.decode, skip_special_tokens=request.skip_special_tokens)
        if processed.output_format is not None and request.skip_special_tokens:
            decode = partial(tokenizer.decode_keeping, processed.output_format.markers)
        self._detokenizer = IncrementalDetokenizer(decode, processed.engine_request.prompt)
        self._stops, self._token_stops = stops, token_stops
        self._keep_stop = request.include_stop_str_in_output
        self._unstoppable = request.min_tokens  # No stop string ends it for this many more tokens.
        self._held_tokens: list[int] = []
        self._held_text = ""
        self._ready: list[str] = []
        self._undecoded: list[int] = []  # Without stop strings, decoding waits for the reader.
        self._ended = False

    def add(self, tokens: list[int]) -> int:
        """Add tokens, and return how many of them belong to the output.

        That is all of them, unless one completes a stop string.
        """
        if not (self._stops or self._token_stops):
            self._undecoded += tokens
            return len(tokens)
        waiting = self._held_tokens + tokens
        held = 0
        if self._token_stops:
            tries = len(tokens) + _STOP_TRIES
            held = self._token_stops.partial_length(as_characters(waiting), tries)
        return self._release(waiting, len(waiting) - held, False)

    def finish(self, tokens: list[int], hidden: int) -> int:
        """Add the last tokens, as `add` does. The output's last `hidden` tokens get no text."""
        waiting = self._held_tokens + tokens
        return self._release(waiting, len(waiting) - hidden, True)

    def take(self) -> str:
        """Return the text that has become final since the last call."""
        if self._stops:
            text, self._ready = "".join(self._ready), []
            return text
        tokens, self._undecoded = self._undecoded, []
        return (self._detokenizer.finish if self._ended else self._detokenizer.add)(tokens)

    def _release(self, waiting: list[int], count: int, last: bool) -> int:
        """Detokenize the first `count` waiting tokens, and hold back the rest.

        Return how many of the new tokens belong to the output, as `add` does.
        """
        earlier, self._held_tokens = len(self._held_tokens), waiting[count:]
        if not self._stops:
            self._undecoded += waiting[:count]
            self._ended = last
            return len(waiting) - earlier
        for index, token in enumerate(waiting[:count]):
            self._unstoppable -= 1
            if self._add_text(self._stops, self._detokenizer.add([token])):
                return max(index + 1 - earlier, 0)
        if last and not self._add_text(self._stops, self._detokenizer.finish([])):
            self._ready.append(self._held_text)
        return len(waiting) - earlier

    def _add_text(self, stops: StopMatcher, new_text: str) -> bool:
        """Add text, and return whether it completes a stop string."""
        text = self._held_text + new_text
        if self._unstoppable < 0 and (found := stops.first_match(text, len(self._held_text))):
            self.stop, end = found
            self._ready.append(text[: end if self._keep_stop else end - len(self.stop)])
            return True
        safe = len(text) - stops.partial_length(text, len(new_text) + _STOP_TRIES)
        self._ready.append(text[:safe])
        self._held_text = text[safe:]
        return False


class PromptOutputs:
    """Joins what the worker computed for each chunk of a prompt: logprobs, logits and pooling."""

    def __init__(self, processed: ProcessedRequest, vocab_size: int) -> None:
        self._request, self._vocab_size = processed.request, vocab_size
        self._tokens = processed.engine_request.prompt[processed.start :]
        self._chunks: list[PromptChunkOutput] = []
        self._experts: list[np.ndarray] = []

    @property
    def complete(self) -> bool:
        """Whether the prompt's last chunk has come."""
        last = self._chunks[-1] if self._chunks else None
        return last is not None and last.start + last.size == len(self._tokens)

    def add(self, chunk: PromptChunkOutput) -> None:
        """Add the next chunk."""
        if not chunk.start:  # After a preemption, the whole prompt is computed again.
            self._chunks = []
        self._chunks.append(chunk)

    def add_experts(self, start: int, routes: np.ndarray) -> None:
        """Add the experts of the next chunk, which begins at `start`."""
        self._experts = [*self._experts, routes] if start else [routes]

    def logprobs(self, count: int) -> tuple[list[float | None], list[dict[int, float] | None]]:
        """Return each prompt token's logprob, and its `count` likeliest alternatives.

        Both are None for the first token, for rows of a prompt table, and past a cancellation.
        """
        own: list[float | None] = [None] * len(self._tokens)
        tops: list[dict[int, float] | None] = [None] * len(self._tokens)
        scores = (score for chunk in self._chunks for score in chunk.scores or ())
        for position, (logprob, ids, values) in zip(range(1, len(own)), scores, strict=False):
            if self._tokens[position] < self._vocab_size:
                own[position] = logprob
                tops[position] = dict(zip(ids[:count], values, strict=False))
        return own, tops

    def fields(self) -> dict[str, Any]:
        """Return the prompt's fields of the `Result`, or none if the prompt is incomplete."""
        request, fields = self._request, dict[str, Any]()
        if not self.complete:
            return fields
        if request.prompt_logprobs is not None:
            found = self.logprobs(request.prompt_logprobs)
            fields["prompt_logprobs"], fields["prompt_top_logprobs"] = found
        if "loss" in request.returns:
            fields["loss"] = loss = -np.array(self.logprobs(0)[0][1:], np.float32)
            if len(known := loss[~np.isnan(loss)]):
                fields["perplexity"] = math.exp(min(known.mean(dtype=np.float64), 700))
        if "context_logits" in request.returns:
            fields["context_logits"] = np.concatenate([chunk.logits for chunk in self._chunks])
            for chunk in self._chunks:
                chunk.logits = None
        if PROMPT_EXPERTS in request.returns:
            fields[PROMPT_EXPERTS], self._experts = np.concatenate(self._experts), []
        if request.pooling == "mean":
            total = sum(chunk.total for chunk in self._chunks if chunk.total is not None)
            fields["embedding"] = total / np.float32(len(self._tokens))
        return fields


def _all_banned_error(processed: ProcessedRequest) -> RequestError:
    """Return the error for a step with no token left to sample.

    The device does not say which ban took the last token, so the error names all that are in use.
    """
    request, fields = processed.request, []
    if has_grammar(request, processed.output_format):
        fields.append("structured_outputs" if request.structured_outputs else "tools")
    fields += [name for name in fields_with(BANS) if getattr(request, name)]
    others = ["the model's suppress_tokens"] * processed.suppresses
    if isinstance(request.logits_processor, TimestampRules):  # The route added it.
        fields.remove("logits_processor")
        others.append("the timestamps that the response_format needs")
    code, message = ALL_BANNED
    if not fields:
        return RequestError(code, None, message)
    message = f"no token is left to sample under {' and '.join(fields + others)}"
    return RequestError(code, fields[0], f"{message}; loosen {' or '.join(fields)}")


def _padded(outputs: list[Output], pad_id: int) -> np.ndarray:
    """Return the outputs' token ids as one array, padded on the right."""
    longest = max((len(output.token_ids) for output in outputs), default=0)
    array = np.full((len(outputs), longest), pad_id, np.int32)
    for row, output in zip(array, outputs, strict=True):
        row[: len(output.token_ids)] = output.token_ids
    return array
