"""Attends long prompts to expanded keys and values, which takes a half to a third of the FLOPs.

The keys and values of a whole context would not fit, so they are made in *passes*, each of which
fills a workspace of fixed size. A pass gathers some latents from the cache, multiplies them by the
up projection, and attends to the result. A context that spans several passes carries its outputs
from one to the next in float32, with their log-sum-exps. A pass has two kinds of int32 rows:

    span  the prompt's last token in the step, the first of SPAN keys
    item  tokens, first token, first key, end key, the first key's row, 1 in its last pass
"""

from dataclasses import dataclass, field

import triton
import triton.language as tl

from tokenloom.kernels.gpu.attention.flash import NO_SCORE, accumulate, cache_row
from tokenloom.kernels.gpu.device import await_inputs

SPAN = 64  # A prompt's keys take whole spans of the workspace, so that no tile needs a mask.
_SPAN = tl.constexpr(SPAN)


@dataclass
class Pass:
    """The spans and the items of one pass."""

    spans: list[tuple[int, ...]] = field(default_factory=list)
    items: list[tuple[int, ...]] = field(default_factory=list)


def plan_passes(prompts: list[tuple[int, int, int]], capacity: int, tile: int) -> list[Pass]:
    """Divide prompts among passes of `capacity` keys, with items of `tile` tokens.

    A prompt is its first token, its number of tokens and an upper bound on its length.
    """
    passes = [Pass()]
    for first, count, length in prompts:
        begin = 0
        while begin < length:
            if len(passes[-1].spans) * SPAN == capacity:
                passes.append(Pass())
            own, row = passes[-1], len(passes[-1].spans) * SPAN
            end = min(begin + capacity - row, triton.cdiv(length, SPAN) * SPAN)
            own.spans += [(first + count - 1, key) for key in range(begin, end, SPAN)]
            for offset in reversed(range(0, count, tile)):  # The longest comes first.
                size = min(tile, count - offset)
                if (seen := length - count + offset + size) > begin:
                    own.items.append((size, first + offset, begin, end, row, seen <= end))
            begin = end
    return passes


