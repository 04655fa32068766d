"""The operations that both kernel sets implement. Their behaviour is specified here."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.kernels.data import (
    Activation,
    AdapterLimits,
    AttentionLimits,
    Batch,
    BeamSearches,
    ExpertWeights,
    Heads,
    History,
    LayerCache,
    LoraLayer,
    LoraShard,
    Matrix,
    Norm,
    RopeArgs,
    SampleRows,
    Shape,
    ShardedNorm,
    Tokens,
)
from tokenloom.kernels.recurrent import (
    LayerState,
    RecurrentLimits,
    RecurrentStates,
    RecurrentWeights,
)
from tokenloom.kernels.regions import Allocate


class Kernels(Protocol):
    """All the tensor operations of a step, for one device."""

    def compiling(self) -> AbstractContextManager[None]:
        """Return a context in which calls only compile their kernels and give undefined results."""

    def attention(self, limits: AttentionLimits, dtype: torch.dtype) -> Attention:
        """Create an attention back end, with buffers for steps within `limits`."""

    def recurrence(self, limits: RecurrentLimits, dtype: torch.dtype) -> Recurrence:
        """Create a back end for recurrent layers, with buffers for steps within `limits`."""

    def adapters(
        self, limits: AdapterLimits, dtype: torch.dtype, *, empty: Allocate = torch.empty
    ) -> AdapterKernels:
        """Create the LoRA kernels, with memory from `empty` for the adapter slots in `limits`."""

    def gather_tokens(
        self,
        sequences: Tensor,
        shifts: Tensor,
        history: History,
        tokens: Tokens,
        sample_rows: SampleRows,
    ) -> None:
        """Fill `tokens` and `sample_rows` from the history, and advance the history's lengths.

        A row of `sequences` is (slot, first token, token count, first sample row, sample row
        count), and a row of zeros is padding. A sequence's sample rows are its last tokens. A
        token's position is its cache position plus its entry in `shifts`, which is then reset to 0.
        """

    def embed(self, ids: Tensor, weight: Tensor, first: int, vocab_size: int, out: Tensor) -> None:
        """Write the embeddings of `ids` to `out`.

        `weight` holds this rank's rows, from id `first` on, and ids of other ranks get zeros. For
        an id past the vocabulary, the rank whose `first` is 0 leaves `out` as it is, so that the
        caller can supply that embedding.
        """

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Return norm(x). With `residual`, add it into that tensor and return the sum.

        The sum is multiplied by the norm's `sum_scale`, if it has one.
        """

    def normalize_in_place(self, x: Tensor, norm: Norm) -> None:
        """Overwrite `x`, which must be contiguous, with norm(x)."""

    def normalize_projections(
        self,
        qkv: Tensor,
        norms: tuple[ShardedNorm, ShardedNorm],
        all_reduce: Callable[[Tensor], None],
    ) -> None:
        """Normalize all of each token's queries as one vector, and all of its keys, in place.

        `all_reduce` sums a tensor over the ranks, which hold the other heads.
        """

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
        residual: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Return activation(norm(x) @ weight.T + bias), added into `residual` if that is given.

        With an FP8 weight, norm(x) may be quantized to FP8 too, with one scale for each row.
        """

    def matmul(self, x: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
        """Return x @ weight.T, added into `total` if given, for sizes that warm-up cannot know."""

    def rope_and_store(
        self, qkv: Tensor, heads: Heads, tokens: Tokens, cache: LayerCache, rope: RopeArgs
    ) -> Tensor:
        """Apply RoPE, write K and V to the cache, and return the queries. Overwrites `qkv`."""

    def fused_moe(
        self,
        hidden: Tensor,
        norm: Norm | None,
        weights: ExpertWeights,
        count: Tensor,
        add: bool,
        router_input: Tensor | None = None,
    ) -> None:
        """Run a mixture of experts on norm(hidden), or on `hidden` itself if `norm` is None.

        The output is added to `hidden` if `add` is true, and otherwise replaces it. `count` is
        int32 [1]: rows from there on are padding, and their output is undefined. The router reads
        what the experts do, unless `router_input` is given.
        """

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Turn contiguous float32 `logits` into log-probabilities in place, and return them."""

    def top_tokens(self, values: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return each row's `count` largest values from the largest on, and their int64 ids."""

    def apply_penalties(
        self, logits: Tensor, sample_rows: SampleRows, history: History, settings: Tensor
    ) -> None:
        """Apply repetition, presence and frequency penalties to `logits`, in place.

        `settings` is float32 [slots, (repetition, presence, frequency, prompt length)].
        """

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """Set the logits of disallowed tokens in `rows` to minus infinity, in place.

        `masks` is int32 [rows, vocabulary / 32]. A set bit allows a token, lowest bit first.
        """

    def select_beams(
        self,
        values: Tensor,
        ids: Tensor,
        searches: BeamSearches,
        beam_state: Tensor,
        tokens: Tensor,
        sources: Tensor,
    ) -> Tensor:
        """Choose the beams that continue, from each beam's sorted top log-probabilities and ids.

        This writes each beam's next token to `tokens` and its parent's slot to `sources`, both by
        sample row, and updates `beam_state`, float32 [slots, (cumulative log-probability, rank)]. A
        parent's best child keeps the parent's slot, so little KV is copied, and no slot is both a
        source and a target.

        The result is float32 [searches, 2, largest width, (cumulative log-probability, parent,
        token, beam index)]: first the best candidates overall, then the best that are not end
        tokens.
        """

    def fork_sequences(
        self,
        slots: Tensor,
        sources: Tensor,
        history: History,
        kv: Tensor,
        table: Tensor,
        uniform: bool,
    ) -> None:
        """Give each of `slots` the tokens and KV of its source slot, in one cache group.

        Full blocks are shared, and the last block is copied. A slot and its source must have the
        same length, and a source must not itself be overwritten. Unless `uniform`, some layers lay
        their tokens out otherwise than `kv`'s shape says, so no part of that block can be left out.
        """

    def cutoffs(self, logits: Tensor, sample_rows: SampleRows, settings: Tensor) -> Tensor:
        """Return each row's smallest logit that passes top-k, top-p and min-p.

        A row without these filters gets minus infinity. `settings` is float32 [slots, (temperature,
        top-k, top-p, min-p)].
        """

    def sample(
        self,
        logits: Tensor,
        sample_rows: SampleRows,
        history: History,
        settings: Tensor,
        seeds: Tensor,
        cutoffs: Tensor | None,
    ) -> Tensor:
        """Sample an int32 token for each row by Gumbel argmax, or return a value from `codes.py`.

        The token of a sequence's last row is also appended to its history. The noise depends only
        on the position, the token id and `seeds`, int32 [slots, 2], so batching does not change it.
        `settings` is as for `cutoffs`.
        """

    def propose_ngrams(
        self, slots: Tensor, depths: Tensor, history: History, ngram: int, vocab_size: int
    ) -> None:
        """Write `depths` draft tokens after each sequence's last token, by n-gram lookup.

        The drafts are what followed an earlier occurrence of the sequence's last tokens, of which
        up to `ngram` are matched. The longest match wins, and among those the most recent.
        """

    def start_drafts(
        self, plan: Tensor, history: History, cache_positions: Tensor, states: Tensor, ends: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gather a draft head's inputs for each level of drafts, once a step is committed.

        `plan` is int32 [3, sequences]: the slot, the first row in the step, and the number of
        drafts, which is 0 for padding. `cache_positions` and `states` are by row of the step.

        Return the state of each sequence's last token with KV, and int32 [1 + 2 * levels,
        sequences] with rows of whole 16 bytes. That has the id of the token after it, then each
        level's cache position, and then the position of each level's draft, or -1 beyond the
        sequence's number. The drafts' positions also go into `ends`, which is [levels, slots].
        """

    def accept_drafts(self, sequences: Tensor, tokens: Tensor, history: History) -> None:
        """Keep each sequence's drafts for as long as they equal the sampled `tokens`.

        The next sampled token is appended too, and later ones are replaced by UNUSED_SAMPLE.
        `sequences` is as for `gather_tokens`.
        """


class Attention(Protocol):
    """Attention over the paged KV cache. It is planned once a step and called once a layer."""

    @property
    def graph_shapes(self) -> list[Shape]:
        """The shapes that steps are padded to, so that each can replay a CUDA graph."""

    def plan(self, batch: Batch) -> Shape:
        """Prepare for the step that `batch` describes, and return its shape after padding."""

    def __call__(
        self,
        x: Tensor,
        cache: LayerCache,
        tokens: Tokens,
        shape: Shape,
        rope: RopeArgs | None = None,
    ) -> Tensor:
        """Attend the queries in `x` to the cached keys, and return [tokens, heads * dim].

        With `rope`, `x` also holds the step's keys and values, and `Kernels.rope_and_store` is
        applied to it first. A back end for `LatentHeads` takes `LatentArgs` instead, and returns
        each head's `value_dim` values.
        """


class Recurrence(Protocol):
    """Gated DeltaNet or Mamba-2, as `recurrent.py` defines them. It is planned once a step.

    Between steps, a slot's state is that of all its computed tokens. A sequence that starts at
    position 0 ignores whatever its slot holds.
    """

    def plan(self, batch: Batch) -> None:
        """Prepare for the step that `batch` describes."""

    def __call__(
        self,
        x: Tensor,
        gates: Tensor,
        weights: RecurrentWeights,
        state: LayerState,
        tokens: Tokens,
        shape: Shape,
    ) -> Tensor:
        """Run a layer's convolution, recurrence and gated norm. Return [tokens, value heads * dim].

        `x` is [tokens, q | k | v | z], and `gates` is [tokens, a | b], or only a for Mamba-2. Both
        may be columns of a wider tensor. `shape` is what `Attention.plan` returned. The state
        advances over all tokens but drafts.
        """

    def commit(self, states: RecurrentStates, sequences: Tensor, history: History) -> None:
        """Advance the states over the drafts that `Kernels.accept_drafts` has just kept.

        It takes the same `sequences`, and must be called exactly once for a step with drafts.
        Steps of other sequences may have run in between.
        """

    def fork(self, states: RecurrentStates, slots: Tensor, sources: Tensor) -> None:
        """Give each of `slots` the state of its source slot, which must not itself change."""


class AdapterKernels(Protocol):
    """Linear layers with a LoRA adapter for each token, planned once a step."""

    def load(self, slot: int, shard: LoraShard) -> None:
        """Start copying an adapter into a slot.

        The copy runs after the steps that are already launched, and overlaps later ones.
        """

    def await_slot(self, slot: int) -> None:
        """Make later steps wait until the slot's adapter has been copied."""

    def plan(self, slots: NDArray[np.int32]) -> None:
        """Group the step's tokens by adapter slot. The plan holds until the next call."""

    def linear(
        self,
        layer: LoraLayer,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Compute `Kernels.linear`, adding norm(x) @ A.T @ B before the activation."""
