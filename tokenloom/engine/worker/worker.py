"""A worker: loads one rank's share of a model onto its device, warms it up, and runs its steps."""

import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from tokenloom.engine.config import Speculation, speculation_of
from tokenloom.engine.errors import ConfigError
from tokenloom.engine.messages import (
    DraftBatch,
    Ints,
    NewSequence,
    SamplingParams,
    SchedulerOutput,
    StepOutput,
    WorkerInfo,
)
from tokenloom.engine.models.checkpoint import Checkpoint
from tokenloom.engine.models.loading.file_updater import WeightUpdater
from tokenloom.engine.models.loading.loader import ModelLoader
from tokenloom.engine.models.loading.tensor_updater import TensorUpdater
from tokenloom.engine.models.model import CheckedModel
from tokenloom.engine.payloads import PayloadStore
from tokenloom.engine.worker.hooks import Plugins, WorkerContext
from tokenloom.engine.worker.kv_transfer import KVConnector
from tokenloom.engine.worker.memory import Limits, MemoryProfiler, resolve_limits, select_gpu
from tokenloom.engine.worker.model_runner import LaunchedStep, ModelRunner
from tokenloom.engine.worker.sleep import Sleeper
from tokenloom.engine.worker.state_memory import state_bytes
from tokenloom.kernels import kernels_for
from tokenloom.kernels.interface import Kernels
from tokenloom.kernels.transfer import set_thread_device
from tokenloom.parallel.process_groups import PeerError, Rendezvous

logger = logging.getLogger(__name__)
_SILENCE_SECONDS = 10
_CPU_STEP_SECONDS = 300
# The step timeout, as a multiple of warm-up's largest step, which attends to short contexts only.
_STEP_TIMEOUT_FACTOR = 20
_HEAD_ROWS = [1, 8, 16, 32, 64, 128, 192, 256]  # one batch size for each kernel of the output head


