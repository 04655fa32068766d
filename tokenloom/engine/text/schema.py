"""Readies a JSON schema for llguidance, which would pass over a keyword that it does not know."""

from typing import Any

from tokenloom.engine.errors import RequestError, invalid, quoted, unknown_name

# Between two JSON tokens: a space, or a line break and its indent. Unbounded, a model that would
# rather not go on pads until its tokens run out.
_WHITESPACE = r" |\n[ \t]{0,32}"
_HOLD_SCHEMAS = ("items", "additionalItems", "additionalProperties")
_LIST_SCHEMAS = ("anyOf", "allOf", "oneOf", "prefixItems")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_CONSTRAINTS = (
    "type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems",
    "maxItems", "minLength", "maxLength", "pattern", "format", "minimum", "maximum",
    "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
)  # fmt: skip
_ANNOTATIONS = (
    "$schema", "$id", "$anchor", "$comment", "title", "description", "default", "example",
    "examples", "deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType",
    "discriminator",
)  # fmt: skip
_KNOWN = (*_HOLD_SCHEMAS, *_LIST_SCHEMAS, *_NAME_SCHEMAS, *_CONSTRAINTS, *_ANNOTATIONS)
_UNSUPPORTED = (
    "not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems",
    "unevaluatedProperties", "contentSchema", "$dynamicRef", "$dynamicAnchor", "$recursiveRef",
    "$recursiveAnchor", "$vocabulary", "nullable", "x-guidance",
)  # fmt: skip


def guided_schema(field: str, schema: Any) -> dict[str, Any]:
    """A copy with our options. llguidance checks the keywords' values when it compiles them."""
    if not isinstance(schema, dict):
        raise invalid(field, schema, "a JSON schema, as an object")
    return {**_checked(field, "#", schema), "x-guidance": {"whitespace_pattern": _WHITESPACE}}


def _checked(field: str, path: str, schema: Any) -> Any:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        message = f"{field}: {path!r} must be a schema (an object or boolean), not {quoted(schema)}"
        raise RequestError("invalid_value", field, message)
    return {
        keyword: _value(field, path, keyword, value)
        for keyword, value in schema.items()
        if not (keyword == "uniqueItems" and value is False)
    }


def _value(field: str, path: str, keyword: str, value: Any) -> Any:
    if keyword in _UNSUPPORTED:
        message = f"{field}: the keyword {keyword!r} at {path!r} is not supported; leave it out"
        raise RequestError("unsupported", field, message)
    if keyword not in _KNOWN and not keyword.startswith("x-"):
        message = f"{field}, at {path!r}: {unknown_name('keyword', keyword, _KNOWN)}"
        raise RequestError("invalid_value", field, message)
    path = f"{path}/{keyword}"
    if keyword in (*_LIST_SCHEMAS, "items") and isinstance(value, list):
        return [_checked(field, f"{path}/{at}", item) for at, item in enumerate(value)]
    if keyword in _NAME_SCHEMAS and isinstance(value, dict):
        return {name: _checked(field, f"{path}/{name[:40]}", item) for name, item in value.items()}
    return _checked(field, path, value) if keyword in _HOLD_SCHEMAS else value
