"""The arguments of the recurrence that Gated DeltaNet and Mamba-2 run in place of attention.

Both keep a matrix S, [value dim, key dim], for each value head. A token's query, key and value come
from a short causal convolution and SiLU. With step = softplus(a + step_bias), the token then does:

    S = S * exp(-exp(log_decay) * step)
    S = S + u k^T
    output = S q

Gated DeltaNet normalizes q and k, and writes u = sigmoid(b) * (v - S k): the *delta rule*. Mamba-2
writes u = step * v, and adds skip * v to the output. Its C, B and x are q, k and v, and its groups
are the key heads.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.kernels.data import Norm

L2_NORM_EPS = 1e-6  # Added to the squared length of Gated DeltaNet's queries and keys.
STATE_ALIGNMENT = 128  # bytes


@dataclass(frozen=True)
class RecurrentHeads:
    """The number and size of one rank's heads. Neighbouring value heads share a key head."""

    key: int
    value: int
    key_dim: int
    value_dim: int
    conv_width: int
    delta_rule: bool  # True for Gated DeltaNet, and false for Mamba-2.

    @property
    def group(self) -> int:
        """The number of value heads that share one key head."""
        return self.value // self.key

    @property
    def widths(self) -> tuple[int, int, int]:
        """The number of values in a token's query, key and value."""
        return self.key * self.key_dim, self.key * self.key_dim, self.value * self.value_dim

    @property
    def channels(self) -> int:
        """The number of the convolution's channels."""
        return sum(self.widths)

    @property
    def norm_width(self) -> int:
        """The number of neighbouring outputs that are normalized together."""
        return self.value_dim * (1 if self.delta_rule else self.group)

    @property
    def matrix_bytes(self) -> int:
        return self.value * self.value_dim * self.key_dim * torch.float32.itemsize

    def state_bytes(self, dtype: torch.dtype) -> int:
        """Return the size of one sequence's state in one layer of a model of this dtype."""
        size = self.matrix_bytes + self.conv_width * self.channels * dtype.itemsize
        return math.ceil(size / STATE_ALIGNMENT) * STATE_ALIGNMENT


@dataclass(frozen=True)
class RecurrentWeights:
    """One rank's parameters of a recurrent layer. All are contiguous, and of any float type.

    Gated DeltaNet's output is norm(output) * silu(z), with one norm weight, [value dim], for all
    heads. Mamba-2's is norm(output * silu(z)) over the heads of a group, with a weight for each
    output.
    """

    conv: Tensor  # [q | k | v channels, conv width]. The last column multiplies the token itself.
    conv_bias: Tensor | None
    log_decay: Tensor  # [value heads]: A_log
    step_bias: Tensor  # [value heads]: dt_bias
    skip: Tensor | None  # [value heads]: Mamba-2's D
    norm: Norm
    step_limits: tuple[float, float] = (0.0, math.inf)  # The step is clamped to this range.


@dataclass(frozen=True)
class LayerState:
    """One recurrent layer's state in every slot."""

    matrices: Tensor  # float32 [slots, value heads, value dim, key dim]
    # The convolution's last inputs, [slots, conv width, channels]. A token's row is its cache
    # position modulo the width, so writing it overwrites nothing that the token itself reads.
    inputs: Tensor
    index: int  # The layer's place among this rank's recurrent layers.


@dataclass(frozen=True)
class RecurrentStates:
    """The states of a rank's recurrent layers, as views of one row of bytes for each slot."""

    matrices: Tensor  # As in `LayerState`, with the layer as a second axis.
    inputs: Tensor
    rows: Tensor  # uint8 [slots, bytes]

    @classmethod
    def view(
        cls, memory: Tensor, heads: RecurrentHeads, layers: int, dtype: torch.dtype
    ) -> "RecurrentStates":
        """Lay the states over the start of each row of `memory`, uint8 [slots, bytes].

        A row must start at a multiple of `STATE_ALIGNMENT`.
        """
        size = heads.state_bytes(dtype)
        rows = memory[:, : layers * size]
        by_layer = rows.unflatten(1, (layers, size))
        matrices = by_layer[..., : heads.matrix_bytes].view(torch.float32)
        inputs = by_layer[..., heads.matrix_bytes :].view(dtype)
        inputs = inputs[..., : heads.conv_width * heads.channels]
        return cls(
            matrices.unflatten(2, (heads.value, heads.value_dim, heads.key_dim)),
            inputs.unflatten(2, (heads.conv_width, heads.channels)),
            rows,
        )

    def layer(self, index: int) -> LayerState:
        return LayerState(self.matrices[:, index], self.inputs[:, index], index)


@dataclass(frozen=True)
class RecurrentLimits:
    """The sizes from which a recurrence back end allocates its buffers."""

    heads: RecurrentHeads
    layers: int
    slots: int
    max_tokens: int
    max_drafts: int  # The most draft tokens in one step, over all sequences.
    waiting_steps: int = 1  # The most steps that have begun and are not committed, at any time.
