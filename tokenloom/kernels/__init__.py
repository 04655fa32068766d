"""The tensor operations of a step, twice: Triton in `gpu`, plain torch in `cpu`.

Files of the same name compute the same thing, and the torch one is the reference for the other.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from tokenloom.kernels.interface import Kernels


def kernels_for(device: "torch.device", vocab_size: int) -> "Kernels":
    """Import only the set that runs, so that a CPU needs no Triton."""
    if device.type == "cuda":
        from tokenloom.kernels.gpu import TritonKernels

        return TritonKernels(device, vocab_size)
    from tokenloom.kernels.cpu import TorchKernels

    return TorchKernels()
