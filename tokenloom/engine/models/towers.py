"""Vision towers: from frames of pixels to rows for the decoder's residual stream.

Frames do not attend to each other, and all have one size. So a pass is a plain batch, with no mask.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.engine.models.vision import Vision
from tokenloom.kernels.transfer import upload
from tokenloom.parallel.layers import Piece, Weights

Layer = Callable[[Tensor], Tensor]
Runs = list[tuple[int, int]]  # of a frame's patches: so many windows, each of so many
_ACTIVATIONS: dict[str, Layer] = {
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}


class Tower(Protocol):
    def __call__(self, pixels: Tensor) -> Tensor:
        """From normalized [frames, height, width, 3] to [rows, hidden size]."""


def build_tower(vision: Vision, hidden_size: int, weights: Weights) -> Tower:
    return (_Idefics3 if vision.tile else _QwenVL)(vision, hidden_size, weights)


class _Idefics3:
    """SigLIP, then each square of patches side by side through one projection."""

    def __init__(self, vision: Vision, hidden_size: int, weights: Weights) -> None:
        at, width, patch = "vision_model.embeddings.", vision.width, vision.patch
        self._vision = vision
        self._kernel = weights.whole(f"{at}patch_embedding.weight", width, 3, patch, patch)
        self._bias = weights.whole(f"{at}patch_embedding.bias", width)
        self._positions = weights.whole(
            f"{at}position_embedding.weight", (vision.tile // patch) ** 2, width
        )
        self._blocks = [
            _Block(
                vision, weights, f"vision_model.encoder.layers.{index}.", "layer_norm",
                [f"self_attn.{name}_proj" for name in "qkv"], "self_attn.out_proj",
            )
            for index in range(vision.depth)
        ]  # fmt: skip
        self._norm = _norm(vision, weights, "vision_model.post_layernorm")
        self._projection = weights.whole(
            "connector.modality_projection.proj.weight", hidden_size, width * vision.merge**2
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        patch, merge, tiles = self._vision.patch, self._vision.merge, len(pixels)
        side = self._vision.tile // patch
        patches = pixels.view(tiles, side, patch, side, patch, 3).permute(0, 1, 3, 5, 2, 4)
        patches = patches.reshape(tiles, side * side, -1)
        x = functional.linear(patches, self._kernel.flatten(1), self._bias) + self._positions
        for block in self._blocks:
            x = block(x, [(1, side * side)])
        squares = self._norm(x).view(tiles, side // merge, merge, side // merge, -1).transpose(2, 3)
        return functional.linear(squares.flatten(3).flatten(0, 2), self._projection)


class _QwenVL:
    """Any size, by rotary positions on two axes. Qwen2.5-VL attends mostly within windows."""

    def __init__(self, vision: Vision, hidden_size: int, weights: Weights) -> None:
        self._vision, merged = vision, vision.width * vision.merge**2
        shape = vision.width, 3, vision.frames, vision.patch, vision.patch
        self._kernel = weights.whole("visual.patch_embed.proj.weight", *shape)
        self._blocks = [
            _Block(vision, weights, f"visual.blocks.{index}.", "norm", ["attn.qkv"], "attn.proj")
            for index in range(vision.depth)
        ]
        self._norm = _norm(vision, weights, "visual.merger.ln_q")
        self._merge_in = _linear(weights, ["visual.merger.mlp.0"], merged, merged)
        self._merge_out = _linear(weights, ["visual.merger.mlp.2"], hidden_size, merged)

    def __call__(self, pixels: Tensor) -> Tensor:
        vision, (_, height, width, _) = self._vision, pixels.shape
        grid = height // vision.span, width // vision.span
        order, windows = _by_window(*grid, vision.window or max(grid))
        runs = [(count, size * vision.merge**2) for count, size in windows]
        turns, rows = self._turns(order, grid[1], pixels.device), upload(order, pixels.device)
        x = functional.linear(patches_of(pixels, vision), self._kernel.flatten(1))
        x = x[:, rows].flatten(1, 2)
        for index, block in enumerate(self._blocks):
            x = block(x, [(1, x.shape[1])] if index in vision.full_layers else runs, turns)
        x = self._norm(x).view(len(x), len(order), -1)
        return self._merge_out(functional.gelu(self._merge_in(x)))[:, rows.argsort()].flatten(0, 1)

    def _turns(self, order: np.ndarray, columns: int, device: torch.device) -> Tensor:
        """Cosines and sines, [2, patches, 1, head size / 2]: half for each axis."""
        merge, half = self._vision.merge, self._vision.width // self._vision.heads // 2
        corners = np.stack(np.divmod(order, columns), 1) * merge
        places = corners[:, None] + np.stack(np.divmod(np.arange(merge**2), merge), 1)
        exponents = torch.arange(0, half, 2, dtype=torch.float32, device=device) / half
        angles = upload(places, device).view(-1, 2, 1) * (1 / self._vision.rope_theta**exponents)
        return torch.stack([angles.cos(), angles.sin()]).view(2, -1, 1, half)


def patches_of(pixels: Tensor, vision: Vision) -> Tensor:
    """[patches in time, rows of one, patches of a row, values of a patch]"""
    _, height, width, _ = pixels.shape
    side, grid = (vision.merge, vision.patch), (height // vision.span, width // vision.span)
    split = pixels.view(-1, vision.frames, grid[0], *side, grid[1], *side, 3)
    return split.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).flatten(5).flatten(3, 4).flatten(1, 2)


def _by_window(height: int, width: int, side: int) -> tuple[np.ndarray, Runs]:
    """A frame's rows in an order where windows of one size follow each other."""
    ys, xs = np.divmod(np.arange(height * width), width)
    window = ys // side * width + xs // side
    sizes = np.bincount(window)[window]
    runs = zip(*np.unique(sizes, return_counts=True), strict=True)
    return np.lexsort((window, sizes)), [(int(rows // size), int(size)) for size, rows in runs]


class _Block:
    def __init__(
        self, vision: Vision, weights: Weights, at: str, norm: str, qkv: list[str], out: str
    ) -> None:
        width, inner, self._gated = vision.width, vision.inner_size, bool(vision.window)
        *mlp_in, mlp_out = ("gate_proj", "up_proj", "down_proj") if self._gated else ("fc1", "fc2")
        self._heads, self._activation = vision.heads, _ACTIVATIONS[vision.activation]
        self._attention_norm = _norm(vision, weights, f"{at}{norm}1")
        self._qkv = _linear(weights, [at + name for name in qkv], 3 * width // len(qkv), width)
        self._attention_out = _linear(weights, [at + out], width, width)
        self._mlp_norm = _norm(vision, weights, f"{at}{norm}2")
        self._mlp_in = _linear(weights, [f"{at}mlp.{name}" for name in mlp_in], inner, width)
        self._mlp_out = _linear(weights, [f"{at}mlp.{mlp_out}"], width, inner)

    def __call__(self, x: Tensor, runs: Runs, turns: Tensor | None = None) -> Tensor:
        """`x` is [frames, patches, width]."""
        x = x + self._attention_out(self._attention(self._attention_norm(x), runs, turns))
        inner = self._mlp_in(self._mlp_norm(x))
        if not self._gated:
            return x + self._mlp_out(self._activation(inner))
        gate, up = inner.chunk(2, -1)
        return x + self._mlp_out(self._activation(gate) * up)

    def _attention(self, x: Tensor, runs: Runs, turns: Tensor | None) -> Tensor:
        qkv, attended = self._qkv(x).unflatten(2, (3 * self._heads, -1)), []
        if turns is not None:
            (cos, sin), (low, high) = turns, qkv[:, :, : 2 * self._heads].chunk(2, -1)
            turned = (low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)
            low[...], high[...] = turned
        parts = qkv.split([count * size for count, size in runs], 1)
        for part, (_, size) in zip(parts, runs, strict=True):
            windows = part.reshape(-1, size, *qkv.shape[2:]).transpose(1, 2)
            out = functional.scaled_dot_product_attention(*windows.chunk(3, 1))
            attended.append(out.transpose(1, 2).reshape(len(x), -1, x.shape[2]))
        return torch.cat(attended, 1) if len(attended) > 1 else attended[0]


def _linear(weights: Weights, names: list[str], outputs: int, inputs: int) -> Layer:
    """Of one layer, or of several side by side."""

    def stacked(kind: str, *shape: int) -> Tensor:
        return weights.stacked(*(Piece(f"{n}.{kind}", shape, (*map(range, shape),)) for n in names))

    return partial(
        functional.linear, weight=stacked("weight", outputs, inputs), bias=stacked("bias", outputs)
    )


def _norm(vision: Vision, weights: Weights, name: str) -> Layer:
    shape, weight = [vision.width], weights.whole(f"{name}.weight", vision.width)
    if vision.window:  # Qwen2.5-VL's blocks are as Llama's
        return lambda x: functional.rms_norm(x, shape, weight, vision.eps)
    bias = weights.whole(f"{name}.bias", vision.width)
    return lambda x: functional.layer_norm(x, shape, weight, bias, vision.eps)
