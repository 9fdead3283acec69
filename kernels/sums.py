"""The partial sums that the backward kernel leaves for the gradients of parameters."""

import triton
import triton.language as tl

from rope_triton.kernels.angles import load_freqs
from rope_triton.kernels.channels import Rows, channels_exist, find_heads, scaled, store_chunks
from rope_triton.kernels.parameters import (
    Batch,
    Heads,
    Norm,
    Order,
    Positions,
    Rotation,
    Strided,
    Sums,
    Team,
)
from rope_triton.kernels.positions import on_axis
from rope_triton.kernels.tokens import Share, Tokens, address, find_share


@triton.jit
def no_turn_terms(batch: Batch, rotation: Rotation | None) -> tl.tuple:
    """For the angle; the cosines of a pair's first and second channel; and their sines."""
    width: tl.constexpr = 1 if rotation is None else rotation.span.pair_block
    return (tl.zeros((batch.tile_rows, width), tl.float32),) * 5


@triton.jit
def add_turn_terms(terms: tl.tuple, x: tl.tuple, dy: tl.tuple, dx: tl.tuple) -> tl.tuple:
    return (
        terms[0] + (dx[1] * x[0] - dx[0] * x[1]),
        terms[1] + dy[0] * x[0],
        terms[2] + dy[1] * x[1],
        terms[3] - dy[0] * x[1],
        terms[4] + dy[1] * x[0],
    )


@triton.jit
def no_norm_terms(batch: Batch, heads: Heads, norm: Norm | None) -> tl.tuple:
    """For the weight and the bias: of each head, or of all together."""
    masks, zeros = channels_exist(heads.span), ()
    for chunk in tl.static_range(len(masks)):
        zeros += (tl.zeros((batch.tile_rows, masks[chunk].shape[1]), tl.float32),)
    terms = ()
    for _ in tl.static_range(1 if norm is None else heads.block if norm.per_head else 1):
        terms += ((zeros, zeros),)
    return terms


@triton.jit
def over_tokens(x: tl.tensor, batch: Batch) -> tl.tensor:
    """[lane, channel]"""
    return x if batch.lanes > 1 else tl.sum(x, 0, keep_dims=True)


@triton.jit
def store_norm_sums(
    sums: Sums,
    terms: tl.tuple,
    token_block: tl.tensor,
    batch: Batch,
    team: Team,
    heads: Heads,
    order: Order,
    norm: Norm,
) -> None:
    share = find_share(batch, team)
    which = find_heads(batch, team, heads, share)
    adjacent: tl.constexpr = order.writes_adjacent if norm.after else order.reads_adjacent
    for i in tl.static_range(len(terms)):
        start = address(sums.norm, token_block, share.freq_row, share.number)
        mask = tl.full((), True, tl.int1)
        if norm.per_head:
            start, mask = start + which[i][0] * heads.span.size, which[i][1]
        for kind in tl.static_range(2):
            if (heads.bias_cell if kind else heads.weight_cell) is not None:
                total = ()
                for chunk in tl.static_range(len(terms[i][kind])):
                    total += (over_tokens(terms[i][kind][chunk], batch),)
                rows = Rows(start + (heads.bias_cell if kind else heads.weight_cell), 1, mask)
                store_chunks(rows, total, heads.span, adjacent)


@triton.jit
def store_freq_sums(
    sums: Sums,
    terms: tl.tensor,
    token_block: tl.tensor,
    batch: Batch,
    team: Team,
    rotation: Rotation,
) -> None:
    share, pair = find_share(batch, team), tl.arange(0, terms.shape[1])[None, :]
    start = address(sums.freqs, token_block, share.freq_row, team.first_share + share.number)
    tl.store(start + pair, over_tokens(terms, batch), share.exists & (pair < rotation.span.pairs))


@triton.jit
def store_token_sums(
    sums: Sums,
    d_turn: tl.tuple,
    d_gain: tl.tensor,
    tokens: Tokens,
    share: Share,
    team: Team,
    positions: Positions,
    rotation: Rotation | None,
) -> None:
    """Those that each token has to itself."""
    number, mask = team.first_share + share.number, tokens.present & share.exists
    if sums.gain is not None:
        tl.store(address(sums.gain, share.freq_row, number, tokens.flat), d_gain, mask)
    if sums.positions is not None:
        terms = d_turn[0] * load_freqs(rotation, share, tokens) * rotation.sign
        pair = tl.arange(0, terms.shape[1])[None, :]
        for axis in tl.static_range(positions.axes):
            along = terms
            if positions.axes > 1:
                along = tl.where(on_axis(positions, axis, pair), terms, 0.0)
            cells = address(sums.positions, share.freq_row, number, axis) + tokens.flat
            tl.store(cells, tl.sum(along, 1, keep_dims=True), mask)
    if sums.cos is not None:
        d_cos = scaled((d_turn[1], d_turn[2]), rotation.scale)
        d_sin = scaled((d_turn[3], d_turn[4]), rotation.scale * rotation.sign)
        store_table_sums(sums.cos, d_cos, share.freq_row, number, tokens, mask, rotation)
        store_table_sums(sums.sin, d_sin, share.freq_row, number, tokens, mask, rotation)


@triton.jit
def store_table_sums(
    table: Strided,
    terms: tl.tuple,
    freq_row: tl.tensor,
    number: tl.tensor,
    tokens: Tokens,
    mask: tl.tensor,
    rotation: Rotation,
) -> None:
    start = address(table, freq_row, number, tokens.flat)
    if rotation.per_channel:
        store_chunks(Rows(start, 1, mask), terms, rotation.span, rotation.table_adjacent)
    else:
        pair = tl.arange(0, rotation.span.pair_block)[None, :]
        tl.store(start + pair, terms[0] + terms[1], mask & (pair < rotation.span.pairs))
