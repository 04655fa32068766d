"""The messages between the front end, the scheduler and the workers.

No message is changed once it is sent. A *key* identifies a sequence for its whole life, and a
*slot* is the sequence's row in every table while it runs.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, fields, make_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.request import TO_WORKER, Request, fields_with
from tokenloom.parallel.channel import Codec

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
BanTable = NDArray[np.int64]  # `sampling.requests.ban_table` describes it
LOWEST_LOGPROB = -9999.0  # in place of minus infinity, which JSON cannot carry
# Two values of `returns`, which also name what the worker sends for them.
OUTPUT_EXPERTS, PROMPT_EXPERTS = "routed_experts", "prompt_routed_experts"
NORMAL_FINISH_REASONS = "stop", "length"  # nothing cut the output short
DEFERRED = "deferred"  # a fault code: drop the sequence's token, and retry in a moment


@dataclass(slots=True)
class BiasParams:
    """A request's `logit_bias`: the value to add to the logit of each token id."""

    ids: Ints
    values: Floats


@dataclass(slots=True)
class DecayParams:
    """A request's top-p decay: after each token, top-p is multiplied by `factor`."""

    factor: float
    floor: float
    reset: int  # the token that restores the initial top-p, or -1


@dataclass(slots=True)
class ReasoningBudget:
    """A request's `thinking_token_budget`, and the tokens around the model's reasoning."""

    tokens: int
    opening: list[int]  # with which the output begins if it reasons; none if it always does
    closing: list[int]  # forced once the budget is spent. The first ends the reasoning.


@dataclass(slots=True)
class ScoringParams:
    """What to collect for each prompt token, from the position `start` on."""

    start: int
    alternatives: int | None  # top log-probabilities for each token; None for no scores
    logits: bool
    pooled: bool  # whether to sum the hidden states


@dataclass(slots=True)
class BeamSettings:
    """How a beam search ranks its beams, and when it ends."""

    ends: list[int]  # the tokens that end a beam, in the order of the request's stops
    length_penalty: float
    early_stopping: bool | str
    diversity: float


# The fields of `Request` that go to the worker as they are, with their names and defaults.
_WorkerFields: Any = make_dataclass(
    "_WorkerFields",
    [(f.name, f.type, f.default) for f in fields(Request) if f.name in fields_with(TO_WORKER)],
    slots=True,
)


@dataclass(slots=True)
class SamplingParams(_WorkerFields):  # type: ignore[misc]
    """A request's settings for the worker, which the scheduler passes on.

    It also has each field that request.py declares as `TO_WORKER`, such as `min_p`.
    """

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None
    processed: bool = False  # log-probabilities are taken after the logits processors
    returns: Sequence[str] = ()
    bias: BiasParams | None = None
    allowed: Ints | None = None
    bans: BanTable | None = None
    decay: DecayParams | None = None
    scoring: ScoringParams | None = None
    beams: BeamSettings | None = None
    shifts: Ints | None = None  # each prompt token's RoPE position minus its index
    payload: int | None = None  # the number of the request's `WorkerPayload`
    needs_host: bool = False  # a grammar or a callback needs each token on the host
    drafts: Ints | None = None  # draft tokens that the caller supplied
    draft_threshold: float | None = None
    lookahead: Sequence[int] | None = None  # window, ngram, candidates
    adapter: bytes | None = None  # the digest of the LoRA adapter
    forced: dict[int, int] | None = None  # the tokens that must stand at given positions
    reasoning_budget: ReasoningBudget | None = None

    @property
    def scores_tokens(self) -> bool:
        return self.logprobs is not None or "token_probs" in self.returns


# Front end to scheduler.


class KVTransferRole(enum.IntEnum):
    """A request's part in disaggregated prefill: it imports or exports its prompt's KV."""

    NONE = 0
    IMPORT = 1
    EXPORT = 2


@dataclass(slots=True)
class EngineRequest:
    """A validated, tokenized request. Its samples have consecutive keys from `key` on."""

    key: int
    prompt: Ints
    samples: int
    max_length: int  # of the prompt and the output together
    sampling: SamplingParams
    stops: list[list[int]]  # token sequences that end the output
    salt: str
    streamed: bool  # the front end wants each token as it comes, not all at the end
    arrival: float = 0.0  # time.monotonic(): the front end and the scheduler share a machine
    min_length: int = 0  # stops apply only once the sequence is longer than this
    cache_options: "CacheOptions | None" = None
    counted: bool = True  # whether it counts in the stats
    request_id: str = ""
    priority: int = 0
    timeout: float | None = None
    scores_only: bool = False  # only the prompt is scored, and the one sampled token is dropped
    drafts: "DraftOptions | None" = None
    encoder_input: "EncoderInput | None" = None
    # The parts of the prompt inside which no chunk may end, in order, as [spans, (start, stop)].
    whole_spans: Ints | None = None
    kv_transfer: int = KVTransferRole.NONE.value
    share: str = ""  # requests with the same share count as one caller in fair scheduling
    is_stream: bool = (
        False  # the caller waits for each token; a stop string alone is only `streamed`
    )
    resumed: Sequence[Ints] = ()  # each sample's output so far, if another replica began it
    tenant: str = ""  # its name; shares and priorities count only within a tenant
    weight: float = 1.0  # of the tenant

    @property
    def input_tokens(self) -> int:
        """The number of input tokens, with the encoder's but without a lone decoder start token."""
        given = self.encoder_input
        return given.length + len(self.prompt) * given.prompted if given else len(self.prompt)


