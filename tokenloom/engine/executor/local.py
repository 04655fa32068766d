"""`ThreadTransport`: runs the scheduler and the worker on a thread of the caller's process."""

import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from tokenloom.engine.config import world_size
from tokenloom.engine.core import EngineCore, PoolingCore
from tokenloom.engine.frontend.client import EngineClient
from tokenloom.engine.frontend.input_processor import InputProcessor
from tokenloom.engine.messages import Command, EngineOutputs, WorkerInfo
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.payloads import PayloadSender, PayloadStore, WorkerPayload
from tokenloom.engine.plugins import build_worker
from tokenloom.engine.text.tokenizer import Tokenizer
from tokenloom.engine.worker.memory import uses_gpu
from tokenloom.engine.worker.worker import release_memory

logger = logging.getLogger(__name__)
T = TypeVar("T")


class ThreadTransport:
    """The `Transport` of `LLM`. It starts the engine's thread, and builds `client` meanwhile.

    To the scheduler's loop on that thread, it is the link to the front end: `receive` and `send`.
    """

    _payloads: PayloadStore  # of the worker in this process

    def __init__(self, checkpoint: Checkpoint) -> None:
        uses_gpu(checkpoint.config)  # This refuses an unusable GPU before a long download.
        checkpoint.weight_files()  # Download on this thread, where Ctrl-C can stop it.
        self.lock = threading.RLock()  # It guards the client and the states of its requests.
        self._inbox: SimpleQueue[Any] = SimpleQueue()  # It takes lists of commands; None closes.
        self._aborting = False  # The caller is failing, so closing waits for no other rank.
        self._started: Future[WorkerInfo] = Future()
        self._client_built: Future[bool] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(checkpoint,), name="tokenloom-engine", daemon=True
        )
        self._thread.start()
        try:
            tokenizer = Tokenizer(checkpoint)  # It loads while the worker does.
            input_processor = InputProcessor(checkpoint, tokenizer, self._started.result())
            self.client = EngineClient(tokenizer, input_processor, self)
            self._sender = PayloadSender(self._payloads.remove)
        except KeyboardInterrupt:
            self._client_built.set_result(False)
            self._aborting = True
            self._inbox.put(None)  # The thread ends by itself, once it has loaded the model.
            raise
        except Exception:
            self._client_built.set_result(False)
            self.close(failing=True)
            raise
        self._client_built.set_result(True)
        try:
            self.client.open_adapters(mirrored=world_size(checkpoint.config) > 1)
        except BaseException:
            self.close(failing=True)
            raise

    def submit(self, commands: list[Command]) -> None:
        self._inbox.put(commands)

    def add_payload(self, payload: WorkerPayload) -> int:
        number, copy = self._sender.register(payload)
        self._store_payload(number, copy)
        self._sender.mark_delivered(number, payload)
        return number

    def run_exclusively(self, work: Callable[[], T]) -> T:
        with self.lock:
            return work()

    @contextmanager
    def admitting(self) -> Iterator[EngineClient]:
        """Lock the client for one call of its `start`.

        Under torchrun, the ranks first agree on the count of live sequences, so that all of them
        accept or refuse the same requests.
        """
        live = self._agreed_live()
        with self.lock:
            self.client.agreed_live = live
            yield self.client

    def close(self, failing: bool = False) -> None:
        """Stop the engine's thread and wait for it. `failing` says that the caller has raised."""
        self._aborting |= failing or hasattr(sys, "last_value")  # Python exits on an exception.
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def receive(self, timeout: float | None) -> list[Command] | None:
        """Return the commands that have come, or None once the transport is closed."""
        commands: list[Command] = []
        try:
            while (more := self._inbox.get(timeout != 0 and not commands, timeout)) is not None:
                commands += more
        except Empty:
            return commands
        if commands:  # They came before the close, and other ranks may be waiting for them.
            self._inbox.put(None)
        return commands or None

    def send(self, outputs: EngineOutputs) -> None:
        """Hand the scheduler's outputs to the client."""
        with self.lock:
            self.client.dispatch(outputs)

    def _agreed_live(self) -> int | None:
        """Return the count of live sequences that all ranks must use, or None for a single rank."""
        return None

    def _store_payload(self, number: int, payload: WorkerPayload) -> None:
        self._payloads.add(number, payload)

    def _run(self, checkpoint: Checkpoint) -> None:
        reason = None
        try:
            self._serve(checkpoint)
        except BaseException as error:
            if not self._started.done():
                self._started.set_exception(error)
                return
            expected = isinstance(error, ConnectionError)  # It names the rank that has gone.
            reason = str(error) if expected else f"the engine failed: {error!r}"
            logger.error("%s", reason, exc_info=not expected)
        if self._client_built.result():
            with self.lock:
                self.client.fail(reason or "the engine was closed")
            self.client.input_processor.adapters.close()
        gc.unfreeze()
        self._release(failed=reason is not None)

    def _release(self, failed: bool) -> None:
        release_memory()

    def _serve(self, checkpoint: Checkpoint) -> None:
        with closing(build_worker(checkpoint)) as worker:
            core: EngineCore | PoolingCore = (
                PoolingCore(worker.info, worker)
                if checkpoint.pooling
                else EngineCore(worker.info, checkpoint.config, worker)
            )
            self._payloads = worker.payloads
            self._started.set_result(worker.info)
            core.run(self)
