"""Rounding to FP8 and back. A CPU only emulates it: the arithmetic is in float32."""

import torch
from torch import Tensor

from tokenloom.kernels.data import FP8, FP8_MAX, SMALLEST_PEAK, Scaled


def to_fp8(x: Tensor) -> Tensor:
    """Saturating, as the GPU does. NaN stays NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def quantize(x: Tensor) -> Scaled:
    x = x.float()
    scales = x.abs().amax(1).clamp_(min=SMALLEST_PEAK).div_(FP8_MAX)
    return Scaled(to_fp8(x / scales[:, None]), scales)


def widen(x: Scaled) -> Tensor:
    return x.values.float().mul_(x.scales[:, None])
