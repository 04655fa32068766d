"""A linear layer with the norm before it and the activation or residual after it."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.cpu.fp8 import quantize, widen
from tokenloom.kernels.data import Activation, Norm, Scaled

_FEW_ROWS = 64
_ONEDNN_ROWS, _ONEDNN_WEIGHTS = 5, 1 << 17  # the least that pay for its set-up
_ONEDNN_SWAPPED_ROWS = 24
_CURVES: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SWIGLU: F.silu,
    Activation.GELU: F.gelu,
    Activation.RELU: F.relu,
    **dict.fromkeys((Activation.GELU_TANH, Activation.GEGLU), partial(F.gelu, approximate="tanh")),
}


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    one_row = x.numel() == x.shape[-1] and x.dtype == torch.float32 and x.is_cpu
    if norm.bias is None and one_row and norm.eps > 0:
        # One row's scale can be a number, which spares half of the operations in `rms_norm`.
        mean_square = float(torch.linalg.vector_norm(x)) ** 2 / x.numel()
        y = torch.mul(x, norm.weight).mul_((mean_square + norm.eps) ** -0.5)
    elif norm.bias is None:
        y = F.rms_norm(x.to(norm.weight.dtype), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)
    else:
        y = F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return y if residual is None else residual.add_(y)


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation.gated:
        gate, up = x.chunk(2, dim=-1)
        return _CURVES[activation](gate).mul_(up)
    return _CURVES[activation](x)


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On AMD's cores it is up to twice as fast as the BLAS that torch would choose."""
    # The operator that torch's compiler uses, which takes plain tensors.
    product: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise
    if len(x) > _ONEDNN_SWAPPED_ROWS:
        return product(x, weight, bias, "none", [], "")
    # It repacks its second matrix at every call, so that had better be the small one.
    y = product(weight, x.contiguous(), None, "none", [], "").T.contiguous()
    return y if bias is None else y.add_(bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    large = len(x) >= _ONEDNN_ROWS and weight.numel() >= _ONEDNN_WEIGHTS
    if large and x.dtype == torch.float32 and x.is_cpu and torch.backends.mkldnn.is_available():
        return _onednn_product(x, weight, bias)
    if len(x) > _FEW_ROWS:
        return F.linear(x, weight, bias)
    # With few rows, BLAS is nearly twice as fast with the weight on the left, where it is not
    # repacked, and cut into a batch, which it spreads over all threads.
    parts = math.gcd(len(weight), 4 * torch.get_num_threads())
    y = torch.bmm(weight.view(parts, -1, weight.shape[1]), x.T.expand(parts, -1, -1))
    y = y.view(len(weight), -1).T.contiguous()
    return y if bias is None else y.add_(bias)


def linear(
    x: Tensor,
    weight: Tensor | Scaled,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation = Activation.NONE,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if norm is not None:
        x = normalize(x, norm)
    if isinstance(weight, Scaled):
        x, weight = widen(quantize(x)).to(x.dtype), widen(weight).to(x.dtype)
    y = activate(_product(x, weight, bias), activation)
    return y.to(dtype or y.dtype) if residual is None else residual.add_(y)
