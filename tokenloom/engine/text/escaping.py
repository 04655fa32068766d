"""Keeps what users and tools wrote from becoming the tokens that give a prompt its structure.

A sentinel goes after the first character of each such token. The rendered prompt is split at the
sentinels, and no token spans two pieces. Not only special tokens are escaped: DeepSeek's markers of
turns, and Qwen's of results, are ordinary added tokens.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_MARKER = re.compile(r"[<[].+[>\]]")  # Other added tokens are words, or runs of spaces.


def markers_in(text: str, added_tokens: Iterable[str]) -> set[str]:
    """Return the added tokens that a template has written as markers."""
    return {token for token in added_tokens if token in text and _MARKER.fullmatch(token)}


class Escaper:
    """Escapes a chat. Each pattern finds the tokens that one kind of text may not hold."""

    def __init__(
        self,
        sentinel: str,
        special: set[str],
        placeholders: set[str],
        of_turns: set[str],
        of_results: set[str],
        of_replies: set[str],
    ) -> None:
        """The last three are the markers around turns, around tools' results, and within replies.

        `placeholders` stand for media. A typed one has no media item, whoever typed it.
        """
        self._sentinel, always = sentinel, special | placeholders
        self._in_system = starts_of(placeholders)
        # Clients that handle tools by themselves write results in a user's turn.
        self._in_user = starts_of(always | (of_turns - of_replies))
        self._in_tool = starts_of(always | of_turns | of_results | of_replies)
        # A reply may quote what users and tools wrote, but the model also has tokens of its own.
        self._in_reply = starts_of(placeholders | ((of_turns | of_results) - of_replies))

    def tools(self, tools: Any) -> Any:
        """Return an escaped copy of a request's tools."""
        return self._escaped(tools, self._in_tool)

    def turn(self, turn: Mapping[str, Any], is_continued: bool) -> dict[str, Any]:
        """Return an escaped copy of a turn. An assistant's that is continued is as it was typed."""
        if turn["role"] in ("user", "tool"):
            pattern = self._in_user if turn["role"] == "user" else self._in_tool
            escaped = {key: self._escaped(value, pattern) for key, value in turn.items()}
            if isinstance(parts := escaped["content"], list):
                self._separate([part for part in parts if "text" in part], pattern)
            return escaped
        in_content = self._in_system if turn["role"] == "system" or is_continued else self._in_reply
        return {
            key: self._escaped(value, in_content if key == "content" else self._in_tool)
            for key, value in turn.items()
        }

    def _escaped(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """Copy a JSON value, with the sentinel after each character that the pattern finds."""
        if isinstance(value, str):
            return pattern.sub(self._with_sentinel, value)
        if isinstance(value, dict):
            return {self._escaped(k, pattern): self._escaped(v, pattern) for k, v in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, pattern) for item in value]
        return value

    def _with_sentinel(self, found: re.Match[str]) -> str:
        return found[0] + self._sentinel

    def _separate(self, parts: list[dict[str, Any]], pattern: re.Pattern[str]) -> None:
        """Keep text parts from spelling a token when they are joined, by a sentinel after each."""
        if pattern.search("".join(part["text"] for part in parts)):
            for part in parts:
                part["text"] += self._sentinel


def starts_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Compile a pattern that finds where any of the tokens starts.

    It consumes only one character, so that overlapping tokens are all found.
    """
    groups = _by_first_character([token for token in tokens if len(token) > 1])
    starts = (f"{re.escape(first)}(?={_prefix_tree(rests)})" for first, rests in groups.items())
    return re.compile("|".join(starts) or "(?!)")


def _prefix_tree(texts: list[str]) -> str:
    """Write a pattern that matches where any of the texts starts, and tries each character once.

    A search holds the GIL. With a flat list of a thousand tokens, it would take seconds.
    """
    if "" in texts:
        return ""
    groups = _by_first_character(texts)
    branches = "|".join(re.escape(first) + _prefix_tree(rests) for first, rests in groups.items())
    return f"(?:{branches})" if len(groups) > 1 else branches


def _by_first_character(texts: list[str]) -> dict[str, list[str]]:
    """Map each first character to what follows it in the texts that start with it."""
    rests = defaultdict[str, list[str]](list)
    for text in texts:
        rests[text[0]].append(text[1:])
    return rests
