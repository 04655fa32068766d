"""Query and key norms, rotary embedding, and the write to the KV cache."""

import torch
from torch import Tensor

from tokenloom.kernels.cpu.linear import normalize
from tokenloom.kernels.data import Heads, LayerCache, Norm, Tokens


def rope_and_store(
    qkv: Tensor,
    heads: Heads,
    tokens: Tokens,
    cache: LayerCache,
    rotary: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
) -> Tensor:
    qk, values = qkv.unflatten(1, (-1, heads.dim)).split([heads.query + heads.kv, heads.kv], 1)
    queries, keys = qk.split([heads.query, heads.kv], 1)
    if qk_norms is not None:
        queries.copy_(normalize(queries, qk_norms[0]))
        keys.copy_(normalize(keys, qk_norms[1]))
    if rotary is not None:
        cos, sin = rotary[tokens.places, None].chunk(2, dim=-1)
        low, high = qk.chunk(2, dim=-1)
        qk.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))

    block_size = cache.keys.shape[2]
    blocks = cache.table[tokens.slots, tokens.places // block_size]
    offsets = tokens.places % block_size
    cache.keys[blocks, :, offsets] = keys
    cache.values[blocks, :, offsets] = values
    return qkv[:, : heads.query * heads.dim]
