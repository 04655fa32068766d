"""Counts each request's distinct results over random schedules. With `deterministic`, it has one.

    python -m benchmarks.determinism MODEL [--schedules 200] [--settings JSON]

MODEL is a name, a folder, or a shape of `make_checkpoint.py`, which gets random weights. A seed
decides a schedule: its requests and their batch mates, their arrivals, the token budget, what stays
in the prefix cache, who is preempted, and the drafts. Finished texts are scored too. A result is
all tokens, log-probabilities and alternatives, to the bit.

It prints one JSON line, and fails on a mismatch. It then also names the first operation that gave
two outputs for one input. `--settings '{"deterministic": false}'` shows the default mode.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tokenloom import LLM, Result
from tokenloom.engine.models.loading import dummy
from tokenloom.engine.worker import worker

Fields = dict[str, Any]
SAMPLING: list[Fields] = [
    {"temperature": 0.0, "logprobs": 0},
    {"temperature": 1.0, "logprobs": 3},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 1},
    {"temperature": 0.0, "logprobs": 5},
    {"temperature": 1.2, "top_k": 3, "logprobs": 5, "logprobs_mode": "processed"},
    {"temperature": 0.7, "min_p": 0.05, "frequency_penalty": 0.3, "logprobs": 2},
]
TEXT = (
    "A loom holds the warp under tension while the weaver passes the weft from side to side. "
    "The first looms hung from a branch, with stones for weights. Which came next, and why? "
)
COUNTED = "cached_tokens", "pauses", "paused_tokens", "drafted_tokens", "accepted_tokens"


class Schedules:
    """Runs a fixed set of requests in random schedules, and collects their distinct results."""

    def __init__(self, llm: LLM, requests: list[Fields], most_mates: int) -> None:
        self.llm, self.requests, self._most_mates = llm, requests, most_mates
        self._info = llm.info()
        self.results: dict[int, set[str]] = defaultdict(set)
        self.wrong_scores: set[int] = set()
        self.counts: Counter[str] = Counter()
        started = time.monotonic()
        self._alone = self.run_alone()
        self._step_seconds = (time.monotonic() - started) / sum(r.aux.steps for r in self._alone)

    @property
    def mismatches(self) -> int:
        return sum(len(found) - 1 for found in self.results.values()) + len(self.wrong_scores)

    def run_alone(self) -> list[Result]:
        """Run each request by itself, with nothing cached."""
        self.llm.set_limits(self._info["max_batch_size"], self._info["max_num_tokens"])
        results = []
        for index, request in enumerate(self.requests):
            self.llm.reset_prefix_cache()
            results.append(self.llm.generate(**request))
            self._collect(index, results[-1])
        return results

    def run(self, seed: int) -> None:
        """Run the schedule of that seed."""
        llm, rng = self.llm, random.Random(seed)
        chosen = rng.choices(range(len(self.requests)), k=rng.randint(1, 5))
        mates = [self._mate(rng) for _ in range(int((self._most_mates + 1) ** rng.random()) - 1)]
        requests = [self._with_drafts(index, rng) for index in chosen]
        scored = rng.choice([index for index, one in enumerate(self.requests) if _scorable(one)])
        requests += [self._scoring(scored)] * (rng.random() < 0.3)
        tokens = sum(len(request["prompt"]) for request in (*requests, *mates))
        budget = min(max(int(tokens / rng.uniform(0.5, 7)), 24), self._info["max_num_tokens"])
        llm.set_limits(min(budget, self._info["max_batch_size"]), budget)
        if rng.random() < 0.6:
            llm.reset_prefix_cache()

        others, futures = [llm.submit(**mate) for mate in mates], []
        for request in requests:
            time.sleep(rng.random() ** 2 * 2 * self._step_seconds)
            futures.append(llm.submit(**request))
        if rng.random() < 0.5:
            time.sleep(rng.uniform(0, 6) * self._step_seconds)
            paused = [one.request_id for one in rng.sample(futures, rng.randint(1, len(futures)))]
            for request_id in paused:
                llm.pause_request(request_id)
            if rng.random() < 0.5:
                self._evict()
            for request_id in paused:
                llm.resume_request(request_id)
        for index, future in zip(chosen, futures, strict=False):
            self._collect(index, future.result())
        for future in futures[len(chosen) :]:
            self._check_scores(scored, future.result())
        for future in others:
            future.result()

    def _mate(self, rng: random.Random) -> Fields:
        prompt = [rng.randrange(256) for _ in range(rng.randint(1, 6))]
        return {"prompt": prompt, "max_tokens": rng.randint(1, 10), **rng.choice(SAMPLING)}

    def _with_drafts(self, index: int, rng: random.Random) -> Fields:
        """Return a request, often with drafts of which the first few are right."""
        request, tokens = self.requests[index], self._alone[index].outputs[0].token_ids
        if rng.random() < 0.7 or {"beam_width", "top_p_decay"} & request.keys():
            return request
        return request | {"draft_tokens": [*tokens[: rng.randrange(5)], 7, 7]}

    def _scoring(self, index: int) -> Fields:
        request, result = self.requests[index], self._alone[index]
        return {
            "prompt": request["prompt"] + result.outputs[0].token_ids,
            "prompt_logprobs": request["logprobs"],
            "max_tokens": 1,
            "lora": request.get("lora"),
        }

    def _evict(self) -> None:
        """Fill the cache with sequences of one block, so that paused requests must recompute."""
        most = self._info["max_batch_size"]
        limits = self.llm.set_limits()
        self.llm.set_limits(most, max(most, limits["max_num_tokens"]))
        self.llm.generate([{"prompt": [9], "max_tokens": 2, "ignore_eos": True}] * most)
        self.llm.set_limits(limits["max_batch_size"], limits["max_num_tokens"])

    def _collect(self, index: int, result: Result) -> None:
        assert result.error is None, result.error
        outputs = [(one.token_ids, one.logprobs, one.top_logprobs) for one in result.outputs]
        self.results[index].add(repr(outputs))
        self.counts.update({"results": 1} | {name: result.aux[name] for name in COUNTED})

    def _check_scores(self, index: int, result: Result) -> None:
        output = self._alone[index].outputs[0]
        assert result.prompt_logprobs is not None, result.error
        self.counts["scored_texts"] += 1
        if result.prompt_logprobs[-len(output.token_ids) :] != output.logprobs:
            self.wrong_scores.add(index)


def _scorable(request: Fields) -> bool:
    return not {"logprobs_mode", "beam_width"} & request.keys()


def make_requests(text: list[int], lengths: list[int], output: int) -> list[Fields]:
    """Return a request for each length. Their prompts repeat themselves, and some share a start."""
    return [
        {
            "prompt": (text[index % 3 :] * length)[:length], "max_tokens": output, "seed": index,
            "ignore_eos": True, **SAMPLING[index % len(SAMPLING)],
        }
        for index, length in enumerate(lengths)
    ]  # fmt: skip


class Tracer:
    """Wraps the kernels, to find the first operation that gives two outputs for the same row."""

    def __init__(self) -> None:
        self.on, self.culprit = False, ""
        self._seen: dict[tuple[Any, ...], tuple[int, str]] = {}
        self._texts: list[int] = []  # For each token of the step, a hash of its text so far.
        self._kernels_for = worker.kernels_for

    def kernels_for(self, *arguments: Any) -> Any:
        kernels: Any = self._kernels_for(*arguments)
        for name in "linear", "normalize", "fused_moe", "log_softmax":
            setattr(kernels, name, self._traced(name, getattr(kernels, name)))
        attention, gather = kernels.attention, kernels.gather_tokens

        def traced_attention(*options: Any) -> Any:
            backend = attention(*options)
            traced: Any = self._traced("attention", backend)
            traced.plan, traced.graph_shapes = backend.plan, backend.graph_shapes
            return traced

        def gather_tokens(
            sequences: Any, shifts: Any, history: Any, tokens: Any, rows: Any
        ) -> None:
            gather(sequences, shifts, history, tokens, rows)
            if self.on:
                count = int(tokens.count)
                slots, ends = tokens.slots[:count].tolist(), tokens.cache_positions[:count].tolist()
                texts = {slot: history.tokens[slot, : max(ends) + 1].tolist() for slot in {*slots}}
                pairs = zip(slots, ends, strict=True)
                self._texts = [hash(tuple(texts[slot][: end + 1])) for slot, end in pairs]

        kernels.attention, kernels.gather_tokens = traced_attention, gather_tokens
        return kernels

    def _traced(self, name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def traced(x: Tensor, *arguments: Any, **options: Any) -> Any:
            if not self.on or self.culprit:
                return operation(x, *arguments, **options)
            inputs = [_hashes(x), *([self._texts] if name in ("attention", "fused_moe") else [])]
            if options.get("residual") is not None:
                inputs.append(_hashes(options["residual"]))
            result = operation(x, *arguments, **options)
            owner = arguments[name == "fused_moe"] if arguments else None  # It tells layers apart.
            layer = owner.keys.data_ptr() if name == "attention" else id(owner)
            where = f"{name} of {tuple(x.shape)}"
            where += f" by {tuple(owner.shape)}" if name == "linear" else ""
            for *row, output in zip(
                *inputs, _hashes(x if result is None else result), strict=False
            ):
                earlier, there = self._seen.setdefault((name, layer, *row), (output, where))
                if earlier != output and not self.culprit:
                    self.culprit = f"{where}, against {there}"
            return result

        return traced


def _hashes(rows: Tensor) -> list[int]:
    return [hash(row.tobytes()) for row in rows.contiguous().view(torch.uint8).cpu().numpy()]


def first_difference(schedules: Schedules, tracer: Tracer, seed: int) -> str:
    """Run a schedule again, kernel by kernel, and say where it parts from the requests alone."""
    schedules.llm.start_profile()  # Such steps use no CUDA graphs.
    tracer.on = True
    schedules.run_alone()
    for again in range(seed, seed + 4):
        if not tracer.culprit:
            schedules.run(again)
    return tracer.culprit or "no traced operation: look at sampling, the cache and the CUDA graphs"


def model_source(name: str, folder: Path) -> Fields:
    """Return the settings that name the model, after writing its config if it is a shape."""
    if "/" in name:
        return {"model": name}
    from benchmarks.make_checkpoint import describe

    describe(name, folder)
    return {"model": folder, "load_format": "dummy"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--schedules", type=int, default=200)
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--longest", type=int, default=1100, help="The longest prompt's tokens.")
    parser.add_argument("--mates", type=int, default=160, help="The most batch mates.")
    options, tracer = parser.parse_args(), Tracer()
    settings = {
        "deterministic": True, "max_model_len": 2048, "max_batch_size": 192,
        "max_num_tokens": 2048, "block_size": 64, "kv_cache_tokens": 192 * 64,
        "step_time_budget": 3600,
        "speculation": {"method": "ngram", "draft_len": 3, "adaptive": False, "max_batch_size": 6},
    } | options.settings  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        # A mixture's random embeddings are so large that they would hide what the layers add.
        plain_embeddings = patch.object(dummy, "ROUTING_DEVIATION", dummy.DEVIATION)
        with patch.object(worker, "kernels_for", tracer.kernels_for), plain_embeddings:
            llm = LLM(**model_source(options.model, Path(folder)), **settings)
        started, text = time.monotonic(), llm.generate(TEXT, max_tokens=1).prompt_token_ids
        text = text if len(set(text)) > 3 else list(range(100, 140))  # A shape knows no words.
        # Some outputs cross the edge of a block, a tile or a span of keys.
        lengths = [1, 5, 28, 60, 64, 90, 125, 140, 200, 260, 509, options.longest]
        requests = make_requests(text, [min(one, options.longest) for one in lengths], 8)
        schedules, first_bad = Schedules(llm, requests, options.mates), None
        for seed in range(options.schedules):
            schedules.run(seed)
            if first_bad is None and schedules.mismatches:
                first_bad = seed
        row = {
            "model": options.model, **options.settings, "schedules": options.schedules,
            "distinct_results": [len(found) for found in schedules.results.values()],
            "wrong_scores": len(schedules.wrong_scores), **schedules.counts,
            "seconds": round(time.monotonic() - started, 1),
        }  # fmt: skip
        print(json.dumps(row), flush=True)
        if first_bad is not None:
            culprit = first_difference(schedules, tracer, first_bad)
            print(f"Schedule {first_bad} differed first, in {culprit}")
        llm.close()
    sys.exit(first_bad is not None)


if __name__ == "__main__":
    main()
