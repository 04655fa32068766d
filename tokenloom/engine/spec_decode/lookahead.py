"""Lookahead decoding: the model guesses n-grams in the same pass that computes its real token.

The drafts form a tree. After a sequence's last real token, the *root*, come the first tokens of the
window's columns, which continue each other. Then comes the rest of each column, and then the
candidates. A tree mask hides the branches from each other. The model's own samples select the best
candidate, which the verifier then treats like any chain of drafts.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tokenloom.engine.config import Lookahead
from tokenloom.engine.errors import ConfigError
from tokenloom.engine.messages import SchedulerOutput
from tokenloom.engine.worker.hooks import Drafter, DraftRound, Logits, Sampler, WorkerContext
from tokenloom.kernels.data import Batch, SampleRows
from tokenloom.kernels.transfer import upload

_POOL = 512  # n-grams that a sequence keeps of those that its window gave
_SHORTLIST = 4  # continuations looked at for each candidate, since many are equal


@dataclass(frozen=True)
class _TreeLayout:
    """The shape of a tree of drafts, as tensors indexed by a token's offset from the root."""

    offsets: Tensor
    depths: Tensor  # a token's RoPE position minus the root's
    tree_mask: Tensor
    sampled: Tensor  # the offsets to sample after: the root, each column's end, all candidates


@dataclass(frozen=True)
class _Group:
    """The sequences of a step whose draft trees have the same shape.

    The tensors are int64 [sequences, 1].
    """

    shape: Lookahead
    layout: _TreeLayout
    slots: Tensor
    rows: Tensor
    sample_rows: Tensor


