import pytest

from tokenloom import LLM


@pytest.fixture(scope="session")
def llm(tiny):
    """The tiny Llama, whose tokens are bytes."""
    with LLM(tiny("llama"), dtype="float32", kv_cache_tokens=4096, max_batch_size=16) as llm:
        yield llm
