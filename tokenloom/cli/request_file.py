"""Reads a JSON Lines file of requests, a line at a time."""

import codecs
import io
import itertools
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenloom.engine.errors import ConfigError, RequestError, quoted

MAX_LINE_CHARACTERS = 32 << 20

# No valid bytes decode to a lone surrogate, so one can mark a bad line and let the rest be read.
_UNDECODABLE = "\udcff"
codecs.register_error(__name__, lambda error: (_UNDECODABLE, error.end))


@dataclass(frozen=True)
class Line:
    number: int  # from 1, blank lines counted
    text: str  # cut short, if it is over the limit

    def fields(self) -> dict[str, Any]:
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise self._error(f"has over {MAX_LINE_CHARACTERS} characters", "body_too_large")
        if (column := self.text.find(_UNDECODABLE) + 1) > 0:
            raise self._error(f"has invalid bytes at column {column}; save the file as UTF-8")
        if self.text.startswith("["):
            raise self._error("starts an array, not an object; jq -c '.[]' gives one item a line")
        try:
            fields = json.loads(self.text)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise self._error(f"is not JSON: {cause}; write one whole object a line") from None
        except (ValueError, RecursionError):
            raise self._error("is nested too deeply, or has too long a number") from None
        if not isinstance(fields, dict):
            raise self._error(f'must be an object like {{"prompt": "Hi"}}, not {quoted(fields)}')
        return fields

    def _error(self, problem: str, code: str = "invalid_json") -> RequestError:
        return RequestError(code, None, f"line {self.number} {problem}")


class RequestFile:
    """A file, a pipe or, as "-", standard input. Opening it reads nothing."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        try:
            source = os.dup(sys.stdin.fileno()) if path == "-" else os.path.expanduser(path)
            self._bytes = io.BufferedReader(io.FileIO(source))
        except OSError as error:
            raise self._unreadable(error) from None
        self.stat = os.fstat(self._bytes.fileno())

    def lines(self) -> Iterator[Line]:
        """Those that are not blank."""
        for number in itertools.count(1):
            text = rest = self._read()
            if not text:
                return
            while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                rest = self._read()
            if len(text := text.removesuffix("\n")) <= MAX_LINE_CHARACTERS:
                text = text.lstrip("\ufeff").rstrip()  # files joined by `cat` keep their BOMs
            if text:
                yield Line(number, text)

    def count(self) -> int | None:
        """How many `lines` will give. None for a pipe, which can be read only once."""
        if not self._bytes.seekable():
            return None
        start = self._text.tell()
        count = sum(1 for _ in self.lines())
        self._text.seek(start)
        return count

    def close(self) -> None:
        self._bytes.close()

    @cached_property
    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self._bytes, json.detect_encoding(self._bytes.peek(4)), __name__)

    def _read(self) -> str:
        try:
            return self._text.readline(MAX_LINE_CHARACTERS + 1)
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> ConfigError:
        return ConfigError(f"cannot read {self.name}: {error.strerror}")
