"""Starts a replica's scheduler and workers, replaces lost workers, and watches the scheduler."""

import asyncio
import tempfile
import time
from dataclasses import replace
from typing import Any

import ray

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.config import CACHE_SIZES, checked_config
from tokenloom.engine.errors import ConfigError, RequestError
from tokenloom.engine.frames import WorkerInfo
from tokenloom.engine.intake import Intake
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.parallel.sockets import Address
from tokenloom.rayapp.client import SocketEngine
from tokenloom.rayapp.deliveries import Deliveries
from tokenloom.rayapp.folders import SHORT_TMP
from tokenloom.rayapp.placement import Layout
from tokenloom.rayapp.plan import ModelPlan

_PULSE_SECONDS = 1.0


class Crew:
    """Ray ends these actors when the replica, their owner, ends."""

    def __init__(self, layout: Layout, plan: ModelPlan) -> None:
        self._layout, self._plan, self.tp = layout, plan, plan.config.tp
        self._scheduler, self.workers = layout.start_scheduler(), layout.start_workers()

    async def start(self) -> SocketEngine:
        """Returns once the engine can serve."""
        config, began = self._layout.config, time.monotonic()
        checkpoint = await asyncio.to_thread(Checkpoint.open, config)
        self._plan.check(checkpoint)
        with _socket_folder() as folder:
            (info, workers), tokenizer = await asyncio.gather(
                _start_workers(self.workers, folder), asyncio.to_thread(Tokenizer, checkpoint)
            )
            path = f"{folder}/scheduler"
            await self._scheduler.start.remote(info, config, workers, path)
            name = config.served_model_name or config.model
            intake, self._deliveries = Intake(checkpoint, tokenizer, info), Deliveries(self.workers)
            engine = SocketEngine(name, tokenizer, intake, self._deliveries)
            await asyncio.get_running_loop().create_unix_connection(lambda: engine, path)
        patience = 60 + 3 * (time.monotonic() - began)
        duties = self._replace_losses(engine, patience), self._watch(engine)
        self._tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            await engine.ask("pin_prefixes", intake.prefix_jobs())
        except RequestError as error:
            raise ConfigError(str(error)) from None
        await asyncio.to_thread(engine.controls.open_adapters)
        return engine

    async def _replace_losses(self, engine: SocketEngine, patience: float) -> None:
        info = engine.intake.info
        # The scheduler goes on counting in the blocks that the first workers had room for.
        size = dict.fromkeys(CACHE_SIZES) | {"kv_cache_tokens": info.blocks * info.block_size}
        layout = replace(self._layout, config=checked_config(self._layout.config, **size))
        try:
            while True:
                await self._scheduler.next_loss.remote()
                engine.has_workers.clear()
                self._dismiss()
                self.workers = layout.start_workers()
                with _socket_folder() as folder:
                    found = await self._restart(folder, patience)
                    await self._scheduler.replace.remote(found)
                if not isinstance(found, str):
                    engine.has_workers.set()
        except ray.exceptions.RayActorError:  # the scheduler has stopped, and so has the engine
            self._dismiss()
            self._deliveries.move_to([])
            engine.has_workers.set()  # those that wait get its error

    async def _restart(self, folder: str, patience: float) -> list[Address] | str:
        """The new workers' addresses, or why there are none."""
        try:
            async with asyncio.timeout(patience):
                _, addresses = await _start_workers(self.workers, folder)
                await asyncio.gather(*self._deliveries.move_to(self.workers))
        except TimeoutError:
            return f"they were not ready after {patience:.0f} s"
        except ray.exceptions.RayError as error:
            return ascii(getattr(error, "cause", None) or error)[:300]
        return addresses

    def _dismiss(self) -> None:
        for worker in self.workers:
            ray.kill(worker)

    async def _watch(self, engine: SocketEngine) -> None:
        """It counts its own turns, so a pause of the whole machine is not taken for a stall."""
        info, quiet = engine.intake.info, 0.0
        asking = asyncio.ensure_future(self._scheduler.silence.remote())
        while quiet < info.step_timeout + info.silence_timeout:
            await asyncio.sleep(_PULSE_SECONDS)
            quiet += _PULSE_SECONDS
            if asking.done():
                if asking.exception():
                    return
                quiet = min(quiet, asking.result())
                asking = asyncio.ensure_future(self._scheduler.silence.remote())
        engine.stop(f"the replica's scheduler has stalled for {quiet:.0f} s")
        ray.kill(self._scheduler)


def _socket_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tokenloom-", dir=SHORT_TMP)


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
