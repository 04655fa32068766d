"""Times the fixed workloads on an `LLM`, with all requests submitted at once."""

import statistics
import time
from typing import Any

from tokenloom.bench.timings import percentiles
from tokenloom.bench.workloads import BenchRequest, make_requests
from tokenloom.engine.errors import ConfigError
from tokenloom.engine.llm import LLM
from tokenloom.engine.request import Request
from tokenloom.engine.results import Result


def timed_run(llm: LLM, batch: list[BenchRequest]) -> tuple[float, list[Result]]:
    """Run a batch, and return its output tokens a second and its results.

    The time runs from building the requests until their text is available.
    """
    started = time.perf_counter()
    results = llm.generate([Request(request.prompt, **request.fields()) for request in batch])
    seconds = time.perf_counter() - started
    for request, result in zip(batch, results, strict=True):
        if (count := result.aux.output_tokens) != request.max_tokens:
            cause = result.error or "the context is too short for this workload"
            raise ConfigError(f"a request gave {count} of {request.max_tokens} tokens: {cause}")
    return sum(request.max_tokens for request in batch) / seconds, results


def measure(llm: LLM, workload: str, repeats: int) -> dict[str, Any]:
    """Run a workload `repeats` times, and return its median throughput and time to first token."""
    runs, firsts = [], []
    for seed in range(repeats):
        speed, results = timed_run(llm, make_requests(workload, seed))
        runs.append(round(speed, 1))
        firsts += [(result.aux.first_token_time_us or 0) / 1e6 for result in results]
    return {
        "workload": workload,
        "out_tok_s": round(statistics.median(runs), 1),
        "runs": runs,
        **percentiles("ttft", firsts),
    }
