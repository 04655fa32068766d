"""Pacing: while streams decode, a step takes only the prompt tokens that fit in a budget of time.

A decoding step waits for memory, and leaves most of the device's arithmetic idle. So a small chunk
of a prompt rides along almost for free, while a large one stalls every stream. The chunks' size
follows from how long the last steps took, which covers any device, model and length of context.

On a server with tenants, every step is kept short, since another tenant's prompt may come at any
moment. It waits for the two steps in flight, and then for its own.
"""

import time
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from tokenloom.engine.messages import Ints
from tokenloom.engine.scheduler.batching import ChunkedPrefill, FirstComeFirstServed
from tokenloom.engine.scheduler.slots import SlotTable

MIN_CHUNK = 64  # the fewest prompt tokens to which a step is held
TILE = 64  # A step's tokens are a multiple of this, since matmuls are padded to one.
_SAMPLES = 3  # Each estimate is a median of so many steps, so that one stall changes nothing.
_PROBE_SECONDS = 0.5  # This often, a paced step takes the smallest chunk, to time that.
_PROBE_TOLERANCE = 0.2  # A probe that is this much quicker than the last ones is repeated at once.
# The budget is the largest of the setting and these three.
_SMALL_STEPS = 1.5  # times a step with the smallest chunk
_OVERHEADS = 12  # times what a chunk costs whatever its size, such as reading more experts
_WAIT_SHARE = 0.05  # of the longest that a prompt has waited, so that overload ends the pacing
# With tenants, a step's prompt tokens take this long, unless that would waste the device.
SHARED_STEP_SECONDS, _MIN_SHARED_CHUNK = 0.05, 1024


class _Launch(NamedTuple):
    """What is known of a step at its launch."""

    at: float
    prompt_tokens: int
    budget: float  # in seconds; 0 unless it is paced
    is_full: bool  # it took all the prompt tokens that its budget allowed
    is_probe: bool


class StepCosts:
    """What recent steps have taken, in seconds."""

    def __init__(self) -> None:
        self._decoding = deque[float](maxlen=_SAMPLES)  # steps without prompt tokens
        self._probes = deque[float](maxlen=_SAMPLES)  # steps with `MIN_CHUNK` of them
        self._extras = deque[float](maxlen=_SAMPLES)  # what each took beyond a decoding step
        self._rates = deque[float](maxlen=_SAMPLES)  # prompt tokens a second, of whole steps

    def observe(self, launch: _Launch, seconds: float) -> None:
        if not launch.prompt_tokens:
            self._decoding.append(seconds)
            return
        if launch.is_probe:
            self._probes.append(seconds)
            self._extras.append(seconds - median(self._decoding or [seconds]))
        # A step that had time to spare says only that the rate is at least its own.
        rate, is_late = launch.prompt_tokens / seconds, 0 < launch.budget < seconds
        if launch.is_full or is_late or rate > median(self._rates or [0]):
            self._rates.append(rate)

    @property
    def is_unsettled(self) -> bool:
        """Whether too few probes have ended, or the last one says that the load has changed."""
        probes = self._probes
        return len(probes) < _SAMPLES or probes[-1] < (1 - _PROBE_TOLERANCE) * median(probes)

    def efficient_seconds(self) -> float:
        """Return the shortest step with prompt tokens that does not waste the device."""
        if not self._probes:
            return 0
        overhead = median(self._extras) - MIN_CHUNK / median(self._rates)
        return max(_SMALL_STEPS * median(self._probes), _OVERHEADS * overhead)

    def prompt_tokens_in(self, seconds: float) -> float:
        return median(self._rates or [0]) * seconds


