"""Repetition, presence and frequency penalties."""

import torch
from torch import Tensor

from tokenloom.kernels.data import Draws, History


def penalize(logits: Tensor, draws: Draws, history: History, settings: Tensor) -> None:
    repetition, presence, frequency, prompt_length = settings[draws.slots, :, None].unbind(1)
    places = torch.arange(int(draws.places.max()), device=logits.device)
    ids = history.tokens[draws.slots, : len(places)].long()
    before = (places < draws.places[:, None]) & (ids < logits.shape[1])
    ids *= before
    seen = torch.zeros_like(logits).scatter_add_(1, ids, before.float()) > 0
    output = before & (places >= prompt_length)
    counts = torch.zeros_like(logits).scatter_add_(1, ids, output.float())
    scaled = torch.where(logits < 0, logits * repetition, logits / repetition)
    logits.copy_(torch.where(seen, scaled, logits) - frequency * counts - presence * (counts > 0))
