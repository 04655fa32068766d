"""The settings of `build_app`: which models are served, how they scale, and who may call them.

Each setting is declared once, as a dataclass field made by `_setting`, and msgspec validates it
against the field's type. Engine settings are passed on to `Config`. docs/cluster.md and
docs/http.md explain them to users.
"""

import dataclasses
import enum
import ipaddress
import os
import re
import secrets
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import inspect

from tokenloom.engine.config import (
    CACHE_SIZES,
    VLLM_NAMES,
    Config,
    checked_config,
    served_names,
    speculation_of,
    world_size,
)
from tokenloom.engine.errors import ConfigError, quoted, unknown_name
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.models.files.buckets import check_url
from tokenloom.engine.python_values import builtin
from tokenloom.engine.validation import declared_type, describe
from tokenloom.rayapp.tenants.settings import (
    Entries,
    Key,
    Tenants,
    checked_tenants,
    key_digest,
    refuse_variable,
)

GATEWAY = "tokenloom-gateway"  # the name of the gateway's deployment
ADMIN_KEY_VARIABLE, API_KEY_VARIABLE = "TOKENLOOM_ADMIN_KEY", "TOKENLOOM_API_KEY"
NO_API_KEY = (
    f"HTTP listens on {{}}, where others can reach it, and there is no api_key: set "
    f"{API_KEY_VARIABLE}. Or, on a network that you trust, give --allow-no-key all (in build_app, "
    "allow_no_key: all) to leave every route open; api in place of all keeps /admin closed"
)
_AUTOSCALING_POLICY = "tokenloom.rayapp.cluster.autoscaling:replicas_wanted"
_USED_OF_A_FRACTION = 0.9  # as of a whole GPU
_DAY = 86400
_NO_LIMIT = 1 << 40
_MAX_DELAY = 30 * _DAY
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?")

_ENGINE_SETTINGS = (*(setting.name for setting in dataclasses.fields(Config)), *VLLM_NAMES)
# The engine settings that `prefill` may set for itself. The others shape the KV, or concern only
# the output.
_ENGINE_SETTINGS_FOR_PREFILL = (
    "tp", "pp", "step_timeout", "max_model_len", "max_batch_size", "max_num_tokens", "max_queued",
    "policy", "chunking", "auto_tune", "prefix_cache", "host_cache_bytes", "max_loras",
    "lora_cache_bytes", *CACHE_SIZES,
)  # fmt: skip
_ENGINE_SETTINGS_FOR_DECODE = ("speculation", "max_draft_len", "max_beam_width")


class _Scope(enum.Enum):
    """How a setting relates to a model's `prefill` deployment."""

    BOTH = enum.auto()  # `prefill` inherits it, and may override it.
    DECODE = enum.auto()  # `prefill` neither inherits nor takes it.
    PREFILL = enum.auto()  # It is given only inside `prefill`.


