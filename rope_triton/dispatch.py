"""Send each call the cheapest way that is still right."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from rope_triton import autograd, checks, inplace, modes, ops, sharding, torch_rotation, writes
from rope_triton.call import Operands, Options, Settings, Tensors
from rope_triton.compiler_fixes import as_constants
from rope_triton.launch import plans
from rope_triton.modes import PLAIN_TYPES

DIRECT, WITH_GRAD, WATCHED = range(3)


def _route(tensors: Tensors) -> int:
    if is_compiling() or modes.any_active():
        return WATCHED
    route = DIRECT
    for x in tensors:
        if x is not None:
            if type(x) not in PLAIN_TYPES or x.is_neg():
                return WATCHED
            if x.requires_grad:
                route = WITH_GRAD
    return route if route and is_grad_enabled() else DIRECT


def rotate(inputs: Tensors, settings: Settings, offset: int, kv_heads: int = 0) -> Any:
    """New q and k; or q, k and v where the first input is a packed qkv."""
    if not (kv_heads or is_compiling()) and (recent := plans.recall(inputs, settings, True)):
        if recent.requires_grad and is_grad_enabled():
            return autograd.rotate_with_grad(inputs, settings, offset, 0, recent)
        return plans.execute_new(inputs, settings, offset, recent)
    route = _route(inputs)
    if route == WITH_GRAD:
        return autograd.rotate_with_grad(inputs, settings, offset, kv_heads)
    if route == DIRECT:
        if not kv_heads:
            return plans.execute_new(inputs, settings, offset)
        inputs, v = autograd.unpacked(inputs, settings[0], kv_heads)
        return *plans.execute_new(inputs, settings, offset), v

    options = Options(*settings)
    checks.check_types(Operands(*inputs), options)
    if sharding.is_involved(inputs):
        return sharding.rotate(rotate, inputs, options, offset, kv_heads)
    if modes.transforms_active():
        inputs, v = autograd.unpacked(inputs, options.layout, kv_heads)
        results = checked_reference(inputs, settings, offset)
        return (*results, v) if kv_heads else results
    results = ops.rotate(*inputs, *as_constants(settings), offset, kv_heads)
    return tuple(results) if len(results) > 1 else (results[0], None)


def rotate_(inputs: Tensors, settings: Settings, offset: int) -> tuple[Tensor, Tensor | None]:
    q, k = inputs[0], inputs[1]
    if not is_compiling():
        if grad_enabled := is_grad_enabled():
            inplace.check_context(q, k)
        recent = plans.recall(inputs, settings)
        if recent and not (recent.requires_grad and grad_enabled):
            recent.plan.run(inputs, settings, offset)
            return q, k
    route = _route(inputs)
    if route == WITH_GRAD:
        return inplace.rotate_with_grad(inputs, settings, offset)
    if route == DIRECT:
        plans.execute(inputs, settings, offset)
        return q, k

    checks.check_types(Operands(*inputs), Options(*settings))
    check_in_place(inputs)
    if sharding.is_involved(inputs):
        if modes.needs_grad(inputs):
            inplace.refuse("they are DTensors that need gradients")
        sharding.rotate(rotate_, inputs, Options(*settings), offset, in_place=True)
    else:
        _write_through_op(inputs, settings, offset)
        if is_compiling() and modes.needs_grad(inputs):
            # Dynamo would go on taking a frozen q or k for frozen, though it now has a gradient.
            return q.view_as(q), None if k is None else k.view_as(k)
    return q, k


def serve(tensors: Tensors, settings: Settings, offset: int) -> None:
    """The calls that touch a cache."""
    recent = None if is_compiling() else plans.recall(tensors, settings)
    if recent and not (recent.requires_grad and is_grad_enabled()):
        recent.plan.run(tensors, settings, offset)
    elif _route(tensors) == DIRECT:
        plans.execute(tensors, settings, offset)
    else:
        check_inference(tensors, settings)
        _write_through_op(tensors, settings, offset)


def checked_reference(
    inputs: Tensors, settings: Settings, offset: int
) -> tuple[Tensor, Tensor | None]:
    operands, options = Operands(*inputs), Options(*settings)
    checks.check_call(operands, options)
    checks.check_offset(operands, options, offset)
    return torch_rotation.rotated(operands, options, offset)


def check_in_place(inputs: Tensors) -> None:
    """Every refusal of an in-place call, for the routes where time does not matter."""
    if modes.transforms_active():
        inplace.refuse("a torch.func transform or forward-mode AD is active")
    if is_compiling():  # the compiler turns the write into a new tensor and checks it itself
        return
    if is_grad_enabled():
        inplace.check_context(*inputs[:2])
    if modes.needs_grad(inputs):
        inplace.check_mutable(inputs)
        if modes.all_plain(inputs):
            writes.check(Operands(*inputs))


def check_inference(tensors: Tensors, settings: Settings) -> None:
    operands = Operands(*tensors)
    checks.check_types(operands, Options(*settings))
    if modes.transforms_active():
        raise RuntimeError("the cache calls do not work under torch.func or forward-mode AD")
    if sharding.is_involved(tensors):
        raise TypeError("the cache calls take local tensors, got a DTensor: pass its to_local()")
    for field, x in zip(operands._fields, tensors, strict=False):
        if modes.needs_grad((x,)):
            raise RuntimeError(
                f"{checks.public_name(operands, field)} needs a gradient, but the cache calls have "
                "no backward pass. Call them under torch.no_grad(), or train with apply_rope."
            )


def _write_through_op(tensors: Tensors, settings: Settings, offset: int) -> None:
    operands = Operands(*tensors)
    passed = [getattr(operands, field) for field in ops.IN_PLACE_FIELDS]
    ops.rotate_(*passed, *Options(*as_constants(settings)), offset)
