"""The timing of each request in a benchmark, and the statistics computed from those."""

import random
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

Method = Literal["linear", "lower"]  # How numpy finds a percentile between two values.


@dataclass(frozen=True)
class Timing:
    """One request's times, on `time.monotonic()`, which all processes of a machine share."""

    sent: float
    chunks: list[float]  # When each chunk of output arrived.
    tokens: int


def poisson_offsets(rate: float, count: int) -> list[float]:
    """Return the seconds from the start to each arrival, which are the same on every run."""
    rng = random.Random(0)
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def summarize(timings: list[Timing], method: Method = "linear") -> dict[str, float | None]:
    """Return the throughput, and percentiles of the time to first token and between chunks."""
    seconds = max(t.chunks[-1] for t in timings) - min(t.sent for t in timings)
    firsts = [t.chunks[0] - t.sent for t in timings]
    gaps = [after - before for t in timings for before, after in pairwise(t.chunks)]
    return {
        "requests": len(timings),
        "out_tok_s": round(sum(t.tokens for t in timings) / seconds, 1),
        **percentiles("ttft", firsts, method),
        **percentiles("gap", gaps, method),
    }


def percentiles(
    name: str, seconds: list[float], method: Method = "linear"
) -> dict[str, float | None]:
    """Return p50, p90 and p99 in milliseconds, under keys such as `ttft_p50_ms`."""
    return {
        f"{name}_p{rank}_ms": round(1000 * float(np.percentile(seconds, rank, method=method)), 2)
        if seconds
        else None
        for rank in (50, 90, 99)
    }
