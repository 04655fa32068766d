"""A step's token ids and places, from the history."""

import torch
from torch import Tensor

from tokenloom.kernels.data import Draws, History, Tokens


def gather_tokens(sequences: Tensor, history: History, tokens: Tokens, draws: Draws) -> None:
    slots, firsts, counts, _, draw_counts = sequences.long().T
    owners = torch.repeat_interleave(counts)
    total = len(owners)
    offsets = torch.arange(total, device=owners.device) - firsts[owners]
    token_slots = slots[owners]
    places = history.lengths[token_slots] + offsets
    tokens.ids[:total] = history.tokens[token_slots, places]
    tokens.slots[:total] = token_slots
    tokens.places[:total] = places
    history.lengths.index_add_(0, slots, counts.int())

    rows = (offsets >= (counts - draw_counts)[owners]).nonzero()[:, 0]
    draws.rows[: len(rows)] = rows
    draws.slots[: len(rows)] = token_slots[rows]
    draws.places[: len(rows)] = places[rows] + 1
