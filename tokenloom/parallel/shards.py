"""Which part of a layer a tensor-parallel rank holds. Shards may be uneven."""

from typing import Protocol

from torch import Tensor


class TensorGroup(Protocol):
    """The ranks that split each layer between them."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""


class Alone:
    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor) -> None:
        pass


def even_share(total: int, rank: int, size: int) -> range:
    return range(total * rank // size, total * (rank + 1) // size)


def head_share(query_heads: int, kv_heads: int, rank: int, size: int) -> tuple[range, range]:
    """A rank's query and KV heads: whole groups, or part of one with its KV head replicated."""
    group = query_heads // kv_heads
    if size <= kv_heads:
        kv = even_share(kv_heads, rank, size)
        return range(kv.start * group, kv.stop * group), kv
    head = next(head for head in range(kv_heads) if rank in even_share(size, head, kv_heads))
    ranks = even_share(size, head, kv_heads)
    part = even_share(group, ranks.index(rank), len(ranks))
    return range(head * group + part.start, head * group + part.stop), range(head, head + 1)
