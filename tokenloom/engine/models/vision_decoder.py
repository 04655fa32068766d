"""A decoder in which some tokens of a step are rows of media."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.engine.models.decoder import Attend, Decoder, Probe
from tokenloom.engine.models.towers import build_tower
from tokenloom.engine.models.vision import VisionSpec
from tokenloom.kernels.data import LayerCache, Tokens
from tokenloom.kernels.interface import Kernels
from tokenloom.parallel.collectives import Group
from tokenloom.parallel.layers import Weights


class VisionDecoder(Decoder):
    """The rotary table has a spare row for each token of a step, after those of the positions.

    A token whose position is such a row turns as that row says, which can be on three axes, and
    keeps what the residual stream holds in place of an embedding. Its id stays the placeholder's.
    """

    def __init__(
        self,
        spec: VisionSpec,
        kernels: Kernels,
        weights: Weights,
        group: Group,
        layers: range,
        length: int,
        step_tokens: int,
    ) -> None:
        super().__init__(spec, kernels, weights, group, layers, length + step_tokens)
        self.vision, self.first_spare, self._given = spec.vision, length, spec.vocab_size
        # The other ranks of a tensor group add zeros to the first one's embeddings.
        first = layers.start == 0 and group.rank == 0
        self.tower = build_tower(spec.vision, spec.hidden_size, weights) if first else None
        pairs = torch.tensor(spec.vision.sections or [spec.head_dim // 2])
        self._axes = torch.repeat_interleave(pairs).repeat(2).to(weights.device)  # by column

    def turn(self, tokens: Tensor, positions: Tensor) -> None:
        """Fill the spare rows of these tokens of a step, from their positions, [tokens, 3]."""
        assert self._rotary is not None
        turns = self._rotary.gather(0, positions.index_select(1, self._axes))
        self._rotary[self.first_spare :].index_copy_(0, tokens, turns)

    def forward(
        self,
        hidden: Tensor,
        tokens: Tokens,
        caches: list[LayerCache],
        attend: Attend,
        probe: Probe,
        wanted: Tensor | None = None,
    ) -> None:
        if self._embedding is not None:
            ids = tokens.ids.masked_fill(tokens.positions >= self.first_spare, self._given)
            tokens = replace(tokens, ids=ids)
        super().forward(hidden, tokens, caches, attend, probe, wanted)
