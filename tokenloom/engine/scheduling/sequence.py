"""One sample of a request, as the scheduler keeps it until it ends."""

import time
from dataclasses import dataclass

from tokenloom.engine.cache.kv import Holding
from tokenloom.engine.frames import Ints, Job
from tokenloom.engine.results import State


@dataclass(eq=False, slots=True)
class Sequence:
    """While it has a slot, its tokens and the counts marked so live in the slot table."""

    key: int
    job: Job
    holding: Holding
    parent: "Sequence | None"  # the sample whose prompt KV it shares, if that still runs
    tokens: Ints  # in the slot table
    sent: int  # in the slot table: how many of the tokens the front end has
    steps: int = 0  # in the slot table
    state: State = State.WAITING
    slot: int | None = None
    finish_reason: str | None = None
    matched_stop: int | None = None
    wait_time_us: int | None = None
    first_token_time_us: int | None = None
    cached_tokens: int = 0
    pauses: int = 0
    paused_tokens: int = 0

    @property
    def age_us(self) -> int:
        return round((time.monotonic() - self.job.arrival) * 1e6)