class Worker:
    """One rank of a model. `plugins.build_worker` creates it with all features.

    Create it and launch its steps on one thread, since torch keeps its device and stream by thread.
    `serving` picks default limits that suit streamed replies. `rendezvous` links it to the other
    ranks, if there are any, and `gpu` is the index of its device.
    """

    payloads: PayloadStore
    kv_connector: KVConnector

    def __init__(
        self,
        checkpoint: Checkpoint,
        build_plugins: Callable[[WorkerContext], Plugins],
        serving: bool = False,
        rendezvous: Rendezvous | None = None,
        gpu: int | None = None,
    ) -> None:
        self._rendezvous = rendezvous = rendezvous or Rendezvous.alone()
        self.world, self._build_plugins = rendezvous.world, build_plugins
        self._launched: SimpleQueue[LaunchedStep | None] = SimpleQueue()
        self._seconds: dict[str, float] = {}
        try:
            if gpu is not None:
                select_gpu(checkpoint.config, gpu)
            limits = resolve_limits(checkpoint.config, checkpoint.spec, serving)
            self._device = limits.device
            self.info = self._start(checkpoint, limits)
        except PeerError as error:
            raise ConfigError(str(error)) from None
        except Exception as error:
            rendezvous.leave(error)
            if isinstance(error, torch.OutOfMemoryError):
                reason = ". ".join(str(error).split(". ")[:3])
                raise ConfigError(f"the model does not fit on the GPU: {reason}") from None
            raise

    @torch.inference_mode()
    def launch(self, step: SchedulerOutput) -> None:
        """Queue a step on the device, without waiting for it."""
        launched = self.runner.launch(step)
        if self.world.reports:
            self._launched.put(launched)

    def adopt_thread(self) -> None:
        """Put the calling thread on this worker's GPU, so that it may collect results."""
        set_thread_device(self._device)

    def collect(self) -> StepOutput:
        """Wait for the oldest launched step, and return its output."""
        result = self.collect_unless_closed()
        assert result is not None
        return result

    def collect_unless_closed(self) -> StepOutput | None:
        """Like `collect`, but return None once the worker is closed.

        Another thread may wait here, even before the step is launched.
        """
        launched = self._launched.get()
        return launched.result() if launched else None

    @torch.inference_mode()
    def call(self, name: str, *arguments: Any) -> list[Any]:
        """Make a control call, on the step thread. Return a list of just this rank's answer."""
        profiler, updater = self.runner.profiler, self._updater
        calls: dict[str, Callable[..., Any]] = {
            "check_weights": updater.check,
            "stage_weights": updater.stage,
            "discard_weights": updater.discard,
            "load_weights": self._load_weights,
            "check_tensors": self._tensors.check,
            "write_tensors": self._tensors.write,
            "end_tensors": self._end_tensors,
            "discard_tensors": self._tensors.discard,
            "expect_kv": self.kv_connector.expect,
            "capture": profiler.capture,
            "set_profiling": profiler.set_profiling,
            "profile": profiler.profile,
            **self._sleeper.calls,
            **self.runner.plugins.calls,
        }
        return [calls[name](*arguments)]

    def close(self) -> None:
        """Free the KV cache and the graphs, and leave the process groups.

        The worker cannot be used again. Its weights are freed as soon as nothing refers to it,
        without waiting for a garbage collection.
        """
        self._launched.put(None)
        del self._sleeper
        self.runner.close()
        self._rendezvous.groups.close()
        self.runner.kv.close()  # last: it may wait for the device, which a collective could block

    def _load_weights(self) -> None:
        self._updater.load()
        self._tensors.on_files_loaded()
        self._on_weights_updated()

    def _end_tensors(self, completed: bool) -> tuple[list[str], bool]:
        missing, replaced_all = self._tensors.end(completed)
        if completed and not missing:
            self._on_weights_updated()
        return missing, replaced_all

    def _on_weights_updated(self) -> None:
        for component in self.runner.plugins.components:
            component.on_weights_updated()

    def _start(self, checkpoint: Checkpoint, limits: Limits) -> WorkerInfo:
        """Load the weights, size the KV cache and capture the graphs, in step with all ranks."""
        config, spec, gather = checkpoint.config, checkpoint.spec, self._rendezvous.gather
        gpu = limits.device.type == "cuda"
        device = torch.cuda.get_device_name() if gpu else "CPU"
        with self._phase("fetch weights"):
            loader = ModelLoader(checkpoint, limits.device, limits.dtype)
            self._check_alike(gather((device, repr(replace(limits, device=None)))))  # type: ignore[arg-type]
            if len(revisions := set(gather(checkpoint.revision))) > 1:
                raise ConfigError(
                    f"the ranks found different commits of {config.model!r}, "
                    f"{sorted(map(str, revisions))}: set revision to one of them"
                )
        with self._phase("load weights and compile kernels"):
            if gpu:
                torch.cuda.set_stream(torch.cuda.Stream(limits.device))  # graphs need their own
            memory = MemoryProfiler(limits.device)
            self._rendezvous.connect(limits.device, ordered=config.deterministic)
            limits, weight_bytes = self._load(checkpoint, loader, limits, memory)
        if isinstance(model := self.runner.model, CheckedModel):
            with self._phase("check the model"):
                gather(None)
                _check_model(model, self.runner, limits)
        runner, drafter, drafting = self.runner, self.runner.drafter, speculation_of(config)
        block_bytes = runner.kv.block_bytes
        with self._phase("size the KV cache"):
            step_seconds, step_bytes = None, 0
            host_blocks = min(gather(memory.host_blocks(config, block_bytes)))
            if host_blocks:
                runner.kv.add_host_cache(host_blocks)
            if gpu:
                gather(None)
                torch.cuda.empty_cache()
                reserved = torch.cuda.memory_reserved()
                step_seconds = _warm_up(runner, limits)
                for component in runner.plugins.components:
                    component.profile_run()
                if drafting:
                    _warm_up_drafts(runner, limits, drafting)
                step_bytes = torch.cuda.memory_reserved() - reserved
            blocks = min(gather(memory.kv_blocks(config, limits.block_size, block_bytes)))
            runner.kv.allocate(blocks)
            drafter.on_cache_allocated(runner.kv.pages, host_blocks * len(runner.kv.windows))
        sizes = {"weight_bytes": weight_bytes, "kv_bytes": blocks * block_bytes}
        if runner.kv.snapshot_pages:
            sizes["state_bytes"] = runner.kv.state.rows.nbytes if runner.kv.state else 0
        if gpu:
            with self._phase("capture graphs"):
                gather(None)
                runner.capture_graphs()
                torch.cuda.synchronize()
            if config.deterministic:
                check_invariance(runner, limits)
            sizes["other_bytes"] = memory.used() - sum(sizes.values())
        all_sizes = gather(sizes)
        regions, components = (loader.weights.region, runner.kv.region), runner.plugins.components
        self._sleeper = Sleeper(limits.device, *regions, [drafter, *components], step_bytes)
        self.payloads, self.kv_connector = runner.payloads, KVConnector(runner, spec, self.world)
        shapes = runner.forward.attention.graph_shapes
        return WorkerInfo(
            **self._common_info(checkpoint, limits, step_seconds),
            blocks=blocks,
            windows=runner.kv.windows,
            memory={name: sum(rank[name] for rank in all_sizes) for name in sizes},
            host_blocks=host_blocks,
            draft_depth=drafting.depth if drafting else 0,
            draft_head=spec.draft_head is not None,
            draft_costs=runner.plugins.draft_costs,
            max_encoder_len=limits.max_encoder_len,
            max_encoder_tokens=limits.max_encoder_tokens,
            routing=[len(moes), moes[0].router.top_k] if (moes := spec.moe_modules) else (),
            snapshot_pages=runner.kv.snapshot_pages,
            graph_sizes=sorted({shape.tokens for shape in shapes if shape.prefill_items}),
        )

    def _common_info(
        self, checkpoint: Checkpoint, limits: Limits, step_seconds: float | None
    ) -> dict[str, Any]:
        """Return the fields of `WorkerInfo` that any model has. Only a GPU has timed its step."""
        config, spec, gpu = checkpoint.config, checkpoint.spec, limits.device.type == "cuda"
        timeout = round(_STEP_TIMEOUT_FACTOR * step_seconds) if step_seconds else _CPU_STEP_SECONDS
        return {
            "device": torch.cuda.get_device_name() if gpu else "CPU",
            "dtype": str(limits.dtype).removeprefix("torch."),
            "vocab_size": spec.vocab_size,
            "hidden_size": spec.hidden_size,
            "max_model_len": limits.max_model_len,
            "max_batch_size": limits.max_batch_size,
            "max_num_tokens": limits.max_num_tokens,
            "block_size": limits.block_size,
            "stages": self.world.pp,
            "steps_in_flight": self.world.pp + gpu,  # a CPU cannot plan a step while it runs one
            "start_seconds": self._seconds,
            "step_timeout": config.step_timeout or max(timeout, _SILENCE_SECONDS),
            "silence_timeout": config.step_timeout or _SILENCE_SECONDS,
        }

    def _check_alike(self, ranks: list[list[str]]) -> None:
        """Refuse ranks with different limits, which would hang in their first collective."""
        device, limits = ranks[self.world.rank]
        for rank, (other_device, other_limits) in enumerate(ranks):
            if other_limits != limits:
                raise ConfigError(f"rank {rank} has {other_limits}, but this rank has {limits}")
            if other_device != device and rank // self.world.tp == self.world.stage:
                raise ConfigError(
                    f"a tensor group needs cards of one kind, not {device} and {other_device}"
                )

    def _load(
        self, checkpoint: Checkpoint, loader: ModelLoader, limits: Limits, memory: MemoryProfiler
    ) -> tuple[Limits, int]:
        """Build the model and its runner, and load the weights.

        Return the limits, whose batch size depends on any recurrent state, and the weights' bytes.
        """
        spec, groups, gather = loader.spec, self._rendezvous.groups, self._rendezvous.gather
        kernels = kernels_for(limits.device, spec.vocab_size, checkpoint.config.deterministic)
        layers = spec.layers_by_stage(self.world.pp)[self.world.stage]
        sizes = limits.max_model_len, limits.max_num_tokens
        model = loader.build(kernels, groups.tensor, layers, *sizes)
        loader.check(used := {name for names in gather(loader.tensor_names()) for name in names})
        self._updater = WeightUpdater(checkpoint, loader.weights, used, self.world)
        if state_bytes(spec.cache_specs(), limits.dtype):
            slots = limits.max_batch_size
            if size := state_bytes(model.cache_specs(), limits.dtype):
                slots = memory.state_slots(checkpoint.config, limits, size)
            limits = replace(limits, max_batch_size=min(gather(slots)))
        self.runner = ModelRunner(
            checkpoint, model, spec, kernels, limits, self._rendezvous, self._build_plugins
        )
        self._tensors = TensorUpdater(checkpoint.spec, loader.weights, used, self.runner.payloads)
        if limits.fp8_kv:
            self.runner.kv.set_scales(loader.kv_scales(layers))
        gather(None)  # here and later: no rank enters a collective that another will not reach

        def run_every_kernel() -> None:
            _warm_up(self.runner, limits)
            self.runner.compile_kernels()

        self._load_and_compile(loader, kernels, run_every_kernel)
        return limits, loader.nbytes + self.runner.drafter.weight_bytes

    def _load_and_compile(
        self, loader: ModelLoader, kernels: Kernels, run_every_kernel: Callable[[], None]
    ) -> None:
        """Load the weights and, on a GPU, compile the kernels meanwhile."""
        if self._device.type != "cuda":
            loader.load()
            return
        torch.cuda.synchronize()  # other streams now write to memory that this one has reused
        with ThreadPoolExecutor(1, initializer=self.adopt_thread) as background:
            loading = background.submit(loader.load)
            with kernels.compiling():
                run_every_kernel()
            loading.result()
        torch.cuda.synchronize()

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        """Log a phase of the start-up, and record how long it takes."""
        logger.info("%s", name)
        started = time.monotonic()
        yield
        self._seconds[name] = round(time.monotonic() - started, 2)


