"""What the Responses and Messages APIs share: a chat that comes, and a reply that goes, in blocks.

`ChatBuilder` collects a protocol's items or content blocks into the engine's messages and tools.
`BlockWriter` cuts the engine's output into blocks of reasoning, text and tool calls, each of which
opens, grows and closes before the next.
"""

import base64
import enum
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, defstruct

from tokenloom.engine.errors import RequestError, invalid, quoted, unknown_name
from tokenloom.engine.request import Trait, fields_with, unknown_field
from tokenloom.engine.results import Output, Result, State, ToolCall
from tokenloom.engine.validation import checked_text, known_entries
from tokenloom.rayapp.http.directory import FrontEnd
from tokenloom.rayapp.http.generation import ApiRequest, ResponseWriter
from tokenloom.rayapp.http.routing import Body, ModelChoice
from tokenloom.rayapp.http.serialization import Json

# The engine's fields that a protocol fills itself, or whose results have no place in its reply.
_NOT_PASSED_ON = (
    "prompt", "messages", "tools", "tool_choice", "n", "logprobs", "logprobs_mode",
    "prompt_logprobs", "returns", "pooling", "echo", "pad_id", "keep_cache",
)  # fmt: skip
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "function")
_PACKED = "tokenloom:"


def chat_body(no_effect: Iterable[str], refused: Iterable[str]) -> Any:
    """Return the base for a body's type, with the fields that `check_fields` drops or refuses."""
    notes = dict.fromkeys(no_effect, "Has no effect.") | dict.fromkeys(refused, "Refused if set.")
    fields = [(name, Annotated[Any, Meta(description=note)], None) for name, note in notes.items()]
    engines = tuple(name for name in fields_with(Trait.NONE) if name not in _NOT_PASSED_ON)
    namespace = {"request_fields": engines}
    return defstruct("ChatBody", fields, bases=(ModelChoice,), namespace=namespace)


def check_fields(
    body: Json, kind: type[Body], no_effect: Iterable[str], refused: Mapping[str, str]
) -> None:
    """Refuse the fields that `kind` does not declare, and drop those that have no effect.

    A field in `refused` is dropped too if it asks for nothing. Otherwise the error has its way out.
    """
    for name in body.keys() - (known := kind.field_names()):
        raise RequestError(
            "unknown_field", unknown_field(name).field, unknown_name("field", name, known)
        )
    for name in no_effect:
        body.pop(name, None)
    for name, way_out in refused.items():
        if value := body.pop(name, None):
            raise unsupported(name, value, way_out)


def set_field(body: Json, name: str, value: Any, origin: str, names: dict[str, str]) -> None:
    """Set an engine's field from the protocol's field `origin`, and record that in `names`."""
    if value is None:
        return
    if body.setdefault(name, value) != value:
        raise RequestError("conflict", origin, f"{origin} and {name} differ: give only one")
    names[name] = origin


def as_object(field: str, value: Any) -> Json:
    """Check for an object, and return it without its nulls. Clients may add keys of their own."""
    if not isinstance(value, dict):
        raise invalid(field, value, "an object")
    return {key: entry for key, entry in value.items() if entry is not None}


def objects_in(field: str, value: Any) -> Iterator[tuple[str, Json]]:
    """Check for a list of objects, and yield each with its name for errors."""
    if not isinstance(value, list):
        raise invalid(field, value, "a list")
    for at, entry in enumerate(value):
        yield (name := f"{field}[{at}]"), as_object(name, entry)


def check_message_keys(field: str, message: Json) -> None:
    """Refuse a key whose loss would change the prompt: a misspelt one, or a chat completion's."""
    known_entries(field, message, ("role", "content"), ("tool_calls", "function_call"))


def check_tool_keys(field: str, tool: Json, schema_key: str) -> None:
    """Refuse a misspelt key, or a schema that is under another protocol's key."""
    elsewhere = () if schema_key in tool else _SCHEMA_KEYS
    known_entries(field, tool, ("name", "description", schema_key, "strict"), elsewhere)


def text_at(field: str, entries: Mapping[str, Any], key: str, default: str | None = None) -> str:
    """Return an object's text under `key`, which is required unless it has a default."""
    return checked_text(f"{field}.{key}", entries.get(key, default))


