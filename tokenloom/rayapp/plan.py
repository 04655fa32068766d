"""`build_app`'s arguments, checked: what is served, and how. docs/cluster.md lists them."""

import dataclasses
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenloom.engine.config import VLLM_NAMES, Config, checked_config
from tokenloom.engine.errors import ConfigError, quoted
from tokenloom.rayapp.arguments import among, mapping, number, taken, whole
from tokenloom.rayapp.autoscaling import Autoscaling
from tokenloom.rayapp.http.door import DOOR_SETTINGS, Door

GATEWAY = "tokenloom-gateway"  # its deployment's name
_ENGINE_SETTINGS = (*(setting.name for setting in dataclasses.fields(Config)), *VLLM_NAMES)


def _accelerator(name: str, value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[\w.-]+", value, re.ASCII)):
        raise ConfigError(f"{name} must be one of Ray's names, such as H100, not {quoted(value)}")
    return value


_CLUSTER_SETTINGS = {
    "gpus_per_node": whole(1),
    "accelerator_type": _accelerator,
    "autoscaling": Autoscaling.of,
    "drain_timeout": number(0, 86400),
    "wake_timeout": number(0.01, 86400),
    "router": among("load", "prefix"),
}


@dataclass(frozen=True)
class ModelPlan:
    config: Config
    gpus_per_node: int | None = None
    accelerator_type: str | None = None
    autoscaling: Autoscaling | None = None
    drain_timeout: float = 300.0
    wake_timeout: float = 1800.0
    router: str = "load"
    build: str = field(default_factory=lambda: secrets.token_hex(8))  # tells it from the next

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ModelPlan":
        settings = dict(given)
        if settings.pop("prefill", None) is not None:
            raise ConfigError("prefill is not supported: each replica computes its own prompts")
        own = taken(settings, _CLUSTER_SETTINGS)
        plan = cls(checked_config(**{"model": None, **settings}), **own)
        if plan.router == "prefix" and not plan.config.prefix_cache:
            raise ConfigError("the prefix router needs the prefix_cache, which is off")
        if plan.accelerator_type and plan.config.device == "cpu":
            raise ConfigError("accelerator_type names a GPU, but device is 'cpu'")
        return plan

    @property
    def name(self) -> str:
        return self.config.served_model_name or self.config.model

    @property
    def deployment(self) -> str:
        return re.sub(r"[^\w.-]", "_", self.name, flags=re.ASCII)[-100:]

    @property
    def needs_gateway(self) -> bool:
        sleeps = self.autoscaling is not None and not self.autoscaling.min_replicas
        return sleeps or self.router == "prefix"


@dataclass(frozen=True)
class Plan:
    models: list[ModelPlan]
    door: Door

    @classmethod
    def of(cls, args: Mapping[str, Any] | Config) -> "Plan":
        known = [*_ENGINE_SETTINGS, *_CLUSTER_SETTINGS, "prefill"]
        given = vars(args) if isinstance(args, Config) else args
        shared = mapping("args", given, [*known, *DOOR_SETTINGS, "models"])
        door, entries = Door.taken_from(shared), shared.pop("models", None)
        if entries is None:
            return cls([ModelPlan.of(shared)], door)
        if not (isinstance(entries, list | tuple) and entries):
            raise ConfigError("models must be a list, with the settings of one model or more")
        for name in shared.keys() & {"model", "served_model_name"}:
            raise ConfigError(f"{name} cannot stand beside models: put it in one of the entries")
        models = [_entry(at, entry, shared, known) for at, entry in enumerate(entries)]
        names = [GATEWAY]
        for at, model in enumerate(models):
            if model.deployment in names:
                raise ConfigError(
                    f"models[{at}]: the name {model.deployment!r} is taken; give it another "
                    "served_model_name"
                )
            names.append(model.deployment)
        return cls(models, door)

    @property
    def needs_gateway(self) -> bool:
        return len(self.models) > 1 or self.models[0].needs_gateway


def _entry(at: int, entry: Any, shared: dict[str, Any], known: list[str]) -> ModelPlan:
    """What stands beside `models` is each entry's default."""
    try:
        given = vars(entry) if isinstance(entry, Config) else entry
        own = mapping("an entry", given, [*known, *DOOR_SETTINGS])
        for name in own.keys() & DOOR_SETTINGS.keys():
            raise ConfigError(f"{name} is for all models together: put it beside models")
        overridden = {VLLM_NAMES.get(name, name) for name in own}
        defaults = {k: v for k, v in shared.items() if VLLM_NAMES.get(k, k) not in overridden}
        return ModelPlan.of(defaults | own)
    except ConfigError as error:
        raise ConfigError(f"models[{at}]: {error}") from None
