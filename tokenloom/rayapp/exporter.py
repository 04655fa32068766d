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


async def export(
    request: Request, engine: SocketEngine, crew: Crew, member: Member
) -> Export | None:
    """None if it has failed or was cancelled."""

    def hear(generation: Generation) -> None:
        if generation.done:
            generation.take()
            engine.count_open(-1)

    ticket = await asyncio.to_thread(engine.ticket, request, False, time.monotonic())
    job = ticket.job
    job.handover = Handover.EXPORT.value
    engine.start([ticket], hear)
    engine.count_open(1)
    try:
        found = await engine.ask("await_export", job.key)
    except BaseException:
        engine.cancel(ticket.request_id)
        raise
    if found is None:
        return None
    version, tables = found
    return Export(member, job.key, crew.workers, crew.tp, tables, version, job.sampling.adapter)


async def announce_to(decode: Board) -> None:
    """That a prefill replica is ready, which the decode replicas would see only a little later."""
    fleet = Fleet(Members(decode), elastic=True)
    async with fleet.session:
        await fleet.each("look", {})
