"""The two errors that callers handle."""

import difflib
import reprlib
from collections.abc import Iterable

# Why a draw may fail: a code and a message.
NOT_FINITE = (
    "non_finite_logits",
    "the model's logits were not finite; float16 overflows where bfloat16 may not",
)
ALL_BANNED = "all_tokens_banned", "the request's bans and constraints together leave no token"


class ConfigError(ValueError):
    """A setting or a checkpoint that the engine cannot start with."""


class RequestError(Exception):
    """Why a request was refused, or failed later. docs/requests.md lists the codes."""

    def __init__(self, code: str, field: str | None, message: str) -> None:
        super().__init__(code, field, message)  # all three, so that it pickles
        self.code = code
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, str | None]:
        return {"code": self.code, "field": self.field, "message": self.message}


def quoted(value: object) -> str:
    """A user's value for a message: short, on one line, and safe to encode."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    return reprlib.repr(value)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(name)[:100], list(known), n=1, cutoff=0.7)
    return f"unknown {kind} {quoted(name)}" + (f"; did you mean {near[0]!r}?" if near else "")


def invalid(field: str, value: object, expected: str) -> RequestError:
    return RequestError("invalid_value", field, f"{field} must be {expected}, not {quoted(value)}")
