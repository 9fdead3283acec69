"""Which tokens and heads a program owns.

Every tile in these kernels is [tile row, channel], for one head. A program unrolls a few heads of q
and of k, so each thread meets the same token and channels in all and computes their angles once.
A tile row is usually a token. Where a norm over a whole token needs more heads than a thread can
hold, a tile is one token, and each of its rows is a lane with some of the heads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rope_triton.kernels.parameters import Batch, Heads, Span, Strided, Team


class Share(NamedTuple):
    """A block of heads. The fields are scalars, or with lanes, [tile row, 1]."""

    freq_row: tl.tensor
    number: tl.tensor  # among those of its row of frequencies
    exists: tl.tensor


class Tokens(NamedTuple):
    """Each field is [tile row, 1]."""

    flat: tl.tensor
    part: tl.tensor  # which `pair_block` of the token's pairs this tile row holds
    batch: tl.tensor
    row: tl.tensor
    present: tl.tensor  # not past the end of the input
    live: tl.tensor  # present, and inside a sequence


@triton.jit
def element(vector: Strided, index: tl.tensor) -> tl.tensor:
    return vector.base + tl.cast(index, tl.int64) * vector.strides[0]


@triton.jit
def address(tensor: Strided, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    """The strides are 64-bit, and so is every product here."""
    strides = tensor.strides
    return tensor.base + (first * strides[0] + second * strides[1]) + third * strides[2]


@triton.jit
def is_in(batch: Batch, team: Team) -> tl.tensor:
    """Whether this program works on the team's tensors."""
    program = tl.program_id(0) % batch.programs - team.first_program
    return (program >= 0) & (program < team.programs)


@triton.jit
def find_share(batch: Batch, team: Team) -> Share:
    """Neighbouring programs take neighbouring heads, which usually lie together in memory."""
    if batch.lanes > 1:
        member = tl.arange(0, batch.lanes)[:, None]
        exists = member < batch.freq_rows * team.shares
    else:
        member = tl.program_id(0) % batch.programs - team.first_program
        exists = tl.full((), True, tl.int1)
    if batch.freq_rows == 1:
        share = Share(tl.full((), 0, tl.int32), member, exists)
    else:
        share = Share(member // team.shares, member % team.shares, exists)
    return share


@triton.jit
def find_head(
    batch: Batch, team: Team, heads: Heads, share: Share, i: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The index of a share's i-th head, and whether there is such a head."""
    # Lanes take turns, which keeps the order of a token's sum the same for any number of them.
    in_row = i * team.shares + share.number if batch.lanes > 1 else share.number * heads.block + i
    exists = share.exists & (in_row < heads.heads) if heads.padded else share.exists
    return share.freq_row * heads.heads + in_row, exists


@triton.jit
def find_tokens(batch: Batch, tile: tl.tensor, begin: tl.tensor, end: tl.tensor) -> Tokens:
    """The tokens of a tile. Those from `begin` to `end` lie in a sequence."""
    tile_row = tl.arange(0, batch.tile_rows)[:, None]
    if batch.lanes > 1:
        flat, part = tile + tl.zeros_like(tile_row), tl.zeros_like(tile_row)
    else:
        tile_row += tile * batch.tile_rows
        flat, part = tile_row // batch.parts, tile_row % batch.parts
    present = flat < batch.tokens
    live = present if batch.cu_seqlens is None else present & (flat >= begin) & (flat < end)
    sequence = (flat.to(tl.uint32) // batch.length.to(tl.uint32)).to(tl.int32)
    return Tokens(flat, part, sequence, flat - sequence * batch.length, present, live)


@triton.jit
def find_pairs(span: Span, tokens: Tokens) -> tl.tensor:
    """[tile row, pair] indices. What is loaded in this shape lands in the threads that need it."""
    return tokens.part * span.pair_block + tl.arange(0, span.pair_block)[None, :]
