"""The device's half of beam search: picks the beams that go on, so that no step waits for the host.

The beams of a request run in lock-step, each in its own slot. `scheduling/beams.py` follows a step
behind, keeps the ones that have ended, and says when to stop.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.features.by_slot import BySlot, Rows
from tokenloom.engine.features.protocols import Drawn, Gathered, Logits
from tokenloom.engine.features.toolkit import Toolkit
from tokenloom.engine.frames import Join
from tokenloom.kernels.transfer import download, upload

# In the ranking, a dead beam's candidates come before those that end, and those before padding.
_DEAD, _ENDS = -1e30, -2e30


@dataclass(frozen=True)
class _Grid:
    """The step's searches, as [searches, widest]. A beam's column is its sample."""

    leaders: list[tuple[int, int]]  # each search's first slot, and its width
    members: Tensor  # index among the rows of beams
    rows: Tensor
    slots: Tensor
    real: Tensor  # false for padding
    cells: Tensor  # the real ones, flattened
    ends: Tensor  # [searches, 1, most end tokens], padded with -1
    diversity: Tensor  # [searches, 1]
    columns: Tensor  # [widest]
    earlier: Tensor  # [widest, widest]: the second is before the first
    depth: int  # of a beam's best tokens, so many hold enough that do not end
    scored: bool  # some search wants each token's own log-probability


class Beams(BySlot[Join]):
    name = "beams"

    def __init__(self, tools: Toolkit) -> None:
        super().__init__()
        # By slot: the sum of log-probabilities, and the rank among its request's beams.
        self._standing = tools.top_p.new_zeros(len(tools.top_p), 2)
        self._raw: Tensor | None = None

    def state(self, join: Join) -> Join | None:
        return join if join.sampling.beams else None

    def join(self, joins: list[Join]) -> None:
        super().join(joins)
        if own := [join for join in joins if join.sampling.beams]:
            device = self._standing.device
            standing = upload(np.array([join.standing[1:] for join in own], np.float32), device)
            self._standing[upload(np.array([join.slot for join in own]), device)] = standing

    def apply(self, logits: Logits) -> None:
        """The other stages act on log-probabilities, which are not normalised again."""
        if not (rows := self.rows(logits)):
            return
        rows.prepared = rows.prepared or _grid(rows, logits.values.shape[1])
        values = _own(logits, rows)
        torch.log_softmax(values, 1, out=values)
        if values is not logits.values:
            logits.values[rows.on_device] = values
        self._raw = values.clone() if rows.prepared.scored else None

    def choose(self, logits: Logits, drawn: Drawn) -> Gathered:
        if not (rows := self.rows(logits)):
            return list
        grid, values = rows.prepared, _own(logits, rows)
        top, (sums, ranks) = values.topk(grid.depth), self._standing[grid.slots].unbind(2)
        tokens, scores = top.indices[grid.members], top.values[grid.members] + sums[..., None]
        keys = scores.clamp(min=_DEAD) + (grid.diversity * ranks)[..., None]
        keys = keys.where(grid.real[..., None], -torch.inf).flatten(1)
        tokens, scores = tokens.flatten(1), scores.flatten(1)
        ending = (tokens[..., None] == grid.ends).any(2)
        # The best of all may end the search's hypotheses, and the best that do not end go on.
        both = torch.stack([keys, keys.clamp(max=_ENDS).where(ending, keys)], dim=1)
        picks = both.topk(len(grid.columns)).indices
        parents, picks = picks // grid.depth, picks.flatten(1)
        tokens = tokens.gather(1, picks).view_as(parents)
        scores = scores.gather(1, picks).view_as(parents)

        columns = _columns(parents[:, 1], grid)
        target = grid.rows.gather(1, columns).take(grid.cells)
        if drawn.sources is None:
            drawn.sources = logits.draws.slots.clone()
        sources = grid.slots.gather(1, parents[:, 1])
        drawn.sources[target] = sources.take(grid.cells).int()
        drawn.tokens[target] = tokens[:, 1].take(grid.cells).int()
        standing = torch.stack([scores[:, 1], grid.columns.expand_as(columns)], dim=2)
        self._standing[grid.slots.gather(1, columns).take(grid.cells)] = standing.flatten(0, 1)[
            grid.cells
        ]

        fields = [scores, parents, tokens, columns[:, None].expand_as(parents)]
        if self._raw is not None:
            at = grid.members.gather(1, parents.flatten(1)).view_as(parents)
            fields += [self._raw[at, tokens], values[at, tokens] - values.logsumexp(1)[at]]
        found = download(torch.stack(fields, dim=3))  # as float32, which is exact for the ids

        def gathered() -> list[tuple[int, Any]]:
            pairs = zip(grid.leaders, found.tolist(), strict=True)
            return [(slot, (best[:width], alive[:width])) for (slot, width), (best, alive) in pairs]

        return gathered


def _own(logits: Logits, rows: Rows[Join]) -> Tensor:
    return logits.values if len(rows) == len(logits.values) else logits.values[rows.on_device]


def _columns(parents: Tensor, grid: _Grid) -> Tensor:
    """A parent's best child stays in its place, and the others take those of childless beams.

    So little KV moves, and none that is read is also written.
    """
    moves = ((parents[:, :, None] == parents[:, None]) & grid.earlier).any(2)
    taken = ((parents[:, :, None] == grid.columns) & grid.real[:, :, None]).any(1)
    free = taken.byte().argsort(dim=1, stable=True)
    return free.gather(1, (moves.cumsum(1) - 1).clamp(min=0)).where(moves, parents)


def _grid(rows: Rows[Join], vocab_size: int) -> _Grid:
    searches: dict[float, dict[int, int]] = {}
    for index, join in enumerate(rows.states):
        searches.setdefault(join.standing[0], {})[join.sample] = index
    widest = max(map(len, searches.values()))
    members = np.array([[own.get(at, own[0]) for at in range(widest)] for own in searches.values()])
    real = np.arange(widest) < np.array([[len(own)] for own in searches.values()])
    given = [rows.states[first].sampling for first in members[:, 0]]
    settings = [sampling.beams for sampling in given if sampling.beams]
    most_ends = max(len(beams.ends) for beams in settings)
    ends = [[beams.ends + [-1] * (most_ends + 1 - len(beams.ends))] for beams in settings]
    slots = np.array(rows.slots)[members]
    return _Grid(
        leaders=list(zip(slots[:, 0].tolist(), real.sum(1).tolist(), strict=True)),
        members=rows.upload(members),
        rows=rows.upload(rows.indices[members]),
        slots=rows.upload(slots),
        real=rows.upload(real, np.bool_),
        cells=rows.upload(np.flatnonzero(real)),
        ends=rows.upload(ends),
        diversity=rows.upload([[beams.diversity] for beams in settings], np.float32),
        columns=rows.upload(np.arange(widest)),
        earlier=rows.upload(np.tri(widest, k=-1), np.bool_),
        depth=min(widest + most_ends, vocab_size),
        scored=any(sampling.scores_tokens for sampling in given),
    )
