"""Brings chat messages into the one shape that templates expect."""

from collections.abc import Mapping
from typing import Any

from tokenloom.engine.errors import RequestError, invalid, quoted
from tokenloom.engine.text.unicode import checked_text

MAX_MESSAGES = 16384
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def checked_messages(field: str, value: Any) -> list[dict[str, str]]:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MAX_MESSAGES:
        raise invalid(field, value, f"a list of 1 to {MAX_MESSAGES} messages")
    return [_message(f"{field}[{index}]", message) for index, message in enumerate(value)]


def _message(field: str, message: Any) -> dict[str, str]:
    if not isinstance(message, Mapping):
        raise invalid(field, message, "an object with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{field}.role", role, " or ".join(_ROLES))
    # Clients send a reply back as they got it, with its empty fields.
    for key, extra in message.items():
        if key not in ("role", "content", "name") and extra not in (None, []):
            raise RequestError("unsupported", field, f"{quoted(key)} in {field} is not supported")
    plain = {"role": _ROLES[role], "content": _content(f"{field}.content", message.get("content"))}
    if message.get("name") is not None:
        plain["name"] = checked_text(f"{field}.name", message["name"])
    return plain


def _content(field: str, content: Any) -> str:
    if not isinstance(content, list | tuple):
        return checked_text(field, content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            kind = part.get("type") if isinstance(part, Mapping) else part
            message = f"{field} may hold only parts of type 'text', not {quoted(kind)}"
            raise RequestError("unsupported", field, message)
    return "\n".join(checked_text(field, part.get("text")) for part in content)
