"""Checks for the settings that only `build_app` has."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from tokenloom.engine.errors import ConfigError, quoted, unknown_name

Check = Callable[[str, Any], Any]  # of a setting's name and value; gives the value to keep


def mapping(name: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    """The value is never quoted: it may hold a key."""
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a mapping of settings, not a {type(value).__name__}")
    for key in value:
        if key not in known:
            raise ConfigError(unknown_name("setting", key, known))
    return dict(value)


def taken(settings: dict[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Takes those that have a check out of `settings`. None is a setting left out."""
    given = {name: settings.pop(name) for name in checks if name in settings}
    return {name: checks[name](name, value) for name, value in given.items() if value is not None}


def whole(least: int, most: int = 1 << 40) -> Check:
    expected = f"an integer above {least - 1}" if least else "an integer, 0 or more"
    expected += f" and at most {most}" if most < 1 << 40 else ""
    return _check(expected, lambda value: type(value) is int and least <= value <= most)


def number(least: float, most: float) -> Check:
    expected = f"a number from {least:g} to {most:g}"
    return _check(expected, lambda value: type(value) in (int, float) and least <= value <= most)


def among(*choices: str) -> Check:
    return _check(" or ".join(map(repr, choices)), lambda value: value in choices)


def _check(expected: str, fits: Callable[[Any], bool]) -> Check:
    def check(name: str, value: Any) -> Any:
        if not fits(value):
            raise ConfigError(f"{name} must be {expected}, not {quoted(value)}")
        return value

    return check
