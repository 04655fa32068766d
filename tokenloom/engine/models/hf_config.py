"""Reads a checkpoint's JSON files with type checks, and applies `hf_overrides` to config.json."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tokenloom.engine.errors import ConfigError, quoted

T = TypeVar("T")
_TEXT = "text_config"
_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section")
_THETA_BY_LAYER_TYPE = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
# For an override, the entries that would be read in its place, and so must be cleared.
_SUPERSEDED = {
    **dict.fromkeys(_ROPE_SPELLINGS, _ROPE_SPELLINGS),
    **dict.fromkeys(
        ("sliding_window_pattern", "max_window_layers", "use_sliding_window"), ("layer_types",)
    ),
    "full_attention_interval": ("layer_types",),
    "hybrid_override_pattern": ("layers_block_type",),
    "feed_forward_proj": ("dense_act_fn", "is_gated_act"),
    "torch_dtype": ("dtype",),
}


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())  # from bytes, a BOM and UTF-16 are understood
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


@dataclass(frozen=True)
class HFConfig:
    """One of a checkpoint's JSON files, or an object inside it."""

    entries: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)  # a family's, for missing entries
    file: str = "config.json"  # for error messages

    def __contains__(self, name: str) -> bool:
        return name in self.entries or name in self.defaults

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Return an entry after checking its type. Without a default, the entry is required.

        A number must be positive, or equal to the default.
        """
        value: Any = self.entries.get(name)
        value = self.defaults.get(name) if value is None else value
        if value is None and default is None:
            raise ConfigError(f"{self.file} lacks {name}")
        value = default if value is None else value
        if kind is float and type(value) is int:
            value = float(value)
        if kind is int and type(value) is float and value.is_integer():  # such as 1e6
            value = int(value)
        too_small = type(value) in (int, float) and not value > 0 and value != default
        if too_small or type(value) is not kind:
            expected = f"a positive {kind.__name__}" if kind in (int, float) else kind.__name__
            raise ConfigError(f"{self.file}: {name} must be {expected}, not {quoted(value)}")
        return value

    def require(self, name: str, *supported: object) -> None:
        """Refuse an entry that is present and has none of the supported values."""
        if (value := self.entries.get(name)) not in (None, *supported):
            options = " or ".join(map(repr, supported))
            raise ConfigError(
                f"{self.file}: {name} {quoted(value)} is not supported, only {options}"
            )

    def with_defaults(self, **defaults: Any) -> "HFConfig":
        """Return the same entries with further defaults."""
        return HFConfig(self.entries, self.defaults | defaults, self.file)

    def text_config(self, **defaults: Any) -> "HFConfig":
        """Return the language model's entries of a multimodal model's config."""
        return HFConfig(_TextEntries(self, defaults))

    @property
    def dtype(self) -> str:
        """The name of the type that the weights were saved in."""
        return self.get("dtype", str, self.get("torch_dtype", str, "float32"))

    @property
    def overridden(self) -> set[str]:
        """The names of the entries that `hf_overrides` has set."""
        return self.entries.overridden if isinstance(self.entries, OverriddenEntries) else set()


class OverriddenEntries(dict[str, Any]):
    """config.json with `hf_overrides` applied. It notices the overrides that nothing reads.

    All overrides are placed at the top level, even those for a multimodal model's `text_config`.
    """

    def __init__(self, config: dict[str, Any], overrides: dict[str, Any]) -> None:
        super().__init__(deepcopy(config))
        levels: list[dict[str, Any]] = [self]
        if isinstance(text := config.get(_TEXT), dict):
            levels.append(self[_TEXT])
            if isinstance(given := overrides.get(_TEXT), dict):
                changed = {k: v for k, v in given.items() if k not in text or v != text[k]}
                overrides = changed | {k: v for k, v in overrides.items() if k != _TEXT}
        for entries in levels:
            _move_out_of_rope(entries)
            entries.update({old: None for name in overrides for old in _SUPERSEDED.get(name, ())})
        self.update(overrides)
        self.overridden, self._unread = set(overrides), set(overrides)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return super().get(name, default)

    def check_all_read(self) -> None:
        """Refuse an override that was never read, since it cannot have had an effect."""
        for name in self._unread:
            raise ConfigError(f"{quoted(name)} in hf_overrides has no effect on this model")


class _TextEntries(dict[str, Any]):
    """`text_config` over the top-level entries, except that an override wins over both."""

    def __init__(self, config: HFConfig, defaults: dict[str, Any]) -> None:
        self._outer = config.entries
        super().__init__(defaults | self._outer | config.get(_TEXT, dict, {}))
        for name, value in self._outer.items():
            if name in config.overridden or self[name] is None:
                self[name] = value

    def get(self, name: str, default: Any = None) -> Any:
        self._outer.get(name)  # so that an override counts as read
        return super().get(name, default)


def with_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Apply `hf_overrides` to a config.json, and keep it in a form that transformers reads."""
    cleared = {old for name in overrides for old in _SUPERSEDED.get(name, ())}
    entries = {name: value for name, value in config.items() if name not in cleared} | overrides
    if overrides.keys().isdisjoint((*_ROPE_SPELLINGS, *_NOT_SCALING)):
        return entries
    old, new = (
        HFConfig(one).get("rope_scaling", dict, {})
        or HFConfig(one).get("rope_parameters", dict, {})
        for one in (config, entries)
    )
    if any(isinstance(entry, dict) for entry in old.values()):
        if not all(isinstance(new.get(kind), dict) for kind in old) or new is old:
            raise ConfigError(
                "hf_overrides: this model has RoPE settings by layer type, so give all of "
                "rope_parameters in that form"
            )
        return entries
    kept, given = ({k: one[k] for k in _NOT_SCALING if k in one} for one in (old, overrides))
    return entries | {"rope_scaling": None, "rope_parameters": kept | new | given}


def _move_out_of_rope(entries: dict[str, Any]) -> None:
    """Lift the RoPE entries that are not about scaling, so that each can be overridden alone."""
    for name in reversed(_ROPE_SPELLINGS):
        if name in entries and isinstance(rope := entries[name], dict):
            entries.update({key: rope.pop(key) for key in _NOT_SCALING if key in rope})
            for kind, key in _THETA_BY_LAYER_TYPE.items():
                if isinstance(rope.get(kind), dict) and "rope_theta" in rope[kind]:
                    entries[key] = rope[kind].pop("rope_theta")
