"""The KV cache's memory and block tables on one rank.

The memory is a stack of *planes*, each with a cell of keys and a cell of values for every page. All
cache groups lay their layers over the same planes, since a page belongs to one group at a time. A
layer's keys are one plane, so attention reads neighbouring pages from neighbouring memory. Layers
that are narrower than a cell, such as a draft model's, share one. The recurrent layers of a hybrid
model keep their state apart, in `state_memory.py`.
"""

import math
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.errors import ConfigError
from tokenloom.engine.kv_cache.specs import CacheSpec, StateSpec, group_layers, only
from tokenloom.engine.messages import SchedulerOutput, StateCopy
from tokenloom.engine.models.specs.model import ModelSpec
from tokenloom.engine.worker.memory import Limits
from tokenloom.engine.worker.state_memory import StateMemory, snapshot_pages
from tokenloom.kernels.data import FP8, LayerCache
from tokenloom.kernels.recurrent import LayerState
from tokenloom.kernels.regions import region_on
from tokenloom.kernels.transfer import SlotSettings, upload
from tokenloom.parallel.world import WorldConfig

DRAFT_HEAD = -1  # in place of a kind of heads, it stands for the layers of a draft head


@dataclass(frozen=True)
class _Placement:
    """Where a layer's keys and values lie in each page of its group."""

    spec: CacheSpec
    dtype: torch.dtype
    group: int
    plane: int
    offset: int  # in bytes, from the start of the cell


