"""How many KV blocks to allocate."""

import psutil
import torch

from tokenloom.engine.config import Config
from tokenloom.engine.errors import ConfigError

DEFAULT_GPU_SHARE = 0.9
DEFAULT_CPU_BYTES = 2 << 30  # the system commits pages only as they are written
_GRAPH_BYTES = 512 << 20  # kept for the graphs, which are captured after the cache is allocated
_CONTEXT_BYTES = 512 << 20  # CUDA's own, taken before anything can be measured


class Memory:
    """Counts from its creation, so that other users of the card are not taken for ours."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free_at_start = self._free() if device.type == "cuda" else 0

    def used(self) -> int:
        return self._free_at_start - self._free() + _CONTEXT_BYTES

    def kv_blocks(self, config: Config, block_size: int, block_bytes: int) -> int:
        """On a GPU, call this after the largest step, while torch still holds its memory."""
        gpu = self._device.type == "cuda"
        share = config.gpu_memory_utilization or DEFAULT_GPU_SHARE
        if config.kv_cache_tokens:
            wanted = -(-config.kv_cache_tokens // block_size) * block_bytes
        elif config.kv_cache_bytes or not gpu:
            wanted = config.kv_cache_bytes or DEFAULT_CPU_BYTES
        else:
            total = torch.cuda.mem_get_info(self._device)[1]
            wanted = min(int(share * total) - self.used(), self._free()) - _GRAPH_BYTES
            if wanted < block_bytes:
                raise ConfigError(
                    f"no room for a KV cache: the model and its largest step take "
                    f"{gib(self.used())} of the card's {gib(total)}, {gib(self._free())} is free, "
                    f"and gpu_memory_utilization is {share}; raise it, or lower max_num_tokens"
                )
        if wanted < block_bytes:
            raise ConfigError(f"kv_cache_bytes {wanted} is less than one block, {block_bytes}")
        room = self._free() if gpu else psutil.virtual_memory().total
        if wanted > room:
            raise ConfigError(f"a KV cache of {gib(wanted)} does not fit in {gib(room)}")
        return wanted // block_bytes

    def host_blocks(self, config: Config, block_bytes: int) -> int:
        wanted, room = config.host_cache_bytes or 0, psutil.virtual_memory().available
        if 0 < wanted < block_bytes:
            raise ConfigError(f"host_cache_bytes {wanted} is less than one block, {block_bytes}")
        if wanted > room:
            raise ConfigError(f"host_cache_bytes is {gib(wanted)}, and {gib(room)} is available")
        return wanted // block_bytes

    def _free(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
