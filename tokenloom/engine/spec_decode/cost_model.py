"""The cost model of adaptive speculation: which drafts are likely to save more time than they take.

Its unit of time is a step of one row without drafts.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.engine.kv_cache.specs import CacheSpec, only
from tokenloom.engine.messages import DraftCosts, Ints, WorkerInfo
from tokenloom.engine.models.spec import ModelSpec
from tokenloom.engine.scheduler.slots import Slots

_DECAY = 0.85  # what is left of a sequence's acceptance counts after each step with drafts
_OVERALL_DECAY = 0.98  # the same for the counts over all sequences, which a new one starts from
_PRIOR_WEIGHT = 2.0  # the drafts that the overall rate counts as for a new sequence
_MARGIN = 1.03  # drafting has costs that are not modelled
_TRIAL_PERIOD = 17  # steps; a prime, so that each micro-batch of a pipeline gets its turn
_TRIAL_SHARE = 0.015  # the share of the time that goes to trying drafts again
_CATCH_UP = 3  # times the modelled cost, since a draft model catches up outside CUDA graphs
_TRIAL_CHANCE = 0.9  # drafts are tried again only if this acceptance rate would pay


class DraftCostModel:
    """Estimates each sequence's acceptance rate, and chooses the draft lengths that pay."""

    def __init__(self, info: WorkerInfo) -> None:
        self._costs, self._steps = info.draft_costs, 0
        self._records = np.ones((info.max_batch_size, 2))  # by slot: drafts accepted and verified
        self._overall = np.array([0.7, 1.0])
        self._drafted_at = np.zeros(info.max_batch_size, np.int32)  # its length at its last drafts
        self._savings = 0.0  # the time that trials may still spend

    def reset_slot(self, slot: int) -> None:
        """Start a new sequence at the acceptance rate of all recent ones."""
        self._records[slot] = self._overall * (_PRIOR_WEIGHT / self._overall[1])
        self._drafted_at[slot] = 0

    def observe(self, slots: Slots, accepted: Ints, missed: np.ndarray) -> None:
        """Record how many drafts each slot accepted, and whether it then rejected one."""
        counts = np.stack([accepted, accepted + missed], axis=1)
        self._records[slots] = self._records[slots] * _DECAY + counts
        self._overall = self._overall * _OVERALL_DECAY ** len(slots) + counts.sum(0)

    def choose_depths(
        self, slots: Slots, depths: Ints, widths: Ints, lengths: Ints, rows: int
    ) -> Ints:
        """Return how many drafts each sequence should get to save time, up to `depths`.

        A sequence whose drafts form a tree, and so have a width, gets all of them or none.
        """
        if not depths.any():
            return depths
        each = self._costs.row + self._costs.key * lengths  # the cost of one more row
        plain = 1 + self._costs.row * (rows - len(each) - 1) + each.sum()
        lone = self._costs.lone if rows == 1 else 0  # a saving that any draft forfeits
        best = partial(self._best_depths, depths, widths, each, plain, lone)
        chosen = best(self._records[slots, 0] / self._records[slots, 1])
        self._steps, self._savings = self._steps + 1, self._savings + _TRIAL_SHARE * (plain - lone)
        # Retry speculation now and then, to refresh the acceptance estimate.
        if not self._steps % _TRIAL_PERIOD:
            at = np.flatnonzero((chosen == 0) & (best(np.full(len(slots), _TRIAL_CHANCE)) > 0))
            prices = each[at] * np.maximum(widths[at], 1) + lone
            at = at[self._choose_trials(slots[at], lengths[at], prices)]
            chosen[at] = np.where(widths[at], depths[at], 1)
        self._drafted_at[slots[chosen > 0]] = lengths[chosen > 0]
        return chosen

    def _choose_trials(self, slots: Slots, lengths: Ints, prices: np.ndarray) -> Slots:
        """Choose the sequences that get drafts again, to refresh their acceptance estimates.

        Those that have gone longest without drafts come first, as far as the time set aside allows.
        """
        costs, behind = self._costs, lengths - self._drafted_at[slots]
        order = np.argsort(-behind, kind="stable")
        # A draft model must first compute the tokens that it has missed.
        totals = (
            costs.level + (prices + _CATCH_UP * costs.level * costs.row * behind)[order].cumsum()
        )
        tried: NDArray[np.intp] = order[totals <= self._savings]
        self._savings -= totals[len(tried) - 1] if len(tried) else 0
        self._savings *= len(tried) < len(slots)
        self._records[slots[tried]] /= 2
        return tried

    def _best_depths(
        self,
        depths: Ints,
        widths: Ints,
        each: np.ndarray,
        plain: float,
        lone: float,
        chances: np.ndarray,
    ) -> Ints:
        """Return the depths that give the most tokens for the time, at these acceptance rates."""
        levels = np.arange(1, depths.max() + 1)
        # [sequences, levels]: the chance that a draft is accepted, and what it costs
        gains = chances[:, None] ** levels * (levels <= depths[:, None])
        prices = (each * np.where(widths, widths / np.maximum(depths, 1), 1))[:, None]
        surplus = gains - prices * (len(each) / plain)
        if widths.any():
            whole = (surplus * (gains > 0)).sum(1, keepdims=True) > 0
            wanted, first = whole & (gains > 0), len(levels) - 1
        else:
            wanted, first = surplus > 0, 0
        tokens = len(each) + (gains * wanted).sum(0).cumsum()
        times = plain + (prices * wanted).sum(0).cumsum() + self._costs.level * levels
        rates = (tokens / times)[first:]
        pays = rates.max() > _MARGIN * len(each) / (plain - lone)
        best: Ints = wanted[:, : (first + rates.argmax() + 1) * pays].sum(1, dtype=np.int32)
        return best


class _Device(NamedTuple):
    """Rough costs of a kind of device. The unit of time is the time to read one parameter."""

    layer: float  # the time to launch a layer, whatever its size
    rows: float  # the rows of a step that takes twice as long as a step of one
    lone: float = 0  # what a layer saves in a step of one token


_GPU, _CPU = _Device(layer=30e6, rows=150, lone=20e6), _Device(layer=1e6, rows=8)


def draft_costs(spec: ModelSpec, draft: ModelSpec | None, gpu: bool, tp: int) -> DraftCosts:
    """Estimate what speculation costs, from the sizes of the model and of its draft model."""
    device = _GPU if gpu else _CPU

    def step(model: ModelSpec) -> float:
        layers, head = model.num_layers, model.vocab_size * model.hidden_size
        return (layers * model.layer_parameters + head) / tp + layers * device.layer

    caches = only(CacheSpec, spec.cache_specs())
    keys = 2 * sum(cache.width for cache in caches if not cache.cross) / tp
    row = 1 / device.rows
    for moe in spec.moe_modules:  # in a small batch, another row reads other experts
        unread = 1 - moe.router.top_k / moe.experts.count
        routed = moe.router.top_k * moe.experts.expert(0).parameters(active=True)
        row += routed * unread / tp / step(spec)
    level, lone = step(draft) if draft else 0, spec.num_layers * device.lone
    return DraftCosts(row, *(time / step(spec) for time in (keys, level, lone)))
