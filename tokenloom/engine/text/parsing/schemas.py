"""Reduces a JSON schema to the alternatives that it allows, for arguments that are not JSON.

There, the text `12` may be a string or a number, and only the schema can tell. The parser and the
grammar both ask here, so they agree. A schema that is not enforced is never validated, so anything
in it that has the wrong form is passed over.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
INEXACT = "x-inexact"  # the key under which an alternative names a keyword that it has lost
_MAX_WORK = 1 << 17  # in entries, of which a schema counts as 64 more. It takes some milliseconds.
_MAX_DEPTH = 32
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf", "nullable", "const")
_TYPE_OF_VALUE = {
    str: "string", float: "number", int: "integer", bool: "boolean", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Return schemas that together allow what `schema` does. Each has one `type` and no `$ref`.

    `root` is the schema that references point into.
    """
    expanded = _Expansion(root).expand(schema, 0)
    return [typed for option in expanded for typed in _by_type(option)]


def argument_alternatives(parameters: Schema, key: str) -> list[Schema]:
    """Return the alternatives for one of a function's arguments."""
    options = [own for own in alternatives(parameters, parameters) if own["type"] == "object"]
    listed = [own["properties"][key] for own in options if key in _properties(own)]
    others = [own.get("additionalProperties") or {} for own in options]
    return alternatives({"anyOf": listed or others}, parameters)


def type_of(value: Any) -> str:
    """Return the JSON type of a value."""
    return _TYPE_OF_VALUE[type(value)]


def reference_path(reference: str) -> tuple[str, ...] | None:
    """Return the keys that a `$ref` follows from the root, or None if it is no JSON pointer."""
    start, *steps = unquote(reference).split("/")
    path = tuple(step.replace("~1", "/").replace("~0", "~") for step in steps)
    return path if start == "#" else None


class _Expansion:
    """Follows the references and combinators of one schema, within a bound on the work."""

    def __init__(self, root: Schema) -> None:
        self._root, self._work = root, 0

    def expand(self, schema: Any, depth: int) -> list[Schema]:
        self._work += _size(schema)
        if self._work > _MAX_WORK or depth > _MAX_DEPTH:
            return [{INEXACT: "anyOf"}]
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        own = {key: value for key, value in schema.items() if key not in _COMBINATORS}
        if "const" in schema:
            own["enum"] = [schema["const"]]
        elif not isinstance(own.get("enum", []), list):
            del own["enum"]
        # Each group is a list of options, of which a value must fit one.
        groups = [[part] for part in _listed(schema, "allOf")]
        groups += [listed for key in ("anyOf", "oneOf") if (listed := _listed(schema, key))]
        groups += [[self._target(schema["$ref"])]] if "$ref" in schema else []
        options = [own]
        for group in groups:
            parts = [part for option in group for part in self.expand(option, depth + 1)]
            self._work += len(parts) * sum(map(_size, options))
            self._work += len(options) * sum(map(_size, parts))
            if self._work > _MAX_WORK:
                return [own | {INEXACT: "anyOf"}]
            options = [_merged(option, part) for option in options for part in parts]
        return options + [{"type": "null"}] * (schema.get("nullable") is True)

    def _target(self, reference: Any) -> Any:
        if (path := reference_path(str(reference))) is None:
            return {}
        target: Any = self._root
        for step in path:
            if isinstance(target, list) and step.isdecimal() and len(step) < 9:
                target = target[int(step)] if int(step) < len(target) else None
            else:
                target = target.get(step) if isinstance(target, dict) else None
        return target


def _size(schema: Any) -> int:
    entries = schema.values() if isinstance(schema, dict) else ()
    return 64 + sum(len(entry) if isinstance(entry, list | dict) else 1 for entry in entries)


def _merged(first: Schema, second: Schema) -> Schema:
    """Return the schema of the values that fit both."""
    merged = second | first
    for key in first.keys() & second.keys():
        if first[key] == second[key]:
            continue
        if key == "type":
            merged[key] = [kind for kind in _types(first) if kind in _types(second)]
        elif key == "enum":
            allowed = set(map(repr, _listed(second, key)))
            merged[key] = [value for value in _listed(first, key) if repr(value) in allowed]
        elif key == "required":
            merged[key] = _listed(first, key) + _listed(second, key)
        elif key == "properties":
            one, other = _properties(first), _properties(second)
            both = {name: {"allOf": [one[name], other[name]]} for name in one if name in other}
            merged[key] = one | other | both
        else:
            merged[INEXACT] = key
    return merged


def _by_type(schema: Schema) -> Iterator[Schema]:
    """Split a schema that has no combinators into one for each type that it allows."""
    kinds = _types(schema)
    for kind in kinds:
        if "enum" in schema:
            if values := [value for value in schema["enum"] if type_of(value) == kind]:
                yield schema | {"type": kind, "enum": values}
        elif kind != "integer" or "number" not in kinds:
            yield schema | {"type": kind}


def _types(schema: Schema) -> list[str]:
    given = schema.get("type")
    named = [*given] if isinstance(given, list) else [given]
    named += ["integer"] * ("number" in named)
    return [kind for kind in TYPES if kind in named] or ([] if given == [] else [*TYPES])


def _listed(schema: Schema, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _properties(schema: Schema) -> Schema:
    return value if isinstance(value := schema.get("properties"), dict) else {}
