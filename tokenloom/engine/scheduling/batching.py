"""Who runs in a step, and with how many tokens."""

import numpy as np

from tokenloom.engine.frames import Ints


def share_budget(owed: Ints, budget: int) -> Ints:
    """Single tokens go first, so that no stream waits; then each prompt takes all that it can."""
    if owed.sum() <= budget:
        return owed
    long = np.where(owed > 1, owed, 0)
    left = budget - np.count_nonzero(owed == 1) - (np.cumsum(long) - long)
    return np.where(owed > 1, np.clip(left, 0, long), owed).astype(np.int32)
