"""Reads a PEFT folder. Whatever in it we would not apply as PEFT does is refused by name."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokenloom.engine.adapters.adapter import (
    NOT_ON_EXPERTS,
    Adapter,
    AdapterError,
    Pair,
    Target,
    linear_shapes,
)
from tokenloom.engine.checkpoint import find_folder, read_json
from tokenloom.engine.errors import ConfigError, quoted

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_OF_EXPERTS = re.compile(r"\.(experts|gate)\.")
_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
# Each option that is applied, with its types and PEFT's default.
_APPLIED: dict[str, tuple[tuple[type, ...], Any]] = {
    "r": ((int,), 8),
    "lora_alpha": ((int, float), 8),
    "use_rslora": ((bool,), False),
    "rank_pattern": ((dict,), {}),
    "alpha_pattern": ((dict,), {}),
    "target_modules": ((str, list), "all-linear"),
    "exclude_modules": ((str, list), []),
    "layers_to_transform": ((int, list), []),
}
# They describe the adapter or its training, and change nothing that it computes.
_IDLE = (
    "astra_config", "auto_mapping", "base_model_name_or_path", "corda_config",
    "ensure_weight_tying", "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "loftq_config", "lora_dropout", "lora_ga_config", "megatron_config", "megatron_core",
    "merge_weights", "peft_version", "qalora_group_size", "revision", "runtime_config", "task_type",
)  # fmt: skip
_ONLY: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA, change the model's own weights as the adapter loads.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def adapter_folder(name: str) -> Path:
    """A folder, or a Hugging Face name, which is downloaded."""
    try:
        return find_folder(name, None, [CONFIG, WEIGHTS]).absolute()
    except (ConfigError, OSError, RuntimeError) as error:  # the last, for an unknown ~user
        raise AdapterError(str(error)) from None


def read_adapter(folder: Path, target: Target) -> Adapter:
    path = folder / WEIGHTS
    try:
        options = _options(read_json(folder / CONFIG))
        if not path.is_file():
            raise AdapterError(f"{folder} has no {WEIGHTS}; no other format loads")
        safe_open(path, "np")  # it checks the header against the file, but cannot give bfloat16
        with path.open("rb") as file, np.errstate(over="ignore", invalid="ignore"):
            return target.adapter(_pairs(_Tensors(file), options, target))
    except ConfigError as error:
        raise AdapterError(str(error)) from None
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"cannot read {path}, which may be cut short: {error}") from None
    except re.error as error:
        raise AdapterError(f"{CONFIG}: {quoted(error.pattern)} is not a pattern: {error}") from None


class _Tensors:
    def __init__(self, file: BinaryIO) -> None:
        try:
            self.header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        except ValueError:
            raise OSError("it changed while it was read") from None
        self.header.pop("__metadata__", None)
        self._file, self._start = file, file.tell()

    def read(self, key: str, *shape: int) -> NDArray[Any]:
        entry = self.header[key]
        if entry["shape"] != list(shape):
            raise AdapterError(
                f"{key} has the shape {entry['shape']}, but this model and {CONFIG} imply "
                f"{list(shape)}"
            )
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise AdapterError(f"{key} is {entry['dtype']}; only {', '.join(_DTYPES)} load")
        values = np.empty(shape, dtype)
        self._file.seek(self._start + entry["data_offsets"][0])
        if self._file.readinto(values) != values.nbytes:  # type: ignore[attr-defined]
            raise OSError("it changed while it was read")
        if entry["dtype"] == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)


def _options(config: dict[str, Any]) -> dict[str, Any]:
    for name, value in sorted(config.items(), key=lambda entry: entry[0] != "peft_type"):
        known = name in _APPLIED or name in _IDLE or value in _ONLY.get(name, ())
        if value and name == "target_parameters":  # which is how PEFT adapts experts
            raise AdapterError(f"{CONFIG} sets {name} to {quoted(value)}, but {NOT_ON_EXPERTS}")
        if value and not known:
            raise AdapterError(
                f"{CONFIG} sets {quoted(name)} to {quoted(value)}, which is not supported: only "
                "plain LoRA on the linear layers of attention and the MLP is"
            )
    options = {}
    for name, (kinds, default) in _APPLIED.items():
        options[name] = value = default if config.get(name) is None else config[name]
        if type(value) not in kinds:
            expected = " or ".join(kind.__name__ for kind in kinds)
            raise AdapterError(f"{CONFIG}: {name} must be {expected}, not {quoted(value)}")
    return options


def _pairs(tensors: _Tensors, options: dict[str, Any], target: Target) -> Iterator[Pair]:
    shapes, short = linear_shapes(target.spec), target.spec.names.short
    keys: dict[str, dict[str, str]] = {}  # by module, then by A or B
    unmatched = []
    for key in sorted(tensors.header):
        if (match := _KEY.fullmatch(key)) and short(match[1]) in shapes:
            keys.setdefault(match[1], {})[match[2]] = key
        else:
            unmatched.append(key)
    if unmatched:
        more = f" and {len(unmatched) - 3} more" if len(unmatched) > 3 else ""
        reason = "only lora_A and lora_B weights of this model's attention and MLP layers apply"
        if target.spec.experts and any(map(_OF_EXPERTS.search, unmatched)):
            reason = NOT_ON_EXPERTS
        some = ", ".join(ascii(key[:200]) for key in unmatched[:3])
        raise AdapterError(f"it has {some}{more}; {reason}")
    if not keys:
        raise AdapterError(f"{WEIGHTS} holds no tensors")
    for module, halves in keys.items():
        if len(halves) < 2:
            raise AdapterError(f"{module} has only one of lora_A and lora_B")
        if not _is_targeted(module, options):
            raise AdapterError(f"it has weights for {module}, which {CONFIG} does not target")
        rank = _by_pattern(options["rank_pattern"], module, options["r"])
        alpha = _by_pattern(options["alpha_pattern"], module, options["lora_alpha"])
        finite = type(alpha) in (int, float) and abs(alpha) < 1e30
        if not (finite and type(rank) is int and rank > 0):
            given = f"the rank {quoted(rank)} and the alpha {quoted(alpha)}"
            raise AdapterError(f"{CONFIG} gives {module} {given}")
        target.check_rank(module, rank)
        outputs, inputs = shapes[layer := short(module)]
        a, b = tensors.read(halves["A"], rank, inputs), tensors.read(halves["B"], outputs, rank)
        scale = alpha / (math.sqrt(rank) if options["use_rslora"] else rank)
        yield Pair(layer, 0, a, b.T * scale)


def _by_pattern(patterns: dict[str, Any], module: str, default: Any) -> Any:
    matches = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matches, default)


def _is_targeted(module: str, options: dict[str, Any]) -> bool:
    def among(names: str | list[Any]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or re.fullmatch(names, module) is not None
        return any(f".{module}".endswith(f".{name}") for name in names)

    targets, layers = options["target_modules"], options["layers_to_transform"]
    if among(options["exclude_modules"]) or not among(targets):
        return False
    if layers == [] or (isinstance(targets, list) and module in targets):
        return True
    layer = int(next(filter(str.isdecimal, module.split("."))))
    return layer in (layers if isinstance(layers, list) else [layers])
