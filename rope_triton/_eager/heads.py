"""The norm, the rotation and the gain in plain PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_triton._core import layouts
from rope_triton._core.call import Call, Tensors
from rope_triton._eager.angles import Angles, find_angles, find_position


class Heads(NamedTuple):
    """One of q and k, and what is its own. The tensors broadcast against x."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    gain: Tensor | float | None
    start: int


def heads_of(call: Call, field: str) -> Heads:
    x = getattr(call, field)
    weight = bias = None
    gain: Any = None
    if call.normed:
        weight, bias = (
            _by_head(getattr(call, f"{field}_{kind}"), x, call.layout)
            for kind in ("weight", "bias")
        )
    if field == "q":
        gain = call.q_gain_number
        if call.q_gain is not None:
            gain = layouts.from_bshd(torch.atleast_2d(call.q_gain)[..., None, None], call.layout)
            gain = gain.float()
    return Heads(x, weight, bias, gain, call.start_of(field))


def _by_head(parameter: Tensor | None, x: Tensor, layout: str) -> Tensor | None:
    if parameter is None:
        return None
    rows = parameter.numel() // max(x.shape[-1], 1)
    return layouts.from_bshd(parameter.float().reshape(1, 1, rows, x.shape[-1]), layout)


def _mean(x: Tensor, call: Call, layout: str) -> Tensor:
    """The order of a sum follows the strides, so each is over a contiguous run."""
    mean, heads = x.mean(-1, keepdim=True), layout.find("h")
    if call.over == "token" and heads >= 0:
        mean = mean.transpose(heads, -1).contiguous().mean(-1, keepdim=True)
    return mean


def _normed(y: Tensor, heads: Heads, call: Call, layout: str) -> Tensor:
    y = y.float().contiguous()
    if call.center:
        y = y - _mean(y, call, layout)
    y = y * torch.rsqrt(_mean(y.square(), call, layout) + call.epsilon)
    if heads.weight is not None:
        y = y * (heads.weight + call.weight_offset)
    return y if heads.bias is None else y + heads.bias


def _halves(x: Tensor) -> Tensor:
    return torch.cat((x[..., 0::2], x[..., 1::2]), -1)


def _turn(halves: Tensor, cos: Tensor, sin: Tensor, call: Call, in_place: bool) -> Tensor:
    first_cos, second_cos, first_sin, second_sin = cos, cos, sin, sin
    if call.per_channel:
        if call.pairing == "interleaved":
            cos, sin = _halves(cos), _halves(sin)
        first_cos, second_cos = cos.chunk(2, -1)
        first_sin, second_sin = sin.chunk(2, -1)[:: -1 if call.transposed else 1]
    first, second = halves.chunk(2, -1)
    first_out, second_out = (first, second) if in_place else (None, None)
    crossed = first * second_sin
    first = torch.addcmul(
        torch.mul(first, first_cos, out=first_out), second, first_sin, value=-1, out=first_out
    )
    second = torch.addcmul(crossed, second, second_cos, out=second_out)
    return halves if in_place else torch.cat((first, second), -1)


def _turned(
    y: Tensor, start: int, angles: Angles, call: Call, layout: str, watched: bool
) -> Tensor:
    cos, sin = angles.cos, angles.sin
    assert cos is not None and sin is not None
    heads, width = layout.find("h"), 2 * call.pairs
    if heads >= 0 and cos.shape[heads] > 1:
        group = y.shape[heads] // cos.shape[heads]
        cos, sin = (t.repeat_interleave(group, heads) for t in (cos, sin))
    partial = width < y.shape[-1]
    reads_adjacent, writes_adjacent = call.adjacent
    span = y[..., start : start + width] if partial else y
    halves = _halves(span.float()) if reads_adjacent else span.float()
    turned = _turn(halves, cos, sin, call, in_place=not watched and halves is not span)
    if writes_adjacent:
        turned = torch.stack(turned.chunk(2, -1), -1).reshape(turned.shape)
    return y.slice_scatter(turned.to(y.dtype), -1, start, start + width) if partial else turned


def transformed(
    heads: Heads, angles: Angles, call: Call, layout: str, watched: bool = True
) -> Tensor:
    """A new tensor, which may still be in fp32; or x itself, if there is nothing to do.

    Unless autograd or a transform has it `watched`, 16-bit values turn inside their fp32 copy.
    """
    x, live = heads.x, angles.live
    # Padding may hold NaN, which must not reach the parameters' gradients.
    y = x if live is None else x.masked_fill(~live, 1)
    if call.normed or heads.gain is not None:
        y = y.float()  # so that the result is rounded once
    if call.normed and not call.after:
        y = _normed(y, heads, call, layout)
    if angles.cos is not None:
        y = _turned(y, heads.start, angles, call, layout, watched)
    if call.normed and call.after:
        y = _normed(y, heads, call, layout)
    if heads.gain is not None:
        y = y * (
            heads.gain
            if live is None or not torch.is_tensor(heads.gain)
            else heads.gain.where(live, 1)
        )
    if angles.cos is None and angles.known is not None:
        y = torch.where(angles.known, y, torch.nan)
    return y if live is None else torch.where(live, y.to(x.dtype), x)


def rotated(call: Call) -> Tensors:
    """New q and k, which autograd and `torch.func` can follow."""
    angles, results = find_angles(call, find_position(call)), []
    for field in "qk":
        x = getattr(call, field)
        y = None if x is None else transformed(heads_of(call, field), angles, call, call.layout)
        results.append(None if y is None else y.clone() if y is x else y.to(x.dtype))
    return tuple(results)
