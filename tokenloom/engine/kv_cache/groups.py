"""The kinds of cache group, each with its own rules: full, sliding-window and cross-attention.

A group that keeps a sequence's own tokens implements `CacheGroup`. To add a kind, implement that
protocol and return it from `cache_groups`.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Protocol

from tokenloom.engine.kv_cache.page_pool import DEVICE_ONLY, PagePool
from tokenloom.engine.messages import EncoderInput, EngineRequest, WorkerInfo

# These stand in a block table in place of a page.
SKIPPED = -1  # the group no longer needs this block, which is behind its window
ON_HOST = -2  # the block is cached in the host's memory, and has not been loaded yet

UNLIMITED = sys.maxsize


class CacheGroup(Protocol):
    """The rules by which a group of layers keeps the blocks of a sequence."""

    keeps_all_blocks: bool  # if not, it frees pages while the sequence runs

    def first_needed(self, computed: int) -> int:
        """Return the index of the first block that is needed after `computed` tokens."""

    def next_trim(self, computed: int) -> int:
        """Return the next length at which `first_needed` grows, or UNLIMITED."""

    def max_pages(self, chunk: int) -> int:
        """Return the most pages that a sequence holds if its steps have up to `chunk` tokens."""

    def live_pages(self, table: list[int]) -> list[int]:
        """Return the entries of a block table that are not SKIPPED."""

    def scan(self, lookups: Iterable[int | None]) -> list[int | None]:
        """Collect each block's cached page, or None, until later blocks cannot extend a hit."""

    def longest_hit(self, found: list[int | None], limit: int) -> int:
        """Return the blocks in the longest cache hit, up to `limit`. `found` is from `scan`."""


class FullAttentionGroup:
    """Layers that attend to every earlier token."""

    keeps_all_blocks = True

    def first_needed(self, computed: int) -> int:
        return 0

    def next_trim(self, computed: int) -> int:
        return UNLIMITED

    def max_pages(self, chunk: int) -> int:
        return UNLIMITED

    def live_pages(self, table: list[int]) -> list[int]:
        return table

    def scan(self, lookups: Iterable[int | None]) -> list[int | None]:
        found = []
        for page in lookups:
            found.append(page)
            if page is None:
                break
        return found

    def longest_hit(self, found: list[int | None], limit: int) -> int:
        return limit - 1 if limit and found[limit - 1] is None else limit


