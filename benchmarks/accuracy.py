"""Compares a server's log-probabilities with transformers' in float32, beside its own in bfloat16.

    python benchmarks/accuracy.py record URL FILE       while the server runs
    python benchmarks/accuracy.py compare MODEL FILE    once it has given the GPU back

Each batch takes another path through the kernels. The figure is the mean absolute error of the
chosen tokens' log-probabilities; the exit status is 1 if ours is above twice transformers'.
"""

import json
import random
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

CHECKED = 4  # requests of each batch


def record(url: str, path: Path) -> None:
    rng = random.Random(0)

    def ids(count: int) -> list[int]:
        return rng.choices(range(100, 30000), k=count)

    def complete(prompt: list[int]) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": 64, "ignore_eos": True, "seed": len(prompt)}
        data = json.dumps(body | {"logprobs": 0, "return_token_ids": True}).encode()
        with urllib.request.urlopen(f"{url}/v1/completions", data) as reply:
            choice = json.load(reply)["choices"][0]
        return {"ids": prompt + choice["token_ids"], "ours": choice["logprobs"]["token_logprobs"]}

    prefix = ids(1024)
    batches = {
        "1 row, 2,000 tokens": [ids(2000)],
        "16 rows": [ids(100 + index) for index in range(16)],
        "160 rows": [ids(20 + index) for index in range(160)],
        "48 rows behind one prefix": [prefix + ids(1 + index) for index in range(48)],
    }
    with ThreadPoolExecutor(160) as clients:
        found = {
            name: list(clients.map(complete, batch))[-CHECKED:] for name, batch in batches.items()
        }
    path.write_text(json.dumps(found))


def compare(folder: str, path: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    batches = json.loads(path.read_text())

    @torch.no_grad()
    def logprobs(record: dict[str, Any]) -> torch.Tensor:
        ids, count = torch.tensor(record["ids"], device="cuda"), len(record["ours"])
        logits = model(ids[None, :-1], logits_to_keep=count).logits[0].float()
        return logits.log_softmax(1).gather(1, ids[-count:, None])[:, 0].cpu()

    rounded = {name: torch.cat(list(map(logprobs, batch))) for name, batch in batches.items()}
    model.float()  # exact: the checkpoint is stored in bfloat16
    worst = 0.0
    for name, batch in batches.items():
        truth = torch.cat(list(map(logprobs, batch)))
        served = torch.tensor([record["ours"] for record in batch]).flatten()
        ours, theirs = ((found - truth).abs().mean().item() for found in (served, rounded[name]))
        print(json.dumps({"batch": name, "ours": round(ours, 4), "transformers": round(theirs, 4)}))
        worst = max(worst, ours / theirs)
    sys.exit(worst > 2)


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
