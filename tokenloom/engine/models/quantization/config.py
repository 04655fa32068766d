"""Reads a checkpoint's `quantization_config`, and refuses every scheme that cannot be run."""

import enum
import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from tokenloom.engine.errors import ConfigError, quoted

HOW_TO_DEQUANTIZE = "set quantization_config to null in hf_overrides"
_ANY_LAYER = "Linear"
# What a spec's layer names may have lost of the names that a config uses.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)


class Layout(enum.Enum):
    """The tensors that a quantized layer is stored as. `stored.py` describes each."""

    FP8 = "FP8"
    GPTQ = "GPTQ"
    GPTQ_V2 = "GPTQ v2"
    AWQ = "AWQ"
    INT = "compressed-tensors integers"
    NVFP4 = "compressed-tensors NVFP4"
    MXFP4 = "MXFP4"
    MODELOPT_NVFP4 = "ModelOpt NVFP4"


@dataclass(frozen=True)
class Scheme:
    """How some of a checkpoint's layers are quantized."""

    layout: Layout
    bits: int = 8
    group: int = 0  # the inputs that share a scale; 0 for all of them
    block_rows: int = 1  # the outputs that share a scale
    symmetric: bool = True
    act_order: bool = False
    fp8_inputs: bool = False  # whether the layer was meant to round its inputs to FP8
    targets: tuple[str, ...] = field(default=(_ANY_LAYER,), compare=False)


PLAIN_FP8 = Scheme(Layout.FP8, fp8_inputs=True)  # a scale for each tensor or each output
_MODELOPT_NVFP4 = Scheme(Layout.MODELOPT_NVFP4, 4, 16)
_MODELOPT = {
    "FP8": PLAIN_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": PLAIN_FP8,
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
}


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's schemes, and the layers that it says it leaves in 16 bits."""

    method: str
    schemes: tuple[Scheme, ...]  # where several target a layer, the first one applies
    ignored: tuple[str, ...]

    @property
    def name(self) -> str:
        """The format's name in `info()`, which is "fp8" whichever tool wrote the FP8."""
        return "fp8" if all(one.layout is Layout.FP8 for one in self.schemes) else self.method

    def with_fp8_inputs(self) -> "Quantization":
        """Return it as the setting `quantization="fp8"` runs it."""
        if self.name != "fp8":
            raise ConfigError(
                f"quantization 'fp8' cannot go with a {self.method} checkpoint, which is "
                "quantized already: leave quantization out"
            )
        return replace(self, schemes=tuple(replace(one, fp8_inputs=True) for one in self.schemes))

    def scheme_of(self, layer: str) -> Scheme | None:
        """Return the scheme that the config names for a layer, or None for 16 bits."""
        if _matches(self.ignored, layer):
            return None
        return next((one for one in self.schemes if _matches(one.targets, layer)), None)


def read_quantization(config: Any) -> Quantization | None:
    """Read the config. Return None if no weight is quantized, as when only the KV has scales."""
    top = _mapping("quantization_config", config)
    if "quant_algo" in top:  # some versions of ModelOpt name no method
        top = {"quant_method": "modelopt"} | top
    method = _require(top, "quant_method", *_READERS)
    if method == "modelopt":
        top = _mapping("quantization", top.get("quantization", top))
    lists = "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"
    ignored = [pattern for name in lists for pattern in _patterns(name, top.get(name) or [])]
    skipped = [f"re:{rule[2:]}" for rule in _gptq_rules(top) if rule.startswith("-:")]
    schemes = tuple(_READERS[method](top))
    ignored += _patterns("dynamic", skipped)
    return Quantization(method, schemes, tuple(ignored)) if schemes else None


def _fp8(top: dict[str, Any]) -> list[Scheme]:
    _require(top, "fmt", "e4m3", "float8_e4m3fn", None)
    if top.get("weight_block_size") is None:
        return [PLAIN_FP8]
    return [_in_blocks(PLAIN_FP8, top, "weight_block_size")]


