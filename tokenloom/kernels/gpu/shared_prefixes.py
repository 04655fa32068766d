"""Finds the decoding sequences whose block tables start alike, to read those blocks only once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MOST_PREFIXES = 16
FEWEST_MEMBERS = 4
# Keys that a step must be spared before one more kernel and a merge a token pay for themselves.
_LEAST_SAVING = 8192
_SHORTEST_PREFIX = 128


@dataclass(frozen=True)
class SharedPrefix:
    members: NDArray[np.intp]  # indices into the sequences given
    blocks: int

    @property
    def saving(self) -> int:
        return (len(self.members) - 1) * self.blocks


def find_shared_prefixes(
    table: NDArray[np.int32], slots: NDArray[np.int32], lengths: NDArray[np.int32], block_size: int
) -> list[SharedPrefix]:
    """A sequence is in one prefix at most, and its newest token is never part of it."""
    if len(slots) < FEWEST_MEMBERS:
        return []
    full = (lengths - 1) // block_size
    found = _best(table, slots, full, np.arange(len(slots)), -(-_SHORTEST_PREFIX // block_size))
    found = sorted(found, key=lambda prefix: -prefix.saving)[:MOST_PREFIXES]
    return found if sum(prefix.saving for prefix in found) * block_size >= _LEAST_SAVING else []


def _best(
    table: NDArray[np.int32],
    slots: NDArray[np.int32],
    full: NDArray[np.int32],
    among: NDArray[np.intp],
    depth: int,
    levels: int = 4,
) -> list[SharedPrefix]:
    """Walk the tree of prefixes: take a branch whole, or its branches if they save more."""
    among = among[full[among] >= depth]
    if len(among) < FEWEST_MEMBERS or not levels:
        return []
    branches = table[slots[among], depth - 1]
    blocks, sizes = np.unique(branches, return_counts=True)
    found = []
    for branch in np.argsort(-sizes)[:MOST_PREFIXES]:
        if sizes[branch] < FEWEST_MEMBERS:
            break
        members = among[branches == blocks[branch]]
        rows = table[slots[members], : full[members].min()]
        whole = SharedPrefix(members, int((rows == rows[0]).all(0).cumprod().sum()))
        deeper = _best(table, slots, full, members, max(whole.blocks, depth) + 1, levels - 1)
        if sum(prefix.saving for prefix in deeper) > whole.saving:
            found += deeper
        elif whole.blocks:
            found.append(whole)
    return found
