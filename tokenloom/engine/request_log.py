"""A line of JSON for each request that ends. It holds no prompt, output or error message."""

import json
import logging
import time

from tokenloom.engine.frames import WHOLE
from tokenloom.engine.generation import Generation
from tokenloom.engine.results import State

logger = logging.getLogger("tokenloom.requests")


def log_ending(generation: Generation) -> None:
    """Before its last result is taken, which lets go of the samples."""
    ticket = generation.ticket
    if not logger.isEnabledFor(logging.INFO) or not ticket.job.counted:
        return
    samples = [sample for sample in generation.samples if sample.shown]
    reasons, first = [sample.finish_reason for sample in samples], samples[0].report
    whole = all(reason in WHOLE for reason in reasons)
    line = {
        "request_id": ticket.job.request_id,
        "client_id": ticket.request.client_id,
        "state": State.FINISHED if whole else State.STOPPED,
        "finish_reasons": reasons,
        "error_code": generation.error and generation.error.code,
        "input_tokens": ticket.job.input_tokens - ticket.start,
        "prefix_tokens": ticket.start,
        "cached_tokens": first.cached_tokens,
        "output_tokens": sum(len(sample.tokens) for sample in samples),
        "wait_time_us": first.wait_time_us,
        "first_token_time_us": first.first_token_time_us,
        "total_time_us": round((time.monotonic() - ticket.job.arrival) * 1e6),
        "pauses": sum(sample.report.pauses for sample in samples),
    }
    logger.info("%s", json.dumps(line))  # ASCII, with every control character escaped
