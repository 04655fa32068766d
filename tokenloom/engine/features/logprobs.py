"""Log-probabilities under the model's own distribution: before penalties, temperature, filters."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.features.protocols import Gathered, Logits
from tokenloom.engine.frames import Join
from tokenloom.kernels.transfer import download, upload

_LOWEST = -9999.0  # in place of minus infinity, which JSON cannot carry


class Logprobs:
    name = "logprobs"

    def __init__(self, slots: int) -> None:
        self._alternatives = np.full(slots, -1)

    def join(self, joins: list[Join]) -> list[int]:
        for join in joins:
            wanted = join.sampling.logprobs
            self._alternatives[join.slot] = -1 if wanted is None else wanted
        return [join.slot for join in joins if join.sampling.logprobs is not None]

    def observe(self, logits: Logits) -> Callable[[Tensor], Gathered]:
        asking = np.flatnonzero(self._alternatives[logits.slots] >= 0)
        if not len(asking):
            return lambda _: list
        slots, counts = logits.slots[asking], self._alternatives[logits.slots[asking]]
        rows = upload(asking, logits.values.device)
        logprobs = logits.values[rows]
        torch.log_softmax(logprobs, 1, out=logprobs)

        def collect(tokens: Tensor) -> Gathered:
            drawn = tokens[rows, None].clamp(0, logprobs.shape[1] - 1)  # a failed draw is no id
            own = logprobs.gather(1, drawn.long())[:, 0]
            top = logprobs.topk(min(int(counts.max()), logprobs.shape[1]))
            found = (own.clamp(min=_LOWEST), top.indices, top.values.clamp(min=_LOWEST))
            copies = [download(part) for part in found]

            def gathered() -> list[tuple[int, Any]]:
                columns = slots.tolist(), counts.tolist(), *(copy.tolist() for copy in copies)
                return [
                    (slot, (logprob, ids[:count], values[:count]))
                    for slot, count, logprob, ids, values in zip(*columns, strict=True)
                ]

            return gathered

        return collect
