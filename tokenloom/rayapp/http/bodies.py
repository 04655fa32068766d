"""Decodes request bodies without stalling other requests.

A decoded value takes up to 80 bytes, however few it took in the body. So the values are counted
first, which builds no objects, and a body with too many is refused.

Python stores every character of a string at the width of its widest one, so a single emoji makes a
string take four bytes a character. Such wide strings are counted too.
"""

import asyncio
import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

import msgpack
import numpy as np
from starlette.requests import Request as HttpRequest

from tokenloom.engine.errors import RequestError
from tokenloom.rayapp.http.serialization import MSGPACK, Json, from_msgpack

MAX_VALUES = 1 << 22
MAX_OBJECTS = 1 << 19  # strings, keys, lists and maps, which cost more than numbers do
MAX_ESCAPES = 1 << 23  # in JSON strings: the decoder holds the GIL for a whole string
MAX_WIDE_BYTES = 64 << 20  # the memory of all wide strings, once they are decoded
_INLINE_BYTES, _LARGE_BYTES = 1 << 16, 1 << 20
_SLICE = 1 << 18  # bytes or characters scanned in one hold of the GIL
# The first byte of a msgpack value tells its type.
_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_SCALARS = frozenset([*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xCA, 0xD4), *range(0xE0, 0x100)])
_LONG_STRINGS = {0xD9: 2, 0xDA: 3, 0xDB: 5}  # with the size of each header
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_INVALID_ESCAPE = re.compile(r"\\[^\x00-\xff]")
# Large bodies take turns, so that their memory and their holds of the GIL do not add up.
_LARGE_BODIES = ThreadPoolExecutor(1, "large-bodies")

T = TypeVar("T")


async def run_parser(parse: Callable[[], T], body_bytes: int) -> T:
    """Run `parse` on the event loop for a small body, and on a thread for any other."""
    if body_bytes <= _INLINE_BYTES:
        return parse()
    threads = _LARGE_BODIES if body_bytes > _LARGE_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, parse)


async def json_body(http: HttpRequest) -> Json:
    """Read a request's JSON body, and decode it as `json_fields` does."""
    raw = await http.body()
    return await run_parser(lambda: json_fields(raw), len(raw))


