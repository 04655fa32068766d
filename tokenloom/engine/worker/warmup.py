"""Runs real steps before any request, so that the first one is as fast as the rest."""

import time

import numpy as np

from tokenloom.engine.features import EVERYTHING_ON
from tokenloom.engine.frames import Join, Sampling, Step
from tokenloom.engine.worker.limits import Limits
from tokenloom.engine.worker.runner import Runner

_GRAPHED_DRAWS = 16  # rows; with more, the GPU takes far longer for a step than the host


def rehearse(runner: Runner, limits: Limits) -> float:
    """The largest step, whose seconds it gives, then each size of head. All goes to block 0."""
    slots, started = limits.max_batch_size, time.monotonic()
    length = min(limits.max_num_tokens // slots, limits.max_model_len - 1)
    _run(runner, slots, length, EVERYTHING_ON)
    seconds = time.monotonic() - started
    for power in range(min(slots - 1, 255).bit_length() + 1):
        _run(runner, min(1 << power, slots), 1, Sampling())
    return seconds


def visit_graph_shapes(runner: Runner) -> None:
    for shape in runner.attention.graph_shapes:
        runner.forward(shape)


def capture_graphs(runner: Runner, limits: Limits) -> None:
    _clear(runner)
    runner.forward.capture(sorted(runner.attention.graph_shapes, reverse=True))
    if runner.stages.is_last:
        runner.plain_draw.capture(range(min(_GRAPHED_DRAWS, limits.max_batch_size), 0, -1))


def _clear(runner: Runner) -> None:
    """Plan an empty step: a forward pass then writes no KV and changes no sequence."""
    nothing = np.zeros(0, np.int32)
    runner.plan(Step([], [], [], [], nothing, nothing, nothing))


def _run(runner: Runner, sequences: int, length: int, sampling: Sampling) -> None:
    prompt, slots = np.zeros(max(length, 1), np.int32), np.arange(sequences, dtype=np.int32)
    joins = [Join(slot, prompt, len(prompt), 0, 0, sampling) for slot in range(sequences)]
    counts, draws = np.full_like(slots, len(prompt)), np.ones_like(slots)
    launched = runner.launch(Step([], joins, [], [], slots, counts, draws))
    runner.stages.finish()
    launched.result()
    runner.apply_changes(Step(slots.tolist(), [], [], [], slots, counts, draws))
