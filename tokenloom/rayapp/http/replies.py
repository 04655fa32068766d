"""From `Result`s to OpenAI's reply bodies. One object writes one reply, whole or in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from tokenloom.engine.results import Aux, Output, Result
from tokenloom.rayapp.http.engine import EngineClient
from tokenloom.rayapp.http.parsing import Call

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, call: Call, engine: EngineClient) -> None:
        self._call, self._token_bytes = call, engine.token_bytes
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if call.stream else self.whole_object,
            "created": int(time.time()),
            "model": engine.model_name,
        }

    def whole(self, result: Result) -> Json:
        return {**self._body(result, result.outputs), "usage": _usage(result.aux)}

    def chunks(self, delta: Result) -> list[Json]:
        """A choice a chunk, as clients expect."""
        return [self._body(delta, [output]) for output in delta.outputs]

    def usage_chunk(self, aux: Aux) -> Json:
        return {**self._head, "choices": [], "usage": _usage(aux)}

    def _body(self, result: Result, outputs: list[Output]) -> Json:
        body = {**self._head, "choices": [self._choice(output) for output in outputs]}
        if self._call.return_token_ids and result.prompt_token_ids:
            body["prompt_token_ids"] = result.prompt_token_ids
        return body

    def _choice(self, output: Output) -> Json:
        choice = {
            "index": output.index,
            **self._content(output),
            "logprobs": None if output.logprobs is None else self._logprobs(output),
            "finish_reason": output.finish_reason,
        }
        if output.stop_reason is not None:
            choice["stop_reason"] = output.stop_reason
        if self._call.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _name(self, token: int) -> str:
        raw = self._token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    @abstractmethod
    def _content(self, output: Output) -> Json: ...

    @abstractmethod
    def _logprobs(self, output: Output) -> Json: ...


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: Call, engine: EngineClient) -> None:
        super().__init__(call, engine)
        start = len(call.request.prompt) if isinstance(call.request.prompt, str) else 0
        self._offsets: dict[int, int] = defaultdict(lambda: start)  # by choice

    def _content(self, output: Output) -> Json:
        return {"text": output.text}

    def _logprobs(self, output: Output) -> Json:
        offsets = []
        for token in output.token_ids:
            offsets.append(self._offsets[output.index])
            characters = sum(byte & 0xC0 != 0x80 for byte in self._token_bytes(token))
            self._offsets[output.index] += characters
        return {
            "tokens": [self._name(token) for token in output.token_ids],
            "token_logprobs": output.logprobs,
            "top_logprobs": [
                {self._name(id_): value for id_, value in (top | {token: logprob}).items()}
                for token, logprob, top in _by_token(output)
            ],
            "text_offset": offsets,
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: Call, engine: EngineClient) -> None:
        super().__init__(call, engine)
        self._begun: set[int] = set()

    def _content(self, output: Output) -> Json:
        role = {} if output.index in self._begun else {"role": "assistant"}
        self._begun.add(output.index)
        return {"delta" if self._call.stream else "message": {**role, "content": output.text}}

    def _logprobs(self, output: Output) -> Json:
        return {
            "content": [
                {
                    **self._entry(token, logprob),
                    "top_logprobs": [self._entry(*pair) for pair in top.items()],
                }
                for token, logprob, top in _by_token(output)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._name(token),
            "logprob": logprob,
            "bytes": list(self._token_bytes(token)),
        }


def _by_token(output: Output) -> list[tuple[int, float, dict[int, float]]]:
    return list(
        zip(output.token_ids, output.logprobs or [], output.top_logprobs or [], strict=True)
    )


def _usage(aux: Aux) -> Json:
    return {
        "prompt_tokens": aux.input_tokens,
        "completion_tokens": aux.output_tokens,
        "total_tokens": aux.input_tokens + aux.output_tokens,
        "prompt_tokens_details": {"cached_tokens": aux.cached_tokens},
    }
