"""The backward kernel, for calls with a norm, or with angles or a gain that need gradients."""

import triton
import triton.language as tl

from rope_triton.kernels.angles import Angles, find_angles, transposed, turn
from rope_triton.kernels.channels import (
    Selection,
    find_heads,
    load_gain,
    load_heads,
    pass_padding,
    plus,
    rows_of,
    scaled,
    store_chunks,
    times,
    widened,
)
from rope_triton.kernels.norm import (
    affine,
    head_sum,
    load_parameter,
    standardized,
    standardized_gradient,
    weighted,
)
from rope_triton.kernels.parameters import (
    Batch,
    Heads,
    Norm,
    Order,
    Positions,
    Rotation,
    Sums,
    Team,
)
from rope_triton.kernels.positions import find_position
from rope_triton.kernels.sequences import Sequences, survey_sequences
from rope_triton.kernels.sums import (
    add_turn_terms,
    no_norm_terms,
    no_turn_terms,
    store_freq_sums,
    store_norm_sums,
    store_token_sums,
)
from rope_triton.kernels.tokens import Share, Tokens, find_share, find_tokens, is_in


@triton.jit
def rope_backward(
    teams: tl.tuple,
    batch: Batch,
    positions: Positions,
    rotation: Rotation | None,
    order: Order,
    norm: Norm | None,
    sums: Sums,
) -> None:
    for t in tl.static_range(batch.teams):
        if True if batch.teams == 1 else is_in(batch, teams[t]):
            backward_team(teams[t], batch, positions, rotation, order, norm, sums)


@triton.jit
def backward_team(
    team: Team,
    batch: Batch,
    positions: Positions,
    rotation: Rotation | None,
    order: Order,
    norm: Norm | None,
    sums: Sums,
) -> None:
    """Several tiles to a program keep the parameters' partial sums small beside the activations.

    The compiler drops every term that nothing stores.
    """
    sequences, share = survey_sequences(batch), find_share(batch, team)
    token_block = tl.program_id(0) // batch.programs
    d_freqs, d_norms = no_turn_terms(batch, rotation)[0], ()
    for t in tl.static_range(team.size):
        d_norms += (no_norm_terms(batch, team.tensors[t], norm),)
    for step in range(batch.steps):
        tile = token_block * batch.steps + step
        d_freqs, d_norms = backward_tile(
            d_freqs, d_norms, find_tokens(batch, tile, sequences.begin, sequences.end),
            sequences, share, team, batch, positions, rotation, order, norm, sums,
        )  # fmt: skip
    if sums.freqs is not None:
        store_freq_sums(sums, d_freqs * rotation.sign, token_block, batch, team, rotation)
    if sums.norm is not None:
        for t in tl.static_range(team.size):
            store_norm_sums(
                sums, d_norms[t], token_block, batch, team, team.tensors[t], order, norm
            )


@triton.jit
def backward_tile(
    d_freqs: tl.tensor,
    d_norms: tl.tuple,
    tokens: Tokens,
    sequences: Sequences,
    share: Share,
    team: Team,
    batch: Batch,
    positions: Positions,
    rotation: Rotation | None,
    order: Order,
    norm: Norm | None,
    sums: Sums,
) -> tuple[tl.tensor, tl.tuple]:
    own = Selection(tokens.batch, tokens.row, 0, tokens.live)
    present = Selection(tokens.batch, tokens.row, 0, tokens.present)
    loaded = ()
    for t in tl.static_range(team.size):
        which = find_heads(batch, team, team.tensors[t], share)
        selection = present if team.tensors[t].passes else own
        loaded += (load_both(team.tensors[t], which, selection, order),)
    position = find_position(batch, sequences, positions, rotation, tokens)
    angles = None if rotation is None else find_angles(rotation, positions, share, tokens, position)

    d_turn, d_gain, totals = no_turn_terms(batch, rotation), tl.zeros_like(tokens.flat) * 0.0, ()
    for t in tl.static_range(team.size):
        which = find_heads(batch, team, team.tensors[t], share)
        dxs, d_norm = loaded[t][0], d_norms[t]
        if not team.tensors[t].passes:
            dxs, d_norm, d_turn, d_gain = differentiate(
                loaded[t], d_norm, d_turn, d_gain, which, angles,
                tokens, batch, team.tensors[t], order, norm,
            )  # fmt: skip
        totals += (d_norm,)
        for i in tl.static_range(len(which)):
            selection = present if team.tensors[t].passes else own
            rows = rows_of(team.tensors[t].target, selection, which[i])
            store_chunks(rows, dxs[i], team.tensors[t].span, order.reads_adjacent)
        if batch.cu_seqlens is not None and not team.tensors[t].passes:
            pass_padding(team.tensors[t].grad, team.tensors[t], which, tokens)
    store_token_sums(sums, d_turn, d_gain, tokens, share, team, positions, rotation)
    return d_freqs + d_turn[0] * (position.whole.to(tl.float32) + position.floating), totals


