"""The tenant that a request belongs to, and the names that keep tenants apart.

An entry point sets `TENANT` for each request: from its key, from a gateway's header, or from a
handle call's `tenant`. The settings and the quotas' counts are in `rayapp/tenants/`.
"""

from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Protocol

from tokenloom.engine.errors import RequestError


@dataclass(frozen=True)
class Tenant:
    """A tenant's settings, as they travel with each of its requests. They hold no key."""

    name: str
    weight: float = 1.0
    tokens_per_minute: int | None = None
    max_open_requests: int | None = None
    models: tuple[str, ...] | None = None  # None allows every model and adapter.
    # This request has passed the quota once. Its further parts are charged, but never refused.
    admitted: bool = False
    # This request has lost a replica, which charged its input.
    prepaid: bool = False

    @property
    def has_quota(self) -> bool:
        return bool(self.tokens_per_minute or self.max_open_requests)

    @property
    def pays_for_input(self) -> bool:
        return bool(self.tokens_per_minute) and not self.prepaid


TENANT = ContextVar[Tenant | None]("tenant", default=None)


class QuotaError(RequestError):
    """A tenant has used up a quota."""

    retry_after: int  # seconds


class TokenQuotas(Protocol):
    """Counts the tokens of the tenants that have `tokens_per_minute`."""

    async def take(self, tenant: Tenant, tokens: int) -> None:
        """Charge a request's input, or raise if the tenant has too few tokens left."""

    def charge(self, tenant: Tenant, tokens: int) -> None:
        """Charge tokens that are already used, or give some back if the number is negative."""


class TenantUsage:
    """What each tenant has used of one engine. Its tokens also go to `quotas`."""

    def __init__(self) -> None:
        self.quotas: TokenQuotas | None = None
        kinds = "requests", "prompt_tokens", "cached_tokens", "output_tokens"
        self._counts = {kind: Counter[str]() for kind in kinds}

    async def admit(self, tokens: int) -> None:
        """Charge the current request's input, or raise if its tenant's quota does not allow it."""
        if self.quotas and (tenant := TENANT.get()) and tenant.pays_for_input:
            await self.quotas.take(tenant, tokens)
            TENANT.set(replace(tenant, admitted=True))

    def refund(self, tenant: Tenant | None, tokens: int) -> None:
        """Undo `admit`, for a request that did not start after all."""
        if self.quotas and tenant and tenant.pays_for_input:
            self.quotas.charge(tenant, -tokens)

    def on_end(self, tenant: Tenant, prompt: int, cached: int = 0, output: int = 0) -> None:
        """Count the tokens of a request that has ended, and charge its output."""
        for counts, more in zip(self._counts.values(), (1, prompt, cached, output), strict=True):
            counts[tenant.name] += more
        if self.quotas and tenant.tokens_per_minute:
            self.quotas.charge(tenant, output)

    def stats(self) -> dict[str, object]:
        """Return the entry `tenants` of `stats()`, once there is anything in it."""
        counts = {kind: dict(by_tenant) for kind, by_tenant in self._counts.items()}
        return {"tenants": counts} if counts["requests"] else {}


def tenant_name() -> str:
    """Return the name of the current request's tenant, which is empty if it has none."""
    return tenant.name if (tenant := TENANT.get()) else ""


def scoped_id(request_id: str) -> str:
    """Return the id by which the engine and control calls know a request of the current tenant."""
    return f"{name}/{request_id}" if (name := tenant_name()) else request_id


def scoped_salt(salt: str | None) -> str:
    """Return the current tenant's salt for every cache of prompts.

    A name has no slash, so no `cache_salt` gives another tenant's result, nor that of no tenant.
    """
    name, salt = tenant_name(), salt or ""
    return f"{name}/{salt}" if name or "/" in salt else salt


def may_use(names: Iterable[str]) -> bool:
    """Return whether the current tenant may use the model or the adapter that has these names."""
    tenant = TENANT.get()
    return tenant is None or tenant.models is None or any(name in tenant.models for name in names)
