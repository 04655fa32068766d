"""Lays `hf_overrides` over config.json, and notices those that change nothing."""

from copy import deepcopy
from typing import Any

from tokenloom.engine.errors import ConfigError, quoted

_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_BASE_BY_LAYER_TYPE = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}


class Overridden(dict[str, Any]):
    def __init__(self, config: dict[str, Any], overrides: dict[str, Any]) -> None:
        super().__init__(config)
        # These move out of the RoPE settings, so that they and the scaling can each change alone.
        for name in reversed(_ROPE_SPELLINGS):
            if isinstance(rope := config.get(name), dict):
                self[name] = rope = deepcopy(rope)
                self.update({key: rope.pop(key) for key in _NOT_SCALING if key in rope})
                for kind, key in _BASE_BY_LAYER_TYPE.items():
                    if isinstance(rope.get(kind), dict) and "rope_theta" in rope[kind]:
                        self[key] = rope[kind].pop("rope_theta")
        if overrides.keys() & _ROPE_SPELLINGS:
            self.update(dict.fromkeys(_ROPE_SPELLINGS))
        self.update(overrides)
        self.overridden, self._unread = set(overrides), set(overrides)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return super().get(name, default)

    def check_all_read(self) -> None:
        for name in self._unread:
            raise ConfigError(f"{quoted(name)} in hf_overrides has no effect on this model")
