"""Output tokens a second on the CPU in float32, beside transformers' `generate`.

    python benchmarks/cpu.py [MODEL]

128 tokens in and 64 out, prefill included. The two take turns, and the figure is the median.
"""

import json
import random
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from tokenloom import LLM

PROMPT, OUTPUT = 128, 64
ROUNDS = {1: 15, 16: 7}  # by batch size


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with LLM(name, device="cpu", dtype="float32") as llm:
        engines = {
            "tokenloom": lambda ids: llm.generate(
                ids, max_tokens=OUTPUT, ignore_eos=True, temperature=0
            ),
            "transformers": lambda ids: peer.generate(
                torch.tensor(ids), max_new_tokens=OUTPUT, min_new_tokens=OUTPUT, do_sample=False
            ),
        }
        for batch, rounds in ROUNDS.items():
            speeds: dict[str, list[float]] = {engine: [] for engine in engines}
            for _ in range(rounds):
                prompts = [random.choices(range(100, 30000), k=PROMPT) for _ in range(batch)]
                for engine, generate in engines.items():
                    started = time.perf_counter()
                    generate(prompts)
                    speeds[engine].append(batch * OUTPUT / (time.perf_counter() - started))
            medians = {engine: round(statistics.median(runs), 1) for engine, runs in speeds.items()}
            ratios = sorted(
                round(ours / its, 2) for ours, its in zip(*speeds.values(), strict=True)
            )
            print(json.dumps({"batch": batch, **medians, "ratios": ratios}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
