"""The decoder-only transformer that a `ModelSpec` describes. It knows nothing of requests."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from tokenloom.engine.models.spec import ModelSpec, Rope
from tokenloom.kernels.data import Activation, Heads, LayerCache, Norm, Tokens
from tokenloom.kernels.interface import Kernels
from tokenloom.parallel.collectives import Group
from tokenloom.parallel.layers import ColumnLinear, Outputs, RowLinear, VocabularyTable, Weights
from tokenloom.parallel.shards import aligned_share, head_share

HEAD = "lm_head.weight"
Attend = Callable[[Tensor, LayerCache], Tensor]
Probe = Callable[[str, Tensor], None]  # gets the residual stream, and what has just added to it


class Decoder:
    """One rank's part of it: its share of `layers`, and of the ends that those touch."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        weights: Weights,
        group: Group,
        layers: range,
        length: int,
    ) -> None:
        names, shape = spec.names, (spec.vocab_size, spec.hidden_size)
        table = cache(lambda name: VocabularyTable(kernels, weights, group, name, shape))
        embedding = f"{names.embedding}.weight"
        self._kernels = kernels
        self._embedding = table(embedding) if layers.start == 0 else None
        self._positions = None
        if names.positions and layers.start == 0:
            self._positions = weights.whole(
                f"{names.positions}.weight", spec.max_positions, shape[1]
            )
        self._rotary = _rotary_table(spec.rope, length, weights.device) if spec.rope else None
        self._layers = {
            index: Layer(spec, names.layer.format(index), kernels, weights, group)
            for index in layers
        }
        if layers.stop == len(spec.windows):
            self._norm = _norm(spec, weights, names.final_norm, spec.hidden_size)
            self._head = table(embedding if spec.tied else HEAD)
        self.linears = weights.linears
        self.windows = [spec.windows[index] for index in layers]
        self.group_heads = [_heads(spec, rank, group.size) for rank in range(group.size)]
        self.heads = self.group_heads[group.rank]

    def forward(
        self, hidden: Tensor, tokens: Tokens, caches: list[LayerCache], attend: Attend, probe: Probe
    ) -> None:
        """Take `hidden`, [tokens, hidden size], through the layers. The first stage fills it."""
        if self._embedding is not None:
            self._embedding.embed(tokens.ids, hidden)
        if self._positions is not None:
            hidden += self._positions.index_select(0, tokens.positions)
        if self._embedding is not None:
            probe("embedding", hidden)
        for (index, layer), kv in zip(self._layers.items(), caches, strict=True):
            layer.attention(hidden, tokens, kv, self._rotary, attend)
            probe(f"layers.{index}.attention", hidden)
            layer.mlp(hidden)
            probe(f"layers.{index}.mlp", hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head.logits(hidden, self._norm)

    def normalize(self, hidden: Tensor) -> Tensor:
        """What the output head sees."""
        return self._kernels.normalize(hidden, self._norm)


class Layer:
    def __init__(
        self, spec: ModelSpec, at: str, kernels: Kernels, weights: Weights, group: Group
    ) -> None:
        names, hidden, dim = spec.names, spec.hidden_size, spec.head_dim
        queries, kv = head_share(spec.query_heads, spec.kv_heads, group.rank, group.size)
        inner = aligned_share(spec.inner_size, group.rank, group.size)
        self._heads = _heads(spec, group.rank, group.size)
        self._kernels = kernels

        self._attention_norm = _norm(spec, weights, at + names.attention_norm, hidden)
        qkv = _qkv_outputs(spec, at, queries, kv)
        self._qkv = ColumnLinear(kernels, weights, hidden, qkv, spec.qkv_bias)
        self._qk_norms = names.qk_norms and (
            _norm(spec, weights, at + names.qk_norms[0], dim),
            _norm(spec, weights, at + names.qk_norms[1], dim),
        )
        self._attention_out = RowLinear(
            kernels, weights, group, at + names.attention_out, (hidden, spec.query_heads * dim),
            qkv[0].share, spec.attention_out_bias,
        )  # fmt: skip

        self._mlp_norm = _norm(spec, weights, at + names.mlp_norm, hidden)
        mlp_in = [Outputs(at + name, spec.inner_size, inner) for name in names.mlp_in]
        self._mlp_in = ColumnLinear(kernels, weights, hidden, mlp_in, spec.mlp_bias)
        self._activation = Activation.SWIGLU if len(mlp_in) == 2 else Activation.GELU_TANH
        self._mlp_out = RowLinear(
            kernels, weights, group, at + names.mlp_out, (hidden, spec.inner_size),
            inner, spec.mlp_bias,
        )  # fmt: skip

    def attention(
        self,
        hidden: Tensor,
        tokens: Tokens,
        cache: LayerCache,
        rotary: Tensor | None,
        attend: Attend,
    ) -> None:
        qkv = self._qkv(hidden, self._attention_norm)
        query = self._kernels.rope_and_store(
            qkv, self._heads, tokens, cache, rotary, self._qk_norms
        )
        self._attention_out.add_to(hidden, attend(query, cache))

    def mlp(self, hidden: Tensor) -> None:
        self._mlp_out.add_to(hidden, self._mlp_in(hidden, self._mlp_norm, self._activation))


def _heads(spec: ModelSpec, rank: int, size: int) -> Heads:
    queries, kv = head_share(spec.query_heads, spec.kv_heads, rank, size)
    return Heads(len(queries), len(kv), spec.head_dim)


def _norm(spec: ModelSpec, weights: Weights, name: str, size: int) -> Norm:
    bias = weights.whole(f"{name}.bias", size) if spec.layer_norm else None
    return Norm(weights.whole(f"{name}.weight", size), bias, spec.norm_eps)


def _qkv_outputs(spec: ModelSpec, at: str, queries: range, kv: range) -> list[Outputs]:
    names, dim = spec.names.qkv, spec.head_dim
    totals = [spec.query_heads * dim, spec.kv_heads * dim, spec.kv_heads * dim]
    starts = [0, 0, 0]
    if len(names) == 1:
        names, starts, totals = names * 3, [0, *accumulate(totals[:2])], [sum(totals)] * 3
    return [
        Outputs(at + name, total, range(start + heads.start * dim, start + heads.stop * dim))
        for name, total, start, heads in zip(names, totals, starts, (queries, kv, kv), strict=True)
    ]


def _rotary_table(rope: Rope, length: int, device: torch.device) -> Tensor:
    # Angles in float32, as in training: at long range their rounding is part of the model.
    positions = torch.arange(length, dtype=torch.float32, device=device)
    angles = positions[:, None] * torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
