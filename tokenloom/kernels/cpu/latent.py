"""Latent attention in torch. It is always absorbed, so no head's keys or values are ever made."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.cpu.attention import Gather, GatheredAttention, cache_entries
from tokenloom.kernels.cpu.linear import normalize
from tokenloom.kernels.data import Heads, LayerCache, RopeArgs, Shape, Tokens
from tokenloom.kernels.latent import LatentArgs, LatentHeads


class GatheredLatentAttention(GatheredAttention):
    """Implements `Attention` for `LatentHeads`, as attention with one KV head."""

    def __init__(self, heads: LatentHeads) -> None:
        super().__init__(Heads(heads.query, 1, heads.latent_dim + heads.rope_dim))
        self._latent = heads

    def __call__(
        self,
        x: Tensor,
        cache: LayerCache,
        tokens: Tokens,
        shape: Shape,
        rope: RopeArgs | None = None,
    ) -> Tensor:
        assert isinstance(rope, LatentArgs) and rope.rotary is not None
        heads, cos_sin = self._latent, rope.rotary[tokens.positions, None]
        latent, key = rope.compressed[:, None].split([heads.latent_dim, heads.rope_dim], 2)
        new = _in_halves(normalize(latent, rope.norm), key, cos_sin, rope.interleaved)
        entries = cache_entries(cache, 1, tokens.slots[:, None], tokens.cache_positions[:, None])
        for store, half in zip((cache.keys, cache.values), new.unbind(2), strict=True):
            store.flatten(0, 2).index_copy_(0, entries.flatten(), half[:, 0])

        up_keys, up_values = rope.up.split([heads.content_dim, heads.value_dim], 1)
        content, query = x.unflatten(1, (-1, heads.dim)).tensor_split([heads.content_dim], 2)
        absorbed = torch.einsum("thc,hcl->thl", content, up_keys)
        query = _in_halves(absorbed, query, cos_sin, rope.interleaved)
        mixed = self._attend_all(query.flatten(1), cache, tokens).view(query.shape)
        latents = mixed[..., : heads.latent_dim // 2].flatten(2)
        return torch.einsum("thl,hvl->thv", latents, up_values).flatten(1).contiguous()

    def _attend(self, query: Tensor, cache: LayerCache, gather: Gather) -> Tensor:
        """The values are the whole keys, since SDPA needs equal sizes to run in bounded memory."""
        (sequences, count), dim = gather.rows.shape, self._heads.dim
        halves = (
            one.flatten(0, 2).index_select(0, gather.entries) for one in (cache.keys, cache.values)
        )
        keys = torch.cat([*halves], 1).view(sequences, 1, -1, dim)
        queries = query.view(sequences, count, -1, dim)
        if count > 1:  # A single token's heads stand as its queries, so its keys are read once.
            queries = queries.transpose(1, 2)
        out = F.scaled_dot_product_attention(
            queries, keys, keys, gather.mask, scale=self._latent.scale, enable_gqa=True
        )
        return out.transpose(1, 2).reshape(query.shape)


def _in_halves(latent: Tensor, rotated: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to `rotated`, and return [tokens, heads, 2, half], laid out as in the cache."""
    cos, sin = cos_sin.chunk(2, 2)
    low, high = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, 2)
    pairs = torch.stack([low * cos - high * sin, high * cos + low * sin], 2)
    return torch.cat([latent.unflatten(2, (2, -1)), pairs.to(latent.dtype)], 3)
