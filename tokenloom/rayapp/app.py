"""The Serve application: a deployment whose replicas each own a scheduler and a worker."""

import re
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from tokenloom.engine.config import Config, checked_config
from tokenloom.rayapp.placement import REPLICA_CPUS, bundles
from tokenloom.rayapp.replica import Replica

# The engine does the queueing. Below its own load, Serve's limit would also hold up `stats`.
_MAX_ONGOING_REQUESTS = 1 << 16


def build_app(args: Mapping[str, Any] | Config) -> serve.Application:
    """From one model's settings: for `serve.run`, or as `import_path` in a Serve config file."""
    config = (
        checked_config(args)
        if isinstance(args, Config)
        else checked_config(**{"model": None, **args})
    )
    if config.device == "auto":
        config = checked_config(config, device="cuda" if _has_gpu() else "cpu")
    name = re.sub(r"[^\w.-]", "_", config.served_model_name or config.model, flags=re.ASCII)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=name[-100:],
        ray_actor_options={"num_cpus": REPLICA_CPUS},
        placement_group_bundles=bundles(config),
        placement_group_strategy="STRICT_PACK",  # the three talk over unix sockets
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=1,  # a model that failed to load would fail again
        health_check_period_s=2,
    )
    application: serve.Application = deployment.bind(config)
    return application


def _has_gpu() -> bool:
    if ray.is_initialized():
        return bool(ray.cluster_resources().get("GPU"))
    import torch  # `serve.run` is about to start Ray on this machine

    return torch.cuda.is_available()
