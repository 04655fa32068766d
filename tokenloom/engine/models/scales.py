"""The scales that an FP8 checkpoint stores beside its weights."""

from typing import Any

import torch
from torch import Tensor

from tokenloom.engine.errors import ConfigError
from tokenloom.parallel.layers import Piece

STORED_FP8 = "F8_E4M3"
_OF_WEIGHTS = ("_scale", "_scale_inv")  # after the weight's name; both multiply it
_OF_KEYS = (".k_scale", ".k_proj.output_scale", ".kv_scale")
_OF_VALUES = (".v_scale", ".v_proj.output_scale", ".kv_scale")
# Calibrated ranges of activations. Each token's own range is measured in their place.
_CALIBRATED = (
    ".input_scale", ".input_scale_ub", ".activation_scale", ".output_scale", ".q_scale",
    ".prob_scale",
)  # fmt: skip


class StoredScales:
    def __init__(self, stored: dict[str, Any]) -> None:
        """It takes them out of `stored`, safetensors' lazy slices by name."""
        self._of_weights = {
            name: stored.pop(name + ending)
            for name in [name for name, one in stored.items() if one.get_dtype() == STORED_FP8]
            for ending in _OF_WEIGHTS
            if name + ending in stored
        }
        others = [name for name in stored if name.endswith((*_OF_KEYS, *_OF_VALUES, *_CALIBRATED))]
        self._others = {name: stored.pop(name) for name in others}

    def __bool__(self) -> bool:
        """Whether any weight has them."""
        return bool(self._of_weights)

    def check(self, piece: Piece) -> None:
        if piece.name not in self._of_weights:
            raise ConfigError(f"{piece.name} is stored as FP8, but {piece.name}_scale is missing")
        shape, rows = self._of_weights[piece.name].get_shape(), piece.shape[0]
        by_row = [1, rows] if piece.transposed else [rows, 1]
        if len(piece.shape) != 2 or shape not in ([], [1], [1, 1], [rows], by_row):
            raise ConfigError(
                f"the scales of {piece.name} have the shape {shape}; only one scale for a matrix, "
                f"or one for each of its {rows} outputs, loads, and block scales do not"
            )

    def of_rows(self, piece: Piece) -> Tensor:
        scales: Tensor = self._of_weights[piece.name][...].float().flatten()
        return scales.expand(piece.shape[0])[piece.part[0].start : piece.part[0].stop]

    def of_kv(self, layers: list[str]) -> Tensor | None:
        """[layers, (keys, values)], by what the layers' names begin with. None if all are 1."""
        found = [[self._one(at, endings) for endings in (_OF_KEYS, _OF_VALUES)] for at in layers]
        scales = torch.tensor(found, dtype=torch.float32)
        return None if (scales == 1).all() else scales

    def _one(self, layer: str, endings: tuple[str, ...]) -> float:
        for name, stored in self._others.items():
            if name.startswith(layer) and name.endswith(endings):
                scale = stored[...].float().flatten()
                if len(scale) != 1 or not 0 < scale < torch.inf:
                    raise ConfigError(
                        f"{name} must be one positive number for kv_cache_dtype 'fp8', not "
                        f"{scale[:4].tolist()}; leave kv_cache_dtype at 'auto'"
                    )
                return float(scale)
        return 1.0
