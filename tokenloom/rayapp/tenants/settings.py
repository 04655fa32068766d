"""The `tenants` setting, from `build_app`, `user_config` or a file, and who has which key.

Only digests of keys are kept. A slip in a file can put a key anywhere, so no error here quotes a
value, or a name that is not known to be one of ours.
"""

import difflib
import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta

from tokenloom.engine.errors import ConfigError, RequestError, quoted
from tokenloom.engine.tenants import Tenant
from tokenloom.rayapp.tenants.quotas import Quotas

MAX_TENANTS = 10_000
Key = Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
_Count = Annotated[int, Meta(ge=1, le=1 << 40)]
_COUNT = "a whole number from 1 to 2**40, without separators; leave it out for no limit"
# Each field's type, and the words for it.
_FIELDS: dict[str, tuple[Any, str]] = {
    "name": (
        Annotated[str, Meta(pattern=r"^\w([\w.@ -]{0,62}[\w.@-])?\Z")],
        "text of up to 64 letters, digits, spaces and . _ @ -, which starts with a letter or digit",
    ),
    "key": (Key, "text of one or more ASCII characters, with no spaces"),
    "key_env": (
        Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")],
        "the name of an environment variable, without a $",
    ),
    "key_sha256": (Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")], "64 hexadecimal digits"),
    "weight": (Annotated[float, Meta(ge=0.001, le=1e6)], "a number from 0.001 to 1000000"),
    "tokens_per_minute": (_Count, _COUNT),
    "max_open_requests": (_Count, _COUNT),
    "models": (tuple[str, ...], "a list of the names of models and adapters"),
}
_KEY_FIELDS = "key", "key_env", "key_sha256"
_VARIABLE = re.compile(r"\$\{.*\}|\$\([A-Za-z_]+\w*\)|\$[A-Z]+(_[A-Z0-9]+)+")


def key_digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def refuse_variable(name: str, key: object, way_out: str) -> None:
    """Refuse a key such as `${API_KEY}`, which anyone could guess."""
    if isinstance(key, str) and _VARIABLE.fullmatch(key):
        raise ConfigError(f"{name} holds a variable's name that nothing has expanded; {way_out}")


@dataclass(frozen=True)
class TenantEntry:
    """A tenant, with its key's digest or the variable that will have its key."""

    tenant: Tenant
    digest: bytes | None
    key_env: str | None = None

    def with_key(self, required: bool) -> "TenantEntry":
        """Read the key from the environment, unless it is known."""
        if self.digest or not self.key_env:
            return self
        name = f"the variable that key_env of the tenant {self.tenant.name!r} names"
        if (key := os.environ.get(self.key_env)) is not None:
            # A secret that is mounted or read from a file often ends in a newline.
            return replace(self, digest=key_digest(_checked(name, "key", key.strip())))
        if required:
            raise ConfigError(f"{name} is not set where the server runs; set it, or give key")
        return self


Entries = tuple[TenantEntry, ...]


class Tenants:
    """An application's tenants as they are now, and their quotas."""

    def __init__(self, entries: Entries | None = None, reserved: tuple[bytes, ...] = ()) -> None:
        """`entries` are `build_app`'s. `reserved` has the digests of the server's own keys."""
        self._built, self._reserved, self.quotas = entries, reserved, Quotas()
        self.use(None)

    def checked(self, given: Any) -> Entries:
        """Check the tenants of a `user_config`, and read their keys."""
        return self._with_keys(checked_tenants(given))

    def use(self, entries: Entries | None) -> None:
        """Put what `checked` returned in force, or with None the tenants of `build_app`."""
        if entries is None and self._built is not None:
            entries = self._with_keys(self._built)
        self.in_use = entries is not None  # An empty list does not open the server.
        self._by_digest = {entry.digest: entry.tenant for entry in entries or ()}
        self._by_name = {tenant.name: tenant for tenant in self._by_digest.values()}
        self.have_quotas = any(tenant.has_quota for tenant in self._by_name.values())

    def with_digest(self, digest: bytes) -> Tenant | None:
        """Return the tenant of a key. Timing this tells only of digests, which give no key away."""
        return self._by_digest.get(digest)

    def named(self, name: object) -> Tenant | None:
        """Return the tenant that a handle call names, if it names one."""
        if name is not None and not (isinstance(name, str) and name in self._by_name):
            message = f"no tenant is named {quoted(name)}; give a name from tenants, or none"
            raise RequestError("invalid_value", "tenant", message)
        return self._by_name.get(name) if isinstance(name, str) else None

    def _with_keys(self, entries: Entries) -> Entries:
        entries = tuple(entry.with_key(required=True) for entry in entries)
        return _with_distinct_keys(entries, self._reserved)


def checked_tenants(given: Any) -> Entries:
    """Check the `tenants` setting, and read those keys that this process's environment has."""
    if not isinstance(given, list | tuple):
        raise ConfigError("tenants must be a list, whose entries each have a name and a key")
    if len(given) > MAX_TENANTS:
        raise ConfigError(f"tenants has {len(given)} entries, and the limit is {MAX_TENANTS}")
    entries: dict[str, TenantEntry] = {}
    for at, fields in enumerate(given):
        entry = _entry(f"tenants[{at}]", fields).with_key(required=False)
        if entries.setdefault(name := entry.tenant.name, entry) is not entry:
            raise ConfigError(f"tenants[{at}]: the name {name!r} is taken; give it another")
    return _with_distinct_keys(tuple(entries.values()))


def read_tenants(path: Path) -> Any:
    """Return the list in a YAML file, which may stand alone or under `tenants`."""
    if "{" in str(path):  # It is the list itself, which the errors below would show.
        raise ConfigError("--tenants takes the path of a file; put the list in one")
    try:
        content = yaml.load(path.expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"cannot read the tenants in {path}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None
    except (yaml.YAMLError, ValueError) as error:  # Its own message would show the line.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ConfigError(
            f"{path} is not YAML{place}: save it as UTF-8, indent with spaces, and put quotes "
            "around a key that has punctuation"
        ) from None
    if isinstance(content, dict) and list(content) == ["tenants"]:
        content = content["tenants"]
    if not isinstance(content, list):
        raise ConfigError(f"{path} must list tenants, each as '- name: NAME' with its key below")
    return content


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Keeps names and keys as they are written, and refuses a field that is given twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for field, value in node.value:
            if (name := str(field.value)) in seen:  # YAML would drop a tenant without a word.
                raise ConfigError(
                    f"line {field.start_mark.line + 1}: this field is given twice; start each "
                    "tenant with a dash"
                )
            seen.add(name)
            if name in ("name", *_KEY_FIELDS) and isinstance(value.value, str) and value.value:
                value.tag = self.DEFAULT_SCALAR_TAG  # Otherwise 0123 would be 83, and `no` false.
        return super().construct_mapping(node, deep)


def _with_distinct_keys(entries: Entries, reserved: tuple[bytes, ...] = ()) -> Entries:
    owners = dict.fromkeys(reserved, "api_key or admin_key")
    for entry in entries:
        own = f"the tenant {entry.tenant.name!r}"
        if entry.digest and (owner := owners.setdefault(entry.digest, own)) != own:
            raise ConfigError(f"{own} has the same key as {owner}; give each its own")
    return entries


def _entry(place: str, given: Any) -> TenantEntry:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{place} must be a mapping with a name and a key")
    for field in given.keys() - _FIELDS.keys():
        near = difflib.get_close_matches(str(field)[:100].lower(), _FIELDS, n=1)
        hint = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(_FIELDS)}"
        raise ConfigError(f"{place} has an unknown field; {hint}")
    fields = {k: _checked(f"{place}.{k}", k, v) for k, v in given.items() if v is not None}
    if "name" not in fields:
        raise ConfigError(f"{place} needs a name")
    key, key_env, hexadecimal = keys = [fields.pop(name, None) for name in _KEY_FIELDS]
    if keys.count(None) != 2:
        raise ConfigError(f"{place} needs exactly one of key, key_env and key_sha256")
    digest = bytes.fromhex(hexadecimal) if hexadecimal else key and key_digest(key)
    if digest == key_digest(""):  # Every request without a key would be this tenant's.
        raise ConfigError(f"{place}.key_sha256 is the digest of an empty key")
    return TenantEntry(Tenant(**fields), digest, key_env)


def _checked(place: str, field: str, value: Any) -> Any:
    annotation, expected = _FIELDS[field]
    value = [value] if field == "models" and isinstance(value, str) else value
    if field == "key":
        refuse_variable(place, value, "name the key's own variable in key_env")
    if field == "name" and isinstance(value, str):  # macOS may store an accent apart.
        value = unicodedata.normalize("NFC", value)
    try:
        return msgspec.convert(value, annotation, strict=False)  # YAML reads 1e6 as text.
    except msgspec.ValidationError:
        raise ConfigError(f"{place} must be {expected}") from None
