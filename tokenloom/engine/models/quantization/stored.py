"""Finds a checkpoint's quantized layers, checks their tensors, and reads them as plain codes.

For a layer of N outputs and K inputs in G groups, with P codes in an integer from its low bits up:

| Layout | Codes | Scales | Others |
|---|---|---|---|
| FP8 | weight [N, K] | weight_scale: one, by output or by block | |
| GPTQ | qweight [K / P, N] | scales [G, N] | qzeros [G, N / P], less 1 before v2; g_idx [K] |
| AWQ | qweight [K, N / P], interleaved | scales [G, N] | qzeros [G, N / P], interleaved |
| INT | weight_packed [N, K / P] | weight_scale [N, G] | weight_zero_point [N / P, G]; g_idx |
| NVFP4 | weight_packed [N, K / 2] | weight_scale [N, G] | weight_global_scale, which divides |
| MXFP4 | weight_packed [N, K / 2] | weight_scale [N, G], in E8M0 | |
| MODELOPT_NVFP4 | weight [N, K / 2] | weight_scale [N, G] | weight_scale_2, which multiplies |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom.engine.errors import ConfigError
from tokenloom.engine.models.quantization.base import Codes, PackedFormat, WeightSlice
from tokenloom.engine.models.quantization.config import PLAIN_FP8, Layout, Quantization, Scheme
from tokenloom.kernels.data import FP8, PACKED_BLOCK, Encoding

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_GPTQ = Layout.GPTQ, Layout.GPTQ_V2
_FP4 = Layout.NVFP4, Layout.MXFP4, Layout.MODELOPT_NVFP4
_PARTS = (
    "weight", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale",
    "weight_packed", "weight_zero_point", "weight_g_idx", "weight_shape", "qweight", "qzeros",
    "scales", "g_idx",
)  # fmt: skip


class _Expected(NamedTuple):
    """The types, as safetensors names them, and the shapes that a stored tensor may have."""

    dtypes: Sequence[str]
    shapes: Sequence[list[int]]
    optional: bool = False


def packed_format(scheme: Scheme, scale_dtype: torch.dtype, act_order: bool) -> PackedFormat:
    """Return the device's format for a scheme. `scale_dtype` is that of an integer scheme."""
    if scheme.layout is Layout.FP8:
        return PackedFormat(
            Encoding.E4M3,
            scheme.group,
            torch.float32,
            square_blocks=scheme.group == scheme.block_rows == PACKED_BLOCK,
            fp8_inputs=scheme.fp8_inputs,
        )
    if scheme.layout is Layout.MXFP4:
        return PackedFormat(Encoding.E2M1, scheme.group, torch.uint8)
    if scheme.layout in _FP4:
        return PackedFormat(Encoding.E2M1, scheme.group, FP8, row_scales=True)
    encoding = Encoding.INT4 if scheme.bits == 4 else Encoding.INT8
    return PackedFormat(encoding, scheme.group, scale_dtype, not scheme.symmetric, act_order)


def is_finite(values: Tensor) -> bool:
    """Return whether weights or scales are free of NaN and infinity. uint8 stands for E8M0."""
    if values.dtype == FP8:  # its NaN has all bits set but the sign
        return bool(values.view(torch.int8).max() < 0x7F and values.view(torch.uint8).max() < 0xFF)
    if values.dtype == torch.uint8:
        return bool(values.max() < 0xFF)
    return bool(torch.stack(torch.aminmax(values)).isfinite().all())


def take_layers(
    stored: dict[str, Any], quantization: Quantization | None
) -> "dict[str, StoredLayer]":
    """Move the tensors of quantized layers out of `stored`. Return them by their weights' names."""
    layers: dict[str, StoredLayer] = {}
    for name, tensor in list(stored.items()):
        layer, _, kind = name.rpartition(".")
        if kind in ("qweight", "weight_packed") or (
            kind == "weight" and tensor.get_dtype() in ("F8_E4M3", "U8")
        ):
            names = {part: f"{layer}.{part}" for part in _PARTS}
            tensors = {part: stored.pop(name) for part, name in names.items() if name in stored}
            layers.setdefault(f"{layer}.weight", StoredLayer(layer, tensors, quantization))
    return layers


