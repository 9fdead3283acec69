"""The backward pass in plain PyTorch, in a form that can be differentiated again."""

from typing import Any

import torch

from rope_triton._core import results
from rope_triton._core.call import Call, Tensors
from rope_triton._eager import heads


def gradients(call: Call) -> Tensors:
    """dq or dqkv, dk, and a gradient for each other operand that is `wanted`."""
    others = [field for field in call.wanted if field not in ("q", "k")]
    is_linear = call.q is None
    if is_linear:
        call = results.unpacked(call)[0]
        found = heads.rotated(call)
    else:
        with torch.enable_grad():
            call = results.unpacked(call)[0]
        found = _through_autograd(call, ["q", "k", *others])
    if call.kv_heads:
        return torch.cat((*found[:2], call.v), call.layout.index("h")), None, *found[2:]
    return found


def _through_autograd(call: Call, fields: list[str]) -> Tensors:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial when one input was computed from another.
        inputs: dict[str, Any] = {
            field: x.view_as(x)
            if differentiable and x.requires_grad
            else x.detach().requires_grad_()
            for field in fields
            if (x := getattr(call, field)) is not None
        }
        outputs = [y for y in heads.rotated(call.replace(**inputs)) if y is not None]
        found = torch.autograd.grad(
            outputs,
            list(inputs.values()),
            [call.q_grad, call.k_grad][: len(outputs)],
            create_graph=differentiable,
            materialize_grads=True,
        )
    by_field = dict(zip(inputs, found, strict=True))
    return tuple(by_field.get(field) for field in fields)
