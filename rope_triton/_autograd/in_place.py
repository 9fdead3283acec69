"""The in-place rotation under autograd.

A Function with two outputs may not mark views dirty, and q and k are nearly always views.
So their bases go through the Function, and the views are taken again from the results.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_triton._autograd.backward import may_launch, run_backward, with_gradients
from rope_triton._autograd.reshaping import Reshaping, packed_reshaping, reshaping
from rope_triton._core import checks, torch_private, write_rules
from rope_triton._core.call import GRADIENTS, Call, Tensors
from rope_triton._core.windows import Window
from rope_triton._launch import plans
from rope_triton._launch.plans import Plan


class View(NamedTuple):
    """One of q and k that needs a gradient."""

    field: str
    base: int  # among the Function's inputs
    window: Window
    whole: Window  # the base's
    steps: Reshaping | None  # if it covers its base


class Arrangement(NamedTuple):
    views: tuple[View, ...]
    options: tuple[Any, ...]  # of the backward call
    is_simple: bool  # each view covers a base of its own, so a new gradient is all of one


def rotate_in_place(
    tensors: Tensors,
    options: tuple[Any, ...],
    offset: int,
    route: Callable[..., Any],
    plan: Plan | None = None,
) -> Tensors:
    """For plain tensors, of which some need gradients. `route` makes the calls that it needs.

    `plan` is one that recognises the call.
    """
    if plan is None or plan.tape is None or write_rules.may_escape_versions():
        call = Call.unpack(tensors, options, offset)
        checks.check_types(call)
        write_rules.check_write(call)
        if write_rules.needs_activations(call):
            checks.check_shapes(call)
            return write_rules.overwrite(call, lambda kept: route(*kept.pack()))
        if plan is not None:
            plan.tape = True  # its calls are linear, which is all that there is to remember

    results, bases, places = list(tensors[:2]), [], []  # type: ignore[var-annotated]
    for field, x in zip("qk", results, strict=True):
        if x is not None and x.requires_grad:
            base = write_rules.check_mutable(field, x)
            if not bases or bases[0] is not base:
                bases.append(base)
            whole = base.shape, base.stride()
            window = None if x is base else Window.of(x, base)
            places.append((field, len(bases) - 1, whole, window))
    arrangement = _arrange(options, *places)
    _rotate_bases((tensors, options, offset, arrangement), *bases)

    # The caller's views stay right, but their gradients now pass through `as_strided`.
    for view in arrangement.views:
        if view.window is not view.whole and view.steps:
            results[view.field == "k"] = view.steps.take(bases[view.base])
    return tuple(results)


@functools.lru_cache(maxsize=16)  # the layers of one step
def _arrange(options: tuple[Any, ...], *places: Any) -> Arrangement:
    views = []
    for field, base, (shape, strides), window in places:
        whole = Window(shape, strides, 0)
        views.append(View(field, base, window or whole, whole, reshaping(window or whole, whole)))
    is_simple = views[0].field == "q" and all(
        view.steps and view.base == i for i, view in enumerate(views)
    )
    orders = tuple(tuple(view.window.dense_order() or ()) for view in views) if is_simple else ()
    return Arrangement(tuple(views), _backward_options(options, orders), is_simple)


@functools.lru_cache(maxsize=256)
def _backward_options(options: tuple[Any, ...], orders: tuple[Any, ...]) -> tuple[Any, ...]:
    return Call.unpack((), options, 0).replace(job=GRADIENTS, pdl=False, orders=orders).pack()[1]


class RotateBases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *bases: Tensor) -> Tensors:
        tensors, options, offset, arrangement = call
        plans.run(tensors, options, offset)
        ctx.mark_dirty(*bases)
        ctx.save_for_backward(None, None, *tensors[2:])
        ctx.set_materialize_grads(False)
        ctx.rotation = arrangement, offset
        return bases

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        """An incoming gradient may be shared, expanded or the caller's, so it is never written."""
        (views, options, is_simple), offset = ctx.rotation
        saved = ctx.saved_tensors
        if not is_simple or grads[0] is None or grads[-1] is None:
            call = Call.unpack(saved, options, offset).replace(orders=())
            return None, *_through_parts(call, views, grads)
        if views[0].window is views[0].whole and views[-1].window is views[-1].whole:
            return None, *run_backward(with_gradients(saved, grads), options, offset)[: len(grads)]
        sources = tuple(view.steps.take(grad) for view, grad in zip(views, grads, strict=True))
        found = run_backward(with_gradients(saved, sources), options, offset)
        return None, *(
            view.steps.undo(x, view.whole) for view, x in zip(views, found, strict=False)
        )


_rotate_bases = torch_private.bare_apply(RotateBases)


def _through_parts(call: Call, views: tuple[View, ...], grads: Tensors) -> list[Tensor | None]:
    """For bases that hold more than one view, or more than their views."""
    results: list[Any] = [None] * len(grads)
    views = tuple(view for view in views if grads[view.base] is not None)
    for view in views:
        if results[view.base] is None:
            results[view.base] = grads[view.base].new_empty_strided(*view.whole[:2])
    if not views:
        return results
    if views[0].field == "k":
        call = call.alone("k")

    grad, result, is_direct = (
        grads[views[0].base],
        results[views[0].base],
        may_launch((None, *grads)),
    )
    if is_direct and len(grads) == 1 and (cuts := _packed_cuts(call, views)):
        steps, dim, sizes = cuts
        (q, k, v), (dq, dk, dv) = (steps.take(x).tensor_split(sizes, dim) for x in (grad, result))
        call = call.replace(q_grad=q, v_grad=v, q_out=dq, v_out=dv)
        run_backward(*(call.replace(k_grad=k, k_out=dk) if len(views) > 1 else call).pack())
        return results

    for grad, result in zip(grads, results, strict=True):
        if grad is not None:
            result.copy_(grad)
    q = views[0].window.take(results[views[0].base])
    k = views[1].window.take(results[views[1].base]) if len(views) > 1 else None  # type: ignore[assignment]
    if is_direct:
        run_backward(*call.replace(q_grad=q, k_grad=k, q_out=q, k_out=k).pack())
    else:  # double backward and tracers must see every step
        call = call.replace(q_grad=q, k_grad=k, orders=(tuple(range(q.ndim)),))
        for target, found in zip((q, k), run_backward(*call.pack()), strict=False):
            if target is not None:
                target.copy_(found)
    return results


def _packed_cuts(call: Call, views: tuple[View, ...]) -> tuple[Reshaping, int, list[int]] | None:
    """Where q, then k, then a run of heads that passes through, cover their base."""
    first, dim = views[0].window, call.layout.find("h")
    if dim < 0 or call.freq_rows > 1:  # a launch would divide that run among the rows
        return None
    q_heads = first.shape[dim]
    k = views[1].window if len(views) > 1 else first.heads(dim, q_heads, 0)
    steps = packed_reshaping(first, k, views[0].whole, dim)
    return steps and (steps, dim, [q_heads, q_heads + k.shape[dim]])  # type: ignore[return-value]
