"""The pages that all cache groups share: their reference counts, their keys and their eviction."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

DEVICE_ONLY = b"device only:"  # starts the key of a page that is not worth offloading to the host


class PagePool:
    """Reference-counted pages. A free page keeps its content and its key until it is evicted.

    The least recently used page is evicted first, and `on_eviction` gets its key and number.
    """

    def __init__(self, size: int, on_eviction: Callable[[bytes, int], None] | None = None) -> None:
        self._ref_counts = [0] * size
        self._keys: list[bytes | None] = [None] * size
        self._by_key: dict[bytes, int] = {}
        self._blank = list(reversed(range(size)))  # free, and without a key
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free but cached, oldest first
        self._on_eviction = on_eviction

    @property
    def free(self) -> int:
        """The number of pages that can be allocated, including cached ones that nobody uses."""
        return len(self._blank) + len(self._evictable)

    @property
    def cached(self) -> int:
        """The number of pages that can be found by a key."""
        return len(self._by_key)

    def allocate(self) -> int:
        """Take a free page, evicting a cached one if no blank page is left."""
        if not self._blank:
            page = next(iter(self._evictable))
            key = self._keys[page]
            assert key is not None
            self.erase(key)
            if self._on_eviction:
                self._on_eviction(key, page)
        self._ref_counts[page := self._blank.pop()] = 1
        return page

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def find_all(self, keys: list[bytes]) -> list[int]:
        """Return the pages of these keys, or nothing unless all of them are cached."""
        pages = [page for page in map(self._by_key.get, keys) if page is not None]
        return pages if len(pages) == len(keys) else []

    def ref_count(self, page: int) -> int:
        return self._ref_counts[page]

    def count_with_refs(self, pages: list[int], ref_count: int) -> int:
        """Count the given pages that have exactly `ref_count` references."""
        return [*map(self._ref_counts.__getitem__, pages)].count(ref_count)

    def share(self, pages: Iterable[int]) -> None:
        """Add a reference to each of these pages, which are in use or cached."""
        ref_counts = self._ref_counts
        for page in pages:
            if not ref_counts[page]:
                del self._evictable[page]
            ref_counts[page] += 1

    def release(self, pages: list[int]) -> None:
        """Drop a reference to each of a sequence's pages, given in the order of their blocks."""
        ref_counts = self._ref_counts
        # A later block is of no use without the earlier ones, so it should be evicted first.
        for page in reversed(pages):
            ref_counts[page] = left = ref_counts[page] - 1
            if left > 0:
                continue
            if left < 0:
                raise RuntimeError(f"page {page} was released twice")
            if self._keys[page] is None:
                self._blank.append(page)
            else:
                self._evictable[page] = None

    def publish(self, page: int, key: bytes) -> None:
        """Let `find` return this page, unless it has a key, or a page in use has this one."""
        if self._keys[page] is not None:
            return
        if (other := self._by_key.setdefault(key, page)) != page:
            if self._ref_counts[other]:
                return
            self.erase(key)  # that copy is older, and its eviction would cut off the later blocks
            self._by_key[key] = page
        self._keys[page] = key

    def evict(self, key: bytes) -> None:
        """Evict the page of this key ahead of its turn, unless it is in use or is gone."""
        if (page := self._by_key.get(key, -1)) in self._evictable:
            self.erase(key)
            if self._on_eviction:
                self._on_eviction(key, page)

    def erase(self, key: bytes) -> None:
        """Remove a key from the pool, if it is there. Its page stays with those who use it."""
        if (page := self._by_key.pop(key, None)) is not None:
            self._keys[page] = None
            if page in self._evictable:
                del self._evictable[page]
                self._blank.append(page)

    def erase_all(self, but: Iterable[int] = ()) -> None:
        """Remove the keys of all pages except those given."""
        kept = set(but)
        for key in [key for key, page in self._by_key.items() if page not in kept]:
            self.erase(key)


class TieredPagePool:
    """The device's pages, and the host's pages to which the device offloads what it evicts."""

    def __init__(self, pages: int, host_pages: int) -> None:
        self.device = PagePool(pages, self._offload if host_pages else None)
        self.host, self._offloads = PagePool(host_pages), host_pages > 0
        # The next step makes these copies, stores first. Each is (page, host page).
        self._stores: list[tuple[int, int]] = []
        self._loads: list[tuple[int, int]] = []
        self._held: list[int] = []  # the host's pages that the next step reads
        self._unwritten: set[int] = set()  # cached pages that it fills only after its stores

    def load(self, keys: list[bytes]) -> list[int]:
        """Allocate a page for each of these keys, which the next step fills from the host."""
        sources = self.hold_on_host(keys)  # allocating may offload pages, which could evict these
        pages = [self.device.allocate() for _ in keys]
        self._loads += zip(pages, sources, strict=True)
        return pages

    def hold_on_host(self, keys: list[bytes]) -> list[int]:
        """Return the host's pages for these keys, which stay there until the next step."""
        self.host.share(pages := self.host.find_all(keys))
        self._held += pages
        return pages

    def reserve_cached(self, keys: list[bytes]) -> list[int]:
        """Return a page for each of these keys, for the next step to fill. They stay free."""
        pages = [self.device.allocate() for _ in keys]
        for page, key in zip(pages, keys, strict=True):
            self.device.publish(page, key)
        self.device.release(pages)
        if self._offloads:
            self._unwritten.update(pages)
        return pages

    def take_copies(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Return the stores and the loads that have come up since the last call."""
        stores, loads, self._stores, self._loads = self._stores, self._loads, [], []
        self.host.release(self._held)
        self._held, self._unwritten = [], set()
        return stores, loads

    def _offload(self, key: bytes, page: int) -> None:
        host = self.host
        if key.startswith(DEVICE_ONLY) or page in self._unwritten:
            return
        if (known := host.find(key)) is not None:
            host.share([known])  # the host has it already, so it only becomes the most recent
            host.release([known])
        elif host.free:
            host.publish(target := host.allocate(), key)
            host.release([target])
            self._stores.append((page, target))
