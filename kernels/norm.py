"""RMS norm and LayerNorm, over a head or a whole token, forward and backward.

The functions take a tuple of the heads that share their statistics.
"""

import triton
import triton.language as tl

from rope_triton.kernels.channels import (
    Rows,
    channels_exist,
    load_chunks,
    plus,
    scaled,
    times,
    widened,
)
from rope_triton.kernels.parameters import Batch, Heads, Norm, Span, Strided
from rope_triton.kernels.tokens import Tokens


@triton.jit
def row_sums(x: tl.tensor, ordered: tl.constexpr) -> tl.tensor:
    """`ordered` adds as a fixed tree of neighbours, where `tl.sum`'s order follows the tile.

    The backward kernel has one tile, and the tree would make it spill under Triton 3.6.
    """
    if not ordered:
        total = tl.sum(x, 1, keep_dims=True)
    elif x.shape[1] == 1:
        total = x
    else:
        total = row_sums(tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2), True)
    return total


@triton.jit
def head_sum(x: tl.tuple, y: tl.tuple | None, span: Span, ordered: tl.constexpr) -> tl.tensor:
    """Of x times y, or of x alone. The chunks of one width are added up first."""
    first_rest: tl.constexpr = len(x) - span.rest_chunks
    for chunk in tl.static_range(len(x)):
        if chunk == 0 or chunk == first_rest:
            terms = x[chunk] if y is None else x[chunk] * y[chunk]
        else:
            terms = x[chunk] + terms if y is None else tl.fma(x[chunk], y[chunk], terms)
        if chunk == first_rest - 1 or (first_rest == 0 and chunk == len(x) - 1):
            total = row_sums(terms, ordered)
        elif chunk == len(x) - 1:
            total += row_sums(terms, ordered)
    return total


@triton.jit
def fold_heads(sums: tl.tuple) -> tl.tensor:
    """Add the upper half to the lower, again and again, as if zeros made up a power of two."""
    if len(sums) == 1:
        total = sums[0]
    else:
        half: tl.constexpr = triton.next_power_of_2(len(sums)) // 2
        folded = ()
        for i in tl.static_range(half):
            folded += (sums[i] + sums[i + half] if i + half < len(sums) else sums[i],)
        total = fold_heads(folded)
    return total


