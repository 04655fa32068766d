"""`Replica`: the Serve deployment of one model, which answers handle calls and HTTP."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from tokenloom.engine.config import served_names
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.frontend.async_llm import WAITED
from tokenloom.engine.frontend.controls import CONTROL_CALLS, SLEEP, Lasts, Reach, adapter_topic
from tokenloom.engine.messages import Floats
from tokenloom.engine.request import Request, RequestLike
from tokenloom.engine.results import Result
from tokenloom.engine.scheduler.batching import BatchLimits
from tokenloom.engine.tenants import TENANT, Tenant
from tokenloom.rayapp.cluster.builds import as_deployed
from tokenloom.rayapp.cluster.changes import (
    WEIGHTS,
    Change,
    Changes,
    has_updated_weights,
    topics_on,
)
from tokenloom.rayapp.cluster.model_record import ModelFilesError, ModelRecord
from tokenloom.rayapp.cluster.placement import Placement
from tokenloom.rayapp.cluster.ray_internals import ServeState
from tokenloom.rayapp.cluster.registry import AdapterNames, Registry, ReplicaInfo
from tokenloom.rayapp.cluster.replica_set import ReplicaSet
from tokenloom.rayapp.config import DeploymentConfig, HttpConfig
from tokenloom.rayapp.http.app import build_http_app, build_model_app
from tokenloom.rayapp.http.directory import Directory
from tokenloom.rayapp.observability.answers import AnswerCounts
from tokenloom.rayapp.observability.metrics import RayMetrics
from tokenloom.rayapp.observability.request_log import flush_before_exit, show_requests
from tokenloom.rayapp.replica.actor_manager import ActorManager, model_files
from tokenloom.rayapp.replica.disaggregation import Export, Importer, announce_to, export
from tokenloom.rayapp.replica.handle_api import (
    FastLogits,
    PoolingMethods,
    addressed,
    as_tenant,
    with_control_calls,
)
from tokenloom.rayapp.replica.heap import collect_seldom, keep_trimmed
from tokenloom.rayapp.replica.internal_server import InternalServer
from tokenloom.rayapp.replica.lifecycle import Drain, LimitsConfig, Outage, TenantConfig
from tokenloom.rayapp.replica.watchdog import run_watchdog

_RECORD = "model_record"  # The registry's key for what the first replica read.


@with_control_calls
class Replica(PoolingMethods):
    """One replica of a model. It runs the front end, and owns a scheduler and its workers."""

    async def __init__(  # type: ignore[misc]
        self,
        config: DeploymentConfig,
        placement: Placement,
        http_config: HttpConfig | None,
        prefill: DeploymentHandle[Any] | None,
    ) -> None:
        """A replica without `http_config` is behind a gateway, which takes Serve's HTTP."""
        self._state, self._ready, self._used = ServeState(), False, False
        config = await as_deployed(config, self._state)
        self.model_name, *self.aliases = served_names(config.config)
        self._config, self.max_model_len = config, config.config.max_model_len
        self._importer: Importer | None = None
        self._outage: Outage | None = None
        self._answers = AnswerCounts()
        show_requests()
        self._http_config = http_config and http_config.at(
            await self._state.http_host(), self._state.has_route
        )
        self._tenant_config = TenantConfig(self._http_config)
        self.tenants = self._tenant_config.tenants
        self.directory, self._actors = Directory([self]), ActorManager(placement, config)
        context = serve.get_replica_context()
        self._app_name = context.app_name
        self._version = f"{config.build}-{self._state.code_version}"
        self._actor_name = str(ray.get_runtime_context().get_actor_name())
        self._registry = Registry.of(context.app_name, context.deployment)
        self._version_registry = self._registry.of_version(self._version)
        try:
            await self._start(elastic=http_config is None or config.autoscaling is not None)
        except ModelFilesError as error:
            self._actors.stop()
            self._outage = await self._start_outage(error)
            return
        engine = self._engine
        if prefill and (prefill_replicas := self._replica_set.prefill):
            self._importer = Importer(
                engine, self._actors, self._changes, config, prefill, prefill_replicas
            )
            engine.start_requests = self._importer.start
            await self._importer.open()
        background = RayMetrics(config.name).follow(self._stats), keep_trimmed(), run_watchdog()
        self._tasks = [asyncio.create_task(work) for work in background]
        collect_seldom()

    # What a handle calls. `with_control_calls` adds a method for each control call.

    async def generate(self, request: RequestLike | None = None, /, **fields: Any) -> Result:
        """Run a request, and return its whole result."""
        async with as_tenant(self.tenants, fields):
            call = await self._accept(request, fields)
            async with self._engine.run(await call.request(), False, from_handle=True) as results:
                return await call.result(await anext(results))

    async def stream(
        self, request: RequestLike | None = None, /, **fields: Any
    ) -> AsyncIterator[Result]:
        """Run a request, and yield results that hold only what is new."""
        async with as_tenant(self.tenants, fields):
            call = await self._accept(request, fields)
            async with self._engine.run(await call.request(), True, from_handle=True) as results:
                async for result in results:
                    yield await call.result(result)

    async def control(self, name: str, /, **arguments: Any) -> Any:
        """Run a control call on the replicas that its entry in `CONTROL_CALLS` says it reaches."""
        self._check_started()
        call = CONTROL_CALLS[name]
        if call.reach is not Reach.ONE:
            return await self._replica_set.call(name, arguments)
        if call.lasts is Lasts.NO:
            return await self._engine.control(name, **arguments)
        if self._config.serves and not call.prefill:
            message = f"call {name} on the model itself: its prefill replicas follow"
            raise RequestError("unsupported", None, message)
        self._used = True
        answer = await self._changes.make(name, arguments)
        # Prefill replicas adopt other changes with a prompt, but none comes during sleep.
        if call.topic and call.topic(arguments) == SLEEP and self._replica_set.prefill:
            await self._replica_set.prefill.call(name, arguments)
        return answer

    async def export(
        self, request: Request, build: str, changes: dict[str, Change], tenant: Tenant | None
    ) -> Export | None:
        """Compute a prompt for a decode replica, and say where its KV can be read.

        Return None to a replica of another deploy, which may have another model.
        """
        if build != self._config.build:
            return None
        await asyncio.shield(self._changes.adopt(changes))
        TENANT.set(tenant)
        return await export(request, self._engine, self._actors, self._info)

    async def wake(self) -> None:
        """Do nothing. If the model has no replica, this call makes Serve start one."""
        self._check_started()
        self._used = True

    # What Serve calls.

    def __serve_build_asgi_app__(self) -> FastAPI:
        if self._outage:
            return self._outage.http_app(
                self._http_config or HttpConfig(), self.model_name, self._answers
            )
        return build_http_app(self._engine, self._http_config, self.directory, self._answers)

    async def reconfigure(self, user_config: Any, rank: Any = None) -> None:
        """Apply `user_config` and, the first time, the lasting calls made before this replica.

        Because of the `rank` parameter, Serve calls this even when there is no `user_config`.
        """
        limits = await self._tenant_config.apply(user_config, BatchLimits._fields)
        if self._outage:
            return
        if limits is not None and await self._limits_config.apply(limits or None):
            await self._changes.note_user_config(limits or None)
        if not self._ready:
            await self._changes.catch_up()
            self._tasks.append(asyncio.create_task(self._changes.keep_up()))
            self._ready = True
            if decode := self._config.serves:
                await announce_to(Registry.of(self._app_name, decode))

    async def check_health(self) -> None:
        """Raise if Serve should replace this replica."""
        if self._outage:
            if await self._outage.should_end():
                raise RuntimeError(self._outage.error.message)
        elif self._engine.failure is not None and not self._drain.was_asked:
            raise RuntimeError(self._engine.failure.message)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Report the load for `cluster/autoscaling.py`, a few times in each look-back period."""
        if self._config.autoscaling is None:  # Serve's config file has its own autoscaling_config.
            return {}
        if self._outage:
            return {"in_use": 0.0}
        stats, requests = await self._engine.stats(), await self._engine.ask("request_stats")
        in_use = self._engine.was_used() or self._used or self._changes.under_way
        self._used = False
        states = {"in_use": float(in_use), "asleep": float(self._engine.input_processor.asleep)}
        return self._config.autoscaling.pressures(stats, requests) | states

    async def __del__(self) -> None:
        if hasattr(self, "_tasks"):  # Otherwise the replica never started.
            await self._drain.finish()
            with suppress(Exception):  # Ray may be stopping too.
                await self._replica_set.members.remove(self._info)
        await flush_before_exit()

    async def _start(self, elastic: bool) -> None:
        """Start the engine, and make sure that it has the weights of the model's other replicas."""
        registry = self._version_registry
        updated = await has_updated_weights(registry)
        first: ModelRecord | None = await registry.get(_RECORD)
        self._engine = engine = await self._actors.start(first, updated)
        self.max_model_len, self._limits_config = engine.max_model_len, LimitsConfig(engine)
        engine.client.usage.quotas = self.tenants.quotas
        self._server = InternalServer(self._answer, build_model_app(engine), self._accepting)
        self._drain = Drain(engine, self._state, self._busy)
        if first is None and not await registry.put_if_absent(_RECORD, self._actors.record):
            first = await registry.get(_RECORD)  # Another replica started at the same time.
        if first:
            changed = await topics_on(registry).names()
            reloaded = [name for name in first.adapters if adapter_topic(name) in changed]
            with model_files():
                self._actors.record.verify(first, updated, reloaded)
        await self._register(elastic)
        try:
            await self._changes.follow(WEIGHTS)
        except RequestError as error:
            await self._replica_set.members.remove(self._info)
            kind = ModelFilesError if error.field == "path" else ConfigError
            raise kind(f"the updated weights cannot be loaded: {error}") from None

    async def _register(self, elastic: bool) -> None:
        """Open the internal server, and list this replica in the registry."""
        id_ = serve.get_replica_context().replica_tag
        url = self._server.open(ray.util.get_node_ip_address())
        self._info = ReplicaInfo(
            id_, url, self._server.secret, self._actor_name, self._version, self.max_model_len
        )
        self._replica_set = ReplicaSet.of(
            self._app_name, self._config, elastic, (id_, self._answer)
        )
        self._changes = changes = Changes(
            self._engine,
            self._version_registry,
            self._replica_set,
            AdapterNames(self._config, self._registry),
            self._actors.record.fingerprints,
        )
        loop = asyncio.get_running_loop()

        def first_digest(name: str, digest: bytes) -> bytes:
            """Ask the registry, from the thread that reads the adapter."""
            asking = changes.first_digest(name, digest)
            return asyncio.run_coroutine_threadsafe(asking, loop).result()

        self._engine.input_processor.adapters.first_digest = first_digest
        await self._replica_set.members.add(self._info)

    async def _start_outage(self, error: ModelFilesError) -> Outage:
        """Keep this replica up to answer every request with the error about its model's files.

        Raise instead if the model has never run, or if other replicas serve it.
        """
        first: ModelRecord | None = await self._version_registry.get(_RECORD)
        if first is None or self._config.serves:
            raise ConfigError(str(error)) from None
        _, update = await topics_on(self._version_registry).last(WEIGHTS)
        files = update and update.files
        paths = [*first.paths, *([Path(files.arguments["path"])] if files else [])]
        replica_set = ReplicaSet.of(self._app_name, self._config)
        if await (outage := Outage(str(error), replica_set, paths)).should_end():
            raise ConfigError(str(error)) from None
        await replica_set.members.report_outage(self._actor_name, outage.error)
        return outage

    async def _accept(self, given: RequestLike | None, fields: dict[str, Any]) -> FastLogits:
        self._check_started()
        WAITED.set(fields.pop("_waited", 0.0))
        return FastLogits((await addressed(self.directory, given, fields))[1])

    async def _pool(self, name: str, texts: tuple[Any, ...], options: dict[str, Any]) -> Floats:
        self._check_started()
        self.directory.find(options.pop("model", None))
        prepare = getattr(self._engine.input_processor.pooling_for(name), name)
        call = await asyncio.to_thread(lambda: prepare(*texts, options))  # It may copy an array.
        return await self._engine.pool(call, from_handle=True)

    def _check_started(self) -> None:
        if self._outage:
            raise self._outage.error

    def _accepting(self) -> bool:
        return self._ready and not self._state.is_stopping and self._engine.failure is None

    def _busy(self) -> bool:
        return bool(self._engine.open_requests or self._server.open_requests)

    async def _stats(self) -> dict[str, Any]:
        """Return the engine's statistics and, unless a gateway counts them, the HTTP answers."""
        return await self._engine.stats() | (self._answers.stats() if self._http_config else {})

    async def _answer(self, name: str, arguments: dict[str, Any]) -> Any:
        """Answer a call on the internal server, which is for this replica alone."""
        match name:
            case "follow":
                return await self._changes.follow(**arguments)
            case "drain":
                await self._drain.now(**arguments)
                return await flush_before_exit()
            case "stats":
                return await self._stats()
            case "refresh_prefill":
                return await self._importer.refresh() if self._importer else None
            case "end_export":
                return await self._engine.ask(name, arguments["key"])
            case "load":
                available = self._accepting() and self._engine.has_workers.is_set()
                return self._engine.open_requests if available else None
        return await self._engine.control(name, **arguments)
