"""Finds out whether a model's code waits for the device, which a CUDA graph cannot hold.

Python can branch on a tensor's values only after fetching them, so this finds such branches too.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenloom.kernels.torch_internals import observing_operators

_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = "aten::index", "aten::index_put", "aten::index_put_"
_FETCHING = Tensor.tolist, Tensor.numpy, Tensor.cpu
# Our kernels are known to be safe on a GPU, and may do as they like on a CPU.
_TRUSTED = "tokenloom.kernels.cpu", "tokenloom.kernels.gpu", "tokenloom.parallel", "triton"


@contextmanager
def watch(device: torch.device, found: list[str]) -> Iterator[None]:
    """Add to `found` a description of each operation that a graph could not replay."""

    def note(operation: str) -> None:
        if caller := _caller():
            found.append(f"{caller} calls {operation}")

    def observe(operator: Any, args: tuple[Any, ...]) -> None:
        name = operator.name().partition(".")[0]
        if name in _INDEXING:  # Only a mask makes the number of elements depend on values.
            syncs = any(one is not None and one.dtype == torch.bool for one in args[1])
        elif name == "aten::lift_fresh":  # Python values that are copied to the device
            syncs = args[0].is_cuda or args[0].dim() > 0
        else:
            syncs = not _SYNCING_TAGS.isdisjoint(operator.tags)
        if syncs:
            note(name)

    with _asking_cuda(device, found), _Fetches(note), observing_operators(observe):
        yield


class _Fetches(TorchFunctionMode):
    """Notices the ways to read a tensor that involve no operator on a CPU."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FETCHING:
            self._note(func.__name__)
        return func(*args, **kwargs or {})


@contextmanager
def _asking_cuda(device: torch.device, found: list[str]) -> Iterator[None]:
    """Have torch report its own waits too, such as for a copy from the host."""
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(one.message) for one in caught):
        found.append("it calls a synchronizing CUDA operation")


def _caller() -> str | None:
    """Name the function that has called torch, unless it is trusted."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", __name__, observing_operators.__module__)):
            return None if module.startswith(_TRUSTED) else f"{module}.{frame.f_code.co_name}"
        frame = frame.f_back
    return None
