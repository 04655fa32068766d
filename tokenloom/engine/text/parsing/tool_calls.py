"""Tool calling: validates `tools` and `tool_choice`, and decides which calls a reply may make."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from tokenloom.engine.errors import RequestError, invalid, quoted, unknown_name
from tokenloom.engine.request import Request
from tokenloom.engine.text.parsing.formats import CallIds, ToolFormat
from tokenloom.engine.text.parsing.schemas import Schema, argument_alternatives
from tokenloom.engine.validation import checked_json, checked_object, known_entries

MAX_TOOLS = 512
NAME_CHARACTER = r"[A-Za-z0-9_.:/-]"
_VALID_NAME = re.compile(NAME_CHARACTER + "{1,128}")
_MODES = ("none", "auto", "required")
_FUNCTION_KEYS = {
    "name": (str, "text"),
    "description": (str, "text"),
    "parameters": (dict, "a JSON schema, as an object"),
    "strict": (bool, "true or false"),
    "return": (dict, "a JSON schema, as an object"),  # transformers' get_json_schema writes it.
}
_OTHER_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Other protocols' names for `parameters`.


@dataclass(frozen=True)
class ToolUse:
    """The calls that one reply may make, as its request's `tools` and `tool_choice` decide."""

    format: ToolFormat
    functions: dict[str, Mapping[str, Any]]  # those that may be called, by name
    forced: bool
    parallel: bool
    enforced: bool  # A grammar constrains the reply.
    bare: bool  # JSON at the start of the reply may be a call, with no trigger.

    def resolve(self, written: str) -> str | None:
        """Return the function that the model means by a name, if it may call that one."""
        unprefixed = written.removeprefix("functions.")
        names = written, unprefixed, re.sub(r":\d+$", "", unprefixed)
        # Kimi's calls always have the prefix and a number, which a name of its own may resemble.
        for name in reversed(names) if self.format.ids is CallIds.NAMED else names:
            if name in self.functions:
                return name
        return None

    @cached_property
    def alternatives(self) -> Callable[[str, str], list[Schema]]:
        """Gives what a function's argument may be, by both names. All samples share its cache."""
        functions = self.functions
        return cache(
            lambda name, key: argument_alternatives(functions[name].get("parameters") or {}, key)
        )


def resolve_tool_use(request: Request, model_format: ToolFormat) -> ToolUse | None:
    """Work out which calls a request allows. Return None if its reply is not parsed for calls."""
    mode, chosen = _parse_tool_choice(request.tool_choice or "auto")
    functions = {tool["function"]["name"]: tool["function"] for tool in request.tools or ()}
    if not functions and (chosen or mode == "required"):
        message = f"tool_choice {quoted(request.tool_choice)} needs tools; give some, or drop it"
        raise RequestError("conflict", "tool_choice", message)
    if not functions or mode == "none":
        return None
    for name in chosen:
        if name not in functions:
            message = f"tool_choice must name one of tools: {unknown_name('tool', name, functions)}"
            raise RequestError("invalid_value", "tool_choice", message)
    functions = {name: functions[name] for name in chosen} or functions
    forced, has_answer = mode != "auto", bool(request.structured_outputs)
    return ToolUse(
        model_format,
        functions,
        forced,
        parallel=request.parallel_tool_calls and mode != "named",
        enforced=forced or has_answer or any(one.get("strict") for one in functions.values()),
        bare=model_format.bare and (forced or not has_answer or not model_format.opening),
    )


def checked_tools(field: str, value: Any) -> list[dict[str, Any]]:
    """Validate `tools`. Their keys stay in order, because a template prints each tool whole."""
    if not isinstance(value, list | tuple):
        raise invalid(field, value, "a list of tools")
    if len(value) > MAX_TOOLS:
        raise invalid(field, len(value), f"a list of at most {MAX_TOOLS} tools")
    given = checked_json(field, value)
    tools = [_checked_tool(f"{field}[{index}]", tool) for index, tool in enumerate(given)]
    names = set()
    for index, tool in enumerate(tools):
        name = tool["function"]["name"]
        if name in names:
            message = f"two tools are named {name!r}; give each a name of its own"
            raise RequestError("conflict", f"{field}[{index}].function.name", message)
        names.add(name)
    return tools


def checked_tool_choice(field: str, value: Any) -> Any:
    """Validate the form of `tool_choice`. The names in it are checked against `tools` later."""
    if isinstance(value, Mapping):
        value = checked_json(field, value)
    _parse_tool_choice(value)
    return value


def checked_function_name(field: str, name: Any) -> str:
    if not (isinstance(name, str) and _VALID_NAME.fullmatch(name)):
        raise invalid(field, name, "1 to 128 letters, digits or characters of _.:/-")
    return name


def _parse_tool_choice(choice: Any) -> tuple[str, list[str]]:
    """Return the mode ("none", "auto", "required" or "named") and any chosen functions' names."""
    field = "tool_choice"
    if isinstance(choice, str) and choice in _MODES:
        return choice, []
    if not isinstance(choice, dict):
        raise invalid(field, choice, "'none', 'auto', 'required' or an object that names a tool")
    if choice.get("type") != "allowed_tools":
        return "named", [_checked_tool(field, choice)["function"]["name"]]
    allowed = checked_object(field, choice, ("type", "allowed_tools")).get("allowed_tools")
    field += ".allowed_tools"
    allowed = checked_object(field, allowed, ("mode", "tools"))
    mode, tools = allowed.get("mode"), allowed.get("tools")
    if mode not in ("auto", "required"):
        raise invalid(f"{field}.mode", mode, "'auto' or 'required'")
    if not (isinstance(tools, list) and tools):
        raise invalid(f"{field}.tools", tools, "a list of at least one tool")
    checked = (_checked_tool(f"{field}.tools[{at}]", tool) for at, tool in enumerate(tools))
    return mode, [tool["function"]["name"] for tool in checked]


def _checked_tool(field: str, tool: Any) -> dict[str, Any]:
    """Validate one tool, and return it without the client's own keys."""
    if isinstance(tool, dict) and tool.get("type") != "function":
        raise invalid(f"{field}.type", tool.get("type"), "'function'")
    known = known_entries(field, tool, ("type", "function"), ("parameters", "strict"))
    field += ".function"
    function = known_entries(field, known.get("function"), (*_FUNCTION_KEYS,), _OTHER_SCHEMA_KEYS)
    for key, value in function.items():
        kind, expected = _FUNCTION_KEYS[key]
        if not isinstance(value, kind):
            raise invalid(f"{field}.{key}", value, expected)
    checked_function_name(f"{field}.name", function.get("name"))
    return known | {"function": function}