def release_memory() -> None:
    """Return a closed worker's GPU memory to the system. Nothing may refer to the worker."""
    if not sys.is_finalizing() and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _check_model(model: CheckedModel, runner: ModelRunner, limits: Limits) -> None:
    """Let a model run prompts of its choice, up to the largest size that a graph would hold."""

    def run(ids: Ints) -> torch.Tensor:
        slots, counts, sample_rows = np.array([[0], [len(ids)], [1]], np.int32)
        new = NewSequence(0, ids, len(ids), 0, 0, SamplingParams(), (0, 0, 0))
        _run_and_free(runner, SchedulerOutput([], [new], [], [], slots, counts, sample_rows))
        return runner.hidden[: len(ids)]

    graphed = limits.max_graph_tokens if limits.device.type == "cuda" else limits.block_size
    model.check(run, min(graphed, limits.max_num_tokens, limits.max_model_len), limits.fp8_kv)


def check_invariance(runner: ModelRunner, limits: Limits) -> None:
    """Refuse a card whose tensor cores round by the tile, which no specification rules out.

    One short prompt runs alone, in copies, and as decoding sequences that each have one of its
    tokens. They all write the same KV to block 0.
    """
    most = limits.max_batch_size, limits.max_num_tokens
    length = min(limits.block_size, limits.max_model_len, *most, 16)
    ids = np.arange(length, dtype=np.int32)

    def last_row(starts: list[int], count: int) -> torch.Tensor:
        new = [
            NewSequence(slot, ids[: at + count], at + count, at, 0, SamplingParams(), (0, 0, 0))
            for slot, at in enumerate(starts)
        ]
        slots = np.arange(len(new), dtype=np.int32)
        counts, sample_rows = np.full_like(slots, count), np.ones_like(slots)
        _run_and_free(runner, SchedulerOutput([], new, [], [], slots, counts, sample_rows))
        return runner.hidden[len(new) * count - 1].clone().view(torch.uint8)

    alone, copies = last_row([0], length), (2, 4, 16, 64)
    steps = [([0] * n, length) for n in copies if n <= most[0] and n * length <= most[1]]
    others = [last_row(*step) for step in (*steps, (ids.tolist(), 1))]
    if not all(torch.equal(alone, other) for other in others):
        raise ConfigError(
            "deterministic does not hold on this device with this version of Triton: a token's "
            "result changed with its batch; leave it unset"
        )


