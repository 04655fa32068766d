import pytest
import torch
import torch.nn.functional as F

from tests.support.triton_kernels import HALF, assert_near, randn, triton_kernels
from tokenloom.kernels.cpu import TorchKernels
from tokenloom.kernels.data import Activation

FORMULAS = {
    Activation.GELU: F.gelu,
    Activation.RELU: F.relu,
    Activation.GEGLU: lambda y: F.gelu(y[:, :24], approximate="tanh") * y[:, 24:],
}


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (3, HALF), (3, torch.float32)])
def test_each_product_applies_the_activation(activation, rows, dtype):
    x, weight = randn(rows, 64, dtype=dtype), randn(48, 64, dtype=dtype, scale=0.2)
    expected = FORMULAS[activation](x.double() @ weight.double().T)
    for kernels in TorchKernels(), triton_kernels():
        assert_near(kernels.linear(x, weight, activation=activation), expected, dtype)
