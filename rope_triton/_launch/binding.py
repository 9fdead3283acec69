"""Describe a checked call as the kernels' arguments, but for the constants that a tile sets."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rope_triton._core import layouts
from rope_triton._core.cache_checks import cache_dims
from rope_triton._core.call import GRADIENTS, SHIFT, WRITE, Call
from rope_triton._core.symbols import choose, multiple_of, named, peek
from rope_triton._launch.placeholders import Pointer, Scalar
from rope_triton.kernels.parameters import (
    AXIS_MASK_BITS,
    Batch,
    Cache,
    Factor,
    Heads,
    Norm,
    Order,
    Positions,
    Rotation,
    Span,
    Strided,
    Sums,
    Team,
)

VECTOR_BYTES = 16
# Each tensor that a kernel moves: the operand that takes its copy, and whose scale that has.
STREAMS = {
    "q": ("q_fp8", "q"),
    "k": ("k_cache", "k"),
    "v": ("v_cache", "v"),
    "q_nope": ("q_nope_fp8", "q"),
}


class Binding(NamedTuple):
    teams: tuple[Team, ...]
    batch: Batch
    positions: Positions
    rotation: Rotation | None
    order: Order
    norm: Norm | None
    cache: Cache | None
    sums: Sums | None  # None for the forward kernel
    overwrites: bool
    dependent_launch: bool
    fields: tuple[str, ...]  # the operand behind each of the teams' tensors
    may_fold: bool  # the tile rows stay within 32 bits however a token's pairs are folded
    threads: int = 0

    @property
    def tensors(self) -> list[Heads]:
        return [heads for team in self.teams for heads in team.tensors]

    @property
    def arguments(self) -> tuple[Any, ...]:
        last = (self.sums,) if self.sums else (self.cache, self.overwrites, self.dependent_launch)
        return self.teams, self.batch, self.positions, self.rotation, self.order, self.norm, *last

    @property
    def block_rows(self) -> tuple[int, int]:
        """Tile rows for each token, and in each block of tokens."""
        return self.batch.parts * self.batch.lanes, self.batch.tile_rows * self.batch.steps


def bind(call: Call) -> Binding:
    """The call must have its outputs."""
    batch, length, _, _ = call.sizes
    tokens, sequences = named(batch * length), None
    if call.cu_seqlens is not None:
        sequences = Scalar(call.cu_seqlens.shape[0] - 1, "i32")
    found = {field: heads for field in STREAMS if (heads := _heads(call, field)) is not None}
    is_given_outputs = call.job == WRITE or (call.job == GRADIENTS and not call.orders)
    is_odd = call.pairs & (call.pairs - 1) != 0
    return Binding(
        (Team(tuple(found.values()), len(found), 1, 0, 0, 1),),
        Batch(
            Scalar(tokens, "i32"), Scalar(length, "i32"), _singly(call.cu_seqlens), sequences,
            1, 1, 1, 1, call.freq_rows, 1, 1,
        ),
        _positions(call),
        _rotation(call),
        Order(*call.adjacent),
        _norm(call),
        _cache(call),
        None if call.q_grad is None else Sums(None, None, None, None, None, None),
        overwrites=any(x.in_place or (is_given_outputs and bool(x.target)) for x in found.values()),
        dependent_launch=call.pdl,
        fields=tuple(found),
        may_fold=is_odd and bool(tokens * call.pairs < 2**32),
    )  # fmt: skip


def broadcast(shape: Sequence[Any], strides: Sequence[Any]) -> list[Any]:
    """A dimension of one entry serves for all."""
    return [named(choose(n == 1, 0, stride)) for n, stride in zip(shape, strides, strict=True)]


def _singly(x: Any, steps: Sequence[Any] | None = None) -> Strided | None:
    """A tensor that is read one element at a time, so nothing about it is compiled in."""
    if x is None:
        return None
    steps = (broadcast(x.shape, x.stride()) or [0]) if steps is None else steps
    return Strided(Pointer(x, x.element_size()), tuple(map(Scalar, steps)))


def _by_token(x: Any, has_axes: bool = False) -> list[Any]:
    """[axis, batch, row] strides."""
    shape, strides = (
        layouts.by_token(x.shape, has_axes, 1),
        layouts.by_token(x.stride(), has_axes, 0),
    )
    return [strides[0], *broadcast(shape[1:2], strides[1:2]), strides[2]]


def vectors(x: Any, shape: Sequence[Any], strides: Sequence[Any]) -> Strided:
    """A tensor that is read in vectors along its last dimension, as wide as alignment allows."""
    size, (*outer, inner) = x.element_size(), strides
    for dim, step in enumerate(outer):
        # The stride of a dimension of one entry says nothing about alignment.
        if peek(step) * size % VECTOR_BYTES and peek(shape[dim]) == 1 and shape[dim] == 1:
            outer[dim] = 0
    alignment = math.gcd(VECTOR_BYTES, peek(x.data_ptr()), *(peek(step) * size for step in outer))
    # Later calls must be aligned just so: a plan for less would be slower than they deserve.
    unsure = [step for step in outer if multiple_of(step) * size % VECTOR_BYTES]
    bits = functools.reduce(operator.or_, unsure, 0) * size
    bits |= x.data_ptr() if multiple_of(x.data_ptr()) % VECTOR_BYTES else 0
    bool(bits & min(2 * alignment - 1, VECTOR_BYTES - 1) == alignment % VECTOR_BYTES)
    steps = [Scalar(step, divisor=alignment // size) for step in outer]
    is_unit = shape[-1] == 1 or inner == 1
    return Strided(Pointer(x, alignment), (*steps, 1 if is_unit else Scalar(inner)))


def _in_layout(call: Call, x: Any) -> Strided | None:
    if x is None:
        return None
    return vectors(x, layouts.sizes(x, call.layout), layouts.strides(x, call.layout))


def _parameter(x: Any, heads: int, size: int) -> Strided | None:
    if x is None:
        return None
    step = x.stride()[-1]
    row = x.stride()[0] if x.ndim == 2 else step * size if x.shape[0] > size else 0
    return vectors(x, (heads, size), (row, step))


def _factor(tensor: Any, number: float | None, steps: Sequence[Any] | None = None) -> Factor | None:
    if tensor is None:
        return None if number is None else Factor(Scalar(number, "fp32"), False)
    return Factor(_singly(tensor, steps), True)


def _heads(call: Call, field: str) -> Heads | None:
    """None where there is nothing to do."""
    source, (copy_field, scaled) = getattr(call, field), STREAMS[field]
    target, copy = getattr(call, f"{field}_out", None), getattr(call, copy_field)
    if source is None or (target is None and copy is None and not call.is_in_place(field)):
        return None
    _, _, count, size = layouts.sizes(source, call.layout)
    if (count := int(count)) == 0 or size == 0:
        return None
    passes, is_cached = field not in ("q", "k"), copy_field.endswith("cache")
    pairs = 0 if passes else call.pairs
    gain_steps = None if call.q_gain is None else _by_token(call.q_gain)[1:]
    return Heads(
        source=_in_layout(call, source),  # type: ignore[arg-type]
        target=_in_layout(call, target),
        grad=None if passes else _in_layout(call, getattr(call, f"{field}_grad")),
        weight=_parameter(getattr(call, f"{field}_weight", None), count, size),
        bias=_parameter(getattr(call, f"{field}_bias", None), count, size),
        gain=_factor(call.q_gain, call.q_gain_number, gain_steps) if field == "q" else None,
        copy=(
            vectors(copy, cache_dims(call, copy.shape, 1), cache_dims(call, copy.stride(), 0))
            if is_cached and copy is not None
            else _in_layout(call, copy)
        ),
        copy_scale=None if copy is None else _factor(
            getattr(call, f"{scaled}_scale"), getattr(call, f"{scaled}_scale_number")
        ),
        span=Span(size, call.start_of(field) if pairs else 0, pairs, 0, 0, 0),
        in_place=call.is_in_place(field),
        copy_is_cached=is_cached,
        passes=passes,
        heads=count // call.freq_rows,
        block=1,
        padded=False,
        weight_cell=None,
        bias_cell=None,
    )  # fmt: skip


def _positions(call: Call) -> Positions:
    given, axes = call.positions, None
    if given is not None and call.freqs is not None:
        axes = call.axes
    steps = None
    if given is not None and call.job == SHIFT:
        steps = [0, 0, *(broadcast(given.shape, given.stride()) or [0])]
    elif given is not None:
        steps = _by_token(given, bool(call.axes))
    count = 1 if axes is None else max(axes) + 1
    terms = (given, call.offsets, call.cu_seqlens)
    return Positions(
        _singly(given, steps),
        _singly(call.offsets),
        Scalar(call.offset),
        counted=given is None and call.job != SHIFT,
        floating=given is not None and given.dtype == torch.float32,
        wide=any(x is not None and x.dtype == torch.int64 for x in terms),
        axes=count,
        axis_masks=() if axes is None else tuple(_axis_mask(axes, axis) for axis in range(count)),
    )


def _axis_mask(axes: Sequence[int], axis: int) -> tuple[int, ...]:
    words = (axes[i : i + AXIS_MASK_BITS] for i in range(0, len(axes), AXIS_MASK_BITS))
    return tuple(sum((entry == axis) << bit for bit, entry in enumerate(word)) for word in words)


def _angles(call: Call, x: Any) -> Strided:
    """As [batch, row, row of frequencies, entry]."""
    dims: tuple[int | None, ...] = (None, None, None if x.ndim == 1 else 0)
    if call.sin is not None:
        dims = {2: (None, 0, None), 3: (0, 1, None), 4: (0, 1, 2)}[x.ndim]
    shape = [1 if dim is None else x.shape[dim] for dim in (*dims, -1)]
    strides = [0 if dim is None else x.stride()[dim] for dim in (*dims, -1)]
    return vectors(x, shape, [*broadcast(shape[:1], strides[:1]), *strides[1:]])


def _rotation(call: Call) -> Rotation | None:
    if call.freqs is None:
        return None
    has_tables = call.sin is not None
    by_position = has_tables and not call.has_token_tables
    return Rotation(
        has_tables=has_tables,
        by_position=by_position,
        freqs=_angles(call, call.freqs),
        sin=has_tables and _angles(call, call.sin),  # type: ignore[arg-type]
        table_rows=by_position and Scalar(call.sin.shape[0]),
        scale=Scalar(call.scale, "fp32"),
        sign=Scalar(-1 if call.inverse else 1, "fp32"),
        span=Span(2 * call.pairs, 0, call.pairs, 0, 0, 0),
        per_channel=call.per_channel,
        table_adjacent=call.per_channel and call.pairing == "interleaved",
        transposed=call.per_channel and call.transposed,
        pads=call.pads and not call.has_token_tables,
    )


def _norm(call: Call) -> Norm | None:
    if not call.normed:
        return None
    owners = (
        (getattr(call, x), getattr(call, f"{x}_{y}")) for x in "qk" for y in ("weight", "bias")
    )
    return Norm(
        Scalar(call.epsilon, "fp32"),
        Scalar(call.weight_offset, "fp32"),
        call.center,
        over_token=call.over == "token",
        after=call.after,
        per_head=any(p is not None and int(p.numel()) > x.shape[-1] for x, p in owners),
    )


def _cache(call: Call) -> Cache | None:
    if call.k_cache is None and call.job != SHIFT:
        return None
    blocks, rows = (
        call.q.shape[:2] if call.job == SHIFT else cache_dims(call, call.k_cache.shape, 1)[:2]
    )
    if call.slots is None:
        return Cache(False, False, False, Scalar(rows), 1, False)  # type: ignore[arg-type]
    slots, count = (
        _singly(call.slots, _by_token(call.slots)[1:]),
        Scalar(call.slots.shape[-1], "i32"),
    )
    assert slots is not None
    return Cache(True, slots, count, Scalar(blocks * int(rows)), int(rows) or 1, call.job == SHIFT)
