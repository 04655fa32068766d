"""A step's token ids and places, from the history: a program a sequence. Bound by latency."""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.data import Draws, History, Tokens
from tokenloom.kernels.gpu.device import Gpu


@triton.jit
def _gather_tokens(
    sequences, history, lengths, ids, slots, places, draw_rows, draw_slots, draw_places,
    HISTORY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sequence = sequences + tl.program_id(0) * 5
    slot, first, count = tl.load(sequence), tl.load(sequence + 1), tl.load(sequence + 2)
    first_draw, draws = tl.load(sequence + 3), tl.load(sequence + 4)
    length = tl.load(lengths + slot)
    for start in range(0, count, TILE):
        offsets = start + tl.arange(0, TILE)
        inside = offsets < count
        found = tl.load(history + slot.to(tl.int64) * HISTORY + length + offsets, inside)
        tl.store(ids + first + offsets, found, inside)
        tl.store(slots + first + offsets, slot, inside)
        tl.store(places + first + offsets, length + offsets, inside)
        draw = offsets - (count - draws)
        drawn = inside & (draw >= 0)
        tl.store(draw_rows + first_draw + draw, first + offsets, drawn)
        tl.store(draw_slots + first_draw + draw, slot, drawn)
        tl.store(draw_places + first_draw + draw, length + offsets + 1, drawn)
    tl.debug_barrier()
    tl.store(lengths + slot, length + count, count > 0)


def gather_tokens(
    gpu: Gpu, sequences: Tensor, history: History, tokens: Tokens, draws: Draws
) -> None:
    gpu.launch(
        _gather_tokens, (sequences.shape[0],),
        sequences, history.tokens, history.lengths, tokens.ids, tokens.slots, tokens.places,
        draws.rows, draws.slots, draws.places,
        HISTORY=history.tokens.stride(0), TILE=512,
    )  # fmt: skip
