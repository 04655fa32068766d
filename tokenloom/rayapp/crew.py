"""Starts a replica's scheduler and workers, and connects its front end to them."""

import asyncio
import tempfile
from typing import Any

import ray

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.frames import WorkerInfo
from tokenloom.engine.intake import Intake
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.parallel.sockets import Address
from tokenloom.rayapp.client import SocketEngine
from tokenloom.rayapp.deliveries import Deliveries
from tokenloom.rayapp.folders import SHORT_TMP
from tokenloom.rayapp.placement import Layout


class Crew:
    """Ray ends these actors when the replica, their owner, ends or drops this object."""

    def __init__(self, layout: Layout) -> None:
        self._config = layout.config
        self._scheduler = layout.start_scheduler()
        self._workers = [layout.start_worker(rank) for rank in range(layout.config.world_size)]

    async def start(self) -> SocketEngine:
        """Returns once the engine can serve."""
        config = self._config
        checkpoint = await asyncio.to_thread(Checkpoint.open, config)
        with tempfile.TemporaryDirectory(prefix="tokenloom-", dir=SHORT_TMP) as folder:
            (info, workers), tokenizer = await asyncio.gather(
                _start_workers(self._workers, folder), asyncio.to_thread(Tokenizer, checkpoint)
            )
            path = f"{folder}/scheduler"
            await self._scheduler.start.remote(info, config, workers, path)
            name = config.served_model_name or config.model
            intake = Intake(checkpoint, tokenizer, info)
            engine = SocketEngine(name, tokenizer, intake, Deliveries(self._workers))
            await asyncio.get_running_loop().create_unix_connection(lambda: engine, path)
        try:
            await engine.ask("pin_prefixes", intake.prefix_jobs())
        except RequestError as error:
            raise ConfigError(str(error)) from None
        await asyncio.to_thread(engine.controls.open_adapters)
        return engine


async def _start_workers(workers: list[Any], folder: str) -> tuple[WorkerInfo, list[Address]]:
    seats = await asyncio.gather(*(worker.seat.remote() for worker in workers))
    here = ray.get_runtime_context().get_node_id()
    started = await asyncio.gather(
        *(
            worker.start.remote(seats, f"{folder}/{rank}" if seats[rank].node == here else None)
            for rank, worker in enumerate(workers)
        )
    )
    return started[0][0], [address for _, address in started]
