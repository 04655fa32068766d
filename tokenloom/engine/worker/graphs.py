"""CUDA graphs of the forward pass, one for each shape that steps are padded to."""

from collections.abc import Callable

import torch

from tokenloom.kernels.data import Shape


class Graphs:
    def __init__(self) -> None:
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    def capture(self, forward: Callable[[Shape], None], shapes: list[Shape]) -> None:
        """The current stream must not be the default one, and the planned step must be empty."""
        pool = torch.cuda.graph_pool_handle()
        for shape in sorted(shapes, reverse=True):  # the smaller ones reuse the largest's memory
            graph = self._graphs[shape] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            forward(shape)
            graph.capture_end()
            graph.replay()  # the first launch uploads it

    def run(self, forward: Callable[[Shape], None], shape: Shape) -> None:
        if graph := self._graphs.get(shape):
            graph.replay()
        else:
            forward(shape)
