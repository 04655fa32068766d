import gc
import os
from contextlib import nullcontext

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before Triton is imported

from tests.support import checkpoints
from tokenloom import LLM

gc.set_threshold(20_000)  # torch and transformers leave the collector a million objects to walk


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("ray"):
            assert item.path.parent.name == "serve", "tests/run looks for Ray's tests only there"
            if "TOKENLOOM_TESTS_ISOLATED" not in os.environ:
                item.add_marker(pytest.mark.skip(reason="starts Ray: tests/run isolates it"))


@pytest.fixture(scope="session", autouse=True)
def no_collection_at_each_start():
    """In a process as full as this one, it takes longer than a tiny model's start."""
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():
            patch.setattr("tokenloom.engine.llm.starting_an_engine", nullcontext)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random checkpoint, by its name in `checkpoints.FAMILIES`."""
    folders = {}

    def folder(name):
        if name not in folders:
            folders[name] = checkpoints.write(name, tmp_path_factory.mktemp(name))
        return folders[name]

    return folder


@pytest.fixture(scope="session")
def llm(tiny):
    """The tiny Llama, whose tokens are bytes."""
    with LLM(tiny("llama"), dtype="float32", kv_cache_tokens=4096, max_batch_size=16) as llm:
        yield llm
