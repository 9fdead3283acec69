"""Run deferred norms and rotations, a q and its k in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rope_triton._core.torch_private import environment_reader
from rope_triton.arguments import CosSin, QKNorm
from rope_triton.functions import apply_rope, uses_kernel
from rope_triton.patching.turn import Turn

WIDEST_HEAD = 256  # more channels than this in a tensor without heads are a whole token's


# A weight, a bias, how many channels it is over; and its eps, weight_offset, center and after.
type Norm = tuple[Tensor | None, Tensor | None, int, tuple[float | None, float, bool, bool]]

_backend_setting = environment_reader("ROPE_TRITON_BACKEND")
_kernel_devices: dict[tuple[Any, torch.device], bool] = {}


def reaches_kernel(device: torch.device) -> bool:
    """`uses_kernel`, in a fraction of its time."""
    if is_compiling():
        return uses_kernel(device)
    if (known := _kernel_devices.get(key := (_backend_setting(), device))) is None:
        known = _kernel_devices[key] = uses_kernel(device)
    return known


class Work:
    """A tensor, and what is yet to be done to it."""

    __slots__ = ("head_dim", "norm", "turn", "x")

    def __init__(self, x: Tensor, norm: Norm | None, turn: Turn | None, head_dim: int = 0) -> None:
        self.x, self.norm, self.turn = x, norm, turn
        self.head_dim = head_dim  # the heads' dimension, from the end; 0 where the norm has no say


def split_channels(x: Tensor, size: int = 0) -> Tensor:
    """Take a token's channels as heads, by default of a size that suits the kernel."""
    return torch.unflatten(x, -1, (-1, size or _piece_size(x.shape[-1])))


def launch_all(works: Sequence[Work], outs: Sequence[Tensor | None]) -> list[Tensor]:
    """Each result goes into its entry of `outs`, unless that is None."""
    results: list[Any] = [None] * len(works)
    for i, q in enumerate(works):
        for j in range(i + 1, len(works)):
            are_free = results[i] is None is results[j] and (outs[i] is None) == (outs[j] is None)
            if are_free and (layout := common_layout(q, works[j])) is not None:
                results[i], results[j] = launch(layout, q, works[j], outs[i], outs[j])
        if results[i] is None:
            results[i] = launch(_layout_of(q), q, None, outs[i], None)[0]
    return results


def _layout_of(work: Work) -> str:
    x = work.x
    if work.turn is not None:
        return work.turn.recipe.layout
    if x.ndim == 3:
        return "thd" if work.head_dim else "bsd"
    if work.head_dim:
        return "bshd" if work.head_dim == -2 else "bhsd"
    # Either is right, but the kernel compiles for each head count. Heads lie side by side.
    _, first, second, _ = x.stride()
    return "bhsd" if first < second or (first == second and x.shape[2] != 1) else "bshd"


def common_layout(q: Work, k: Work) -> str | None:
    """None unless one launch can do the work of both."""
    turn, norm, other, layout = q.turn, q.norm, k.norm, _layout_of(q)
    # Tensors that were given one turn are known to be alike.
    if (turn is None or turn is not k.turn) and not _are_alike(q, k, layout.find("h")):
        return None
    if norm is None or other is None:
        return layout if norm is other else None
    if norm[3] != other[3] or (k.head_dim and layout[k.head_dim] != "h"):
        return None
    shape, widths, at = q.x.shape, (norm[2], other[2]), layout.find("h")
    size = shape[-1]
    if widths == (size, size):
        return layout
    return layout if at >= 0 and widths == (shape[at] * size, k.x.shape[at] * size) else None


def _are_alike(q: Work, k: Work, head_dim: int) -> bool:
    x, y = q.x, k.x
    return (
        (q.turn is k.turn or (q.turn is not None and k.turn is not None and q.turn.equals(k.turn)))
        and (x.dtype, x.device, x.ndim) == (y.dtype, y.device, y.ndim)
        and all(x.shape[dim] == y.shape[dim] for dim in range(x.ndim) if dim != head_dim)
    )


def launch(
    layout: Any, q: Work, k: Work | None, q_out: Tensor | None, k_out: Tensor | None
) -> tuple[Any, Any]:
    x: Any
    x, y, turn = q.x, None if k is None else k.x, q.turn
    freqs = positions = axes = None
    pairing: Any = "half"
    scale, start, inverse = 1.0, 0, False
    if turn is not None:
        recipe, start = turn.recipe, turn.start
        pairing, inverse = recipe.pairing, recipe.inverse
        if turn.angles is None:
            freqs = turn.cos_sin(x.shape[recipe.token_dim])
        else:
            freqs, positions, scale, axes = turn.angles

    size = _head_size(x.shape[-1], freqs, pairing) if layout == "bsd" else 0
    if size:
        x, y, q_out, k_out = (
            None if each is None else split_channels(each, size) for each in (x, y, q_out, k_out)
        )
        if freqs is not None and freqs.cos.ndim == 3:
            cos, sin = (table.unflatten(-1, (x.shape[-2], -1)) for table in freqs[:2])
            freqs = CosSin(cos, sin, freqs.per_channel)

    norm = None
    if q.norm is not None:
        weight, bias, width, (eps, offset, center, after) = q.norm
        k_weight, k_bias, k_width, _ = q.norm if k is None or k.norm is None else k.norm
        over: Any = "head" if width == k_width == x.shape[-1] else "token"
        norm = QKNorm(weight, k_weight, eps, offset, bias, k_bias, center, over, after)
    x, y = apply_rope(
        x, y, freqs, positions, layout="bshd" if size else layout, pairing=pairing,
        rotary_start=start, scale=scale, axes=axes, inverse=inverse, norm=norm,
        out=None if q_out is None else (q_out, k_out),
    )  # fmt: skip
    return (x.flatten(-2), None if y is None else y.flatten(-2)) if size else (x, y)


def _head_size(channels: int, freqs: Any, pairing: str) -> int:
    """Of the heads that lie side by side in a tensor without a dimension for them, or 0."""
    if isinstance(freqs, CosSin):
        if freqs.cos.ndim == 4:
            return channels // freqs.cos.shape[2]
        turned = freqs.cos.shape[-1] * (1 if freqs.per_channel else 2)
        if pairing != "interleaved" or turned != channels:
            return 0
    elif freqs is not None:
        return 0
    return _piece_size(channels) if channels > WIDEST_HEAD else 0


def _piece_size(channels: int) -> int:
    """Not `math.gcd`, which a compiler cannot trace with a symbolic size."""
    return max([size for size in (1, 2, 4, 8, 16, 32, 64, 128) if channels % size == 0])
