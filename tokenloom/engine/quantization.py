"""Reads how a checkpoint says that it was quantized, and refuses all but FP8 that we can run."""

from typing import Any

from tokenloom.engine.errors import ConfigError, quoted

_WAY_OUT = "Only FP8 weights with a scale for each tensor or each output channel load"


def check_quantization(described: Any, rounds_inputs: bool) -> None:
    """`rounds_inputs`: the user has asked for FP8 activations, whatever the checkpoint says."""
    top = _mapping("quantization_config", described)
    method = _require(top, "quant_method", "fp8", "compressed-tensors", "fbgemm_fp8", "modelopt")
    if method == "fp8":
        _require(top, "weight_block_size", None)
        _require(top, "fmt", "e4m3", None)
    elif method == "modelopt":
        inner = _mapping("quantization", top.get("quantization", top))
        _require(inner, "quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
    elif method == "compressed-tensors":
        _check_compressed_tensors(top, rounds_inputs)


def _check_compressed_tensors(top: dict[str, Any], rounds_inputs: bool) -> None:
    _require(top, "format", "float-quantized", "naive-quantized")
    _require(top, "transform_config", None, {})
    _require(_mapping("sparsity_config", top.get("sparsity_config") or {}), "format", "dense", None)
    for name, given in _mapping("config_groups", top.get("config_groups")).items():
        group = _mapping(name, given)
        _require(group, "output_activations", None, at=f"{name}.")
        _check_scheme(f"{name}.weights", group.get("weights"), "channel")
        if (inputs := group.get("input_activations")) is not None:
            _check_scheme(f"{name}.input_activations", inputs, "token")
        elif not rounds_inputs:
            raise ConfigError(
                f"quantization_config: {name} has no input_activations, but FP8 layers round "
                "their inputs too; set quantization to 'fp8' to run it so"
            )


def _check_scheme(name: str, given: Any, by_row: str) -> None:
    scheme, at = _mapping(name, given), f"{name}."
    _require(scheme, "type", "float", at=at)
    _require(scheme, "num_bits", 8, at=at)
    _require(scheme, "strategy", "tensor", by_row, at=at)
    _require(scheme, "symmetric", True, None, at=at)


def _require(entries: dict[str, Any], name: str, *supported: object, at: str = "") -> Any:
    if (value := entries.get(name)) not in supported:
        options = " or ".join(repr(option) for option in supported if option) or "none"
        raise ConfigError(
            f"quantization_config: {at}{name} is {quoted(value)}, and must be {options}. "
            f"{_WAY_OUT}; or give the 16-bit checkpoint, with quantization='fp8'"
        )
    return value


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"quantization_config: {name} must be an object, not {quoted(value)}")
    return value
