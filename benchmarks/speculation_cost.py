"""What drafts cost when none is accepted, on a model of random weights.

    python benchmarks/speculation_cost.py MODEL DRAFT [CASE ...]

Sampled at a high temperature, such a model never repeats itself, so lookups are useless. Greedy, it
never agrees with another model. So each case is compared with plain steps of the same kind.
"""

import json
import random
import statistics
import sys
import time

from tokenloom import LLM

TOKENS = 256


def cases(draft: str) -> dict[str, tuple[dict | None, list[float]]]:
    model = {"method": "draft_model", "model": draft}
    return {
        "plain": (None, [2, 0]),
        "verify-4": ({"method": "ngram", "draft_len": 4, "adaptive": False}, [2]),
        "verify-7": ({"method": "ngram", "draft_len": 7, "adaptive": False}, [2]),
        "draft-4": (model | {"adaptive": False}, [0]),
        "look-ahead": ({"method": "lookahead", "adaptive": False}, [2]),
        "useless-ngram": ({"method": "ngram"}, [2]),
        "useless-draft": (model, [0]),
        "useless-lookahead": ({"method": "lookahead"}, [2]),
    }


def measure(llm: LLM, batch: int, temperature: float) -> dict[str, float]:
    """The median of three runs, whose prompts have 128 tokens."""
    runs = []
    for run in range(3):
        pick = random.Random(f"{run} {batch} {temperature}")
        prompts = [pick.choices(range(100, 30000), k=128) for _ in range(batch)]
        started = time.monotonic()
        results = llm.generate(
            prompts, max_tokens=TOKENS, temperature=temperature, seed=run, ignore_eos=True
        )
        seconds, aux = time.monotonic() - started, results[0].aux
        step = (aux.total_time_us - aux.first_token_time_us) / 1e3 / (aux.steps - 1)
        runs.append((batch * TOKENS / seconds, step, aux.drafted_tokens, aux.accepted_tokens))
    medians = (round(statistics.median(column), 3) for column in zip(*runs, strict=True))
    return dict(zip(("tok_s", "step_ms", "drafted", "accepted"), medians, strict=True))


if __name__ == "__main__":
    folder, draft, *names = sys.argv[1:]
    for name in names or cases(draft):
        speculation, temperatures = cases(draft)[name]
        with LLM(folder, speculation=speculation, max_batch_size=32, max_num_tokens=512) as llm:
            for temperature in temperatures:
                for batch in (1,) if speculation and "adaptive" in speculation else (1, 32):
                    row = {"case": name, "temperature": temperature, "batch": batch}
                    print(json.dumps(row | measure(llm, batch, temperature)), flush=True)
