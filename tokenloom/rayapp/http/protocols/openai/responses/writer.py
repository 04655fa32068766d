"""Turns the engine's results into a response object of `/v1/responses`, and into its events."""

import re
import time
from contextlib import suppress
from typing import Any

import msgspec

from tokenloom.engine.errors import RequestError
from tokenloom.engine.results import Result, State
from tokenloom.rayapp.http.directory import FrontEnd
from tokenloom.rayapp.http.errors import ErrorFormat, status_of
from tokenloom.rayapp.http.generation import new_id, prompt_tokens
from tokenloom.rayapp.http.protocols.chat.requests import packed_reasoning
from tokenloom.rayapp.http.protocols.chat.writer import Block, BlockWriter, Kind
from tokenloom.rayapp.http.protocols.openai.responses.requests import ResponsesCall
from tokenloom.rayapp.http.serialization import Json, event, is_light

_ID_PREFIXES = {Kind.REASONING: "rs_", Kind.TEXT: "msg_", Kind.CALL: "fc_"}
# The names of the events that add to a block and that end it, without their `.delta` and `.done`.
_EVENT_STEMS = {
    Kind.REASONING: "response.reasoning_text",
    Kind.TEXT: "response.output_text",
    Kind.CALL: "response.function_call_arguments",
}
_LAST_NUMBER = re.compile(rb'"sequence_number":(\d+)}\n\n\Z')  # It is each event's last key.


class ResponsesErrors(ErrorFormat):
    """OpenAI's errors, but in a stream each is a numbered event like any other."""

    def event(self, error: RequestError, sent: bytes = b"") -> bytes:
        last = _LAST_NUMBER.search(sent[-64:])
        number = int(last[1]) + 1 if last else 0
        return event({"type": "error", **self.fields(error), "sequence_number": number}, named=True)

    def fields(self, error: RequestError) -> Json:
        """Return an event's fields: flat as in OpenAI's types, and nested, so its SDK raises."""
        nested = self.body(error, status_of(error))
        return {key: nested["error"][key] for key in ("code", "message", "param")} | nested


class ResponsesWriter(BlockWriter):
    """Writes each block of the reply as an output item."""

    errors: ResponsesErrors = ResponsesErrors()
    call: ResponsesCall

    def __init__(self, call: ResponsesCall, engine: FrontEnd) -> None:
        super().__init__(call, engine)
        self.head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
        }
        self._items: list[Json] = []  # those that are done
        self._item_id = ""  # of the open block
        self._sent = 0

    def is_long(self, result: Result) -> bool:
        if self.started and result.state is State.RUNNING:
            return False  # Only the first and last events repeat the request's tools.
        return super().is_long(result) or not is_light(self.call.settings)

    def response(self, result: Result) -> Json:
        aux, given = result.aux, prompt_tokens(result.aux)
        usage = {
            "input_tokens": given,
            "input_tokens_details": {"cached_tokens": aux.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": aux.output_tokens,
            "output_tokens_details": {"reasoning_tokens": aux.reasoning_tokens},
            "total_tokens": given + aux.output_tokens,
        }
        if result.outputs[0].finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage, completed_at=int(time.time()))

    def on_start(self, delta: Result | None) -> list[Json]:
        response = self._response("in_progress")
        kinds = "response.created", "response.in_progress"
        return [self._event(kind, response=response) for kind in kinds]

    def on_open(self, block: Block) -> list[Json]:
        prefix = "ctc_" if self._is_custom(block) else _ID_PREFIXES[block.kind]
        self._item_id = f"{prefix}{self.head['id'][-24:]}{block.index:02x}"
        item = self._item(block, "in_progress")
        events = [self._event("response.output_item.added", output_index=block.index, item=item)]
        if block.kind is not Kind.CALL:
            events.append(self._in_item(block, "response.content_part.added", part=_part(block)))
        return events

    def on_text(self, block: Block, text: str) -> list[Json]:
        return [] if self._is_custom(block) else [self._text_event(block, "delta", delta=text)]

    def on_close(self, block: Block) -> list[Json]:
        if self._is_custom(block):  # Only whole arguments show what the input is.
            stem, text = "response.custom_tool_call_input", _custom_input(block)
            events = [
                self._in_item(block, f"{stem}.delta", delta=text),
                self._in_item(block, f"{stem}.done", input=text),
            ]
        elif block.kind is Kind.CALL:
            events = [self._text_event(block, "done", arguments=block.text)]
        else:
            events = [
                self._text_event(block, "done", text=block.text),
                self._in_item(block, "response.content_part.done", part=_part(block)),
            ]
        item = self._item(block, "incomplete" if block.cut_short else "completed")
        self._items.append(item)
        done = self._event("response.output_item.done", output_index=block.index, item=item)
        return [*events, done]

    def on_end(self, delta: Result) -> list[Json]:
        response = self.response(delta)
        return [self._event(f"response.{response['status']}", response=response)]

    def failure_events(self, error: RequestError) -> list[Json]:
        """Return both of the API's forms of a failure, since each client waits for one of them."""
        events = [] if self.started else self.on_start(None)
        events.append(self._event("error", **self.errors.fields(error)))
        code = "invalid_prompt" if status_of(error) == 400 else "server_error"
        failed = self._response("failed", error={"code": code, "message": error.message})
        return [*events, self._event("response.failed", response=failed)]

    def _response(self, status: str, **fields: Any) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id"))
        own = {"status": status, "output": [*self._items], "store": False}
        return self.head | own | self.call.settings | unset | fields

    def _item(self, block: Block, status: str) -> Json:
        """Return the output item for the open block, with the text that it has so far."""
        item, done = {"id": self._item_id, "status": status}, status != "in_progress"
        if block.kind is Kind.CALL:
            name = self.call.namespaced.get(block.name, {"name": block.name})
            item |= {"call_id": block.call_id, **name}
            if self._is_custom(block):
                return {"type": "custom_tool_call", **item, "input": _custom_input(block)}
            return {"type": "function_call", **item, "arguments": block.text}
        content = [_part(block)] if done else []
        if block.kind is Kind.TEXT:
            return {"type": "message", **item, "role": "assistant", "content": content}
        packed = done and self.call.packs_reasoning
        extra = {"encrypted_content": packed_reasoning(block.text)} if packed else {}
        return {"type": "reasoning", **item, "summary": [], "content": content, **extra}

    def _is_custom(self, block: Block) -> bool:
        return block.name in self.call.custom

    def _text_event(self, block: Block, ending: str, **fields: Any) -> Json:
        if block.kind is Kind.TEXT:
            fields["logprobs"] = []
        return self._in_item(block, f"{_EVENT_STEMS[block.kind]}.{ending}", **fields)

    def _in_item(self, block: Block, kind: str, **fields: Any) -> Json:
        if block.kind is not Kind.CALL:
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id, output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sent += 1
        return {"type": kind, **fields, "sequence_number": self._sent - 1}


def _custom_input(block: Block) -> str:
    """Return the one text in a call's arguments, whatever the model has named it.

    Other arguments, such as those that were cut short, are given as they were written. The client
    then reports a bad input to the model, and does not run half a command.
    """
    with suppress(ValueError, msgspec.DecodeError):
        (text,) = msgspec.json.decode(block.text, type=dict[str, str]).values()
        return text
    return block.text


def _part(block: Block) -> Json:
    if block.kind is Kind.REASONING:
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
