"""`flash_attn.layers.rotary`, and the `apply_rotary` that it calls. cos and sin are `[P, R / 2]`.

Where autograd makes a write unsafe, the differentiable in-place calls return new tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rope_triton._core.validators import FLOATS, describe
from rope_triton._core.write_rules import UnsafeWriteError
from rope_triton.arguments import CosSin, PaddedCosSin
from rope_triton.compat._common import allows_any_strides, pairing, shape_of
from rope_triton.compat._flash_attn_tables import RotaryTables
from rope_triton.compat._unsafe_writes import is_unsafe_in_graph, may_be_rotated_already
from rope_triton.functions import apply_rope, apply_rope_


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """x is `[B, S, H, D]`, or `[T, H, D]` with `cu_seqlens`.

    Its callers may drop the result, so with `inplace` it writes x or raises.
    """
    length = shape_of(x, "x", 4)[1] if cu_seqlens is None else max_seqlen
    tables, offset = _look_up(cos, sin, length, seqlen_offsets)
    return (apply_rope_ if inplace else apply_rope)(
        x,
        None,
        tables,
        layout="bshd" if cu_seqlens is None else "thd",
        offset=offset,
        cu_seqlens=cu_seqlens,
        pairing=pairing(interleaved),
        inverse=bool(conjugate),
    )[0]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is `[B, S, H, D]`, or `[T, H, D]` with `cu_seqlens`; `max_seqlen` is optional."""

    def rotate(writes: bool) -> Tensor:
        where = seqlen_offsets, cu_seqlens, max_seqlen
        return apply_rotary(x, cos, sin, *where, interleaved, writes)

    shape_of(x, "x")
    return _in_place_if_safe(rotate, x) if inplace else rotate(False)  # type: ignore[no-any-return]


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place on `[B, S, 3, H, D]`, or on `[B, S, Hq + 2 * Hk, D]` with `num_heads_q`."""
    rotate = _on_qkv(qkv, (cos, sin, cos_k, sin_k), interleaved, seqlen_offsets, num_heads_q)
    return _in_place_if_safe(rotate, qkv)  # type: ignore[no-any-return]


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """In place on the keys of `[B, S, 2, H, D]`."""
    return _in_place_if_safe(_on_kv(kv, cos, sin, interleaved, seqlen_offsets), kv)  # type: ignore[no-any-return]


class RotaryEmbedding(RotaryTables):
    """`RotaryEmbedding(dim, base, interleaved, scale_base, device)`; xPos with a `scale_base`."""

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Returns qkv; or, given q and kv, both. An offset tensor needs `max_seqlen` once."""
        length = shape_of(qkv, "qkv", 4, 5 if kv is None else 4)[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            rows = length + max(seqlen_offset, 0)
            self._update_cos_sin_cache(rows, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen is needed with a tensor for seqlen_offset, got None")
        tables = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if kv is None:
            rotate = _on_qkv(qkv, tables, self.interleaved, seqlen_offset, num_heads_q)
            return _in_place_if_safe(rotate, qkv, result_is_used=True)
        _check_kv(kv)
        if tables[2] is None and kv.shape[1] == length:
            together = _on_q_and_kv(qkv, kv, tables, self.interleaved, seqlen_offset)
            return _in_place_if_safe(together, qkv, kv, result_is_used=True)
        # Two launches, of which either alone may be unsafe.
        cos, sin = tables[:2] if tables[2] is None else tables[2:]
        _look_up(cos, sin, kv.shape[1], seqlen_offset)  # so as to fail before q is written
        on_q = functools.partial(
            apply_rotary, qkv, *tables[:2], seqlen_offset, None, None, self.interleaved
        )
        on_kv = _on_kv(kv, cos, sin, self.interleaved, seqlen_offset)
        return (
            _in_place_if_safe(on_q, qkv, result_is_used=True),
            _in_place_if_safe(on_kv, kv, result_is_used=True),
        )


def _in_place_if_safe(
    rotate: Callable[[bool], Any], *written: Tensor, result_is_used: bool = False
) -> Any:
    """Upstream's gradients are right only through what it returns, so callers use that.

    No such thing is known of a frozen tensor's caller, who gets the error.
    """
    for x in written:
        if x.requires_grad and is_unsafe_in_graph(x):
            return rotate(False)
    try:
        return rotate(True)
    except UnsafeWriteError:
        for x in written:
            if may_be_rotated_already(x) or not (x.requires_grad or result_is_used):
                raise
    return rotate(False)


def _on_qkv(
    qkv: Tensor, tables: tuple[Any, ...], interleaved: bool, offsets: Any, q_heads: Any
) -> Callable[[bool], Tensor]:
    shape = shape_of(qkv, "qkv", 4, 5)
    if len(shape) == 5 and shape[2] == 3 and (q_heads is None or q_heads == shape[3]):
        q_heads = k_heads = shape[3]
    elif len(shape) == 4 and q_heads and 0 < q_heads <= shape[2] and (shape[2] - q_heads) % 2 == 0:
        k_heads = (shape[2] - q_heads) // 2
    else:
        raise ValueError(
            "qkv must be [B, S, 3, H, D], or [B, S, num_heads_q + 2 * Hk, D], "
            f"got shape {list(shape)} with num_heads_q={q_heads}"
        )

    def rotate(writes: bool) -> Tensor:
        is_stacked = len(shape) == 5
        if not writes:
            q, k, v = qkv.unbind(2) if is_stacked else qkv.split([q_heads, k_heads, k_heads], 2)
            q, k = _rotate_both(q, k, tables, interleaved, offsets, False)
            return (torch.stack if is_stacked else torch.cat)((q, k, v), 2)
        if tables[2] is tables[3] is None and allows_any_strides(qkv) and qkv.is_contiguous():
            length, size = shape[1], shape[-1]
            row = (q_heads + 2 * k_heads) * size
            both = qkv.as_strided(
                (shape[0], length, q_heads + k_heads, size), (length * row, row, size, 1)
            )
            own, offset = _look_up(tables[0], tables[1], length, offsets)
            apply_rope_(both, None, own, layout="bshd", offset=offset, pairing=pairing(interleaved))
            return qkv
        if is_stacked:
            q, k = qkv.select(2, 0), qkv.select(2, 1)
        else:
            q, k = qkv.narrow(2, 0, q_heads), qkv.narrow(2, q_heads, k_heads)
        _rotate_both(q, k, tables, interleaved, offsets, True)
        return qkv

    return rotate


def _on_kv(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offsets: Any
) -> Callable[[bool], Tensor]:
    _check_kv(kv)

    def rotate(writes: bool) -> Tensor:
        k = apply_rotary(kv.select(2, 0), cos, sin, offsets, None, None, interleaved, writes)
        return kv if writes else torch.stack((k, kv.select(2, 1)), 2)

    return rotate


def _on_q_and_kv(
    q: Tensor, kv: Tensor, tables: tuple[Any, ...], interleaved: bool, offsets: Any
) -> Callable[[bool], tuple[Tensor, Tensor]]:
    def rotate(writes: bool) -> tuple[Tensor, Tensor]:
        new_q, k = _rotate_both(q, kv.select(2, 0), tables, interleaved, offsets, writes)
        return new_q, kv if writes else torch.stack((k, kv.select(2, 1)), 2)

    return rotate


def _rotate_both(
    q: Tensor, k: Tensor, tables: tuple[Any, ...], interleaved: bool, offsets: Any, writes: bool
) -> Any:
    cos, sin, cos_k, sin_k = tables
    call, length = apply_rope_ if writes else apply_rope, q.shape[1]
    (own, offset), pairs = _look_up(cos, sin, length, offsets), pairing(interleaved)
    if cos_k is None and sin_k is None:
        return call(q, k, own, layout="bshd", offset=offset, pairing=pairs)
    # A launch has one pair of tables. The second must not fail after the first.
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for_k = _look_up(cos_k, sin_k, length, offsets, "cos_k")[0]
    if 2 * cos_k.shape[1] > k.shape[3] or any(
        shape_of(x, "sin_k") != cos_k.shape or x.dtype not in FLOATS or x.device != k.device
        for x in (cos_k, sin_k)
    ):
        raise ValueError(
            f"cos_k and sin_k must be floats of one shape on {k.device}, at most "
            f"{k.shape[3] // 2} wide, got {describe(cos_k)} and {describe(sin_k)}"
        )

    def turn(x: Tensor, its: CosSin) -> Tensor:
        # Learned tables may just have given the base a gradient, which an older view lacks.
        return call(x.view_as(x), None, its, layout="bshd", offset=offset, pairing=pairs)[0]

    if cos_k.requires_grad or sin_k.requires_grad:  # the write with more to refuse goes first
        k = turn(k, for_k)
        return turn(q, own), k
    return turn(q, own), turn(k, for_k)


def _check_kv(kv: Tensor) -> None:
    if shape_of(kv, "kv", 5)[2] != 2:
        raise ValueError(f"kv must be [B, S, 2, H, D], got shape {list(kv.shape)}")


def _look_up(
    cos: Tensor, sin: Tensor, length: int | None, offsets: Any, name: str = "cos"
) -> tuple[CosSin, Any]:
    """Upstream checks the rows that the host can, and leaves other tokens outside them unturned."""
    rows = shape_of(cos, name, 2)[0]
    if length is None:  # nothing can be checked, so a table that is too short must show
        return CosSin(cos, sin), offsets
    if offsets is None:
        raise TypeError("seqlen_offsets must be an int or a tensor, got None")
    start = offsets if type(offsets) is int or not isinstance(offsets, Tensor) else 0
    if start + length > rows:
        raise ValueError(
            f"{name} must have a row for each of max_seqlen={length} positions from {start}, "
            f"got {rows}"
        )
    if start < 0:  # our calls let only a tensor start before the tables, as left padding does
        offsets = torch.full((1,), start, device=cos.device)
    return PaddedCosSin(cos, sin), offsets
