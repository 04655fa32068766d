"""Writes grammars in llguidance's Lark, in which a special token must be named by its id."""

import json
import re
from collections.abc import Iterable, Mapping

from tokenloom.engine.text.parsing.formats import split_at

ANY_TEXT = "(?s:.*)"


class LarkWriter:
    """Collects the rules of one grammar. `special_ids` has the markers that are special tokens."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        self._names: dict[str, str] = {}  # by definition, so that equal ones are written once
        self._lines: list[str] = []
        self._count = 0

    def grammar(self, start: str) -> str:
        """Return the whole grammar."""
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """Return a name for a rule that `define` will add."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        """Add a rule, and return its name."""
        if body not in self._names:
            self._names[body] = self.new_name()
            self.define(self._names[body], body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        """Add a terminal, which the lexer matches as a whole, and return its name."""
        if (key := f"terminal {body}") not in self._names:
            self._names[key] = self.new_name().upper()
            self.define(self._names[key], body)
        return self._names[key]

    def is_special(self, marker: str) -> bool:
        return marker in self._special_ids

    def literal(self, text: str) -> str:
        """Return the symbols that match exactly a text."""
        return " ".join(map(self._symbol, split_at(text, self._special_ids)))

    def terminal_between(self, before: str, inner: str, after: str) -> str:
        """Return the symbols that match `before`, the terminal `inner`, and `after`.

        The text next to `inner` joins its terminal, as far as the nearest special token.
        """
        heads, tails = (split_at(text, self._special_ids) for text in (before, after))
        head = heads.pop() if heads and not self.is_special(heads[-1]) else ""
        tail = tails.pop(0) if tails and not self.is_special(tails[0]) else ""
        parts = json.dumps(head) if head else "", f"({inner})", json.dumps(tail) if tail else ""
        joined = self.terminal(" ".join(parts).strip())
        return " ".join([*map(self._symbol, heads), joined, *map(self._symbol, tails)])

    def _symbol(self, piece: str) -> str:
        return f"<[{self._special_ids[piece]}]>" if self.is_special(piece) else json.dumps(piece)


def regex(pattern: str) -> str:
    r"""Return a terminal for a regex. As in a schema's `pattern`, \d and \w match only ASCII."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"


def any_of(texts: Iterable[str]) -> str:
    """Return a regex that matches any of the texts."""
    escaped = (re.sub(r"[][\\.+*?()|{}^$]", r"\\\g<0>", text) for text in texts)
    return f"(?:{'|'.join(escaped)})"


def text_without(markers: Iterable[str]) -> str:
    """Return a terminal for any text that contains none of the markers."""
    return f"{regex(ANY_TEXT)} & ~{regex(ANY_TEXT + any_of(markers) + ANY_TEXT)}"
