"""The in-place rotation under autograd.

A Function with two outputs may not mark views dirty, and q and k are nearly always views.
So their bases go through the Function, and the views are taken again from the results.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_triton._autograd import backward
from rope_triton._autograd.backward import run_backward, with_gradients
from rope_triton._autograd.reshaping import packed_reshaping, reshaping
from rope_triton._core import checks, write_rules
from rope_triton._core.call import GRADIENTS, OPTIONS, Call, Tensors, places
from rope_triton._core.torch_private import base_of
from rope_triton._core.windows import Window
from rope_triton._launch import plans

_LAYOUT, _NORMED = OPTIONS.index("layout"), OPTIONS.index("normed")
(_FIRST_OUT,) = places("q_out")


class View(NamedTuple):
    """One of q and k that needs a gradient."""

    field: str
    base: int  # among the Function's inputs
    window: Window


def rotate_in_place(
    tensors: Tensors, options: tuple[Any, ...], offset: int, route: Callable[..., Any]
) -> Tensors:
    """For plain tensors, of which some need gradients. `route` makes the calls that it needs."""
    q, k, *others = tensors
    is_simple = len(options) <= _NORMED and not write_rules.may_escape_versions()
    for x in others:
        is_simple = is_simple and not (x is not None and x.requires_grad)
    if not is_simple:
        call = Call.unpack(tensors, options, offset)
        checks.check_types(call)
        write_rules.check_write(call)
        if write_rules.needs_activations(call):
            checks.check_shapes(call)
            return write_rules.overwrite(call, lambda kept: route(*kept.pack()))

    bases: list[Tensor] = []
    wholes, views = [], []
    for field, x in (("q", q), ("k", k)):
        if x is not None and x.requires_grad:
            write_rules.check_mutable(field, x)
            base = base_of(x)
            if not bases or bases[0] is not base:
                bases.append(base)
                wholes.append(Window(base.shape, base.stride(), 0))
            views.append(
                View(field, len(bases) - 1, wholes[-1] if x is base else Window.of(x, base))
            )
    RotateBases.apply((tensors, options, offset, views, wholes), *bases)

    # The caller's views stay right, but their gradients now pass through `as_strided`.
    for field, index, window in views:
        if window is not wholes[index] and (steps := reshaping(window, wholes[index])):
            q, k = (steps.take(bases[index]), k) if field == "q" else (q, steps.take(bases[index]))
    return q, k


@functools.lru_cache(maxsize=256)
def _backward_options(options: tuple[Any, ...]) -> tuple[Any, ...]:
    return Call.unpack((), options, 0).replace(job=GRADIENTS, pdl=False).pack()[1]


class RotateBases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *bases: Tensor) -> Tensors:
        tensors, options, offset, views, wholes = call
        plans.run(tensors, options, offset)
        ctx.mark_dirty(*bases)
        ctx.save_for_backward(None, None, *tensors[2:_FIRST_OUT])
        ctx.set_materialize_grads(False)
        ctx.rotation = _backward_options(options), offset, views, wholes
        return bases

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        options, offset, views, wholes = ctx.rotation
        saved = ctx.saved_tensors
        is_direct = backward.may_launch((None, *grads))
        # An incoming gradient may be shared, expanded or the caller's, so it is never written.
        results, fields, sources, targets = [], [], [], []
        for index, (grad, whole) in enumerate(zip(grads, wholes, strict=True)):
            results.append(
                None if grad is None else grad.new_empty_strided(whole.shape, whole.strides)
            )
            if grad is None:
                continue
            own = [view for view in views if view.base == index]
            parts = is_direct and _covering(
                grad, results[-1], own, whole, saved, options, len(grads)
            )
            if not parts:
                results[-1].copy_(grad)
                parts = [[view.window.take(results[-1]) for view in own]] * 2
            fields += [view.field for view in own]
            sources += parts[0]
            targets += parts[1]
        if fields:
            _turn_back(saved, fields, sources, targets, options, offset, is_direct)
        return None, *results


def _covering(
    grad: Tensor,
    result: Tensor,
    views: list[View],
    whole: Window,
    saved: Tensors,
    options: tuple[Any, ...],
    base_count: int,
) -> Any:
    """q, k and what follows them, in both tensors, if together they cover the base."""
    first = views[0].window
    if first is whole and len(views) == 1:
        return [grad], [result]
    if len(views) == 1 and (steps := reshaping(first, whole)) is not None:
        return [
            first.take(grad, grad.storage_offset())
            if grad.stride() == whole.strides
            else steps.take(grad)
        ], [first.take(result)]
    dim = options[_LAYOUT].find("h")
    # A launch passes one run of heads through, and divides it among the rows of frequencies.
    if dim < 0 or base_count > 1 or views[0].field != "q" or _has_rows(saved):
        return None
    q_heads = first.shape[dim]
    k = views[1].window if len(views) > 1 else first.heads(dim, q_heads, 0)
    if (steps := packed_reshaping(first, k, whole, dim)) is None:
        return None
    cuts = [q_heads, q_heads + k.shape[dim]]
    parts = [list(steps.take(x).tensor_split(cuts, dim)) for x in (grad, result)]
    return parts if len(views) > 1 else [[q, None, rest] for q, _, rest in parts]


def _has_rows(saved: Tensors) -> bool:
    freqs, sin = (saved[i] for i in places("freqs", "sin"))
    return Call(freqs=freqs, sin=sin).freq_rows > 1


def _turn_back(
    saved: Tensors,
    fields: list[str],
    sources: list[Any],
    targets: list[Any],
    options: tuple[Any, ...],
    offset: int,
    is_direct: bool,
) -> None:
    if fields == ["k"]:
        tensors, options, _ = Call.unpack(saved, options, offset).alone("k").pack()
        saved = (*tensors, None, None)
    if is_direct:
        outs = (*saved, *(None,) * (_FIRST_OUT - len(saved)))[:_FIRST_OUT] + tuple(targets)
        run_backward(with_gradients(outs, *sources), options, offset)
        return
    # For double backward and for tracers, which must see every step.
    call = Call.unpack(with_gradients(saved, *sources), options, offset)
    found = run_backward(*call.replace(orders=(tuple(range(sources[0].ndim)),)).pack())
    for target, gradient in zip(targets, found, strict=False):
        target.copy_(gradient)
