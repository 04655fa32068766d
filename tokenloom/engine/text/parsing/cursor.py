"""Reads a text that is still arriving.

The cursor's methods are generators that yield whenever they need more text. So code that is built
on them reads like a parser of a whole text, and cannot tell where the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

from tokenloom.engine.text.parsing.formats import INDEX, IS_STRING, KEY, NAME, split_at
from tokenloom.engine.text.parsing.tool_calls import NAME_CHARACTER

SPACES = re.compile(r"\s*")
TAGGED_KEY = re.compile(r'[^<>"\n]*')
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRINGS = re.compile(r'["{}\[\]<]')  # "<" is not JSON, but it starts a marker.
_PLACEHOLDERS = {
    NAME: re.compile(NAME_CHARACTER + "*"),
    INDEX: re.compile(r"\w*"),
    KEY: TAGGED_KEY,
    IS_STRING: re.compile(r"\w*"),
}

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]  # yields until it has the text to return a T
Emit = Callable[[str], object]


class TextCursor:
    """A position in a reply. It may go back to any earlier one."""

    def __init__(self, markers: tuple[str, ...]) -> None:
        self.ended = False
        self._markers = markers
        self._text, self._at = "", 0
        self._earlier: list[str] = []  # what came before `_text`, so that appending stays cheap
        self._offset = 0  # the length of all of that

    def append(self, text: str, last: bool) -> None:
        """Add the text that has arrived."""
        if self._at:
            self._earlier.append(self._text[: self._at])
            self._offset += self._at
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    @property
    def position(self) -> int:
        return self._offset + self._at

    def rewind(self, position: int) -> None:
        """Go back to an earlier position."""
        pieces = [self._text]
        while position < self._offset:
            pieces.append(self._earlier.pop())
            self._offset -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), position - self._offset

    def take(self, length: int) -> str:
        """Read up to `length` characters that have already arrived."""
        return self._take_to(self._at + length)

    def _take_to(self, end: int) -> str:
        read = self._text[self._at : end]
        self._at += len(read)
        return read

    def run(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Read the longest run of a class of characters."""
        read = ""
        while True:
            if found := characters.match(self._text, self._at):
                read += self._take_to(found.end())
            if self._at < len(self._text) or self.ended:
                return read
            yield

    def starts_with(self, *literals: str) -> Parsing[str]:
        """Return the first of `literals` that comes next, or an empty string."""
        for literal in literals:
            while not self._text.startswith(literal, self._at):
                end = self._at + len(literal)
                if self.ended or not literal.startswith(self._text[self._at : end]):
                    break
                yield
            else:
                return literal
        return ""

    def peek(self, *literals: str) -> Parsing[str]:
        """Look past whitespace, and return which of `literals` comes there. Read nothing."""
        start = self.position
        found = yield from self.accept(*literals)
        self.rewind(start)
        return found

    def accept(self, *literals: str) -> Parsing[str]:
        """Read whitespace and one of `literals`, and return that. If none comes, read nothing."""
        start = self.position
        yield from self.run(SPACES)
        if not (found := self.take(len((yield from self.starts_with(*literals))))):
            self.rewind(start)
        return found

    def at_end(self) -> Parsing[bool]:
        """Return whether only whitespace is left of the whole text. Read nothing."""
        start = self.position
        yield from self.run(SPACES)
        is_over = self._at == len(self._text)
        self.rewind(start)
        return is_over

    def expect(self, pattern: str) -> Parsing[dict[str, str] | None]:
        """Read one of a format's texts, and return the values of its placeholders.

        If something else comes, read nothing and return None. Whitespace is free up to the
        pattern's last word, and its quotes are optional.
        """
        start, values = self.position, {}
        for word in _words(pattern, self._markers):
            if word in _PLACEHOLDERS:
                yield from self.run(SPACES)
                values[word] = found = (yield from self.run(_PLACEHOLDERS[word])).rstrip()
            else:
                found = yield from self.accept(word)
            if not found and word != '"':
                self.rewind(start)
                return None
        return values

    def until(self, markers: tuple[str, ...], emit: Emit) -> Parsing[str]:
        """Emit the text before the first of `markers`, and return that marker without reading it.

        Return an empty string if the text ends without one.
        """
        whole, whole_or_begun = _searches(markers)
        while True:
            found = (whole if self.ended else whole_or_begun).search(self._text, self._at)
            if text := self._take_to(found.start() if found else len(self._text)):
                emit(text)
            if found and not found.lastindex:
                return found[0]
            if self.ended:
                return ""
            yield

    def json_value(self, emit: Emit) -> Parsing[bool]:
        """Emit the JSON object or string that comes next. Return False if it never closes."""
        yield from self.run(SPACES)
        depth, in_string, at = 0, False, self._at
        while True:
            found = (_IN_STRING if in_string else _OUTSIDE_STRINGS).search(self._text, at)
            if found is None or (found[0] == "\\" and found.end() == len(self._text)):
                emit(self._take_to(found.start() if found and not self.ended else len(self._text)))
                if self.ended:
                    return False
                yield
                at = self._at
                continue
            character, at = found[0], found.end()
            if character == "<":
                emit(self._take_to(at - 1))
                return False
            if character == "\\":
                at += 1
            elif character == '"':
                in_string = not in_string
            else:
                depth += 1 if character in "{[" else -1
            if not (depth or in_string):
                emit(self._take_to(at))
                return True


@cache
def _words(pattern: str, markers: tuple[str, ...]) -> list[str]:
    """Split one of a format's texts into its markers, placeholders, quotes and other words."""
    pieces = split_at(pattern, (*markers, *_PLACEHOLDERS, '"'))
    return [word for piece in pieces for word in piece.split()]


@cache
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Compile a search for the markers, and one whose group also finds a begun one at the end."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    begun = {re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}
    return re.compile(whole), re.compile(rf"({'|'.join(begun) or '(?!)'})\Z|{whole}")
