"""The tensors that a call makes and returns: for real, for a compiler, or for a plan."""

from collections.abc import Sequence
from typing import Any

import torch

from rope_triton._core import layouts, overlap
from rope_triton._core.call import GRADIENTS, NEW, Call, Tensors


def unpacked(call: Call) -> tuple[Call, Any]:
    """The call with q and k apart, and the v of a packed qkv."""
    v = None
    if call.kv_heads and call.q is not None:
        q, k, v = layouts.split_heads(call.q, call.layout, call.kv_heads)
        call = call.replace(q=q, k=k, v=v if call.copies_v else None)
    if call.job != GRADIENTS:
        return call, v
    call = call.replace(v=call.v_grad, v_grad=None)
    if call.q is None:  # nothing was saved, since the call is linear in q and k
        call = call.replace(
            q=call.q_grad, k=call.k_grad, q_grad=None, k_grad=None,
            inverse=not call.inverse, transposed=not call.transposed,
        )  # fmt: skip
    return call, None


def with_results(call: Call, v: Any) -> tuple[Call, Tensors]:
    """From what `unpacked` gives: the call with its new outputs, and what it returns."""
    if call.job == GRADIENTS:
        return _with_gradients(call)
    if call.job == NEW:
        outs = (x if x is None else _new(x, x.shape, order_of(x)) for x in (call.q, call.k, call.v))
        call = call.replace(**dict(zip(("q_out", "k_out", "v_out"), outs, strict=True)))
    q, k = (
        call.q if call.q_out is None else call.q_out,
        call.k if call.k_out is None else call.k_out,
    )
    return call, (q, k) if v is None else (q, k, call.v_out if call.copies_v else v)


def _with_gradients(call: Call) -> tuple[Call, Tensors]:
    """Laid out like the inputs, so that the views above those need no copy."""
    if call.q_out is not None:
        return call, (call.q_out, call.k_out)
    if not call.kv_heads:
        dq = _new(call.q, call.q.shape, call.orders[0])
        dk = None if call.k is None else _new(call.k, call.k.shape, call.orders[-1])
        return call.replace(q_out=dq, k_out=dk), (dq, dk)
    shape = list(call.q.shape)
    shape[call.layout.index("h")] += 2 * call.kv_heads
    packed = _new(call.q, shape, call.orders[0])
    dq, dk, dv = layouts.split_heads(packed, call.layout, call.kv_heads)
    return call.replace(q_out=dq, k_out=dk, v_out=dv), (packed, None)


def order_of(x: Any) -> tuple[int, ...]:
    """The order in memory of a new tensor like x: x's own, unless x is expanded."""
    shape, strides = x.shape, x.stride()
    if any(isinstance(n, torch.SymInt) for n in (*shape, *strides)):
        is_expanded = any(
            type(s) is int and s == 0 and n != 1 for n, s in zip(shape, strides, strict=True)
        )
        return tuple(range(x.ndim)) if is_expanded else tuple(x.dim_order())
    order = tuple(overlap.memory_order(x))
    if overlap.is_nested(x):
        return order
    if any((stride == 0) & (size > 1) for size, stride in zip(shape, strides, strict=True)):
        return tuple(range(x.ndim))
    return tuple(sorted(order, key=lambda dim: strides[dim], reverse=True))


def _new(like: Any, shape: Sequence[Any], order: Sequence[int]) -> Any:
    return like.new_empty_strided(shape, layouts.dense_strides(shape, order))
