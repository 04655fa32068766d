"""The ledger, which counts each tenant's open requests and tokens, and the actor that shares it.

An application has one actor, and only while a tenant has a quota. It keeps nothing that must last:
open requests are leases, which their holders renew, and a new ledger starts with full buckets.
"""

import math
import os
import threading
import time
from collections import defaultdict
from typing import Any

from tokenloom.engine.tenants import Tenant

LEASE_SECONDS = 15.0  # The requests of a replica that has died count as open for this long.
_IDLE_SECONDS = 120.0  # The actor ends once its application has been silent for this long.
_START_SECONDS = 60.0

Refusal = tuple[str, int]  # the name of the quota, and the seconds after which to try again


class Ledger:
    """Has a token bucket for each tenant, which holds a minute's tokens and fills evenly."""

    def __init__(self) -> None:
        self._leases = defaultdict[str, dict[str, float]](dict)  # their ends, by tenant and id
        # By tenant: the tokens used, as of when, and under which tokens_per_minute.
        self._buckets: dict[str, tuple[float, float, int]] = {}
        self._renewed = time.monotonic()

    def open(self, tenant: Tenant, lease: str) -> Refusal | None:
        """Count a request as open, unless the tenant has too many or has no token left."""
        if tenant.tokens_per_minute and (refusal := self._shortage(tenant, 1)):
            return refusal
        if tenant.max_open_requests:
            if len(leases := self._leases[tenant.name]) >= tenant.max_open_requests:
                return "max_open_requests", 1
            leases[lease] = time.monotonic() + LEASE_SECONDS
        return None

    def close(self, name: str, lease: str) -> None:
        self._leases[name].pop(lease, None)

    def renew(self, renewed: dict[str, str]) -> None:
        """Extend these leases, given with their tenants' names. Drop the expired ones."""
        self._renewed = now = time.monotonic()
        for lease, name in renewed.items():
            self._leases[name][lease] = now + LEASE_SECONDS
        for name, leases in self._leases.items():
            self._leases[name] = {lease: end for lease, end in leases.items() if end > now}

    def take(self, tenant: Tenant, tokens: int) -> Refusal | None:
        """Charge tokens if the bucket has them, or if the request is already under way."""
        refusal = None if tenant.admitted else self._shortage(tenant, tokens)
        if refusal is None:
            self.charge(tenant, tokens)
        return refusal

    def charge(self, tenant: Tenant, tokens: int) -> None:
        """Charge tokens, even if that leaves a debt.

        A request that began under a higher quota pays the same part of the bucket as it would have.
        """
        used, limit = self._bucket(tenant)
        used += tokens * min(limit / (tenant.tokens_per_minute or limit), 1)
        self._buckets[tenant.name] = max(used, 0), time.monotonic(), limit

    def _bucket(self, tenant: Tenant) -> tuple[float, int]:
        """Return the tokens that are used now, and the bucket's size."""
        used, since, limit = self._buckets.get(tenant.name, (0, 0, tenant.tokens_per_minute or 1))
        return max(used - (time.monotonic() - since) * limit / 60, 0), limit

    def _shortage(self, tenant: Tenant, tokens: int) -> Refusal | None:
        """Check a new request, whose quota is the current one."""
        (used, earlier), limit = self._bucket(tenant), tenant.tokens_per_minute or 1
        used *= min(limit / earlier, 1)  # A lower quota makes no debt of what the old one allowed.
        self._buckets[tenant.name] = used, time.monotonic(), limit
        missing = used + tokens - limit
        return ("tokens_per_minute", math.ceil(60 * missing / limit)) if missing > 0 else None


class LedgerActor(Ledger):
    """A ledger in a process of its own. No replica owns it, so it ends once all are silent."""

    def __init__(self) -> None:
        super().__init__()
        threading.Thread(target=self._end_when_idle, daemon=True).start()

    def _end_when_idle(self) -> None:
        while (left := self._renewed + _IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        os._exit(0)


def shared_ledger(application: str, node: str) -> Any:
    """Return an application's `LedgerActor`, or start it on a node with this resource."""
    import ray

    name = f"tokenloom-ledger#{application}"
    # Outside the caller's placement group, it outlasts the replica that starts it.
    actor: Any = ray.remote(LedgerActor)
    ledger = actor.options(
        name=name, namespace="tokenloom", get_if_exists=True, lifetime="detached", num_cpus=0,
        scheduling_strategy="DEFAULT", resources={node: 0.001}, enable_task_events=False,
    ).remote()  # fmt: skip
    ray.get(ledger.renew.remote({}), timeout=_START_SECONDS)
    return ledger
