"""Concurrent requests of mixed length on a T5-large shape, against transformers' batched generate.

    python benchmarks/encoder_decoder.py [FOLDER] [--requests 64]

It writes random weights to the folder if that has none. Inputs have 16 to 512 tokens. transformers
decodes a batch until its longest output ends, so outputs of one length are its best case.
"""

import argparse
import os
import random
import time
from collections.abc import Callable
from pathlib import Path

import make_checkpoint
import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM

from tokenloom import LLM, Request

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def fastest(run: Callable[[], object], times: int) -> float:
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def ours(llm: LLM, inputs: list[list[int]], outputs: list[int], width: int) -> float:
    requests = [Request(ids, max_tokens=n) for ids, n in zip(inputs, outputs, strict=True)]

    def run() -> None:
        llm.reset_prefix_cache()
        llm.reset_stats()
        results = llm.generate(requests, temperature=0, ignore_eos=True, beam_width=width)
        assert [len(result.outputs[0].token_ids) for result in results] == outputs

    seconds, steps = fastest(run, 3), llm.iteration_stats()
    encoding = [(s["encoder_tokens"], round(s["latency_ms"])) for s in steps if s["encoder_tokens"]]
    gap = np.median(np.diff([step["time"] for step in steps])) * 1e3
    print(f"  {len(steps)} steps, median {gap:.2f} ms; encoder (tokens, ms to land): {encoding}")
    return seconds


def theirs(model: torch.nn.Module, inputs: list[list[int]], longest: int, width: int) -> float:
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, inputs)], batch_first=True).to(DEVICE)

    def run() -> None:
        model.generate(
            ids, attention_mask=ids != 0, num_beams=width, do_sample=False,
            min_new_tokens=longest, max_new_tokens=longest,
        ).cpu()  # fmt: skip

    return fastest(run, 2)


def main(folder: Path, count: int, longest: int) -> None:
    if not (folder / "config.json").exists():
        make_checkpoint.main("t5-large", folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE).eval()
    pick, vocabulary = random.Random(0), range(3, model.config.vocab_size)
    inputs = [pick.choices(vocabulary, k=pick.randint(16, 512)) for _ in range(count)]
    workloads = {
        "equal outputs": (inputs, [longest] * count, 1),
        "mixed outputs": (inputs, [pick.randint(longest // 8, longest) for _ in inputs], 1),
        "4 beams": (inputs, [longest // 2] * count, 4),
        "one request": (inputs[:1], [longest // 2], 1),
    }
    with LLM(folder, dtype=DTYPE, kv_cache_tokens=count * 1024 + 4096) as llm:
        print(llm.info()["world"]["device"], llm.stats()["start_seconds"])
        for name, (own, outputs, width) in workloads.items():
            speed = sum(outputs) / ours(llm, own, outputs, width)
            other = sum(outputs) / theirs(model, own, max(outputs), width)
            print(f"{name}: {speed:.0f} tokens/s, transformers {other:.0f}: {speed / other:.1f}x")


if __name__ == "__main__":
    default = Path(os.environ.get("TMPDIR", "/tmp"), "models", "t5-large")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=default)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=128)
    given = parser.parse_args()
    main(given.folder, given.requests, given.output_tokens)
