"""An adapter as the workers get it, whatever it was read from."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.models.spec import ModelSpec

NOT_ON_EXPERTS = "experts and their routers take no adapter: adapt attention alone, or merge it"
_BFLOAT16_LIMIT = 3.38e38


class AdapterError(ValueError):
    """Why an adapter cannot be applied."""


@dataclass(frozen=True)
class Pair:
    """Adds x @ a.T @ b to a checkpoint's linear layer, from the output `first` on."""

    layer: str
    first: int
    a: NDArray[Any]  # [rank, inputs]
    b: NDArray[Any]  # [rank, outputs], with the scale in it


@dataclass(frozen=True)
class Adapter:
    digest: bytes
    pairs: list[Pair]  # in the model's dtype; bfloat16, which numpy lacks, as uint16

    @property
    def nbytes(self) -> int:
        return sum(pair.a.nbytes + pair.b.nbytes for pair in self.pairs)


@dataclass(frozen=True)
class Target:
    """What an adapter must fit."""

    spec: ModelSpec
    dtype: str
    max_rank: int

    def check_rank(self, where: str, rank: int) -> None:
        if rank > self.max_rank:
            raise AdapterError(
                f"{where} has rank {rank}, and max_lora_rank is {self.max_rank}; raise that setting"
            )

    def adapter(self, pairs: Iterable[Pair]) -> Adapter:
        """From pairs of any float type. It shares no memory with them."""
        own = [Pair(p.layer, p.first, self._cast(p, p.a), self._cast(p, p.b)) for p in pairs]
        digest = sha256()
        for pair in sorted(own, key=lambda pair: (pair.layer, pair.first)):
            digest.update(f"{pair.layer} {pair.first} {pair.a.shape} {pair.b.shape}".encode())
            digest.update(pair.a.data)
            digest.update(pair.b.data)
        return Adapter(digest.digest(), own)

    def _cast(self, pair: Pair, values: NDArray[Any]) -> NDArray[Any]:
        limit = float(np.finfo(np.float16).max) if self.dtype == "float16" else _BFLOAT16_LIMIT
        if not (-limit <= float(values.min()) and float(values.max()) <= limit):  # false for NaN
            raise AdapterError(f"{pair.layer} has values that are not finite in {self.dtype}")
        if self.dtype != "bfloat16":
            return values.astype(self.dtype, order="C")
        bits = values.astype(np.float32, order="C").view(np.uint32)
        bits += 0x7FFF + (bits >> 16 & 1)  # to the nearest, and ties to even
        return (bits >> 16).astype(np.uint16)


def linear_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each layer that can be adapted, by its name in the checkpoint."""
    names, hidden, widths = spec.names, spec.hidden_size, qkv_widths(spec)
    qkv = zip(names.qkv, widths if len(names.qkv) > 1 else [sum(widths)], strict=True)
    shapes = {name: (outputs, hidden) for name, outputs in qkv}
    shapes[names.attention_out] = hidden, widths[0]
    mlp = {name: (outputs, hidden) for name, _, outputs in spec.mlp_in_stretches}
    mlp[names.mlp_out] = hidden, spec.inner_size
    return {
        names.layer.format(layer) + name: shape
        for layer in range(len(spec.windows))
        for name, shape in (shapes if spec.has_experts(layer) else shapes | mlp).items()
    }


def qkv_widths(spec: ModelSpec) -> list[int]:
    return [heads * spec.head_dim for heads in (spec.query_heads, spec.kv_heads, spec.kv_heads)]
