"""Moving a head's channels between memory and registers, where they are a tuple of chunks."""

from typing import NamedTuple

import triton
import triton.language as tl

from rope_triton.kernels.parameters import Batch, Heads, Span, Strided, Team
from rope_triton.kernels.tokens import Share, Tokens, address, element, find_head


class Selection(NamedTuple):
    """Which tokens of a tensor a program reads or writes. Each field is [tile row, 1]."""

    outer: tl.tensor
    inner: tl.tensor
    channel: tl.tensor  # added to every channel index
    mask: tl.tensor


class Rows(NamedTuple):
    """One head of some tokens, in memory."""

    start: tl.tensor  # [tile row, 1] pointers to channel 0
    step: tl.tensor  # the channel stride
    mask: tl.tensor


@triton.jit
def not_a_number() -> tl.tensor:
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def rows_of(tensor: Strided, selection: Selection, head: tl.tuple) -> Rows:
    """`head` comes from `find_head`."""
    start = address(tensor, selection.outer, selection.inner, head[0])
    start += selection.channel * tensor.strides[3]
    return Rows(start, tensor.strides[3], tl.where(head[1], selection.mask, False))


@triton.jit
def load(rows: Rows, channel: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(rows.start + channel * rows.step, rows.mask & exists, other=0.0)


@triton.constexpr_function
def fp8_limit(dtype: tl.dtype) -> float:
    return 448.0 if dtype.is_fp8e4nv() else 240.0 if dtype.is_fp8e4b8() else 57344.0


@triton.jit
def store(rows: Rows, channel: tl.tensor, exists: tl.tensor, x: tl.tensor) -> None:
    dtype: tl.constexpr = rows.start.dtype.element_ty
    if dtype.is_fp8() and x.dtype != dtype:
        limit: tl.constexpr = fp8_limit(dtype)
        x = tl.clamp(x.to(tl.float32), -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        # Some GPUs convert by way of fp16. Rounding to odd at its precision makes that harmless.
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & ~0x1FFF).to(tl.float32, bitcast=True)
    tl.store(rows.start + channel * rows.step, x.to(dtype), rows.mask & exists)


@triton.jit
def rest_channels(span: Span, chunk: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The channels before and after the rotated ones, taken as one run, and which exist."""
    index = chunk * span.rest_block + tl.arange(0, span.rest_block)[None, :]
    channel = index + tl.where(index < span.start, 0, 2 * span.pairs)
    # Triton cannot see through the jump; this tells it how wide a vector may be.
    ends: tl.constexpr = span.start | 2 * span.pairs | span.rest_block
    run: tl.constexpr = ends & -ends
    channel = tl.max_contiguous(tl.multiple_of(channel, (1, run)), (1, run))
    return channel, index < span.size - 2 * span.pairs


@triton.jit
def channels_exist(span: Span) -> tuple[tl.tensor, ...]:
    """A mask for each chunk."""
    masks = ()
    if span.pairs > 0:
        masks = (tl.arange(0, span.pair_block)[None, :] < span.pairs,) * 2
    for chunk in tl.static_range(span.rest_chunks):
        masks += (rest_channels(span, chunk)[1],)
    return masks


@triton.jit
def load_chunks(rows: Rows, span: Span, adjacent: tl.constexpr) -> tuple[tl.tensor, ...]:
    x = ()
    if span.pairs > 0:
        if adjacent:
            # One wide load, split in registers: two stride-2 loads would not vectorise.
            index = tl.arange(0, 2 * span.pair_block)[None, :]
            both = load(rows, span.start + index, index < 2 * span.pairs)
            first, second = both.reshape(both.shape[0], span.pair_block, 2).split()
        else:
            pair = tl.arange(0, span.pair_block)[None, :]
            first = load(rows, span.start + pair, pair < span.pairs)
            second = load(rows, span.start + span.pairs + pair, pair < span.pairs)
        x = (first, second)
    for chunk in tl.static_range(span.rest_chunks):
        x += (load(rows, *rest_channels(span, chunk)),)
    return x


@triton.jit
def store_chunks(
    rows: Rows, x: tl.tuple, span: Span, adjacent: tl.constexpr, with_rest: tl.constexpr = True
) -> None:
    if span.pairs > 0:
        if adjacent:
            index = tl.arange(0, 2 * span.pair_block)[None, :]
            store(rows, span.start + index, index < 2 * span.pairs, tl.interleave(x[0], x[1]))
        else:
            pair = tl.arange(0, span.pair_block)[None, :]
            store(rows, span.start + pair, pair < span.pairs, x[0])
            store(rows, span.start + span.pairs + pair, pair < span.pairs, x[1])
    if with_rest:
        for chunk in tl.static_range(span.rest_chunks):
            channel, exists = rest_channels(span, chunk)
            store(rows, channel, exists, x[len(x) - span.rest_chunks + chunk])


@triton.jit
def find_heads(batch: Batch, team: Team, heads: Heads, share: Share) -> tl.tuple:
    found = ()
    for i in tl.static_range(heads.block):
        found += (find_head(batch, team, heads, share, i),)
    return found


@triton.jit
def load_heads(
    tensor: Strided, selection: Selection, which: tl.tuple, span: Span, adjacent: tl.constexpr
) -> tl.tuple:
    """All of a program's heads at once: the compiler cannot move a load above a store."""
    loaded = ()
    for i in tl.static_range(len(which)):
        loaded += (load_chunks(rows_of(tensor, selection, which[i]), span, adjacent),)
    return loaded


@triton.jit
def pass_padding(tensor: Strided, heads: Heads, which: tl.tuple, tokens: Tokens) -> None:
    """Tokens outside every sequence reach the target with their bits."""
    padding = Selection(tokens.batch, tokens.row, 0, tokens.present & ~tokens.live)
    if tl.max(padding.mask.to(tl.int32)) > 0:
        for i in tl.static_range(len(which)):
            x = load_chunks(rows_of(tensor, padding, which[i]), heads.span, False)
            store_chunks(rows_of(heads.target, padding, which[i]), x, heads.span, False)


@triton.jit
def load_gain(heads: Heads, tokens: Tokens) -> tl.tensor:
    if heads.gain is None:
        gain = 1.0
    elif heads.gain.is_tensor:
        where = element(heads.gain.value, tokens.batch) + tokens.row * heads.gain.value.strides[1]
        gain = tl.load(where, tokens.live, other=0.0).to(tl.float32)
    else:
        gain = heads.gain.value
    return gain


@triton.jit
def as_fp32(x: tl.tensor) -> tl.tensor:
    """As a shift, the upper bf16 of a register takes one instruction, where a cast takes two."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def widened(x: tl.tuple) -> tl.tuple:
    y = ()
    for chunk in tl.static_range(len(x)):
        y += (as_fp32(x[chunk]),)
    return y


@triton.jit
def times(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    z = ()
    for chunk in tl.static_range(len(x)):
        z += (x[chunk] * y[chunk],)
    return z


@triton.jit
def plus(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    z = ()
    for chunk in tl.static_range(len(x)):
        z += (x[chunk] + y[chunk],)
    return z


@triton.jit
def scaled(x: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return times(widened(x), (factor,) * len(x))
