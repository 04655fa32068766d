"""Every use of a private name of torch. `tests/kernels/test_internals.py` checks each one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.utils._python_dispatch import TorchDispatchMode

from tokenloom.kernels.data import FP8, PACKED_BLOCK, PackedMatrix, ScaledMatrix

# `torch.distributed` has these too, but only the private module declares their types.
Store = c10d.Store
HashStore = c10d.HashStore
PrefixStore = c10d.PrefixStore
TCPStore = c10d.TCPStore


def copy_many(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, with one kernel launch for the whole list."""
    torch._foreach_copy_(targets, sources)


def scaled_matmul(x: ScaledMatrix, weight: ScaledMatrix) -> Tensor:
    """Return x @ weight.T for two FP8 matrices, computed by cuBLAS.

    The result is bfloat16, the only type that every supported torch offers with scales by row.
    """
    return torch._scaled_mm(
        x.values, weight.values.T, x.scales[:, None], weight.scales[None, :],
        out_dtype=torch.bfloat16, use_fast_accum=True,
    )  # fmt: skip


def block_scaled_matmul(x: ScaledMatrix, weight: PackedMatrix) -> Tensor:
    """Return x @ weight.T in bfloat16, for FP8 matrices with a scale for each row and 128 inputs.

    The scales of `x` are [blocks, rows]. cuBLAS has this only for sm90, from CUDA 12.9 on.
    """
    values = weight.words.view(FP8)
    if weight.square_blocks and weight.scales.shape[1] % 4 == 0:  # This form is a fifth faster.
        scales = weight.scales[::PACKED_BLOCK].contiguous().float().T
    else:
        scales = weight.scales.T.contiguous().float()
    return torch._scaled_mm(x.values, values.T, x.scales.T, scales, out_dtype=torch.bfloat16)


def nccl_options(timeout: timedelta) -> Any:
    """Return the options for creating a `ProcessGroupNCCL` directly."""
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def gloo_options(timeout: timedelta, **address: str) -> Any:
    """Return the options for a `ProcessGroupGloo` that binds to a `hostname` or an `interface`."""
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(**address)]
    options._timeout = timeout
    return options


def all_gather_into(backend: Any, whole: Tensor, part: Tensor) -> Any:
    """Gather each rank's flat `part` into the flat `whole`, on the current stream.

    Return torch's `Work`, or None if the backend leaves nothing to wait for.
    """
    options = c10d.AllgatherOptions()
    options.asyncOp = False
    return backend._allgather_base(whole, part, options)


def observing_operators(
    observe: Callable[[Any, tuple[Any, ...]], None],
) -> AbstractContextManager[Any]:
    """Return a context that shows `observe` each of this thread's operators, with its arguments."""

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with self:  # In inference mode, an operator that is made of others arrives whole.
                result = func.decompose(*args, **kwargs or {})
            if result is not NotImplemented:
                return result
            observe(func, args)
            return func(*args, **kwargs or {})

    return Observer()


def spin_gpu(cycles: int) -> None:
    """Keep the current stream busy for this many clock cycles. The host does not wait."""
    torch.cuda._sleep(cycles)
