"""Rotary frequencies, from either way that a config spells them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.errors import ConfigError, quoted
from tokenloom.engine.models.spec import Rope, Settings

Floats = NDArray[np.float64]
_TRAINED = "original_max_position_embeddings"


def rope_settings(config: Settings) -> dict[str, Any]:
    scaling = config.get("rope_scaling", dict, {})
    current = config.get("rope_parameters", dict, {})
    outer = {
        name: current.get(name) or config.entries.get(name) or config.defaults.get(name)
        for name in ("rope_theta", "partial_rotary_factor")
    }
    settings = {name: value for name, value in outer.items() if value} | (scaling or current)
    if trained := config.get(_TRAINED, int, 0):  # the one entry for which the outer one wins
        settings[_TRAINED] = trained
    return settings


def read_rope(
    settings: dict[str, Any], head_dim: int, max_positions: int, partial: bool = False
) -> tuple[Rope, int]:
    """The rotation, and how many positions it covers. A `partial` one may leave some of a head."""
    usual = {_TRAINED: max_positions, "rope_theta": 10000.0}
    rope = Settings(usual | settings)
    if any(isinstance(entry, dict) for entry in rope.entries.values()):
        raise ConfigError("config.json: RoPE settings by layer type are not supported")
    if not partial:
        rope.require("partial_rotary_factor", 1.0)
    turning = int(head_dim * (share := rope.get("partial_rotary_factor", float, 1.0)))
    if share != 1 and (turning % 2 or not 0 < turning < head_dim):
        raise ConfigError(
            f"config.json: partial_rotary_factor {share} must leave an even number of a head's "
            f"{head_dim} dimensions, not {turning}"
        )
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind not in _KINDS:
        known = ", ".join(_KINDS)
        raise ConfigError(f"config.json: the RoPE type {quoted(kind)} is not one of {known}")

    if kind in ("yarn", "longrope"):
        trained = rope.get(_TRAINED, int)
        rope.entries["factor"] = rope.get("factor", float, max_positions / trained)
    if kind == "yarn":
        max_positions = max(max_positions, int(trained * rope.entries["factor"]))
    base = rope.get("rope_theta", float) ** -(np.arange(0, turning, 2) / turning)
    frequencies, magnitude = _KINDS[kind](rope, base)
    if kind == "longrope":
        short = tuple(_divided(rope, base, "short_factor").tolist())
        return Rope(tuple(frequencies.tolist()), magnitude, short, trained), max_positions
    return Rope(tuple(frequencies.tolist()), magnitude), max_positions


def _slowed(rope: Settings, base: Floats, share: Floats | float) -> Floats:
    """Divide that share of each frequency by the factor."""
    return base * (1 - share + share / rope.get("factor", float))


def _llama3(rope: Settings, base: Floats) -> tuple[Floats, float]:
    turns = base * rope.get(_TRAINED, int) / (2 * math.pi)
    low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    return _slowed(rope, base, np.clip((high - turns) / max(high - low, 1e-9), 0, 1)), 1.0


def _yarn(rope: Settings, base: Floats) -> tuple[Floats, float]:
    trained, pairs = rope.get(_TRAINED, int), len(base)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(trained / (turns * 2 * math.pi), rope.get("rope_theta", float))

    first = pair_that_makes(rope.get("beta_fast", float, 32.0))
    last = pair_that_makes(rope.get("beta_slow", float, 1.0))
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    growth = 0.1 * math.log(max(rope.get("factor", float), 1.0))
    above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    magnitude = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return _slowed(rope, base, share), rope.get("attention_factor", float, magnitude)


def _divided(rope: Settings, base: Floats, name: str) -> Floats:
    factors = rope.get(name, list)
    if len(factors) != len(base) or not all(type(f) in (int, float) and f > 0 for f in factors):
        raise ConfigError(
            f"config.json: {name} must be {len(base)} positive numbers, not {quoted(factors)}"
        )
    return base / np.array(factors, np.float64)


def _longrope(rope: Settings, base: Floats) -> tuple[Floats, float]:
    trained = max(rope.get(_TRAINED, int), 2)
    magnitude = math.sqrt(1 + math.log(max(rope.get("factor", float), 1.0), trained))
    return _divided(rope, base, "long_factor"), rope.get("attention_factor", float, magnitude)


_KINDS: dict[str, Callable[[Settings, Floats], tuple[Floats, float]]] = {
    "default": lambda rope, base: (base, 1.0),
    "linear": lambda rope, base: (_slowed(rope, base, 1.0), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
