"""Describe a checked call as the kernels' arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rope_triton import layouts
from rope_triton.call import READ_SINGLY, Operands, Options
from rope_triton.kernels.arguments import (
    AXIS_MASK_BITS,
    Batch,
    Heads,
    Norm,
    Pages,
    Positions,
    Rotation,
    Strided,
    Sums,
)
from rope_triton.launch.placeholders import Pointer, Scalar
from rope_triton.launch.tiles import VECTOR_BYTES, Blocks, ceil_div, token_count

# The operands behind the first six fields of `Heads`.
_ROLES = (
    ("q", "q_out", "q_weight", "q_fp8", "q_scale", "q_grad"),
    ("k", "k_out", "k_weight", "k_cache", "k_scale", "k_grad"),
    ("v", "v_out", None, "v_cache", "v_scale", None),
)


class Binding(NamedTuple):
    backward: bool
    arguments: tuple[Any, ...]
    programs: int
    threads: int
    dependent_launch: bool


def bind(ops: Operands, options: Options, blocks: Blocks, dependent_launch: bool) -> Binding:
    tokens = token_count(ops, options.layout)
    length = tokens if ops.shifts_cache else layouts.sizes(ops.q, options.layout)[1]
    sequences = 0 if ops.cu_seqlens is None else len(ops.cu_seqlens) - 1
    batch = Batch(
        Scalar(tokens, "i32"),
        Scalar(length, "i32"),
        _indices(ops, "cu_seqlens"),
        None if ops.cu_seqlens is None else Scalar(sequences, "i32"),
        blocks.tokens,
        blocks.parts,
        ops.freq_rows,
        blocks.shares,
    )
    norm = Norm(Scalar(options.eps, "fp32"), Scalar(options.weight_offset, "fp32"))
    q, k, v = (_heads(ops, options.layout, blocks, role) for role in range(len(_ROLES)))
    common = (
        tuple(x for x in (q, k, v) if x is not None),
        (q is not None) + (k is not None),  # Triton 3.6 cannot take this tuple's length
        v is not None,
        batch,
        _positions(ops, options),
        _rotation(ops, options, blocks),
        None if ops.q_weight is None else norm,
    )
    backward = ops.q_grad is not None
    own = (_sums(ops),) if backward else (_pages(ops), dependent_launch)
    programs = ceil_div(tokens * blocks.parts, blocks.tokens) * ops.freq_rows * blocks.shares
    return Binding(backward, (*common, *own), programs, blocks.threads, dependent_launch)


def _steps(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """A dimension of one entry broadcasts, and its stride says nothing about alignment."""
    return [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]


def _indices(ops: Operands, field: str, view: Any = None) -> Strided | None:
    """A tensor that is read one element at a time, so nothing about it is compiled in."""
    tensor = getattr(ops, field) if view is None else view
    if tensor is None:
        return None
    steps = _steps(tensor.shape, tensor.stride()) or [0]
    base = Pointer(Operands._fields.index(field), tensor.dtype, tensor.element_size())
    return Strided(base, tuple(map(Scalar, steps)))


def _vectors(ops: Operands, field: str | None, rank: int, layout: str = "") -> Strided | None:
    """A tensor that is read in vectors along its last dimension, as wide as alignment allows."""
    if field is None or (tensor := getattr(ops, field)) is None:
        return None
    assert field not in READ_SINGLY
    if layout:
        steps = _steps(layouts.sizes(tensor, layout), layouts.strides(tensor, layout))
    else:
        steps = [0] * (rank - tensor.ndim) + _steps(tensor.shape, tensor.stride())
    size, (*outer, inner) = tensor.element_size(), steps
    alignment = math.gcd(VECTOR_BYTES, tensor.data_ptr(), *(step * size for step in outer))
    base = Pointer(Operands._fields.index(field), tensor.dtype, alignment)
    strides = [Scalar(step, divisor=alignment // size) for step in outer]
    return Strided(base, (*strides, 1 if inner == 1 or tensor.shape[-1] == 1 else Scalar(inner)))


def _heads(ops: Operands, layout: str, blocks: Blocks, role: int) -> Heads | None:
    source, target, weight, copy, copy_scale, grad = _ROLES[role]
    if not blocks.heads[role]:
        return None
    _, _, count, size = layouts.sizes(getattr(ops, source), layout)
    assert count % ops.freq_rows == 0
    return Heads(
        source=_vectors(ops, source, 4, layout),  # type: ignore[arg-type]
        target=_vectors(ops, target, 4, layout),
        weight=_vectors(ops, weight, 1),
        copy=_vectors(ops, copy, 4),
        copy_scale=_indices(ops, copy_scale),
        grad=_vectors(ops, grad, 4, layout),
        copy_is_paged=source != "q",
        size=size,
        heads=count // ops.freq_rows,
        block=blocks.heads[role],
        padded=blocks.heads[role] * blocks.shares * ops.freq_rows != count,
    )


def _positions(ops: Operands, options: Options) -> Positions:
    given, axes = None, None
    if ops.positions is not None:
        axes = options.axes
        given = _indices(ops, "positions", layouts.positions_3d(ops.positions, axes is not None))
    count = 1 if axes is None else max(axes) + 1
    masks = () if axes is None else tuple(_axis_mask(axes, axis) for axis in range(count))
    counted = given is None and not ops.shifts_cache
    return Positions(given, _indices(ops, "offsets"), Scalar(None), counted, count, masks)


def _axis_mask(axes: Sequence[int], axis: int) -> tuple[int, ...]:
    words = (axes[i : i + AXIS_MASK_BITS] for i in range(0, len(axes), AXIS_MASK_BITS))
    return tuple(sum((entry == axis) << bit for bit, entry in enumerate(word)) for word in words)


def _rotation(ops: Operands, options: Options, blocks: Blocks) -> Rotation:
    has_tables = ops.sin is not None
    reads_adjacent, writes_adjacent = options.adjacent
    return Rotation(
        freqs=None if has_tables else _vectors(ops, "freqs", 3),
        cos=_vectors(ops, "freqs", 3) if has_tables else None,
        sin=_vectors(ops, "sin", 3),
        table_rows=Scalar(len(ops.freqs)) if has_tables and ops.freqs.ndim == 2 else None,
        scale=Scalar(options.scale, "fp32"),
        sign=Scalar(-1 if options.inverse else 1, "fp32"),
        start=options.rotary_start,
        pairs=ops.freqs.shape[-1],
        pair_block=blocks.pairs,
        rest_block=blocks.rest,
        rest_chunks=blocks.rest_chunks,
        reads_adjacent=reads_adjacent,
        writes_adjacent=writes_adjacent,
    )


def _pages(ops: Operands) -> Pages | None:
    if ops.slots is None or (slots := _indices(ops, "slots")) is None:
        return None
    block_count, block_size = (ops.q if ops.k_cache is None else ops.k_cache).shape[:2]
    capacity = Scalar(block_count * block_size)
    return Pages(slots, Scalar(len(ops.slots), "i32"), capacity, block_size or 1, ops.shifts_cache)


def _sums(ops: Operands) -> Sums:
    return Sums(
        _vectors(ops, "weight_sums", 4),
        _vectors(ops, "freq_sums", 3),
        _indices(ops, "position_sums"),
        _vectors(ops, "table_sums", 4),
    )