@dataclass(slots=True)
class EncoderInput:
    """The input of an encoder-decoder model's encoder."""

    content: Ints | Floats  # token ids, or [frames, features]
    length: int  # of the encoder's output
    digest: bytes
    prompted: bool  # the caller supplied the decoder's prompt
    returned: bool  # the caller wants the encoder's output


@dataclass(slots=True)
class DraftOptions:
    """How many draft tokens a request supplies, and how many the server may add in a step."""

    given: int = 0  # draft tokens that the caller supplied
    depth: int = 0  # the most draft tokens of the server's that one step may accept
    width: int = 0  # the tokens that the server's drafts take in a step, if they branch


@dataclass(slots=True)
class CacheOptions:
    """How a request's use of the prefix cache differs from the default."""

    tags: dict[int, bytes]  # by block index: what shaped the KV besides the tokens
    reusable: int | None = None  # the most prompt tokens that the first sample may reuse
    private: bool = False  # it neither reads from the prefix cache nor adds to it
    pin: str | None = None  # the name under which its KV is pinned once it ends
    forever: bool = False  # the pin never expires


@dataclass(slots=True)
class Cancel:
    """Asks the scheduler to end one sequence."""

    key: int
    stopped: bool = False  # it reached a stop string, so it finishes normally


@dataclass(slots=True)
class ControlRequest:
    """A control call, which the scheduler or each worker answers between two steps."""

    name: str
    arguments: Sequence[Any] = ()
    number: int = 0


@dataclass(slots=True)
class ControlAnswer:
    """The answer to the `ControlRequest` with the same number."""

    number: int
    name: str
    value: Any
    error: Sequence[Any] | None = None  # a RequestError's arguments


Command = EngineRequest | Cancel | ControlRequest

# Scheduler to front end.


@dataclass(slots=True)
class SequenceUpdate:
    """A sequence's unsent tokens and its counters. The last update has a `finish_reason`."""

    key: int
    tokens: list[int]
    finish_reason: str | None
    matched_stop: int | None  # an index into the request's stops
    wait_time_us: int | None  # from its arrival to its admission
    first_token_time_us: int | None  # from its arrival to its first token
    steps: int
    cached_tokens: int
    pauses: int  # how often it was preempted
    paused_tokens: int  # tokens whose KV it lost through preemption
    error: Sequence[str] | None = None  # code and message
    weights_version: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    remote_prefill: bool = False


@dataclass(slots=True)
class EngineOutputs:
    """Everything that one iteration of the engine core's loop has for the front end."""

    keys: list[int]  # streamed sequences whose only news is one token
    tokens: list[int]
    extras: list[tuple[int, str, Any]]  # key, collector, what it gathered for one token
    sequence_updates: list[SequenceUpdate]
    answers: list[ControlAnswer]
    failure: str | None = None  # why the engine has stopped


@dataclass(slots=True)
class MirroredRequest:
    """Under torchrun, tells a rank that rank 0 made this request, so it must make the same."""

    key: int
    fingerprint: bytes


@dataclass(slots=True)
class RankFinished:
    """Under torchrun, says that the sending rank's script will make no more requests."""


# Scheduler to worker.


@dataclass(slots=True)
class NewSequence:
    """A sequence that enters the batch, for the first time or after preemption."""

    slot: int
    tokens: Ints  # the prompt and, after preemption, the output so far
    prompt_length: int
    computed: int  # tokens whose KV is already in its pages
    sample: int  # its index among its request's samples
    sampling: SamplingParams
    group_state: Sequence[float] = ()  # in a sequence group: the group's key, then its state
    cross: "CrossKV | None" = None


@dataclass(slots=True)
class CrossKV:
    """A sequence's encoder output, whose keys and values are in the last cache group."""

    length: int
    content: Ints | Floats | None = None  # set if the encoder must run in this step
    returned: bool = False


@dataclass(slots=True)
class DraftBatch:
    """The draft tokens that the workers propose in a step, with one entry for each sequence."""

    counts: Ints  # how many of its tokens in the step are drafts
    max_computed: Ints  # bounds on its tokens with KV; only the device has the exact number
    min_computed: Ints


@dataclass(slots=True)
class StateCopy:
    """A copy of a sequence's recurrent state. Each end is a slot, or the pages of a snapshot."""

    source: int | list[int]
    target: int | list[int]
    # The parts of the source that only the host has: (index among its pages, host page).
    loads: Sequence[Sequence[int]] = ()
    # The KV of an unfinished block that goes with it, flattened: (source page, target page).
    partial_blocks: Sequence[int] = ()


