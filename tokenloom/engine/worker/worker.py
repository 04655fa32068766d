"""A model on one device: brings it up, then runs the steps that it is sent."""

import gc
import logging
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue

import torch

from tokenloom.engine.checkpoint import Checkpoint
from tokenloom.engine.errors import ConfigError
from tokenloom.engine.frames import Step, StepResult, WorkerInfo
from tokenloom.engine.models.decoder import HEAD, Decoder
from tokenloom.engine.models.loader import StoredWeights
from tokenloom.engine.worker import warmup
from tokenloom.engine.worker.limits import Limits, settle_limits
from tokenloom.engine.worker.memory import Memory
from tokenloom.engine.worker.runner import Launched, Runner
from tokenloom.kernels import kernels_for
from tokenloom.parallel.layers import Weights
from tokenloom.parallel.shards import Alone

logger = logging.getLogger(__name__)


class Worker:
    """Create it and launch its steps on one thread: torch keeps its stream by thread."""

    def __init__(self, checkpoint: Checkpoint, serving: bool = False) -> None:
        self._launched: SimpleQueue[Launched] = SimpleQueue()
        self._seconds: dict[str, float] = {}
        limits = settle_limits(checkpoint.config, checkpoint.spec, serving)
        try:
            self.info = self._start(checkpoint, limits)
        except torch.OutOfMemoryError as error:
            reason = ". ".join(str(error).split(". ")[:3])
            raise ConfigError(f"the model does not fit on the GPU: {reason}") from None

    @torch.inference_mode()
    def launch(self, step: Step) -> None:
        self._launched.put(self.runner.launch(step))

    def collect(self) -> StepResult:
        """The oldest step's result. Another thread may wait here, even before its launch."""
        return self._launched.get().result()

    def _start(self, checkpoint: Checkpoint, limits: Limits) -> WorkerInfo:
        gpu, spec = limits.device.type == "cuda", checkpoint.spec
        with self._phase("fetch weights"):
            stored = StoredWeights(checkpoint.weight_files(), spec.names)
        with self._phase("load weights and compile kernels"):
            if gpu:
                torch.cuda.set_stream(torch.cuda.Stream(limits.device))  # graphs need their own
            memory = Memory(limits.device)
            weight_bytes = self._load(checkpoint, stored, limits)
        runner = self.runner
        with self._phase("size the KV cache"):
            if gpu:
                torch.cuda.empty_cache()
                warmup.rehearse(runner, limits)
            blocks = memory.kv_blocks(checkpoint.config, limits.block_size, runner.kv.block_bytes)
            runner.kv.allocate(blocks)
        sizes = {"weight_bytes": weight_bytes, "kv_bytes": blocks * runner.kv.block_bytes}
        if gpu:
            with self._phase("capture graphs"):
                warmup.capture_graphs(runner, limits)
                torch.cuda.synchronize()
            sizes["other_bytes"] = memory.used() - sum(sizes.values())
        return WorkerInfo(
            device=torch.cuda.get_device_name() if gpu else "CPU",
            dtype=str(limits.dtype).removeprefix("torch."),
            vocab_size=spec.vocab_size,
            max_model_len=limits.max_model_len,
            max_batch_size=limits.max_batch_size,
            max_num_tokens=limits.max_num_tokens,
            block_size=limits.block_size,
            blocks=blocks,
            windows=runner.kv.windows,
            steps_in_flight=2 if gpu else 1,  # a CPU cannot plan one step while it runs another
            memory=sizes,
            start_seconds=self._seconds,
        )

    def _load(self, checkpoint: Checkpoint, stored: StoredWeights, limits: Limits) -> int:
        spec = checkpoint.spec
        spec = replace(spec, tied=spec.tied and stored.ties(f"{spec.names.embedding}.weight", HEAD))
        kernels = kernels_for(limits.device, spec.vocab_size)
        weights = Weights(limits.device, limits.dtype, spec.names.transposed_linears)
        model = Decoder(spec, kernels, weights, Alone(), limits.max_model_len)
        stored.check(weights)
        self.runner = Runner(model, spec, kernels, limits)
        if limits.device.type != "cuda":
            stored.load(weights)
        else:
            torch.cuda.synchronize()  # other streams now write to memory that this one has reused
            with ThreadPoolExecutor(1) as background:
                loading = background.submit(stored.load, weights)
                with kernels.compiling():
                    warmup.rehearse(self.runner, limits)
                    warmup.visit_graph_shapes(self.runner)
                loading.result()
            torch.cuda.synchronize()
        return sum(parameter.nbytes for _, parameter in weights.pieces)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        logger.info("%s", name)
        started = time.monotonic()
        yield
        self._seconds[name] = round(time.monotonic() - started, 2)


def release_memory() -> None:
    """Give back what a worker held, once nothing refers to it."""
    if not sys.is_finalizing() and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
