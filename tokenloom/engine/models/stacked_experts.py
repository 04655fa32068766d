"""Reads experts that a checkpoint stacks in two tensors, as if each had its own three."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenloom.engine.models.spec import Names
from tokenloom.parallel.shards import even_share


@dataclass(frozen=True)
class _Rows:
    """Some rows of one expert, with the methods of safetensors' lazy slices."""

    stack: Any
    expert: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.stack.get_shape()[2]]

    def get_dtype(self) -> str:
        return str(self.stack.get_dtype())

    def __getitem__(self, index: tuple[slice, slice]) -> Tensor:
        rows = self.rows[index[0]]
        part: Tensor = self.stack[self.expert, rows.start : rows.stop, index[1]]
        return part


def unstack_experts(stored: dict[str, Any], names: Names) -> None:
    """In place. transformers holds them so, and saves them so without `save_original_format`."""
    if (own := names.experts) is None:
        return
    parts = {"gate_up_proj": (own.gate, own.up), "down_proj": (own.down,)}
    for name, stack in list(stored.items()):
        block, _, kind = name.rpartition(".experts.")
        if kind in parts and len(shape := stack.get_shape()) == 3:
            del stored[name]
            for index, part in enumerate(parts[kind]):
                rows = even_share(shape[1], index, len(parts[kind]))
                for expert in range(shape[0]):
                    stored[f"{block}.experts.{expert}.{part}.weight"] = _Rows(stack, expert, rows)
