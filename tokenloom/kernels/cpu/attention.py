"""Paged attention by gathering each sequence's keys and values for torch's own attention."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.data import Batch, Heads, LayerCache, Shape, Tokens


@dataclass(frozen=True)
class _Gather:
    """Sequences that one attention call covers."""

    rows: Tensor  # [sequences, queries]: index among the step's tokens
    entries: Tensor  # [sequences * kv heads * keys]: row of the flattened cache
    visible: Tensor  # bool [sequences, 1, queries, keys]


class GatheredAttention:
    def __init__(self, heads: Heads) -> None:
        self.graph_shapes: list[Shape] = []
        self._heads = heads
        self._rows: list[Tensor] = []
        self._gathers: dict[int, list[_Gather]] = {}  # by block table: its layers share them

    def plan(self, batch: Batch) -> Shape:
        firsts = np.cumsum(batch.counts) - batch.counts
        # Sequences go together when padding them to one length at most doubles the work.
        kinds = batch.counts.astype(np.int64) * 64 + np.log2(batch.lengths).astype(np.int64)
        self._rows = [
            torch.from_numpy(firsts[kinds == kind, None] + np.arange(kind // 64))
            for kind in np.unique(kinds)
        ]
        self._gathers = {}
        return Shape(int(batch.counts.sum()))

    def __call__(self, query: Tensor, cache: LayerCache, tokens: Tokens, shape: Shape) -> Tensor:
        heads, table = self._heads, cache.table.data_ptr()
        if table not in self._gathers:
            self._gathers[table] = [self._gather(rows, cache, tokens) for rows in self._rows]
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        for gather in self._gathers[table]:
            sequences, count = gather.rows.shape
            keys, values = (
                part.view(-1, heads.dim)
                .index_select(0, gather.entries)
                .view(sequences, heads.kv, -1, heads.dim)
                for part in (cache.keys, cache.values)
            )
            queries = query[gather.rows]
            if count == 1:  # a group's heads stand in for queries, so its keys are read once
                queries = queries.view(sequences, heads.kv, heads.group, heads.dim)
                mixed = F.scaled_dot_product_attention(queries, keys, values, gather.visible)
            else:
                queries = queries.view(sequences, count, heads.query, heads.dim).transpose(1, 2)
                mixed = F.scaled_dot_product_attention(
                    queries, keys, values, gather.visible, enable_gqa=True
                ).transpose(1, 2)
            out[gather.rows] = mixed.reshape(sequences, count, -1)
        return out

    def _gather(self, rows: Tensor, cache: LayerCache, tokens: Tokens) -> _Gather:
        device, block_size = cache.keys.device, cache.keys.shape[2]
        rows = rows.to(device)
        places = tokens.places[rows].long()
        window = cache.window or cache.table.shape[1] * block_size
        oldest, newest = (places[:, :1] - window + 1).clamp(min=0), places[:, -1:]
        key_places = oldest + torch.arange(int((newest - oldest).max()) + 1, device=device)
        ages = places[:, None, :, None] - key_places[:, None, None, :]
        # Padding repeats the newest key: what lies behind it may be another request's NaN.
        key_places = torch.minimum(key_places, newest)
        blocks = cache.table[tokens.slots[rows[:, :1]], key_places // block_size].long()
        pages = blocks[:, None] * self._heads.kv + torch.arange(self._heads.kv).to(device)[:, None]
        entries = pages * block_size + key_places[:, None] % block_size
        return _Gather(rows, entries.flatten(), (ages >= 0) & (ages < window))
