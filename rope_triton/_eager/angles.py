"""Positions and angles in plain PyTorch: differentiable to any order, and free of host syncs."""

from typing import NamedTuple

import torch
from torch import Tensor

from rope_triton._core import layouts
from rope_triton._core.call import Call
from rope_triton._core.shifts import NO_POSITION

EXACT_BITS = 29  # an integer this wide, times an fp32, fits in an fp64


class Position(NamedTuple):
    """The sum of the first two fields, which are [batch or 1, row, 1, pair or 1]."""

    whole: Tensor  # int64
    floating: Tensor | None
    live: Tensor | None  # [row]: inside a sequence
    known: Tensor | None  # [batch or 1, row, 1]: the boundaries rise, and no sum overflowed
    is_small: bool  # known to be within `EXACT_BITS`


class Angles(NamedTuple):
    """In the call's layout, where they broadcast against q and k."""

    cos: Tensor | None  # fp32 and scaled; a row of frequencies stands for its heads
    sin: Tensor | None
    live: Tensor | None
    known: Tensor | None  # a token that is not has NaN for its cosines


def find_position(call: Call, may_read: bool = False) -> Position:
    """`may_read` allows a look at the values, where that is no sync and no tracer objects."""
    device = torch.device("cpu") if call.q.is_mps else call.q.device  # Apple's GPUs have no fp64
    length = call.q.shape[layouts.DIMENSIONS[call.layout][1]]
    given, floating, live, known = call.positions, None, None, None
    if given is not None:
        given = _by_pair(given.to(device) if call.q.is_mps else given, call, length)
        floating = given if given.is_floating_point() else None
    offsets = None if call.offsets is None else call.offsets.to(device).reshape(-1, 1, 1, 1)
    is_small = _is_small(
        call, length, (call.positions if floating is None else None, call.offsets), may_read
    )

    terms = [] if given is None or floating is not None else [given]
    if given is None:
        terms.append(torch.arange(length, device=device).view(1, length, 1, 1))
    if call.cu_seqlens is not None:
        bounds, rising = _boundaries(call.cu_seqlens.to(device, torch.int64))
        token = torch.arange(length, device=device)
        sequence = torch.searchsorted(bounds[1:-1].contiguous(), token, right=True)
        live, known = (
            ((token >= bounds[0]) & (token < bounds[-1])) | ~rising,
            rising.expand(1, length, 1),
        )
        if given is None:
            terms[0] = terms[0] - bounds[sequence, None, None]
        if offsets is not None and len(offsets) != 1:
            offsets = offsets[sequence].transpose(0, 1) if len(offsets) else None
    terms += [] if offsets is None else [offsets]

    whole = (
        terms[0].long() if terms else torch.zeros(1, length, 1, 1, dtype=torch.int64, device=device)
    )
    fits = None if is_small else whole != NO_POSITION
    for term in [
        *terms[1:],
        *([] if type(call.offset) is int and not call.offset else [call.offset]),
    ]:
        before, whole = whole, whole + term
        if fits is not None:
            fits = fits & ((whole >= before) == (term >= 0)) & (term != NO_POSITION)
    if fits is not None:
        known = fits.all(-1) if known is None else known & fits.all(-1)
    if live is not None:
        whole = whole.masked_fill(~live[:, None, None], 0)
        floating = None if floating is None else floating.masked_fill(~live[:, None, None], 0)
    return Position(whole, floating, live, known, is_small)


def _by_pair(positions: Tensor, call: Call, length: int) -> Tensor:
    if not call.axes:
        return positions.view(len(positions) if positions.ndim == 2 else 1, length, 1, 1)
    by_axis = (positions if positions.ndim == 3 else positions.unsqueeze(1)).unsqueeze(-1).unbind()
    return torch.stack([by_axis[axis] for axis in call.axes], -1)