class StoredLayer:
    """The tensors of one quantized layer, as safetensors' lazy slices.

    They tell which of the config's schemes the layer has, since its names for layers are patterns
    that each tool matches in its own way.
    """

    def __init__(
        self, name: str, tensors: dict[str, Any], quantization: Quantization | None
    ) -> None:
        self._name, self._tensors, self._quantization = name, tensors, quantization
        tensors.pop("weight_shape", None)  # config.json implies it
        self._checked: tuple[Scheme, PackedFormat, Tensor | None] | None = None

    def open(self, part: WeightSlice) -> "StoredSlice":
        """Check the tensors against the layer's shape, and return a reader for a part of it."""
        if self._checked is None:
            scheme = self._find_scheme(part)
            if scheme.layout in _GPTQ and scheme.symmetric:
                self._check_symmetric(scheme)
            groups = self._act_order_groups(scheme, part.shape[1])
            scales = self._tensors.get("scales", self._tensors.get("weight_scale"))
            dtype = _FLOATS.get(scales.get_dtype() if scales else "", torch.float32)
            self._checked = scheme, packed_format(scheme, dtype, groups is not None), groups
        return StoredSlice(*self._checked, part, self._tensors)

    def _find_scheme(self, part: WeightSlice) -> Scheme:
        if len(part.shape) != 2:
            raise ConfigError(f"{part.name} is quantized, but only matrices may be")
        schemes = list(self._quantization.schemes if self._quantization else ())
        if len(schemes) > 1 and self._quantization:
            named = self._quantization.scheme_of(self._name)
            schemes.sort(key=lambda scheme: scheme != named)
        if not schemes or "weight" in self._tensors:
            schemes.append(PLAIN_FP8)  # it needs no config, so it can update any model
        for scheme in schemes:
            if self._mismatch(scheme, part) is None:
                return scheme
        if self._quantization is None and "weight" not in self._tensors:
            raise ConfigError(f"{self._name} is quantized, but there is no quantization_config")
        raise ConfigError(str(self._mismatch(schemes[0], part)))

    def _mismatch(self, scheme: Scheme, part: WeightSlice) -> str | None:
        """Describe the first tensor that is not as the scheme stores it, if there is one."""
        expected, layout = _expected(scheme, part), scheme.layout.value
        if "weight_scale_inv" in self._tensors and scheme.layout is Layout.FP8:
            expected["weight_scale_inv"] = expected.pop("weight_scale")  # it multiplies too
        for kind, (dtypes, shapes, optional) in expected.items():
            name, tensor = f"{self._name}.{kind}", self._tensors.get(kind)
            if tensor is None:
                if not optional:
                    return f"{self._name} should be stored as {layout}, but {name} is missing"
            elif tensor.get_dtype() not in dtypes:
                return f"{name} is stored as {tensor.get_dtype()}, but {layout} has {dtypes[0]}"
            elif tensor.get_shape() not in shapes:
                return (
                    f"{name} has the shape {tensor.get_shape()}, but config.json and its "
                    f"quantization_config imply {shapes[0]}"
                )
        if extra := sorted(self._tensors.keys() - expected.keys()):
            return f"the {layout} of quantization_config has no use for {self._name}.{extra[0]}"
        return None

    def _check_symmetric(self, scheme: Scheme) -> None:
        """Require the middle code as every zero point. Some files mislabel their version."""
        zeros = _split(self._tensors["qzeros"][...], scheme.bits)
        middle = 1 << scheme.bits - 1
        if not ((zeros == middle).all() or (zeros == middle - 1).all()):
            raise ConfigError(
                f"{self._name}.qzeros does not hold the zero points of symmetric "
                f"{scheme.layout.value}: correct sym in quantization_config"
            )

    def _act_order_groups(self, scheme: Scheme, inputs: int) -> Tensor | None:
        """Return the group of each input, or None if the groups are in the order of the inputs."""
        kind = "g_idx" if scheme.layout in _GPTQ else "weight_g_idx"
        if kind not in self._tensors:
            return None
        groups: Tensor = self._tensors[kind][...].long()
        in_order = torch.arange(inputs) // (scheme.group or inputs)
        if torch.equal(groups, in_order) or bool((groups == -1).all()):  # -1 stands for unset
            return None
        if not torch.equal(groups.sort().values, in_order):
            raise ConfigError(
                f"{self._name}.{kind} must put {scheme.group or inputs} inputs in each group"
            )
        return groups


