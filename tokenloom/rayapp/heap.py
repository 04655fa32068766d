"""A serving process's memory: when Python collects it, and when the system gets it back."""

import asyncio
import ctypes
import gc

_EVERY_SECONDS = 15
_SELDOM = 100  # young collections between full ones, where Python's own setting is 10


def collect_seldom() -> None:
    """A full collection walks every open request while all streams wait, and frees next to none."""
    gc.freeze()
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _SELDOM))


async def keep_trimmed() -> None:
    """glibc would keep each thread's peak for good."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim is not None:
        await asyncio.sleep(_EVERY_SECONDS)
        await asyncio.to_thread(trim, 0)
