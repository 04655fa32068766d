"""Gives freed memory back to the system. glibc would keep each thread's peak for good."""

import asyncio
import ctypes

_EVERY_SECONDS = 15


async def keep_trimmed() -> None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim is not None:
        await asyncio.sleep(_EVERY_SECONDS)
        await asyncio.to_thread(trim, 0)
