"""What the kernels for a mixture of experts take."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Mixture:
    """A layer's SwiGLU experts, or one rank's share of each one's inner width."""

    router: Tensor  # [experts, hidden]
    gate_up: Tensor  # [experts, 2 * inner, hidden]: the gate's rows, then the up projection's
    down: Tensor  # [experts, hidden, inner]
    active: int  # experts a token
    renormalized: bool  # a token's shares add up to 1; otherwise those of all experts do
