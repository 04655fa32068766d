"""Keeps the tokens of recent chats, so that a conversation's next turn tokenizes only what is new.

The `tokenizers` library splits a text at its special tokens, and encodes what lies between them
separately. So a text can be cut before such a token, and its segments encode to the same ids.
"""

import sys
import threading
from array import array
from collections import OrderedDict
from itertools import count
from typing import Any, NamedTuple

from tokenloom.engine.text.escaping import starts_of

MAX_BYTES = 64 << 20  # about 7 million tokens, with their text
MIN_SEGMENT = 1024  # characters; shorter turns are kept together
_ENTRY_BYTES = 512  # what an entry takes besides its text and its ids


class _Entry(NamedTuple):
    """The tokens of one segment."""

    number: int
    ids: "array[int]"


_Key = tuple[str | int, str]  # the salt or the number of the entry before, and the segment


class TokenCache:
    """Encodes texts, and caches their segments, evicting the least recently used. Thread-safe.

    As in the prefix cache, a segment is found only under the same salt and after the same text. So
    the time that a request takes tells nothing of others that the prefix cache does not.
    """

    def __init__(self, backend: Any) -> None:
        self._backend, self._cut = backend, starts_of(_tokens_to_cut_at(backend))
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._lock, self._numbers, self.bytes = threading.Lock(), count(), 0

    def encode(self, texts: list[str], salt: str) -> list[list[int]]:
        """Return the ids of each text of one prompt, with no special token added."""
        by_text = [self._segments(text) for text in texts]
        segments = [segment for own in by_text for segment in own]
        ids = self._find(segments, salt)
        new = self._backend.encode_batch_fast(segments[len(ids) :], add_special_tokens=False)
        ids += [array("i", encoding.ids) for encoding in new]
        self._keep(segments, ids, salt)
        each = iter(ids)
        return [array("i", b"".join(next(each) for _ in own)).tolist() for own in by_text]

    def _segments(self, text: str) -> list[str]:
        """Cut a text. Where it is cut does not depend on what later turns add."""
        segments, start = [], 0
        while found := self._cut.search(text, start + MIN_SEGMENT):
            segments.append(text[start : (start := found.start())])
        return [*segments, text[start:]]

    def _find(self, segments: list[str], salt: str) -> list["array[int]"]:
        """Return the ids of as many leading segments as are cached."""
        found = []
        before: str | int = salt
        with self._lock:
            for segment in segments:
                if (entry := self._entries.get((before, segment))) is None:
                    break
                found.append(entry.ids)
                before = entry.number
        return found

    def _keep(self, segments: list[str], ids: list["array[int]"], salt: str) -> None:
        """Make these segments the most recent, and evict others down to the limit."""
        entries, keys = self._entries, []
        before: str | int = salt
        with self._lock:
            for segment, own in zip(segments, ids, strict=True):
                if (key := (before, segment)) not in entries:
                    entries[key] = _Entry(next(self._numbers), own)
                    self.bytes += _size(key, entries[key])
                keys.append(key)
                before = entries[key].number
            for key in reversed(keys):  # A segment is of no use without those before it.
                entries.move_to_end(key)
            while self.bytes > MAX_BYTES:
                self.bytes -= _size(*entries.popitem(last=False))


def _size(key: _Key, entry: _Entry) -> int:
    """Count an entry's bytes. Beyond ASCII, Python keeps a text's UTF-8 beside its characters."""
    before, text = key
    characters = len(text) * (1 if text.isascii() else 8)
    return _ENTRY_BYTES + sys.getsizeof(before) + characters + sys.getsizeof(entry.ids)


def _tokens_to_cut_at(backend: Any) -> list[str]:
    """Return the special tokens before which a text can be cut without changing its tokens.

    Such a token takes no space from before it, and no other added token can reach into it.
    """
    if backend.encode_special_tokens:
        return []
    added = backend.get_added_tokens_decoder().values()
    special = [
        token.content
        for token in added
        if token.special and not token.normalized and token.content[0] in "<["
    ]
    # Where one of these starts, it may be matched in place of a special token.
    rivals = {token.content for token in added if token.lstrip or token.single_word}
    for text in (token.content for token in added):
        rivals.update(text[at:] for at in range(1, len(text)) if text[at] in "<[")
    beginnings = {rival[:end] for rival in rivals for end in range(1, len(rival) + 1)}
    whole = tuple(rivals)
    return [one for one in special if not (one in beginnings or one.startswith(whole))]
