"""Transcribes a recording of any length: it is cut at pauses, and the parts run side by side."""

import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tokenloom.engine.errors import RequestError
from tokenloom.engine.frames import Floats
from tokenloom.engine.media.sounds import cuts
from tokenloom.engine.media.speech import Speech
from tokenloom.engine.request import Request
from tokenloom.engine.results import Result
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.responses import failure_of

_AT_ONCE = 16  # parts, so that a long recording leaves room for others
_SILENT = 1e-4  # below this the model would make words up
_SHORTEST_SECONDS = 4  # no speech in so little fills the context, so the model is in a loop
_OF_EVERY_REQUEST = ("priority", "timeout", "cache_salt", "client_id")


@dataclass
class Part:
    start: int  # in samples, as is the next
    end: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None

    @property
    def size(self) -> int:
        return self.end - self.start


def parts_of(samples: Floats, whole: Part, rate: int, longest: int) -> list[Part]:
    """Those that are not silent."""
    bounds = [whole.start + at for at in cuts(samples[whole.start : whole.end], rate, longest)]
    return [Part(*ends) for ends in pairwise(bounds) if abs(samples[slice(*ends)]).max() > _SILENT]


class Transcriber:
    """`fields` are those of each part's request."""

    def __init__(
        self, engine: EngineClient, speech: Speech, samples: Floats, fields: dict[str, Any]
    ) -> None:
        self._engine, self._speech, self._samples, self._fields = engine, speech, samples, fields

    async def language(self, parts: list[Part]) -> int:
        """The likeliest at the start."""
        known = list(self._speech.languages)
        if not (parts and len(known) > 1):
            return self._speech.language("en")
        start = [self._speech.token("startoftranscript")]
        (result,) = await self._probe(parts[:1], start, max_tokens=1, allowed_token_ids=known)
        return result.outputs[0].token_ids[0]

    async def silences(self, parts: list[Part]) -> list[float]:
        """The model's log-probability that each holds no speech."""
        token = self._speech.token
        prompt = [token("startoftranscript"), token("nospeech", "nocaptions")]
        results = await self._probe(parts, prompt, max_tokens=0, prompt_logprobs=0)
        return [(result.prompt_logprobs or [])[1] or 0.0 for result in results]

    async def whole(self, parts: list[Part], opening: list[int]) -> list[Part]:
        """What the model leaves over of a part, or cannot fit into its context, goes again."""
        done = []
        while parts:
            async for _ in self.deltas(parts, opening):
                pass
            again = []
            for part in parts:
                if self.overflowed(part):
                    again += parts_of(self._samples, part, self._speech.rate, part.size * 2 // 3)
                else:
                    done.append(part)
                    again += self._split_off_the_rest(part)
            parts = again
        return sorted(done, key=lambda part: part.start)

    def _split_off_the_rest(self, part: Part) -> list[Part]:
        count, samples = self._speech.unfinished(part.tokens) or (0, 0)
        if part.finish_reason != "stop" or not 0 < samples < part.size - self._speech.rate // 10:
            return []
        rest = Part(part.start + samples, part.end)
        part.tokens, part.end = part.tokens[:count], rest.start
        return parts_of(self._samples, rest, self._speech.rate, rest.size)

    def overflowed(self, part: Part) -> bool:
        is_long = part.size > _SHORTEST_SECONDS * self._speech.rate
        return part.finish_reason == "length" and is_long and "max_tokens" not in self._fields

    async def deltas(self, parts: list[Part], opening: list[int]) -> AsyncGenerator[str, None]:
        """Fills the parts in, and gives their text in order, as it comes."""
        head = told = 0
        async with aclosing(self._run(parts, opening, self._fields, streamed=True)) as results:
            async for index, result in results:
                part, (output,) = parts[index], result.outputs
                part.tokens += output.token_ids
                part.logprobs += output.logprobs or ()
                part.text, part.finish_reason = part.text + output.text, output.finish_reason
                while head < len(parts):
                    yield parts[head].text[told:]
                    if parts[head].finish_reason is None:
                        told = len(parts[head].text)
                        break
                    head, told = head + 1, 0

    async def _probe(self, parts: list[Part], prompt: list[int], **fields: Any) -> list[Result]:
        shared = {k: v for k, v in self._fields.items() if k in _OF_EVERY_REQUEST}
        results = self._run(parts, prompt, shared | fields | {"temperature": 0}, streamed=False)
        found = {index: result async for index, result in results}
        return [found[index] for index in range(len(parts))]

    async def _run(
        self, parts: Sequence[Part], prompt: list[int], fields: dict[str, Any], streamed: bool
    ) -> AsyncGenerator[tuple[int, Result], None]:
        for first in range(0, len(parts), _AT_ONCE):
            requests = [
                Request(prompt, media=[{"tensor": self._samples[part.start : part.end]}], **fields)
                for part in parts[first : first + _AT_ONCE]
            ]
            try:
                async with self._engine.run_all(requests, streamed) as results:
                    async for position, result in results:
                        if failure := failure_of(result):
                            raise failure
                        yield first + position, result
            except RequestError as error:
                message = re.sub(r"^prompt\[\d+\]: ", "", error.message)
                raise RequestError(error.code, error.field, message) from None
