"""Gives freed memory back to the system. glibc would keep each thread's peak for good."""

import asyncio
import ctypes

_EVERY_SECONDS = 15
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 1 << 20  # above what asyncio takes for each read from a socket


async def keep_trimmed() -> None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    # Left alone, both grow with the largest block ever freed. A thread's heap then keeps up to
    # 64 MiB at its top, where `malloc_trim` does not reach.
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)
    while True:
        await asyncio.sleep(_EVERY_SECONDS)
        await asyncio.to_thread(libc.malloc_trim, 0)
