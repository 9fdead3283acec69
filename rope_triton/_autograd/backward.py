"""The backward pass of a call, for the Functions and the op alike. It is a call itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from rope_triton._core import layouts, library, modes, results, torch_private, write_rules
from rope_triton._core.call import GRADIENTS, OPERANDS, Call, Tensors
from rope_triton._core.torch_private import is_watched_past_guards
from rope_triton._eager import gradients as eager
from rope_triton._launch import backend, plans

_FIRST_GRADIENT = OPERANDS.index("q_grad")
_GAPS = tuple((None,) * (_FIRST_GRADIENT - count) for count in range(_FIRST_GRADIENT + 1))


class Tape(NamedTuple):
    """What a backward pass needs besides tensors. It is the same for every call of a plan."""

    options: tuple[Any, ...]
    wanted: tuple[str, ...]  # the operands that need gradients
    learned: tuple[int, ...]  # their places in the packed call
    is_linear: bool  # neither q nor k is saved
    outputs: tuple[tuple[int, int], ...]  # the head count and head size of each

    @staticmethod
    def of(call: Call) -> "Tape":
        wanted = tuple(field for field, x in call.operands().items() if x.requires_grad)
        orders = tuple(results.order_of(x) for x in (call.q, call.k) if x is not None)
        options = call.replace(
            job=GRADIENTS, wanted=wanted, orders=orders, pdl=False, copies_v=False
        )
        outputs = [layouts.sizes(x, call.layout)[2:] for x in (call.q, call.k) if x is not None]
        if kv_heads := call.kv_heads:
            ((heads, size),) = outputs
            outputs = [[heads - 2 * kv_heads, size], [kv_heads, size], [kv_heads, size]]
        return Tape(
            options.pack()[1],
            wanted,
            tuple(map(OPERANDS.index, wanted)),
            not write_rules.needs_activations(call),
            tuple((heads, size) for heads, size in outputs),
        )

    def save(self, ctx: Any, tensors: Tensors, offset: int) -> None:
        if self.is_linear:
            ctx.save_for_backward(None, None, *tensors[2:])
        else:
            ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.rotation = self, offset


def differentiate(ctx: Any, grads: Tensors) -> Tensors:
    """A gradient for each wanted operand, from one for each output; any of those may be None."""
    tape, offset = ctx.rotation
    tensors = with_gradients(ctx.saved_tensors, grads)
    found = _run_known(tensors, tape.options, offset)
    if found is None:
        if any(grad is None for grad in grads[: len(tape.outputs)]):
            found = _with_unused_outputs(tape, tensors, offset)
        else:
            found = run_backward(tensors, tape.options, offset)
    if tape.learned[:2] == (0, 1):
        return found  # type: ignore[no-any-return]
    return (found[:1] if 0 in tape.learned else found[1:2] if 1 in tape.learned else ()) + found[2:]  # type: ignore[no-any-return]


def with_gradients(saved: Tensors, grads: Tensors) -> Tensors:
    return saved + _GAPS[len(saved)] + grads


def _with_unused_outputs(tape: Tape, tensors: Tensors, offset: int) -> Tensors:
    call = Call.unpack(tensors, tape.options, offset)
    saved, grads = tensors[:_FIRST_GRADIENT], tensors[_FIRST_GRADIENT:]
    used = next((grad for grad in grads if grad is not None), None)
    if used is None:
        return (None,) * (2 + len(set(tape.wanted) - {"q", "k"}))
    if tape.is_linear and not call.kv_heads:  # q and k are independent
        field = "k" if call.q_grad is None else "q"
        call = call.alone(field).replace(orders=(call.orders[field == "k"],))
        found = run_backward(*call.pack())[0]
        return (None, found) if field == "k" else (found, None)

    def zeros(heads: int, size: int) -> Tensor:
        own = {"h": heads, "d": size}
        shape = [own.get(letter, n) for letter, n in zip(call.layout, used.shape, strict=True)]
        return used.new_zeros(size).expand(shape)  # type: ignore[no-any-return]

    filled = [
        zeros(*sizes) if grad is None else grad
        for grad, sizes in zip(grads, tape.outputs, strict=False)
    ]
    return run_backward(with_gradients(saved, tuple(filled)), tape.options, offset)


def may_launch(tensors: Tensors) -> bool:
    """Whether a backward pass may go straight to its plan, which nothing records or traces."""
    return (
        not (torch_private.is_watched() or is_grad_enabled())
        and modes.all_plain(tensors)
        and not _needs_pytorch(tensors)
    )


def _needs_pytorch(tensors: Tensors) -> bool:
    given = [x for x in tensors if x is not None]
    return (
        is_grad_enabled()
        or torch_private.transforms_active(given)
        or (tensors[0] is not None and not backend.uses_kernel(tensors[0].device))
        or not (torch.compiler.is_dynamo_compiling() or all(map(torch_private.has_memory, given)))
    )


def _run_known(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Any:
    """Only a call that `may_launch` ever has a plan, and a plan knows its tensors."""
    if not (is_watched_past_guards() or is_grad_enabled()):
        for plan in plans.known.get(options, ()):
            if (found := plan.run(tensors, options, offset)) is not None:
                return found
    return None


def run_backward(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Tensors:
    """dq or dqkv, dk, and a gradient for each other operand that is wanted."""
    if found := _run_known(tensors, options, offset):
        return found  # type: ignore[no-any-return]
    if may_launch(tensors):
        return plans.run_new(tensors, options, offset)[1]  # type: ignore[no-any-return]
    call = Call.unpack(tensors, options, offset)
    if _needs_pytorch(tensors):
        return eager.gradients(call)
    text, written, read = library.encode(tensors, options)
    assert not written  # only a direct launch is given its outputs
    dq, *others = _rotate_backward([tensors[i] for i in read], text, offset)
    return (dq, None, *others) if call.kv_heads or call.k_grad is None else (dq, *others)


def _launch(inputs: list[Tensor], text: str, offset: int) -> list[Tensor]:
    dq, dk, *others = plans.run(*library.decode(inputs, text, offset))
    # An op's outputs may not share storage, as the two weights' gradients do.
    copies = [x.clone(memory_format=torch.contiguous_format) for x in others]
    return [dq, *copies] if dk is None else [dq, dk, *copies]


def _new_gradients(inputs: list[Tensor], text: str, offset: int) -> list[Tensor]:
    call = Call.unpack(*library.decode(inputs, text, offset))
    others = [getattr(call, field) for field in call.wanted if field not in ("q", "k")]
    activations = results.with_results(*results.unpacked(call))[1]
    return [*(x for x in activations if x is not None), *(x.new_empty(x.shape) for x in others)]


_rotate_backward = library.define(
    "rotate_backward", f"({library.CALL_SCHEMA}) -> Tensor[]", _launch, _new_gradients
)
