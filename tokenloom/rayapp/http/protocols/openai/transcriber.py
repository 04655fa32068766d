"""Transcribes a recording of any length: it is cut at pauses, and the parts run side by side."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.messages import Floats
from tokenloom.engine.multimodal.audio import split_offsets
from tokenloom.engine.multimodal.whisper import WhisperProcessor
from tokenloom.engine.request import Request
from tokenloom.engine.results import Output, Result
from tokenloom.rayapp.http.protocols.openai.transcription_form import Transcription
from tokenloom.rayapp.http.streaming import raise_failure

_MAX_PARALLEL_PARTS = 16  # A long recording must leave room for other requests.
_SILENT = 1e-4  # In audio that is quieter than this, the model would make words up.
_SHORTEST_SECONDS = 4  # If a shorter part fills the context, the model is only repeating itself.
# The fields that also go to the requests that detect the language and silence.
_PROBE_FIELDS = ("priority", "warmup", "cache_salt", "client_id")
# The fields that apply to the transcription as a whole, and not to each part.
_WHOLE_CALL_FIELDS = ("request_id", "timeout", "truncate_prompt_tokens", "draft_tokens")


@dataclass
class Part:
    """A stretch of the recording that is one engine request, with its output so far."""

    start: int  # `start` and `end` count samples.
    end: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    tops: list[Any] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    hit_stop: bool = False  # One of the caller's stops ends the whole transcript.

    @property
    def size(self) -> int:
        return self.end - self.start

    def add(self, output: Output) -> None:
        self.tokens += output.token_ids
        self.logprobs += output.logprobs or ()
        self.tops += output.top_logprobs or ()
        self.text += output.text
        self.finish_reason, self.hit_stop = output.finish_reason, output.stop_reason is not None


class Transcriber:
    """Runs the engine requests of one transcription. `new_id` gives each its id.

    Call `split` and `prepare`, and then either `whole` or `deltas`.
    """

    def __init__(
        self,
        engine: AsyncLLM,
        speech: WhisperProcessor,
        samples: Floats,
        call: Transcription,
        new_id: Callable[[], str],
    ) -> None:
        self._engine, self._speech, self._samples = engine, speech, samples
        self._call, self._new_id = call, new_id
        self.seconds = len(samples) / speech.rate
        self._fields = {k: v for k, v in vars(call.request).items() if k not in _WHOLE_CALL_FIELDS}
        if call.format == "verbose_json":
            self._fields.setdefault("logprobs", 0)

    def split(self) -> list[Part]:
        """Cut the recording into parts that fit the model. This is slow, so run it on a thread."""
        whole, speech = Part(0, len(self._samples)), self._speech
        if not self._call.request.structured_outputs:
            return self._cut(whole, speech.window)
        if whole.size > speech.window:
            message = (
                f"structured_outputs cannot span parts, so it takes {speech.window / speech.rate:g}"
                f" s, and the recording has {self.seconds:g}; cut it"
            )
            raise RequestError("conflict", "structured_outputs", message)
        return [whole]  # Keep it even if it is silent, since no text would break the grammar.

    async def prepare(self, parts: list[Part]) -> None:
        """Settle the language, and the decoder prompt that each part starts with."""
        speech, call = self._speech, self._call
        language = speech.language(call.language) if call.language else await self._detect(parts)
        self.language = speech.languages[language][1]
        context = self._engine.input_processor.info.max_model_len
        kept = call.request.truncate_prompt_tokens
        self._decoder_prompt = speech.decoder_prompt(
            language, call.prompt, call.timed, context, kept
        )
        self._start = parts[0].start if parts else 0
        if call.timed:
            self._fields["logits_processor"] = speech.timestamp_rules(len(self._decoder_prompt))

    async def no_speech_logprobs(self, parts: list[Part]) -> list[float]:
        """Return the model's log-probability that each part holds no speech."""
        token = self._speech.token
        prompt = [token("startoftranscript"), token("nospeech", "nocaptions")]
        results = await self._probe(parts, prompt, max_tokens=0, prompt_logprobs=0)
        return [(result.prompt_logprobs or [])[1] or 0.0 for result in results]

    async def whole(self, parts: list[Part]) -> list[Part]:
        """Transcribe the parts, and return them in order.

        A part whose text overflows the context is cut again. The end of a part that the model left
        out is run again.
        """
        done: list[Part] = []
        while parts:
            async for _ in self.deltas(parts):
                pass
            if parts[-1].hit_stop:
                done = [part for part in done if part.start < parts[-1].start]
            again = []
            for part in parts:
                if self.overflowed(part):
                    again += self._cut(part, part.size * 2 // 3)
                else:
                    done.append(part)
                    again += self._split_off_the_rest(part) if self._call.timed else []
            parts = again
        return sorted(done, key=lambda part: part.start)

    def overflowed(self, part: Part) -> bool:
        """Return whether the context cut the part's text short, and shorter parts could help."""
        request, is_long = self._call.request, part.size > _SHORTEST_SECONDS * self._speech.rate
        if request.max_tokens is not None or request.ignore_eos or request.structured_outputs:
            return False
        return part.finish_reason == "length" and is_long

    async def deltas(self, parts: list[Part]) -> AsyncGenerator[str, None]:
        """Transcribe the parts, and yield their text in order.

        The parts after one that hit a stop are removed from the list.
        """
        head = sent = 0
        results = self._run(parts, self._request_for, streamed=True)
        async with aclosing(results):
            async for index, result in results:
                parts[index].add(*result.outputs)
                while head < len(parts):
                    yield (part := parts[head]).text[sent:]
                    if part.hit_stop:
                        del parts[head + 1 :]
                        return
                    if part.finish_reason is None:
                        sent = len(part.text)
                        break
                    head, sent = head + 1, 0

    def _request_for(self, part: Part) -> Request:
        drafts = self._call.request.draft_tokens if part.start == self._start else None
        return self._request(part, self._decoder_prompt, self._fields | {"draft_tokens": drafts})

    def _request(self, part: Part, prompt: list[int], fields: dict[str, Any]) -> Request:
        media = [{"tensor": self._samples[part.start : part.end]}]
        return Request(prompt, media=media, request_id=self._new_id(), **fields)

    def _cut(self, whole: Part, longest: int) -> list[Part]:
        """Cut a part at pauses into parts of at most `longest` samples, and drop silent ones."""
        samples = self._samples[whole.start : whole.end]
        return [
            Part(whole.start + start, whole.start + end)
            for start, end in pairwise(split_offsets(samples, self._speech.rate, longest))
            if abs(samples[start:end]).max() > _SILENT
        ]

    def _split_off_the_rest(self, part: Part) -> list[Part]:
        """Shorten a part to its last complete segment, and return the rest as new parts."""
        count, samples = self._speech.unfinished_segment(part.tokens) or (0, 0)
        if part.finish_reason != "stop" or not 0 < samples < part.size - self._speech.rate // 10:
            return []
        rest = Part(part.start + samples, part.end)
        part.tokens, part.end = part.tokens[:count], rest.start
        return self._cut(rest, rest.size)

    async def _detect(self, parts: list[Part]) -> int:
        """Return the token of the likeliest language at the start of the recording."""
        known = list(self._speech.languages)
        if not (parts and len(known) > 1):
            return self._speech.language("en")
        start = [self._speech.token("startoftranscript")]
        (result,) = await self._probe(parts[:1], start, max_tokens=1, allowed_token_ids=known)
        return result.outputs[0].token_ids[0]

    async def _probe(self, parts: list[Part], prompt: list[int], **fields: Any) -> list[Result]:
        """Run a short greedy request on each part."""
        fields |= {k: v for k, v in self._fields.items() if k in _PROBE_FIELDS}
        fields["temperature"] = 0
        results = self._run(parts, lambda part: self._request(part, prompt, fields), streamed=False)
        found = {index: result async for index, result in results}
        return [found[index] for index in range(len(parts))]

    async def _run(
        self, parts: list[Part], request_for: Callable[[Part], Request], streamed: bool
    ) -> AsyncGenerator[tuple[int, Result], None]:
        """Run a request for each part, a few at a time, and yield each result with its index."""
        count = _MAX_PARALLEL_PARTS
        if most := self._engine.client.max_live:  # Even an idle server would refuse more.
            count = min(count, most // self._call.request.beam_width or 1)
        for first in range(0, len(parts), count):
            requests = [request_for(part) for part in parts[first : first + count]]
            async with self._engine.run_all(requests, streamed) as results:
                async for position, result in results:
                    raise_failure(result)
                    yield first + position, result
