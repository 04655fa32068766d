"""Triton kernels."""

from functools import partial

import torch

from tokenloom.kernels.data import AttentionLimits
from tokenloom.kernels.gpu import (
    attention,
    beams,
    branches,
    drafts,
    draw,
    elementwise,
    experts,
    filters,
    linear,
    lora,
    masks,
    penalties,
    rope,
    tokens,
)
from tokenloom.kernels.gpu.device import Gpu, Hardware
from tokenloom.kernels.interface import Attention


class TritonKernels:
    def __init__(
        self, device: torch.device, vocab_size: int, hardware: Hardware | None = None
    ) -> None:
        self.gpu = gpu = Gpu(device, hardware or Hardware.of(device))
        programs = gpu.hardware.multiprocessors
        counts = gpu.counters.new_zeros(programs, vocab_size)
        candidates = gpu.scratch.new_empty(2 * programs, vocab_size)
        self.compiling = gpu.compiling
        self.gather_tokens = partial(tokens.gather_tokens, gpu)
        self.embed = partial(tokens.embed, gpu)
        self.normalize = partial(elementwise.normalize, gpu)
        self.keep_allowed = partial(masks.keep_allowed, gpu)
        self.choose_beams = partial(beams.choose_beams, gpu)
        self.take_over = partial(branches.take_over, gpu)
        self.look_up = partial(drafts.look_up, gpu)
        self.accept = partial(drafts.accept, gpu)
        self.linear = partial(linear.linear, gpu)
        self.adapters = partial(lora.TiledAdapters, gpu)
        self.rope_and_store = partial(rope.rope_and_store, gpu)
        self.mix_experts = partial(experts.mix_experts, gpu)
        self.penalize = partial(penalties.penalize, gpu, counts)
        self.cutoffs = partial(filters.cutoffs, gpu, candidates)
        self.draw = partial(draw.draw, gpu)

    def attention(self, limits: AttentionLimits, dtype: torch.dtype) -> Attention:
        return attention.PagedAttention(self.gpu, limits, dtype)
