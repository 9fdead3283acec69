"""The out-of-place rotation as autograd sees it, shared by eager calls and the library ops.

`kv_heads` is 0 for separate q and k. Otherwise the first input is a packed qkv, there are three
outputs, and the backward pass writes one dqkv.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from rope_triton import gradients, layouts, modes
from rope_triton.call import INPUT_COUNT, Call, Settings, Tensors, inverted
from rope_triton.gradients import ACTIVATIONS_ONLY, Gradients, Record
from rope_triton.launch import backend, plans


def unpacked(inputs: Tensors, layout: str, kv_heads: int) -> tuple[Tensors, Tensor | None]:
    """The inputs with q and k apart, and v."""
    if not kv_heads or inputs[0] is None:
        return inputs, None
    q, k, v = layouts.split_heads(inputs[0], layout, kv_heads)
    return (q, k, *inputs[2:]), v


def remember(ctx: Any, call: Call, outputs: Tensors, kv_heads: int) -> None:
    inputs, settings, offset = call
    keep = gradients.needs_activations(inputs)
    ctx.save_for_backward(*(inputs if keep else (None, None, *inputs[2:])))
    ctx.set_materialize_grads(False)
    # Gradients are laid out like the inputs, so the views above them need no copy.
    first = torch.empty_like(inputs[0], device="meta") if kv_heads else outputs[0]
    shapes = [(first.shape, first.stride())]
    if inputs[1] is not None:
        shapes.append((outputs[1].shape, outputs[1].stride()))
    ctx.rotation = settings, offset, kv_heads, shapes


def backward(ctx: Any, saved: Tensors, grads: Tensors, wanted: Sequence[bool]) -> Gradients:
    """A gradient for each input, from one for each output; any of those may be None."""
    settings, offset, kv_heads, shapes = ctx.rotation
    found: Gradients = [None] * INPUT_COUNT
    used = [i for i, grad in enumerate(grads) if grad is not None]
    if used and saved[0] is None and not kv_heads:  # q and k are independent
        grads = (*(grads[i] for i in used), None, None)[:3]
        record = Record(settings, offset, ACTIVATIONS_ONLY)
        results = differentiate(saved, grads, record, 0, [shapes[i] for i in used])
        for i, result in zip(used, results, strict=False):
            found[i] = result
    elif used:
        grads = _with_zeros(grads, shapes, settings[0], kv_heads)
        found = differentiate(saved, grads, Record(settings, offset, wanted), kv_heads, shapes)
    return found


def _with_zeros(grads: Tensors, shapes: Sequence[Any], layout: str, kv_heads: int) -> Tensors:
    """Three gradients, with a broadcast zero for each output that went unused."""
    present = [grad for grad in grads if grad is not None]
    if len(present) < (3 if kv_heads else len(shapes)):
        zeros: Sequence[Tensor] = [present[0].new_zeros(()).expand(shape) for shape, _ in shapes]
        if kv_heads:
            zeros = layouts.split_heads(zeros[0], layout, kv_heads)
        grads = tuple(z if g is None else g for g, z in zip(grads, zeros, strict=False))
    return (*grads, None, None)[:3]


def differentiate(
    saved: Tensors, grads: Tensors, record: Record, kv_heads: int, shapes: Sequence[Any]
) -> Gradients:
    if gradients.is_direct(saved, grads):
        return launch_backward(saved, grads, record, kv_heads, shapes)
    layout = record.settings[0]
    needs_reference = (
        is_grad_enabled()
        or modes.transforms_active()
        or any(map(modes.is_batched_gradient, grads))
        or (saved[0] is not None and not backend.uses_kernel(saved[0].device))
    )
    if not needs_reference:
        geometry = [n for pair in shapes for numbers in pair for n in numbers]
        found = torch.ops.rope_triton.rotate_backward(
            *saved, *grads, *record.settings, record.offset, kv_heads, record.wanted, geometry
        )
        others = iter(found[len(shapes) :])
        activations = (*found[: len(shapes)], None)[:2]
        return [*activations, *(next(others) if want else None for want in record.wanted[2:])]
    if not kv_heads:
        return gradients.reference_gradients(saved, grads, record)
    wanted = record.wanted
    record = record._replace(wanted=(wanted[0], wanted[0], *wanted[2:]))
    dq, dk, *rest = gradients.reference_gradients(
        unpacked(saved, layout, kv_heads)[0], grads, record
    )
    return [
        None if dq is None or dk is None else torch.cat((dq, dk, grads[2]), layout.index("h")),
        None,
        *rest,
    ]


def launch_backward(
    saved: Tensors, grads: Tensors, record: Record, kv_heads: int, shapes: Sequence[Any]
) -> Gradients:
    first = grads[0].new_empty_strided(*shapes[0])
    second = grads[0].new_empty_strided(*shapes[1]) if len(shapes) > 1 else None
    targets: Tensors = (first, second, None)
    if kv_heads:
        layout = record.settings[0]
        saved, targets = (
            unpacked(saved, layout, kv_heads)[0],
            tuple(layouts.split_heads(first, layout, kv_heads)),
        )
    return [first, second, *gradients.write_gradients(saved, grads, targets, record)]


class Rotate(torch.autograd.Function):
    """In the older style, with `ctx` in `forward`: `setup_context` costs several decode calls."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, offset: int, kv_heads: int, *inputs: Any) -> Tensors:
        apart, v = unpacked(inputs, settings[0], kv_heads)
        q, k = outputs = plans.execute_new(apart, settings, offset)
        remember(ctx, (inputs, settings, offset), outputs, kv_heads)
        if kv_heads:
            return q, k, v
        q_wanted, k_wanted, *others_wanted = ctx.needs_input_grad[3:]
        if k is not None and q_wanted != k_wanted and not any(others_wanted):
            ctx.mark_non_differentiable(k if q_wanted else q)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        return None, None, None, *backward(ctx, ctx.saved_tensors, grads, ctx.needs_input_grad[3:])


