"""The two errors that callers handle, and helpers that write their messages."""

import difflib
import re
import reprlib
from collections.abc import Iterable
from itertools import islice
from typing import Any

# The ways in which sampling can fail, each as an error code and a message.
NOT_FINITE = (
    "non_finite_logits",
    "the model's logits were not finite; float16 overflows where bfloat16 may not",
)
ALL_BANNED = "all_tokens_banned", "the request's bans and constraints together leave no token"
ASLEEP = "sleeping", None, "the engine is asleep; send the request again after wake_up"
CANCELLED = "cancelled", None, "the request was cancelled"
NO_WEIGHTS = "weights_incomplete"  # A request with this error code has not run at all.
# The codes of errors that come from the replica, and not the request, so that another may take it.
REPLICA_FAULTS = "engine_stopped", NO_WEIGHTS
_AFTER_A_KEY = re.compile(r"((?:key|token)[:= ]).+", re.IGNORECASE | re.DOTALL)


class ConfigError(ValueError):
    """A setting or a checkpoint that the engine cannot start with."""


class RequestError(Exception):
    """Why a request was refused, or failed later. docs/requests.md lists the codes."""

    def __init__(self, code: str, field: str | None, message: str) -> None:
        super().__init__(code, field, message)  # Unpickling needs all three in `args`.
        self.code = code
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, str | None]:
        """Return the error as JSON-ready fields."""
        return {"code": self.code, "field": self.field, "message": self.message}


class _ShortRepr(reprlib.Repr):
    """A `Repr` that cuts a large value before formatting it, so that quoting is always quick."""

    def __init__(self, maxstring: int) -> None:
        super().__init__()
        self.maxlevel, self.maxstring = 3, maxstring

    def repr_dict(self, value: dict[Any, Any], level: int) -> str:
        return super().repr_dict(dict(islice(value.items(), self.maxdict + 1)), level)

    def repr_bytes(self, value: bytes, level: int) -> str:
        return self.repr_instance(value[:100], level)

    def repr_ExtType(self, value: Any, level: int) -> str:
        return "a msgpack extension"

    def repr_ndarray(self, value: Any, level: int) -> str:
        if 0 < value.size <= 100:
            return self.repr_instance(value, level)
        return f"an array of shape {value.shape}"


def quoted(value: object) -> str:
    """Quote a user's value for a message: short, on one line, and safe to encode."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    # A name or a path is shown whole, since its middle may be what is wrong with it.
    return _ShortRepr(100 if isinstance(value, str) else 30).repr(value)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the message for an unknown name, which suggests the nearest known one."""
    if isinstance(name, str):  # YAML reads `api_key:SECRET`, with no space, as one name.
        name = _AFTER_A_KEY.sub(r"\1...", name)
    text = name[:100] if isinstance(name, str) else quoted(name)
    near = difflib.get_close_matches(text, list(known), n=1, cutoff=0.7)
    return f"unknown {kind} {quoted(name)}" + (f"; did you mean {near[0]!r}?" if near else "")


def invalid(field: str, value: object, expected: str) -> RequestError:
    """Return the error that says "`field` must be `expected`, not `value`"."""
    return RequestError("invalid_value", field, f"{field} must be {expected}, not {quoted(value)}")