def _setting(
    default: Any,
    scope: _Scope = _Scope.BOTH,
    parse: Callable[[Any], Any] | None = None,
    **bounds: Any,
) -> Any:
    """Declare a setting. `bounds` are msgspec's, and `parse` replaces the check of its type."""
    metadata = {"scope": scope, "parse": parse, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def admin_digest(key: object) -> bytes | None:
    """Check and hash the admin key. If `key` is None, read it from the environment."""
    return _checked_digest("admin_key", ADMIN_KEY_VARIABLE, key)


def api_digest(key: object) -> bytes | None:
    """Check and hash the API key. If `key` is None, read it from the environment."""
    return _checked_digest("api_key", API_KEY_VARIABLE, key)


def _checked_origins(given: Any) -> tuple[str, ...]:
    """Check `allowed_origins`, and spell each as a browser does in its Origin header."""
    items = given.split(",") if isinstance(given, str) else given  # A flag uses commas.
    origins = []
    for item in items if isinstance(items, list | tuple) else [items]:
        origin = item.strip().lower().removesuffix("/") if isinstance(item, str) else ""
        if not _ORIGIN.fullmatch(origin):
            raise ConfigError(
                "allowed_origins must list origins without a path, such as "
                f"'https://chat.example.com:8443', or be '*' for all, not {quoted(item)}"
            )
        origins.append(origin.removesuffix(":443" if origin.startswith("https:") else ":80"))
    return tuple(origins)


@dataclass(frozen=True)
class HttpConfig:
    """An application's keys and HTTP limits. It holds only digests, so no log can show a key."""

    api_key: bytes | None = _setting(None, parse=api_digest)
    admin_key: bytes | None = _setting(None, parse=admin_digest)
    tenants: Entries | None = _setting(None, parse=checked_tenants)  # noqa: RUF009
    allow_no_key: Literal["api", "all"] | None = _setting(None, description="'api' or 'all'")
    max_body_bytes: int = _setting(64 << 20, ge=1024, le=1 << 30)
    # The bound is below Serve's own limit, which would hold up /admin too.
    max_open_requests: int = _setting(16384, ge=1, le=60_000)
    reader_timeout: float = _setting(120.0, ge=0.01, le=_DAY)
    allowed_origins: tuple[str, ...] = _setting((), parse=_checked_origins)
    public_host: str | None = None  # the address that Serve listens on, unless it is loopback

    @classmethod
    def pop_from(cls, settings: dict[str, Any]) -> "HttpConfig":
        """Remove the HTTP settings from `settings`, and build the config from them."""
        return cls(**_pop_checked(settings, _declared(cls)))._with_keys_from_environment()

    def at(self, host: str | None, has_route: bool = True) -> "HttpConfig":
        """Return the config for a server on `host`. Raise if it is public and needs an API key.

        Call this where HTTP is served, which may have other keys in its environment than the
        process that ran `build_app`.
        """
        public = None if host is None or _is_loopback(host) else host or "all addresses"
        config = replace(self._with_keys_from_environment(), public_host=public)
        if has_route and config.lacks_api_key:
            raise ConfigError(NO_API_KEY.format(public))
        config.live_tenants.use(None)
        return config

    @cached_property
    def live_tenants(self) -> Tenants:
        """The tenants of the process that serves HTTP, which `user_config` may replace."""
        return Tenants(self.tenants, tuple(filter(None, (self.api_key, self.admin_key))))

    @property
    def lacks_api_key(self) -> bool:
        """Whether the server is public, with no API key, no tenants and no `allow_no_key`."""
        has_keys = self.api_key or self.tenants is not None
        return bool(self.public_host) and not (has_keys or self.allow_no_key)

    def _with_keys_from_environment(self) -> "HttpConfig":
        api, admin = self.api_key or api_digest(None), self.admin_key or admin_digest(None)
        return replace(self, api_key=api, admin_key=admin)


@dataclass(frozen=True)
class Autoscaling:
    """The `autoscaling` setting. The targets are for one replica, and the rest go to Serve."""

    max_replicas: int = _setting(1, ge=1, le=10_000)
    min_replicas: int = _setting(1, ge=0, le=10_000)
    initial_replicas: int | None = _setting(None, ge=0, le=10_000)
    upscale_delay_s: float = _setting(15.0, ge=0, le=_MAX_DELAY)
    downscale_delay_s: float = _setting(300.0, ge=0, le=_MAX_DELAY)
    downscale_to_zero_delay_s: float | None = _setting(None, ge=0, le=_MAX_DELAY)
    look_back_period_s: float = _setting(15.0, ge=1, le=3600)
    target_queued_tokens: int = _setting(16384, ge=1, le=_NO_LIMIT)
    target_kv_use: float = _setting(0.8, ge=0.01, le=1)
    target_batch_use: float = _setting(0.9, ge=0.01, le=1000)

    @classmethod
    def of(cls, given: Any) -> "Autoscaling":
        """Build it from the user's mapping. `max_replicas` defaults to `min_replicas`, or 1."""
        declared = _declared(cls)
        settings = _pop_checked(_known_settings("autoscaling", given, declared), declared)
        fewest = settings.get("min_replicas", cls.min_replicas)
        most = settings.setdefault("max_replicas", max(fewest, cls.max_replicas))
        if not fewest <= settings.get("initial_replicas", fewest) <= most:
            raise ConfigError(
                "autoscaling must have min_replicas <= initial_replicas <= max_replicas, "
                f"not {settings}"
            )
        return cls(**settings)

    def for_serve(self) -> Any:
        """Return Serve's `AutoscalingConfig`, with our policy."""
        from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

        settings = {k: v for k, v in dataclasses.asdict(self).items() if "target" not in k}
        with warnings.catch_warnings():
            # `metrics_interval_s` is deprecated, but its replacement has no effect yet.
            warnings.simplefilter("ignore", DeprecationWarning)
            return AutoscalingConfig(
                **settings,
                metrics_interval_s=min(self.look_back_period_s / 3, 10),
                policy=AutoscalingPolicy(policy_function=_AUTOSCALING_POLICY),
            )

    def pressures(self, stats: dict[str, Any], sequences: list[dict[str, Any]]) -> dict[str, float]:
        """Return one replica's load divided by its target, for each of the three measures."""
        active = [sequence for sequence in sequences if not sequence["held"]]
        # A request's samples share one prompt, so only the first sample counts.
        queued = sum(s["prompt_tokens"] - s["prefill_position"] for s in active if not s["index"])
        # Pinned blocks are left out, since every new replica would pin the same prefixes.
        used, free = stats["kv"]["used_blocks"], stats["kv"]["free_blocks"]
        return {
            "queued_tokens": queued / self.target_queued_tokens,
            "kv_use": used / max(used + free, 1) / self.target_kv_use,
            "batch_use": len(active) / stats["limits"]["max_batch_size"] / self.target_batch_use,
        }


@dataclass(frozen=True)
class DeploymentConfig:
    """One model's deployment: its engine's `config`, and its settings on the cluster."""

    config: Config
    gpus_per_node: int | None = _setting(None, ge=1, le=_NO_LIMIT)
    gpu_fraction: float = _setting(1.0, ge=0.01, le=1)
    accelerator_type: str | None = _setting(
        None, pattern=r"^[A-Za-z0-9_.-]+\Z", description="one of Ray's names, such as H100"
    )
    autoscaling: Autoscaling | None = _setting(None, parse=Autoscaling.of)  # noqa: RUF009
    drain_timeout: float = _setting(300.0, ge=0, le=_DAY)
    wake_timeout: float = _setting(1800.0, _Scope.DECODE, ge=0.01, le=_DAY)
    router: Literal["load", "prefix"] = _setting("load", _Scope.DECODE)
    # It only labels the model. Changing it replaces the replicas, which read their files anew.
    version: str | int | float | None = _setting(None, _Scope.DECODE)
    # Shorter prompts do not go to the prefill deployment.
    min_prompt_tokens: int = _setting(2, _Scope.PREFILL, ge=2, le=_NO_LIMIT)
    prefill: "DeploymentConfig | None" = None
    serves: str | None = None  # In a prefill deployment, this names the decode deployment.
    found_no_gpu: bool = False  # `device` was auto, and the cluster had no GPU.
    # This differs for each call of `build_app`, unless `cluster/builds.py` names it.
    build: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "DeploymentConfig":
        """Build it from one model's settings."""
        settings = dict(given)
        prefill = settings.pop("prefill", None)
        own = _pop_checked(settings, _declared(cls, _Scope.BOTH, _Scope.DECODE))
        model = cls(checked_config(**{"model": None, **settings}), **own)
        check_url(model.config.model)  # Otherwise it would become the deployment's name.
        if model.router == "prefix" and not model.config.prefix_cache:
            raise ConfigError("the prefix router needs the prefix_cache, which is off")
        if model.gpu_fraction < 1 and world_size(model.config) > 1:
            raise ConfigError("gpu_fraction cannot go with tp or pp: each rank needs a whole GPU")
        if (share := model.config.gpu_memory_utilization or 0) > model.gpu_fraction:
            raise ConfigError(
                f"gpu_memory_utilization {share:g} is above gpu_fraction {model.gpu_fraction:g}: "
                "both are fractions of the whole GPU"
            )
        if model.accelerator_type and model.config.device == "cpu":
            raise ConfigError("accelerator_type names a GPU, but device is 'cpu'")
        try:
            return model if prefill is None else model._with_prefill(given, prefill)
        except ConfigError as error:
            raise ConfigError(f"prefill: {error}") from None

    def _with_prefill(self, inherited: Mapping[str, Any], given: Any) -> "DeploymentConfig":
        cls = type(self)
        own = _with_our_names(_known_settings("it", given, [*_ENGINE_SETTINGS, *_declared(cls)]))
        allowed = {*_ENGINE_SETTINGS_FOR_PREFILL, *_declared(cls, _Scope.BOTH, _Scope.PREFILL)}
        for name in own.keys() - allowed:
            raise ConfigError(f"{name} cannot differ from the model's own: put it beside prefill")
        for_decode = _pop_checked(own, _declared(cls, _Scope.PREFILL))
        dropped = {"prefill", *_ENGINE_SETTINGS_FOR_DECODE, *_declared(cls, _Scope.DECODE)}
        settings = _overridden({k: v for k, v in inherited.items() if k not in dropped}, own)
        if (speculation := speculation_of(self.config)) and speculation.has_head:
            settings["speculation"] = self.config.speculation  # The head's KV is the prompt's too.
        prefill = cls.of(settings | {"served_model_name": f"{self.name}-prefill"})
        prefill = replace(prefill, build=self.build, serves=self.deployment)
        return replace(self, prefill=prefill, **for_decode)

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise `ConfigError` if these settings do not suit the checkpoint."""
        spec = checkpoint.spec
        if self.found_no_gpu and (use := checkpoint.fp8_use):
            raise ConfigError(
                f"{use} needs a GPU, and the cluster has none; set device to 'cuda' to wait for "
                "one, or to 'cpu' to emulate its rounding slowly"
            )
        if self.prefill and checkpoint.pooling:
            raise ConfigError("prefill is for models that generate, and this one only pools")
        if self.prefill and spec.encoder:
            raise ConfigError("prefill is for decoder-only models, and this one has an encoder")
        if self.config.deterministic and self.prefill:
            for name, own, other in (
                ("tp", self.config.tp, self.prefill.config.tp),
                ("accelerator_type", self.accelerator_type, self.prefill.accelerator_type),
            ):
                if own != other:
                    raise ConfigError(
                        f"deterministic needs prefill to have the model's {name}, {own}, and not "
                        f"{other}: leave it out of prefill"
                    )
        if not spec.same_rope(self.config.max_model_len, self.parts[-1].config.max_model_len):
            short = spec.default_length
            raise ConfigError(
                f"this model's RoPE changes past {short} tokens: its max_model_len and that of "
                "prefill must be on the same side of that"
            )

    def on_device(self, device: str) -> "DeploymentConfig":
        """Return a copy in which the `device` auto is replaced by the one that was found."""
        return replace(
            self,
            config=checked_config(self.config, device=device),
            prefill=self.prefill and self.prefill.on_device(device),
            found_no_gpu=device == "cpu",
        )

    @property
    def engine_config(self) -> Config:
        """The engine's settings, under which it keeps to its fraction of the GPU's memory."""
        config = self.config
        sized = any(getattr(config, name) for name in CACHE_SIZES)
        if self.gpu_fraction == 1 or config.device != "cuda" or sized:
            return config
        share = self.gpu_fraction * _USED_OF_A_FRACTION
        return checked_config(config, gpu_memory_utilization=share)

    @property
    def parts(self) -> "list[DeploymentConfig]":
        """This deployment, followed by its prefill deployment if it has one."""
        return [self, self.prefill] if self.prefill else [self]

    @property
    def name(self) -> str:
        """The model's main name in requests."""
        return served_names(self.config)[0]

    @property
    def deployment(self) -> str:
        """The name of the Serve deployment."""
        return re.sub(r"[^\w.-]", "_", self.name, flags=re.ASCII)[-100:]

    @property
    def scales_to_zero(self) -> bool:
        return self.autoscaling is not None and not self.autoscaling.min_replicas

    @property
    def needs_gateway(self) -> bool:
        return self.scales_to_zero or self.router == "prefix"


@dataclass(frozen=True)
class AppConfig:
    """All of `build_app`'s settings, validated."""

    models: list[DeploymentConfig]
    http_config: HttpConfig
    gateway: bool = _setting(False)  # Have one even if nothing else needs it.

    @classmethod
    def of(cls, args: Mapping[str, Any] | Config) -> "AppConfig":
        """Build it from `build_app`'s argument. Settings beside `models` are their defaults."""
        given = vars(args) if isinstance(args, Config) else builtin(args)
        shared = _known_settings("args", given, [*_setting_names(), "models", *_declared(cls)])
        own = _pop_checked(shared, _declared(cls))
        http_config, entries = HttpConfig.pop_from(shared), shared.pop("models", None)
        if entries is None:
            return cls([DeploymentConfig.of(shared)], http_config, **own)
        if not (isinstance(entries, list | tuple) and entries):
            raise ConfigError("models must be a list, with the settings of one model or more")
        for name in shared.keys() & {"model", "served_model_name"}:
            raise ConfigError(f"{name} cannot stand beside models: put it in one of the entries")
        models = [_model_entry(at, entry, shared) for at, entry in enumerate(entries)]
        names, served = [GATEWAY], set[str]()
        for at, model in enumerate(models):
            for part in model.parts:
                if part.deployment in names:
                    raise _name_taken(at, part.deployment)
                names.append(part.deployment)
            for name in served.intersection(served_names(model.config)):
                raise _name_taken(at, name)
            served.update(served_names(model.config))
        return cls(models, http_config, **own)

    @property
    def needs_gateway(self) -> bool:
        return self.gateway or len(self.models) > 1 or self.models[0].needs_gateway


def _model_entry(at: int, entry: Any, defaults: dict[str, Any]) -> DeploymentConfig:
    """Build the config of `models[at]`."""
    try:
        given = vars(entry) if isinstance(entry, Config) else entry
        own = _known_settings("an entry", given, _setting_names())
        for name in own.keys() & _declared(HttpConfig):
            raise ConfigError(f"{name} is for all models together: put it beside models")
        return DeploymentConfig.of(_overridden(defaults, own))
    except ConfigError as error:
        raise ConfigError(f"models[{at}]: {error}") from None


def _name_taken(at: int, name: str) -> ConfigError:
    return ConfigError(
        f"models[{at}]: the name {name!r} is taken; give it another served_model_name"
    )


def _overridden(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of settings. Any KV cache size in `own` replaces any in `defaults`."""
    own = _with_our_names(own)
    replaced = CACHE_SIZES if any(own.get(name) is not None for name in CACHE_SIZES) else ()
    return {k: v for k, v in _with_our_names(defaults).items() if k not in replaced} | own


def _with_our_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace vLLM's names of settings by ours."""
    for name in settings.keys() & VLLM_NAMES.keys():
        if VLLM_NAMES[name] in settings:
            raise ConfigError(f"{name} and {VLLM_NAMES[name]} are the same setting: give only one")
    return {VLLM_NAMES.get(name, name): value for name, value in settings.items()}


def _declared(cls: Any, *scopes: _Scope) -> "dict[str, dataclasses.Field[Any]]":
    """Return a dataclass's settings by name: all of them, or those with one of `scopes`."""
    wanted = scopes or tuple(_Scope)
    return {f.name: f for f in dataclasses.fields(cls) if f.metadata.get("scope") in wanted}


def _setting_names() -> list[str]:
    """Return every name that may stand beside `model`."""
    own = _declared(DeploymentConfig, _Scope.BOTH, _Scope.DECODE)
    return [*_ENGINE_SETTINGS, *own, "prefill", *_declared(HttpConfig)]


def _known_settings(name: str, value: Any, known: Collection[str]) -> dict[str, Any]:
    """Check that `value` is a mapping with only `known` keys. No error quotes a secret in it."""
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a mapping of settings, not a {type(value).__name__}")
    for key in value:
        if key not in known:
            raise ConfigError(unknown_name("setting", key, known))
    return dict(value)


def _pop_checked(
    settings: dict[str, Any], declared: "dict[str, dataclasses.Field[Any]]"
) -> dict[str, Any]:
    """Remove the `declared` settings from `settings`, and validate those that are not None."""
    given = {name: settings.pop(name) for name in declared if name in settings}
    return {k: _checked(declared[k], value) for k, value in given.items() if value is not None}


def _checked(setting: "dataclasses.Field[Any]", value: Any) -> Any:
    if parse := setting.metadata["parse"]:
        return parse(value)
    annotation = declared_type(setting)
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        expected = _expected(inspect.type_info(annotation))
        raise ConfigError(f"{setting.name} must be {expected}, not {quoted(value)}") from None


def _expected(kind: inspect.Type) -> str:
    """Describe a setting's type in words that can follow "must be"."""
    match kind:
        case inspect.Metadata(extra_json_schema={"description": description}):
            return str(description)
        case inspect.IntType(ge=int(low), le=int(high)):
            above = f"an integer above {low - 1}" if low else "an integer, 0 or more"
            return f"{above} and at most {high}" if high < _NO_LIMIT else above
        case inspect.FloatType():
            return f"a number from {kind.ge:g} to {kind.le:g}"
    return describe(kind)


def _checked_digest(setting: str, variable: str, key: object) -> bytes | None:
    name, key = (variable, os.environ.get(variable)) if key is None else (setting, key)
    if key is None:
        return None
    refuse_variable(name, key, f"put the key itself in {variable}")
    try:
        return key_digest(msgspec.convert(key, Key))
    except msgspec.ValidationError:
        message = f"{name} must be text of one or more ASCII characters, with no spaces"
        raise ConfigError(message) from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:  # Any other name may resolve to another address later.
        return host.lower().rstrip(".") == "localhost"
