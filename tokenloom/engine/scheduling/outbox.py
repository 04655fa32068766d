"""Gathers what the front end must hear into one frame a step."""

from tokenloom.engine.frames import Ints, Report, Updates
from tokenloom.engine.scheduling.sequence import Sequence


class Outbox:
    def __init__(self) -> None:
        self.updates = Updates([], [], [], [], [])

    def report(self, sequence: Sequence, unsent: Ints, steps: int) -> None:
        report = Report(
            key=sequence.key,
            tokens=unsent.tolist(),
            finish_reason=sequence.finish_reason,
            matched_stop=sequence.matched_stop,
            wait_time_us=sequence.wait_time_us,
            first_token_time_us=sequence.first_token_time_us,
            steps=steps,
            cached_tokens=sequence.cached_tokens,
            pauses=sequence.pauses,
            paused_tokens=sequence.paused_tokens,
            error=sequence.error,
            weights_version=sequence.weights_version,
            drafted_tokens=sequence.drafted_tokens,
            accepted_tokens=sequence.accepted_tokens,
            remote_prefill=sequence.remote_tokens > 0,
        )
        self.updates.reports.append(report)

    def take(self) -> Updates | None:
        updates = self.updates
        if not (updates.keys or updates.extras or updates.reports or updates.answers):
            return None
        self.updates = Updates([], [], [], [], [])
        return updates
