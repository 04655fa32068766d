"""`Quotas`: how a replica or a gateway holds tenants to their quotas.

A request is opened where it enters. Its replica charges the input once that is tokenized, and the
output when it ends. A tenant without a quota costs no call to the ledger.
"""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

from tokenloom.engine.errors import RequestError
from tokenloom.engine.tenants import QuotaError, Tenant
from tokenloom.rayapp.tenants.ledger import LEASE_SECONDS, Ledger, Refusal

logger = logging.getLogger("ray.serve")
_ANSWER_SECONDS = 2.0  # A ledger that takes longer counts as lost.
_CLOSING_SECONDS = 0.05  # A client's next request may overtake the end of its last by this much.


class Quotas:
    """Asks the application's ledger. While there is none, it counts for this process alone."""

    def __init__(self) -> None:
        self.find_ledger: Callable[[], Any] | None = None  # It blocks, and returns a Ray actor.
        self._own, self._shared = Ledger(), None
        self._leases: dict[str, str] = {}  # the tenant's name, by the id of each open request
        self._renewing: asyncio.Task[None] | None = None
        self._tried = asyncio.Event()

    async def connect(self) -> None:
        """Look for the shared ledger, unless that has been done, and keep in touch with it."""
        if self._renewing is None:
            self._renewing = asyncio.create_task(self._renew(), context=contextvars.Context())
        await self._tried.wait()

    @asynccontextmanager
    async def opened(self, tenant: Tenant | None) -> AsyncIterator[None]:
        """Count a request as open during the block, or raise `QuotaError`."""
        if tenant is None or not tenant.has_quota:
            yield
            return
        lease = secrets.token_hex(8)
        try:
            refusal = await self._ask("open", tenant, lease)
            if refusal and refusal[0] == "max_open_requests":
                await asyncio.sleep(_CLOSING_SECONDS)
                refusal = await self._ask("open", tenant, lease)
            if refusal:
                raise _error(tenant, *refusal)
            if tenant.max_open_requests:
                self._leases[lease] = tenant.name
            yield
        finally:  # Even a request that was cancelled while it asked may have been counted.
            if tenant.max_open_requests:
                self._leases.pop(lease, None)
                self._tell("close", tenant.name, lease)

    async def take(self, tenant: Tenant, tokens: int) -> None:
        if tokens > (limit := tenant.tokens_per_minute or 0) and not tenant.admitted:
            message = (
                f"the input has {tokens} tokens, and tokens_per_minute of the tenant "
                f"{tenant.name!r} is {limit}; send less at once, or ask for a larger quota"
            )
            raise RequestError("invalid_value", None, message)
        if refusal := await self._ask("take", tenant, tokens):
            raise _error(tenant, *refusal)

    def charge(self, tenant: Tenant, tokens: int) -> None:
        self._tell("charge", tenant, tokens)

    async def _ask(self, name: str, *arguments: Any) -> Refusal | None:
        await self.connect()
        if shared := self._shared:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    return cast(Refusal | None, await getattr(shared, name).remote(*arguments))
            except Exception as error:
                self._lose(error)
        return cast(Refusal | None, getattr(self._own, name)(*arguments))

    def _tell(self, name: str, *arguments: Any) -> None:
        """Call both ledgers without waiting. Ray keeps one caller's calls in order."""
        getattr(self._own, name)(*arguments)
        if self._shared:
            with suppress(Exception):  # The next renewal finds out.
                getattr(self._shared, name).remote(*arguments)

    async def _renew(self) -> None:
        while True:
            self._own.renew(self._leases)
            try:
                if self.find_ledger:
                    shared = self._shared or await asyncio.to_thread(self.find_ledger)
                    self._shared = shared
                    await asyncio.wait_for(shared.renew.remote(self._leases), _ANSWER_SECONDS)
            except Exception as error:
                self._lose(error)
            self._tried.set()
            await asyncio.sleep(LEASE_SECONDS / 5)

    def _lose(self, error: Exception) -> None:
        self._shared, kind = None, type(error).__name__
        logger.warning(
            "the quotas' ledger does not answer (%s), so this process counts alone", kind
        )


def _error(tenant: Tenant, quota: str, seconds: int) -> QuotaError:
    message = (
        f"the tenant {tenant.name!r} has reached its {quota} of {getattr(tenant, quota)}; try "
        f"again in {seconds} s"
    )
    error = QuotaError("rate_limit_exceeded", None, message)
    error.retry_after = seconds
    return error
