"""The reasoning and tool-call parser: splits a chat reply into reasoning, content and calls.

One parser serves every format, and whole and streamed replies alike. What it cannot read as a call
stays in the content, so no text is lost.
"""

import enum
import json
import re
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from tokenloom.engine.request import Request
from tokenloom.engine.results import ToolCall
from tokenloom.engine.text.parsing.arguments import arguments_begin, read_arguments
from tokenloom.engine.text.parsing.cursor import SPACES, Emit, Parsing, TextCursor
from tokenloom.engine.text.parsing.formats import NAME, Headers, ReasoningFormat
from tokenloom.engine.text.parsing.tool_calls import NAME_CHARACTER, ToolUse

_LINE_BREAKS = re.compile(r"\n*")
_RECIPIENT = re.compile(rf"\bto=({NAME_CHARACTER}+)")
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_CALL_KEYS = ('"name"', '"type"', '"id"', *_ARGUMENT_KEYS)
FENCES = ("```json", "```")


class Reasoning(enum.Enum):
    """How a reply begins."""

    OPTIONAL = enum.auto()  # The model opens its reasoning, or answers at once.
    ALWAYS = enum.auto()  # The model reasons from the start, whether or not it opens the block.
    OPEN = enum.auto()  # The prompt has opened the reasoning.
    OVER = enum.auto()  # The prompt has closed it, or has begun the answer.


