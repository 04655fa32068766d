"""Validates chat messages, and converts them to the one form that chat templates expect."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenloom.engine.errors import RequestError, invalid, quoted
from tokenloom.engine.results import ToolCall
from tokenloom.engine.text.parsing.tool_calls import checked_function_name
from tokenloom.engine.validation import (
    checked_object,
    checked_text,
    json_or_its_text,
    known_entries,
)

MAX_MESSAGES = 16384
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_COMMON_KEYS = ("role", "content", "name")
_KEYS_BY_ROLE = {
    "assistant": (*_COMMON_KEYS, "tool_calls", "reasoning", "reasoning_content", "refusal"),
    "tool": (*_COMMON_KEYS, "tool_call_id"),
}
# Other keys of a message are its client's own, but these would change the output.
_REFUSED_KEYS = ("tool_calls", "function_call", "audio", "images", "tools", "prefix", "partial")
_CALL_KEYS = ("id", "type", "function", "name", "arguments")
_MEDIA = ("image", "video", "audio")
PART_TYPES = ("text", *_MEDIA, *(f"{kind}_url" for kind in _MEDIA), "input_audio", "refusal")
_MEDIA_KEYS = ("type", "url", "file", "tensor", "path", "preprocess", "sample_rate")
# Other libraries take these in a part. They would change the media, as `preprocess` does here.
_SIZING_KEYS = (
    "min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width", "fps", "nframes",
    "num_frames", "min_frames", "max_frames", "width", "height", "size", "detail",
)  # fmt: skip
_DETAILS = ("auto", "low", "high", "original")
_LOW_DETAIL = {"max_pixels": 512 * 512}


def checked_messages(field: str, value: Any) -> list[dict[str, Any]]:
    """Validate `messages`, and return them as plain dicts for the chat template."""
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MAX_MESSAGES:
        raise invalid(field, value, f"a list of 1 to {MAX_MESSAGES} messages")
    return [_checked_message(f"{field}[{index}]", message) for index, message in enumerate(value)]


def _checked_message(field: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise invalid(field, message, "an object with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{field}.role", role, " or ".join(_ROLES))
    message = known_entries(field, message, _KEYS_BY_ROLE.get(role, _COMMON_KEYS), _REFUSED_KEYS)
    content, extras = message.get("content"), {}
    if role == "assistant":
        extras = _assistant_fields(field, message)
        content = message.get("refusal", "") if content is None else content
    content = _checked_content(f"{field}.content", content)
    if isinstance(content, list) and role not in ("user", "tool"):
        problem = f"{field} has media, which only a user's or a tool's turn may have"
        raise RequestError("unsupported", f"{field}.content", problem)
    plain = {"role": _ROLES[role], "content": content, **extras}
    for key in "name", "tool_call_id":
        if message.get(key) is not None:
            plain[key] = checked_text(f"{field}.{key}", message[key])
    return plain


def _assistant_fields(field: str, message: Mapping[str, Any]) -> dict[str, Any]:
    """Return any reasoning and tool calls. Templates test for these keys, so none is empty."""
    extras: dict[str, Any] = {}
    for key in "reasoning_content", "reasoning":
        if message.get(key) is not None:  # Templates read it under either name.
            text = checked_text(f"{field}.{key}", message[key])
            extras["reasoning"] = extras["reasoning_content"] = text
    calls, field = message.get("tool_calls"), f"{field}.tool_calls"
    if not isinstance(calls, list | tuple | None):
        raise invalid(field, calls, "a list of calls")
    if calls:
        extras["tool_calls"] = [
            _checked_call(f"{field}[{at}]", call) for at, call in enumerate(calls)
        ]
    return extras


def _checked_call(field: str, call: Any) -> dict[str, Any]:
    """Validate a past tool call, given in OpenAI's form or as one of an `Output`'s calls."""
    call = vars(call) if isinstance(call, ToolCall) else call
    call = function = known_entries(inner := field, call, _CALL_KEYS, ("args", "input"))
    if "function" in call:
        inner += ".function"
        function = known_entries(inner, call["function"], ("name", "arguments"), ("parameters",))
    if not isinstance(kind := call.get("type", "function"), str) or kind != "function":
        raise invalid(f"{field}.type", kind, "'function'")
    name = checked_function_name(f"{inner}.name", function.get("name"))
    arguments = _checked_arguments(f"{inner}.arguments", function.get("arguments", ""))
    named = {"id": checked_text(f"{field}.id", call["id"])} if "id" in call else {}
    return {**named, "type": "function", "function": {"name": name, "arguments": arguments}}


def _checked_arguments(field: str, given: Any) -> dict[str, Any]:
    """Return a past call's arguments as an object, which is all that many templates can take.

    The model may have written text that is cut short or is no JSON. It is shown that text again.
    """
    if isinstance(given, Mapping):
        return dict(json_or_its_text(field, given))
    if not isinstance(given, str):
        raise invalid(field, given, "a JSON object, or the text of one")
    with suppress(RequestError):
        if isinstance(arguments := json_or_its_text(field, given.strip() or "{}"), dict):
            return arguments
    return {"invalid_json": checked_text(field, given)}


def _checked_content(field: str, content: Any) -> str | list[dict[str, Any]]:
    """Validate a message's content. Its parts are joined into a string, unless one is media."""
    if not isinstance(content, list | tuple):
        return checked_text(field, content)
    parts = []
    for at, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if not isinstance(kind, str) or kind not in PART_TYPES:
            found = quoted(kind if isinstance(part, Mapping) else part)
            message = f"{field} may hold parts of the types {', '.join(PART_TYPES)}, not {found}"
            raise RequestError("unsupported", field, message)
        if kind in ("text", "refusal"):
            parts.append({"type": "text", "text": checked_text(field, part.get(kind))})
        else:
            parts.append(_media_part(f"{field}[{at}]", kind, part))
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _media_part(field: str, kind: str, part: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a media part to an item of `media`, which the multimodal processor validates."""
    item = known_entries(field, part, (kind, *_MEDIA_KEYS), _SIZING_KEYS)
    if kind in _MEDIA:  # transformers' chats have two more names for the source.
        for name in {kind, "path"} & item.keys():
            named = isinstance(item[name], str | os.PathLike)
            if (key := "url" if named else "tensor") not in item:
                item[key] = item.pop(name)
        return item
    if (given := item.pop(kind, None)) is None:
        raise RequestError("invalid_value", field, f"{field} lacks its {kind!r}")
    inner = f"{field}.{kind}"
    if kind == "input_audio":  # The format is ignored, because the bytes show it.
        data = checked_object(inner, given, ("data", "format")).get("data")
        return item | {
            "type": "audio",
            "url": "data:;base64," + checked_text(f"{inner}.data", data),
        }
    given = checked_object(
        inner, {"url": given} if isinstance(given, str) else given, ("url", "detail")
    )
    if not isinstance(detail := given.get("detail", "auto"), str) or detail not in _DETAILS:
        raise invalid(f"{inner}.detail", detail, " or ".join(_DETAILS))
    if detail == "low" and item.setdefault("preprocess", _LOW_DETAIL) is not _LOW_DETAIL:
        raise RequestError("conflict", field, f"{field} has both a low detail and preprocess")
    url = checked_text(f"{inner}.url", given.get("url"))
    return item | {"type": kind.removesuffix("_url"), "url": url}
