"""The rotation in plain PyTorch: differentiable to any order, and free of host syncs."""

from typing import NamedTuple

import torch
from torch import Tensor

from rope_triton import layouts
from rope_triton.call import Operands, Options

# On a CPU, a piece of this many elements keeps its fp32 temporaries in the cache.
PIECE_ELEMENTS = 2**19
THREADED_ELEMENTS = 2**17  # from here on, the order of memory matters more than a few views


class Angles(NamedTuple):
    """The first three are in the call's layout, and broadcast against q and k."""

    cos: Tensor  # fp32 and scaled, for each pair; a row of frequencies stands for its heads
    sin: Tensor
    live: Tensor | None  # inside a sequence
    known: Tensor | None  # [batch or 1, row, 1]: inside the table


def find_positions(ops: Operands, options: Options, offset: int) -> tuple[Tensor, Tensor | None]:
    """Positions as [batch or 1, row, 1, pair or 1], and which rows lie in a sequence.

    They are fp64 for frequencies and int64 for tables.
    """
    device, dtype = ops.q.device, torch.float64 if ops.sin is None else torch.int64
    if ops.q.is_mps and ops.sin is None:  # Apple's GPUs have no fp64
        device = torch.device("cpu")
    length = ops.q.shape[layouts.DIMENSIONS[options.layout][1]]
    if ops.positions is None:
        position = torch.arange(offset, offset + length, dtype=dtype, device=device).view(
            1, length, 1, 1
        )
    else:
        position = (ops.positions.to(device) if ops.q.is_mps else ops.positions).to(dtype)
        if options.axes is None:
            position = position.view(len(position) if position.ndim == 2 else 1, length, 1, 1)
        else:
            by_axis = layouts.positions_3d(position, True).unsqueeze(-1).unbind()
            position = torch.stack([by_axis[axis] for axis in options.axes], -1)
        if offset != 0:
            position = position + offset
    offsets = None if ops.offsets is None else ops.offsets.to(device).reshape(-1)
    if ops.cu_seqlens is None:
        return position if offsets is None else position + offsets[:, None, None, None], None

    bounds = ops.cu_seqlens.to(device, torch.int64).contiguous()
    token = torch.arange(length, device=device)
    sequence = torch.searchsorted(bounds[1:-1], token, right=True)
    if ops.positions is None:
        position = position - bounds[sequence, None, None]
    if offsets is not None and offsets.numel():
        position = position + (offsets if len(offsets) == 1 else offsets[sequence])[:, None, None]
    live = (token >= bounds[0]) & (token < bounds[-1])
    return position.masked_fill(~live[:, None, None], 0), live.to(ops.q.device)


