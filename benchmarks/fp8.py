"""The offline workloads on the 8B shape with FP8 weights and KV. Prints a JSON line for each.

    python benchmarks/fp8.py [--repeats N] [WORKLOAD ...]

The weights are as random as make_checkpoint.py's, but the loader is handed them on the GPU, which
spares writing and reading 16 GB. With a checkpoint at hand, this measures the same:

    tokenloom bench MODEL --quantization fp8 --kv-cache-dtype fp8
"""

import argparse
import json
import math
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from make_checkpoint import describe

from tokenloom import LLM
from tokenloom.bench.offline import measure

WORKLOADS = ["single", "batch32", "short", "mixed", "prefill", "long"]


@dataclass
class Stored:
    """What the loader uses of safetensors' lazy slice."""

    tensor: torch.Tensor

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def get_dtype(self) -> str:
        return "BF16"

    def __getitem__(self, index: tuple[slice, ...]) -> torch.Tensor:
        return self.tensor[index]


@contextmanager
def random_llm(shape: str, **settings: str) -> Iterator[LLM]:
    torch.manual_seed(0)
    noise = torch.empty(1 << 30, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)

    def random(name: str, size: torch.Size) -> Stored:
        start = zlib.crc32(name.encode()) % (len(noise) - math.prod(size))
        tensor = noise[start : start + math.prod(size)].view(size)
        return Stored(tensor if len(size) > 1 else torch.ones_like(tensor))

    with tempfile.TemporaryDirectory() as folder:
        stored = {name: random(name, size) for name, size in describe(shape, Path(folder)).items()}
        Path(folder, "model.safetensors").touch()
        file = SimpleNamespace(keys=stored.keys, get_slice=stored.get)
        torch.cuda.synchronize()
        with mock.patch("tokenloom.engine.models.loader.safe_open", return_value=file):
            llm = LLM(folder, **settings)
        with llm:
            yield llm


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with random_llm("llama-8b", quantization="fp8", kv_cache_dtype="fp8") as engine:
        print(json.dumps(engine.stats()["memory"]), flush=True)
        for workload in options.workloads:
            print(json.dumps(measure(engine, workload, options.repeats)), flush=True)
