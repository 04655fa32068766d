"""What a caller gets back. docs/requests.md says what each field means."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any

from tokenloom.engine.errors import RequestError


class State(enum.StrEnum):
    WAITING = "WAITING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    REMOTE_RUNNING = "REMOTE_RUNNING"
    FINISHED = "FINISHED"
    STOPPED = "STOPPED"


@dataclass(frozen=True)
class Output:
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None = None
    stop_reason: str | int | list[int] | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    cum_logprob: float | None = None


@dataclass(frozen=True)
class Aux:
    """Times and counts of the whole request so far. Read them as attributes or by name."""

    total_time_us: int = 0
    first_token_time_us: int | None = None
    wait_time_us: int | None = None
    steps: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    new_tokens: int = 0
    pauses: int = 0
    paused_tokens: int = 0

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class Result:
    """A whole answer or, in a stream, what is new since the last one."""

    request_id: str
    client_id: str | int | None
    state: State
    error: RequestError | None
    prompt_token_ids: list[int]
    outputs: list[Output]
    aux: Aux

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        error = None if self.error is None else self.error.to_dict()
        return {**dataclasses.asdict(self), "state": self.state.value, "error": error}
