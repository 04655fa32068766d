"""What the LoRA kernels take, and what they offer."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.kernels.data import Activation, Norm, Scaled

ALIGNMENT = 16  # values: each matrix of a shard starts at a multiple
MOST_PARTS = 3
NO_ADAPTER = -1  # in place of a slot


@dataclass(frozen=True)
class Site:
    """A linear layer on one rank. Its parts lie side by side, and each is adapted by itself."""

    entry: int  # its first part's row in a shard's table
    inputs: int
    widths: tuple[int, ...]  # of its parts; those after the first are equal


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's share of an adapter, on the host. It is packed, so it moves in one copy."""

    values: Tensor  # for each part A, [rank, inputs], and B, [rank, width], with the scale in it
    table: NDArray[np.int64]  # [parts, (rank, start of A, start of B)]; rank 0 leaves one alone


@dataclass(frozen=True)
class AdapterLimits:
    slots: int
    slot_size: int  # values
    entries: int
    max_rank: int
    max_tokens: int


class AdapterKernels(Protocol):
    """Linear layers with an adapter for each token: planned once a step, called once a layer."""

    def load(self, slot: int, shard: Shard) -> None:
        """After the steps launched so far, and beside those that follow."""

    def await_slot(self, slot: int) -> None:
        """Make the steps that follow wait until it is loaded."""

    def plan(self, slots: NDArray[np.int32]) -> None:
        """From each token's slot. A plan lasts until the next."""

    def linear(
        self,
        site: Site,
        x: Tensor,
        weight: Tensor | Scaled,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        activation: Activation = Activation.NONE,
        residual: Tensor | None = None,
    ) -> Tensor:
        """As `Kernels.linear`, with norm(x) @ A.T @ B added before the activation."""
