"""Fits a replica's placement group to the cluster's nodes, or says what is missing.

Serve itself would wait in silence. Bundle 0 holds the replica and its scheduler, and the others
hold its workers. A bundle is never split between nodes, so a tensor-parallel group that fits on one
node gets one bundle.
"""

import logging
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import ray
import yaml

from tokenloom.engine.config import Config, world_size
from tokenloom.engine.errors import ConfigError
from tokenloom.rayapp.cluster.ray_internals import has_autoscaler

logger = logging.getLogger(__name__)
REPLICA_CPUS = 0.5
_WORKER_CPUS = 0.25
_USUAL_GPUS_PER_NODE = 8
_LAUNCHERS_CONFIG = "~/ray_bootstrap_config.yaml"  # `ray up` leaves it there, on the head node.

Resources = dict[str, float]


@dataclass(frozen=True)
class Placement:
    """The shape of a replica's placement group."""

    config: Config
    ranks_per_bundle: int  # It divides tp.
    gpu_fraction: float = 1.0  # of each worker

    @property
    def worker(self) -> Resources:
        """The resources of one worker."""
        gpu = {"GPU": self.gpu_fraction} if self.config.device == "cuda" else {}
        return {"CPU": _WORKER_CPUS} | gpu

    @property
    def bundles(self) -> list[Resources]:
        bundle = {name: amount * self.ranks_per_bundle for name, amount in self.worker.items()}
        count = world_size(self.config) // self.ranks_per_bundle
        return [{"CPU": REPLICA_CPUS}, *(dict(bundle) for _ in range(count))]

    @property
    def strategy(self) -> str:
        """Ray's placement strategy. A lone worker stays on its scheduler's node, to avoid TCP."""
        return "STRICT_PACK" if world_size(self.config) == 1 else "PACK"

    def bundle_of(self, rank: int) -> int:
        """Return the index of the bundle that holds this rank's worker."""
        return 1 + rank // self.ranks_per_bundle


@dataclass(frozen=True)
class Cluster:
    """The resources of the cluster's nodes, as they are at deploy time."""

    nodes: list[Resources]
    free: Resources
    can_grow: bool
    name: str = "the cluster"  # for messages
    can_add_gpus: bool = False

    @classmethod
    def current(cls) -> "Cluster":
        """Return the cluster that this process is connected to, or else this machine."""
        if not ray.is_initialized():  # `serve.run` is about to start Ray on this machine.
            import torch

            node = {"CPU": float(os.cpu_count() or 1), "GPU": float(torch.cuda.device_count())}
            return cls([node], node, False, "this machine (call ray.init first to use a cluster)")
        nodes = [node for node in ray.nodes() if node["Alive"]]
        can_grow = has_autoscaler()
        found = cls([node["Resources"] for node in nodes], ray.available_resources(), can_grow)
        return replace(found, can_add_gpus=can_grow and _has_gpu_node_type())

    @property
    def has_gpu(self) -> bool:
        return any(node.get("GPU") for node in self.nodes)

    def with_gpus_of(self, kind: Resources) -> "Cluster":
        """Return the cluster as if only the nodes with these resources had GPUs."""
        nodes = [node if kind.keys() <= node.keys() else node | {"GPU": 0} for node in self.nodes]
        return replace(self, nodes=nodes, name=" with ".join([self.name, *kind]))

    def place(
        self, config: Config, gpus_per_node: int | None, gpu_fraction: float = 1
    ) -> Placement:
        """Return the placement that splits each tensor-parallel group over the fewest nodes."""
        sizes = [size for size in range(config.tp, 0, -1) if config.tp % size == 0]
        if self.can_grow or gpus_per_node:
            largest = max((node.get("GPU", 0) for node in self.nodes), default=0)
            limit = gpus_per_node or largest or _USUAL_GPUS_PER_NODE
            sizes = [next(size for size in sizes if size <= limit)]
        placements = [Placement(config, size, gpu_fraction) for size in sizes]
        placement = next(filter(self._fits, placements), placements[-1])
        self._check(placement)
        return placement

    def _fits(self, placement: Placement) -> bool:
        left = [Counter(node) for node in self.nodes]
        for bundle in reversed(placement.bundles):
            node = next((node for node in left if not Counter(bundle) - node), None)
            if node is None:
                return False
            node.subtract(bundle)
        return True

    def _check(self, placement: Placement) -> None:
        """Raise if several ranks can never be placed, and warn if the replica will have to wait."""
        config, (_, *bundles) = placement.config, placement.bundles
        need, have = _total(placement.bundles), _total(self.nodes)
        wanted = (
            f"a replica with tp={config.tp} and pp={config.pp} needs {_amounts(need, need)}, "
            f"in {len(bundles)} x ({_amounts(bundles[0], need)} on one node)"
        )
        if not self._fits(placement):
            message = f"{wanted}, but {self.name} has {_amounts(have, need)}"
            if len(self.nodes) > 1:
                message += f" on {len(self.nodes)} nodes"
            if not self.can_grow and world_size(config) > 1:
                raise ConfigError(f"{message}; add nodes, or lower tp or pp")
            logger.warning("%s: waiting for nodes", message)
        elif any(self.free.get(name, 0) < amount for name, amount in need.items()):
            logger.warning("%s, and %s is free: waiting for it", wanted, _amounts(self.free, need))


def _has_gpu_node_type() -> bool:
    """Return whether the autoscaler may add GPU nodes. Only its config file says so."""
    path = Path(_LAUNCHERS_CONFIG).expanduser()
    config = (yaml.safe_load(path.read_bytes()) if path.exists() else None) or {}
    types = config.get("available_node_types", {}).values()
    return any(
        kind.get("resources", {}).get("GPU") and kind.get("max_workers") != 0 for kind in types
    )


def _total(parts: list[Resources]) -> Resources:
    return {name: sum(part.get(name, 0) for part in parts) for part in parts for name in part}


def _amounts(resources: Resources, names: Resources) -> str:
    return " and ".join(f"{resources.get(name, 0):g} {name}" for name in sorted(names)[::-1])
