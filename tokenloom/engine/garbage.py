"""Keeps Python's garbage collector from stalling the steps."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 1000  # young collections between full ones, where Python's own setting is 10
_deferring = threading.Lock()


@contextmanager
def deferred_full_collections() -> Iterator[None]:
    """Each would walk all of a long list's requests and results, and find none to free."""
    if not _deferring.acquire(blocking=False):  # another call has, and will undo it
        yield
        return
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], max(thresholds[2], _RARELY))
        yield
    finally:
        gc.set_threshold(*thresholds)
        _deferring.release()