class LookaheadDrafter(Drafter):
    """Runs on every pipeline stage. `largest` is the largest shape that a request may ask for."""

    def __init__(self, context: WorkerContext, sampler: Sampler, largest: Lookahead) -> None:
        if any(context.spec.windows):
            raise ConfigError("lookahead cannot go with a sliding window; ngram speculation can")
        if not context.kv.is_uniform:
            raise ConfigError("lookahead needs one head size in all layers; use ngram speculation")
        self._context, self._sampler, self._history = context, sampler, context.history
        slots, zeros = context.limits.max_batch_size, self._history.lengths.new_zeros
        self._shapes = [largest] * slots
        self._layout = cache(lambda shape: _layout(shape, context.limits.device))
        self._tree_mask = context.inputs.tree_mask = zeros(context.limits.max_num_tokens, 2)
        self._windows = zeros(slots, largest.window, largest.depth)
        # An entry is the root's position when it was added, and then an n-gram.
        self._pools = zeros(slots, _POOL, 1 + largest.ngram)
        self._added = zeros(slots)  # how many n-grams each pool has ever been given

    def update_states(self, step: SchedulerOutput) -> None:
        if not (new_sequences := [new for new in step.new_sequences if new.sampling.lookahead]):
            return
        device, (_, window, depth) = self._pools.device, self._windows.shape
        for new in new_sequences:
            self._shapes[new.slot] = Lookahead(*new.sampling.lookahead or ())
        slots = upload(np.array([new.slot for new in new_sequences]), device)
        first = np.stack(
            [np.resize(new.tokens[-window * depth :], (window, depth)) for new in new_sequences]
        )
        self._windows[slots] = upload(first.clip(max=self._context.vocab_size - 1), device)
        self._pools.index_fill_(0, slots, -1)

    def propose(self, round_: DraftRound, batch: Batch) -> None:
        tokens, longest = self._history.tokens, int(batch.lengths[round_.indices].max())
        for group in self._groups(round_):
            slots, shape = group.slots, group.shape
            roots = self._history.lengths[slots]
            window = self._windows[slots[:, 0], : shape.window, : shape.depth]
            candidates = self._candidates(group, roots, tokens[:, :longest][slots[:, 0]])
            drafts = window[:, :, 0], window[:, :, 1:].flatten(1), candidates.flatten(1)
            tokens[slots, roots + group.layout.offsets[1:]] = torch.cat(drafts, dim=1)

    def prepare_tree(self, round_: DraftRound) -> None:
        for group in self._groups(round_):
            layout, rows = group.layout, group.rows + group.layout.offsets
            self._context.shifts[rows] += (layout.depths - layout.offsets).int()
            self._tree_mask[rows] = layout.tree_mask

    def sample_tree(self, round_: DraftRound) -> Tensor:
        self._tree_mask.zero_()
        context, groups = self._context, self._groups(round_)
        if not context.world.samples:
            return self._added.new_empty(sum(len(a.slots) * len(a.layout.sampled) for a in groups))
        tree_tokens = []
        for group in groups:
            sampled, sampler = group.layout.sampled, self._sampler
            positions = self._roots(group) + group.layout.depths[sampled] + 1
            columns = group.rows + sampled, group.slots.expand_as(positions), positions
            sample_rows = SampleRows(*(column.flatten().int() for column in columns))
            hidden = context.hidden.index_select(0, sample_rows.rows)
            values = context.model.logits(hidden, sample_rows.slots)
            logits = Logits(values, hidden, sample_rows, round_.slots, 0)
            tree_tokens.append(sampler.sample(logits, filtered=bool(sampler.states)).tokens)
        return torch.cat(tree_tokens).relu()

    def select_branch(self, round_: DraftRound, tree_tokens: Tensor) -> None:
        groups = self._groups(round_)
        parts = tree_tokens.split(
            [len(group.slots) * len(group.layout.sampled) for group in groups]
        )
        for group, part in zip(groups, parts, strict=True):
            shape, roots = group.shape, self._roots(group)
            sizes = [1, shape.window, shape.candidates * shape.depth]
            after_root, after_columns, after_candidates = part.view(len(roots), -1).split(sizes, 1)
            if self._context.world.embeds:
                self._advance_window(group, roots, after_columns)
            offsets = group.layout.sampled[-sizes[2] :].view(shape.candidates, -1)
            candidates = self._history.tokens[group.slots[:, None], roots[:, None] + offsets]
            due = after_candidates.reshape(candidates.shape).roll(1, 2)
            due[:, :, 0] = after_root
            self._keep_branch(
                group, roots, offsets[(candidates == due).cumprod(2).sum(2).argmax(1)]
            )

    def _candidates(self, group: _Group, roots: Tensor, past: Tensor) -> Tensor:
        """Return [sequences, candidates, depth]: what has followed the root's token before.

        Occurrences whose previous token matches too come first, and then the newest ones.
        """
        shape, pool, length = group.shape, self._pools[group.slots[:, 0]], past.shape[1]
        positions = torch.arange(length + _POOL, device=past.device)
        last, before = past.gather(1, roots.long()), past.gather(1, roots.long() - 1)
        seen = (past == last) & (positions[:length] + shape.depth <= roots)
        own = (positions[:length] + 1 + length * (past.roll(1, 1) == before)) * seen
        scores = torch.cat([own, pool[:, :, 0] * (pool[:, :, 1] == last)], dim=1)
        found = (scores * len(positions) + positions).topk(_SHORTLIST * shape.candidates).indices
        rows, ahead = positions[: len(past), None, None], positions[1 : shape.ngram]
        from_past = past[rows, (found[:, :, None] + ahead).clamp(max=length - 1)]
        from_pool = pool[rows, (found[:, :, None] - length).clamp(min=0), 1 + ahead]
        chains = torch.where(found[:, :, None] < length, from_past, from_pool)
        repeats = (chains[:, :, None] == chains[:, None]).all(3).tril(-1).any(2)
        first = repeats.int().argsort(dim=1, stable=True)[:, : shape.candidates]
        return chains[rows[:, 0], first].clamp(0, self._context.vocab_size - 1)

    def _advance_window(self, group: _Group, roots: Tensor, guesses: Tensor) -> None:
        """Add each column and its guess to the pool as an n-gram, and shift the window by one."""
        shape, slots = group.shape, group.slots
        window = self._windows[slots[:, 0], : shape.window, : shape.depth]
        stamps = roots.int()[:, None].expand(-1, shape.window, 1)
        entries = torch.cat([stamps, window, guesses[:, :, None]], dim=2)
        at = (self._added[slots] + group.layout.offsets[: shape.window]) % _POOL
        self._pools[slots, at, : 1 + shape.ngram] = entries
        self._added[slots] += shape.window
        self._windows[slots[:, 0], : shape.window, : shape.depth] = entries[:, :, 2:]

    def _keep_branch(self, group: _Group, roots: Tensor, offsets: Tensor) -> None:
        """Move the tokens at these offsets, and their KV, to just after the root."""
        history, slots, size = self._history, group.slots, self._context.limits.block_size
        chain = group.layout.offsets[: group.shape.ngram]
        sources, targets = roots + offsets, roots + chain[1:]
        history.tokens[slots, targets] = history.tokens[slots, sources]
        history.lengths[slots] = roots.int() + group.shape.ngram
        kv, table = self._context.kv.memory, self._context.kv.tables[0]
        moved = kv[:, :, table[slots, sources // size], :, sources % size]
        kv[:, :, table[slots, targets // size], :, targets % size] = moved
        if self._context.world.samples:
            sample_rows = self._context.inputs.sample_rows(None)
            rows = group.rows + torch.nn.functional.pad(offsets, (1, 0))
            sample_rows.rows[group.sample_rows + chain] = rows.int()
            sample_rows.positions[group.sample_rows + chain] = (roots + chain + 1).int()

    def _roots(self, group: _Group) -> Tensor:
        """Return each root's position. It is valid only after the model has run."""
        return self._history.lengths[group.slots].long() - group.shape.tokens - 1

    def _groups(self, round_: DraftRound) -> list[_Group]:
        """Group the round's sequences by the shape of their trees."""
        if round_.cached is None:
            shapes = [self._shapes[slot] for slot in round_.slots.tolist()]
            columns = np.stack([round_.slots, round_.rows, round_.sample_rows]).astype(np.int64)
            round_.cached = [
                _Group(
                    shape, self._layout(shape),
                    *upload(columns[:, [own == shape for own in shapes], None], round_.device),
                )
                for shape in dict.fromkeys(shapes)
            ]  # fmt: skip
        groups: list[_Group] = round_.cached
        return groups


def _layout(shape: Lookahead, device: torch.device) -> _TreeLayout:
    """Lay out the tree of one shape of lookahead."""
    depths, tree_mask, ends = list(range(shape.window + 1)), [(0, 0)] * (shape.window + 1), []
    columns = [(stem, shape.depth - 1) for stem in range(1, shape.window + 1)]
    for stem, length in columns + [(0, shape.depth)] * shape.candidates:
        # A token sees its own branch, and everything from the branch's stem back.
        for index in range(length):
            tree_mask.append((index + 1, len(depths) - stem))
            depths.append(stem + 1 + index)
        ends.append(len(depths) - 1 if length else stem)
    sampled = [0, *ends[: shape.window], *range(1 + shape.window * shape.depth, len(depths))]
    return _TreeLayout(
        torch.arange(len(depths), device=device),
        upload(np.array(depths), device),
        upload(np.array(tree_mask, np.int32), device),
        upload(np.array(sampled), device),
    )
