"""CUDA graphs of one function, by its argument."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import torch

Size = TypeVar("Size", bound=Hashable)
Value = TypeVar("Value")


class Graphs(Generic[Size, Value]):
    """The function may depend on nothing but its argument and buffers that never move."""

    def __init__(self, function: Callable[[Size], Value]) -> None:
        self.function = function
        self._graphs: dict[Size, tuple[torch.cuda.CUDAGraph, Value]] = {}

    def capture(self, sizes: Iterable[Size]) -> None:
        """The largest first: the others reuse its memory. The stream must not be the default."""
        pool = torch.cuda.graph_pool_handle()
        for size in sizes:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            self._graphs[size] = graph, self.function(size)
            graph.capture_end()
            graph.replay()  # the first launch uploads it

    def clear(self) -> None:
        self._graphs.clear()

    def __call__(self, size: Size) -> Value:
        """A graph's value lasts until the next call."""
        if size not in self._graphs:
            return self.function(size)
        graph, value = self._graphs[size]
        graph.replay()
        return value
