"""The forward kernel: norm, rotation, gain and cache write.

With the rotation transposed, it is also the backward pass of a call that is linear in q and k.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rope_triton.kernels.angles import Angles, find_angles, turn
from rope_triton.kernels.channels import (
    Selection,
    as_fp32,
    find_heads,
    load_gain,
    load_heads,
    not_a_number,
    pass_padding,
    rows_of,
    scaled,
    store_chunks,
    widened,
)
from rope_triton.kernels.norm import affine, load_parameter, standardized
from rope_triton.kernels.parameters import (
    Batch,
    Cache,
    Heads,
    Norm,
    Order,
    Positions,
    Rotation,
    Team,
)
from rope_triton.kernels.positions import Position, find_position, find_rows, find_slots
from rope_triton.kernels.sequences import survey_sequences
from rope_triton.kernels.tokens import Tokens, element, find_share, find_tokens, is_in


@triton.jit
def rope_forward(
    teams: tl.tuple,
    batch: Batch,
    positions: Positions,
    rotation: Rotation | None,
    order: Order,
    norm: Norm | None,
    cache: Cache | None,
    overwrites: tl.constexpr,  # some target may be its own source
    dependent_launch: tl.constexpr,
) -> None:
    if dependent_launch:
        gdc_wait()
        gdc_launch_dependents()
    for t in tl.static_range(batch.teams):
        if True if batch.teams == 1 else is_in(batch, teams[t]):
            forward_team(teams[t], batch, positions, rotation, order, norm, cache, overwrites)


@triton.jit
def forward_team(
    team: Team,
    batch: Batch,
    positions: Positions,
    rotation: Rotation | None,
    order: Order,
    norm: Norm | None,
    cache: Cache | None,
    overwrites: tl.constexpr,
) -> None:
    sequences, share = survey_sequences(batch), find_share(batch, team)
    tile = tl.program_id(0) // batch.programs
    tokens = find_tokens(batch, tile, sequences.begin, sequences.end)
    own = Selection(tokens.batch, tokens.row, 0, tokens.live)
    if batch.parts > 1:
        channel = tokens.part * rotation.span.pair_block * (2 if order.reads_adjacent else 1)
        own = Selection(tokens.batch, tokens.row, channel, tokens.live)
    if cache is not None and cache.has_slots:
        places = find_slots(cache, tokens)
        if cache.holds_source:
            own = Selection(places.outer, places.inner, 0, places.usable)

    # Load everything first. A load after a store would wait for memory a second time, and the
    # angles are computed while the activations are on their way.
    loaded = ()
    for t in tl.static_range(team.size):
        which = find_heads(batch, team, team.tensors[t], share)
        loaded += (load_inputs(team.tensors[t], which, own, tokens, order, norm),)

    position = find_position(batch, sequences, positions, rotation, tokens)
    known, cached = position.known, own
    if cache is not None:
        if not cache.has_slots:
            places = find_rows(cache, tokens, position)
        known &= ~places.past_end
        cached = Selection(places.outer, places.inner, 0, places.usable & known)
    angles = None
    if rotation is not None:
        position = Position(position.whole, position.floating, known)
        angles = find_angles(rotation, positions, share, tokens, position)
    if overwrites:
        tl.debug_barrier()  # or one warp may store what another has yet to load

    for t in tl.static_range(team.size):
        which = find_heads(batch, team, team.tensors[t], share)
        ys = transformed(loaded[t], which, angles, batch, team.tensors[t], norm)
        store_outputs(ys, loaded[t][4], which, own, cached, known, team.tensors[t], order, norm)
        if team.tensors[t].target is not None and batch.cu_seqlens is not None:
            pass_padding(team.tensors[t].source, team.tensors[t], which, tokens)


@triton.jit
def load_inputs(
    heads: Heads, which: tl.tuple, own: Selection, tokens: Tokens, order: Order, norm: Norm | None
) -> tl.tuple:
    """Activations, weights, biases, the gain and the fp8 scales."""
    xs = load_heads(heads.source, own, which, heads.span, order.reads_adjacent)
    weights, biases, scales = (), (), ()
    if norm is not None:
        adjacent: tl.constexpr = order.writes_adjacent if norm.after else order.reads_adjacent
        weights = load_parameter(heads.weight, which, heads, norm, adjacent, tokens)
        biases = load_parameter(heads.bias, which, heads, norm, adjacent, tokens)
    if heads.copy_scale is not None:
        for i in tl.static_range(len(which)):
            if not heads.copy_scale.is_tensor:
                scale = heads.copy_scale.value
            else:
                scale = tl.load(element(heads.copy_scale.value, which[i][0]), which[i][1], 1.0)
            scales += (scale,)
    return xs, weights, biases, load_gain(heads, tokens), scales


@triton.jit
def transformed(
    inputs: tl.tuple,
    which: tl.tuple,
    angles: Angles | None,
    batch: Batch,
    heads: Heads,
    norm: Norm | None,
) -> tl.tuple:
    xs, weights, biases, gain, _ = inputs
    normed: tl.constexpr = norm is not None and not heads.passes
    turns_first: tl.constexpr = norm.after if normed else True
    together: tl.constexpr = (heads.block if norm.over_token else 1) if normed else 1
    ys = ()
    for first in tl.static_range(0, heads.block, together):
        bunch, own = (), ()
        for i in tl.static_range(first, first + together):
            x = turn(xs[i], angles) if heads.span.pairs > 0 and turns_first else xs[i]
            bunch, own = bunch + (widened(x) if normed else x,), own + (which[i],)  # noqa: RUF005
        if normed:
            bunch, _ = standardized(bunch, own, norm.eps, batch, heads, norm, True)
        for i in tl.static_range(first, first + together):
            y = bunch[i - first]
            if normed:
                y = affine(y, weights[i], biases[i], heads, norm)
            if heads.span.pairs > 0 and not turns_first:
                y = turn(y, angles)
            ys += (y if heads.gain is None else scaled(y, gain),)
    return ys


@triton.jit
def store_outputs(
    ys: tl.tuple,
    scales: tl.tuple,
    which: tl.tuple,
    own: Selection,
    cached: Selection,
    known: tl.tensor,
    heads: Heads,
    order: Order,
    norm: Norm | None,
) -> None:
    changes_rest: tl.constexpr = norm is not None or heads.gain is not None
    # Where angles cannot make NaN of a token that has no position or no place, this does.
    poisons: tl.constexpr = heads.span.pairs == 0 and not heads.passes
    for i in tl.static_range(heads.block):
        y = poisoned(ys[i], known) if poisons else ys[i]
        if heads.copy is not None:
            copied = as_copied(y, heads, scales[i] if heads.copy_scale is not None else None)
            rows = rows_of(heads.copy, cached if heads.copy_is_cached else own, which[i])
            store_chunks(rows, copied, heads.span, order.writes_adjacent)
        if heads.target is not None:
            rows = rows_of(heads.target, own, which[i])
            store_chunks(rows, y, heads.span, order.writes_adjacent)
        elif heads.in_place and poisons and not changes_rest:  # the other tokens stay as they are
            lost = Selection(own.outer, own.inner, own.channel, own.mask & ~known)
            rows = rows_of(heads.source, lost, which[i])
            store_chunks(rows, poisoned(y, False), heads.span, order.writes_adjacent)
        elif heads.in_place:
            rows = rows_of(heads.source, own, which[i])
            store_chunks(rows, y, heads.span, order.writes_adjacent, changes_rest)


@triton.jit
def poisoned(x: tl.tuple, known: tl.tensor) -> tl.tuple:
    y = ()
    for chunk in tl.static_range(len(x)):
        y += (tl.where(known, x[chunk], not_a_number().to(x[chunk].dtype)),)
    return y


@triton.jit
def as_copied(y: tl.tuple, heads: Heads, scale: tl.tensor | None) -> tl.tuple:
    """What the copy stores: y as the tensor itself would hold it, over the fp8 scale."""
    copied = ()
    for chunk in tl.static_range(len(y)):
        x = y[chunk].to(heads.source.base.dtype.element_ty)
        copied += (x if scale is None else divided(as_fp32(x), scale),)
    return copied


@triton.jit
def divided(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """One step from the reciprocal gives the rounded quotient, at a third of `div_rn`'s cost."""
    reciprocal = tl.div_rn(tl.full((), 1.0, tl.float32), scale)
    rough = tl.clamp(x * reciprocal, -1e30, 1e30)  # or an infinity would come out NaN
    return tl.fma(tl.fma(rough, scale, x * -1.0), reciprocal * -1.0, rough)
