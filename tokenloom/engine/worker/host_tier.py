"""Blocks that the device's cache has evicted, in the host's pinned memory.

A block's layers lie far apart on the device, so it passes through a staging buffer. The step waits
only for the copy into that; the slow one to the host runs beside it.
"""

import weakref
from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.errors import ConfigError
from tokenloom.engine.worker.kv_store import KVStore
from tokenloom.kernels.transfer import upload

_STAGING_BYTES = 512 << 20  # twice: one fills while the other empties
Moves = Sequence[Sequence[Sequence[int]]]  # by layer group: (block, host block)


class HostTier:
    def __init__(self, kv: KVStore, blocks: int) -> None:
        self._kv, like = kv, kv.groups[0]
        # [blocks, layers, keys and values, kv heads, block size, head dim]
        self._shapes = [(*group.shape[:2], *group.shape[3:]) for group in kv.groups]
        self._host = [torch.empty(blocks, *shape, dtype=like.dtype) for shape in self._shapes]
        size = (
            min(max(_STAGING_BYTES // kv.block_bytes, 1), blocks) * kv.block_bytes // like.itemsize
        )
        self._stream = torch.cuda.Stream() if like.is_cuda else None
        self._staging = cycle(
            [(like.new_empty(size), torch.cuda.Event() if like.is_cuda else None) for _ in range(2)]
        )
        self._at_once = size * like.itemsize // kv.block_bytes
        for memory in self._host if like.is_cuda else ():
            self._pin(memory)

    def store(self, moves: Moves) -> None:
        for group, blocks, places, staged, emptied in self._batches(moves):
            torch.index_select(self._kv.groups[group].movedim(2, 0), 0, blocks, out=staged)
            if self._stream:
                self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for place, block in zip(places, staged, strict=True):
                    self._host[group][place].copy_(block, non_blocking=True)
                if emptied:
                    emptied.record()

    def load(self, moves: Moves) -> None:
        if self._stream and any(moves):
            torch.cuda.current_stream().wait_stream(self._stream)  # one may be on its way there
        for group, blocks, places, staged, _ in self._batches(moves):
            for place, block in zip(places, staged, strict=True):
                block.copy_(self._host[group][place], non_blocking=True)
            self._kv.groups[group].movedim(2, 0).index_copy_(0, blocks, staged)

    def _batches(self, moves: Moves):  # type: ignore[no-untyped-def]
        for group, own in enumerate(moves):
            shape = self._shapes[group]
            for start in range(0, len(own) if shape[0] else 0, self._at_once):
                blocks, places = np.array(own[start : start + self._at_once]).T
                buffer, emptied = next(self._staging)
                if emptied:
                    emptied.wait()
                staged = buffer[: len(blocks) * int(np.prod(shape))].view(-1, *shape)
                yield group, upload(blocks, buffer.device), places.tolist(), staged, emptied

    def _pin(self, memory: Tensor) -> None:
        """In place: torch's own pinned memory comes in powers of two."""
        if memory.nbytes:
            if int(
                status := torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
            ):
                raise ConfigError(f"the system will not pin host_cache_bytes of memory: {status}")
            weakref.finalize(self, _unpin, memory).atexit = False


def _unpin(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
