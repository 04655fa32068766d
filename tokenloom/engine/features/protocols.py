"""How a feature takes part in a step. The runner knows these, and no feature by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tokenloom.engine.frames import Ints, Join, Step
from tokenloom.kernels.data import Draws


@dataclass(frozen=True)
class Logits:
    values: Tensor  # float32 [rows, vocabulary]
    draws: Draws
    slots: Ints  # the host's copy of each row's slot


Gathered = Callable[[], list[tuple[int, Any]]]
"""Called once the step has ended: a slot and a value for each row that asked."""


class Feature(Protocol):
    """Owns its state by slot, and rebuilds it from a join alone."""

    def join(self, joins: list[Join]) -> list[int]:
        """The slots that use it. While no running one does, the runner skips it."""


class InputProvider(Feature, Protocol):
    def provide(self, step: Step) -> None:
        """Before the model: fill buffers that it reads. Graphs hold their addresses."""


class LogitsStage(Feature, Protocol):
    def apply(self, logits: Logits) -> None:
        """Before the draw: edit the logits in place."""


class OutputCollector(Feature, Protocol):
    name: str

    def observe(self, logits: Logits) -> Callable[[Tensor], Gathered]:
        """Sees the model's own logits. What it returns is called with the drawn tokens."""
