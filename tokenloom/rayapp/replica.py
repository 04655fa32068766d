"""A Serve replica: starts its scheduler and worker, and answers handle calls and HTTP."""

import asyncio
import gc
import tempfile
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.config import Config
from tokenloom.engine.intake import Intake
from tokenloom.engine.request import RequestLike, as_request
from tokenloom.engine.results import Result
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.rayapp import placement
from tokenloom.rayapp.client import SocketEngine
from tokenloom.rayapp.http.routes import build_http_app
from tokenloom.rayapp.sockets import SHORT_TMP


class Replica:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        # Ray ends both actors when this replica, their owner, ends.
        self._scheduler, self._worker = placement.start_scheduler(), placement.start_worker(config)
        checkpoint = await asyncio.to_thread(Checkpoint.open, config)
        with tempfile.TemporaryDirectory(prefix="tokenloom-", dir=SHORT_TMP) as folder:
            worker_path, scheduler_path = f"{folder}/worker", f"{folder}/scheduler"
            info, tokenizer = await asyncio.gather(
                self._worker.start.remote(checkpoint, worker_path),
                asyncio.to_thread(Tokenizer, checkpoint),
            )
            await self._scheduler.start.remote(
                info, config.prefix_cache, worker_path, scheduler_path
            )
            name, intake = (
                config.served_model_name or config.model,
                Intake(checkpoint, tokenizer, info),
            )
            self._engine = SocketEngine(name, tokenizer, intake)
            await asyncio.get_running_loop().create_unix_connection(
                lambda: self._engine, scheduler_path
            )
        gc.freeze()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_http_app(self._engine)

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

    async def stats(self) -> dict[str, Any]:
        return await self._engine.stats()

    async def check_health(self) -> None:
        if self._engine.failure is not None:
            raise RuntimeError(self._engine.failure.message)