def unsupported(field: str, value: Any, way_out: str) -> RequestError:
    return RequestError(
        "unsupported", field, f"{field} {quoted(value)} is not supported; {way_out}"
    )


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: Any = "auto") -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def packed_reasoning(text: str) -> str:
    """Encode reasoning for a field that clients send back unread. This does not encrypt it."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpacked_reasoning(packed: Any) -> str:
    """Undo `packed_reasoning`. What another provider has written there holds no text for us."""
    if isinstance(packed, str) and packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""


@dataclass
class _Turn:
    role: str
    parts: list[Json] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Json:
        is_one_text = len(self.parts) == 1 and "text" in self.parts[0]
        content = self.parts[0]["text"] if is_one_text else self.parts or ""
        extras = {
            "reasoning": "\n".join(self.reasoning),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        return {"role": self.role, "content": content} | {k: v for k, v in extras.items() if v}


class ChatBuilder:
    """Builds `messages` and `tools`. Each method's `origin` is the client's name for the piece."""

    def __init__(self, field: str) -> None:
        """`field` is the client's name for the chat as a whole."""
        self.names = {"messages": field}  # for `ApiRequest.names`
        self._turns: list[_Turn] = []
        self._tools: list[Json] = []

    def add(self, origin: str, role: str, parts: list[Json]) -> None:
        """Add content. It joins the last turn if that has the same role."""
        self._turn(origin, role).parts += [part for part in parts if part.get("text") != ""]

    def add_reasoning(self, origin: str, text: str) -> None:
        if text:
            self._turn(origin, "assistant").reasoning.append(text)

    def add_call(self, origin: str, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._turn(origin, "assistant").calls
        self.names[f"messages[{len(self._turns) - 1}].tool_calls[{len(calls)}]"] = origin
        function = {"name": name, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, origin: str, call_id: str, parts: list[Json]) -> None:
        turn = self._turn(origin, "tool")
        turn.parts, turn.call_id = parts, call_id

    def add_tool(self, origin: str, schema_key: str, **function: Any) -> None:
        """Add a function, whose `parameters` the client has under `schema_key`."""
        ours = f"tools[{len(self._tools)}]"
        self.names[ours] = origin
        self.names[f"{ours}.function.parameters"] = f"{origin}.{schema_key}"
        for key in "name", "description", "strict":
            self.names[f"{ours}.function.{key}"] = f"{origin}.{key}"
        # A template prints the whole function, so it has only what the model should read.
        given = {key: value for key, value in function.items() if value not in (None, False, "")}
        self._tools.append({"type": "function", "function": given})

    def fields(self) -> Json:
        """Return the chat as fields of a `Request`."""
        if not self._turns:
            raise invalid(self.names["messages"], [], "at least one message")
        return {"messages": [turn.message() for turn in self._turns], "tools": self._tools or None}

    def _turn(self, origin: str, role: str) -> _Turn:
        if role == "tool" or not self._turns or self._turns[-1].role != role:
            self.names[f"messages[{len(self._turns)}]"] = origin
            self._turns.append(_Turn(role))
        return self._turns[-1]


def named_tool(name: str) -> Json:
    """Return a function as the engine's `tool_choice` names it."""
    return {"type": "function", "function": {"name": name}}


class Kind(enum.Enum):
    """What a block of a reply holds."""

    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass
class Block:
    """One stretch of a reply. The text of a call is its arguments, as JSON."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False  # The output reached its limit inside this block.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ResponseWriter):
    """Writes a reply as a sequence of blocks. A subclass gives the events of each transition.

    A whole response is built from the same events, as a stream with a single result.
    """

    names_events = True

    def __init__(self, call: ApiRequest, engine: FrontEnd) -> None:
        super().__init__(call, engine)
        self.blocks: list[Block] = []
        self.started = False

    def whole(self, result: Result) -> Json:
        self.events(result)
        return self.response(result)

    def events(self, delta: Result) -> list[Json]:
        events = [] if self.started else self.on_start(delta)
        self.started = True
        (output,) = delta.outputs
        for kind, text, call in self._pieces(output):
            events += self._add(kind, text, call)
        if delta.state is State.RUNNING:
            return events
        answered = any(block.kind is not Kind.REASONING for block in self.blocks)
        if output.finish_reason == "stop" and not answered:
            events += self._add(Kind.TEXT, "")  # Clients take the answer's block for granted.
        for block in self.blocks[-1:]:
            block.cut_short = output.finish_reason == "length"
            events += self.on_close(block)
        return events + self.on_end(delta)

    def text_event(self, text: str, reasoning: str | None) -> bytes:
        events = self._add(Kind.REASONING, reasoning) if reasoning else []
        return self.encoded(events + self._add(Kind.TEXT, text) if text else events)

    @abstractmethod
    def response(self, result: Result) -> Json:
        """Return the whole response, once every block has closed."""

    @abstractmethod
    def on_start(self, delta: Result) -> list[Json]: ...

    @abstractmethod
    def on_open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def on_close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def on_end(self, delta: Result) -> list[Json]: ...

    def _pieces(self, output: Output) -> list[tuple[Kind, str, ToolCall | None]]:
        """List what is new in an output. A call is given only with the piece that begins it."""
        texts = (Kind.REASONING, output.reasoning), (Kind.TEXT, output.text)
        pieces: list[tuple[Kind, str, ToolCall | None]]
        pieces = [(kind, text, None) for kind, text in texts if text]
        for call in output.tool_calls or ():
            pieces.append((Kind.CALL, call.arguments, call if call.id else None))
        # An output does not say in which order these came, but the open block must go on first.
        return sorted(pieces, key=lambda piece: not self._continues(piece[0], piece[2]))

    def _continues(self, kind: Kind, call: ToolCall | None) -> bool:
        return call is None and bool(self.blocks) and self.blocks[-1].kind is kind

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> list[Json]:
        events: list[Json] = []
        if not self._continues(kind, call):
            events += self.on_close(self.blocks[-1]) if self.blocks else ()
            self.blocks.append(block := Block(kind, len(self.blocks)))
            if call:
                block.call_id, block.name = call.id or "", call.name or ""
            events += self.on_open(block)
        if text:
            self.blocks[-1].pieces.append(text)
            events += self.on_text(self.blocks[-1], text)
        return events
