"""A worker behind a socket: one thread launches steps while another sends their results."""

import gc
import os
from concurrent.futures import Future

import psutil
import ray

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.frames import WorkerInfo
from tokenloom.rayapp import sockets
from tokenloom.rayapp.actor_threads import run_for_life


class WorkerActor:
    def __init__(self) -> None:
        self._started: Future[WorkerInfo] = Future()

    def start(self, checkpoint: Checkpoint, path: str) -> WorkerInfo:
        run_for_life("worker", lambda: self._serve(checkpoint, path))
        return self._started.result()

    def _serve(self, checkpoint: Checkpoint, path: str) -> None:
        try:
            import torch  # here, so that the replica that names this class need not load it

            from tokenloom.engine.worker.worker import Worker

            if checkpoint.config.device == "cpu":
                torch.set_num_threads(_cpu_threads())
            worker, listener = Worker(checkpoint, serving=True), sockets.listen(path)
        except Exception as error:
            self._started.set_exception(error)
            Future().result()  # stay, or Ray would report the exit in place of the error
            raise
        gc.freeze()
        self._started.set_result(worker.info)
        scheduler = sockets.accept(listener)

        def send_results() -> None:
            while True:
                scheduler.send(worker.collect())

        run_for_life("worker results", send_results)
        while True:
            for step in scheduler.read():
                worker.launch(step)


def _cpu_threads() -> int:
    """The node's cores: Ray would allow one thread, for the fraction of a CPU that is reserved."""
    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(1, min(int(node["Resources"].get("CPU", 1)), cores))