def _gptq(top: dict[str, Any]) -> list[Scheme]:
    def scheme(entries: dict[str, Any], target: str, at: str = "") -> Scheme:
        name = "checkpoint_format" if "checkpoint_format" in entries else "format"
        version = _require(entries, name, "gptq", "gptq_v2", None, at=at)
        return Scheme(
            Layout.GPTQ_V2 if version == "gptq_v2" else Layout.GPTQ,
            _require(entries, "bits", 4, 8, at=at),
            max(_require(entries, "group_size", *_GROUP_SIZES, -1, at=at), 0),
            symmetric=bool(entries.get("sym", True)),
            act_order=bool(entries.get("desc_act") and not entries.get("static_groups")),
            targets=_patterns("dynamic", [target]),
        )

    _require(top, "is_marlin_format", False, None)
    top = {"group_size": 128} | top
    special = [
        scheme(top | _mapping(rule, entries), f"re:{rule.removeprefix('+:')}", f"dynamic.{rule}.")
        for rule, entries in _gptq_rules(top).items()
        if not rule.startswith("-:")
    ]
    return [*special, scheme(top, _ANY_LAYER)]


def _gptq_rules(top: dict[str, Any]) -> dict[str, Any]:
    """Return GPTQModel's exceptions by regex: "-:" skips some layers, and "+:" changes them."""
    return _mapping("dynamic", top.get("dynamic") or {})


def _awq(top: dict[str, Any]) -> list[Scheme]:
    top = {"bits": 4, "group_size": 128} | top
    for name in "version", "format", "checkpoint_format":
        _require(top, name, "gemm", "GEMM", None)
    _require(top, "zero_point", True, None)
    group = max(_require(top, "group_size", *_GROUP_SIZES, -1), 0)
    return [Scheme(Layout.AWQ, _require(top, "bits", 4), group, symmetric=False)]


def _modelopt(top: dict[str, Any]) -> list[Scheme]:
    def scheme(entries: dict[str, Any], *more: str, at: str = "") -> Scheme:
        found = _MODELOPT[_require(entries, "quant_algo", *_MODELOPT, *more, at=at)]
        if found.group:
            _require(entries, "group_size", found.group, None, at=at)
        return found

    of_kv = top.get("kv_cache_quant_algo") or top.get("kv_cache_scheme")
    if of_kv and top.get("quant_algo") is None:
        return []
    if top.get("quant_algo") != "MIXED_PRECISION":
        return [scheme(top, "MIXED_PRECISION")]
    layers: dict[Scheme, list[str]] = {}
    for name, entries in _mapping("quantized_layers", top.get("quantized_layers")).items():
        found = scheme(_mapping(name, entries), at=f"quantized_layers.{name}.")
        layers.setdefault(found, []).append(name)
    return [replace(one, targets=_patterns("quantized_layers", layers[one])) for one in layers]


def _compressed_tensors(top: dict[str, Any]) -> list[Scheme]:
    _require(top, "transform_config", None, {})
    _require(_mapping("sparsity_config", top.get("sparsity_config") or {}), "format", "dense", None)
    schemes = []
    for name, group in _mapping("config_groups", top.get("config_groups", {})).items():
        # A group without weights holds only ranges of activations, such as attention's.
        if _mapping(name, group).get("weights"):
            _require(group, "output_activations", None, at=f"{name}.")
            scheme, formats = _compressed_group(name, group)
            _require(group, "format", *formats, None, at=f"{name}.")
            if group.get("format") is None:
                _require(top, "format", *formats, "mixed-precision")
            targets = _patterns(f"{name}.targets", group.get("targets", [_ANY_LAYER]))
            schemes.append(replace(scheme, targets=targets))
    return sorted(schemes, key=lambda scheme: _ANY_LAYER in scheme.targets)


