"""The gateway's Serve deployment."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from tokenloom.engine.errors import REPLICA_FAULTS, RequestError
from tokenloom.engine.messages import Floats
from tokenloom.engine.request import RequestLike
from tokenloom.engine.results import Result
from tokenloom.engine.tenants import TENANT
from tokenloom.rayapp.cluster.builds import as_deployed
from tokenloom.rayapp.cluster.ray_internals import ServeState
from tokenloom.rayapp.config import DeploymentConfig, HttpConfig
from tokenloom.rayapp.gateway.proxy import build_gateway_app
from tokenloom.rayapp.gateway.replica_pool import Losses, ReplicaPool
from tokenloom.rayapp.http.directory import Directory
from tokenloom.rayapp.observability.answers import AnswerCounts
from tokenloom.rayapp.observability.metrics import RayMetrics
from tokenloom.rayapp.observability.request_log import flush_before_exit, show_requests
from tokenloom.rayapp.replica.handle_api import (
    PoolingMethods,
    addressed,
    as_tenant,
    with_control_calls,
)
from tokenloom.rayapp.replica.heap import collect_seldom, keep_trimmed
from tokenloom.rayapp.replica.lifecycle import TenantConfig
from tokenloom.rayapp.replica.watchdog import run_watchdog


@with_control_calls
class Gateway(PoolingMethods):
    """Routes requests for several models, a model that scales to zero, or a prefix router."""

    async def __init__(  # type: ignore[misc]
        self, models: list[tuple[DeploymentConfig, DeploymentHandle[Any]]], http_config: HttpConfig
    ) -> None:
        state = ServeState()
        self._http_config = http_config.at(await state.http_host(), state.has_route)
        pools = []
        for given, handle in models:
            pools.append(pool := ReplicaPool(model := await as_deployed(given, state), handle))
            pool.is_closing = lambda: state.is_stopping
            await pool.replica_set.members.clear_old_versions(model.build)
        self._tenant_config = TenantConfig(self._http_config)
        self.tenants = self._tenant_config.tenants
        self.directory = Directory(pools)
        self._answers = AnswerCounts()
        background = RayMetrics().follow(self._stats), keep_trimmed(), run_watchdog()
        self._tasks = [asyncio.create_task(work) for work in background]
        show_requests()
        collect_seldom()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_gateway_app(self.directory, self._http_config, self._answers)

    async def reconfigure(self, user_config: Any, rank: Any = None) -> None:
        """Apply `user_config`. Because of `rank`, Serve calls this even when there is none."""
        await self._tenant_config.apply(user_config)

    async def __del__(self) -> None:
        await flush_before_exit()

    async def generate(self, request: RequestLike | None = None, /, **fields: Any) -> Result:
        """Run a request on a replica of its model, and on another if that one is lost."""
        arrival = time.monotonic()

        def call(handle: DeploymentHandle[Any]) -> Any:
            return handle.generate.remote(asked, **_passed_on(pool, arrival))

        async with as_tenant(self.tenants, fields):
            pool, asked = await addressed(self.directory, request, fields)
            result: Result = await _whole_answer(pool, vars(asked), arrival, call)
            return result

    async def stream(
        self, request: RequestLike | None = None, /, **fields: Any
    ) -> AsyncIterator[Result]:
        """Stream a request from a replica of its model. It fails if that one is lost."""
        arrival = time.monotonic()
        async with as_tenant(self.tenants, fields):
            pool, asked = await addressed(self.directory, request, fields)
            async with pool.lease(vars(asked), arrival) as replica:
                handle = pool.handle.options(stream=True, session_id=replica.info.id)
                response: Any = handle.stream.remote(asked, **_passed_on(pool, arrival))
                with _forwarded(pool, response):
                    async for result in response:
                        yield result

    async def _stats(self) -> dict[str, Any]:
        return self._answers.stats()

    async def _pool(self, name: str, texts: tuple[Any, ...], options: dict[str, Any]) -> Floats:
        pool = self.directory.find(options.pop("model", None))

        def call(handle: DeploymentHandle[Any]) -> Any:
            return handle.options(method_name=name).remote(*texts, **options, _tenant=TENANT.get())

        fields = {"timeout": options.get("timeout")}
        rows: Floats = await _whole_answer(pool, fields, time.monotonic(), call)
        return rows


def _passed_on(pool: ReplicaPool, arrival: float) -> dict[str, Any]:
    """Return what a replica must know of a handle call besides its request."""
    if (tenant := TENANT.get()) and tenant.models:  # It may have come by an adapter's name alone.
        tenant = replace(tenant, models=(*tenant.models, pool.model_name))
    return {"_waited": time.monotonic() - arrival, "_tenant": tenant}


async def _whole_answer(
    pool: ReplicaPool,
    fields: dict[str, Any],
    arrival: float,
    call: Callable[[DeploymentHandle[Any]], Any],
) -> Any:
    """Make a handle call on the replica that the router chooses, and on another if that is lost."""
    losses = Losses()
    while True:
        async with pool.lease(fields, arrival, losses=losses) as replica:
            response = call(pool.handle.options(session_id=replica.info.id))
            try:
                with _forwarded(pool, response):
                    answer = await response
                error = answer.error if isinstance(answer, Result) else None
                if not (error and error.code in REPLICA_FAULTS):
                    return answer
            except RequestError as raised:
                if (error := raised).code not in REPLICA_FAULTS:
                    raise
            losses.add(replica, error)


@contextmanager
def _forwarded(pool: ReplicaPool, response: Any) -> Iterator[None]:
    """Cancel a replica's response if the caller leaves or fails."""
    try:
        with pool.translate_errors():
            yield
    except BaseException:
        response.cancel()
        raise
