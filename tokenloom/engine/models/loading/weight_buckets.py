"""Weights from memory, on the caller's side: describes its tensors, and groups them into buckets.

A bucket's description is enough to check it, so no worker reads a tensor that it may yet refuse.
torch is imported only once a tensor has been seen, since a replica's front end runs without it.
"""

import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

from tokenloom.engine.errors import RequestError, invalid, quoted

if TYPE_CHECKING:
    from torch import Tensor

NamedTensors = Iterable[Any]  # a mapping of names to tensors, or pairs of the two
BUCKET_BYTES = 256 << 20
# What torch.compile, DDP, FSDP and activation checkpointing add to the names of a model's tensors.
_WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|_orig_mod\.|_(fsdp|checkpoint)_wrapped_module\.")
_PEFT = re.compile(r"(^|\.)(base_model\.model|base_layer|lora_[AB])\.")


class TensorInfo(NamedTuple):
    """What a worker needs to know of a tensor in order to accept it."""

    shape: tuple[int, ...]
    dtype: str  # torch's name, such as "bfloat16"
    largest: float | None  # the largest magnitude, or NaN; None unless it has floats of 16+ bits
    checksum: int


class Bucket(Protocol):
    """Some named tensors, which may still be in another process."""

    @property
    def infos(self) -> dict[str, TensorInfo]: ...

    def fetch(self) -> None:
        """Bring the tensors to this node, so that `read` is quick."""

    def read(self) -> "dict[str, Tensor]": ...


@dataclass
class LocalBucket:
    """A bucket of this process's tensors, on any devices."""

    infos: dict[str, TensorInfo] = field(default_factory=dict)
    tensors: "dict[str, Tensor]" = field(default_factory=dict)

    def fetch(self) -> None:
        """Wait for the copies that the calling thread has queued. The worker has other streams."""
        import torch

        for device in {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def read(self) -> "dict[str, Tensor]":
        return self.tensors


@dataclass(frozen=True)
class TensorPayload:
    """The part of a `WorkerPayload` that holds an update from memory, or a piece of one."""

    buckets: Sequence[Bucket]
    failure: str | None = None  # why this rank's caller could give no more tensors


def is_named_tensors(value: object) -> TypeGuard[NamedTensors]:
    """Return whether an argument of `update_weights` stands for tensors, and not for a path."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def described(weights: NamedTensors) -> "Iterator[tuple[str, Tensor, TensorInfo]]":
    """Yield each tensor with its name and its description, and refuse anything else."""
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise invalid("weights", type(pair).__name__, "pairs of a name and a tensor")
        tensor = _plain_tensor(*pair)
        yield _WRAPPERS.sub("", pair[0]), tensor, _describe(tensor)


def local_payloads(weights: NamedTensors) -> Iterator[tuple[TensorPayload, bool]]:
    """Yield the pieces of an update within one process, each with whether it is the last.

    Tensors that all exist at once are one piece, so that they are taken or refused together.
    """
    streamed = not isinstance(weights, Mapping | ItemsView | Sequence)
    bucket, size = LocalBucket(), 0
    for name, tensor, info in described(weights):
        size += tensor.nbytes
        full = streamed and size >= BUCKET_BYTES
        # An iterator may reuse or free a tensor's memory as soon as it is asked for the next.
        bucket.tensors[name] = tensor.clone() if streamed and not full else tensor
        bucket.infos[name] = info
        if full:
            yield TensorPayload([bucket]), False
            bucket, size = LocalBucket(), 0
    yield TensorPayload([bucket]), True


def _plain_tensor(name: str, value: Any) -> "Tensor":
    def refusal(problem: str) -> RequestError:
        return RequestError("invalid_value", "weights", f"the weight {quoted(name)} {problem}")

    if _PEFT.search(name):
        raise refusal(
            "has a name of PEFT's; pass the state_dict() of merge_and_unload(), or save the "
            "adapter and call load_lora"
        )
    if not hasattr(value, "shape"):
        raise refusal(f"must be a torch tensor or a numpy array, not {type(value).__name__}")
    if hasattr(value, "full_tensor"):
        raise refusal("is a DTensor, of which this process has a shard; pass its full_tensor()")
    import torch

    try:
        tensor = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise refusal("must be a torch tensor, or a numpy array of numbers") from None
    if tensor.is_meta or tensor.layout != torch.strided:
        raise refusal("must be a dense tensor that holds its values, not a meta or a sparse one")
    return tensor


def _describe(tensor: "Tensor") -> TensorInfo:
    import torch

    shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    if not (tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()):
        return TensorInfo(shape, dtype, None, 0)
    values = tensor.contiguous().view(-1)
    largest = torch.stack(torch.aminmax(values)).abs().max()
    checksum = values.view(torch.int16).sum(dtype=torch.int16)
    return TensorInfo(shape, dtype, float(largest), int(checksum))
