"""A Serve replica: starts its scheduler and workers, and answers handle calls and HTTP."""

import asyncio
import gc
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import Any

import ray
from fastapi import FastAPI

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.controls import CALLS
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.frames import WorkerInfo
from tokenloom.engine.intake import Intake
from tokenloom.engine.request import RequestLike, as_request
from tokenloom.engine.results import Result
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.parallel.sockets import Address
from tokenloom.rayapp.client import SocketEngine
from tokenloom.rayapp.deliveries import Deliveries
from tokenloom.rayapp.folders import SHORT_TMP
from tokenloom.rayapp.http.routes import build_http_app
from tokenloom.rayapp.placement import Layout
from tokenloom.rayapp.ray_metrics import RayMetrics
from tokenloom.rayapp.replica_log import show_requests
from tokenloom.rayapp.user_config import UserConfig


class Replica:
    async def __init__(self, layout: Layout, admin_digest: bytes | None) -> None:  # type: ignore[misc]
        config, self._admin_digest = layout.config, admin_digest
        # Ray ends these actors when this replica, their owner, ends.
        self._scheduler = layout.start_scheduler()
        self._workers = [layout.start_worker(rank) for rank in range(config.world_size)]
        checkpoint = await asyncio.to_thread(Checkpoint.open, config)
        with tempfile.TemporaryDirectory(prefix="tokenloom-", dir=SHORT_TMP) as folder:
            (info, workers), tokenizer = await asyncio.gather(
                self._start_workers(folder), asyncio.to_thread(Tokenizer, checkpoint)
            )
            path = f"{folder}/scheduler"
            await self._scheduler.start.remote(info, config, workers, path)
            name = config.served_model_name or config.model
            intake = Intake(checkpoint, tokenizer, info)
            self._engine = SocketEngine(name, tokenizer, intake, Deliveries(self._workers))
            await asyncio.get_running_loop().create_unix_connection(lambda: self._engine, path)
        try:
            await self._engine.ask("pin_prefixes", intake.prefix_jobs())
        except RequestError as error:
            raise ConfigError(str(error)) from None
        await asyncio.to_thread(self._engine.controls.open_adapters)
        self._user_config = UserConfig(self._engine)
        self._metrics = asyncio.create_task(RayMetrics(name).follow(self._engine))
        show_requests()
        gc.freeze()

    async def _start_workers(self, folder: str) -> tuple[WorkerInfo, list[Address]]:
        seats = await asyncio.gather(*(worker.seat.remote() for worker in self._workers))
        here = ray.get_runtime_context().get_node_id()
        started = await asyncio.gather(
            *(
                worker.start.remote(seats, f"{folder}/{rank}" if seats[rank].node == here else None)
                for rank, worker in enumerate(self._workers)
            )
        )
        return started[0][0], [address for _, address in started]

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_http_app(self._engine, self._admin_digest)

    async def generate(self, request: RequestLike | None = None, /, **fields: Any) -> Result:
        async with self._engine.run(as_request(request, fields), streamed=False) as results:
            return await anext(results)

    async def stream(
        self, request: RequestLike | None = None, /, **fields: Any
    ) -> AsyncIterator[Result]:
        async with self._engine.run(as_request(request, fields), streamed=True) as results:
            async for result in results:
                yield result

    async def cancel(self, request_id: str) -> bool:
        return self._engine.cancel(request_id)

    async def reconfigure(self, user_config: Any, rank: Any = None) -> None:
        """Only with a `rank` parameter does Serve also call this when there is no `user_config`."""
        await self._user_config.apply(user_config)

    async def check_health(self) -> None:
        if self._engine.failure is not None:
            raise RuntimeError(self._engine.failure.message)


def _handle_method(name: str) -> Callable[..., Any]:
    async def method(replica: Replica, /, *arguments: Any, **keywords: Any) -> Any:
        return await replica._engine.controls.call(name, *arguments, **keywords)

    method.__name__ = name
    return method


for _name in CALLS:
    setattr(Replica, _name, _handle_method(_name))