class RotatePlain(torch.autograd.Function):
    """A recent call again, with the least host time: only q and k need gradients."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], q: Tensor, k: Tensor) -> Tensors:
        inputs, settings, offset, recent = call
        ctx.save_for_backward(*inputs[2:])
        ctx.set_materialize_grads(False)
        shapes, ctx.allocate = recent.outputs
        ctx.rotation = settings, offset, 0, shapes
        return plans.execute_new(*call)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> Tensors:
        settings, offset, _, _ = ctx.rotation
        saved = ctx.saved_tensors
        if not (is_grad_enabled() or is_compiling()):
            dq, dk = ctx.allocate()
            tensors, turned_back = (q_grad, k_grad, *saved, dq, dk, None, None), inverted(settings)
            if recent := plans.recall(tensors, turned_back):
                recent.plan.run(tensors, turned_back, offset)
                return None, dq, dk
            del dq, dk, tensors
        return None, *backward(ctx, (None, None, *saved), (q_grad, k_grad), ACTIVATIONS_ONLY)[:2]


# `Function.apply` only adds Python-side handling of `torch.func`, which never comes this way.
_rotate = super(torch.autograd.Function, Rotate).apply
_rotate_plain = super(torch.autograd.Function, RotatePlain).apply


def rotate_with_grad(
    inputs: Tensors,
    settings: Settings,
    offset: int,
    kv_heads: int,
    recent: plans.Recent | None = None,
) -> Any:
    q, k = inputs[0], inputs[1]
    if (
        recent
        and k is not None
        and k.requires_grad
        and q.requires_grad
        and not gradients.needs_activations(inputs)
    ):
        return _rotate_plain((inputs, settings, offset, recent), q, k)
    return _rotate(settings, offset, kv_heads, *inputs)
