"""The scheduler, between a socket to its replica and a socket to its worker."""

import gc
import select
from collections import deque

from tokenloom.engine.frames import Command, Step, StepResult, Updates, WorkerInfo
from tokenloom.engine.loop import run_loop
from tokenloom.engine.scheduling.scheduler import Scheduler
from tokenloom.parallel.channel import Channel
from tokenloom.rayapp import sockets
from tokenloom.rayapp.actor_threads import run_for_life


class SchedulerActor:
    def start(self, info: WorkerInfo, prefix_cache: bool, worker_path: str, path: str) -> None:
        worker, listener = sockets.connect(worker_path), sockets.listen(path)
        scheduler = Scheduler(info, prefix_cache)
        gc.freeze()  # a full collection of all that was imported would stall every stream

        def loop() -> None:
            links = _Links(sockets.accept(listener), worker)
            run_loop(scheduler, door=links, executor=links)

        run_for_life("scheduler", loop)


class _Links:
    def __init__(self, replica: Channel, worker: Channel) -> None:
        self._replica, self._worker = replica, worker
        self._results: deque[StepResult] = deque()
        self._poll = select.poll()
        for channel in replica, worker:  # the worker's too, to notice at once if it dies idle
            self._poll.register(channel, select.POLLIN)

    def receive(self, timeout: float | None) -> list[Command]:
        commands: list[Command] = []
        for descriptor, _ in self._poll.poll(None if timeout is None else timeout * 1000):
            if descriptor == self._worker.fileno():
                self._results += self._worker.read()
            else:
                commands = self._replica.read()
        return commands

    def send(self, updates: Updates) -> None:
        self._replica.send(updates)

    def launch(self, step: Step) -> None:
        self._worker.send(step)

    def collect(self) -> StepResult:
        while not self._results:
            self._results += self._worker.read()
        return self._results.popleft()