class PagedKVCache:
    """This rank's KV memory and block tables. It has a single block until `allocate` sizes it."""

    def __init__(
        self, spec: ModelSpec, draft: ModelSpec | None, world: WorldConfig, limits: Limits
    ) -> None:
        def attention(model: ModelSpec | None, *share: int) -> list[CacheSpec]:
            return only(CacheSpec, model.cache_specs(*share)) if model else []

        self.groups = group_layers(attention(spec), attention(draft))
        self.windows = windows = list(self.groups.windows)
        self._limits = limits
        self.region = region_on(limits.device)  # for all that `sleep` may drop at either level
        # FP8 is kept as bytes, which all of torch's indexing can move.
        self._dtype = torch.uint8 if limits.fp8_kv else limits.dtype
        stage, share = spec.layers_by_stage(world.pp)[world.stage], (world.tensor_rank, world.tp)
        grouped = zip(self.groups.of_layers, attention(spec, *share), strict=True)
        layers = [(group, own, self._dtype) for group, own in grouped if own.layer in stage]
        drafted = []
        if draft and (world.samples if spec.draft_head else world.embeds):
            grouped = zip(self.groups.of_draft_layers, attention(draft, *share), strict=True)
            drafted = [(group, own, limits.dtype) for group, own in grouped]
        # A stage without attention still has pages, for its snapshots.
        stand_in = 0, attention(spec, *share)[0], self._dtype
        self._cell_bytes, placements = _place(layers + drafted or [stand_in], limits.block_size)
        self._first, self._planes = placements[0], 1 + max(one.plane for one in placements)
        # Whether a token lies at the same place in every layer's head, and so in `memory`'s.
        self.is_uniform = len({one.spec.head_dim * one.dtype.itemsize for one in placements}) == 1
        own, self._draft = placements[: len(layers)], placements[len(layers) :][: len(drafted)]
        self._own = [placement for placement in own if not placement.spec.cross]
        self._cross = [placement for placement in own if placement.spec.cross]
        self._scales: list[Tensor | None] = [None] * len(self._own)

        self.snapshot_pages = snapshot_pages(spec, world.tp, len(windows), limits)
        recurrent = [one for one in only(StateSpec, spec.cache_specs(*share)) if one.layer in stage]
        self.state: StateMemory | None = None
        if recurrent:
            self.state = StateMemory(recurrent, self._cell_bytes, limits, self.region.empty)
            self._planes = max(self._planes, math.ceil(self.state.cells / self.snapshot_pages / 2))
        self.page_bytes = 2 * self._planes * self._cell_bytes
        self.block_bytes = self.page_bytes * len(windows)  # for a block in every group

        # Attention looks up one block past a sequence's end, and never reads it.
        width = max(limits.max_model_len, limits.max_encoder_len) // limits.block_size + 2
        tables = len(windows) + bool(self._cross)
        self.host_tables = np.zeros((tables, limits.max_batch_size, width), np.int32)
        self.tables = upload(self.host_tables, limits.device)
        # By slot: the length of the sequence's encoder output.
        self.cross_lengths = SlotSettings(limits.max_batch_size, 1, np.int32, limits.device)
        self._host_cache: HostCache | None = None
        self.allocate(1)

    def set_scales(self, scales: Tensor | None) -> None:
        """Take a checkpoint's scales for FP8, [layers, (keys, values)], before any KV is stored."""
        if scales is not None:
            self._scales = [layer.to(self._limits.device, copy=True) for layer in scales]
            self.allocate(1)

    def allocate(self, blocks: int) -> None:
        """Replace the memory. It is not cleared: attention reads only what was written."""
        self.pages = blocks * len(self.windows)
        # With one cell more, the view of a layer at an offset ends inside the memory.
        size = self.pages * self.page_bytes + self._cell_bytes
        self._bytes = self.region.empty([size], dtype=torch.uint8, device=self._limits.device)
        # [planes, keys and values, pages, heads, block size, head dim], for moving whole pages.
        self.memory = self._view(self._first, self._planes)
        self.planes = self._bytes[: -self._cell_bytes].view(-1, self.pages, self._cell_bytes)
        caches = {
            placement.spec.layer: replace(self._layer_cache(placement), scales=scales)
            for placement, scales in zip(self._own, self._scales, strict=True)
        }
        for placement in self._cross:
            cross = replace(self._layer_cache(placement), lengths=self.cross_lengths.tensor[:, 0])
            caches[placement.spec.layer] = replace(caches[placement.spec.layer], cross=cross)
        by_layer: dict[int, LayerCache | LayerState] = {**caches}
        if state := self.state:
            by_layer |= {one.layer: state.states.layer(at) for at, one in enumerate(state.specs)}
        self.layers = [by_layer[layer] for layer in sorted(by_layer)]
        self.draft_layers = [self._layer_cache(placement) for placement in self._draft]

    def add_host_cache(self, blocks: int) -> None:
        """Set host memory aside for the blocks that the device evicts."""
        self._host_cache = HostCache(self, blocks)

    def layer_memories(self, group: int, kind: int, layers: range) -> list[Tensor]:
        """Return the memory of those of `layers` that are in a cache group and of a kind of heads.

        Each is [keys and values, pages, kv heads, block size, head dim].
        """
        alike = self._draft if kind == DRAFT_HEAD else [a for a in self._own if a.spec.kind == kind]
        chosen = (one for one in alike if one.group == group and one.spec.layer in layers)
        return [self._view(one, 1)[0, :, :, : one.spec.kv_heads] for one in chosen]

    def update(self, step: SchedulerOutput) -> None:
        """Apply a step's block table entries, its moves to and from the host, and its copies."""
        if step.blocks:
            self._set_table_entries(step.blocks)
        # These come second, since `blocks` may still have entries of a slot's last sequence.
        for group, first, pages, slots in step.shared_blocks:
            columns, device = slice(first, first + len(pages)), self._limits.device
            self.host_tables[group, slots, columns] = pages
            self.tables[group, upload(np.array(slots), device), columns] = upload(pages, device)
        # Whatever follows the stores may overwrite a stored page, and a copy may read a loaded one.
        if self._host_cache:
            self._host_cache.store(step.stores)
        for copy in step.state_copies:
            self._copy_state(copy)
        if self._host_cache:
            self._host_cache.load(step.loads)
        for source, target in zip(step.copies[::2], step.copies[1::2], strict=True):
            self.memory[:, :, target] = self.memory[:, :, source]

    def close(self) -> None:
        """Free the memory, on the device and on the host. The cache cannot be used again."""
        self._host_cache = self.state = None
        del self.region, self._bytes, self.memory, self.planes, self.layers, self.draft_layers

    def _copy_state(self, copy: StateCopy) -> None:
        source, target, state = copy.source, copy.target, self.state
        if copy.partial_blocks:  # all are read before any is written, since they may overlap
            pages = upload(np.reshape(copy.partial_blocks, (-1, 2)).T, self._limits.device)
            self.planes.index_copy_(1, pages[1], self.planes.index_select(1, pages[0]))
        if state is None:
            return
        if isinstance(target, list):
            state.save(state.rows[source], self.planes, target)
        elif isinstance(source, int):
            state.rows[target] = state.rows[source]
        else:
            if len(copy.loads) < len(source):  # page 0 stands in for those that the host has
                state.restore(state.rows[target], self.planes, [max(page, 0) for page in source])
            if copy.loads and self._host_cache:
                self._host_cache.load_into(state.rows[target], copy.loads)

    def _set_table_entries(self, entries: list[int]) -> None:
        *where, pages = np.array(entries).reshape(-1, 4).T
        cells, host = np.ravel_multi_index(where, self.host_tables.shape), self.host_tables.ravel()
        host[cells] = pages
        # Read back, so that two entries for one cell agree: the device writes them in any order.
        changes = upload(np.stack([cells, host[cells]]), self._limits.device)
        self.tables.view(-1).index_copy_(0, changes[0], changes[1].int())

    def _view(self, placement: _Placement, planes: int) -> Tensor:
        """View the memory of whole cells as heads of one layer's size and dtype.

        The layer's own heads come first, and any others belong to other layers.
        """
        plane_bytes = 2 * self.pages * self._cell_bytes
        start = placement.plane * plane_bytes + placement.offset
        cells = self._bytes[start : start + planes * plane_bytes].view(placement.dtype)
        head = self._limits.block_size, placement.spec.head_dim
        return cells.view(planes, 2, self.pages, -1, *head)

    def _layer_cache(self, placement: _Placement) -> LayerCache:
        memory = self._view(placement, 1)[0]
        keys, values = memory.view(FP8) if placement.dtype == torch.uint8 else memory
        spec = placement.spec
        return LayerCache(keys, values, self.tables[placement.group], spec.window, kind=spec.kind)