class SlidingWindowGroup:
    """Layers that attend to the last `window` tokens, and free the pages behind them."""

    keeps_all_blocks = False

    def __init__(self, window: int, info: WorkerInfo) -> None:
        self._window, self._block_size = window, info.block_size
        self._max_chunk = info.max_num_tokens
        # Tokens in flight may yet be dropped, so they do not move the window.
        self._in_flight = info.steps_in_flight * (1 + info.draft_depth)

    def first_needed(self, computed: int) -> int:
        return max(computed - self._window + 1, 0) // self._block_size

    def next_trim(self, computed: int) -> int:
        return (self.first_needed(computed) + 1) * self._block_size + self._window - 1

    def max_pages(self, chunk: int) -> int:
        tokens = self._window + min(chunk, self._max_chunk) + self._in_flight
        return -(-tokens // self._block_size) + 1

    def live_pages(self, table: list[int]) -> list[int]:
        return table[table.count(SKIPPED) :]

    def scan(self, lookups: Iterable[int | None]) -> list[int | None]:
        return list(lookups)  # a miss does not matter once it is behind the window

    def longest_hit(self, found: list[int | None], limit: int) -> int:
        blocks, first = limit, self.first_needed(limit * self._block_size)
        for index in reversed(range(limit)):
            if index < first:
                break
            if found[index] is None:
                blocks, first = index, self.first_needed(index * self._block_size)
        return blocks


def cache_groups(info: WorkerInfo) -> list[CacheGroup]:
    """Return the groups that keep a sequence's own tokens, in the order of the workers' tables."""
    return [
        SlidingWindowGroup(window, info) if window else FullAttentionGroup()
        for window in info.windows
    ]


def request_capacity(info: WorkerInfo, input_len: int, output_len: int) -> int:
    """Return how many requests of these lengths fit in the KV cache at once.

    The last token needs no KV. With an encoder, `input_len` is the encoder's. With recurrent
    layers, each request also needs one of the `max_batch_size` states.
    """
    if info.max_encoder_len:  # its output takes whole blocks, and the decoder has a start token
        input_len += -input_len % info.block_size + 1
    blocks, groups = -(-(input_len + max(output_len, 1) - 1) // info.block_size), cache_groups(info)

    def pages(chunk: int) -> int:
        return sum(min(blocks, group.max_pages(chunk)) for group in groups)

    # The last request to arrive needs room for a chunk of its prompt beyond its windows.
    decoding = pages(1 + info.draft_depth)
    last = max(pages(input_len), decoding)
    count = (info.pages - last) // decoding + 1 if last <= info.pages else 0
    return min(count, info.max_batch_size) if info.snapshot_pages else count


def max_sequence_blocks(info: WorkerInfo, pages: int) -> int | None:
    """Return the length, in blocks, of the longest sequence that fits in this many pages.

    A group with a sliding window needs only a bounded number of pages, and the other groups divide
    the rest. The result is UNLIMITED if every group is bounded, and None if the bounded groups
    alone do not fit.
    """
    caps = [group.max_pages(info.max_num_tokens) for group in cache_groups(info)]
    if (spare := pages - sum(cap for cap in caps if cap != UNLIMITED)) < 0:
        return None
    return spare // caps.count(UNLIMITED) if UNLIMITED in caps else UNLIMITED


@dataclass(slots=True)
class EncoderKV:
    """The pages that hold one request's encoder output. All of its sequences share them."""

    request_key: int
    keys: list[bytes]  # in the pool; empty if other requests may not reuse the pages
    pages: list[int]
    sequences: int = 1
    step: int = -1  # the step in which the encoder fills them; -1 after a cache hit


class CrossAttentionGroup:
    """The keys and values of encoder outputs, in pages of the same pool as the decoder's own.

    A sequence holds these pages only while it has a slot. A cache hit needs all pages of an
    input. They are never offloaded, since running the encoder again is faster than loading them.
    """

    def __init__(self, pool: PagePool, info: WorkerInfo, prefix_caching: bool) -> None:
        self._pool, self._info, self._prefix_caching = pool, info, prefix_caching
        self._in_use: dict[int, EncoderKV] = {}  # by the request's key
        self.counts: Counter[str] = Counter()

    def reusable_pages(self, request: EngineRequest) -> list[int]:
        """Return the pages that a new sequence of this request could share, if there are any."""
        if in_use := self._in_use.get(request.key):
            return in_use.pages
        return [] if encoder_input(request).returned else self._pool.find_all(self._keys(request))

    def pages_to_admit(self, request: EngineRequest) -> int:
        """Count the free pages that admitting a new sequence of this request would use up."""
        pages = self.reusable_pages(request)
        return self._pool.count_with_refs(pages, 0) if pages else self._size(request)

    def share(self, request: EngineRequest) -> EncoderKV | None:
        """Take a reference to the request's encoder output, if it has already been computed."""
        if encoded := self._in_use.get(request.key):
            encoded.sequences += 1
        elif pages := self.reusable_pages(request):
            self._pool.share(pages)
            encoded = self._register(request, pages, "reused")
        return encoded

    def allocate(self, request: EngineRequest) -> EncoderKV:
        """Allocate pages for a request's encoder output.

        Other requests can find them in the cache at once, so the next step must fill them.
        """
        pages = [self._pool.allocate() for _ in range(self._size(request))]
        encoded = self._register(request, pages, "missed")
        # A complete cached copy stays, since it may be pinned. An incomplete one is replaced.
        if not self._pool.find_all(encoded.keys):
            for page, key in zip(pages, encoded.keys, strict=False):
                self._pool.erase(key)
                self._pool.publish(page, key)
        return encoded

    def release(self, encoded: EncoderKV, failed: bool) -> None:
        """Drop one sequence's reference to an encoder output.

        If the sequence `failed`, an output that was computed for it is removed from the cache.
        """
        if failed and encoded.step >= 0 and self._pool.find_all(encoded.keys) == encoded.pages:
            for key in encoded.keys:
                self._pool.erase(key)
        encoded.sequences -= 1
        if not encoded.sequences:
            self._pool.release(self._in_use.pop(encoded.request_key).pages)

    def stats(self) -> dict[str, Any]:
        reused, missed = self.counts["reused"], self.counts["missed"]
        return {
            "total_blocks": self._info.blocks,
            "used_blocks": len({page for one in self._in_use.values() for page in one.pages}),
            "free_blocks": self._pool.free,
            "block_size": self._info.block_size,
            "reused_blocks": reused,
            "missed_blocks": missed,
            "hit_rate": reused / max(reused + missed, 1),
        }

    def _register(self, request: EngineRequest, pages: list[int], outcome: str) -> EncoderKV:
        self.counts[outcome] += len(pages) * request.counted
        encoded = self._in_use[request.key] = EncoderKV(request.key, self._keys(request), pages)
        return encoded

    def _size(self, request: EngineRequest) -> int:
        return -(-encoder_input(request).length // self._info.block_size)

    def _keys(self, request: EngineRequest) -> list[bytes]:
        if not self._prefix_caching or (request.cache_options and request.cache_options.private):
            return []
        stem = DEVICE_ONLY + sha256(encoder_input(request).digest + request.salt.encode()).digest()
        return [stem + b"%d" % index for index in range(self._size(request))]


def encoder_input(request: EngineRequest) -> EncoderInput:
    """Return the encoder input of a request that is known to have one."""
    assert request.encoder_input is not None
    return request.encoder_input
