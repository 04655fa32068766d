"""Gated DeltaNet and Mamba-2 on the GPU: keeps a step's plan on the device, and launches kernels.

`step.py` has the kernels for decoding, and `chunked.py` those for prompts. The plan is the number
of items of each of three kinds, and then the items, which are rows of four int32:

    decode   slot, first token, tokens, first record of its drafts
    prompt   slot, first token, tokens
    chunk    first token, tokens

A kernel's programs stride over the items, so any grid is correct for any plan.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom.kernels.data import Batch, History, Shape, Tokens
from tokenloom.kernels.gpu import tiling
from tokenloom.kernels.gpu.device import Gpu
from tokenloom.kernels.gpu.recurrence.chunked import (
    convolve_tokens,
    gated_norm,
    prepare_chunks,
    scan_chunks,
)
from tokenloom.kernels.gpu.recurrence.step import commit_drafts, fork_states, recurrent_step
from tokenloom.kernels.recurrent import (
    LayerState,
    RecurrentLimits,
    RecurrentStates,
    RecurrentWeights,
)
from tokenloom.kernels.transfer import upload_into

# A step with prompts has a CUDA graph with room for far more sequences than it usually has, and
# idle programs cost time too. So its grids cover only this many sequences at once.
_DECODES_BESIDE_PROMPTS = 32
_PROMPTS_AT_ONCE = 8


class TritonRecurrence:
    """Implements `Recurrence` with the Triton kernels."""

    def __init__(self, gpu: Gpu, limits: RecurrentLimits, dtype: torch.dtype) -> None:
        self._gpu, self._limits, self._heads = gpu, limits, limits.heads
        heads = limits.heads
        self._tile_key = max(16, next_power_of_2(heads.key_dim))
        self._scan = tiling.scan(heads.value_dim, dtype.itemsize)
        chunks = cdiv(limits.max_tokens, self._scan.chunk) + limits.slots
        self._starts = np.cumsum([1, limits.slots, limits.slots, chunks])
        self._plan = gpu.counters.new_zeros(self._starts[-1], 4)
        self._decodes, self._prompts, self._chunks = (
            (self._plan[0, kind:], self._plan[start:])
            for kind, start in enumerate(self._starts[:3])
        )
        self._decays = gpu.scratch.new_empty(heads.value, 2, cdiv(limits.max_tokens, 16) * 16)

        # Each step that can wait for its commit has its own part of the drafts' records.
        self._first_record, records = 0, limits.waiting_steps * limits.max_drafts
        self._pending = gpu.counters.new_zeros(limits.slots, 2)  # first record, and its position
        record = heads.widths[1] + heads.widths[2] + heads.value
        self._records = gpu.scratch.new_empty(limits.layers, records, record)
        self._draft_inputs = self._records.new_empty(
            limits.layers, records, heads.channels, dtype=dtype
        )

    def plan(self, batch: Batch) -> None:
        if batch.repeats:
            return
        counts, size = batch.counts, self._scan.chunk
        firsts = np.cumsum(counts) - counts
        drafts = np.zeros_like(counts) if batch.drafts is None else batch.drafts
        if drafts.any():
            self._first_record += self._limits.max_drafts
            self._first_record %= self._records.shape[1]
        records = self._first_record + np.cumsum(drafts) - drafts
        items, decoding = np.stack([batch.slots, firsts, counts, records], 1), counts - drafts == 1
        prompts = items[~decoding]
        prompts = prompts[np.argsort(-prompts[:, 2], kind="stable")]  # The longest starts first.
        chunks = [
            (first + offset, min(count - offset, size), 0, 0)
            for _, first, count, _ in prompts.tolist()
            for offset in range(0, count, size)
        ]
        plan = np.zeros(self._plan.shape, np.int32)
        for kind, rows in enumerate((items[decoding], prompts, np.reshape(chunks, (-1, 4)))):
            plan[0, kind] = len(rows)
            plan[self._starts[kind] :][: len(rows)] = rows
        upload_into(self._plan, plan)

    def __call__(
        self,
        x: Tensor,
        gates: Tensor,
        weights: RecurrentWeights,
        state: LayerState,
        tokens: Tokens,
        shape: Shape,
    ) -> Tensor:
        heads, out = self._heads, x.new_empty(len(x), self._heads.widths[2])
        sequences = min(shape.tokens, self._limits.slots)
        if shape.prefill_items:
            self._run_prompts(x, gates, out, weights, state, tokens, shape.prefill_items)
            sequences = min(sequences, _DECODES_BESIDE_PROMPTS)
        tile = tiling.recurrent_step(shape.tokens, heads.value_dim, self._tile_key)
        programs, constants = self._split_heads(tile.values)
        self._gpu.chain(
            recurrent_step, (programs, sequences),
            x, gates, out, state.matrices, state.inputs, weights.conv, weights.conv_bias,
            *_gate_arguments(weights), tokens.cache_positions, *self._decodes, self._pending,
            self._records[state.index], self._draft_inputs[state.index], eager=shape.tokens == 1,
            X_STRIDE=x.stride(0), GATE_STRIDE=gates.stride(0), **_strides(state), **constants,
            DELTA=heads.delta_rule, LANES=max(tile.values, 32 * tile.warps), num_warps=tile.warps,
        )  # fmt: skip
        # To fuse the norm, one program would have to own a whole head, which is slower.
        size = next_power_of_2(heads.norm_width)
        rows = max(2048 // size, 1)
        self._gpu.chain(
            gated_norm, (out.shape[1] // heads.norm_width, cdiv(len(x), rows)),
            out, x[:, heads.channels :], weights.norm.weight, weights.norm.eps, tokens.count,
            Z_STRIDE=x.stride(0), OUTPUTS=out.shape[1], SIZE=heads.norm_width,
            DELTA=heads.delta_rule, TILE_TOKENS=rows, TILE=size,
        )  # fmt: skip
        return out

    def commit(self, states: RecurrentStates, sequences: Tensor, history: History) -> None:
        programs, constants = self._split_heads(min(next_power_of_2(self._heads.value_dim), 64))
        self._gpu.launch(
            commit_drafts, (programs, self._limits.layers, len(sequences)),
            states.matrices, states.inputs, sequences, history.lengths, self._pending,
            self._records, self._draft_inputs, **_strides(states), **constants,
            MATRIX_LAYER=states.matrices.stride(1), INPUT_LAYER=states.inputs.stride(1),
            DRAFTS=self._records.shape[1],
        )  # fmt: skip

    def fork(self, states: RecurrentStates, slots: Tensor, sources: Tensor) -> None:
        words, tile = states.rows.view(torch.int32), 4096
        programs = min(cdiv(words.shape[1], tile), 2 * self._gpu.hardware.multiprocessors)
        self._gpu.launch(
            fork_states, (programs, len(slots)), words, slots, sources,
            STRIDE=words.stride(0), SIZE=words.shape[1], TILE=tile,
        )  # fmt: skip

    def _run_prompts(
        self,
        x: Tensor,
        gates: Tensor,
        out: Tensor,
        weights: RecurrentWeights,
        state: LayerState,
        tokens: Tokens,
        most_prompts: int,
    ) -> None:
        """Launch the three chunked kernels, which leave the prompts' outputs in `out`."""
        heads, tile, prompts = self._heads, self._scan, min(most_prompts, _PROMPTS_AT_ONCE)
        shared: dict[str, Any] = {
            "KEY_HEADS": heads.key, "KEY_DIM": heads.key_dim, "CHANNELS": heads.channels,
            "DELTA": heads.delta_rule, "TILE_KEY": self._tile_key,
        }  # fmt: skip
        qkv, blocks = x.new_empty(len(x), heads.channels), cdiv(heads.widths[2], self._tile_key)
        self._gpu.chain(
            convolve_tokens, (2 * heads.key + blocks, cdiv(len(x), tile.convolved)),
            x, qkv, state.inputs, weights.conv, weights.conv_bias, tokens.slots,
            tokens.cache_positions, tokens.count, len(x), **shared, X_STRIDE=x.stride(0),
            INPUT_STRIDE=state.inputs.stride(0), WIDTH=heads.conv_width,
            TILE_TOKENS=tile.convolved,
        )  # fmt: skip
        mixes = x.new_empty(len(x), heads.value, tile.chunk)
        squares = mixes, torch.empty_like(mixes) if heads.delta_rule else None, self._decays
        self._gpu.chain(
            prepare_chunks, (heads.value, cdiv(len(x), tile.chunk) + prompts),
            qkv, gates, *squares, *_gate_arguments(weights), *self._chunks, **shared,
            GATE_STRIDE=gates.stride(0), DECAY_STRIDE=self._decays.stride(1), HEADS=heads.value,
            CHUNK=tile.chunk, num_stages=1,
        )  # fmt: skip
        programs, constants = self._split_heads(tile.values)
        self._gpu.chain(
            scan_chunks, (programs, prompts),
            x, qkv, out, *squares, state.matrices, state.inputs, tokens.cache_positions,
            *self._prompts, X_STRIDE=x.stride(0), DECAY_STRIDE=self._decays.stride(1),
            **_strides(state), **constants, DELTA=heads.delta_rule, CHUNK=tile.chunk,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _split_heads(self, values: int) -> tuple[int, dict[str, Any]]:
        """Give each program `values` rows of a matrix. Return their number, and their constants."""
        heads = self._heads
        programs = heads.value * cdiv(heads.value_dim, values)
        return programs, {
            "KEY_HEADS": heads.key, "HEADS": heads.value, "KEY_DIM": heads.key_dim,
            "VALUE_DIM": heads.value_dim, "WIDTH": heads.conv_width, "TILE_KEY": self._tile_key,
            "TILE_VALUE": values, "TILE_SHARE": next_power_of_2(cdiv(heads.channels, programs)),
        }  # fmt: skip


def _strides(state: LayerState | RecurrentStates) -> dict[str, Any]:
    return {"MATRIX_STRIDE": state.matrices.stride(0), "INPUT_STRIDE": state.inputs.stride(0)}


def _gate_arguments(weights: RecurrentWeights) -> tuple[Any, ...]:
    """Return what the kernels need beside a and b. Triton's float arguments must be finite."""
    low, high = weights.step_limits
    return weights.log_decay, weights.step_bias, weights.skip, float(low), min(float(high), 1e30)
