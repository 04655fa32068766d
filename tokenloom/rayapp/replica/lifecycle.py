"""How a replica answers Serve's events: a new `user_config`, a drain, and a start that fails."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from ray import serve

from tokenloom.engine.errors import ConfigError, RequestError, unknown_name
from tokenloom.engine.frontend.async_llm import AsyncLLM
from tokenloom.engine.validation import checked_object
from tokenloom.rayapp.cluster.ray_internals import HEAD_NODE_RESOURCE, ServeState
from tokenloom.rayapp.cluster.replica_set import ReplicaSet
from tokenloom.rayapp.config import GATEWAY, HttpConfig
from tokenloom.rayapp.http.app import add_middleware, new_app
from tokenloom.rayapp.observability.answers import AnswerCounts
from tokenloom.rayapp.tenants.ledger import shared_ledger
from tokenloom.rayapp.tenants.settings import Tenants

logger = logging.getLogger("ray.serve")
MARGIN_SECONDS = 5.0  # Requests end this long before Serve kills a replica, so errors get out.
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 300  # The files may be on another node, where a change cannot be seen from here.
_STOPPING = "the replica is stopping; send the request again"


class TenantConfig:
    """Applies the `tenants` of Serve's `user_config`, in the deployment that takes HTTP."""

    def __init__(self, http_config: HttpConfig | None) -> None:
        """A replica behind a gateway has no `http_config`, and only charges the quotas."""
        self._takes_http, self._serving = http_config is not None, False
        self.tenants = http_config.live_tenants if http_config else Tenants()
        application = serve.get_replica_context().app_name
        self.tenants.quotas.find_ledger = partial(shared_ledger, application, HEAD_NODE_RESOURCE)

    async def apply(self, config: Any, others: tuple[str, ...] = ()) -> dict[str, Any] | None:
        """Apply a config's tenants. Return its `others` keys, or None if it is refused as a whole.

        Serve stops a replica whose `reconfigure` raises, so this raises only during the start.
        """
        serving, self._serving = self._serving, True
        try:
            if not isinstance(config, Mapping | None):  # It may hold keys, so it is not quoted.
                raise ConfigError("it must be a mapping")
            rest = dict(config or {})
            # A misspelt `tenants` must not bring back keys that have been withdrawn.
            for key in rest.keys() - (known := {"tenants", *others}):
                raise ConfigError(unknown_name("key", key, known))
            if (given := rest.pop("tenants", None)) is not None and not self._takes_http:
                raise ConfigError(f"tenants belong in that of the deployment {GATEWAY}")
            self.tenants.use(None if given is None else self.tenants.checked(given))
        except ConfigError as error:
            if not serving:
                raise ConfigError(f"user_config is refused: {error}") from None
            logger.error("user_config is refused, and all stays as it was: %s", error)
            return None
        if self.tenants.have_quotas:
            await self.tenants.quotas.connect()
        return rest


class LimitsConfig:
    """Applies the rest of Serve's `user_config`, as the engine's live limits."""

    def __init__(self, engine: AsyncLLM) -> None:
        self._engine, self._serving = engine, False
        self._applied: Any = None

    async def apply(self, config: Any) -> bool:
        """Apply a config, and return whether it is now in force.

        Serve stops a replica whose `reconfigure` raises, so this raises only during the start.
        """
        serving, self._serving = self._serving, True
        # Serve also reconfigures a replica whose rank changes, which must not undo `set_limits`.
        if repr(config) == repr(self._applied):
            return True
        startup = (await self._engine.stats())["limits"]["startup"]
        try:
            limits = checked_object("user_config", {} if config is None else config, list(startup))
            await self._engine.control("set_limits", **startup | limits)
        except RequestError as error:
            if not serving:
                raise ConfigError(f"user_config is refused: {error}") from None
            logger.error("user_config is refused, and the limits stay as they were: %s", error)
            return False
        self._applied = config
        return True


class Drain:
    """Lets a replica's requests finish when it is to stop, and ends those that take too long."""

    def __init__(self, engine: AsyncLLM, state: ServeState, busy: Callable[[], bool]) -> None:
        self._engine, self._state, self._busy = engine, state, busy
        self.was_asked = False  # whether `now` has been called
        self._following = asyncio.create_task(self._follow_serve())

    async def now(self, seconds: float) -> None:
        """Refuse new requests, give the others this long, and return when none is left."""
        self.was_asked = True
        self._engine.refuse(_STOPPING)
        await self._until_idle(seconds)
        self._engine.stop(_STOPPING)
        await self._until_idle(MARGIN_SECONDS / 2)

    async def finish(self) -> None:
        """Wait for the requests that a gateway sent. Serve waits only for those that it sent."""
        await self._until_idle(self._state.seconds_to_stop)

    async def _follow_serve(self) -> None:
        """Wait for Serve to drain this replica, and end its requests shortly before it is killed.

        No request is refused until then, since a proxy that has not heard of the drain would not
        retry.
        """
        while not self._state.is_stopping:
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(self._state.seconds_to_stop - MARGIN_SECONDS)
        self._engine.stop(_STOPPING)

    async def _until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._busy() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS / 5)


class Outage:
    """Answers in place of a model whose files have changed or gone, when it has no replica left.

    Serve holds requests, /health included, for as long as a deployment has no replica. So a replica
    that cannot start for this reason stays up without workers, and gives every caller the error.
    """

    def __init__(self, reason: str, replica_set: ReplicaSet, paths: list[Path]) -> None:
        """A change under one of `paths` makes it worth starting the model again."""
        self._reason, self._replica_set, self._paths = reason, replica_set, paths
        self._listing, self._retry_at = self._list_files(), time.monotonic() + _RETRY_SECONDS
        logger.error("the model cannot be served: %s", reason)

    @property
    def error(self) -> RequestError:
        return RequestError("engine_stopped", None, f"the model cannot be served: {self._reason}")

    async def should_end(self) -> bool:
        """Return whether to end the outage: it is time to retry, or another replica serves."""
        if time.monotonic() > self._retry_at:
            return True
        if await asyncio.to_thread(self._list_files) != self._listing:
            return True
        return await self._replica_set.any_accepting()

    def http_app(self, http_config: HttpConfig, model: str, counts: AnswerCounts) -> FastAPI:
        """Return an app that answers every route with the error."""
        app = new_app()
        add_middleware(app, http_config, model, counts)

        async def refuse(_: Request) -> Response:
            raise self.error

        app.add_route("/{path:path}", refuse, ["GET", "POST"])
        return app

    def _list_files(self) -> dict[Path, tuple[int, int]]:
        listing = {}
        for root in self._paths:
            for path in root, *root.glob("*"):
                with suppress(OSError):
                    found = os.stat(path)
                    listing[path] = found.st_size, found.st_ctime_ns
        return listing
