"""The KV cache's size on a card whose readings the test makes up."""

from types import SimpleNamespace

import pytest
import torch

from tokenloom import Config, ConfigError
from tokenloom.engine.worker.memory import MemoryProfiler

GIB, BLOCK = 1 << 30, 1 << 20
RESERVED = 1  # GiB: CUDA's context, and the graphs that are yet to come


@pytest.fixture
def blocks(monkeypatch):
    def on_80_gib(taken_by_others, **settings):
        """The model and its largest step take 20 GiB, beside the context."""
        free = [(80 - taken_by_others) * GIB - GIB // 2]
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free[0], 80 * GIB))
        memory = MemoryProfiler(torch.device("cuda"))
        free[0] -= 20 * GIB
        return memory.kv_blocks(Config("m", **settings), 16, BLOCK)

    return on_80_gib


@pytest.mark.parametrize(("share", "gib"), [(None, 72), (0.5, 40), (1, 80)])
def test_gpu_memory_utilization_is_a_share_of_the_card_for_everything(blocks, share, gib):
    assert blocks(0, gpu_memory_utilization=share) * BLOCK == (gib - 20 - RESERVED) * GIB


def test_what_others_hold_is_not_taken_for_ours_and_is_left_to_them(blocks):
    assert blocks(30, gpu_memory_utilization=0.5) * BLOCK == (40 - 20 - RESERVED) * GIB
    assert blocks(50, gpu_memory_utilization=0.5) * BLOCK == (30 - 20 - RESERVED) * GIB


def test_a_size_that_cannot_be_had_is_refused_with_the_figures(blocks):
    with pytest.raises(ConfigError, match=r"take 20\.5 GiB of the card's 80\.0 GiB.* is 0\.25"):
        blocks(0, gpu_memory_utilization=0.25)
    with pytest.raises(ConfigError, match=r"60\.0 GiB does not fit in 59\.5 GiB"):
        blocks(0, kv_cache_bytes=60 * GIB)


def state_slots(monkeypatch, weights_gib, state_mb, **settings):
    free = [80 * GIB - GIB // 2]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free[0], 80 * GIB))
    memory = MemoryProfiler(torch.device("cuda"))
    free[0] -= weights_gib * GIB
    limits = SimpleNamespace(max_batch_size=512)
    return memory.state_slots(Config("m", **settings), limits, state_mb * 10**6)


def test_recurrent_states_take_up_to_half_of_what_the_weights_leave(monkeypatch):
    assert state_slots(monkeypatch, 18, 50) == 256
    assert state_slots(monkeypatch, 52, 151) == 56  # 17 GiB are left, and 60 states fit in half
    assert state_slots(monkeypatch, 69, 151) == 1
    assert state_slots(monkeypatch, 52, 151, max_batch_size=100) == 100
    with pytest.raises(ConfigError, match=r"max_batch_size is 256, .* 36\.0 GiB, .* 27\.5 GiB"):
        state_slots(monkeypatch, 52, 151, max_batch_size=256)
