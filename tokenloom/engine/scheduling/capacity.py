"""Who may hold KV, and who gives it up."""

from collections.abc import Collection
from typing import Protocol

from tokenloom.engine.scheduling.sequence import Sequence


class CapacityPolicy(Protocol):
    def admits(self, spare_blocks: int, others: int) -> bool:
        """`spare_blocks` would be free once the newcomer has KV for the tokens it has now."""

    def victim(self, running: Collection[Sequence]) -> Sequence:
        """The one to pause, when a running sequence needs a block and none is free."""


class MaxUtilization:
    """Reserves only the next step, and pauses the newest when blocks run short."""

    def __init__(self, total_blocks: int) -> None:
        self._headroom = total_blocks // 100

    def admits(self, spare_blocks: int, others: int) -> bool:
        # Without some headroom, a newcomer would be paused before its first few tokens.
        return spare_blocks >= min(others, self._headroom)

    def victim(self, running: Collection[Sequence]) -> Sequence:
        return max(running, key=lambda sequence: sequence.key)