def json_fields(raw: bytes, keep_nulls: bool = False) -> Json:
    """Decode a JSON body. By default, fields that are null are left out."""
    try:
        if len(raw) > MAX_OBJECTS:
            ValueCounter().add_json(_narrow_slices(raw))
        is_wide = len(raw) > _LARGE_BYTES and not raw.isascii()
        body = decode_json("".join(_narrow_slices(raw)) if is_wide else raw)
    except (ValueError, RecursionError) as error:
        raise RequestError("invalid_json", None, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("invalid_json", None, "the body must be a JSON object")
    return {name: value for name, value in body.items() if value is not None or keep_nulls}


def msgpack_fields(raw: bytes, keep_nulls: bool = False) -> Json:
    """Decode a msgpack body. By default, fields that are nil are left out."""
    try:
        ValueCounter().add_msgpack(raw)
    except (ValueError, IndexError, msgpack.UnpackException):
        message = "the body is not msgpack: it is cut short, malformed or nested too deeply"
        raise RequestError("invalid_msgpack", None, message) from None
    return from_msgpack(raw, keep_nulls)


def required(body: dict[str, Any], name: str) -> Any:
    """Return a field of a body, or raise if it is missing."""
    if name not in body:
        raise RequestError("invalid_value", name, f"{name} is required")
    return body[name]


def decode_json(text: str | bytes) -> Any:
    """Like `json.loads`, but other threads can run while a long text is decoded."""
    if len(text) <= _LARGE_BYTES:
        return json.loads(text)
    # The decoder gives up the GIL only inside Python functions, so `int` and `float` would not do.
    return json.loads(text, parse_int=lambda s: int(s), parse_float=lambda s: float(s))


def _narrow_slices(raw: bytes) -> Iterator[str]:
    """Yield a JSON body's text in slices, with every character beyond Latin-1 as an escape.

    The text means the same, and takes one byte a character. Otherwise one emoji in a chat would
    widen the whole body, base64 images included.
    """
    slices = (raw[at : at + _SLICE] for at in range(0, len(raw), _SLICE))
    pending = ""
    for text in codecs.iterdecode(slices, json.detect_encoding(raw), "surrogatepass"):
        unpaired = (pending + text).replace("\\\\", "")
        pending = "\\" * unpaired.endswith("\\")
        if not text.isascii():
            if _INVALID_ESCAPE.search(unpaired):  # The escape that we add would make it valid.
                raise ValueError("a string has an invalid escape")
            escaped = _with_surrogate_pairs(text).encode("latin-1", "backslashreplace")
            text = escaped.decode("latin-1")
        yield text


def _with_surrogate_pairs(text: str) -> str:
    """Split each character above U+FFFF into the two surrogates by which JSON escapes it."""
    # The dot keeps numpy from dropping NULs at the end.
    units = np.frombuffer(f"{text}.".encode("utf-16-le", "surrogatepass"), "<u2")
    return str(units.astype("<u4").view(f"<U{len(units)}")[0])[:-1]


class ValueCounter:
    """Counts what one body holds, and raises as soon as that passes a limit."""

    def __init__(self) -> None:
        self._values = self._objects = self._escapes = self._wide_bytes = 0

    def add_json(self, slices: Iterable[str]) -> None:
        """Count one JSON text, given in slices. It need not be valid."""
        in_string, pending = 0, ""
        length = width = 0  # of the string being read; its width is 0 unless it is wide
        for piece in slices:
            text = pending + piece
            unpaired = text.replace("\\\\", "")
            pending = "\\" * unpaired.endswith("\\")  # It escapes the next slice's first character.
            escapes = (len(text) - len(unpaired)) // 2 + unpaired.count("\\") - len(pending)
            parts = unpaired.replace('\\"', "").split('"')
            outside, quotes = "".join(parts[in_string::2]), len(parts) - 1
            containers = outside.count("[") + outside.count("{")
            strings = (quotes + 1 - in_string) // 2
            self._add(outside.count(",") + containers, containers + strings, escapes)
            inside = parts[1 - in_string :: 2]
            if "\\u" not in unpaired:  # Then only strings that go on in other slices can be wide.
                del inside[1:-1]
            for at, part in enumerate(inside):
                if at or not in_string:
                    length = width = 0
                counted, coded = length * width, part.count("\\u")
                length += len(part) - 5 * coded
                if coded:
                    width = 4 if _SURROGATE_ESCAPE.search(part) else max(width, 2)
                self._add_wide(length * width - counted)
            in_string ^= quotes % 2

    def add_msgpack(self, raw: bytes) -> None:
        """Count one msgpack value. Raises msgpack's errors if it is not whole."""
        unpacker = msgpack.Unpacker(max_buffer_size=max(len(raw), 1))
        unpacker.feed(raw)
        if len(raw) <= MAX_OBJECTS:
            # It cannot pass a limit, but the decoder allocates whatever lengths its lists claim.
            unpacker.skip()
            return
        unread, octets = 1, np.frombuffer(raw, np.uint8)
        while unread:
            start = unpacker.tell()
            first, items = raw[start], 0
            if first in _ARRAYS:
                self._add(items := unpacker.read_array_header(), 1)
            elif first in _MAPS:
                entries = unpacker.read_map_header()
                self._add(items := 2 * entries, 1)
            else:
                unpacker.skip()
                if first not in _SCALARS:
                    self._add(0, 1)
                    # A string of under 32 bytes has too few characters to matter.
                    if first in _LONG_STRINGS:
                        self._add_utf8(octets[start + _LONG_STRINGS[first] : unpacker.tell()])
            unread += items - 1

    def add_text(self, text: str) -> None:
        """Count one string that is already decoded, so that many of them cannot add up."""
        if not text.isascii():
            self._add_utf8(np.frombuffer(text.encode(errors="surrogatepass"), np.uint8))

    def _add_utf8(self, text: np.ndarray) -> None:
        """Count a string's bytes as characters. Its largest byte tells how wide it will be."""
        largest = text.max(initial=0)
        self._add_wide(len(text) * (4 if largest >= 0xF0 else 2 if largest >= 0xC4 else 0))

    def _add_wide(self, size: int) -> None:
        self._wide_bytes += size
        if self._wide_bytes > MAX_WIDE_BYTES:
            message = (
                f"the body's strings with characters beyond Latin-1 would take more than the limit "
                f"of {MAX_WIDE_BYTES >> 20} MiB, at 2 bytes for each of their characters, or 4 in "
                "a string with an emoji; split the text into several requests"
            )
            raise RequestError("body_too_large", None, message)

    def _add(self, values: int, objects: int, escapes: int = 0) -> None:
        self._values += values
        self._objects += objects
        self._escapes += escapes
        if self._values > MAX_VALUES:
            raise _too_many(MAX_VALUES, "values")
        if self._objects > MAX_OBJECTS:
            raise _too_many(MAX_OBJECTS, "strings, lists and objects")
        if self._escapes > MAX_ESCAPES:
            raise _too_many(MAX_ESCAPES, "escapes and characters beyond Latin-1")


def _too_many(limit: int, what: str) -> RequestError:
    message = (
        f"the body has more than the limit of {limit} {what}; split it into several requests, or "
        f"send tensors to /generate as binary arrays, with Content-Type: {MSGPACK}"
    )
    return RequestError("body_too_large", None, message)
