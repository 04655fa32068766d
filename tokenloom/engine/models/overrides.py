"""Lays `hf_overrides` over config.json, and notices those that change nothing."""

from typing import Any

from tokenloom.engine.errors import ConfigError, quoted

_ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")


class Overridden(dict[str, Any]):
    def __init__(self, config: dict[str, Any], overrides: dict[str, Any]) -> None:
        super().__init__(config)
        # The base frequency moves out of the RoPE settings, so that either can change alone.
        for name in reversed(_ROPE_SPELLINGS):
            if isinstance(rope := config.get(name), dict) and "rope_theta" in rope:
                self[name] = dict(rope)
                self["rope_theta"] = self[name].pop("rope_theta")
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
