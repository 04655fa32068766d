"""The messages between front end, scheduler and worker. None is changed once it is sent.

A *key* names one sequence for good; a *slot* is its row in every table while it runs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.parallel.channel import Codec

Ints = NDArray[np.int32]


@dataclass(slots=True)
class Sampling:
    """A request's settings for the worker. The scheduler passes them on unread."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    grammar: str | None = None  # as llguidance's matcher takes it


# Front end to scheduler.


@dataclass(slots=True)
class Job:
    """A valid request. Its samples have the keys from `key` on."""

    key: int
    prompt: Ints
    samples: int
    max_length: int  # of prompt and output
    sampling: Sampling
    stops: list[list[int]]  # token sequences that end the output
    salt: str
    streamed: bool  # the front end wants each token as it comes, not all at the end
    arrival: float = 0.0  # on time.monotonic(): front end and scheduler share a machine


@dataclass(slots=True)
class Cancel:
    key: int


@dataclass(slots=True)
class StatsQuery:
    pass


Command = Job | Cancel | StatsQuery

# Scheduler to front end.


@dataclass(slots=True)
class Report:
    """A sequence's tokens not sent yet, and its counts. With a `finish_reason` it is the last."""

    key: int
    tokens: list[int]
    finish_reason: str | None
    matched_stop: int | None  # index into the job's stops
    wait_time_us: int | None  # from its arrival, as is the next
    first_token_time_us: int | None
    steps: int
    cached_tokens: int
    pauses: int
    paused_tokens: int


@dataclass(slots=True)
class Updates:
    """What one turn of the scheduler's loop produced."""

    keys: list[int]  # streamed sequences with one more token and no other news
    tokens: list[int]
    extras: list[tuple[int, str, Any]]  # key, collector, what it gathered for one token
    reports: list[Report]
    stats: list[dict[str, Any]]  # one for each query, in order


# Scheduler to worker.


@dataclass(slots=True)
class Join:
    slot: int
    tokens: Ints  # the prompt and, after a pause, the output so far
    prompt_length: int
    computed: int  # tokens whose KV is already in its blocks
    sample: int  # which of its request's samples
    sampling: Sampling


@dataclass(slots=True)
class Step:
    """Changes to the worker's tables, applied in this order, then the batch to run."""

    leaves: list[int]
    joins: list[Join]
    blocks: list[int]  # flat (layer group, slot, index in its table, block)
    copies: list[int]  # flat (layer group, from block, to block)
    slots: Ints
    counts: Ints  # tokens to compute
    draws: Ints  # logit rows, which follow the last of those tokens


# Worker to scheduler.


@dataclass(slots=True)
class StepResult:
    tokens: Ints  # one a logit row; negative if the logits were not finite
    extras: list[tuple[int, str, Any]]  # slot, collector, what it gathered


@dataclass(slots=True)
class WorkerInfo:
    """The limits that the worker settled on, once it is ready."""

    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_batch_size: int
    max_num_tokens: int
    block_size: int
    blocks: int  # in each layer group
    windows: list[int]  # each layer group's sliding window; 0 for none
    steps_in_flight: int
    memory: dict[str, int]
    start_seconds: dict[str, float]


CODEC = Codec(
    [Sampling, Job, Cancel, StatsQuery, Report, Updates, Join, Step, StepResult, WorkerInfo]
)
