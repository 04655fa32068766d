"""Speculation on real text: tokens a step, and speed, one greedy request at a time.

    python benchmarks/speculation_text.py [TARGET DRAFT]

With one torch thread, speed is by the process's CPU time, so other load on the machine counts less.
"""

import json
import sys
import time

import torch

from tokenloom import LLM

MODELS = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 80
CODE = """def total_weight(parcels, limit):
    acc = 0
    for parcel in parcels:
        if parcel.weight > limit:
            raise ValueError(f"parcel {parcel.number} is too heavy")
        acc += parcel.weight
    return acc"""
NOTICE = (
    "The ferry to the north island leaves at seven every morning, exept on Sundays, when it leaves "
    "at nine. Tickets are sold at the harbour ofice and on board. Bicycles travel free, but there "
    "is room for only twelve of them, so cyclists should come early in the sumer months."
)
RECORD = json.dumps(
    {"name": "Harbour Lights", "kind": "lighthouse", "height": 31, "open": False, "colour": "white"}
    | {"keepers": ["day shift", "night shift"], "built": 1884, "range": "18 nautical miles"},
    indent=2,
)
PROMPTS = {
    "copy": [
        f"Rename the variable acc to total, and give the whole function.\n\n{CODE}",
        f"Correct the spelling, and change nothing else.\n\n{NOTICE}",
        f"Set open to true, and give the whole JSON object.\n\n{RECORD}",
        f"Add a docstring to this function.\n\n{CODE}",
    ],
    "open": [
        "Write a short story about a moth that is afraid of the dark.",
        "Why are there two tides a day?",
        "Suggest a plan for learning to cook in a month.",
        "What should I think about before buying a used bicycle?",
    ],
}


def measure(target: str, speculation: dict | None, expected: dict[str, list[int]]) -> None:
    with LLM(target, dtype="float32", speculation=speculation, prefix_cache=False) as llm:
        on_one_core = torch.get_num_threads() == 1 and llm.info()["world"]["device"] == "CPU"
        clock = time.process_time if on_one_core else time.monotonic
        llm.generate("Hello", max_tokens=8)
        for name, prompts in PROMPTS.items():
            tokens = steps = same = 0
            started = clock()
            for prompt in prompts:
                chat = [{"role": "user", "content": prompt}]
                result = llm.generate(messages=chat, max_tokens=TOKENS, temperature=0)
                ids = result.outputs[0].token_ids
                same += ids == expected.setdefault(prompt, ids)
                tokens, steps = tokens + len(ids), steps + len(ids) - result.aux.accepted_tokens
            row = {"speculation": speculation, "prompts": name, "equal_to_plain": same}
            row["tokens_per_step"] = round(tokens / steps, 2)
            print(json.dumps(row | {"tok_s": round(tokens / (clock() - started), 1)}), flush=True)


if __name__ == "__main__":
    target, draft = sys.argv[1:] or MODELS
    methods = (
        {"method": "ngram"},
        {"method": "draft_model", "model": draft},
        {"method": "lookahead"},
    )
    outputs: dict[str, list[int]] = {}
    measure(target, None, outputs)
    for method in methods:
        for adaptive in False, True:
            measure(target, method | {"adaptive": adaptive}, outputs)
