"""Picks the matrix product for a linear layer by its number of rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.data import Activation, Norm
from tokenloom.kernels.gpu import tiling
from tokenloom.kernels.gpu.device import Gpu
from tokenloom.kernels.gpu.elementwise import activate, normalize
from tokenloom.kernels.gpu.matmul_gated import gated_matmul
from tokenloom.kernels.gpu.matmul_skinny import skinny_matmul, vector_matmul


def linear(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation = Activation.NONE,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    rows, (outputs, inputs) = x.shape[0], weight.shape
    swiglu, add, half = activation is Activation.SWIGLU, residual is not None, x.itemsize == 2

    def target() -> Tensor:
        if residual is not None:
            return residual
        return x.new_empty(rows, outputs // 2 if activation.gated else outputs, dtype=dtype)

    if norm is not None and (rows > 1 or norm.bias is not None):
        x, norm = normalize(gpu, x, norm), None
    problem = gpu.hardware, rows, outputs, inputs
    if rows == 1:
        vector = tiling.vector(*problem)
        return vector_matmul(gpu, x, weight, bias, norm, activation, add, target(), vector)
    if half and (skinny := tiling.skinny(*problem)):
        return skinny_matmul(gpu, x, weight, bias, activation, add, target(), skinny)
    aligned = inputs % 8 == 0 and outputs % 16 == 0  # TMA moves rows of whole 16 bytes
    if half and swiglu and aligned and bias is None and (tile := tiling.gated(*problem)):
        return gated_matmul(gpu, x, weight, target(), tile)

    if residual is not None:
        residual.addmm_(x, weight.T)
        return residual if bias is None else residual.add_(bias)
    if dtype not in (None, x.dtype) and bias is None and x.is_cuda:
        return torch.mm(x, weight.T, out_dtype=dtype)
    return activate(gpu, F.linear(x, weight, bias), activation).to(dtype or x.dtype)
