"""Who may call `/admin`."""

import hashlib
import hmac
import os
import re
from collections.abc import Mapping

from tokenloom.engine.errors import ConfigError, RequestError

KEY_VARIABLE = "TOKENLOOM_ADMIN_KEY"


def admin_digest(key: object) -> bytes | None:
    """Of the key, or else of the environment's. Replicas get only this, so none can log the key."""
    name, key = (KEY_VARIABLE, os.environ.get(KEY_VARIABLE)) if key is None else ("admin_key", key)
    if key is None:
        return None
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"{name} must be text of one or more ASCII characters, with no spaces")
    return _digest(key)


def check_access(headers: Mapping[str, str], digest: bytes | None) -> None:
    if "origin" in headers:  # also a page whose own host name has been pointed at this server
        raise RequestError("forbidden", None, "/admin does not answer a web page (Origin is set)")
    if digest is not None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.strip()), digest):
            message = "/admin needs the admin key, as Authorization: Bearer KEY"
            raise RequestError("unauthorized", None, message)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