def _compressed_group(name: str, group: dict[str, Any]) -> tuple[Scheme, tuple[str, ...]]:
    """Return the scheme of one of `config_groups`, and the formats that it may be stored in."""
    weights, at = _mapping(f"{name}.weights", group["weights"]), f"{name}.weights."
    kind, bits = _require(weights, "type", "int", "float", at=at), weights.get("num_bits")
    _require(weights, "num_bits", 4, 8, at=at)
    if kind == "int":
        grouped = _require(weights, "strategy", "group", "channel", at=at) == "group"
        return Scheme(
            Layout.INT,
            int(weights["num_bits"]),
            _require(weights, "group_size", *_GROUP_SIZES, at=at) if grouped else 0,
            symmetric=weights.get("symmetric") is not False,
            act_order=weights.get("actorder") in ("group", "dynamic", True),
        ), ("pack-quantized",)
    _require(weights, "symmetric", True, None, at=at)
    if bits == 4:
        if _require(weights, "strategy", "tensor_group", "group", at=at) == "group":
            size = _require(weights, "group_size", 32, at=at)
            return Scheme(Layout.MXFP4, 4, size), ("mxfp4-pack-quantized",)
        size = _require(weights, "group_size", 16, at=at)
        return Scheme(Layout.NVFP4, 4, size), ("nvfp4-pack-quantized",)
    scheme = Scheme(Layout.FP8, fp8_inputs=group.get("input_activations") is not None)
    if scheme.fp8_inputs:
        inputs = _mapping(f"{name}.input_activations", group["input_activations"])
        _require(inputs, "type", "float", at=f"{name}.input_activations.")
        _require(inputs, "num_bits", 8, at=f"{name}.input_activations.")
    if _require(weights, "strategy", "tensor", "channel", "block", at=at) == "block":
        scheme = _in_blocks(scheme, weights, "block_structure", at)
    return scheme, ("float-quantized", "naive-quantized")


_READERS = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda top: [PLAIN_FP8],
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": lambda top: [Scheme(Layout.MXFP4, 4, 32, targets=("experts",))],
}


def _in_blocks(scheme: Scheme, entries: dict[str, Any], name: str, at: str = "") -> Scheme:
    match entries.get(name):
        case [int(rows), int(inputs)] if rows > 0 and inputs in _GROUP_SIZES:
            return replace(scheme, group=inputs, block_rows=rows)
    raise ConfigError(
        f"quantization_config: {at}{name} is {quoted(entries.get(name))}, and must be [outputs, "
        f"inputs], with inputs one of {_GROUP_SIZES}"
    )


def _require(entries: dict[str, Any], name: str, *supported: object, at: str = "") -> Any:
    if (value := entries.get(name)) not in supported:
        options = " or ".join(repr(option) for option in supported if option) or "none"
        raise ConfigError(
            f"quantization_config: {at}{name} is {quoted(value)}, and must be {options}. Give a "
            "checkpoint of the model in 16 bits, FP8, GPTQ, AWQ, W4A16, W8A16, NVFP4 or MXFP4"
        )
    return supported[supported.index(value)]  # 4, even if the file says 4.0


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"quantization_config: {name} must be an object, not {quoted(value)}")
    return value


def _patterns(name: str, value: Any) -> tuple[str, ...]:
    """Check a list of layer names, globs and regexes, which start with "re:"."""
    if not (isinstance(value, list) and all(isinstance(one, str) for one in value)):
        raise ConfigError(f"quantization_config: {name} must list layers, not {quoted(value)}")
    try:
        _compiled(tuple(value))
    except re.error as error:
        raise ConfigError(
            f"quantization_config: {name} has the invalid regex {quoted(error.pattern)}: {error}"
        ) from None
    return tuple(value)


@cache
def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Compile the patterns. A name or a glob matches whole parts of a layer's dotted name."""
    regexes = [one.removeprefix("re:") for one in patterns if one.startswith("re:")]
    globs = [re.escape(one).replace(r"\*", ".*") for one in patterns if not one.startswith("re:")]
    if globs:
        regexes.append(rf"(.*\.)?({'|'.join(globs)})(\.|$)")
    return [re.compile(regex) for regex in regexes]


def _matches(patterns: tuple[str, ...], layer: str) -> bool:
    return _ANY_LAYER in patterns or any(
        regex.match(prefix + layer) for regex in _compiled(patterns) for prefix in _PREFIXES
    )
