"""What the encoder-decoders have besides layers: a relative bias, and a front end for features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.engine.models.spec import FRAMES_A_POSITION, ModelSpec, RelativeBias
from tokenloom.parallel.layers import Piece, Weights

_TAPS = 3


class BiasByDistance:
    def __init__(self, given: RelativeBias, weights: Weights, total: int, heads: range) -> None:
        shape = given.buckets, total
        self._weight = weights.stacked(
            Piece(f"{given.name}.weight", shape, (range(given.buckets), heads))
        )
        self._buckets = _buckets(given).to(weights.device)

    def __call__(self) -> Tensor:
        """As `LayerCache.bias`. It is made for each pass, since the weights may be replaced."""
        return self._weight.T.index_select(1, self._buckets).float()


class Convolutions:
    """From [frames, features] to [positions, hidden size]. Every tensor rank runs all of it."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        hidden = spec.hidden_size
        self._layers = [
            (
                weights.whole(f"{name}.weight", hidden, inputs, _TAPS).flatten(1),
                weights.whole(f"{name}.bias", hidden),
            )
            for name, inputs in zip(spec.names.convolutions, (spec.features, hidden), strict=True)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        # As products: cuDNN would round float32 to 19 bits, and plan anew for each length.
        for (weight, bias), stride in zip(self._layers, (1, FRAMES_A_POSITION), strict=True):
            windows = F.pad(x, (0, 0, 1, 1)).unfold(0, _TAPS, stride)
            x = F.gelu(F.linear(windows.flatten(1), weight, bias))
        return x


def _buckets(given: RelativeBias) -> Tensor:
    """For a key from `reach` before its query to as far after. Far ones share, by logarithm."""
    ahead = torch.arange(-given.reach, given.reach + 1)
    count = given.buckets // 2 if given.both_ways else given.buckets
    distance, exact = ahead.abs() if given.both_ways else (-ahead).clamp(min=0), count // 2
    # In float32 and in this order, as in training: some distances lie on an edge.
    share = torch.log(distance.clamp(min=1).float() / exact) / math.log(given.reach / exact)
    far = (exact + (share * (count - exact)).long()).clamp(max=count - 1)
    return torch.where(distance < exact, distance, far) + (ahead > 0) * count * given.both_ways