def table_rows(position: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Positions that are safe to index with, and which tokens had all theirs in the table."""
    safe = position.clamp(0, rows - 1)
    return safe, (safe == position).all(-1)


def find_angles(ops: Operands, options: Options, offset: int) -> Angles:
    position, live = find_positions(ops, options, offset)
    known = None
    if ops.sin is None:
        angle = position * (ops.freqs.cpu() if ops.q.is_mps else ops.freqs)
        angle = layouts.from_bshd(angle, options.layout)
        cos, sin = angle.cos(), angle.sin()
    elif ops.sin.ndim == 3:
        cos, sin = ops.freqs.unsqueeze(2), ops.sin.unsqueeze(2)
    else:
        row, known = table_rows(position, ops.sin.shape[0])
        pair = torch.arange(ops.sin.shape[1], device=row.device)
        unknown = ~known if live is None else ~known & live[:, None]
        cos, sin = (
            (
                table[row, pair] if len(table) else table.new_zeros(*known.shape, len(pair))
            ).masked_fill(unknown.unsqueeze(-1), torch.nan)
            for table in (ops.freqs, ops.sin)
        )
    if ops.sin is not None:
        cos, sin = layouts.from_bshd(cos, options.layout), layouts.from_bshd(sin, options.layout)
    cos, sin = cos.float(), sin.float()
    if ops.q.is_mps:
        cos, sin = cos.to(ops.q.device), sin.to(ops.q.device)
    if options.scale != 1:
        cos, sin = cos * options.scale, sin * options.scale
    if options.inverse:
        sin = -sin
    return Angles(cos, sin, None if live is None else live[:, None, None], known)


def _turn(halves: Tensor, cos: Tensor, sin: Tensor, in_place: bool) -> Tensor:
    first, second = halves.chunk(2, -1)
    first_out, second_out = (first, second) if in_place else (None, None)
    crossed = first * sin
    first = torch.addcmul(
        torch.mul(first, cos, out=first_out), second, sin, value=-1, out=first_out
    )
    second = torch.addcmul(crossed, second, cos, out=second_out)
    return halves if in_place else torch.cat((first, second), -1)


def rotate_heads(
    x: Tensor, weight: Tensor | None, angles: Angles, options: Options, watched: bool = True
) -> Tensor:
    """x, normed and rotated into a new tensor, which may still be in fp32.

    Unless autograd or a transform has it `watched`, 16-bit values turn inside their fp32 copy.
    """
    cos, sin, live, _ = angles
    shape, heads = cos.shape, options.layout.find("h")
    # Padding may hold NaN, which must not reach the parameters' gradients.
    y = x if live is None else x.masked_fill(~live, 1)
    if weight is not None:
        y = y.float().contiguous()  # the order of a sum follows the strides
        factor = torch.rsqrt(y.square().mean(-1, keepdim=True) + options.eps)
        y = y * factor * (weight.float() + options.weight_offset)
    if heads >= 0 and shape[heads] > 1:
        group = x.shape[heads] // shape[heads]
        cos, sin = (t.repeat_interleave(group, heads) for t in (cos, sin))

    start, width = options.rotary_start, 2 * shape[-1]
    partial = width < x.shape[-1]
    reads_adjacent, writes_adjacent = options.adjacent
    span = y[..., start : start + width] if partial else y
    halves = span.float()
    if reads_adjacent:
        halves = torch.cat((halves[..., 0::2], halves[..., 1::2]), -1)
    turned = _turn(halves, cos, sin, in_place=not watched and halves is not span)
    if writes_adjacent:
        turned = torch.stack(turned.chunk(2, -1), -1).reshape(turned.shape)
    if partial:
        turned = y.to(x.dtype).slice_scatter(turned.to(x.dtype), -1, start, start + width)
    return turned if live is None else torch.where(live, turned.to(x.dtype), x)


def rotated(ops: Operands, options: Options, offset: int) -> tuple[Tensor, Tensor | None]:
    """New q and k, which autograd and `torch.func` can follow."""
    angles = find_angles(ops, options, offset)
    q = rotate_heads(ops.q, ops.q_weight, angles, options).to(ops.q.dtype)
    return q, None if ops.k is None else rotate_heads(ops.k, ops.k_weight, angles, options).to(
        q.dtype
    )


def rotate_into(
    target: Tensor, x: Tensor, weight: Tensor | None, angles: Angles, options: Options
) -> None:
    if x.numel() >= THREADED_ELEMENTS and options.layout == "bhsd" and x.stride(1) < x.stride(2):
        # In memory order, each thread meets the same elements in every step.
        target, x, cos, sin = (t.transpose(1, 2) for t in (target, x, angles.cos, angles.sin))
        angles, options = angles._replace(cos=cos, sin=sin), options._replace(layout="bshd")
    if x.numel() > PIECE_ELEMENTS and x.is_cpu:
        for dim in layouts.DIMENSIONS[options.layout][:2]:  # the batch, then its rows
            if dim is not None and (size := x.shape[dim]) > 1:
                step = max(1, size * PIECE_ELEMENTS // x.numel())
                for start in range(0, size, step):
                    own_target, own_x, *own = (
                        t
                        if t is None or t.shape[dim] == 1
                        else t.narrow(dim, start, min(step, size - start))
                        for t in (target, x, *angles[:3])
                    )
                    rotate_into(own_target, own_x, weight, Angles(*own, None), options)  # type: ignore[arg-type, call-arg]
                return
    target.copy_(rotate_heads(x, weight, angles, options, watched=False))
