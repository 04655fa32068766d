"""Batched torch operations: the CPU's kernels, and the reference for the GPU's."""

from contextlib import AbstractContextManager, nullcontext

import torch

from tokenloom.kernels.adapters import AdapterKernels, AdapterLimits
from tokenloom.kernels.cpu import (
    attention,
    beams,
    branches,
    drafts,
    draw,
    experts,
    filters,
    linear,
    lora,
    masks,
    penalties,
    rope,
    tokens,
)
from tokenloom.kernels.data import AttentionLimits
from tokenloom.kernels.interface import Attention


class TorchKernels:
    gather_tokens = staticmethod(tokens.gather_tokens)
    embed = staticmethod(tokens.embed)
    normalize = staticmethod(linear.normalize)
    keep_allowed = staticmethod(masks.keep_allowed)
    choose_beams = staticmethod(beams.choose_beams)
    take_over = staticmethod(branches.take_over)
    look_up = staticmethod(drafts.look_up)
    accept = staticmethod(drafts.accept)
    linear = staticmethod(linear.linear)
    mix_experts = staticmethod(experts.mix_experts)
    penalize = staticmethod(penalties.penalize)
    cutoffs = staticmethod(filters.cutoffs)
    draw = staticmethod(draw.draw)

    def __init__(self) -> None:
        self.rope_and_store = rope.RopeAndStore()

    def compiling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def attention(self, limits: AttentionLimits, dtype: torch.dtype) -> Attention:
        return attention.GatheredAttention(limits.heads)

    def adapters(self, limits: AdapterLimits, dtype: torch.dtype) -> AdapterKernels:
        return lora.GroupedAdapters()
