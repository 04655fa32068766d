"""Operations on the token history: a step's inputs, embeddings, forks and speculative drafts."""

import torch
from torch import Tensor

from tokenloom.kernels.codes import UNUSED_SAMPLE
from tokenloom.kernels.data import History, SampleRows, Tokens


def gather_tokens(
    sequences: Tensor, shifts: Tensor, history: History, tokens: Tokens, sample_rows: SampleRows
) -> None:
    """Implement `Kernels.gather_tokens`."""
    slots, firsts, counts, _, sample_counts = sequences.long().T
    owners = torch.repeat_interleave(counts)
    total = len(owners)
    offsets = torch.arange(total, device=owners.device) - firsts[owners]
    token_slots = slots[owners]
    positions = history.lengths[token_slots] + offsets
    tokens.ids[:total] = history.tokens[token_slots, positions]
    tokens.slots[:total] = token_slots
    tokens.cache_positions[:total] = positions
    tokens.positions[:total] = positions + shifts[:total]
    shifts[:total] = 0
    history.lengths.index_add_(0, slots, counts.int())

    rows = (offsets >= (counts - sample_counts)[owners]).nonzero()[:, 0]
    sample_rows.rows[: len(rows)] = rows
    sample_rows.slots[: len(rows)] = token_slots[rows]
    sample_rows.positions[: len(rows)] = positions[rows] + 1


def embed(ids: Tensor, weight: Tensor, first: int, vocab_size: int, out: Tensor) -> None:
    """Implement `Kernels.embed`."""
    rows = ids - first
    held = rows.clamp(0, len(weight) - 1)
    found = weight.index_select(0, held).masked_fill_((held != rows)[:, None], 0)
    given = (ids >= vocab_size)[:, None]
    out.copy_(torch.where(given, out, found) if first == 0 else found.masked_fill_(given, 0))


def fork_sequences(
    slots: Tensor, sources: Tensor, history: History, kv: Tensor, table: Tensor, uniform: bool
) -> None:
    """Implement `Kernels.fork_sequences`."""
    moves = slots != sources
    slots, sources = slots[moves].long(), sources[moves].long()
    if not len(slots):
        return
    lengths = history.lengths[slots].long()
    full, tails = lengths // kv.shape[4], lengths % kv.shape[4] > 0
    for rows, counts in (history.tokens, lengths), (table, full):
        rows = rows[:, : int(counts.max())]
        past = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
        rows[slots] = torch.where(past, rows[sources], rows[slots])
    kv[:, :, table[slots, full][tails]] = kv[:, :, table[sources, full][tails]]


def propose_ngrams(
    slots: Tensor, depths: Tensor, history: History, ngram: int, vocab_size: int
) -> None:
    """Implement `Kernels.propose_ngrams`."""
    roots = history.lengths[slots, None].long()
    positions = torch.arange(int(roots.max()) + 1, device=slots.device)
    past = history.tokens[:, : len(positions)][slots]
    matching, matched = positions < roots, torch.zeros_like(past)
    for back in range(ngram):
        own = past.gather(1, (roots - back).clamp(min=0))
        matching = matching & (past.roll(back, 1) == own) & (positions >= back)
        matched += matching
    found = ((matched * len(positions) + positions) * (positions < roots)).argmax(1, keepdim=True)
    ahead = torch.arange(int(depths.max()), device=slots.device)
    drafts = past.gather(1, found + 1 + ahead % (roots - found)).clamp(max=vocab_size - 1)
    row, offset = (ahead < depths[:, None]).nonzero().T
    history.tokens[slots[row], roots[row, 0] + 1 + offset] = drafts[row, offset]


def start_drafts(
    plan: Tensor, history: History, cache_positions: Tensor, states: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor]:
    """Implement `Kernels.start_drafts`."""
    slots, rows, depths = plan
    levels, real = torch.arange(len(ends), device=plan.device)[:, None], depths > 0
    roots = torch.where(real, history.lengths[slots], 1)
    rows = torch.where(real, rows + roots - 1 - cache_positions[rows], 0)
    targets = torch.where(levels < depths, roots + 1 + levels, -1).int()
    level, sequence = (targets >= 0).nonzero().T
    ends[level, slots[sequence]] = targets[level, sequence]
    positions = roots - 1 + torch.minimum(levels, depths)
    return states[rows], torch.cat([history.tokens[slots, roots][None], positions.int(), targets])


def accept_drafts(sequences: Tensor, tokens: Tensor, history: History) -> None:
    """Implement `Kernels.accept_drafts`."""
    slots, _, _, firsts, sample_counts = sequences[sequences[:, 4] > 0].long().T
    owners = torch.repeat_interleave(sample_counts)
    start = history.lengths[slots] - sample_counts + 1
    offsets = torch.arange(len(owners), device=owners.device) - firsts[owners]
    wrong = tokens != history.tokens[slots[owners], start[owners] + offsets]
    accepted = (sample_counts - 1).scatter_reduce(0, owners[wrong], offsets[wrong], "amin")
    history.tokens[slots, start + accepted] = tokens[firsts + accepted].relu()
    history.lengths[slots] = (start + accepted).int()
    tokens.masked_fill_(offsets > accepted[owners], UNUSED_SAMPLE)
