"""Gated DeltaNet and Mamba-2 in torch. Sequences with equally many tokens run as one batch."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.data import Batch, History, Shape, Tokens
from tokenloom.kernels.recurrent import (
    L2_NORM_EPS,
    LayerState,
    RecurrentHeads,
    RecurrentStates,
    RecurrentWeights,
)

_CHUNK = 64  # The tokens of a prompt that one set of matmuls covers.
_MAX_GATHERED = 1 << 21  # The values of state in one batch. More would leave the CPU's caches.


class _Run(NamedTuple):
    """The inputs of one layer for sequences that have equally many tokens."""

    x: Tensor  # [sequences, tokens, q | k | v | z]
    gates: Tensor  # [sequences, tokens, a | b]
    slots: Tensor
    starts: Tensor  # The cache position of each sequence's first token.
    weights: RecurrentWeights
    state: LayerState


class TorchRecurrence:
    """Implements `Recurrence`. It commits drafts by running the accepted ones again."""

    def __init__(self, heads: RecurrentHeads) -> None:
        self._heads = heads
        self._rows: list[Tensor] = []  # each [sequences, tokens]: indices among the step's tokens
        self._draft_rows: list[Tensor] = []
        self._drafts: dict[int, dict[int, _Run]] = defaultdict(dict)  # by slot, and then by layer

    def plan(self, batch: Batch) -> None:
        firsts = np.cumsum(batch.counts) - batch.counts
        drafts = np.zeros_like(batch.counts) if batch.drafts is None else batch.drafts
        counts, size = batch.counts - drafts, self._heads.matrix_bytes // 4
        self._rows = []
        for count in np.unique(counts):
            rows = torch.from_numpy(firsts[counts == count, None] + np.arange(count))
            self._rows += rows.split(max(_MAX_GATHERED // size, 1))
        self._draft_rows = [
            torch.arange(first + 1, first + 1 + count)[None]
            for first, count in zip(firsts[drafts > 0], drafts[drafts > 0], strict=True)
        ]

    def __call__(
        self,
        x: Tensor,
        gates: Tensor,
        weights: RecurrentWeights,
        state: LayerState,
        tokens: Tokens,
        shape: Shape,
    ) -> Tensor:
        def gather(rows: Tensor) -> _Run:
            slots, starts = tokens.slots[rows[:, 0]], tokens.cache_positions[rows[:, 0]]
            return _Run(x[rows], gates[rows], slots.long(), starts.long(), weights, state)

        heads = self._heads
        out = x.new_zeros(len(x), heads.widths[2], dtype=torch.float32)
        for rows in self._rows:
            out[rows] = _advance(heads, gather(rows), store=True)
        for rows in self._draft_rows:
            run = gather(rows)
            out[rows] = _advance(heads, run, store=False)
            self._drafts[int(run.slots)][state.index] = run
        return _gated_norm(heads, out, x[:, heads.channels :], weights)

    def commit(self, states: RecurrentStates, sequences: Tensor, history: History) -> None:
        for slot, *_, sample_rows in sequences.tolist():
            for run in self._drafts.pop(slot).values() if sample_rows > 1 else ():
                if accepted := int(history.lengths[slot] - run.starts):
                    kept = run._replace(x=run.x[:, :accepted], gates=run.gates[:, :accepted])
                    _advance(self._heads, kept, store=True)

    def fork(self, states: RecurrentStates, slots: Tensor, sources: Tensor) -> None:
        moved = slots != sources
        states.rows[slots[moved]] = states.rows[sources[moved]]


def _advance(heads: RecurrentHeads, run: _Run, store: bool) -> Tensor:
    """Return the outputs before their norm. With `store`, leave the new state in its slot."""
    weights, state = run.weights, run.state
    query, key, value = _convolve(heads, run, store).split(heads.widths, -1)
    # From here on, tensors are [sequences, value heads, tokens, ...].
    query, key = (
        part.unflatten(2, (heads.key, -1)).transpose(1, 2).repeat_interleave(heads.group, 1)
        for part in (query, key)
    )
    value = value.unflatten(2, (heads.value, -1)).transpose(1, 2)
    a, b = run.gates.float().mT.tensor_split([heads.value], 1)
    gain = step = F.softplus(a + weights.step_bias.float()[:, None]).clamp(*weights.step_limits)
    log_decay = -weights.log_decay.float().exp()[:, None] * step
    if heads.delta_rule:
        query, key = (
            part * torch.rsqrt(part.square().sum(-1, keepdim=True) + L2_NORM_EPS)
            for part in (query, key)
        )
        query, gain = query * heads.key_dim**-0.5, b.sigmoid()

    matrices = state.matrices[run.slots]
    matrices[run.starts == 0] = 0
    parts = (part.split(_CHUNK, 2) for part in (query, key, value, log_decay, gain))
    out = torch.cat([_chunk(heads, matrices, *chunk) for chunk in zip(*parts, strict=True)], 2)
    if store:
        state.matrices[run.slots] = matrices
    if weights.skip is not None:
        out += weights.skip.float()[:, None, None] * value
    return out.transpose(1, 2).flatten(2)


def _convolve(heads: RecurrentHeads, run: _Run, store: bool) -> Tensor:
    """Return the queries, keys and values, as float32 [sequences, tokens, channels]."""
    width, count, slots = heads.conv_width, run.x.shape[1], run.slots[:, None]
    positions = run.starts[:, None] + torch.arange(-width, 0, device=slots.device)
    earlier = run.state.inputs[slots, positions % width].masked_fill(positions[..., None] < 0, 0)
    inputs = torch.cat([earlier, run.x[..., : heads.channels]], 1)
    if store:
        run.state.inputs[slots, (positions + count) % width] = inputs[:, count:]
    taps, bias = run.weights.conv.float().T, run.weights.conv_bias
    out = torch.zeros_like(inputs[:, width:], dtype=torch.float32)
    for index, tap in enumerate(taps, 1):
        out.addcmul_(inputs[:, index : index + count], tap)
    return F.silu(out if bias is None else out + bias)


def _chunk(
    heads: RecurrentHeads,
    matrices: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    gain: Tensor,
) -> Tensor:
    """Advance `matrices` in place over a chunk of tokens, and return the tokens' outputs."""
    total = log_decay.cumsum(-1)[..., None]
    from_start, to_end = total.exp(), (total[..., -1:, :] - total).exp()
    decay = (total - total.mT).clamp(max=0).exp().tril()  # from each token to each later one
    if heads.delta_rule:
        # Each token's write depends on those before it, which makes a triangular system.
        value = value - from_start * (key @ matrices.mT)
        overlaps = gain[..., None] * (key @ key.mT) * decay
        writes = torch.linalg.solve_triangular(
            overlaps, gain[..., None] * value, upper=False, unitriangular=True
        )
    else:
        writes = gain[..., None] * value
    out: Tensor = from_start * (query @ matrices.mT) + (query @ key.mT * decay) @ writes
    matrices.mul_(from_start[..., -1:, :])
    matrices.flatten(0, 1).baddbmm_((to_end * writes).mT.flatten(0, 1), key.flatten(0, 1))
    return out


def _gated_norm(heads: RecurrentHeads, out: Tensor, z: Tensor, weights: RecurrentWeights) -> Tensor:
    out, gate = (part.unflatten(1, (-1, heads.norm_width)) for part in (out, F.silu(z.float())))
    gain, eps = weights.norm.weight.view(-1, heads.norm_width), weights.norm.eps
    if heads.delta_rule:
        out = F.rms_norm(out, (heads.norm_width,), eps=eps) * gate
    else:
        out = F.rms_norm(out * gate, (heads.norm_width,), eps=eps)
    return (out * gain).flatten(1).to(z.dtype)