@dataclass(slots=True)
class SchedulerOutput:
    """One step: changes to the worker's tables, applied in this order, and the batch to run."""

    freed_slots: list[int]
    new_sequences: list[NewSequence]
    blocks: list[int]  # block table entries, flattened: (cache group, slot, block index, page)
    copies: list[int]  # flattened: (source page, target page)
    slots: Ints
    counts: Ints  # tokens to compute
    sample_rows: Ints  # logit rows: one to sample, and one more for each draft to verify
    # Pairs of (page, host page), copied to the host and then from it, before `copies`.
    stores: Sequence[Sequence[int]] = ()
    loads: Sequence[Sequence[int]] = ()
    # Long runs of block table entries, each sent once for all the slots that share it, and applied
    # with `blocks`: (cache group, first block index, pages, slots).
    shared_blocks: Sequence[tuple[int, int, Ints, list[int]]] = ()
    drafting: DraftBatch | None = None
    calls: Sequence[tuple[str, Sequence[Any]]] = ()  # calls to features, made before all else
    state_copies: Sequence[StateCopy] = ()  # made one by one, between `stores` and `loads`
    # By sequence: the drafts that a draft head makes after sampling, for its next step to verify.
    next_drafts: Ints | None = None

    @classmethod
    def empty(cls) -> "SchedulerOutput":
        nothing = np.zeros(0, np.int32)
        return cls([], [], [], [], nothing, nothing, nothing)


# Worker to scheduler.


@dataclass(slots=True)
class StepOutput:
    """What the workers produced in one step."""

    tokens: Ints  # one for each logit row; negative ones are codes from kernels/codes.py
    extras: list[tuple[int, str, Any]]  # slot, collector, what it gathered for that token
    prompt_extras: Sequence[tuple[int, str, Any]] = ()
    faults: Sequence[tuple[int, str, str]] = ()  # slot, code, message


@dataclass(slots=True)
class PromptChunkOutput:
    """The model's outputs for `size` prompt tokens, counted from the first scored token."""

    start: int
    size: int
    scores: list[Any] | None  # of each token's successor, in the format of a sampled token's
    logits: Floats | None
    total: Floats | None  # the sum of their hidden states


@dataclass(slots=True)
class Heartbeat:
    """Tells the scheduler that a worker is still alive."""


@dataclass(frozen=True, slots=True)
class DraftCosts:
    """Estimated costs of speculative decoding, as fractions of the time of a step with one row."""

    row: float = 0.0  # of one more row
    key: float = 0.0  # of each key that a row attends to
    level: float = 0.0  # of making every sequence's drafts one token longer
    lone: float = 0.0  # what a step saves if it has just one token, through special kernels
    catch_up: float = 0.0  # of each token that a draft model missed while it was not used


@dataclass(slots=True)
class WorkerInfo:
    """The limits that the workers settled on, once all of them were ready."""

    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    max_batch_size: int
    max_num_tokens: int
    block_size: int
    blocks: int  # the blocks that fit in the cache if every cache group keeps them
    windows: list[int]  # each cache group's sliding window; 0 for none
    steps_in_flight: int
    memory: dict[str, int]
    start_seconds: dict[str, float]
    hidden_size: int = 0
    stages: int = 1
    step_timeout: float = 0  # seconds
    silence_timeout: float = 0  # seconds
    host_blocks: int = 0
    draft_depth: int = 0  # of the server's own drafts
    draft_costs: DraftCosts = DraftCosts()
    draft_head: bool = False  # an MTP or EAGLE-3 head keeps KV beside the model's
    max_encoder_len: int = 0  # of one input; 0 without an encoder
    max_encoder_tokens: int = 0  # of a step
    routing: Sequence[int] = ()  # its layers of experts, and a token's choices in each
    snapshot_pages: int = 0  # that hold a copy of one recurrent state; 0 for a model without any
    graph_sizes: Sequence[int] = ()  # ascending: the tokens to which steps with prompts are padded

    @property
    def pages(self) -> int:
        """The size of the pool that the cache groups share."""
        return self.blocks * len(self.windows)

    @property
    def snapshot_blocks(self) -> int:
        """The blocks of the cache that one snapshot of recurrent state takes."""
        return -(-self.snapshot_pages // len(self.windows))


CODEC = Codec(
    [
        SamplingParams, BiasParams, DecayParams, ScoringParams, BeamSettings, ReasoningBudget,
        EngineRequest, EncoderInput, DraftOptions, CacheOptions, Cancel, ControlRequest,
        ControlAnswer, SequenceUpdate, EngineOutputs, MirroredRequest, RankFinished,
        NewSequence, CrossKV, DraftBatch, StateCopy, SchedulerOutput,
        StepOutput, PromptChunkOutput, Heartbeat, DraftCosts, WorkerInfo,
    ]
)  # fmt: skip
