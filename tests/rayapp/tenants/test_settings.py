"""The `tenants` setting and its file. No error may show a key."""

import hashlib
import pickle

import pytest

from tokenloom import ConfigError
from tokenloom.engine.tenants import Tenant
from tokenloom.rayapp.config import AppConfig
from tokenloom.rayapp.tenants.settings import read_tenants

SECRET = "sk_sesame"


def config(tenants, **more):
    return AppConfig.of({"model": "m", "tenants": tenants, **more}).http_config


def tenant_of(http_config, key):
    return http_config.at("0.0.0.0").live_tenants.with_digest(hashlib.sha256(key.encode()).digest())


def test_a_key_may_be_given_as_it_is_by_a_variable_or_by_its_digest(monkeypatch):
    built = config(
        [
            {"name": "a", "key": SECRET, "weight": 3, "models": ["m"], "max_open_requests": 2},
            {"name": "b", "key_env": "B_KEY"},
            {"name": "c", "key_sha256": hashlib.sha256(b"third").hexdigest()},
        ]
    )
    assert SECRET.encode() not in pickle.dumps(built)
    with pytest.raises(ConfigError, match="key_env of the tenant 'b' names is not set"):
        built.at("127.0.0.1")
    monkeypatch.setenv("B_KEY", "second\n")  # Only the server's environment has it.
    assert tenant_of(built, SECRET) == Tenant("a", 3, None, 2, ("m",))
    assert [tenant_of(built, key) for key in ("second", "third", "")] == [
        Tenant("b"), Tenant("c"), None,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        ({"a": SECRET}, "must be a list"),
        ([SECRET], r"tenants\[0\] must be a mapping"),
        ([{"key": SECRET}], "needs a name"),
        ([{"name": "a"}], "exactly one of"),
        ([{"name": "a", "key": SECRET, "key_env": "A"}], "exactly one of"),
        ([{"name": "a/b", "key": SECRET}], r"tenants\[0\].name must be"),
        ([{"name": "a", "key": f"{SECRET} "}], "no spaces"),
        ([{"name": "a", "key_env": SECRET}], "is not set"),
        ([{"name": "a", "key_sha256": SECRET}], "64 hexadecimal"),
        ([{"name": "a", "key_sha256": hashlib.sha256().hexdigest()}], "an empty key"),
        ([{"name": "a", f"key:{SECRET}": None}], "unknown field"),
        ([{"name": "a", "key": "k", "wieght": 2}], "did you mean 'weight'"),
        ([{"name": "a", "key": "k", "weight": SECRET}], "weight must be a number"),
        ([{"name": "a", "key": "k", "weight": float("nan")}], "weight must be a number"),
        ([{"name": "a", "key": "k", "tokens_per_minute": 0}], "leave it out for no limit"),
        ([{"name": "a", "key": "k", "max_open_requests": True}], "whole number"),
        ([{"name": "a", "key": "k"}, {"name": "a", "key": SECRET}], "'a' is taken"),
        ([{"name": "a", "key": SECRET}, {"name": "b", "key": SECRET}], "same key as the tenant"),
        ([{"name": "a", "key": "admin"}], "same key as api_key or admin_key"),
    ],
)
def test_a_bad_entry_is_refused_without_showing_its_key(tenants, message):
    with pytest.raises(ConfigError, match=message) as caught:
        config(tenants, admin_key="admin").at("127.0.0.1")
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("heading", ["", "tenants:\r\n"])
def test_a_file_keeps_names_and_keys_as_they_are_written(tmp_path, heading, encoding):
    text = "- name: no\r\n  key: 0123\r\n  tokens_per_minute: 1e6\r\n  models: m\r\n  weight:\r\n"
    (path := tmp_path / "tenants.yaml").write_bytes((heading + text).encode(encoding))
    assert tenant_of(config(read_tenants(path)), "0123") == Tenant("no", 1, 10**6, None, ("m",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"- name: a\n  key: *{SECRET}\n", "not YAML at line 2"),
        (f"- name: a\n\tkey: {SECRET}\n", "indent with spaces"),
        (f"- name: a\n  key: k\n  name: b\n  key: {SECRET}\n", "line 3: this field is given twice"),
        (f"a: {SECRET}\n", "must list tenants"),
        ("", "must list tenants"),
    ],
)
def test_a_bad_file_is_refused_by_its_line_without_showing_it(tmp_path, text, message):
    (path := tmp_path / "tenants.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        read_tenants(path)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("key", ["${TEAM_KEY}", "${key:-none}", "$(TEAM_KEY)", "$TEAM_KEY"])
def test_a_variable_that_nothing_has_expanded_does_not_become_a_key(key):
    with pytest.raises(ConfigError, match=r"tenants\[0\].key holds a variable's name.*key_env"):
        config([{"name": "a", "key": key}])
    for kind in "api", "admin":
        with pytest.raises(ConfigError, match=f"key itself in TOKENLOOM_{kind.upper()}_KEY"):
            config([], **{f"{kind}_key": key})
    assert tenant_of(config([{"name": "a", "key": "$X9f$2"}]), "$X9f$2") == Tenant("a")


def test_a_key_that_yaml_took_for_part_of_a_settings_name_is_not_shown():
    with pytest.raises(ConfigError, match=r"unknown setting 'admin_key:\.\.\.'; did you mean"):
        AppConfig.of({"model": "m", f"admin_key:{SECRET}": None})
