"""The in-place rotation under autograd.

A Function with two outputs may not mark views dirty, and q and k are nearly always views.
So their bases go through the Function, and the views are taken again from the results.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from rope_triton import autograd, gradients, modes, windows, writes
from rope_triton.call import Operands, Settings, Tensors
from rope_triton.gradients import ACTIVATIONS_ONLY, Record
from rope_triton.launch import plans
from rope_triton.windows import Window


def refuse(reason: str, advice: str = "apply_rope") -> NoReturn:
    raise RuntimeError(
        f"q and k cannot be rotated in place: {reason}. Nothing was written. "
        f"Use {advice} (or inplace=False), which moves the same bytes."
    )


def check_context(q: Tensor, k: Tensor | None) -> None:
    """With autograd on, refuse where a write could escape its version checks."""
    if modes.saved_tensor_hooks() is not None:
        refuse("activation checkpointing or saved-tensor hooks turn autograd's checks off")
    if modes.backward_pass_id() >= 0 and not (q.requires_grad and (k is None or k.requires_grad)):
        refuse("a checkpoint is recomputing, and may have rotated the same frozen tensor before")


def check_mutable(inputs: Tensors) -> None:
    """Refuse what PyTorch's in-place ops refuse, but before the write."""
    has_learned_inputs = modes.needs_grad(inputs[2:])
    for name, x in zip("qk", inputs, strict=False):
        if x is None or not (x.requires_grad or has_learned_inputs):
            continue
        base = _base_of(x)
        if x.requires_grad and (base.is_leaf or base.dtype != x.dtype):
            refuse(f"{name} is a leaf that needs a gradient, or a view of one or of another dtype")
        if modes.is_restricted_view(x):
            refuse(
                f"{name} is a view from split, chunk or unbind, or one made with autograd off",
                "apply_rope or apply_rope_qkv",
            )
        if modes.producer_saved_through_hooks(base):
            refuse(f"the operation that made {name} saved it through hooks")


def _base_of(x: Tensor) -> Tensor:
    base = x._base
    return x if base is None else base


def overwrite(inputs: Tensors, rotate: Any) -> tuple[Tensor, Tensor | None]:
    """In place by way of copies. As with `mul_`, a backward pass may need the old values."""
    q, k = inputs[:2]
    if gradients.needs_activations(inputs):
        inputs = (q.clone(), None if k is None else k.clone(), *inputs[2:])
    new_q, new_k = rotate(inputs)
    k_was_frozen = k is not None and not k.requires_grad
    q.copy_(new_q)
    if k is not None:
        # Once q's copy gives their shared base a gradient, the old view passes for a leaf.
        (k.view_as(k) if k_was_frozen else k).copy_(new_k)
    return q, k


def rotate_with_grad(
    inputs: Tensors, settings: Settings, offset: int
) -> tuple[Tensor, Tensor | None]:
    check_mutable(inputs)
    if gradients.needs_activations(inputs):
        writes.check(Operands(*inputs))
        return overwrite(inputs, lambda kept: autograd.rotate_with_grad(kept, settings, offset, 0))

    bases: list[Tensor] = []
    places = []  # for each of q and k that needs a gradient: which it is, its base, its window
    for which, x in enumerate(inputs[:2]):
        if x is not None and x.requires_grad:
            base = _base_of(x)
            if not bases or bases[0] is not base:
                bases.append(base)
            places.append((which, len(bases) - 1, Window.of(x, base)))
    wholes = [Window(base.shape, base.stride(), 0) for base in bases]
    _rotate_bases(inputs, settings, offset, places, wholes, *bases)

    # The caller's views stay right, but their gradients now pass through `as_strided`.
    results = list(inputs[:2])
    for which, index, window in places:
        if results[which] is not bases[index]:
            steps = windows.reshaping(window, wholes[index])
            if steps is not None:
                results[which] = steps.take(bases[index])
    return results[0], results[1]


class RotateBases(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensors,
        settings: Settings,
        offset: int,
        places: Any,
        wholes: Any,
        *bases: Tensor,
    ) -> Tensors:
        plans.execute(inputs, settings, offset)
        ctx.mark_dirty(*bases)
        ctx.save_for_backward(None, None, *inputs[2:])
        ctx.set_materialize_grads(False)
        ctx.rotation = Record(settings, offset, ACTIVATIONS_ONLY), places, wholes
        return bases

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        record, places, wholes = ctx.rotation
        saved = ctx.saved_tensors
        direct = gradients.is_direct(saved, grads)
        # A launch passes one run of heads through, and divides it among the rows of frequencies.
        may_pack = len(grads) == 1 and Operands(*saved).freq_rows == 1
        # An incoming gradient may be shared, expanded or the caller's, so it is never written.
        results, sources, targets = [], [], []
        for index, (grad, whole) in enumerate(zip(grads, wholes, strict=True)):
            result = None
            if grad is not None:
                result = grad.new_empty_strided(whole.shape, whole.strides)
                views = [window for _, base, window in places if base == index]
                parts = (
                    _parts(grad, result, views, whole, record.settings[0], may_pack)
                    if direct
                    else None
                )
                if parts is None:
                    result.copy_(grad)
                    parts = [[view.take(result) for view in views]] * 2
                sources += parts[0]
                targets += parts[1]
            results.append(result)
        if sources and direct:
            gradients.write_gradients(
                saved, (*sources, None, None)[:3], (*targets, None, None)[:3], record
            )
        elif sources:
            _rotate_back_visibly(saved, sources, record)
        return None, None, None, None, None, *results


def _parts(
    grad: Tensor, result: Tensor, views: list[Window], whole: Window, layout: str, may_pack: bool
) -> Any:
    """q, k and what follows them, in both tensors, if together they cover the base."""
    if len(views) == 1 and (steps := windows.reshaping(views[0], whole)) is not None:
        return [steps.take(grad)], [views[0].take(result)]
    dim = layout.find("h")
    if dim < 0 or not may_pack:
        return None
    q_heads = views[0].shape[dim]
    k = views[1] if len(views) > 1 else views[0].heads(dim, q_heads, 0)
    if (steps := windows.packed_reshaping(views[0], k, whole, dim)) is None:
        return None
    return [
        steps.take(x).tensor_split([q_heads, q_heads + k.shape[dim]], dim) for x in (grad, result)
    ]


def _rotate_back_visibly(saved: Tensors, views: list[Tensor], record: Record) -> None:
    """For double backward and for tracers, which must see every step."""
    shapes = [(x.shape, torch.empty_like(x, device="meta").stride()) for x in views]
    found = autograd.differentiate(saved, (*views, None, None)[:3], record, 0, shapes)
    for view, gradient in zip(views, found, strict=False):
        view.copy_(gradient)  # type: ignore[arg-type]


_rotate_bases = super(torch.autograd.Function, RotateBases).apply
