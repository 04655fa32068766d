"""Snapshots of recurrent state, as entries of the prefix cache.

A snapshot takes a fixed number of ordinary pages, each under a key made from the snapshot's
*name*. The name is the hash of the block at whose end it was taken. Only a pin holds a reference
to these pages, so they count as free, and a snapshot never keeps a sequence from running. That is
safe because the workers make all copies of state, in order, before they write to any other page.
"""

from collections import OrderedDict

from tokenloom.engine.kv_cache.groups import ON_HOST
from tokenloom.engine.kv_cache.page_pool import TieredPagePool
from tokenloom.engine.messages import StateCopy

# Most snapshots are guesses at where a later request will branch, and each is as large as the KV
# of thousands of tokens. So guesses may take only this share of the pages that no sequence uses.
_GUESSED_SHARE = 2 / 3
_HITS_TO_PROVE = 2  # a guess that was hit once has usually been succeeded by the next turn's


class Snapshots:
    """Saves the states of slots to pages, finds them again, and restores them."""

    def __init__(self, pools: TieredPagePool, pages: int) -> None:
        self.pages, self._pools = pages, pools
        self._device, self._host = pools.device, pools.host
        self._suffixes = [b"/s%d" % index for index in range(pages)]
        # The hits of each guess, least recently used first. The pool may have evicted some.
        self._guesses: OrderedDict[bytes, int] = OrderedDict()
        self.copies: list[StateCopy] = []  # for the next step

    def fit(self, count: int = 1) -> bool:
        """Return whether this many snapshots fit in the pages that no sequence uses."""
        return count * self.pages <= self._device.free

    def __contains__(self, name: bytes) -> bool:
        """Return whether each page of the snapshot is on the device or on the host."""
        for suffix in self._suffixes:
            if self._device.find(key := name + suffix) is None and self._host.find(key) is None:
                return False
        return True

    def on_device(self, name: bytes) -> list[int]:
        """Return a snapshot's pages, or nothing unless the device has them all."""
        return self._device.find_all(self._keys(name))

    def touch(self, name: bytes) -> bool:
        """Make a snapshot the most recently used. Return whether the device has all of it."""
        self._device.share(pages := self.on_device(name))
        self._device.release(pages)
        if name in self._guesses:
            self._guesses.move_to_end(name)
        return bool(pages)

    def save(self, slot: int, name: bytes, guess: bool) -> None:
        """Cache the state that a slot has after the steps launched so far, if there is room."""
        if not guess:
            self._guesses.pop(name, None)
        if self.touch(name) or not self.fit():
            return
        if guess:
            self._make_room_for_guess()
            self._guesses[name] = 0
        keys = self._keys(name)
        for key in keys:  # what is left of an earlier copy
            self._device.erase(key)
        self.copies.append(StateCopy(slot, self._pools.reserve_cached(keys)))

    def plan_restore(self, name: bytes) -> StateCopy:
        """Count a hit, and return a copy from the snapshot, whose target is yet to be set.

        Allocating may evict its pages on the device, but they keep their content until that copy.
        """
        if name in self._guesses:
            self._guesses[name] += 1
            if self._guesses[name] >= _HITS_TO_PROVE:
                del self._guesses[name]
        self.touch(name)
        keys = self._keys(name)
        pages = [ON_HOST if (page := self._device.find(key)) is None else page for key in keys]
        parts = [index for index, page in enumerate(pages) if page == ON_HOST]
        host_pages = self._pools.hold_on_host([keys[index] for index in parts])
        return StateCopy(pages, -1, loads=list(zip(parts, host_pages, strict=True)))

    def erase(self, name: bytes) -> None:
        """Remove a snapshot that may be wrong, from the host too."""
        for key in self._keys(name):
            self._device.erase(key)
            self._host.erase(key)

    def _make_room_for_guess(self) -> None:
        room = self._device.free * _GUESSED_SHARE
        while self._guesses and (len(self._guesses) + 1) * self.pages > room:
            for key in self._keys(self._guesses.popitem(last=False)[0]):
                self._device.evict(key)

    def _keys(self, name: bytes) -> list[bytes]:
        return [name + suffix for suffix in self._suffixes]
