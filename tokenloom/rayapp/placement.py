"""A replica's placement group: bundle 0 holds it and its scheduler, and bundle 1 its worker."""

from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tokenloom.engine.config import Config
from tokenloom.rayapp.scheduler_actor import SchedulerActor
from tokenloom.rayapp.worker_actor import WorkerActor

REPLICA_CPUS = 0.5
_WORKER_CPUS = 0.25


def bundles(config: Config) -> list[dict[str, float]]:
    gpu = {"GPU": 1.0} if config.device == "cuda" else {}
    return [{"CPU": REPLICA_CPUS}, {"CPU": _WORKER_CPUS, **gpu}]


def start_scheduler() -> Any:
    return (
        ray.remote(SchedulerActor).options(num_cpus=0, scheduling_strategy=_in_bundle(0)).remote()
    )


def start_worker(config: Config) -> Any:
    gpus = bundles(config)[1].get("GPU", 0)
    options = {"num_cpus": _WORKER_CPUS, "num_gpus": gpus, "scheduling_strategy": _in_bundle(1)}
    return ray.remote(WorkerActor).options(**options).remote()


def _in_bundle(index: int) -> PlacementGroupSchedulingStrategy:
    group = ray.util.get_current_placement_group()
    assert group is not None, "only a replica places actors"
    return PlacementGroupSchedulingStrategy(group, index)