def _place(
    layers: list[tuple[int, CacheSpec, torch.dtype]], block_size: int
) -> tuple[int, list[_Placement]]:
    """Lay out each group's layers in its page. Return a cell's bytes, and each layer's place.

    A page is made of equal *cells*, each large enough for one block of the widest layer's keys.
    """
    head_bytes = [block_size * spec.head_dim * dtype.itemsize for _, spec, dtype in layers]
    sizes = [head * spec.kv_heads for head, (_, spec, _) in zip(head_bytes, layers, strict=True)]
    unit = math.lcm(*head_bytes)  # kernels step from page to page in whole heads
    cell = math.ceil(max(sizes) / unit) * unit
    used, placements = Counter[int](), []
    for (group, spec, dtype), size in zip(layers, sizes, strict=True):
        if used[group] % cell + size > cell:
            used[group] += -used[group] % cell
        placements.append(_Placement(spec, dtype, group, *divmod(used[group], cell)))
        used[group] += size
    return cell, placements


_STAGING_BYTES = 512 << 20
Copies = Sequence[Sequence[int]]  # each is (page, host page)


@dataclass
class _Outgoing:
    """A staging buffer for pages on their way to the host."""

    buffer: Tensor
    emptied: torch.cuda.Event | None
    host_pages: set[int]  # the host pages that it is on its way to


class HostCache:
    """Keeps the blocks that the device has evicted, in pinned host memory.

    A block's layers lie far apart on the device, so it passes through a staging buffer. The step
    waits only for the copy into that buffer, while the slow copy to the host runs beside it.
    """

    def __init__(self, kv: PagedKVCache, blocks: int) -> None:
        self._kv, pages = kv, blocks * len(kv.windows)
        like = self._pages()
        self._host = torch.empty(pages, *like.shape[1:], dtype=like.dtype)
        self._at_once = min(max(_STAGING_BYTES // kv.page_bytes, 1), pages)
        shape = self._at_once, *like.shape[1:]
        new_buffer = partial(kv.region.empty, shape, dtype=like.dtype, device=like.device)
        self._stream = torch.cuda.Stream() if like.is_cuda else None
        # One buffer fills while the other empties. Loads have a third, so both ways run at once.
        self._outgoing = deque(
            _Outgoing(new_buffer(), torch.cuda.Event() if like.is_cuda else None, set())
            for _ in range(2)
        )
        self._incoming = new_buffer()
        if like.is_cuda:
            self._pin(self._host)

    def store(self, copies: Copies) -> None:
        """Start to copy the pages that a step evicts to the host."""
        for pages, host_pages in self._batches(copies):
            self._outgoing.rotate()
            outgoing = self._outgoing[0]
            if outgoing.emptied:
                outgoing.emptied.wait()
            staged = outgoing.buffer[: len(host_pages)]
            torch.index_select(self._pages(), 0, pages, out=staged)
            outgoing.host_pages = set(host_pages)
            if self._stream:
                self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for host_page, page in zip(host_pages, staged, strict=True):
                    self._host[host_page].copy_(page, non_blocking=True)
                if outgoing.emptied:
                    outgoing.emptied.record()

    def load(self, copies: Copies) -> None:
        """Copy the pages that a step needs from the host."""
        for pages, host_pages in self._batches(copies):
            self._wait_for_stores(host_pages)
            staged = self._incoming[: len(host_pages)]
            for host_page, page in zip(host_pages, staged, strict=True):
                page.copy_(self._host[host_page], non_blocking=True)
            self._pages().index_copy_(0, pages, staged)

    def load_into(self, row: Tensor, parts: Copies) -> None:
        """Copy pages from the host into a row of bytes. Each part is (index there, host page)."""
        self._wait_for_stores([host_page for _, host_page in parts])
        size = self._kv.page_bytes
        for index, host_page in parts:
            if len(part := row[index * size : (index + 1) * size]):
                page = self._host[host_page].view(-1).view(torch.uint8)
                part.copy_(page[: len(part)], non_blocking=True)

    def _wait_for_stores(self, host_pages: list[int]) -> None:
        for outgoing in self._outgoing:
            if outgoing.emptied and not outgoing.host_pages.isdisjoint(host_pages):
                outgoing.emptied.wait()

    def _batches(self, copies: Copies) -> Iterator[tuple[Tensor, list[int]]]:
        for start in range(0, len(copies), self._at_once):
            pages, host_pages = np.array(copies[start : start + self._at_once]).T
            yield upload(pages, self._incoming.device), host_pages.tolist()

    def _pages(self) -> Tensor:
        """Return the device's memory, with the page as its first axis."""
        return self._kv.memory.movedim(2, 0)

    def _pin(self, memory: Tensor) -> None:
        """Pin memory in place, since torch would round a pinned buffer up to a power of two."""
        if memory.nbytes:
            if int(
                status := torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)
            ):
                raise ConfigError(f"the system will not pin host_cache_bytes of memory: {status}")
            weakref.finalize(self, _unpin, memory, self._incoming.device).atexit = False


def _unpin(memory: Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):  # a finalizer may run on any thread, the caller's too
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
