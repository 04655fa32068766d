"""Reads a tool call's arguments in the model's syntax, and emits them as JSON as they arrive.

Each reader returns whether the arguments were complete. If they were not, neither is the JSON, so
that no client takes half a command for a whole one.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from tokenloom.engine.text.parsing.cursor import Emit, Parsing, TextCursor
from tokenloom.engine.text.parsing.formats import (
    GEMMA_QUOTE,
    IS_STRING,
    KEY,
    Syntax,
    Tags,
    ToolFormat,
)
from tokenloom.engine.text.parsing.schemas import Schema, type_of

Types = Callable[[str], list[Schema]]  # gives what the schema allows for an argument, by its name
# What a value of each type, other than a string, can begin with.
_STARTS = {
    "number": tuple("-0123456789"),
    "integer": tuple("-0123456789"),
    "boolean": ("true", "false", "True", "False"),
    "null": ("null", "None"),
    "array": ("[",),
    "object": ("{",),
}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY = re.compile(r"[^:{}<]*")
_BARE_VALUE = re.compile(r"[^,}\]<]*")


def arguments_begin(cursor: TextCursor, form: ToolFormat) -> Parsing[bool]:
    """Return whether a call's arguments come next. Read nothing."""
    if isinstance(form.arguments, Tags):
        return (yield from _tag_follows(cursor, form, form.arguments))
    return bool((yield from cursor.peek("{")))


def read_arguments(cursor: TextCursor, form: ToolFormat, types: Types, emit: Emit) -> Parsing[bool]:
    """Read a call's arguments, and return whether they were complete."""
    if isinstance(form.arguments, Tags):
        return (yield from _read_tags(cursor, form, form.arguments, types, emit))
    if form.arguments is Syntax.GEMMA:
        return (yield from _read_gemma(cursor, emit))
    return (yield from cursor.json_value(emit))


def _read_tags(
    cursor: TextCursor, form: ToolFormat, tags: Tags, types: Types, emit: Emit
) -> Parsing[bool]:
    emit("{")
    separator = ""
    unflagged = tags.key.replace(f' string="{IS_STRING}"', "")  # DeepSeek leaves it out at times.
    while found := (yield from cursor.expect(tags.key)) or (yield from cursor.expect(unflagged)):
        emit(f"{separator}{_quoted(found[KEY])}: ")
        separator = ", "
        if tags.key.endswith("\n"):
            cursor.take(len((yield from cursor.starts_with("\n", "\r\n"))))
        options = types(found[KEY])
        if IS_STRING in found:  # Where the model's word fits the schema, it decides.
            is_string = found[IS_STRING] == "true"
            options = [one for one in options if (one["type"] == "string") == is_string] or options
        if not (yield from _read_value(cursor, form, tags, options, emit)):
            return False
    if not (yield from cursor.peek(*_call_ends(form))):
        return False
    emit("}")
    return True


def _read_value(
    cursor: TextCursor, form: ToolFormat, tags: Tags, options: list[Schema], emit: Emit
) -> Parsing[bool]:
    """Read one tagged value. It streams once it can only be a string."""
    starts = [start for option in options for start in _STARTS.get(option["type"], ())]
    may_be_string = any(option["type"] == "string" for option in options)
    if not may_be_string or (yield from cursor.peek(*dict.fromkeys(starts))):
        pieces: list[str] = []
        closed = yield from _read_raw(cursor, form, tags, pieces.append)
        text = "".join(pieces)
        emit(_typed(text, options, tags) if closed else text)
        return closed
    emit('"')
    closed = yield from _read_raw(cursor, form, tags, lambda text: emit(_quoted(text)[1:-1]))
    emit('"' * closed)
    return closed


def _read_raw(cursor: TextCursor, form: ToolFormat, tags: Tags, emit: Emit) -> Parsing[bool]:
    """Emit a value's text, and read its end tag. The value may quote that tag in mid-text."""
    ends = (tags.end, tags.end.strip())
    while end := (yield from cursor.until((*ends, unclosed_end(form, tags)), emit)):
        if end not in ends:
            return True
        cursor.take(len(end))
        if (yield from _tag_follows(cursor, form, tags)) or (yield from cursor.at_end()):
            return True
        emit(end)
    return False


def unclosed_end(form: ToolFormat, tags: Tags) -> str:
    """Return the text that ends a call's last value if the model has left its end tag out."""
    return tags.gap + form.tail + form.closing


def _tag_follows(cursor: TextCursor, form: ToolFormat, tags: Tags) -> Parsing[bool]:
    """Return whether another argument or the end of the call comes next."""
    return bool((yield from cursor.peek(tags.key.partition(KEY)[0].rstrip('"'), *_call_ends(form))))


def _call_ends(form: ToolFormat) -> list[str]:
    return [text.strip() for text in (form.tail, form.closing) if text]


def _typed(text: str, options: list[Schema], tags: Tags) -> str:
    """Write a raw value as JSON: as a type that its schema allows, or else as a string."""
    strings = [option for option in options if option["type"] == "string"]
    if any(text in option.get("enum", ()) for option in strings):
        return _quoted(text)
    literal = text if strings else text.strip()
    if tags.python_literals or not strings:
        literal = _PYTHON_LITERALS.get(literal, literal)
    try:
        kind = type_of(_decoded(literal))
    except ValueError:
        return _quoted(text)
    kinds = {option["type"] for option in options}
    fits = kind in kinds or (kind == "integer" and "number" in kinds)
    is_padded = kind not in ("array", "object") and literal != literal.strip()
    return literal.strip() if not strings or (fits and not is_padded) else _quoted(text)


def _read_gemma(cursor: TextCursor, emit: Emit) -> Parsing[bool]:
    """Read an object in Gemma's syntax. JSON's own strings may stand in it too."""
    opened: list[str] = []
    comma, is_key = "", False  # A comma waits for the next value, since JSON has no trailing one.
    while True:
        token = yield from cursor.accept(GEMMA_QUOTE, "{", "[", "}", "]", ",", ":")
        if token == ",":
            comma, is_key = ", ", opened[-1] == "{"
            continue
        emit("" if token in ("}", "]") else comma)
        comma = ""
        if token in ("{", "["):
            opened.append(token)
            is_key = token == "{"
            emit(token)
        elif token in ("}", "]"):
            opened.pop()
            emit(token)
            if not opened:
                return True
        elif token == ":":
            is_key = False
            emit(": ")
        elif token == GEMMA_QUOTE:
            emit('"')
            if not (yield from cursor.until((token,), lambda text: emit(_quoted(text)[1:-1]))):
                return False
            cursor.take(len(token))
            emit('"')
        elif (yield from cursor.peek('"')):
            if not (yield from cursor.json_value(emit)):
                return False
        elif word := (yield from cursor.run(_BARE_KEY if is_key else _BARE_VALUE)).strip():
            emit(_quoted(word) if is_key else _bare_value(word))
        else:
            return False


def _bare_value(word: str) -> str:
    try:
        _decoded(literal := _PYTHON_LITERALS.get(word, word))
    except ValueError:
        return _quoted(word)
    return literal


def _decoded(text: str) -> Any:
    """Decode strict JSON, which has no NaN, or raise a `ValueError`."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(error) from None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
