"""A call into new tensors, as autograd sees it. The launch comes first, and the history after."""

from typing import Any

import torch

from rope_triton._autograd.backward import Tape, differentiate
from rope_triton._core import torch_private
from rope_triton._core.call import Call, Tensors
from rope_triton._launch.plans import Plan


class Rotate(torch.autograd.Function):
    """In the older style, with `ctx` in `forward`: `setup_context` costs several decode calls."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], *learned: Any) -> Tensors:
        tape, tensors, offset, outputs = done
        tape.save(ctx, tensors, offset)
        if len(learned) == 1 and len(tape.outputs) == 2 and tape.learned[0] < 2:
            ctx.mark_non_differentiable(outputs[1 - tape.learned[0]])
        return outputs  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        return None, *differentiate(ctx, grads)


_rotate = torch_private.bare_apply(Rotate)


def with_history(
    plan: Plan, tensors: Tensors, options: tuple[Any, ...], offset: int, outputs: Tensors
) -> Any:
    if (tape := plan.tape) is None:
        tape = plan.tape = Tape.of(Call.unpack(tensors, options, offset))
    return _rotate(
        (tape, tensors, offset, outputs),
        *(tensors[:2] if tape.learned == (0, 1) else map(tensors.__getitem__, tape.learned)),
    )
