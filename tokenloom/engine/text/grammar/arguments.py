"""Writes the Lark grammar of a call's arguments, for the formats in which they are not JSON.

llguidance enforces a schema only on JSON. So the objects, arrays and raw strings of these formats
get rules here, and whatever is JSON inside them goes to llguidance as `%json`.

llguidance's lexer is greedy and never goes back. A raw string is therefore one terminal together
with its end tag, and it may not begin as a value does that the schema allows in its place.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenloom.engine.errors import RequestError
from tokenloom.engine.text.grammar.json_schema import FORMAT_PATTERNS, time_limit, with_definitions
from tokenloom.engine.text.grammar.lark import ANY_TEXT, LarkWriter, regex, text_without
from tokenloom.engine.text.parsing.arguments import unclosed_end
from tokenloom.engine.text.parsing.cursor import TAGGED_KEY
from tokenloom.engine.text.parsing.formats import GEMMA_QUOTE, IS_STRING, KEY, Tags, ToolFormat
from tokenloom.engine.text.parsing.schemas import INEXACT, Schema, alternatives

MAX_GEMMA_DEPTH = 100  # Each level of a schema takes several of Lark's.
_MAX_JSON_CHARACTERS = 1 << 22
_INTEGER = "-?(0|[1-9][0-9]*)"
_SCALARS = {
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?",
    "boolean": "true|false",
    "null": "null",
}
_PYTHON_SCALARS = {"boolean": "true|false|True|False", "null": "null|None"}
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STARTS = {"array": r"\[", "object": r"\{", "integer": "[-0-9]", "number": "[-0-9]"}
_ANY_KEY = r'[^\s<>":{}\[\],]([^\n<>":{}\[\],]*[^\s<>":{}\[\],])?'
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class ArgumentsGrammar:
    """Writes the grammar of one function's arguments, from a schema that is prepared."""

    def __init__(
        self, lark: LarkWriter, form: ToolFormat, field: str, schema: Schema, strict: bool
    ) -> None:
        self._lark, self._form, self._field = lark, form, field
        self._root, self._strict = schema, strict
        self._check_time, self._json_characters = time_limit(field), 0
        self._gemma_rules: dict[str, str] = {}  # by schema, which lets a schema refer to itself

    def write(self) -> str:
        """Return the whole grammar."""
        if isinstance(tags := self._form.arguments, Tags):
            objects = [one for one in self._alternatives(self._root) if one["type"] == "object"]
            return self._lark.grammar(self._any_of([self._tags(one, tags) for one in objects]))
        return self._lark.grammar(self._gemma_value(self._root))

    def _tags(self, schema: Schema, tags: Tags) -> str:
        listed, others = self._members(schema)
        if not all(
            re.fullmatch(TAGGED_KEY, key) and key.strip() == key != "" for key, *_ in listed
        ):
            self._cannot_enforce("properties")
        pairs = [
            self._tagged(json.dumps(key), value, tags) + ("" if required else "?")
            for key, value, required in listed
        ]
        return " ".join(pairs + [self._tagged(key, value, tags) + "*" for key, value in others])

    def _tagged(self, key: str, schema: Any, tags: Tags) -> str:
        """Return a rule for one argument. `key` is a Lark terminal that matches its name."""
        lark, options = self._lark, self._alternatives(schema)
        is_flagged = IS_STRING in tags.key
        strings = [one for one in options if one["type"] == "string"]
        scalars = [one for one in options if _is_plain_scalar(one)]
        kinds = {one["type"] for one in options if one["type"] != "string" and one not in scalars}
        patterns = _SCALARS | (_PYTHON_SCALARS if tags.python_literals else {})
        ends = (tags.end.strip(), unclosed_end(self._form, tags))
        raw = [self._string(one, ends) for one in strings]
        if kinds and not is_flagged:
            starts = "|".join(_STARTS[kind] for kind in sorted(kinds) if kind in _STARTS)
            unlike = regex(rf"\s*({starts}){ANY_TEXT}")
            raw = [
                text if "enum" in one or not starts else f"{text} & ~{unlike}"
                for one, text in zip(strings, raw, strict=True)
            ]
        end, pairs = tags.end + tags.gap, []
        values = [lark.terminal_between("", regex(patterns[one["type"]]), end) for one in scalars]
        if kinds:
            narrowed = schema
            if strings or scalars:
                narrowed = {"anyOf": [one for one in options if one["type"] in kinds]}
            values.append(f"{self._json(narrowed)} {lark.literal(end)}")
        texts = [lark.terminal_between("", text, end) for text in raw]
        for flag, own in ("true", texts), ("false", values):
            before, _, after = tags.key.replace(IS_STRING, flag).partition(KEY)
            if own:
                pairs.append(f"{lark.terminal_between(before, key, after)} ({' | '.join(own)})")
        return lark.rule(self._any_of(pairs))

    def _gemma_value(self, schema: Any) -> str:
        """Return a rule for a value in Gemma's syntax."""
        if (rule := self._gemma_rules.get(text := json.dumps(schema))) is None:
            rule = self._gemma_rules[text] = self._lark.new_name()
            options = [self._gemma_option(one) for one in self._alternatives(schema)]
            self._lark.define(rule, self._any_of(options))
        return rule

    def _gemma_option(self, schema: Schema) -> str:
        lark, kind = self._lark, schema["type"]
        if kind == "string":
            text = self._string(schema, (GEMMA_QUOTE,))
            return f"{lark.literal(GEMMA_QUOTE)} {lark.terminal_between('', text, GEMMA_QUOTE)}"
        if kind in _SCALARS:
            return regex(_SCALARS[kind]) if _is_plain_scalar(schema) else self._json(schema)
        if "enum" in schema:
            return self._any_of([self._gemma_value(_only(value)) for value in schema["enum"]])
        if kind == "array":
            return f'"[" {self._gemma_items(schema)} "]"'
        listed, others = self._members(schema)
        listed.sort(key=lambda member: member[0].lower())  # The model learned them in this order.
        members = []
        for key, value, needed in listed:
            written = key if re.fullmatch(_ANY_KEY, key) else GEMMA_QUOTE + key + GEMMA_QUOTE
            members.append((f"{lark.literal(written + ':')} {self._gemma_value(value)}", needed))
        for key, value in others:
            pair = lark.rule(f"{lark.terminal_between('', key, ':')} {self._gemma_value(value)}")
            members.append((f'{pair} ("," {pair})*', False))
        if not members:
            return '"{" "}"'
        some, needed = self._some_of(members)
        return f'"{{" {some}{"" if needed else "?"} "}}"'

    def _some_of(self, members: list[tuple[str, bool]]) -> tuple[str, bool]:
        """Return a rule for one or more members in order, and whether any of them is required.

        It halves the list, because llguidance compiles a chain of rules by recursion.
        """
        if len(members) == 1:
            return self._lark.rule(members[0][0]), members[0][1]
        left, needs_left = self._some_of(members[: len(members) // 2])
        right, needs_right = self._some_of(members[len(members) // 2 :])
        body = f'{left} ("," {right}){"" if needs_right else "?"}'
        rule = self._lark.rule(body if needs_left else f"{body} | {right}")
        return rule, needs_left or needs_right

    def _gemma_items(self, schema: Schema) -> str:
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # as before JSON Schema 2020
            first, rest = rest, schema.get("additionalItems", True)
        least, most = self._bounds(schema, "Items")
        if rest is False:
            most = len(first) if most is None else min(most, len(first))
        first = (first or [rest])[:most]
        if len(first) > MAX_GEMMA_DEPTH:
            self._cannot_enforce("prefixItems")
            first, rest = [True], True
        body = ""
        if most is None or most > len(first):
            count = f"{max(least - len(first), 0)},{'' if most is None else most - len(first)}"
            body = f'("," {self._gemma_value(rest)}){{{count}}}'
        for at, item in reversed([*enumerate(first)]):
            rule = self._lark.rule(" ".join(['","'] * bool(at) + [self._gemma_value(item), body]))
            body = rule if at < least else f"{rule}?"
        return body

    def _members(self, schema: Schema) -> tuple[list[tuple[str, Any, bool]], list[tuple[str, Any]]]:
        """Return an object's listed members, and a key terminal and a schema for any others."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        rest, by_pattern = schema.get("additionalProperties", True), schema.get("patternProperties")
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise self._error("properties must be an object, and required a list")
        for keyword in {"minProperties", "maxProperties", "enum"} & schema.keys():
            self._cannot_enforce(keyword)
        required = dict.fromkeys(map(str, required))
        listed = [
            (key, properties.get(key, rest), key in required)
            for key in properties | required
            if properties.get(key) is not False or key in required
        ]
        other_key = regex(_ANY_KEY)
        if properties or required:
            other_key += f" & ~({' | '.join(map(json.dumps, properties | required))})"
        others = []
        for pattern, value in by_pattern.items() if isinstance(by_pattern, dict) else ():
            others.append((f"{other_key} & {_search(pattern)}", value))
            other_key += f" & ~{_search(pattern)}"
        return listed, [pair for pair in [*others, (other_key, rest)] if pair[1] is not False]

    def _string(self, schema: Schema, ends: tuple[str, ...]) -> str:
        """Return a terminal for a raw string, which may hold none of `ends`."""
        if "enum" in schema:
            return f"({' | '.join(map(json.dumps, schema['enum']))})"
        conditions = [text_without(ends)]
        if "pattern" in schema:
            conditions.append(_search(str(schema["pattern"])))
        if "format" in schema:
            conditions.append(regex(FORMAT_PATTERNS[schema["format"]]))
        least, most = self._bounds(schema, "Length")
        if least or most is not None:
            conditions.append(regex(f"(?s:.{{{least},{'' if most is None else most}}})"))
        return " & ".join(conditions)

    def _bounds(self, schema: Schema, noun: str) -> tuple[int, int | None]:
        least, most = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
        if type(least) is not int or not isinstance(most, int | None):
            raise self._error(f"min{noun} and max{noun} must be integers")
        if most is not None and most < least:
            raise self._error("no text matches it")
        return least, most

    def _json(self, schema: Any) -> str:
        text = json.dumps(with_definitions(schema, self._root))
        self._json_characters += len(text)  # Each has its own copy of the definitions.
        if self._json_characters > _MAX_JSON_CHARACTERS:
            raise self._error("too many of its properties refer to large definitions; simplify it")
        return self._lark.rule(f"%json {text}")

    def _alternatives(self, schema: Any) -> list[Schema]:
        self._check_time()
        options = alternatives(schema, self._root)
        for option in options:
            option.pop("$defs", None)
            if INEXACT in option:
                self._cannot_enforce(option.pop(INEXACT))
        return options

    def _any_of(self, options: list[str]) -> str:
        if not options:
            raise self._error("no text matches it")
        return " | ".join(option or '""' for option in options)

    def _cannot_enforce(self, keyword: str) -> None:
        if self._strict:
            problem = f"this use of {keyword!r} is not supported in this model's format of calls"
            raise self._error(f"{problem}; simplify the schema, or leave strict out", "unsupported")

    def _error(self, problem: str, code: str = "invalid_value") -> RequestError:
        return RequestError(code, self._field, f"{self._field} cannot be enforced: {problem}")


def _is_plain_scalar(schema: Schema) -> bool:
    """Return whether a schema allows every number, every boolean or null."""
    return schema["type"] in _SCALARS and schema.keys().isdisjoint(("enum", *_NUMBER_BOUNDS))


def _only(value: Any) -> Schema:
    """Return a schema that allows only one value, with no `const` of an array or an object."""
    if isinstance(value, list):
        items = [_only(item) for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        members = {"properties": {key: _only(value[key]) for key in value}, "required": [*value]}
        return {"type": "object", "additionalProperties": False, **members}
    return {"const": value}


def _search(pattern: str) -> str:
    """Return a terminal for the texts in which a schema's `pattern` is found."""
    branches = [
        ("" if re.match(r"(\((\?:)?)*\^", branch) else ANY_TEXT)
        + f"(?:{branch})"
        + ("" if re.search(r"(?<!\\)\$\)*$", branch) else ANY_TEXT)
        for branch in _branches(pattern)
    ]
    return regex("|".join(branches))


def _branches(pattern: str) -> Iterator[str]:
    """Split a regex at each `|` that is outside all groups."""
    depth = start = 0
    for token in _PATTERN_TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == "|" and not depth:
            yield pattern[start : token.start()]
            start = token.end()
    yield pattern[start:]