@triton.jit
def fold_lanes(sums: tl.tensor, ordered: tl.constexpr) -> tl.tensor:
    """`fold_heads` goes on across the tile rows, down to a scalar."""
    if not ordered or sums.numel <= 2:
        total = tl.sum(sums)
    else:
        total = fold_lanes(tl.sum(sums.reshape(2, sums.numel // 2), 0), True)
    return total


@triton.jit
def over_count(total: tl.tensor, batch: Batch, heads: Heads, norm: Norm) -> tl.tensor:
    count: tl.constexpr = heads.heads * batch.freq_rows if norm.over_token else 1
    return total * (1.0 / (heads.span.size * count))


@triton.jit
def mean(
    xs: tl.tuple, ys: tl.tuple | None, batch: Batch, heads: Heads, norm: Norm, ordered: tl.constexpr
) -> tl.tensor:
    sums = ()
    for i in tl.static_range(len(xs)):
        sums += (head_sum(xs[i], None if ys is None else ys[i], heads.span, ordered),)
    total = fold_heads(sums)
    if batch.lanes > 1:
        total = fold_lanes(total, ordered)
    return over_count(total, batch, heads, norm)


@triton.jit
def fixed_point_mean(xs: tl.tuple, batch: Batch, heads: Heads, norm: Norm) -> tl.tensor:
    """Integers add up to the same in any order.

    One ordered tree that feeds another makes Triton move whole heads into single threads.
    """
    largest = tl.full((batch.tile_rows, 1), 1e-28, tl.float32)
    for i in tl.static_range(len(xs)):
        for chunk in tl.static_range(len(xs[i])):
            largest = tl.maximum(largest, tl.max(tl.abs(xs[i][chunk]), 1, keep_dims=True))
    if batch.lanes > 1:
        largest = tl.max(largest)
    scale, total = 2.0**30 / largest, tl.zeros((batch.tile_rows, 1), tl.int64)
    for i in tl.static_range(len(xs)):
        for chunk in tl.static_range(len(xs[i])):
            total += tl.sum((xs[i][chunk] * scale).to(tl.int32).to(tl.int64), 1, keep_dims=True)
    if batch.lanes > 1:
        total = tl.sum(total)
    return over_count(tl.div_rn(total.to(tl.float32), scale), batch, heads, norm)


@triton.jit
def centered(
    xs: tl.tuple, which: tl.tuple, batch: Batch, heads: Heads, norm: Norm, ordered: tl.constexpr
) -> tl.tuple:
    """The tile's padding stays zero."""
    if ordered:
        average = fixed_point_mean(xs, batch, heads, norm)
    else:
        average = mean(xs, None, batch, heads, norm, False)
    exist = channels_exist(heads.span)
    ys = ()
    for i in tl.static_range(len(xs)):
        y = ()
        for chunk in tl.static_range(len(exist)):
            y += (tl.where(which[i][1] & exist[chunk], xs[i][chunk] - average, 0.0),)
        ys += (y,)
    return ys


@triton.jit
def standardized(
    xs: tl.tuple,
    which: tl.tuple,
    eps: tl.tensor,
    batch: Batch,
    heads: Heads,
    norm: Norm,
    ordered: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """fp32 heads with a mean square of 1, and the factor that did it."""
    if norm.center:
        xs = centered(xs, which, batch, heads, norm, ordered)
    factor = tl.rsqrt(mean(xs, xs, batch, heads, norm, ordered) + eps)
    units = ()
    for i in tl.static_range(len(xs)):
        units += (scaled(xs[i], factor),)
    return units, factor


@triton.jit
def standardized_gradient(
    grads: tl.tuple,
    units: tl.tuple,
    factor: tl.tensor,
    which: tl.tuple,
    batch: Batch,
    heads: Heads,
    norm: Norm,
) -> tl.tuple:
    """From the gradient of `standardized`'s result to that of its input."""
    along_unit = -mean(grads, units, batch, heads, norm, False)
    if norm.center:
        grads = centered(grads, which, batch, heads, norm, False)
    found = ()
    for i in tl.static_range(len(grads)):
        found += (scaled(plus(grads[i], scaled(units[i], along_unit)), factor),)
    return found


@triton.jit
def load_parameter(
    tensor: Strided | None,
    which: tl.tuple,
    heads: Heads,
    norm: Norm,
    adjacent: tl.constexpr,
    tokens: Tokens,
) -> tl.tuple:
    """A weight or a bias, for each of a program's heads."""
    loaded = ()
    for i in tl.static_range(len(which)):
        if tensor is None:
            loaded += ((),)
        elif i == 0 or norm.per_head:
            # Loaded in the activations' shape, it lands in the threads that need it.
            start = tensor.base + tl.zeros_like(tokens.flat)
            mask = tl.full((), True, tl.int1)
            if norm.per_head:
                start, mask = start + which[i][0] * tensor.strides[0], which[i][1]
            loaded += (load_chunks(Rows(start, tensor.strides[1], mask), heads.span, adjacent),)
        else:
            loaded += (loaded[0],)
    return loaded


@triton.jit
def weighted(x: tl.tuple, weight: tl.tuple, heads: Heads, norm: Norm) -> tl.tuple:
    if heads.weight is not None:
        x = times(x, plus(widened(weight), (norm.weight_offset,) * len(x)))
    return x


@triton.jit
def affine(x: tl.tuple, weight: tl.tuple, bias: tl.tuple, heads: Heads, norm: Norm) -> tl.tuple:
    x = weighted(x, weight, heads, norm)
    return x if heads.bias is None else plus(x, widened(bias))