@triton.jit
def load_both(heads: Heads, which: tl.tuple, own: Selection, order: Order) -> tl.tuple:
    """The forward pass's input, and its output's gradient."""
    xs, dys = load_heads(heads.source, own, which, heads.span, order.reads_adjacent), ()
    if heads.grad is not None:
        dys = load_heads(heads.grad, own, which, heads.span, order.writes_adjacent)
    return xs, dys


@triton.jit
def differentiate(
    loaded: tl.tuple,
    d_norm: tl.tuple,
    d_turn: tl.tuple,
    d_gain: tl.tensor,
    which: tl.tuple,
    angles: Angles | None,
    tokens: Tokens,
    batch: Batch,
    heads: Heads,
    order: Order,
    norm: Norm | None,
) -> tl.tuple:
    """The gradient of each head, and the three running sums with these heads' terms added."""
    turns: tl.constexpr = heads.span.pairs > 0
    turns_first: tl.constexpr = turns and (True if norm is None else norm.after)
    turns_last: tl.constexpr = turns and not turns_first
    together: tl.constexpr = 1 if norm is None else heads.block if norm.over_token else 1
    gain = load_gain(heads, tokens)
    if norm is not None:
        adjacent: tl.constexpr = order.writes_adjacent if norm.after else order.reads_adjacent
        weights = load_parameter(heads.weight, which, heads, norm, adjacent, tokens)
        biases = load_parameter(heads.bias, which, heads, norm, adjacent, tokens)

    dxs, per_head = (), ()
    for first in tl.static_range(0, heads.block, together):
        units, own = (), ()
        for i in tl.static_range(first, first + together):
            x = widened(loaded[0][i])
            units, own = units + (turn(x, angles) if turns_first else x,), own + (which[i],)  # noqa: RUF005
        if norm is not None:
            # Or eps=0 would make NaN of masked zeros.
            is_real = tokens.live if norm.over_token else tokens.live & which[first][1]
            eps = tl.where(is_real, norm.eps, 1.0)
            units, factor = standardized(units, own, eps, batch, heads, norm, False)

        grads = ()
        for i in tl.static_range(first, first + together):
            unit, grad = units[i - first], widened(loaded[1][i])
            z = unit if norm is None else affine(unit, weights[i], biases[i], heads, norm)
            if heads.gain is not None:
                d_gain += head_sum(grad, turn(z, angles) if turns_last else z, heads.span, False)
                grad = scaled(grad, gain)
            if turns_last:
                grad, d_turn = turn_back(grad, z, angles, d_turn)
            if norm is not None:
                total = d_norm[i if norm.per_head else 0]
                total = (plus(total[0], times(grad, unit)), plus(total[1], grad))
                if norm.per_head:
                    per_head += (total,)
                else:
                    d_norm = (total,)
                grad = weighted(grad, weights[i], heads, norm)
            grads += (grad,)
        if norm is not None:
            grads = standardized_gradient(grads, units, factor, own, batch, heads, norm)

        for i in tl.static_range(first, first + together):
            grad = grads[i - first]
            if turns_first:
                grad, d_turn = turn_back(grad, widened(loaded[0][i]), angles, d_turn)
            dxs += (grad,)
    return dxs, per_head if len(per_head) > 0 else d_norm, d_turn, d_gain


@triton.jit
def turn_back(grad: tl.tuple, x: tl.tuple, angles: Angles, d_turn: tl.tuple) -> tl.tuple:
    """From the gradient of `turn(x, angles)` to that of x, and the terms for the angles'."""
    dx = turn(grad, transposed(angles))
    return dx, add_turn_terms(d_turn, x, grad, dx)
