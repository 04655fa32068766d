"""Runs real steps before any request, so that the first one is as fast as the rest."""

import time

import numpy as np

from tokenloom.engine.features import WARM_UP
from tokenloom.engine.frames import Join, Sampling, Step
from tokenloom.engine.worker.limits import Limits
from tokenloom.engine.worker.runner import Runner

_GRAPHED_DRAWS = 16  # rows; with more, the GPU takes far longer for a step than the host
_HEAD_ROWS = [1 << power for power in range(9)]  # one for each of its kernels


def rehearse(runner: Runner, limits: Limits) -> float:
    """The largest step, whose seconds it gives, then each feature. All of it goes to block 0."""
    slots, started = limits.max_batch_size, time.monotonic()
    longest = min(limits.max_num_tokens, limits.max_model_len)
    _run(runner, slots, min(limits.max_num_tokens // slots, longest), WARM_UP[0])
    seconds = time.monotonic() - started
    for sampling in WARM_UP[1:]:
        _run(runner, 1, min(4, longest), sampling)
    for rows in _HEAD_ROWS if runner.stages.is_last else ():
        runner.model.logits(runner.hidden[:rows])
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
    prompt, slots = np.zeros(length, np.int32), np.arange(sequences, dtype=np.int32)
    joins = [Join(slot, prompt, length, 0, 0, sampling, (0, 0, 0)) for slot in range(sequences)]
    counts, draws = np.full_like(slots, length), np.ones_like(slots)
    launched = runner.launch(Step([], joins, [], [], slots, counts, draws))
    runner.stages.finish()
    launched.result()
    runner.apply_changes(Step(slots.tolist(), [], [], [], slots, counts, draws))