@dataclass(frozen=True)
class StoredSlice:
    """A rank's part of a quantized layer. It implements `QuantizedSource`."""

    scheme: Scheme
    format: PackedFormat
    groups: Tensor | None  # under act-order, the group of each input of the whole layer
    part: WeightSlice
    tensors: dict[str, Any]

    def read(self, rows: slice, device: torch.device) -> Codes:
        outputs, inputs = self.part.ranges[0][rows], self.part.ranges[1]
        layout, bits, tensors = self.scheme.layout, self.scheme.bits, self.tensors
        own, zeros, row_scales = slice(outputs.start, outputs.stop), None, None

        def unpacked(kind: str, axis: int, along: range, across: range | None) -> Tensor:
            """Return [across, along] of a tensor whose integers are packed along `axis`."""
            count = (32 if tensors[kind].get_dtype() == "I32" else 8) // bits
            words = slice(along.start // count, -(-along.stop // count))
            other = slice(across.start, across.stop) if across else slice(None)
            stored = tensors[kind][(other, words) if axis else (words, other)].to(device)
            stored = stored if axis else stored.T
            gptq_zeros = kind == "qzeros" and layout in _GPTQ
            codes = _gptq_zeros(stored, self.scheme) if gptq_zeros else _split(stored, bits)
            if layout is Layout.AWQ:  # a word holds its even columns, and then its odd ones
                codes = codes.unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
            return codes.narrow(1, along.start % count, len(along))

        if layout is Layout.FP8:
            transposed = self.part.transposed
            codes = unpacked("weight", 0 if transposed else 1, inputs, outputs)
            scales = self._fp8_scales(outputs)
        elif layout in (*_GPTQ, Layout.AWQ):
            if layout is Layout.AWQ:
                codes = unpacked("qweight", 1, outputs, inputs).T
            else:
                codes = unpacked("qweight", 0, inputs, outputs)
            scales = tensors["scales"][:, own].T
            if self.format.zeros:
                zeros = unpacked("qzeros", 1, outputs, None).T
        else:
            kind = "weight" if layout is Layout.MODELOPT_NVFP4 else "weight_packed"
            codes, scales = unpacked(kind, 1, inputs, outputs), tensors["weight_scale"][own]
            if self.format.zeros:
                zeros = unpacked("weight_zero_point", 0, outputs, None).T
            if (row_scale := self._row_scale()) is not None:
                row_scales = row_scale.to(device)
        if self.groups is None:
            size = self.scheme.group or self.part.shape[1]
            groups = torch.arange(inputs.start, inputs.stop, device=device) // size
        else:
            groups = self.groups[inputs.start : inputs.stop].to(device)
        scales = scales.to(device)
        scales = scales if layout is Layout.MXFP4 else scales.float()
        return Codes(self.format.encoding, codes, groups, scales, zeros, row_scales)

    def is_finite(self) -> bool:
        """Return whether its own codes and scales are free of NaN and infinity."""
        outputs, inputs = (slice(side.start, side.stop) for side in self.part.ranges)
        tensors = self.tensors
        if self.scheme.layout is Layout.FP8:
            codes = tensors["weight"][
                (inputs, outputs) if self.part.transposed else (outputs, inputs)
            ]
            return is_finite(codes) and is_finite(self._fp8_scales(self.part.ranges[0]))
        if "scales" in tensors:
            return is_finite(tensors["scales"][:, outputs])
        row_scale = self._row_scale()
        return is_finite(tensors["weight_scale"][outputs]) and (
            row_scale is None or is_finite(row_scale)
        )

    def _row_scale(self) -> Tensor | None:
        """Return NVFP4's factor for the whole layer. Other layouts have none."""
        scale: Tensor | None = None
        if self.scheme.layout is Layout.NVFP4:
            scale = 1 / self.tensors["weight_global_scale"][...].float()
        elif self.scheme.layout is Layout.MODELOPT_NVFP4:
            scale = self.tensors["weight_scale_2"][...].float()
        return scale

    def _fp8_scales(self, outputs: range) -> Tensor:
        """Return [outputs, groups], repeating a scale that several outputs share."""
        kind = "weight_scale" if "weight_scale" in self.tensors else "weight_scale_inv"
        scales: Tensor = self.tensors[kind][...].float()
        if self.scheme.group:
            return scales[torch.arange(outputs.start, outputs.stop) // self.scheme.block_rows]
        return scales.reshape(-1, 1).expand(self.part.shape[0], 1)[outputs.start : outputs.stop]


def _expected(scheme: Scheme, part: WeightSlice) -> dict[str, _Expected]:
    """Return the tensors that a scheme stores for a layer, by the last part of their names."""
    (rows, inputs), layout, floats = part.shape, scheme.layout, tuple(_FLOATS)
    groups = -(-inputs // (scheme.group or inputs))

    def words(count: int) -> int:
        return -(-count * scheme.bits // 32)

    def integers(*shape: int, optional: bool = False) -> _Expected:
        return _Expected(["I32"], [list(shape)], optional)

    one = _Expected(floats, [[1], []])
    by_group = [[rows, groups]]
    order = _Expected(["I32", "I64"], [[inputs]], optional=not scheme.act_order)
    if layout is Layout.FP8:
        shape = [inputs, rows] if part.transposed else [rows, inputs]
        shapes = [[1, rows] if part.transposed else [rows, 1], [rows], [1, 1], [1], []]
        if scheme.group:
            shape, shapes = [rows, inputs], [[-(-rows // scheme.block_rows), groups]]
        return {
            "weight": _Expected(["F8_E4M3"], [] if scheme.group and part.transposed else [shape]),
            "weight_scale": _Expected(floats, shapes),
        }
    if layout in (*_GPTQ, Layout.AWQ):
        scales = _Expected(floats, [[groups, rows]])
        both = {"scales": scales, "qzeros": integers(groups, words(rows))}
        if layout is Layout.AWQ:
            return {"qweight": integers(inputs, words(rows)), **both}
        return {"qweight": integers(words(inputs), rows), **both, "g_idx": order}
    if layout is Layout.INT:
        return {
            "weight_packed": integers(rows, words(inputs)),
            "weight_scale": _Expected(floats, by_group),
            "weight_g_idx": order,
            **({} if scheme.symmetric else {"weight_zero_point": integers(words(rows), groups)}),
        }
    codes, scales = _Expected(["U8"], [[rows, inputs // 2]]), _Expected(["F8_E4M3"], by_group)
    if layout is Layout.MXFP4:
        return {"weight_packed": codes, "weight_scale": _Expected(["U8"], by_group)}
    if layout is Layout.NVFP4:
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": one}
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": one}


def _split(words: Tensor, bits: int) -> Tensor:
    """Split each row's integers into their codes, one to a byte."""
    codes = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return codes if bits == 8 else torch.stack([codes & 15, codes >> 4], 2).flatten(1)


def _gptq_zeros(words: Tensor, scheme: Scheme) -> Tensor:
    """Unpack GPTQ's zero points. Version 1 takes 1 from each in the packed word, with a borrow."""
    if scheme.layout is Layout.GPTQ:
        words = words + (0x11111111 if scheme.bits == 4 else 0x01010101)
    return _split(words, scheme.bits)
