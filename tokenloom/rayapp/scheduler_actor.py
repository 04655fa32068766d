"""The scheduler, between a socket to its replica and one to each worker."""

import gc

from tokenloom.engine.config import Config
from tokenloom.engine.frames import CODEC, Command, Updates, WorkerInfo
from tokenloom.engine.loop import run_loop
from tokenloom.engine.ranks.executor import RankError, Ranks
from tokenloom.engine.scheduling.scheduler import Scheduler
from tokenloom.parallel.channel import Channel
from tokenloom.parallel.sockets import Address, Listener
from tokenloom.rayapp.actor_threads import run_for_life


class SchedulerActor:
    def start(self, info: WorkerInfo, config: Config, workers: list[Address], path: str) -> None:
        ranks, listener = Ranks(workers, info), Listener.at_path(path)
        scheduler = Scheduler(info, config)
        gc.freeze()  # a full collection of all that was imported would stall every stream

        def loop() -> None:
            door = _Door(Channel(listener.accept(), CODEC), ranks)
            try:
                run_loop(scheduler, door, ranks)
            except RankError as error:
                door.send(Updates([], [], [], [], [], str(error)))
                raise

        run_for_life("scheduler", loop)


class _Door:
    def __init__(self, replica: Channel, ranks: Ranks) -> None:
        self._replica, self._ranks = replica, ranks

    def receive(self, timeout: float | None) -> list[Command]:
        return self._replica.read() if self._ranks.watch(self._replica, timeout) else []

    def send(self, updates: Updates) -> None:
        self._replica.send(updates)
