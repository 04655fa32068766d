"""The LoRA cache: the adapters that are in host memory.

The front end holds each adapter whole, as a `WorkerPayload`, and every worker keeps its shard for
as long as that payload lives. `scheduling.py` decides which of them are on the device.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from weakref import WeakSet, WeakValueDictionary

from tokenloom.engine.errors import RequestError
from tokenloom.engine.lora.adapter import Adapter, AdapterError
from tokenloom.engine.payloads import WorkerPayload

Deliver = Callable[[WorkerPayload], int]


@dataclass(eq=False)
class Lease:
    """A request's reference to its adapter, which keeps the adapter loaded on the workers."""

    digest: bytes
    payload: WorkerPayload | None

    def release(self) -> None:
        """Allow the adapter to be evicted. Dropping the lease has the same effect."""
        self.payload = None

    def check_takes_images(self) -> None:
        """Refuse an image for an adapter whose part for the vision tower has been left out."""
        if self.payload and (adapter := self.payload.get(Adapter)) and adapter.text_only:
            message = (
                "lora also adapts the vision tower, which is not supported, so it takes only "
                "text; to give it images, merge it into the model's weights"
            )
            raise RequestError("unsupported", "lora", message)


@dataclass
class _Entry:
    """A cached adapter. It can be leased once it has been `delivered` to all workers."""

    payload: WorkerPayload
    size: int
    leases: WeakSet[Lease] = field(default_factory=WeakSet)
    delivered: bool = False


class KeyedLocks:
    """One lock for each key. A lock exists only while a thread holds it or waits for it."""

    def __init__(self) -> None:
        self._locks = WeakValueDictionary[Hashable, threading.Lock]()
        self._guard = threading.Lock()

    def __call__(self, key: Hashable) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(key, threading.Lock())


class LoRACache:
    """An LRU cache of adapters by digest, with a capacity in bytes.

    It is thread-safe, and loading one adapter never blocks a thread that needs another.

    Under torchrun every rank has a `mirrored` cache, and all must evict the same adapters. Ranks
    learn of a request's end at different times, so such a cache evicts by order of use alone, and a
    lease keeps its adapter loaded even after eviction.
    """

    def __init__(self, limit: int, deliver: Deliver, mirrored: bool) -> None:
        self._limit, self._deliver, self._mirrored = limit, deliver, mirrored
        self._entries = OrderedDict[bytes, _Entry]()  # the least recently used first
        self._lock, self._load_lock, self._counts = threading.Lock(), KeyedLocks(), Counter[str]()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._entries

    def find(self, digest: bytes | None) -> Lease | None:
        """Lease a cached adapter, or return None if it is not in the cache."""
        with self._lock:
            if digest is None or not (entry := self._entries.get(digest)) or not entry.delivered:
                return None
            self._entries.move_to_end(digest)
            self._counts["hits"] += 1
            entry.leases.add(lease := Lease(digest, entry.payload))
            return lease

    def add(self, adapter: Adapter) -> Lease:
        """Cache an adapter, wait until the workers have it, and lease it."""
        with self._load_lock(digest := adapter.digest):
            if lease := self.find(digest):
                return lease
            entry = _Entry(WorkerPayload((adapter,)), adapter.nbytes)
            entry.leases.add(lease := Lease(digest, entry.payload))
            with self._lock:
                self._make_room(entry.size)
                self._entries[digest] = entry
            try:
                self._deliver(entry.payload)
            except BaseException:
                self.discard(digest)
                raise
            with self._lock:
                entry.delivered = True
                self._counts["loads"] += 1
            return lease

    def discard(self, digest: bytes) -> None:
        """Remove an adapter from the cache. Requests that have leased it keep it."""
        with self._lock:
            self._entries.pop(digest, None)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def stats(self) -> dict[str, int]:
        with self._lock:
            held = {"adapters": len(self._entries), "bytes": self._bytes, "max_bytes": self._limit}
            return held | {name: self._counts[name] for name in ("hits", "loads", "evictions")}

    @property
    def _bytes(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def _make_room(self, size: int) -> None:
        """Evict unleased adapters until `size` bytes are free. If that cannot work, evict none."""
        if size > self._limit:
            raise AdapterError(f"it takes {size} bytes, and lora_cache_bytes is {self._limit}")
        excess, evicted = self._bytes + size - self._limit, []
        for digest, entry in self._entries.items():
            if excess > 0 and (self._mirrored or not any(one.payload for one in entry.leases)):
                excess -= entry.size
                evicted.append(digest)
        if excess > 0:
            message = (
                f"the adapters of live requests fill lora_cache_bytes, {self._limit}; try again "
                "later, or raise that setting"
            )
            raise RequestError("overloaded", "lora", message)
        for digest in evicted:
            del self._entries[digest]
        self._counts["evictions"] += len(evicted)
