"""The Serve application: a deployment whose replicas each own a scheduler and its workers."""

import re
from collections.abc import Mapping
from typing import Any

from ray import serve

from tokenloom.engine.config import Config, checked_config
from tokenloom.engine.errors import ConfigError, quoted
from tokenloom.rayapp.cluster import Cluster
from tokenloom.rayapp.http.access import admin_digest
from tokenloom.rayapp.placement import REPLICA_CPUS
from tokenloom.rayapp.replica import Replica

# The engine does the queueing. Below its own load, Serve's limit would also hold up `stats`.
_MAX_ONGOING_REQUESTS = 1 << 16


def build_app(args: Mapping[str, Any] | Config) -> serve.Application:
    """From one model's settings: for `serve.run`, or as `import_path` in a Serve config file."""
    settings = dict(vars(args) if isinstance(args, Config) else args)
    digest = admin_digest(settings.pop("admin_key", None))
    gpus_per_node = settings.pop("gpus_per_node", None)
    if gpus_per_node is not None and (type(gpus_per_node) is not int or gpus_per_node < 1):
        raise ConfigError(f"gpus_per_node must be an integer above 0, not {quoted(gpus_per_node)}")
    config, cluster = checked_config(**{"model": None, **settings}), Cluster.current()
    if config.device == "auto":
        config = checked_config(config, device="cuda" if cluster.has_gpu else "cpu")
    layout = cluster.lay_out(config, gpus_per_node)
    name = re.sub(r"[^\w.-]", "_", config.served_model_name or config.model, flags=re.ASCII)
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name=name[-100:],
        ray_actor_options={"num_cpus": REPLICA_CPUS},
        placement_group_bundles=layout.bundles,
        placement_group_strategy=layout.strategy,
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=1,  # a model that failed to load would fail again
        health_check_period_s=2,
    )
    application: serve.Application = deployment.bind(layout, digest)
    return application
