"""Wakes the readers of streams a few at a time.

uvloop accepts one connection an iteration, so an iteration that serves every stream makes new
clients wait. A stream loses nothing by waiting here: its tokens merge into its next result.
"""

import asyncio
from collections import OrderedDict

PER_ITERATION = 16  # fewer bring first tokens sooner, and lengthen the longest gaps


class Wakeups:
    def __init__(self) -> None:
        self._urgent: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._others: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._scheduled = False

    def add(self, news: asyncio.Event, urgent: bool) -> None:
        """One that is already waiting keeps its place."""
        if urgent:
            self._others.pop(news, None)
            self._urgent[news] = None
        elif news not in self._urgent:
            self._others[news] = None

    def flush(self) -> None:
        """Wakes the first few at once, and the rest in the iterations that follow."""
        if not self._scheduled:
            self._wake()

    def _wake(self) -> None:
        urgent, others = self._urgent, self._others
        # The others always keep a place, so that no run of short requests can starve them.
        count = min(len(urgent), PER_ITERATION - bool(others))
        for _ in range(count):
            urgent.popitem(last=False)[0].set()
        for _ in range(min(len(others), PER_ITERATION - count)):
            others.popitem(last=False)[0].set()
        self._scheduled = bool(urgent or others)
        if self._scheduled:
            asyncio.get_running_loop().call_soon(self._wake)
