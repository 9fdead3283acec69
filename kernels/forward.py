"""The forward kernel: norm, rotation and cache write.

With the sign flipped it is also the backward pass of a plain rotation.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rope_triton.kernels.angles import find_cos_sin, turn
from rope_triton.kernels.arguments import Batch, Heads, Norm, Pages, Positions, Rotation
from rope_triton.kernels.channels import (
    Channels,
    Selection,
    as_copied,
    load_heads,
    load_scales,
    load_whole,
    pass_padding,
    rows_of,
    store_channels,
    store_whole,
)
from rope_triton.kernels.norm import load_weight, times, to_unit_rms, widened
from rope_triton.kernels.positions import find_positions
from rope_triton.kernels.tokens import Program, find_program, find_slots, find_tokens


@triton.jit
def rope_forward(
    tensors: tl.tuple,  # `Heads` for those of q, k and v that are present
    turning: tl.constexpr,  # how many of them turn
    has_v: tl.constexpr,
    batch: Batch,
    positions: Positions,
    rotation: Rotation,
    norm: Norm | None,
    pages: Pages | None,
    dependent_launch: tl.constexpr,
) -> None:
    if dependent_launch:
        gdc_wait()
        gdc_launch_dependents()
    program = find_program(batch)
    tokens = find_tokens(batch, program.token_block)
    channel = tokens.part * rotation.pair_block * (2 if rotation.reads_adjacent else 1)
    own = Selection(tokens.batch, tokens.row, channel, tokens.live)
    present = Selection(tokens.batch, tokens.row, 0, tokens.present)
    if pages is not None:
        slots = find_slots(pages, tokens)
        if pages.holds_source:
            own = Selection(slots.block, slots.row, 0, slots.usable)

    # Load everything first. A load after a store would wait for memory a second time, and the
    # angles are computed while the activations are on their way.
    loaded, weights, scales = (), (), ()
    for t in tl.static_range(turning):
        loaded += (
            load_heads(
                tensors[t].source, own, tensors[t], program, rotation, rotation.reads_adjacent
            ),
        )
        weights += (() if norm is None else load_weight(tensors[t], norm, rotation, tokens),)
    if has_v:
        values = load_whole(tensors[turning].source, present, tensors[turning], program)
    for t in tl.static_range(turning + has_v):
        scales += (load_scales(tensors[t], program),)

    position, known = find_positions(batch, positions, rotation, tokens)
    cached = own
    if pages is not None:
        known &= ~slots.past_end
        cached = Selection(slots.block, slots.row, 0, slots.usable & known)
    cos, sin = find_cos_sin(rotation, program, tokens, position, known)
    if tensors[0].target is None:
        tl.debug_barrier()  # or one warp may store what another has yet to load

    for t in tl.static_range(turning):
        copies = cached if tensors[t].copy_is_paged else own
        finish_heads(
            loaded[t], weights[t], scales[t], cos, sin,
            tensors[t], own, copies, program, rotation, norm,
        )  # fmt: skip
        if tensors[t].target is not None and batch.cu_seqlens is not None:
            pass_padding(tensors[t].source, tensors[t], program, tokens)
    if has_v:
        if pages is None:
            store_whole(values, tensors[turning].target, present, tensors[turning], program)
        else:
            copied = ()
            for i in tl.static_range(len(values)):
                copied += (as_copied(values[i], tensors[turning], scales[turning][i]),)
            store_whole(copied, tensors[turning].copy, cached, tensors[turning], program)


@triton.jit
def finish_heads(
    loaded: tl.tuple,
    weight: tl.tuple,
    scales: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: Heads,
    own: Selection,
    copies: Selection,
    program: Program,
    rotation: Rotation,
    norm: Norm | None,
) -> None:
    for i in tl.static_range(heads.block):
        x = Channels(*loaded[i])
        if norm is not None:
            x = times(to_unit_rms(widened(x), norm.eps, heads.size, True)[0], Channels(*weight))
        first, second = turn(x.first.to(tl.float32), x.second.to(tl.float32), cos, sin)
        y = Channels(first, second, x.rest)
        if heads.copy is not None:
            store_copy(y, scales[i], copies, heads, program, i, rotation)
        if heads.target is None and norm is None:
            y = Channels(first, second, ())  # the rest is there already
        rows = rows_of(
            heads.source if heads.target is None else heads.target, own, heads, program, i
        )
        store_channels(rows, y, rotation, heads.size, rotation.writes_adjacent)


@triton.jit
def store_copy(
    y: Channels,
    scale: tl.tensor,
    copies: Selection,
    heads: Heads,
    program: Program,
    i: tl.constexpr,
    rotation: Rotation,
) -> None:
    rest = ()
    for chunk in tl.static_range(len(y.rest)):
        rest += (as_copied(y.rest[chunk], heads, scale),)
    first, second = as_copied(y.first, heads, scale), as_copied(y.second, heads, scale)
    rows = rows_of(heads.copy, copies, heads, program, i)
    store_channels(
        rows, Channels(first, second, rest), rotation, heads.size, rotation.writes_adjacent
    )
