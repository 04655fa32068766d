"""The arguments of multi-head latent attention (MLA), and what it computes.

A token keeps one *latent* vector, and one RoPE key that all heads share. A head's key is
`up_keys @ latent`, followed by the RoPE key, and its value is `up_values @ latent`. A head's query
likewise has a *content* part, followed by a RoPE part.

The same attention can be computed in two ways:

    expanded  make every head's keys and values, and attend as usual
    absorbed  multiply the queries' content by `up_keys`, attend to the latents themselves as both
              keys and values, and multiply the result by `up_values`

In the cache, a token is one KV head that is cut in two. `LayerCache.keys` has the first half of the
latent, then the first dimension of each RoPE pair. `LayerCache.values` has the other halves. So it
is stored only once, and pages are copied, offloaded and sent as any others are.
"""

from dataclasses import dataclass

from torch import Tensor

from tokenloom.kernels.data import Heads, Norm, RopeArgs


@dataclass(frozen=True, kw_only=True)
class LatentHeads(Heads):
    """One rank's heads in a layer with latent attention. `dim` is the size of a query."""

    latent_dim: int
    rope_dim: int
    value_dim: int

    @property
    def content_dim(self) -> int:
        """The dimensions of a query or a key that RoPE leaves alone."""
        return self.dim - self.rope_dim


@dataclass(frozen=True, kw_only=True)
class LatentArgs(RopeArgs):
    """What a back end for `LatentHeads` takes besides the queries, which have not been rotated."""

    # [tokens, latent | RoPE key], before the norm and RoPE. It may be columns of a wider tensor.
    compressed: Tensor
    norm: Norm  # of the latent
    up: Tensor  # [heads, content dim + value dim, latent dim]: `up_keys`, then `up_values`
    interleaved: bool  # Whether RoPE pairs neighbouring dimensions, and not those half apart.