def _warm_up(runner: ModelRunner, limits: Limits) -> float:
    """Run the largest step and then each feature, so that the first request is as fast as the rest.

    Return the seconds that the largest step took. All of the KV goes to block 0.
    """
    slots, started = limits.max_batch_size, time.monotonic()
    longest = min(limits.max_num_tokens, limits.max_model_len)
    largest, *others = runner.plugins.warm_up_params
    if runner.encoder:
        runner.encoder.profile_run()
    _run_prompts(runner, slots, min(limits.max_num_tokens // slots, longest), largest)
    seconds = time.monotonic() - started
    for params in others:
        _run_prompts(runner, 1, min(4, longest), params)
    for rows in _HEAD_ROWS if runner.pipeline.is_last else ():
        runner.model.logits(runner.hidden[:rows])
    return seconds


def _warm_up_drafts(runner: ModelRunner, limits: Limits, speculation: Speculation) -> None:
    """Run a step with drafts. It reads its results, so it cannot run in the compile-only pass."""
    if limits.max_model_len > 2 + speculation.tokens:
        params = SamplingParams(lookahead=speculation.lookahead)
        slots, counts, sample_rows, drafts, length = np.array(
            [[0], [1 + speculation.tokens], [1 + speculation.depth], [speculation.tokens], [1]],
            np.int32,
        )
        new = NewSequence(0, np.zeros(2, np.int32), 1, 1, 0, params)
        step = SchedulerOutput([], [new], [], [], slots, counts, sample_rows)
        step.drafting = DraftBatch(drafts, length, length)
        if speculation.has_head and limits.max_model_len > 3 + 2 * speculation.depth:
            step.next_drafts = drafts
        _run_and_free(runner, step)


def _run_prompts(runner: ModelRunner, count: int, length: int, params: SamplingParams) -> None:
    """Run one step of `count` dummy prompts, each of `length` tokens."""
    prompt, slots = np.zeros(length, np.int32), np.arange(count, dtype=np.int32)
    new = [NewSequence(slot, prompt, length, 0, 0, params, (0, 0, 0)) for slot in range(count)]
    counts, sample_rows = np.full_like(slots, length), np.ones_like(slots)
    _run_and_free(runner, SchedulerOutput([], new, [], [], slots, counts, sample_rows))


def _run_and_free(runner: ModelRunner, step: SchedulerOutput) -> None:
    """Run a step to its end, and then free the slots of its sequences."""
    launched = runner.launch(step)
    runner.pipeline.flush()
    launched.result()
    runner.update_states(
        SchedulerOutput(step.slots.tolist(), [], [], [], step.slots, step.counts, step.sample_rows)
    )
