"""A replica's placement group: bundle 0 holds it and its scheduler, and bundle 1 its worker."""

from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenloom.engine.config import Config

REPLICA_CPUS = 0.5
_WORKER_CPUS = 0.25


def bundles(config: Config) -> list[dict[str, float]]:
    gpu = {"GPU": 1.0} if config.device == "cuda" else {}
    return [{"CPU": REPLICA_CPUS}, {"CPU": _WORKER_CPUS, **gpu}]


def scheduler_options() -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": _in_bundle(0)}


def worker_options(config: Config) -> dict[str, Any]:
    gpus = bundles(config)[1].get("GPU", 0)
    return {"num_cpus": _WORKER_CPUS, "num_gpus": gpus, "scheduling_strategy": _in_bundle(1)}


def _in_bundle(index: int) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), index)
