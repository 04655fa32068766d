"""A prefill replica's side: computes a prompt, and says where its KV can be read."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from tokenloom.engine.frames import Handover
from tokenloom.engine.generation import Generation
from tokenloom.engine.request import Request
from tokenloom.rayapp.board import Board, Member, Members
from tokenloom.rayapp.client import SocketEngine
from tokenloom.rayapp.crew import Crew
from tokenloom.rayapp.fleet import Fleet


@dataclass(frozen=True)
class Export:
    member: Member  # whose `end_export` frees it, by the key
    key: int
    workers: list[Any]
    tp: int
    tables: list[list[int]]
    weights_version: int
    adapter: bytes | None


class Exporter:
    def __init__(self, engine: SocketEngine, crew: Crew, member: Member, tp: int) -> None:
        self._engine, self._crew, self._member, self._tp = engine, crew, member, tp

    async def export(self, request: Request) -> Export | None:
        """None if it has failed or was cancelled."""
        engine = self._engine
        ticket = await asyncio.to_thread(engine.ticket, request, False, time.monotonic())
        job = ticket.job
        job.handover = Handover.EXPORT.value
        engine.start([ticket], self._hear)
        engine.count_open(1)
        try:
            found = await engine.ask("await_export", job.key)
        except BaseException:
            engine.cancel(ticket.request_id)
            raise
        if found is None:
            return None
        version, tables = found
        workers, adapter = self._crew.workers, job.sampling.adapter
        return Export(self._member, job.key, workers, self._tp, tables, version, adapter)

    def _hear(self, generation: Generation) -> None:
        if generation.done:
            generation.take()
            self._engine.count_open(-1)


async def announce_to(decode: Board) -> None:
    """That a prefill replica is ready, which the decode replicas would see only a little later."""
    fleet = Fleet(Members(decode), elastic=True)
    async with fleet.session:
        await fleet.each("look", {})