class Pacer:
    """Limits the prompt tokens of the steps in which a stream decodes.

    It wraps a `ChunkedPrefill`. In a paced step, prompts that fit whole go before a longer one.
    For each step, call `plan`, `token_budget`, `on_launch` and `on_step_end` in that order.
    """

    def __init__(self, chunking: ChunkedPrefill, seconds: float, sizes: Sequence[int]) -> None:
        """`seconds` is the least budget, and with 0 no step is paced. `sizes` are the graphs'."""
        self._chunking, self._seconds, self._costs = chunking, seconds, StepCosts()
        self._graph_sizes = sizes
        self._launches: deque[_Launch | None] = deque()  # None for a step that is not timed
        self._last_end = self._last_probe = 0.0
        self._shared_chunk, self._shared_limit = _MIN_SHARED_CHUNK, 0  # the limit is 0 if unused
        # These describe the step that is being decided. The limit is 0 if it cannot be paced.
        self._is_timed = False
        self._limit, self._budget, self._is_full, self._is_probe = 0, 0.0, False, False

    def plan(self, table: SlotTable, limit: int, has_tenants: bool) -> int:
        """Begin a step of at most `limit` tokens, and return how many it should admit for."""
        if has_tenants and self._seconds:
            tokens = (len(table.running) + self._shared_chunk) // TILE * TILE
            limit = self._shared_limit = min(limit, tokens)
        self._is_timed = table.streams > 0 and self._seconds > 0
        self._limit = limit if self._is_timed else 0
        self._budget, self._is_full, self._is_probe = 0.0, False, False
        return limit

    def token_budget(self, table: SlotTable, pending: Ints, budget: int) -> int:
        """Lower the step's budget of tokens, for tenants or for streams that decode."""
        if 0 < self._shared_limit < budget:
            budget = self._shared_limit
        if not self._limit or not np.count_nonzero(pending > 1):
            return budget
        decoding, prompts = table.order[pending == 1], table.order[pending > 1]
        least, ready = len(decoding) + MIN_CHUNK, int(pending.sum())
        if least >= budget or not table.is_stream[decoding].any():
            self._limit = 0
            return budget
        waited = (now := time.monotonic()) - float(table.arrival[prompts].min())
        self._budget = max(self._seconds, self._costs.efficient_seconds(), _WAIT_SHARE * waited)
        chunk = self._costs.prompt_tokens_in(self._budget)
        tokens = min(max(self._unpadded(len(decoding) + chunk), least), budget)
        if tokens == budget:
            self._limit = 0
        elif tokens < ready:
            self._is_probe = self._costs.is_unsettled or now > self._last_probe + _PROBE_SECONDS
            self._last_probe = now if self._is_probe else self._last_probe
        self._is_full = tokens <= ready and not self._is_probe
        return least if self._is_probe else tokens

    def _unpadded(self, tokens: float) -> int:
        """Round to whole tiles, and then fill the CUDA graph that would run so many."""
        whole = TILE * round(tokens / TILE)
        return next((size for size in self._graph_sizes if size >= whole), whole)

    def claim(self, pending: Any) -> Any:
        """Keep one long prompt from claiming the whole limit, so that short ones are admitted."""
        claimed = self._chunking.claim(pending)
        return np.minimum(claimed, -(-self._limit // 2)) if self._limit else claimed

    def split(self, pending: Ints, budget: int) -> Ints:
        if not self._limit:
            return self._chunking.split(pending, budget)
        # A prompt that is passed over goes on waiting, and so the budget grows until it fits.
        short = FirstComeFirstServed().split(pending * (pending <= budget), budget)
        return short + self._chunking.split(pending - short, budget - int(short.sum()))

    def on_launch(self, prompt_tokens: int) -> None:
        launch = None
        if self._is_timed or (prompt_tokens and self._seconds):
            fills_shared = self._shared_limit > 0 and prompt_tokens > self._shared_chunk - TILE
            decided = self._budget, self._is_full or fills_shared, self._is_probe
            launch = _Launch(time.monotonic(), prompt_tokens, *decided)
        self._launches.append(launch)

    def on_step_end(self, in_flight: int) -> None:
        """Time the oldest of the `in_flight` steps that were running."""
        while len(self._launches) > in_flight:  # These were lost with their workers.
            self._launches.popleft()
        launch, before, self._last_end = self._launches.popleft(), self._last_end, time.monotonic()
        if launch and (seconds := self._last_end - max(before, launch.at)) > 0:
            self._costs.observe(launch, seconds)
            if self._shared_limit and launch.prompt_tokens:
                seconds = max(SHARED_STEP_SECONDS, self._seconds, self._costs.efficient_seconds())
                chunk = int(self._costs.prompt_tokens_in(seconds))
                self._shared_chunk = max(chunk, _MIN_SHARED_CHUNK)