@dataclass(frozen=True)
class OutputFormat:
    """What a chat reply may hold besides its content. Its grammar and its parser follow this."""

    reasoning: ReasoningFormat | None
    start: Reasoning
    tools: ToolUse | None

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The texts that the parser must see, even if they are special tokens."""
        of_tools = self.tools.format.markers if self.tools else ()
        return (*self.reasoning.markers, *of_tools) if self.reasoning else of_tools


def output_format_for(
    request: Request,
    prompt_end: str,
    reasoning: ReasoningFormat | None,
    always_reasons: bool,
    tools: ToolUse | None,
) -> OutputFormat | None:
    """Return the format of the reply to a rendered chat, or None if it is plain content."""
    reasoning = (tools and tools.format.reasoning) or reasoning
    start = _start(request, prompt_end, reasoning, always_reasons) if reasoning else Reasoning.OVER
    if start is Reasoning.OVER and not (reasoning and reasoning.headers):
        reasoning = None
    if tools is not None:
        return OutputFormat(reasoning, start, tools)
    return _without_tools(reasoning, start) if reasoning else None


@cache
def _without_tools(reasoning: ReasoningFormat, start: Reasoning) -> OutputFormat:
    return OutputFormat(reasoning, start, None)


def _start(request: Request, prompt_end: str, form: ReasoningFormat, always: bool) -> Reasoning:
    prompt_end = prompt_end.rstrip()
    if request.continue_final_message and request.messages:
        begun = request.messages[-1]["content"]
        if not isinstance(begun, str):  # It is in parts, because it has media.
            begun = "".join(part.get("text", "") for part in begun)
        if begun.strip() or form.headers:
            is_open = begun.rfind(form.opening) > begun.rfind(form.closing)
            return Reasoning.OPEN if is_open else Reasoning.OVER
    if prompt_end.endswith((form.opening + form.label).rstrip()):
        return Reasoning.OPEN
    # This is how templates turn reasoning off.
    if prompt_end.endswith(form.headers.answer if form.headers else form.closing):
        return Reasoning.OVER
    return Reasoning.ALWAYS if always else Reasoning.OPTIONAL


@dataclass
class _CallDelta:
    """What has been parsed of one tool call since the last `feed`."""

    id: str | None = None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)


class OutputParser:
    """Parses one reply incrementally into content, reasoning and tool calls.

    A call is emitted once a known name and the start of its arguments have been read. Until then
    its text is held back, and it becomes content if it turns out not to be a call.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self.reasoned = False  # The reply has opened its reasoning.
        self.is_plain = False  # All that is left of the reply is content, and nothing is held back.
        self._format, self._cursor = output_format, TextCursor(output_format.markers)
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._deltas: dict[int, _CallDelta] = {}  # by the call's index
        self._held_spaces = ""  # Whitespace next to a call is not content.
        self._has_content = False
        self._calls_start: int | None = None  # where calls began that no content has followed
        self._call_count = 0  # This includes the calls that parallel_tool_calls=False drops.
        self._call_kept = self._call_complete = False  # Both describe the last call.
        self._parsing = self._parse_reply()

    @property
    def made_calls(self) -> bool:
        """Whether the reply has a tool call, and the last call's arguments are complete."""
        return self._call_complete

    def feed(self, text: str, last: bool) -> tuple[str, str | None, list[ToolCall] | None]:
        """Parse more text, and return the new content, reasoning and call deltas.

        With `last`, nothing is held back.
        """
        self._cursor.append(text, last)
        next(self._parsing, None)
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        calls = [
            ToolCall(index, delta.id, delta.name, "".join(delta.arguments))
            for index, delta in self._deltas.items()
        ]
        self._content.clear()
        self._reasoning.clear()
        self._deltas.clear()
        return content, reasoning or None, calls or None

    def _parse_reply(self) -> Parsing[None]:
        reasoning, tools = self._format.reasoning, self._format.tools
        if reasoning and reasoning.headers:
            yield from self._parse_messages(reasoning, reasoning.headers)
        else:
            if reasoning:
                yield from self._parse_reasoning(reasoning)
            if tools and tools.bare:
                yield from self._parse_bare_calls(tools)
            self.is_plain = tools is None
            yield from self._parse_content(())
        if self._calls_start is None:
            self._content.append(self._held_spaces)

    def _parse_reasoning(self, form: ReasoningFormat) -> Parsing[None]:
        cursor, tools = self._cursor, self._format.tools
        if (yield from cursor.accept(form.opening)):
            cursor.take(len((yield from cursor.starts_with(form.label, form.label.rstrip()))))
        elif self._format.start is Reasoning.OPTIONAL:
            return
        self.reasoned = True
        triggers = tools.format.triggers if tools and not tools.enforced else ()
        end = yield from cursor.until((form.closing, *triggers), self._reasoning.append)
        start, held = cursor.position, list[str]()
        if end in triggers:
            yield from cursor.until((form.closing,), held.append)
        cursor.take(len(form.closing))
        # Models put their calls before the end of their reasoning, or never end it. Such calls are
        # made only if the reply has nothing after them, since otherwise they were mere ideas.
        if held and (yield from cursor.at_end()):
            text = "".join(held)
            if (calls_start := self._start_of_last_calls(text)) is not None:
                self._reasoning.append(text[:calls_start])
                cursor.rewind(start + calls_start)
                yield from self._parse_content((form.closing,))
                cursor.take(len(form.closing))
                return
        self._reasoning += held
        yield from cursor.run(_LINE_BREAKS)

    def _start_of_last_calls(self, text: str) -> int | None:
        """Return where the complete calls begin that a text ends with, if it ends with any."""
        trial = OutputParser(replace(self._format, reasoning=None))
        trial.feed(text, True)
        return trial._calls_start if trial.made_calls else None

    def _parse_messages(self, form: ReasoningFormat, headers: Headers) -> Parsing[None]:
        """Parse a reply that is a series of messages, each of which its header routes."""
        cursor, tools, start = self._cursor, self._format.tools, self._format.start
        begun = {Reasoning.OPEN: form.opening, Reasoning.OVER: headers.answer}.get(start)
        while begun or not (yield from cursor.at_end()):
            position = cursor.position
            header, begun = begun or (yield from self._parse_header(form, headers)), None
            recipient = _RECIPIENT.search(header) if headers.announce_calls else None
            has_body = header.endswith(headers.body) or (yield from cursor.peek("{"))
            if recipient and has_body and tools and (name := tools.resolve(recipient[1])):
                self._begin_call(tools, name, position)
                yield from self._parse_message_arguments(headers)
            elif not recipient and headers.reasoning.search(header):
                self._reasoning.append("\n" * self.reasoned)
                self.reasoned = True
                yield from cursor.until(headers.boundaries, self._reasoning.append)
            else:
                if self._has_content and not (yield from cursor.at_end()):
                    self._held_spaces += "\n"
                if recipient and recipient[1] not in ("user", "assistant"):
                    self._emit_content(f"{recipient[0]} ")
                yield from self._parse_content(headers.boundaries)
            yield from cursor.accept(*headers.ends)

    def _parse_header(self, form: ReasoningFormat, headers: Headers) -> Parsing[str]:
        """Read a message's header. The model may leave out its end, or all of it."""
        cursor, pieces = self._cursor, list[str]()
        start = cursor.position
        if not (yield from cursor.peek("to=", *form.markers)):
            return ""
        end = yield from cursor.until((headers.body, *headers.ends, "{"), pieces.append)
        if end == headers.body:
            return "".join(pieces) + cursor.take(len(end))
        words = headers.words.match("".join(pieces))
        cursor.rewind(start)
        return cursor.take(words.end() if words else 0)

    def _parse_message_arguments(self, headers: Headers) -> Parsing[None]:
        """Read the body of a message to a function. All of it is the arguments, valid or not."""
        cursor = self._cursor
        if (yield from cursor.peek("{")):
            closed = yield from cursor.json_value(self._emit_arguments)
            self._call_complete |= closed and self._call_kept
            yield from cursor.run(SPACES)
        yield from cursor.until(headers.boundaries, self._emit_arguments)

    def _parse_content(self, ends: tuple[str, ...]) -> Parsing[None]:
        """Parse content and the calls in it, up to any of `ends` or the end of the reply."""
        cursor, tools = self._cursor, self._format.tools
        emit: Emit = self._content.append if self.is_plain else self._emit_content
        markers = (*ends, *tools.format.triggers) if tools else ends
        while (marker := (yield from cursor.until(markers, emit))) and marker not in ends:
            if not (tools and (yield from self._parse_calls(tools))):
                emit(cursor.take(len(marker)))

    def _parse_bare_calls(self, tools: ToolUse) -> Parsing[None]:
        """Parse JSON calls that begin the content with no trigger, perhaps in a code block."""
        cursor, start = self._cursor, self._cursor.position
        fence = yield from cursor.accept(*FENCES)
        if not (yield from self._parse_json_calls(tools, start)):
            cursor.rewind(start)
        elif fence:
            yield from cursor.accept("```")

    def _parse_calls(self, tools: ToolUse) -> Parsing[bool]:
        """Parse the calls at a trigger, and return whether there were any.

        Models of every family slip into JSON, so that is taken in place of their own form.
        """
        cursor, form, before = self._cursor, tools.format, self._call_count
        start = cursor.position
        yield from cursor.accept(form.triggers[0])
        if not (yield from self._parse_json_calls(tools, start)):
            while (yield from self._parse_named_call(tools, start)):
                pass
        if self._call_count == before:
            cursor.rewind(start)
            return False
        yield from cursor.expect(form.closing)
        return True

    def _parse_named_call(self, tools: ToolUse, start: int) -> Parsing[bool]:
        """Parse a call that has a head before its arguments, and return whether there was one."""
        cursor, form, position = self._cursor, tools.format, self._cursor.position
        for head in form.named_heads:
            found = yield from cursor.expect(head)
            name = found and tools.resolve(found[NAME])
            if name and (yield from arguments_begin(cursor, form)):
                self._begin_call(tools, name, start)
                types = partial(tools.alternatives, name)
                closed = yield from read_arguments(cursor, form, types, self._emit_arguments)
                self._call_complete |= closed and self._call_kept
                yield from cursor.expect(form.tail)
                return True
            cursor.rewind(position)
        return False

    def _parse_json_calls(self, tools: ToolUse, start: int) -> Parsing[bool]:
        """Parse calls that are JSON objects, perhaps in a list. Return whether there were any."""
        cursor, before, end = self._cursor, self._call_count, self._cursor.position
        listed = yield from cursor.accept("[")
        while (yield from self._parse_json_call(tools, start)):
            end = cursor.position
            yield from cursor.accept(",", ";")
        cursor.rewind(end)
        if listed and self._call_count > before:
            yield from cursor.accept("]")
        return self._call_count > before

    def _parse_json_call(self, tools: ToolUse, start: int) -> Parsing[bool]:
        """Parse a call that is a JSON object, and return whether there was one."""
        cursor, name, arguments = self._cursor, None, None
        separator = yield from cursor.accept("{")
        while separator in ("{", ","):
            key = yield from cursor.accept(*_CALL_KEYS)
            if not (key and (yield from cursor.accept(":"))):
                return False
            first = yield from cursor.peek("{", '"', "null")
            if first == "{" and key in _ARGUMENT_KEYS and name:
                yield from self._stream_json_call(tools, name, start)
                return True
            if first == "null":
                yield from cursor.accept(first)
            elif not first or (value := (yield from self._parse_value())) is None:
                return False
            elif key in _ARGUMENT_KEYS:
                arguments = value
            elif key == '"name"' and not (name := tools.resolve(value)):
                return False
            separator = yield from cursor.accept(",", "}")
        # A grammar gives every call its arguments, so there a name alone is part of an answer.
        if not (separator and name) or (arguments is None and tools.enforced):
            return False
        self._begin_call(tools, name, start)
        self._emit_arguments("{}" if arguments is None else arguments)
        self._call_complete |= self._call_kept
        return True

    def _stream_json_call(self, tools: ToolUse, name: str, start: int) -> Parsing[None]:
        """Begin a call, emit its arguments as they arrive, and read the rest of its object."""
        cursor = self._cursor
        self._begin_call(tools, name, start)
        closed = yield from cursor.json_value(self._emit_arguments)
        self._call_complete |= closed and self._call_kept
        end = cursor.position
        while (yield from cursor.accept(",")):
            key = yield from cursor.accept('"id"', '"type"')
            has_key = key and (yield from cursor.accept(":"))
            if not (has_key and (yield from cursor.peek('"')) and (yield from self._parse_value())):
                cursor.rewind(end)
                return
            end = cursor.position
        yield from cursor.accept("}")

    def _parse_value(self) -> Parsing[str | None]:
        """Read a JSON value. Return a string's content, an object's text, or None if invalid."""
        pieces: list[str] = []
        yield from self._cursor.json_value(pieces.append)
        try:
            value = json.loads(text := "".join(pieces))
            # Encoding raises a ValueError for a lone surrogate.
            return value.encode().decode() if isinstance(value, str) else text
        except (ValueError, RecursionError):
            return None

    def _begin_call(self, tools: ToolUse, name: str, start: int) -> None:
        self._held_spaces = ""
        self._calls_start = start if self._calls_start is None else self._calls_start
        self._call_kept = tools.parallel or not self._call_count
        if self._call_kept:
            self._deltas[self._call_count] = _CallDelta(tools.format.new_id(), name)
            self._call_complete = False
        self._call_count += 1

    def _emit_arguments(self, text: str) -> None:
        if text and self._call_kept:
            self._deltas.setdefault(self._call_count - 1, _CallDelta()).arguments.append(text)

    def _emit_content(self, text: str) -> None:
        if stripped := text.rstrip():
            self._content += self._held_spaces, stripped
            self._held_spaces, self._calls_start, self._has_content = "", None, True
        self._held_spaces += text[len(stripped) :]