@triton.jit(do_not_specialize_on_alignment=["spans"])
def gather_latents(
    keys, values, table, slots, positions, spans, latents, rope_keys,
    TABLE: tl.constexpr, BLOCK: tl.constexpr, PAGE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
    HALF: tl.constexpr, PAIRS: tl.constexpr, TILE_HALF: tl.constexpr, TILE_PAIRS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Copy some of a span's keys out of the cache, with zeros past the sequence's end."""
    row = (tl.program_id(0) * TILE_KEYS + tl.arange(0, TILE_KEYS)[:, None]).to(tl.int64)
    span = spans + tl.program_id(0) * TILE_KEYS // _SPAN * 2
    token = tl.load(span)
    newest, position = tl.load(positions + token), tl.load(span + 1) + row % _SPAN
    blocks, present = table + tl.load(slots + token) * TABLE, position <= newest
    cells = cache_row(blocks, tl.minimum(position, newest), 0, PAGE_HEADS, BLOCK) * (HALF + PAIRS)
    dims, pairs = tl.arange(0, TILE_HALF)[None, :], tl.arange(0, TILE_PAIRS)[None, :]
    await_inputs(CHAINED)
    for half in tl.static_range(2):
        source = (values if half else keys) + cells
        latent = tl.load(source + dims, present & (dims < HALF), 0.0)
        key = tl.load(source + HALF + pairs, present & (pairs < PAIRS), 0.0)
        tl.store(latents + (row * 2 + half) * HALF + dims, latent, dims < HALF)
        tl.store(rope_keys + (row * 2 + half) * PAIRS + pairs, key, pairs < PAIRS)


@triton.jit(do_not_specialize=["item_count"], do_not_specialize_on_alignment=["items"])
def expanded_attention(
    query, rotated, expanded, rope_keys, out, carried, carried_lses, positions, items, item_count,
    scale,
    HEADS: tl.constexpr, CONTENT: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr,
    TILE_CONTENT: tl.constexpr, TILE_REST: tl.constexpr, TILE_ROPE: tl.constexpr,
    TILE_VALUE: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """Attend one head of an item's tokens to its keys in this pass. Bound by the tensor cores.

    `expanded` is [keys, heads, content | value]. A content of 192 dimensions is multiplied as
    TILE_CONTENT and TILE_REST, which are 128 and 64. Programs that run together have the same
    head, and so find its keys in L2.
    """
    head, item = tl.program_id(0) // item_count, items + tl.program_id(0) % item_count * 6
    count, first, begin = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    position, shift = tl.load(positions + first), tl.load(item + 4) - begin
    end = tl.minimum(tl.load(item + 3), position + count)
    await_inputs(CHAINED)

    offsets, first_row = tl.arange(0, TILE_QUERIES), first.to(tl.int64) * HEADS + head
    rows = first_row + tl.minimum(offsets, count - 1)[:, None] * HEADS
    own = query + rows * (CONTENT + ROPE)
    queries = (
        _columns(rotated + rows * ROPE, ROPE, TILE_ROPE),
        _columns(own, CONTENT, TILE_CONTENT),
    )
    if TILE_REST:
        query_rest = _columns(own + TILE_CONTENT, CONTENT - TILE_CONTENT, TILE_REST)
    dims = tl.arange(0, TILE_VALUE)[None, :]
    carries = offsets < tl.where(begin > 0, count, 0)
    row_max = tl.load(carried_lses + first_row + offsets * HEADS, carries, NO_SCORE)
    row_sum = tl.zeros((TILE_QUERIES,), tl.float32) + tl.where(begin > 0, 1.0, 0.0)
    acc = tl.load(carried + rows * VALUE + dims, carries[:, None] & (dims < VALUE), 0.0)

    STRIDE: tl.constexpr = HEADS * (CONTENT + VALUE)
    key_lanes = tl.arange(0, TILE_KEYS)
    for start in range(begin, end, TILE_KEYS):
        key_row = (start + shift).to(tl.int64)
        source = (
            expanded + (key_row * STRIDE + head * (CONTENT + VALUE)) + key_lanes[:, None] * STRIDE
        )
        tiles = (
            _columns(rope_keys + key_row * ROPE + key_lanes[:, None] * ROPE, ROPE, TILE_ROPE),
            _columns(source, CONTENT, TILE_CONTENT),
        )
        if TILE_REST:
            key_rest = _columns(source + TILE_CONTENT, CONTENT - TILE_CONTENT, TILE_REST)
        scores = tl.zeros((TILE_QUERIES, TILE_KEYS), tl.float32)
        for part in tl.static_range(2):
            scores = tl.dot(queries[part], tl.trans(tiles[part]), scores, input_precision="ieee")
        if TILE_REST:
            scores = tl.dot(query_rest, tl.trans(key_rest), scores, input_precision="ieee")
        visible = key_lanes[None, :] <= (position - start + offsets)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
        value_tile = _columns(source + CONTENT, VALUE, TILE_VALUE)
        row_max, row_sum, acc = accumulate(scores, value_tile, row_max, row_sum, acc, scale)

    acc *= (1 / row_sum)[:, None]
    # The item is read again, since registers are too few to hold it through the loop.
    count, first_row = tl.load(item), tl.load(item + 1).to(tl.int64) * HEADS + head
    cells = offsets[:, None] * (HEADS * VALUE) + dims
    wanted = (offsets < count)[:, None] & (dims < VALUE)
    if tl.load(item + 5):
        tl.store(out + first_row * VALUE + cells, acc, wanted)
    else:
        tl.debug_barrier()  # Every thread has read what was carried in.
        tl.store(carried + first_row * VALUE + cells, acc, wanted)
        lses = row_max + tl.log2(row_sum)
        tl.store(carried_lses + first_row + offsets * HEADS, lses, offsets < count)


@triton.jit
def _columns(rows, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Load TILE values from each of these rows, with zeros past WIDTH."""
    dims = tl.arange(0, TILE)[None, :]
    return tl.load(rows + dims) if WIDTH >= TILE else tl.load(rows + dims, dims < WIDTH, 0.0)
