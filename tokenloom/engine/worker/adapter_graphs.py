"""Warms up the steps that have adapters: at start if the settings expect any, or at first use."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom.engine.worker import warmup
from tokenloom.engine.worker.runner import Runner
from tokenloom.kernels.data import Shape
from tokenloom.kernels.interface import Kernels


class AdapterGraphs:
    """Each part runs once, on a GPU that has slots. All ranks of a tensor group must call it."""

    def __init__(self, runner: Runner, kernels: Kernels) -> None:
        self._runner, self._kernels = runner, kernels
        self._rehearsed = self._captured = not runner.hidden.is_cuda

    def rehearse(self) -> None:
        """Compile the kernels, and have torch set the largest step's memory aside."""
        runner = self._runner
        if runner.features.adapters.slots and not self._rehearsed:
            with self._adapted():
                with self._kernels.compiling():
                    runner.forward(Shape(len(runner.hidden)))
                    warmup.visit_graph_shapes(runner)
                runner.forward(Shape(len(runner.hidden)))
            self._rehearsed = True

    def capture(self) -> None:
        runner = self._runner
        self.rehearse()
        if runner.features.adapters.slots and not self._captured:
            with self._adapted():
                runner.forward.capture(sorted(runner.attention.graph_shapes, reverse=True))
            self._captured = True

    @contextmanager
    def _adapted(self) -> Iterator[None]:
        """Between two steps, whose sequences an empty plan leaves alone."""
        warmup.clear(self._runner)
        self._runner.features.adapters.switch(True)
        yield
        self._runner.features.adapters.switch(False)
