"""Moving a head's channels between memory and registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from rope_triton.kernels.arguments import Heads, Rotation, Strided
from rope_triton.kernels.tokens import Program, Tokens, address, element


class Selection(NamedTuple):
    """Which tokens of a tensor a program reads or writes. Each field is [token, 1]."""

    outer: tl.tensor
    inner: tl.tensor
    channel: tl.tensor  # added to every channel index
    mask: tl.tensor


class Rows(NamedTuple):
    """One head of some tokens, in memory."""

    start: tl.tensor  # [token, 1] pointers to channel 0
    step: tl.tensor  # the channel stride
    mask: tl.tensor


class Channels(NamedTuple):
    """One head of some tokens, in registers."""

    first: tl.tensor  # of each pair
    second: tl.tensor
    rest: tuple[tl.tensor, ...]  # the channels that do not turn


@triton.jit
def find_head(heads: Heads, program: Program, i: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The index of a program's i-th head, and whether there is such a head."""
    in_row = program.share * heads.block + i
    exists = in_row < heads.heads if heads.padded else tl.full((), True, tl.int1)
    return program.freq_row * heads.heads + in_row, exists


@triton.jit
def rows_of(
    tensor: Strided, selection: Selection, heads: Heads, program: Program, i: tl.constexpr
) -> Rows:
    head, exists = find_head(heads, program, i)
    start = address(tensor, selection.outer, selection.inner, head)
    start += selection.channel * tensor.strides[3]
    return Rows(start, tensor.strides[3], tl.where(exists, selection.mask, False))


@triton.jit
def load(rows: Rows, channel: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(rows.start + channel * rows.step, rows.mask & exists, other=0.0)


@triton.jit
def store(rows: Rows, channel: tl.tensor, exists: tl.tensor, x: tl.tensor) -> None:
    dtype: tl.constexpr = rows.start.dtype.element_ty
    if dtype.is_fp8() and x.dtype != dtype:
        limit: tl.constexpr = 57344.0 if dtype.is_fp8e5() else 448.0
        x = tl.clamp(x.to(tl.float32), -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        # Some GPUs convert by way of fp16. Rounding to odd at its precision makes that harmless.
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & ~0x1FFF).to(tl.float32, bitcast=True)
    tl.store(rows.start + channel * rows.step, x.to(dtype), rows.mask & exists)


@triton.jit
def rest_channels(
    rotation: Rotation, size: tl.constexpr, chunk: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The channels before and after the rotated ones, taken as one run."""
    index = chunk * rotation.rest_block + tl.arange(0, rotation.rest_block)[None, :]
    channel = index + tl.where(index < rotation.start, 0, 2 * rotation.pairs)
    # Triton cannot see through the jump; this tells it how wide a vector may be.
    ends: tl.constexpr = rotation.start | 2 * rotation.pairs | rotation.rest_block
    run: tl.constexpr = ends & -ends
    channel = tl.max_contiguous(tl.multiple_of(channel, (1, run)), (1, run))
    return channel, index < size - 2 * rotation.pairs


@triton.jit
def load_channels(
    rows: Rows, rotation: Rotation, size: tl.constexpr, adjacent: tl.constexpr
) -> Channels:
    if adjacent:
        # One wide load, split in registers: two stride-2 loads would not vectorise.
        index = tl.arange(0, 2 * rotation.pair_block)[None, :]
        both = load(rows, rotation.start + index, index < 2 * rotation.pairs)
        first, second = both.reshape(both.shape[0], rotation.pair_block, 2).split()
    else:
        pair = tl.arange(0, rotation.pair_block)[None, :]
        exists = pair < rotation.pairs
        first = load(rows, rotation.start + pair, exists)
        second = load(rows, rotation.start + rotation.pairs + pair, exists)
    rest = ()
    for chunk in tl.static_range(rotation.rest_chunks):
        rest += (load(rows, *rest_channels(rotation, size, chunk)),)
    return Channels(first, second, rest)


@triton.jit
def load_heads(
    tensor: Strided,
    selection: Selection,
    heads: Heads,
    program: Program,
    rotation: Rotation,
    adjacent: tl.constexpr,
) -> tuple[Channels, ...]:
    """All of a program's heads at once: the compiler cannot move a load above a store.

    Triton 3.6 forgets the entries' field names, so callers wrap each in `Channels` again.
    """
    loaded = ()
    for i in tl.static_range(heads.block):
        rows = rows_of(tensor, selection, heads, program, i)
        loaded += (load_channels(rows, rotation, heads.size, adjacent),)
    return loaded


@triton.jit
def store_channels(
    rows: Rows, x: Channels, rotation: Rotation, size: tl.constexpr, adjacent: tl.constexpr
) -> None:
    if adjacent:
        index = tl.arange(0, 2 * rotation.pair_block)[None, :]
        both = tl.interleave(x.first, x.second)
        store(rows, rotation.start + index, index < 2 * rotation.pairs, both)
    else:
        pair = tl.arange(0, rotation.pair_block)[None, :]
        exists = pair < rotation.pairs
        store(rows, rotation.start + pair, exists, x.first)
        store(rows, rotation.start + rotation.pairs + pair, exists, x.second)
    for chunk in tl.static_range(len(x.rest)):
        channel, exists = rest_channels(rotation, size, chunk)
        store(rows, channel, exists, x.rest[chunk])


@triton.jit
def load_scales(heads: Heads, program: Program) -> tuple[tl.tensor, ...]:
    """The fp8 scale of each of a program's heads."""
    scales = ()
    for i in tl.static_range(heads.block):
        scale = 1.0
        if heads.copy_scale is not None:
            head, exists = find_head(heads, program, i)
            scale = tl.load(element(heads.copy_scale, head), exists, other=1.0)
        scales += (scale,)
    return scales


@triton.jit
def as_copied(x: tl.tensor, heads: Heads, scale: tl.tensor) -> tl.tensor:
    """What the copy stores: x as the tensor itself holds it, over the fp8 scale."""
    x = x.to(heads.source.base.dtype.element_ty)
    if heads.copy_scale is not None:
        x = tl.div_rn(x.to(tl.float32), scale)
    return x


@triton.jit
def load_whole(
    tensor: Strided, selection: Selection, heads: Heads, program: Program
) -> tuple[tl.tensor, ...]:
    """Heads that only pass through."""
    channel = tl.arange(0, triton.next_power_of_2(heads.size))[None, :]
    loaded = ()
    for i in tl.static_range(heads.block):
        loaded += (
            load(rows_of(tensor, selection, heads, program, i), channel, channel < heads.size),
        )
    return loaded


@triton.jit
def store_whole(
    loaded: tl.tensor, tensor: Strided, selection: Selection, heads: Heads, program: Program
) -> None:
    channel = tl.arange(0, triton.next_power_of_2(heads.size))[None, :]
    for i in tl.static_range(heads.block):
        rows = rows_of(tensor, selection, heads, program, i)
        store(rows, channel, channel < heads.size, loaded[i])


@triton.jit
def pass_padding(tensor: Strided, heads: Heads, program: Program, tokens: Tokens) -> None:
    """Tokens outside every sequence reach the target with their bits."""
    padding = Selection(tokens.batch, tokens.row, 0, tokens.present & ~tokens.live)
    if tl.max(padding.mask.to(tl.int32)) > 0:
        store_whole(
            load_whole(tensor, padding, heads, program), heads.target, padding, heads, program
        )
