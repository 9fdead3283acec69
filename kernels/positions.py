"""From tokens to the position that each of their pairs turns by, and to their place in a cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from rope_triton.kernels.parameters import AXIS_MASK_BITS, Batch, Cache, Positions, Rotation
from rope_triton.kernels.sequences import Sequences, find_sequence
from rope_triton.kernels.tokens import Tokens, address, element, find_pairs

MASK_BITS = tl.constexpr(AXIS_MASK_BITS)
NO_POSITION = tl.constexpr(-(2**63))


class Position(NamedTuple):
    """The sum of the first two fields. They are [tile row, 1], or with axes, [tile row, pair]."""

    whole: tl.tensor  # int64
    floating: tl.tensor  # fp32
    known: tl.tensor  # [tile row, 1]: no sum overflowed, and every table row exists


class Places(NamedTuple):
    outer: tl.tensor  # a block, or a sequence
    inner: tl.tensor
    usable: tl.tensor
    past_end: tl.tensor


@triton.jit
def on_axis(positions: Positions, axis: tl.constexpr, pair: tl.tensor) -> tl.tensor:
    """Whether each pair follows `axis`. The masks are compiled in, so they need no memory."""
    bits = tl.zeros_like(pair)
    for word in tl.static_range(len(positions.axis_masks[axis])):
        bits = tl.where(pair // MASK_BITS == word, positions.axis_masks[axis][word], bits)
    return (bits >> (pair % MASK_BITS)) & 1 != 0


@triton.jit
def add_term(total: tl.tensor, term: tl.tensor, wide: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The sum, and whether it is the true one."""
    term = term.to(tl.int64)
    added = total + term
    fits = tl.full(added.shape, True, tl.int1)
    if wide:
        fits = (((total ^ added) & (term ^ added)) >= 0) & (term != NO_POSITION)
    return added, fits


@triton.jit
def find_position(
    batch: Batch,
    sequences: Sequences,
    positions: Positions,
    rotation: Rotation | None,
    tokens: Tokens,
) -> Position:
    shift = tl.zeros_like(tokens.flat).to(tl.int64) + positions.offset
    known = tl.full(tokens.flat.shape, True, tl.int1) & sequences.rising
    if positions.counted or positions.offsets is not None:
        sequence, index = find_sequence(batch, sequences, tokens)
        if positions.counted:
            shift += index
        if positions.offsets is not None:
            term = tl.load(element(positions.offsets, sequence), tokens.live, other=0)
            shift, fits = add_term(shift, term, positions.wide)
            known &= fits

    whole, floating = shift, tl.zeros(shift.shape, tl.float32)
    for axis in tl.static_range(positions.axes):
        along = shift
        if positions.given is not None:
            given = address(positions.given, axis, tokens.batch, tokens.row)
            along = tl.load(given, tokens.live, other=0)
            if not positions.floating:
                along, fits = add_term(shift, along, positions.wide)
                known &= fits
        if rotation is not None and rotation.by_position and not rotation.pads:
            known &= (along >= 0) & (along < rotation.table_rows)
        if axis > 0:
            is_own = on_axis(positions, axis, find_pairs(rotation.span, tokens))
            along = tl.where(is_own, along, floating if positions.floating else whole)
        if positions.floating:
            floating = along
        else:
            whole = along
    return Position(whole, floating, known)


@triton.jit
def find_slots(cache: Cache, tokens: Tokens) -> Places:
    where = element(cache.slots, tokens.batch) + tokens.row * cache.slots.strides[1]
    slot = tl.load(where, tokens.present & (tokens.row < cache.slot_count), other=-1).to(tl.int64)
    past_end = slot >= cache.capacity
    block = (slot.to(tl.uint64) // cache.block_size).to(tl.int64)
    return Places(block, slot - block * cache.block_size, (slot >= 0) & ~past_end, past_end)


@triton.jit
def find_rows(cache: Cache, tokens: Tokens, position: Position) -> Places:
    past_end = position.whole >= cache.capacity
    usable = tokens.present & (position.whole >= 0) & ~past_end
    return Places(tokens.batch, position.whole, usable, past_end)
