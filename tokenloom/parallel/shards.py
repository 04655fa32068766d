"""Which part of a model a rank holds. Shards may be uneven."""

from itertools import accumulate, pairwise

_ALIGNMENT = 64  # matrix units are slower on widths that are not a multiple of a few words


def even_share(total: int, rank: int, size: int) -> range:
    return range(total * rank // size, total * (rank + 1) // size)


def aligned_share(total: int, rank: int, size: int) -> range:
    """An even share, with its edges moved to round numbers where that leaves all ranks some."""
    unit = _ALIGNMENT
    while unit > 1 and (total % unit or total // unit < 4 * size):
        unit //= 2
    units = even_share(total // unit, rank, size)
    return range(units.start * unit, units.stop * unit)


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


def vocabulary_rows(vocab_size: int, size: int) -> int:
    """The same on all ranks, as a gather needs. The rows past the last token are padding."""
    return vocab_size if size == 1 else -(-vocab_size // (size * _ALIGNMENT)) * _ALIGNMENT


def stage_layers(layers: int, stages: int, head_cost: float) -> list[range]:
    """The slowest stage sets the pace, and the last also runs a head that costs so many layers."""
    counts = [1] * stages
    for _ in range(layers - stages):
        costs = [*counts[:-1], counts[-1] + head_cost]
        # Later stages first: the first one also holds the embedding.
        counts[min(reversed(range(stages)), key=costs.__getitem__)] += 1
    return [range(*edges) for edges in pairwise([0, *accumulate(counts)])]
