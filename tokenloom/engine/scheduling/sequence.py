"""One sample of a request, as the scheduler keeps it until it ends."""

import time
from dataclasses import dataclass

from tokenloom.engine.cache.kv import Holding
from tokenloom.engine.frames import Ints, Job
from tokenloom.engine.results import State
from tokenloom.engine.scheduling.teams import Team


@dataclass(eq=False, slots=True)
class Sequence:
    """While it has a slot, its tokens and the counts marked so live in the slot table."""

    key: int
    job: Job
    holding: Holding
    parent: "Sequence | None"  # the sample whose prompt KV it shares, if that still runs
    team: Team | None
    tokens: Ints  # in the slot table
    sent: int  # in the slot table: how many of the tokens the front end has
    steps: int = 0  # in the slot table
    state: State = State.WAITING
    slot: int | None = None
    finish_reason: str | None = None
    error: tuple[str, str] | None = None  # code and message
    matched_stop: int | None = None
    wait_time_us: int | None = None
    first_token_time_us: int | None = None
    cached_tokens: int = 0
    pauses: int = 0
    paused_tokens: int = 0

    @property
    def sample(self) -> int:
        return self.key - self.job.key

    @property
    def with_team(self) -> "list[Sequence]":
        return self.team.members if self.team else [self]

    @property
    def age_us(self) -> int:
        return round((time.monotonic() - self.job.arrival) * 1e6)