def _is_small(call: Call, length: int, terms: tuple[Tensor | None, ...], may_read: bool) -> bool:
    if not (type(length) is int and type(call.offset) is int) or torch.compiler.is_compiling():
        return False
    most: int = abs(call.offset) + length
    for term in (*terms, call.cu_seqlens):
        if term is not None and term.numel():
            if not (may_read and term.is_cpu):
                return False
            is_short = term.ndim == 1 and term.numel() <= 64
            ends = term.tolist() if is_short else map(int, term.aminmax())
            most += max(map(abs, ends))
    return most < 1 << EXACT_BITS


def _boundaries(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """`cu_seqlens` with any padding at its end made empty sequences, and whether they rise."""
    is_padding = (bounds == bounds[-1]).flip(0).cumprod(0).flip(0).bool()
    has_start = (~is_padding).sum() > (bounds[0] > 0)  # [8, 0] falls; [0, -1] is empty
    is_padding = is_padding & (bounds[-1] <= bounds[0].clamp(max=0)) & has_start
    bounds = torch.where(is_padding, bounds.max(), bounds)
    return bounds, (bounds.diff() >= 0).all()


def _exact_angle(position: Position, freqs: Tensor) -> Tensor:
    """In fp64, where each product is exact, and the cosine of any value is right."""
    whole, floating = position.whole, position.floating
    if position.is_small and floating is None:
        return whole.double() * freqs
    parts = [] if floating is None else [floating]
    for bits in () if position.is_small else (EXACT_BITS, 2 * EXACT_BITS):
        parts.append(low := whole.fmod(2**bits))
        whole = whole - low
    products = [part.double() * freqs.double() for part in (*parts, whole)]
    return torch.stack(torch.broadcast_tensors(*(x.sin().atan2(x.cos()) for x in products))).sum(0)


def table_rows(position: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Positions that are safe to index with, and which tokens had all theirs in the table."""
    safe = position.clamp(0, rows - 1)
    return safe, (safe == position).all(-1)


def _look_up(call: Call, position: Position) -> tuple[Tensor, Tensor, Tensor | None]:
    row, inside = table_rows(position.whole.to(call.q.device), len(call.sin))
    entry, found = torch.arange(call.sin.shape[1], device=row.device), []
    for table, outside in ((call.freqs, 1.0), (call.sin, 0.0)):
        table = table.float() if table.requires_grad else table  # its gradient is a long sum
        rows = table[row, entry] if len(table) else table.new_zeros(*inside.shape, len(entry))
        found.append(rows.masked_fill(~inside.unsqueeze(-1), outside))
    return found[0], found[1], None if call.pads else inside


def find_angles(call: Call, position: Position, known: Tensor | None = None) -> Angles:
    """`known` marks, as [batch or 1, row, 1], tokens that have no other reason to be NaN."""
    cos = sin = inside = None
    if call.has_token_tables:
        cos, sin = (x.unsqueeze(2) if x.ndim == 3 else x for x in (call.freqs, call.sin))
    elif call.sin is not None:
        cos, sin, inside = _look_up(call, position)
    elif call.freqs is not None:
        angle = _exact_angle(position, call.freqs.cpu() if call.q.is_mps else call.freqs)
        angle = layouts.from_bshd(angle, call.layout)
        cos, sin = angle.cos(), angle.sin()

    device, live = call.q.device, position.live
    for mask in (position.known, inside):
        if mask is not None:
            known = mask.to(device) if known is None else known & mask.to(device)
    if live is not None:
        live = live.to(device)
        known = None if known is None else known | ~live[:, None]
        live = live[:, None, None]
    if known is not None:
        known = layouts.from_bshd(known.unsqueeze(-1), call.layout)
    if cos is None or sin is None:
        return Angles(None, None, live, known)

    if call.sin is not None:
        cos, sin = layouts.from_bshd(cos, call.layout), layouts.from_bshd(sin, call.layout)
    cos, sin = cos.float(), sin.float()
    if call.q.is_mps:
        cos, sin = cos.to(device), sin.to(device)
    if known is not None:
        cos, sin = (torch.where(known, x, torch.nan) for x in (cos, sin))
    if call.scale != 1:
        cos, sin = cos * call.scale, sin * call.scale
    return Angles(cos, -sin if call.inverse else sin, live, known)
