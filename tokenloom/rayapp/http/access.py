"""The two keys. Replicas get only their digests, so that none can log a key."""

import hashlib
import hmac
import ipaddress
import os
import re

from tokenloom.engine.errors import ConfigError

ADMIN_KEY_VARIABLE, API_KEY_VARIABLE = "TOKENLOOM_ADMIN_KEY", "TOKENLOOM_API_KEY"


def admin_digest(key: object) -> bytes | None:
    """Of the key, or else of the environment's."""
    return _checked_digest("admin_key", ADMIN_KEY_VARIABLE, key)


def api_digest(key: object) -> bytes | None:
    return _checked_digest("api_key", API_KEY_VARIABLE, key)


def shows(authorization: str, digest: bytes | None) -> bool:
    """In a time that depends on nothing of the right key."""
    scheme, _, key = authorization.partition(" ")
    matches = hmac.compare_digest(_digest(key.strip()), digest or b"")
    return matches and scheme.lower() == "bearer"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:  # any other name may lead elsewhere tomorrow
        return host.lower().rstrip(".") == "localhost"


def _checked_digest(setting: str, variable: str, key: object) -> bytes | None:
    name, key = (variable, os.environ.get(variable)) if key is None else (setting, key)
    if key is None:
        return None
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"{name} must be text of one or more ASCII characters, with no spaces")
    return _digest(key)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
